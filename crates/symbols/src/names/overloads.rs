//! Tells apart functions that have one name: C++ overloads and lambdas, Rust closures, and OCaml's
//! anonymous and shadowed functions.
//!
//! The symbol alone will not do, since one function has many: those of a constructor's variants, of
//! the compiler's clones and of a generic function's instances. g++ gives inlined local functions
//! none at all. Where the evidence is lacking, functions stay together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::closures::closure_parts;
use super::text::signature;
use super::{Frame, Place};

/// What is known of a function beyond its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    /// Its symbol, or its linkage name in DWARF.
    pub(super) symbol: Option<Arc<[u8]>>,
    /// Only for C++ functions and Rust closures.
    pub(super) declaration: Option<Arc<Declaration>>,
}

/// Where a function is in the source.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Declaration {
    /// Without the directory, which each unit may spell differently.
    pub(super) file: String,
    pub(super) line: u32,
    /// Orders the functions of one line: a column, or the number of a closure.
    pub(super) position: u64,
}

/// Equal for the copies of one function.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    /// A longer form of the name.
    Signature(String),
    Declaration(&'a Declaration),
}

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
        let names = long_names(&name, keys.iter().flatten().collect());
        for frame in frames.into_iter().filter(|_| names.len() > 1) {
            let index = identities.get_index_of(&frame.identity);
            if let Some(key) = index.and_then(|index| keys[index].as_ref()) {
                frame.name.clone_from(&names[key]);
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

fn long_names<'a>(name: &str, keys: BTreeSet<&'a Key<'a>>) -> BTreeMap<&'a Key<'a>, String> {
    let mut names = BTreeMap::new();
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for key in keys {
        match key {
            Key::Signature(text) => drop(names.insert(key, text.clone())),
            Key::Declaration(at) => by_line.entry((&at.file, at.line)).or_default().push(key),
        }
    }
    for ((file, line), keys) in by_line {
        for (number, &key) in (1..).zip(&keys) {
            let text = match keys.len() {
                1 => format!("{name} ({file}:{line})"),
                _ => format!("{name} ({file}:{line} #{number})"),
            };
            names.insert(key, text);
        }
    }
    names
}
