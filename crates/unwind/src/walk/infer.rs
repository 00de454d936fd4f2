//! Steps that rest on a guess. Each must lead to an address that follows a call.

use std::sync::Arc;

use super::general::Caller;
use super::regions::Content;
use super::{Stop, Walker};
use crate::cfi::Detail;
use crate::elf::ElfAddress;
use crate::plan::{Guess, Risk};
use crate::registers::Registers;
use crate::row::{Cfa, Row, Rule};
use crate::stack::{Memory, Stack, Window};
use crate::trace::{Flow, idioms};

/// How far above sp a frame of variable size is searched for its return address.
const MAX_SCAN: u64 = 1 << 20;

/// The most that realigned assembly takes of the stack.
const SMALL_FRAME: u64 = 4096;
/// The size up to which a function that never returns may well have no frame, like `_exit`.
const SMALL_FUNCTION: u64 = 128;

/// What lies before a supposed return address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallSite {
    /// A call of this address in the process.
    DirectCall(u64),
    /// A call through a pointer, a trampoline that handlers return to, or code that is not at hand.
    Plausible,
    NoCall,
}

impl Walker<'_> {
    /// `address` is the supposed return address less one.
    pub(super) fn call_site(&mut self, address: u64) -> CallSite {
        let Some(region) = self.regions.find(address) else {
            return CallSite::NoCall;
        };
        let Some((module, at)) = region.locate(address) else {
            return match region.content {
                Content::Jit | Content::Missing => CallSite::Plausible,
                Content::Elf(_) => CallSite::NoCall,
            };
        };
        let Some(text) = module.text(at) else {
            return CallSite::NoCall;
        };
        let pc = at.0.wrapping_add(1);
        match text.call_before(pc, |target| module.layout.is_code(ElfAddress(target))) {
            Some(Flow::Call(Some(target))) => {
                CallSite::DirectCall(address.wrapping_add(target.wrapping_sub(at.0)))
            }
            Some(_) => CallSite::Plausible,
            None if idioms::signal_return(&text, pc, false).is_some() => CallSite::Plausible,
            None if idioms::ends_coroutine(&text, pc) => CallSite::Plausible,
            None if idioms::resumes_v8_frame(&text, pc) => CallSite::Plausible,
            None => CallSite::NoCall,
        }
    }

    /// Follows a row that may be wrong. The error is [`Stop::NoUnwindInfo`] if it proves to be.
    pub(super) fn try_row(&mut self, row: &Row, registers: &Registers) -> Result<Caller, Stop> {
        let sp = registers.sp().unwrap_or(0);
        let caller = self.follow(row, registers).map_err(|stop| match stop {
            Stop::OutOfStack { wanted, .. } if wanted.wrapping_sub(sp) < MAX_SCAN => stop,
            Stop::UnknownRegister => stop,
            _ => Stop::NoUnwindInfo,
        })?;
        let word = u64::from(registers.arch().word());
        let new_sp = caller.registers.sp().unwrap_or(0);
        // The JVM's interpreter takes its return address off the stack and pushes it again lower down.
        let lowest = sp.saturating_sub(if self.exact { SMALL_FRAME } else { 0 });
        if new_sp < lowest
            || new_sp % word != 0
            || self.call_site(caller.address) == CallSite::NoCall
        {
            return Err(Stop::NoUnwindInfo);
        }
        let inferred = true;
        Ok(Caller { inferred, ..caller })
    }

    pub(super) fn by_guesses(&mut self, guesses: &[Guess]) -> Result<Caller, Stop> {
        let registers = self.registers.clone();
        for guess in guesses {
            match self.try_row(&guess.row, &registers) {
                Ok(caller)
                    if guess.risk == Risk::SkipsFrame
                        && self.calls_described_code(caller.address) => {}
                Ok(caller)
                    if guess.risk == Risk::StaleReturnAddress
                        && !self.calls_nearby_code(caller.address) => {}
                Err(Stop::NoUnwindInfo) => {}
                Err(Stop::UnknownRegister) if guess.risk != Risk::None => {}
                // A guess that cannot be checked may well be right, so no later one is taken.
                result => return result,
            }
        }
        Err(Stop::NoUnwindInfo)
    }

    /// A frame pointer that leads to a call of a function with a table is that function's: the
    /// frame being left, which has none, did not set it.
    fn calls_described_code(&mut self, address: u64) -> bool {
        let CallSite::DirectCall(target) = self.call_site(address) else {
            return false;
        };
        let located = self.regions.locate(target);
        located.is_some_and(|(module, at)| module.eh_frame(at, Detail::Brief).is_some())
    }

    /// Whether the call at `address` leads to code shortly before the last frame's.
    fn calls_nearby_code(&mut self, address: u64) -> bool {
        let here = self.address;
        matches!(self.call_site(address), CallSite::DirectCall(target) if here.wrapping_sub(target) < SMALL_FUNCTION)
    }

    /// Leaves a frame by its code, where its table is wrong.
    pub(super) fn by_tracing(&mut self) -> Option<Caller> {
        let fallback = self.fallback()?;
        self.by_guesses(fallback.traced.as_slice()).ok()
    }

    /// Follows a row that loads a saved stack pointer from `missing`, with a copy of it from
    /// further up the frame. Little else on a stack points at a return address.
    pub(super) fn with_copy_of_saved_sp(&mut self, missing: u64, row: &Row) -> Option<Caller> {
        let (dump, sp) = (self.memory.stack.dump, self.registers.sp()?);
        let word = self.registers.arch().word();
        let slots = (sp..sp.saturating_add(SMALL_FRAME)).step_by(word.into());
        for slot in slots.take_while(|_| matches!(row.cfa, Cfa::Expression(_))) {
            let value = self.memory.read(slot, word)?;
            if value.wrapping_sub(slot) >= SMALL_FRAME {
                continue;
            }
            let copy = [Window {
                start: missing,
                bytes: &value.to_le_bytes(),
            }];
            let stack = Stack::new(dump).with_live(&copy);
            if let Ok(registers) = row.apply(&self.registers, &Memory::new(&stack))
                && let Ok(caller) = self.checked_caller(row, registers)
                && self.call_site(caller.address) != CallSite::NoCall
            {
                let inferred = true;
                return Some(Caller { inferred, ..caller });
            }
        }
        None
    }

    /// Follows a row whose frame pointer, or other base, was not recorded.
    pub(super) fn with_recovered_registers(&mut self, row: &Row) -> Result<Caller, Stop> {
        let (Some(sp), Some(fallback)) = (self.registers.sp(), self.fallback()) else {
            return Err(Stop::UnknownRegister);
        };
        let mut registers = self.registers.clone();
        for &(register, distance) in &fallback.pointers {
            if registers.get(register).is_none() {
                registers.set(register, sp.wrapping_add_signed(distance.into()));
            }
        }
        match self.try_row(row, &registers) {
            Err(Stop::UnknownRegister | Stop::NoUnwindInfo) => {}
            result => return result,
        }
        let scanned = fallback
            .function
            .and_then(|start| self.scan(row, start, sp));
        scanned.ok_or(Stop::UnknownRegister)
    }

    /// Searches a frame of variable size for the return address of a call of its function.
    ///
    /// An earlier call may have left one behind in memory that is not yet written, so there must
    /// be just one.
    fn scan(&mut self, row: &Row, function: ElfAddress, sp: u64) -> Option<Caller> {
        let (&Cfa::Register(base, cfa), &Rule::At(slot)) = (&row.cfa, &row.return_address) else {
            return None;
        };
        let (module, at) = self.regions.locate(self.address)?;
        let (module, arch) = (Arc::clone(module), module.arch());
        let start = self.address.wrapping_sub(at.0.wrapping_sub(function.0));
        let mut found = None;
        for address in (sp..sp.saturating_add(MAX_SCAN)).step_by(arch.word().into()) {
            let Some(word) = self.memory.read(address, arch.word()) else {
                break;
            };
            // A direct call comes from the same module, so most words need no search.
            let caller = arch.strip_signature(word).wrapping_sub(1);
            let near = ElfAddress(function.0.wrapping_add(caller.wrapping_sub(start)));
            if module.layout.is_code(near)
                && self.call_site(caller) == CallSite::DirectCall(start)
                && found.replace(address).is_some()
            {
                return None;
            }
        }
        let mut registers = self.registers.clone();
        let offset = i64::from(cfa) + i64::from(slot);
        registers.set(base, found?.wrapping_add_signed(-offset));
        self.try_row(row, &registers).ok()
    }
}
