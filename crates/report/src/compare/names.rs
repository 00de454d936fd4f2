//! Deciding which functions of two builds are the same one.
//!
//! A rebuild moves lines and offsets and renumbers closures, a binary may be renamed, and a name has
//! its parameters only if a namesake was sampled too. So each function keeps as much of its name as
//! both sides agree on.

use std::collections::{BTreeMap, BTreeSet};

use prec_util::symbol::{stem, without_clone_suffix};
use regex_lite::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::intern::Interner;
use crate::profile::{BinaryKind, Function, Profile};

const UNNAMED: &str = "[unnamed code]";
/// How Go, gcc, clang, rustc, javac and OCaml number what has no name, and the JVM its lambdas' classes.
const NUMBERING: &str = r"(\.func|\.gowrap|\.deferwrap|-range|#|\$_?|\.fun_|\$\$Lambda)(\d+(\.\d+)*|/0x[0-9a-f]+)(/0x[0-9a-f]+)?";

/// One function of either side or of both.
struct Member<'a> {
    id: u32,
    /// Whether each side has it.
    sides: [bool; 2],
    name: &'a str,
    /// Without its line and its numbers.
    lasting_name: String,
    binary: &'a str,
    /// Both sides have its very build.
    is_unchanged: bool,
}

/// From the finest to the coarsest: whether a key has the whole lasting name, and the binary.
const LEVELS: [(bool, bool); 4] = [(true, true), (true, false), (false, true), (false, false)];

impl Member<'_> {
    fn key(&self, (has_whole_name, has_binary): (bool, bool)) -> (&str, Option<&str>) {
        let name = if has_whole_name {
            &self.lasting_name
        } else {
            stem(&self.lasting_name)
        };
        (
            without_clone_suffix(name),
            has_binary.then_some(self.binary),
        )
    }
}

/// What each side has of `members`, by some key.
fn sets<'a, K: Ord>(
    members: &[&'a Member<'a>],
    key: impl Fn(&'a Member<'a>) -> K,
) -> [BTreeSet<K>; 2] {
    [0, 1].map(|side| {
        members
            .iter()
            .filter(|it| it.sides[side])
            .map(|it| key(it))
            .collect()
    })
}

/// Makes one function of those that match. The threads from `first_after` on are the second side's.
/// Returns the binaries that have names on one side only, each of which becomes one function.
pub(super) fn unify(profile: &mut Profile, first_after: u32) -> BTreeSet<String> {
    let one_sided = named_on_one_side(profile, first_after);
    let members = members(profile, first_after, &one_sided);
    let code = &profile.code;
    let mut namesakes = FxHashMap::<_, Vec<_>>::default();
    for member in &members {
        let key = (member.key((false, false)).0, code.binary_of(member.id).kind);
        namesakes.entry(key).or_default().push(member);
    }
    let mut unified = Vec::new();
    for group in namesakes.into_values() {
        let agrees = |level: &(bool, bool)| {
            let [before, after] = sets(&group, |it| it.key(*level));
            before.is_subset(&after) || after.is_subset(&before)
        };
        let level = LEVELS.into_iter().find(agrees).unwrap_or_default();
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        group
            .iter()
            .for_each(|&it| by_key.entry(it.key(level)).or_default().push(it));
        for ((name, _), alike) in by_key {
            // One line or number on both sides can be chance: another closure may have moved there.
            let [before, after] = sets(&alike, |it| it.name);
            let is_one_sided = before.is_empty() || after.is_empty();
            let keeps_names = before == after
                || level.0 && (is_one_sided || alike.iter().all(|it| it.is_unchanged));
            // The second side's come last, and give the binary.
            let last = &code.functions[alike[alike.len() - 1].id];
            unified.extend(alike.iter().map(|it| {
                let name = if keeps_names {
                    without_clone_suffix(it.name)
                } else {
                    name
                };
                (
                    it.id,
                    Function {
                        name: name.into(),
                        ..last.clone()
                    },
                )
            }));
        }
    }
    unified.sort_by_key(|it| it.0);
    let mut functions = Interner::default();
    let numbers: Vec<_> = unified
        .into_iter()
        .map(|it| functions.intern(it.1))
        .collect();
    let names = one_sided
        .iter()
        .map(|&it| code.binaries[it as usize].name().to_owned());
    let names = names.collect();
    profile.code.functions = functions;
    let frames = profile
        .code
        .locations
        .iter_mut()
        .flat_map(|it| &mut it.frames);
    frames.for_each(|it| it.function = numbers[it.function as usize]);
    names
}

