//! The page's rows and wakers. Stacks that differ only within a line become one row.

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value, json};

use super::columns::Columns;
use super::events::{self, PageEvent};
use super::lanes::Lanes;
use super::source;
use super::tree::{Ends, Name, Tree};
use crate::cause::WakerKind;
use crate::cause::history::WakerId;
use crate::compare::noise::slack_of;
use crate::hotspot::Hotspot;
use crate::intern::{Interner, PathId};
use crate::profile::{Profile, State};
use crate::query::Stack;
use crate::tracks::{Event, Role, Row};
use crate::wait_kind::WaitKind;
use crate::wait_stack::{caller_and_call, function_of};
use crate::{Comparison, GroupBy, Style};

const MAX_ROWS: usize = 1_200_000;
/// With more names than this, the flame graph's roots are processes and not threads.
const MAX_THREAD_NAMES: usize = 12;

/// `data.js` has the same flags.
const IS_PATH: u8 = 1;
const IS_KEPT: u8 = 2;
const IS_INFERRED: u8 = 4;
const IS_CUT: u8 = 8;
const IS_QUEUED: u8 = 16;

/// All that tells two of the page's rows apart, but for their stacks.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Identity {
    /// Each critical path comes after all the lanes.
    track: u32,
    role: u8,
    flags: u8,
    /// Among all the recordings' rows. A row that is a group has its own number too.
    group: Option<u32>,
    own: Option<u32>,
    key: Option<u32>,
    sight: Option<u32>,
}

/// A row of the table of waits, of routes, or of changes.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Wait(WaitKind, (String, String)),
    Route(u32),
    Hotspot(Hotspot),
}

struct Builder<'a> {
    profile: &'a Profile,
    comparison: Option<&'a Comparison>,
    /// Each with its side, and the number of its recording's first row.
    rows: Vec<(&'a Row, usize, u32)>,
    keys: Interner<Key>,
    wakers: Interner<WakerId>,
}

