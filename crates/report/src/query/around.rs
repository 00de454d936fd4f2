//! What surrounds one function in the stacks: its callers, its callees and its own lines.
//!
//! Its inlined copies count as the function. Other inlined code counts for what holds it, as in
//! [`Query::functions`]. Under recursion, a stack counts once, at the function's innermost frame.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use prec_util::symbol::{function_matches, identifier, stem};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Function, Query, Stack, Weight};
use crate::Error;
use crate::hotspot::Hotspot;
use crate::profile::{BinaryKind, Frame, Profile};

const MAX_SUGGESTIONS: usize = 8;

/// An index into the profile's files, and a line. A frame may lack it.
pub(crate) type Place = Option<(u32, u32)>;

/// The time at one line of a function.
#[derive(Default)]
pub(crate) struct LineWeights {
    /// With the code that is inlined there.
    pub self_weight: u64,
    pub total: u64,
    /// By what is called or inlined there, and by whether it is inlined.
    pub callees: BTreeMap<(u32, bool), u64>,
}

#[derive(Default)]
pub(crate) struct Lines {
    pub by_place: BTreeMap<Place, LineWeights>,
    /// The function's self weight in inlined code, by the innermost frame.
    pub inlined: FxHashMap<Frame, u64>,
    /// By file.
    pub start_lines: FxHashMap<u32, u32>,
}

/// A stack that has the function, cut at its innermost frame there.
pub(crate) struct Around {
    pub weight: Weight,
    pub is_inlined: bool,
    /// The nearest first, without direct recursion.
    pub callers: Vec<u32>,
    pub callee: Option<u32>,
}

impl Profile {
    /// The function with the most time of its own, running or in one kind of wait.
    #[doc(hidden)]
    pub fn hottest_function(&self) -> Option<Function<'_>> {
        let [busy, _] = self.busy_and_idle();
        let groups = busy.visible().group_by(Hotspot::of).into_iter();
        let groups =
            groups.filter_map(|(it, stacks)| Some((stacks.weight().total, it.function.ok()?)));
        groups.max().map(|it| self.function(it.1))
    }

    /// The functions that a user means by `typed`, the heaviest first: those of that very name, or
    /// else those that have it without their modules, classes, arguments or places.
    #[doc(hidden)]
    pub fn find_functions(&self, typed: &str) -> Result<Vec<Function<'_>>, Error> {
        let (typed, mut weights) = (typed.trim(), FxHashMap::<Function<'_>, u64>::default());
        for stack in self.query().visible().stacks() {
            for function in FxHashSet::from_iter(stack.frames().map(|it| it.function)) {
                let sum = weights.entry(function).or_default();
                *sum = sum.saturating_add(stack.weight().total);
            }
        }
        let mut all: Vec<_> = weights
            .keys()
            .copied()
            .filter(|it| it.kind() != BinaryKind::Marker)
            .collect();
        all.sort_by_key(|it| (Reverse(weights[it]), *it));
        let those = |is_meant: &dyn Fn(&str) -> bool| {
            Vec::from_iter(all.iter().copied().filter(|it| is_meant(it.name())))
        };
        let bare = stem(typed);
        let found = [
            those(&|it| it == typed),
            those(&|it| function_matches(typed, it)),
            // A name has its parameters only where another overload was sampled too.
            those(&|it| it == stem(it) && function_matches(bare, it)),
        ];
        found.into_iter().find(|it| !it.is_empty()).ok_or_else(|| {
            let lower = identifier(bare).unwrap_or(bare.into()).to_lowercase();
            let near = those(&|it| it.to_lowercase().contains(&lower));
            let (which, names) = if near.is_empty() {
                ("the heaviest are", &all)
            } else {
                ("there are", &near)
            };
            let names: Vec<_> = names
                .iter()
                .take(MAX_SUGGESTIONS)
                .map(|it| crate::fit::fit(it.name(), 80))
                .collect();
            Error::NoSuchFunction {
                name: prec_symbols::names::escape_control_chars(typed.as_bytes()),
                others: if names.is_empty() {
                    "they have no frames".into()
                } else {
                    format!("{which} {}", names.join(", "))
                },
            }
        })
    }
}

/// The innermost first. A wait counts for user code, unless the function is the kernel's.
fn frames_for(stack: Stack<'_>, function: Function<'_>) -> Vec<Frame> {
    let mut frames: Vec<_> = stack.raw_frames().collect();
    if stack.is_waiting() && !function.is_kernel() {
        let first_user = frames
            .iter()
            .position(|it| !stack.profile.code.is_in_kernel(it.function));
        frames.drain(..first_user.unwrap_or(0));
    }
    frames
}

impl<'a> Query<'a> {
    pub(crate) fn around(
        &self,
        function: Function<'a>,
    ) -> impl Iterator<Item = (Stack<'a>, Around)> {
        self.stacks().filter_map(move |stack| {
            let mut frames = frames_for(stack, function);
            frames.retain(|it| !it.inlined || it.function == function.id);
            let at = frames.iter().position(|it| it.function == function.id)?;
            let callers = frames[at..].iter().map(|it| it.function);
            let mut callers: Vec<_> = callers.collect();
            callers.dedup();
            let around = Around {
                weight: stack.weight(),
                is_inlined: frames[at].inlined,
                callers: callers.split_off(1),
                callee: at.checked_sub(1).map(|it| frames[it].function),
            };
            (around.weight.total > 0).then_some((stack, around))
        })
    }

    /// A stack counts once for each line that it passes through.
    pub(crate) fn lines(&self, function: Function<'a>) -> Lines {
        let mut lines = Lines::default();
        let add = |sum: &mut u64, weight: u64| *sum = sum.saturating_add(weight);
        for stack in self.visible().stacks() {
            let (frames, weight) = (frames_for(stack, function), stack.weight().total);
            let mut seen = FxHashSet::default();
            for (at, frame) in frames
                .iter()
                .enumerate()
                .filter(|it| it.1.function == function.id)
            {
                let (place, is_innermost) = (frame.source.filter(|it| it.1 > 0), seen.is_empty());
                if !seen.insert(place) {
                    continue;
                }
                lines
                    .start_lines
                    .extend(place.map(|it| (it.0, frame.start_line)));
                let line = lines.by_place.entry(place).or_default();
                add(&mut line.total, weight);
                if let Some(callee) = at.checked_sub(1).map(|it| frames[it]) {
                    add(
                        line.callees
                            .entry((callee.function, callee.inlined))
                            .or_default(),
                        weight,
                    );
                }
                if is_innermost && frames[..at].iter().all(|it| it.inlined) {
                    add(&mut line.self_weight, weight);
                    if at > 0 {
                        add(lines.inlined.entry(frames[0]).or_default(), weight);
                    }
                }
            }
        }
        lines
    }
}
