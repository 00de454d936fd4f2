//! Tells apart functions that have one name: the static functions of different files, C++ overloads
//! and lambdas, Rust closures, and OCaml's anonymous and shadowed functions.
//!
//! The symbol alone will not do, since one function has many: those of a constructor's variants, of
//! the compiler's clones and of a generic function's instances. g++ gives inlined local functions
//! none at all. Where the evidence is lacking, functions stay together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::closures::closure_parts;
use super::text::{may_be_static, signature};
use super::{Frame, Place};

/// What is known of a function beyond its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    /// Its symbol, or its linkage name in DWARF.
    pub(super) symbol: Option<Arc<[u8]>>,
    /// The source file that the symbol table gives for a local symbol.
    pub(super) unit: Option<Arc<str>>,
    /// Of Rust's functions, only closures have one.
    pub(super) declaration: Option<Arc<Declaration>>,
}

/// Where a function is in the source.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Declaration {
    /// Without the directory, which each unit may spell differently.
    pub(super) file: String,
    pub(super) line: u32,
    /// Orders the functions of one line: a column, or the numbers of nested closures.
    pub(super) position: Vec<u64>,
    /// The namespaces, classes and functions around a C++ function that has no mangled name.
    pub(super) scope: String,
}

/// Equal for the copies of one function, and for static functions with one signature.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    /// A longer form of the name.
    Signature(String),
    Declaration(&'a Declaration),
}

/// Where a function is from, for those whose symbol is theirs only within one source file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin<'a> {
    Declaration(&'a Declaration),
    Unit(&'a str),
}

/// Equal for the copies of one function, and for no others that can be told from it.
type Function<'a> = (Key<'a>, Option<Origin<'a>>);

/// Lengthens the names that several functions share among `places`, which are all of one binary.
///
/// A name gets its parameters if they are known, or else the place of its declaration.
pub fn tell_apart<'a>(places: impl IntoIterator<Item = &'a mut Place>) {
    let mut by_name = FxHashMap::<String, Vec<&mut Frame>>::default();
    for place in places {
        let Place::Named(frames) = place else {
            continue;
        };
        for frame in frames.iter_mut() {
            if frame.identity != Identity::default() {
                by_name.entry(frame.name.clone()).or_default().push(frame);
            }
        }
    }
    for (name, frames) in by_name {
        let identities: IndexSet<_, FxBuildHasher> =
            frames.iter().map(|it| it.identity.clone()).collect();
        if identities.len() == 1 {
            continue;
        }
        let keys = keys(&name, identities.iter());
        let functions = with_origins(keys, identities.iter().collect());
        let names = long_names(&name, functions.iter().flatten().collect());
        for frame in frames.into_iter().filter(|_| names.len() > 1) {
            let index = identities.get_index_of(&frame.identity);
            if let Some(function) = index.and_then(|index| functions[index].as_ref()) {
                frame.name.clone_from(&names[function]);
            }
        }
    }
}

/// The key of each identity. One that lacks the better evidence borrows it from another copy.
fn keys<'a>(name: &str, identities: impl Iterator<Item = &'a Identity>) -> Vec<Option<Key<'a>>> {
    let evidence = |identity: &'a Identity| {
        let symbol = identity.symbol.as_deref();
        let declared = identity.declaration.as_deref().map(Key::Declaration);
        match symbol.and_then(closure_parts) {
            Some((_, hash)) => {
                let hashed = format!("{name} ({})", &hash[..7]);
                (declared, Some(Key::Signature(hashed)))
            }
            None => (symbol.map(|it| Key::Signature(signature(it))), declared),
        }
    };
    let all: Vec<_> = identities.map(evidence).collect();
    let mut better_of = BTreeMap::<_, BTreeSet<_>>::new();
    for pair in &all {
        if let (Some(better), Some(worse)) = pair {
            better_of.entry(worse).or_default().insert(better);
        }
    }
    // A function that cannot be compared might be any of those that lack the better evidence.
    let comparable: BTreeSet<_> = better_of.values().flatten().copied().collect();
    let can_compare = (all.iter().flat_map(|it| &it.0)).all(|it| comparable.contains(it));
    let key = |(better, worse): &(Option<Key<'a>>, Option<Key<'a>>)| {
        let others = worse.as_ref().and_then(|worse| better_of.get(worse));
        let borrowed = others.filter(|it| it.len() == 1).and_then(|it| it.first());
        let own = worse.as_ref().filter(|_| can_compare);
        better.as_ref().or(borrowed.copied()).or(own).cloned()
    };
    all.iter().map(key).collect()
}

/// Adds its origin to each key that static functions of several files may have.
fn with_origins<'a>(
    keys: Vec<Option<Key<'a>>>,
    identities: Vec<&'a Identity>,
) -> Vec<Option<Function<'a>>> {
    let all = || keys.iter().zip(&identities);
    let is_static = |it: &Identity| it.symbol.as_deref().is_some_and(may_be_static);
    let statics: BTreeSet<_> = all().filter(|it| is_static(it.1)).map(|it| it.0).collect();
    // DWARF may cover only a part of a symbol's code.
    let declared: BTreeMap<_, _> = all()
        .filter(|(_, it)| it.symbol.is_some())
        .filter_map(|(key, it)| Some(((key, &it.unit), it.declaration.as_deref()?)))
        .collect();
    let function = |(key, &identity): (&Option<Key<'a>>, &&'a Identity)| {
        let borrowed = || declared.get(&(key, &identity.unit)).copied();
        let declaration = identity.declaration.as_deref().or_else(borrowed);
        let unit = identity.unit.as_deref().map(Origin::Unit);
        let origin = declaration.map(Origin::Declaration).or(unit);
        Some((key.clone()?, origin.filter(|_| statics.contains(key))))
    };
    all().map(function).collect()
}

fn long_names<'a>(
    name: &str,
    functions: BTreeSet<&'a Function<'a>>,
) -> BTreeMap<&'a Function<'a>, String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for (key, _) in &functions {
        *counts.entry(key).or_default() += 1;
    }
    let mut names = BTreeMap::new();
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for function @ (key, origin) in functions {
        let (text, origin) = match key {
            Key::Declaration(at) => (name, Some(Origin::Declaration(at))),
            Key::Signature(_) if counts.len() == 1 => (name, *origin),
            Key::Signature(text) => (&**text, origin.filter(|_| counts[key] > 1 || text == name)),
        };
        match origin {
            None => drop(names.insert(function, text.to_owned())),
            Some(Origin::Unit(file)) => drop(names.insert(function, format!("{text} ({file})"))),
            Some(Origin::Declaration(at)) => {
                let line = by_line.entry((text, &at.file, at.line)).or_default();
                line.push((function, &at.scope));
            }
        }
    }
    for ((text, file, line), functions) in by_line {
        let scopes: BTreeSet<_> = functions.iter().map(|it| it.1).collect();
        for (number, &(function, scope)) in (1..).zip(&functions) {
            let text = match functions.len() {
                1 => format!("{text} ({file}:{line})"),
                count if count == scopes.len() && !scope.is_empty() => {
                    format!("{scope}::{text} ({file}:{line})")
                }
                _ => format!("{text} ({file}:{line} #{number})"),
            };
            names.insert(function, text);
        }
    }
    names
}
