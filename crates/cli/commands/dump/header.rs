//! The events and the header features, as text.

use std::io::{self, Write};

use prec_format::{AttrFlags, ByteOrder, Event, Feature, Features, Reader};

use super::values::{quoted, ranges};

pub fn print(reader: &Reader, out: &mut impl Write) -> io::Result<()> {
    let mode = if reader.is_pipe() { "pipe" } else { "file" };
    let order = match reader.byte_order() {
        ByteOrder::Little => "little",
        ByteOrder::Big => "big",
    };
    writeln!(out, "# perf.data in {mode} mode, {order}-endian")?;
    for (index, event) in reader.events().iter().enumerate() {
        print_event(index, event, out)?;
    }
    let features = reader.features();
    for (feature, body) in features.iter() {
        let lines = describe(features, feature);
        for line in lines.unwrap_or_else(|| vec![format!("{} bytes", body.len())]) {
            writeln!(out, "# {feature}: {line}")?;
        }
    }
    Ok(())
}

fn names<T>(set: impl Iterator<Item = (&'static str, T)>) -> String {
    set.map(|(name, _)| name).collect::<Vec<_>>().join("|")
}

fn print_event(index: usize, event: &Event, out: &mut impl Write) -> io::Result<()> {
    let attr = &event.attr;
    let is_frequency = attr.flags.contains(AttrFlags::FREQ);
    let rate = if is_frequency { "freq" } else { "period" };
    write!(
        out,
        "# event {index}: {} type={} config={:#x} {rate}={}",
        quoted(&event.name),
        attr.kind,
        attr.config,
        attr.sample_period
    )?;
    let optional = [
        ("precise_ip", attr.flags.precise_ip().into()),
        ("config1", attr.config1),
        ("config2", attr.config2),
        ("config3", attr.config3),
        ("branch_sample_type", attr.branch_sample_type),
        ("regs_user", attr.sample_regs_user),
        ("stack_user", attr.sample_stack_user.into()),
        ("regs_intr", attr.sample_regs_intr),
        ("max_stack", attr.sample_max_stack.into()),
        ("clockid", attr.clockid as u64),
    ];
    for (name, value) in optional.into_iter().filter(|&(_, value)| value != 0) {
        write!(out, " {name}={value:#x}")?;
    }
    writeln!(out)?;
    let lists = [
        ("sample_type", names(attr.sample_type.iter_names())),
        ("read_format", names(attr.read_format.iter_names())),
        ("flags", names(attr.flags.iter_names())),
        ("ids", ranges(event.ids.iter().copied())),
    ];
    let mut lists = lists.iter().filter(|(_, list)| !list.is_empty());
    lists.try_for_each(|(name, list)| writeln!(out, "#   {name}: {list}"))
}

fn describe(features: &Features, feature: Feature) -> Option<Vec<String>> {
    let line = match feature {
        Feature::HOSTNAME
        | Feature::OSRELEASE
        | Feature::VERSION
        | Feature::ARCH
        | Feature::CPUDESC
        | Feature::CPUID => quoted(features.text(feature)?),
        Feature::TOTAL_MEM => format!("{} KiB", features.number(feature)?),
        Feature::CLOCKID => format!("resolution {} ns", features.number(feature)?),
        Feature::COMPRESSED => format!("zstd level {}", features.compression_level()?),
        Feature::NRCPUS => {
            let count = features.cpu_count()?;
            format!("{} available, {} online", count.available, count.online)
        }
        Feature::CMDLINE => {
            let arguments: Vec<_> = features.command_line()?.iter().map(quoted).collect();
            arguments.join(" ")
        }
        Feature::SAMPLE_TIME => {
            let (first, last) = features.sample_time()?;
            format!("first={first} last={last}")
        }
        Feature::CLOCK_DATA => {
            let it = features.clock_data()?;
            format!("clockid={} wall={} clock={}", it.clockid, it.wall, it.clock)
        }
        Feature::GROUP_DESC => {
            let groups = features.groups()?.into_iter();
            let line = |it: prec_format::Group| {
                format!(
                    "{} leader={} members={}",
                    quoted(it.name),
                    it.leader,
                    it.members
                )
            };
            return Some(groups.map(line).collect());
        }
        Feature::BUILD_ID => {
            let entries = features.build_ids();
            return Some(
                entries
                    .map(|it| format!("{} {}", it.id, quoted(it.path)))
                    .collect(),
            );
        }
        _ => return None,
    };
    Some(vec![line])
}
