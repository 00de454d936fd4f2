//! What a thread's time went to, followed from waker to waker: the opening of a text report, and
//! the table of a critical path.

use std::io::{self, Write};

use prec_util::human::{counted, duration, percent};

use super::queues;
use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::cause::Route;
use crate::fit::wrap;
use crate::profile::Profile;

/// The opening shows at most this many routes, each with a fiftieth of the time.
const OPENING_ROUTES: usize = 4;
const MIN_OPENING_PART: u64 = 50;
/// Of a longer route the opening shows the two ends.
const OPENING_STEPS: usize = 5;

/// The answer in a few lines.
pub(super) fn write_opening(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let causes = &profile.causes;
    let own = profile
        .query()
        .filter(|it| Some(it.tid()) == causes.main_tid);
    let (total, routes) = (own.weight().total, &causes.routes.0);
    let Some(stack) = own
        .stacks()
        .max_by_key(|it| it.weight().total)
        .filter(|_| !routes.is_empty())
    else {
        return Ok(());
    };
    let name = format!("{}-{}", stack.thread_name(), stack.tid());
    let role = if stack.pid() == stack.tid() {
        "main thread"
    } else {
        "thread"
    };
    writeln!(
        out,
        "Where the {} of the {role} {name} went",
        duration(total)
    )?;
    let shown = routes.iter().take(OPENING_ROUTES).enumerate();
    let shown =
        shown.take_while(|(index, it)| *index == 0 || it.time() >= total / MIN_OPENING_PART);
    let total = total.max(routes[0].time());
    write_table(&routes[..shown.count()], total, OPENING_STEPS, style, out)?;

    let queued = causes.queued.iter().find(|it| it.name == name).map(|it| {
        let time = duration(it.time + it.hidden().unwrap_or(0));
        match queues::cause(it) {
            cause if cause.is_empty() => format!("It was runnable without a CPU for {time}."),
            cause => format!("It was runnable without a CPU for {time}, held back by {cause}."),
        }
    });
    let idle = match causes.idle.len() {
        0 => None,
        1 => Some("1 thread only waits for work, and is listed last.".into()),
        count => Some(format!(
            "{} only wait for work, and are listed last.",
            counted(count as u64, "thread")
        )),
    };
    let more = match causes.has_wakeups {
        true => "--view critical-path has all of it, with stacks.",
        false => "Who ended its waits is not on record; `sudo prec record --off-cpu` adds that.",
    };
    let sentences: Vec<_> = queued
        .into_iter()
        .chain(idle)
        .chain([more.into()])
        .collect();
    let width = style.width.unwrap_or(usize::MAX).saturating_sub(2);
    writeln!(out, "  {}\n", wrap(&sentences.join(" "), 2, width))
}

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let (routes, count) = &profile.causes.routes;
    writeln!(out, "\nThe path, by the threads that it goes through")?;
    let shown = &routes[..style.rows.min(routes.len())];
    write_table(
        shown,
        profile.query().weight().total,
        usize::MAX,
        style,
        out,
    )?;
    let style = Style {
        rows: shown.len(),
        ..style.clone()
    };
    write_omitted_count(*count, &style, out)
}

fn write_table(
    routes: &[Route],
    total: u64,
    max_steps: usize,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut table = Table::new(["Share", "Time", "Thread", "State", "In"], 2);
    for Route(steps) in routes {
        let left_out = match steps.len() > max_steps {
            true => 2..steps.len() - 2,
            false => 0..0,
        };
        for (index, (step, time)) in steps.iter().enumerate() {
            if left_out.contains(&index) {
                let mut row = <[String; 5]>::default();
                row[2] = format!("... {}", counted(left_out.len() as u64, "thread"));
                table.rows.extend((index == left_out.start).then_some(row));
                continue;
            }
            let thread = match index
                .checked_sub(1)
                .filter(|_| !step.thread.starts_with('['))
            {
                Some(before) => format!("{} by {}", step.verb(&steps[before].0), step.thread),
                None => step.thread.clone(),
            };
            table.rows.push([
                time.map(|it| percent(it, total)).unwrap_or_default(),
                time.map(duration).unwrap_or_default(),
                thread,
                step.state.into(),
                step.function.clone(),
            ]);
        }
    }
    table.write(style.width, out)
}
