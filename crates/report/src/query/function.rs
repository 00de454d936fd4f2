//! Handles to a profile's functions and frames.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::{fmt, ptr};

use crate::profile::{BinaryKind, Code, Profile};

/// A function in one binary of one profile. Functions sort by name.
///
/// Those of different profiles are never equal; match them by name and binary.
#[derive(Clone, Copy)]
pub struct Function<'a> {
    pub(super) code: &'a Code,
    /// An index into `code.functions`.
    pub(crate) id: u32,
}

/// One level of a [`Stack`](crate::query::Stack).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// The function that the code belongs to in the source.
    pub function: Function<'a>,
    /// Whether the compiler inlined it into the next frame towards the root.
    pub is_inlined: bool,
}

impl Profile {
    pub(crate) fn function(&self, id: u32) -> Function<'_> {
        Function {
            code: &self.code,
            id,
        }
    }

    /// The functions that have exactly this [name](Function::name). Several binaries may have one.
    pub fn functions_named<'a>(&'a self, name: &str) -> impl Iterator<Item = Function<'a>> {
        let code = &self.code;
        let ids = 0..code.functions.values().len() as u32;
        ids.map(move |id| Function { code, id })
            .filter(move |function| function.name() == name)
    }
}

impl<'a> Function<'a> {
    /// Its demangled name. Code without a symbol is named by its binary and, where that tells
    /// functions apart, its offset.
    pub fn name(self) -> &'a str {
        &self.code.functions[self.id].name
    }

    /// The name of its binary, without the directory.
    pub fn binary(self) -> &'a str {
        self.code.binary_of(self.id).name()
    }

    pub(crate) fn kind(self) -> BinaryKind {
        self.code.binary_of(self.id).kind
    }

    pub(super) fn is_kernel(self) -> bool {
        self.kind() == BinaryKind::Kernel
    }

    fn identity(self) -> (u32, *const Code) {
        (self.id, ptr::from_ref(self.code))
    }
}

impl PartialEq for Function<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Function<'_> {}

impl Hash for Function<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Ord for Function<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.name(), self.identity()).cmp(&(other.name(), other.identity()))
    }
}

impl PartialOrd for Function<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Function<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.binary())
    }
}
