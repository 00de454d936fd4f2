//! Deciding which functions of two builds are the same one.
//!
//! A rebuild moves lines and offsets, a binary may be renamed, and a name has its parameters only
//! if a namesake was sampled too. So each function keeps as much of its name as both sides agree on.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use prec_util::symbol::{stem, without_clone_suffix};
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::intern::Interner;
use crate::profile::{Function, Profile};

#[derive(Clone, Copy)]
enum Form {
    Whole,
    WithoutLine,
    Stem,
}

/// The forms to try, each with whether the binary must be the same too.
const LEVELS: [(Form, bool); 6] = [
    (Form::Whole, true),
    (Form::WithoutLine, true),
    (Form::Whole, false),
    (Form::WithoutLine, false),
    (Form::Stem, true),
    (Form::Stem, false),
];

impl Form {
    fn of(self, name: &str) -> String {
        let place = name.rsplit_once(" (").filter(|it| it.1.ends_with(')'));
        match (self, place) {
            (Self::Stem, _) => without_clone_suffix(stem(name)).to_owned(),
            (Self::WithoutLine, Some((name, place))) => {
                let file = place.split([':', ')']).next().unwrap_or_default();
                format!("{} ({file})", without_clone_suffix(name))
            }
            _ => without_clone_suffix(name).to_owned(),
        }
    }
}

/// Makes one function of those that match. The threads from `first_after` on are the second side's.
pub(super) fn unify(profile: &mut Profile, first_after: u32) {
    let code = &profile.code;
    let mut sides = vec![[false; 2]; code.functions.values().len()];
    for stack in profile.query().stacks() {
        let side = usize::from(stack.entry.thread >= first_after);
        (stack.raw_frames()).for_each(|it| sides[it.function as usize][side] = true);
    }
    let used = || (0..).zip(&sides);
    let binaries = [0, 1].map(|side| {
        FxHashSet::from_iter(
            used()
                .filter(|it| it.1[side])
                .map(|it| code.functions[it.0].binary),
        )
    });
    let name_of = |id: u32| {
        let (function, binary) = (&code.functions[id], code.binary_of(id));
        let is_same_build =
            binary.build_id.is_some() && binaries.iter().all(|it| it.contains(&function.binary));
        match function.name.split_once("$$Lambda") {
            _ if !function.is_named && function.name.contains("+0x") && !is_same_build => {
                "[unnamed code]".to_owned()
            }
            // The JVM numbers these classes as it loads them.
            Some((class, rest)) => format!(
                "{class}$$Lambda.{}",
                rest.rsplit('.').next().unwrap_or(rest)
            ),
            None => function.name.clone(),
        }
    };
    let mut namesakes = IndexMap::<_, Vec<_>, FxBuildHasher>::default();
    for (id, _) in used() {
        let name = name_of(id);
        let key = (Form::Stem.of(&name), code.binary_of(id).kind);
        namesakes.entry(key).or_default().push((id, name));
    }

    let (mut functions, mut numbers) = (Interner::default(), vec![0; sides.len()]);
    for group in namesakes.values() {
        let key = |(form, by_binary): (Form, bool), (id, name): &(u32, String)| {
            (form.of(name), by_binary.then(|| code.binary_of(*id).name()))
        };
        let agrees = |level: &(Form, bool)| {
            let [before, after] = [0, 1].map(|side| {
                let own = group.iter().filter(|it| sides[it.0 as usize][side]);
                BTreeSet::from_iter(own.map(|it| key(*level, it)))
            });
            before.is_subset(&after) || after.is_subset(&before)
        };
        let level = LEVELS
            .into_iter()
            .find(agrees)
            .unwrap_or((Form::Stem, false));
        let mut known = IndexMap::<_, _, FxBuildHasher>::default();
        // The second side's come last, and give the binary.
        for member in group.iter().rev() {
            let key = key(level, member);
            let function = Function {
                name: key.0.clone(),
                ..code.functions[member.0].clone()
            };
            numbers[member.0 as usize] = *known
                .entry(key)
                .or_insert_with(|| functions.intern(function));
        }
    }
    profile.code.functions = functions;
    for frame in profile
        .code
        .locations
        .iter_mut()
        .flat_map(|it| &mut it.frames)
    {
        frame.function = numbers[frame.function as usize];
    }
}
