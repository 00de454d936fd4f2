//! The code objects of one process, by the ids that its frames had when they were sampled.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use super::capture::Definition;
use super::code::{Code, CodeId, Contents};
use super::layout::Layout;
use crate::{Functions, Memory};

/// When it is reached all are forgotten, and those that still live are read again.
const MAX_BYTES: usize = 16 << 20;
/// About what a code object costs apart from its lines.
const BYTES_PER_CODE: usize = 128;

pub(super) struct Codes {
    layout: Layout,
    functions: Arc<Functions>,
    /// The address of `PyCode_Type`.
    code_type: AtomicU64,
    known: RwLock<(FxHashMap<CodeId, Arc<Code>>, usize)>,
}

impl Codes {
    pub fn new(layout: Layout, functions: Arc<Functions>, code_type: u64) -> Self {
        Self {
            layout,
            functions,
            code_type: code_type.into(),
            known: RwLock::default(),
        }
    }

    /// Keeps a code object that was copied at a sample. One that is incomplete is read later.
    pub fn define(&self, definition: &Definition<'_>) {
        let id = definition.id;
        if self.cached(id).is_none()
            && let Some(contents) = Contents::read(&self.layout, definition, id.address)
            && contents.lines.is_some()
            && contents.kind == self.code_type.load(Relaxed)
        {
            self.keep(id, contents);
        }
    }

    /// `None` if it is no code object, or was freed before it could be read.
    pub fn get(&self, id: CodeId, memory: &dyn Memory) -> Option<Arc<Code>> {
        self.cached(id).or_else(|| {
            let is_there = || CodeId::read(&self.layout, memory, id.address) == Some(id);
            let contents =
                is_there().then(|| Contents::read(&self.layout, memory, id.address))??;
            (self.is_code_type(contents.kind, memory) && is_there())
                .then(|| self.keep(id, contents))
        })
    }

    /// A program that links libpython and is not position-independent may have its own copy of the type.
    fn is_code_type(&self, kind: u64, memory: &dyn Memory) -> bool {
        let name = || memory.array(memory.u64(kind.wrapping_add(self.layout.length + 8))?);
        if kind != self.code_type.load(Relaxed) && name() == Some(*b"code\0") {
            self.code_type.store(kind, Relaxed);
        }
        kind == self.code_type.load(Relaxed)
    }

    fn cached(&self, id: CodeId) -> Option<Arc<Code>> {
        let known = self.known.read().unwrap_or_else(PoisonError::into_inner);
        known.0.get(&id).cloned()
    }

    fn keep(&self, id: CodeId, contents: Contents) -> Arc<Code> {
        let code = Arc::new(contents.into_code(id.address, &self.functions));
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        if known.1 >= MAX_BYTES {
            *known = Default::default();
        }
        known.1 += BYTES_PER_CODE + code.lines.size();
        known.0.insert(id, code.clone());
        code
    }
}
