//! The events that the kernel names alike on every machine.

use prec_format::Attr;

/// Each row's position is its config, and its first name the usual one.
type Names = &'static [&'static [&'static str]];

const HARDWARE_NAMES: Names = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];

const SOFTWARE_NAMES: Names = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];

const CACHES: Names = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: Names = &[
    &["load", "loads", "read"],
    &["store", "stores", "write"],
    &[
        "prefetch",
        "prefetches",
        "speculative-read",
        "speculative-load",
    ],
];
const RESULTS: Names = &[&["refs", "Reference", "ops", "access"], &["misses", "miss"]];

/// A generic event under its usual name.
pub(super) struct Generic {
    pub name: String,
    pub aliases: &'static [&'static str],
    pub kind: u32,
}

/// The type and config of a hardware, software or cache event.
pub(super) fn find(name: &str) -> Option<(u32, u64)> {
    let among = |kind, names: Names| {
        Some((
            kind,
            names.iter().position(|row| row.contains(&name))? as u64,
        ))
    };
    among(Attr::HARDWARE, HARDWARE_NAMES)
        .or_else(|| among(Attr::SOFTWARE, SOFTWARE_NAMES))
        .or_else(|| Some((Attr::HW_CACHE, cache_config(name)?)))
}

pub(super) fn all() -> Vec<Generic> {
    let mut all = Vec::new();
    for (kind, names) in [
        (Attr::HARDWARE, HARDWARE_NAMES),
        (Attr::SOFTWARE, SOFTWARE_NAMES),
    ] {
        all.extend(names.iter().map(|row| Generic {
            name: row[0].into(),
            aliases: &row[1..],
            kind,
        }));
    }
    for cache in CACHES {
        for operation in OPERATIONS {
            let names = [
                format!("{}-{}", cache[0], operation[1]),
                format!("{}-{}-misses", cache[0], operation[0]),
            ];
            let real = names
                .into_iter()
                .filter(|name| cache_config(name).is_some());
            all.extend(real.map(|name| Generic {
                name,
                aliases: &[],
                kind: Attr::HW_CACHE,
            }));
        }
    }
    all
}

/// `CACHE[-OPERATION][-RESULT]`, the last two in either order.
fn cache_config(name: &str) -> Option<u64> {
    let mut rest = name;
    let cache = take(&mut rest, CACHES)?;
    let operation = take(&mut rest, OPERATIONS);
    let result = take(&mut rest, RESULTS).unwrap_or(0);
    let operation = operation
        .or_else(|| take(&mut rest, OPERATIONS))
        .unwrap_or(0);
    // Nothing stores to the instruction cache, and the iTLB and the predictor are only read.
    let exists = !matches!((cache, operation), (1, 1) | (4 | 5, 1 | 2));
    (rest.is_empty() && exists && !name.ends_with('-'))
        .then_some(cache | operation << 8 | result << 16)
}

/// Takes one of `names`, and the dash after it, off the front of `text`.
fn take(text: &mut &str, names: Names) -> Option<u64> {
    let (row, rest) = (0..).zip(names).find_map(|(row, spellings)| {
        spellings.iter().find_map(|word| {
            let (head, rest) = text.split_at_checked(word.len())?;
            let rest = if rest.is_empty() {
                rest
            } else {
                rest.strip_prefix('-')?
            };
            head.eq_ignore_ascii_case(word).then_some((row, rest))
        })
    })?;
    *text = rest;
    Some(row)
}