fn members<'a>(
    profile: &'a Profile,
    first_after: u32,
    one_sided: &FxHashSet<u32>,
) -> Vec<Member<'a>> {
    let code = &profile.code;
    let mut sides = vec![[false; 2]; code.functions.values().len()];
    let mut binaries = vec![[false; 2]; code.binaries.len()];
    for stack in profile.query().stacks() {
        let side = usize::from(stack.entry.thread >= first_after);
        for frame in stack.raw_frames() {
            sides[frame.function as usize][side] = true;
            binaries[code.functions[frame.function].binary as usize][side] = true;
        }
    }
    let numbering = Regex::new(NUMBERING).expect("a valid pattern");
    let member = |(id, sides): (u32, _)| {
        let (function, binary) = (&code.functions[id], code.binary_of(id));
        let is_unchanged =
            binary.build_id.is_some() && binaries[function.binary as usize] == [true; 2];
        let name =
            match is_offset(function) && !is_unchanged || one_sided.contains(&function.binary) {
                true => UNNAMED,
                false => &function.name,
            };
        let lasting_name = match name.rsplit_once(" (").filter(|it| it.1.ends_with(')')) {
            Some((name, place)) => format!(
                "{name} ({})",
                place.split([':', ')']).next().unwrap_or(place)
            ),
            None => name.to_owned(),
        };
        Member {
            id,
            sides,
            name,
            lasting_name: numbering.replace_all(&lasting_name, "${1}N").into_owned(),
            binary: binary.name(),
            is_unchanged,
        }
    };
    (0..).zip(sides).map(member).collect()
}

fn is_offset(function: &Function) -> bool {
    !function.is_named && function.name.contains("+0x")
}

/// The binaries in which one side has lost its names, and their counterparts. Every function of
/// those would look new, or gone.
fn named_on_one_side(profile: &Profile, first_after: u32) -> FxHashSet<u32> {
    let code = &profile.code;
    // By side and binary: the weight of its stacks, and of those whose innermost frame there has no name.
    let mut weights = BTreeMap::<(bool, u32), [u128; 2]>::new();
    for stack in profile.query().stacks() {
        let functions = stack.raw_frames().map(|it| &code.functions[it.function]);
        let mut seen = FxHashSet::default();
        for function in functions.filter(|it| seen.insert(it.binary)) {
            let (weight, key) = (
                u128::from(stack.weight().total),
                (stack.entry.thread >= first_after, function.binary),
            );
            let sums = weights.entry(key).or_default();
            *sums = [
                sums[0] + weight,
                sums[1] + if is_offset(function) { weight } else { 0 },
            ];
        }
    }
    let name = |binary: u32| code.binaries[binary as usize].name();
    let names: FxHashSet<_> = weights
        .keys()
        .map(|&(side, binary)| (side, name(binary)))
        .collect();
    // A program may have been renamed.
    let is_alone = |(side, binary): (bool, u32)| {
        let is_program = code.binaries[binary as usize].kind == BinaryKind::User
            && !name(binary).contains(".so");
        is_program && !name(binary).starts_with('[') && !names.contains(&(!side, name(binary)))
    };
    let mut found = FxHashSet::default();
    for (&lost, _) in weights
        .iter()
        .filter(|(_, [all, unnamed])| unnamed * 10 > all * 9)
    {
        let named = weights
            .iter()
            .filter(|(key, [all, unnamed])| key.0 != lost.0 && unnamed * 2 < *all);
        let alone = named
            .clone()
            .filter(|it| is_alone(lost) && is_alone(*it.0))
            .max_by_key(|it| it.1[0]);
        let same = named.filter(|it| name(it.0.1) == name(lost.1));
        found.extend(same.chain(alone).flat_map(|it| [lost.1, it.0.1]));
    }
    found
}
