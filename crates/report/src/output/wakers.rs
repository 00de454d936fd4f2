//! Who ended the waits: the table of the wakers view, and the waits table's column.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use prec_util::human::{duration, number, percent};
use rustc_hash::{FxHashMap, FxHashSet};

use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::cause::history::WakerId;
use crate::cause::{Waker, WakerKind};
use crate::intern::PathId;
use crate::profile::{Entry, Profile, State, Totals};
use crate::query::{Query, Stack};
use crate::wait_stack::{caller_and_call, function_of};

/// A waker's name and function. Threads that share both, as in a pool, count as one.
type Name = (String, String);

/// A thread, a stack and a kind of wait.
type WaitKey = (u32, PathId, State);

/// The waits that the wakers of one [`Name`] ended.
#[derive(Default)]
struct Ended {
    totals: Totals,
    tids: BTreeSet<u32>,
}

impl Ended {
    fn add(&mut self, profile: &Profile, wait: &Entry, waker: &Waker) {
        self.totals += wait.totals;
        let tid = waker.is_thread().then(|| {
            Stack {
                profile,
                entry: &waker.at,
            }
            .tid()
        });
        self.tids.extend(tid.filter(|&it| it > 0));
    }

    fn who(&self, name: &str) -> String {
        match (self.tids.first(), self.tids.len()) {
            (Some(tid), 1) => format!("{name}-{tid}"),
            (Some(_), count) => format!("{name} ({count} threads)"),
            (None, _) => name.to_owned(),
        }
    }
}

/// Names each waker once.
pub(super) struct Wakers<'a> {
    profile: &'a Profile,
    names: FxHashMap<WakerId, Name>,
    by_wait: FxHashMap<WaitKey, Vec<&'a (Entry, WakerId)>>,
}

impl<'a> Wakers<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let (mut names, mut by_wait) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
        for woken @ (wait, id) in &profile.causes.woken {
            by_wait
                .entry((wait.thread, wait.stack, wait.state))
                .or_default()
                .push(woken);
            names.entry(*id).or_insert_with(|| {
                let waker = profile.causes.waker(*id);
                let stack = Stack {
                    profile,
                    entry: &waker.at,
                };
                let function = match waker.kind {
                    WakerKind::Thread => function_of(stack),
                    WakerKind::Outsider => "[not recorded]".into(),
                    WakerKind::Killer => "[killed it]".into(),
                    WakerKind::Signaller => "[signalled it]".into(),
                    _ => String::new(),
                };
                (waker.name(profile).to_owned(), function)
            });
        }
        Self {
            profile,
            names,
            by_wait,
        }
    }

    /// What ended the most of these waits' time, with its share unless that is nearly all.
    pub fn main_waker(&self, waits: &Query<'_>) -> String {
        let keys: FxHashSet<_> = waits
            .stacks()
            .map(|it| (it.entry.thread, it.entry.stack, it.state()))
            .collect();
        let mut by_name = BTreeMap::<_, Ended>::new();
        for (wait, id) in keys.iter().filter_map(|it| self.by_wait.get(it)).flatten() {
            if *id != WakerId::UNKNOWN {
                (by_name.entry(&self.names[id]).or_default()).add(
                    self.profile,
                    wait,
                    self.profile.causes.waker(*id),
                );
            }
        }
        let Some(((name, function), ended)) =
            by_name.into_iter().max_by_key(|it| it.1.totals.period)
        else {
            return "[waker unknown]".into();
        };
        let (mut text, total) = (ended.who(name), waits.weight());
        // The waits that have their own stacks are a sample of the rest.
        let (tilde, total) = (
            if total.estimated > 0 { "~" } else { "" },
            total.total - total.estimated,
        );
        if !function.is_empty() {
            text += if function.starts_with("[stack") || !function.starts_with('[') {
                " in "
            } else {
                " "
            };
            text += function;
        }
        if ended.totals.period < total / 10 * 9 {
            text += &format!(" ({tilde}{})", percent(ended.totals.period, total));
        }
        text
    }
}

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let wakers = Wakers::new(profile);
    let mut rows = BTreeMap::<_, Ended>::new();
    for all in wakers.by_wait.values() {
        let caller = caller_and_call(Stack {
            profile,
            entry: &all[0].0,
        })
        .0;
        for (entry, id) in all {
            let (stack, name) = (Stack { profile, entry }, &wakers.names[id]);
            let key = (
                profile.causes.idle.contains(&stack.tid()),
                stack.state(),
                caller.clone(),
                name,
            );
            rows.entry(key)
                .or_default()
                .add(profile, entry, profile.causes.waker(*id));
        }
    }
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|((is_idle, ..), ended)| (*is_idle, Reverse(ended.totals.period)));
    for part in rows.chunk_by(|a, b| a.0.0 == b.0.0) {
        let mut table = Table::new(
            [
                "Count", "Total", "Maximum", "Kind", "Caller", "Woken by", "In",
            ],
            3,
        );
        for ((_, state, caller, (name, function)), ended) in part.iter().take(style.rows) {
            let State::Waiting(kind) = state else {
                continue;
            };
            table.rows.push([
                number(ended.totals.count),
                duration(ended.totals.period),
                duration(ended.totals.longest),
                kind.name().into(),
                caller.clone(),
                ended.who(name),
                function.clone(),
            ]);
        }
        super::waits::write_heading(part[0].0.0, out)?;
        table.write(style.width, out)?;
        write_omitted_count(part.len(), style, out)?;
    }
    Ok(())
}
