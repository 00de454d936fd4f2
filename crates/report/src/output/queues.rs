//! The table of the threads that waited for a CPU.

use std::io::{self, Write};

use prec_symbols::names::escape_control_chars;
use prec_util::human::{duration, percent};

use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::cause::Queued;
use crate::profile::Profile;

const MAX_HOLDERS: usize = 3;

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let all = &profile.causes.queued;
    if all.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(
        ["Shown", "By schedstat", "Thread", "The CPU was held by"],
        2,
    );
    table.rows.extend(all.iter().take(style.rows).map(|it| {
        let by_kernel = it.by_kernel.map(duration).unwrap_or_default();
        [duration(it.time), by_kernel, it.name.clone(), cause(it)]
    }));
    writeln!(out, "\nWaiting for a CPU (runnable or preempted)")?;
    table.write(style.width, out)?;
    write_omitted_count(all.len(), style, out)
}

/// What kept the thread from a CPU, as far as that is known.
pub(super) fn cause(queued: &Queued) -> String {
    // While its cgroup is throttled, whatever runs is not in the thread's way.
    if let Some(throttling) = queued
        .throttling
        .as_ref()
        .filter(|it| it.time >= queued.time / 2)
    {
        return format!(
            "the quota of cgroup {}",
            escape_control_chars(throttling.cgroup.as_bytes())
        );
    }
    let holders = queued
        .holders
        .iter()
        .take(MAX_HOLDERS)
        .filter(|it| it.1 >= queued.time / 50);
    let holders = holders.map(|(name, time)| format!("{name} {}", percent(*time, queued.time)));
    holders.collect::<Vec<_>>().join(", ")
}