/// Writes the columns, and returns their part of the header.
pub(super) fn write(
    profile: &Profile,
    comparison: Option<&Comparison>,
    style: &Style,
    columns: &mut Columns,
    omissions: &mut Vec<String>,
) -> Map<String, Value> {
    let mut builder = Builder::new(profile, comparison);
    let mut events = builder.events();
    let mut amounts = vec![0; builder.rows.len()];
    (events.iter()).for_each(|it| amounts[it.event.row as usize] += u128::from(it.event.amount));
    let rows = builder.rows.iter().zip(amounts);
    let lanes = Lanes::new(
        profile,
        comparison,
        rows.map(|(it, amount)| (it.0, it.1, amount)),
    );
    let identities = builder.identities(&lanes);

    let mut tree = Tree::new(profile);
    let mut ends = builder.add_stacks(&mut tree, &lanes, style);
    let mut counts = vec![0; ends.len()];
    for PageEvent { event, waker, .. } in &events {
        counts[event.row as usize] += u64::from(event.count.max(1));
        waker
            .iter()
            .for_each(|it| counts[identities.len() + it.0 as usize] += 1);
    }
    let fits = |ends: &[Ends]| {
        ends.len() <= MAX_ROWS
            || FxHashSet::from_iter(identities.iter().zip(ends)).len() <= MAX_ROWS
    };
    omissions.extend(tree.shrink(&mut ends, &counts, fits));
    let (places, names) = tree.write(columns);
    let place = |it: PathId| places[it.index()];

    // In this order, each column is nearly a sorted list.
    let merged = identities
        .iter()
        .zip(&ends)
        .map(|(&it, ends)| (it.track, place(ends.leaf), place(ends.counted), it));
    let merged: Vec<_> = merged.collect();
    let mut rows = merged.clone();
    rows.sort_unstable();
    rows.dedup();
    let numbers: Vec<_> = merged
        .iter()
        .map(|it| rows.partition_point(|row| row < it) as u32)
        .collect();
    columns.add_differences("rowTrack", rows.iter().map(|it| it.0));
    columns.add_differences("rowLeaf", rows.iter().map(|it| it.1));
    columns.add("rowCountedUp", rows.iter().map(|it| it.1 - it.2));
    columns.add("rowRole", rows.iter().map(|it| it.3.role));
    columns.add("rowFlags", rows.iter().map(|it| it.3.flags));
    columns.add_differences(
        "rowGroup",
        rows.iter()
            .map(|it| it.3.group.map_or(-1, |it| i64::from(numbers[it as usize]))),
    );
    columns.add(
        "rowKey",
        rows.iter().map(|it| it.3.key.map_or(-1, i64::from)),
    );
    columns.add(
        "rowSight",
        rows.iter().map(|it| it.3.sight.map_or(-1, i64::from)),
    );
    columns.add(
        "rowTypicalWait",
        builder.typical_waits(&numbers, rows.len()),
    );

    events
        .iter_mut()
        .for_each(|it| it.event.row = numbers[it.event.row as usize]);
    let step = events::coarsen(&mut events, omissions);
    events.sort_unstable_by_key(|it| (rows[it.event.row as usize].0, it.start, it.event.row));
    events::write(&events, columns);

    let files = source::files(profile, &tree, &tree.sums(&ends, &counts), style, omissions);
    let wakers = builder
        .wakers
        .values()
        .iter()
        .zip(&ends[identities.len()..]);
    let parts = [
        ("names", names),
        ("files", files),
        ("step", step.into()),
        ("lanes", lanes.describe()),
        (
            "keys",
            builder
                .keys
                .values()
                .iter()
                .map(|it| builder.describe_key(it, &tree))
                .collect(),
        ),
        (
            "wakers",
            wakers
                .map(|(&id, ends)| builder.describe_waker(id, &lanes, place(ends.counted)))
                .collect(),
        ),
    ];
    parts
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

impl<'a> Builder<'a> {
    fn new(profile: &'a Profile, comparison: Option<&'a Comparison>) -> Self {
        let mut rows = Vec::new();
        for (side, tracks) in profile.tracks.iter().enumerate() {
            let first = rows.len() as u32;
            rows.extend(tracks.rows.iter().map(|it| (it, side, first)));
        }
        Self {
            profile,
            comparison,
            rows,
            keys: Interner::default(),
            wakers: Interner::default(),
        }
    }

    fn stack(&self, row: &'a Row) -> Stack<'a> {
        Stack {
            profile: self.profile,
            entry: &row.entry,
        }
    }

    fn events(&mut self) -> Vec<PageEvent> {
        let (mut all, mut first) = (Vec::new(), 0);
        for tracks in &self.profile.tracks {
            for &event in &tracks.events {
                let row = &tracks.rows[event.row as usize];
                let (is_single, end) = (
                    row.role == Role::Wait && event.flags == 0 && !row.is_path,
                    event.start.saturating_add(event.length),
                );
                let ending = (is_single && self.comparison.is_none() && !is_queued(row))
                    .then(|| tracks.endings.get(&(self.stack(row).tid(), end)));
                all.push(PageEvent {
                    start: match event.flags & Event::TIMELESS {
                        0 => {
                            (event.start.wrapping_sub(tracks.zero) as i64).clamp(-1 << 60, 1 << 60)
                        }
                        _ => 0,
                    },
                    event: Event {
                        row: first + event.row,
                        ..event
                    },
                    waker: ending
                        .flatten()
                        .map(|&(id, time)| (self.wakers.intern(id), time.saturating_sub(end))),
                });
            }
            first += tracks.rows.len() as u32;
        }
        all
    }

    fn identities(&mut self, lanes: &Lanes<'_>) -> Vec<Identity> {
        let (mut of_stack, count) = (FxHashMap::default(), self.rows.len());
        let identity = |number: usize| {
            let (row, side, first) = self.rows[number];
            let stack = self.stack(row);
            let lane = lanes.find((side, stack.pid(), stack.tid()));
            let key = || match (stack.state(), self.comparison) {
                (_, Some(_)) => Some(Key::Hotspot(Hotspot::of(stack))),
                (State::Waiting(kind), None) => Some(Key::Wait(kind, caller_and_call(stack))),
                _ => None,
            };
            let key = match row.route.filter(|_| self.comparison.is_none()) {
                Some(route) => Some(self.keys.intern(Key::Route(route))),
                None if self.comparison.is_none() && !stack.is_waiting() => None,
                None => *of_stack
                    .entry((
                        row.entry.thread,
                        row.entry.stack,
                        stack.state(),
                        stack.cut(),
                    ))
                    .or_insert_with(|| key().map(|it| self.keys.intern(it))),
            };
            let flags = [
                (row.is_path, IS_PATH),
                (row.is_kept, IS_KEPT),
                (stack.is_inferred(), IS_INFERRED),
                (stack.cut().is_some(), IS_CUT),
                (is_queued(row), IS_QUEUED),
            ];
            Identity {
                track: (lane.unwrap_or(0) + if row.is_path { lanes.count() } else { 0 }) as u32,
                role: row.role as u8,
                flags: flags.iter().filter(|it| it.0).map(|it| it.1).sum(),
                group: row.group.map(|it| first + it),
                own: (!matches!(row.role, Role::Sample | Role::Wait)).then_some(number as u32),
                key,
                sight: row.sight,
            }
        };
        (0..count).map(identity).collect()
    }

    /// The stacks of the rows, and then those of the wakers.
    fn add_stacks(&self, tree: &mut Tree<'_>, lanes: &Lanes<'_>, style: &Style) -> Vec<Ends> {
        let threads = lanes.threads();
        let (names, processes): (FxHashSet<_>, FxHashSet<_>) =
            threads.map(|it| (&it.name, &it.process)).unzip();
        // A root for each of hundreds of workers would leave nothing wide enough to read.
        let group_by = match (style.group_by, names.len() > MAX_THREAD_NAMES) {
            (GroupBy::Comm, true) if processes.len() == 1 => GroupBy::Nothing,
            (GroupBy::Comm, true) => GroupBy::ProcessName,
            (chosen, _) => chosen,
        };
        let rows = self
            .rows
            .iter()
            .map(|it| (self.stack(it.0), group_by, it.0.is_path));
        let wakers = self.wakers.values().iter().map(|&id| {
            let entry = &self.profile.causes.waker(id).at;
            (
                Stack {
                    profile: self.profile,
                    entry,
                },
                GroupBy::Nothing,
                false,
            )
        });
        rows.chain(wakers)
            .map(|(stack, group_by, is_composed)| tree.add(stack, group_by, is_composed, style))
            .collect()
    }

    /// For each of the page's rows, the sum of the squares of its waits over their sum. Only a
    /// comparison needs it.
    fn typical_waits(&self, numbers: &[u32], count: usize) -> impl Iterator<Item = u128> {
        let mut sums = vec![[0u128; 2]; count];
        for (&(row, ..), &number) in self
            .rows
            .iter()
            .zip(numbers)
            .filter(|_| self.comparison.is_some())
        {
            let (sum, totals) = (&mut sums[number as usize], row.entry.totals);
            *sum = [
                sum[0] + u128::from(totals.squares) * 1_000_000,
                sum[1] + u128::from(totals.period),
            ];
        }
        sums.into_iter()
            .map(|[squares, period]| squares / period.max(1))
    }

    fn describe_key(&self, key: &Key, tree: &Tree<'_>) -> Value {
        match key {
            Key::Wait(kind, (caller, call)) => {
                json!({ "state": kind.name(), "name": caller, "detail": call })
            }
            Key::Route(route) => json!({ "steps": self.profile.tracks[0].routes[*route as usize] }),
            Key::Hotspot(hotspot) => json!({
                "state": hotspot.state(),
                "name": hotspot.name(self.profile),
                "detail": hotspot.binary(self.profile),
                "function": hotspot.function.as_ref().ok().and_then(|&it| tree.names.find(&Name::Function(it))),
                "slack": hotspot.wait.map(slack_of),
            }),
        }
    }

    fn describe_waker(&self, id: WakerId, lanes: &Lanes<'_>, node: u32) -> Value {
        let waker = self.profile.causes.waker(id);
        let stack = Stack {
            profile: self.profile,
            entry: &waker.at,
        };
        let (verb, function) = match waker.kind {
            WakerKind::Thread => ("Woken by", function_of(stack)),
            WakerKind::Outsider => ("Woken by", "[not recorded]".into()),
            WakerKind::Killer => ("Killed by", String::new()),
            WakerKind::Signaller => ("Signalled by", String::new()),
            WakerKind::Interrupt(_) => ("Woken by", String::new()),
            WakerKind::Unknown | WakerKind::Unfinished => ("", String::new()),
        };
        let thread = waker.is_thread().then(|| (0, stack.pid(), stack.tid()));
        json!({
            "verb": verb,
            "name": waker.name(self.profile),
            "function": function,
            "tid": thread.map(|it| it.2 as i32),
            "lane": thread.and_then(|it| lanes.find(it)),
            "node": (waker.at.stack != PathId::EMPTY).then_some(node),
            "isInferred": waker.is_inferred || stack.is_inferred(),
        })
    }
}

fn is_queued(row: &Row) -> bool {
    matches!(
        row.entry.state,
        State::Waiting(WaitKind::Preempted | WaitKind::Runnable)
    )
}
