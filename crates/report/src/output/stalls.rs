//! The longest single waits, each with its time of day, its stack and its waker.

use std::io::{self, Write};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use prec_util::human::duration;

use super::boilerplate::is_boilerplate;
use super::table::write_omitted_count;
use crate::Style;
use crate::cause::history::MAX_STALLS;
use crate::cause::{Stall, WakerKind};
use crate::fit::wrap;
use crate::label::Label;
use crate::profile::{Entry, Profile, State};
use crate::query::Stack;
use crate::wait_stack::{caller_and_call, split_frames};

/// Of a stack, the program's innermost frames.
const MAX_FRAMES: usize = 8;
const INDENT: usize = 12;

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let (zone, metadata) = (TimeZone::system(), &profile.metadata);
    let time_of_day = |time: u64| {
        let since_1970 =
            i128::from(metadata.wall_clock?) + i128::from(time) - i128::from(metadata.origin);
        let time = Timestamp::from_nanosecond(since_1970)
            .ok()?
            .to_zoned_datetime(zone.clone());
        Some(time.strftime("%F %T%.6f %:z").to_string())
    };
    let style = &Style {
        rows: style.rows.min(MAX_STALLS),
        ..style.clone()
    };
    let is_idle = |it: &&Stall| {
        profile.causes.idle.contains(
            &Stack {
                profile,
                entry: &it.at,
            }
            .tid(),
        )
    };
    let (idle, busy): (Vec<_>, Vec<_>) = profile.causes.stalls.iter().partition(is_idle);
    for (heading, stalls) in [
        ("The longest waits", busy),
        ("Threads that only wait for work", idle),
    ] {
        if stalls.is_empty() {
            continue;
        }
        writeln!(out, "\n{heading}")?;
        for stall in stalls.iter().take(style.rows) {
            write_stall(profile, stall, time_of_day(stall.time.start), style, out)?;
        }
        write_omitted_count(stalls.len(), style, out)?;
    }
    Ok(())
}

fn write_stall(
    profile: &Profile,
    stall: &Stall,
    began: Option<String>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let name = |entry| {
        let stack = Stack { profile, entry };
        format!("{}-{}", stack.thread_name(), stack.tid())
    };
    let State::Waiting(kind) = stall.at.state else {
        return Ok(());
    };
    let length = stall.time.end - stall.time.start;
    let mut kind = kind.name().to_owned();
    let is_blocked = stall.at.state != State::Waiting(crate::wait_kind::WaitKind::Preempted);
    if is_blocked && stall.runnable >= length / 10 {
        kind += &format!(", then runnable for {}", duration(stall.runnable));
    }
    let seconds = |microseconds: u64| {
        format!(
            "{}.{:06}",
            microseconds / 1_000_000,
            microseconds % 1_000_000
        )
    };
    let [from, to] =
        [stall.time.start, stall.time.end].map(|it| it.saturating_sub(profile.metadata.zero));
    writeln!(
        out,
        "{:>10}  {}{}  {kind}  --from {} --to {}",
        duration(length),
        began.map_or(String::new(), |it| it + "  "),
        name(&stall.at),
        seconds(from / 1000),
        seconds(to.div_ceil(1000)),
    )?;
    let waker = profile.causes.waker(stall.waker);
    let waker = match waker.kind {
        _ if !is_blocked || !profile.causes.has_wakeups || stall.runnable == length => None,
        WakerKind::Thread => Some(format!(
            "woken by {} in {}",
            name(&waker.at),
            frames(profile, &waker.at)
        )),
        WakerKind::Outsider => Some(format!(
            "woken by {}, which is not recorded",
            name(&waker.at)
        )),
        WakerKind::Killer => Some(format!("killed by {}", name(&waker.at))),
        WakerKind::Signaller => Some(format!("signalled by {}", name(&waker.at))),
        WakerKind::Interrupt(source) => Some(format!("woken by {source}")),
        WakerKind::Unknown | WakerKind::Unfinished => Some(waker.name(profile).into()),
    };
    for line in [format!("in {}", frames(profile, &stall.at))]
        .into_iter()
        .chain(waker)
    {
        let width = style.width.unwrap_or(usize::MAX).saturating_sub(INDENT);
        writeln!(out, "{:INDENT$}{}", "", wrap(&line, INDENT + 3, width))?;
    }
    Ok(())
}

/// Such as `main > request > pthread_mutex_lock`.
fn frames(profile: &Profile, entry: &Entry) -> String {
    let (stack, code) = (Stack { profile, entry }, &profile.code);
    let all: Vec<_> = stack.raw_frames().collect();
    let (kernel, _, program) = split_frames(code, &all);
    let is_own = |it: &&crate::profile::Frame| {
        let binary = code.binary_of(it.function);
        !is_boilerplate(
            &code.functions[it.function].name,
            binary.name(),
            binary.kind,
        )
    };
    // A kernel thread has nothing else.
    let own: Vec<_> = match kernel.len() == all.len() {
        true => kernel.iter().collect(),
        false => program.iter().filter(is_own).collect(),
    };
    let mut names = vec![caller_and_call(stack).1];
    names.extend(own.iter().take(MAX_FRAMES).map(|&&it| code.label(it)));
    names.extend((own.len() > MAX_FRAMES).then(|| "...".into()));
    names.extend(stack.cut().map(Label::of_cut));
    names.retain(|it| !it.is_empty());
    names.reverse();
    names.join(" > ")
}
