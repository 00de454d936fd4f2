//! What is known of one running JVM.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::code_cache::CodeCache;
use super::layout::Layout;
use super::methods::Methods;
use super::object::pointer_at;
use super::unloading::Unloading;
use crate::{Function, FunctionId, Functions, Language, Memory, When};

pub(super) struct Vm {
    pub layout: Layout,
    pub functions: Arc<Functions>,
    /// The address of `StubCodeDesc::_list`.
    pub stub_list: Option<u64>,
    pub code: CodeCache,
    pub methods: Mutex<Methods>,
    pub unloading: Unloading,
    call_stub_return: OnceLock<u64>,
}

impl Vm {
    pub fn new(layout: Layout, stub_list: Option<u64>, functions: Arc<Functions>) -> Self {
        Self {
            layout,
            functions,
            stub_list,
            code: CodeCache::default(),
            methods: Mutex::default(),
            unloading: Unloading::default(),
            call_stub_return: OnceLock::new(),
        }
    }

    /// For generated code that is no method.
    pub fn stub(&self, name: &str) -> FunctionId {
        let function = Function::new(Language::Java, name.into(), String::new(), 0);
        self.functions.id(function)
    }
}

/// The JVM as one sample's walk sees it.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub vm: &'a Vm,
    pub memory: &'a dyn Memory,
    pub when: When,
}

impl View<'_> {
    /// Where a Java method returns to if C++ called it.
    pub fn call_stub_return(self) -> Option<u64> {
        let read = || pointer_at(self.memory, self.vm.layout.call_stub_return);
        get_or_read(&self.vm.call_stub_return, read).copied()
    }
}

/// Fills `cell` without making other threads wait for `read`, which may block.
pub(super) fn get_or_read<T>(cell: &OnceLock<T>, read: impl FnOnce() -> Option<T>) -> Option<&T> {
    cell.get().or_else(|| {
        let value = read()?;
        Some(cell.get_or_init(|| value))
    })
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Why a frame has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    /// The memory is gone, or does not hold what it should.
    Unreadable,
    /// It may have held something else when the sample was taken.
    Replaced,
}
