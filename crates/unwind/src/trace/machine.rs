//! The state of a processor in terms of its state at the start of a trace.

use crate::arch::{Arch, Reg};
use crate::value::Value;

/// Enough for a prologue's saves and a call's arguments. Later stores are not remembered.
const MAX_STORES: usize = 96;

/// Registers and stored words. `None` is a value that the trace cannot follow.
#[derive(Clone)]
pub(super) struct Machine {
    pub(super) arch: Arch,
    /// The address of the instruction being run.
    pub(super) at: u64,
    sp: Value,
    registers: [Option<Value>; 32],
    stores: Vec<(Value, Option<Value>)>,
}

impl Machine {
    pub(super) fn new(arch: Arch, at: u64) -> Self {
        Self {
            arch,
            at,
            sp: Value::of(arch.sp()),
            registers: std::array::from_fn(|number| Some(Value::of(number as Reg))),
            stores: Vec::new(),
        }
    }

    pub(super) fn sp(&self) -> Value {
        self.sp
    }

    pub(super) fn get(&self, register: Reg) -> Option<Value> {
        match register == self.arch.sp() {
            true => Some(self.sp),
            false => self.registers[usize::from(register)],
        }
    }

    /// `register + offset`.
    pub(super) fn sum(&self, register: Reg, offset: i64) -> Option<Value> {
        self.get(register)?.plus(offset)
    }

    pub(super) fn set(&mut self, register: Reg, value: Option<Value>) {
        if register != self.arch.sp() {
            self.registers[usize::from(register)] = value;
            return;
        }
        // A realigned stack gets a base of its own, so that what is saved on it can be found again.
        self.sp = value.unwrap_or(Value::computed_sp(self.at));
    }

    pub(super) fn load(&self, address: Option<Value>) -> Option<Value> {
        let address = address?;
        match self.stores.iter().find(|(slot, _)| *slot == address) {
            Some(&(_, value)) => value,
            None => address.loaded(),
        }
    }

    pub(super) fn store(&mut self, address: Option<Value>, value: Option<Value>) {
        let Some(address) = address else { return };
        if let Some(store) = self.stores.iter_mut().find(|(slot, _)| *slot == address) {
            store.1 = value;
        } else if self.stores.len() < MAX_STORES {
            self.stores.push((address, value));
        }
    }

    pub(super) fn was_stored(&self, address: Value) -> bool {
        self.stores.iter().any(|(slot, _)| *slot == address)
    }

    /// The slots that hold `value`, in the order of their first use.
    pub(super) fn slots_of(&self, value: Value) -> impl Iterator<Item = Value> {
        let holding = self
            .stores
            .iter()
            .filter(move |store| store.1 == Some(value));
        holding.map(|store| store.0)
    }

    /// What a call does, once it has returned. Code reads no other register after a call unless it
    /// knows it to be kept, as x264's assembly does with a saved stack pointer.
    pub(super) fn forget_results(&mut self) {
        self.set(0, None);
        if let Some(link) = self.arch.link() {
            self.set(link, None);
        }
    }
}
