//! Event sources as sysfs describes them: a type, bit fields by name, and named events.

use std::fs;
use std::path::{Path, PathBuf};

use crate::host::CpuSet;

#[derive(Clone, Debug)]
pub(super) struct Pmu {
    pub name: String,
    pub kind: u32,
    /// Whether it counts for a kind of core, and so serves the generic hardware events.
    pub is_core: bool,
    /// The CPUs that it can be opened on, if not all.
    pub cpus: Option<CpuSet>,
    directory: PathBuf,
}

/// Where a term's value goes: `config:0-7,32-35`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Field {
    /// 0 for `config`, 1 for `config1`, and so on.
    pub word: usize,
    pub mask: u64,
}

impl Pmu {
    /// The sources in `devices`, by name.
    pub fn all(devices: &Path) -> Vec<Self> {
        let read = |name: String| {
            let directory = devices.join(&name);
            let text = |file| fs::read_to_string(directory.join(file)).ok();
            let core_cpus = text("cpus");
            Some(Self {
                kind: text("type")?.trim().parse().ok()?,
                is_core: name == "cpu" || core_cpus.is_some(),
                cpus: core_cpus
                    .or_else(|| text("cpumask"))
                    .and_then(|list| CpuSet::from_kernel(&list)),
                name,
                directory,
            })
        };
        names_in(devices).into_iter().filter_map(read).collect()
    }

    /// A generic event's config with this PMU's type above it, which picks the kind of core.
    pub fn qualify(&self, config: u64) -> u64 {
        u64::from(self.kind) << 32 | config
    }

    pub fn field_names(&self) -> Vec<String> {
        names_in(&self.directory.join("format"))
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        Field::parse(&fs::read_to_string(self.directory.join("format").join(name)).ok()?)
    }

    /// Files such as `NAME.scale` and `NAME.unit` only describe an event.
    pub fn event_names(&self) -> Vec<String> {
        let mut names = names_in(&self.directory.join("events"));
        names.retain(|name| {
            ![".scale", ".unit", ".per-pkg", ".snapshot"]
                .iter()
                .any(|suffix| name.ends_with(suffix))
        });
        names
    }

    /// The terms that a named event stands for.
    pub fn event(&self, name: &str) -> Option<String> {
        let name = self
            .event_names()
            .into_iter()
            .find(|it| it.eq_ignore_ascii_case(name))?;
        Some(
            fs::read_to_string(self.directory.join("events").join(name))
                .ok()?
                .trim()
                .to_owned(),
        )
    }
}

impl Field {
    pub fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.trim().split_once(':')?;
        let word = match word.strip_prefix("config")? {
            "" => 0,
            digit => digit.parse().ok()?,
        };
        let bits = CpuSet::from_kernel(bits)?;
        let mask = bits
            .as_slice()
            .iter()
            .try_fold(0, |mask, &bit| Some(mask | 1u64.checked_shl(bit)?))?;
        Some(Self { word, mask })
    }

    pub fn max_value(&self) -> u64 {
        u64::MAX.checked_shr(self.mask.count_zeros()).unwrap_or(0)
    }

    /// Spreads the bits of `value` over the field's, lowest first.
    pub fn spread(&self, value: u64) -> u64 {
        let positions = (0..64).filter(|bit| self.mask >> bit & 1 == 1);
        positions
            .enumerate()
            .fold(0, |word, (from, to)| word | (value >> from & 1) << to)
    }
}

/// The entries of a directory, sorted; none if it cannot be read.
pub(super) fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}
