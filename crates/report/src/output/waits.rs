//! The table of waits, by kind and caller.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};

use prec_util::human::{duration, number};

use super::queues;
use super::table::{Table, write_omitted_count};
use super::text::write_summary;
use super::wakers::Wakers;
use crate::Style;
use crate::profile::{Profile, State};
use crate::query::{Query, Stack};
use crate::wait_kind::WaitKind;
use crate::wait_stack::caller_and_call;

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    write_summary(profile, style, out)?;
    let [busy, idle] = profile.busy_and_idle();
    write_heading(false, out)?;
    write_table(profile, &busy, style, out)?;
    write_idle(profile, &idle, style, out)?;
    queues::write(profile, style, out)
}

/// What comes before a table of waits.
pub(super) fn write_heading(is_idle: bool, out: &mut dyn Write) -> io::Result<()> {
    match is_idle {
        true => writeln!(out, "\nThreads that only wait for work"),
        false => writeln!(out),
    }
}

pub(super) fn write_idle(
    profile: &Profile,
    idle: &Query<'_>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    if idle.stacks().next().is_none() {
        return Ok(());
    }
    write_heading(true, out)?;
    write_table(profile, idle, style, out)
}

fn write_table(
    profile: &Profile,
    stacks: &Query<'_>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let groups = stacks.group_by(|stack| match stack.state() {
        State::Waiting(kind) => Some((kind, caller_and_call(stack))),
        _ => None,
    });
    let mut groups: Vec<_> = groups
        .iter()
        .filter_map(|(key, waits)| Some((key.as_ref()?, waits, waits.totals())))
        .collect();
    groups.sort_by_key(|(.., totals)| Reverse(totals.period));

    let wakers = profile.causes.has_wakeups.then(|| Wakers::new(profile));
    let last = if wakers.is_some() { "Main waker" } else { "" };
    let headings = [
        "Count", "Total", "Maximum", "Average", "Threads", "Kind", "Caller", "Waits in", last,
    ];
    let mut table = Table::new(headings, 5);
    let mut any_estimated = false;
    for ((kind, (caller, call)), waits, totals) in groups.iter().take(style.rows) {
        let threads: BTreeSet<_> = waits.stacks().map(Stack::tid).collect();
        any_estimated |= totals.estimated > 0;
        let tilde = if totals.estimated > 0 { "~" } else { "" };
        // An estimated count is less accurate than its total, so raise it until the average
        // is no longer than the longest wait.
        let min_count = totals.period.div_ceil(totals.longest.max(1));
        let count = totals.count.max(min_count).max(1);
        let is_blocked = !matches!(kind, WaitKind::Preempted | WaitKind::Runnable);
        let waker = wakers
            .as_ref()
            .filter(|_| is_blocked)
            .map(|it| it.main_waker(waits));
        table.rows.push([
            format!("{tilde}{}", number(count)),
            format!("{tilde}{}", duration(totals.period)),
            duration(totals.longest),
            duration(totals.period / count),
            number(threads.len() as u64),
            kind.name().to_owned(),
            caller.clone(),
            call.clone(),
            waker.unwrap_or_default(),
        ]);
    }
    table.write(style.width, out)?;
    write_omitted_count(groups.len(), style, out)?;
    if any_estimated {
        writeln!(
            out,
            "  ~ includes a share of short waits of which only some were sampled"
        )?;
    }
    Ok(())
}
