//! One step by the full rules, with every register followed.

use std::sync::Arc;

use super::regions::Content;
use super::{Stop, Walker};
use crate::arch::Arch;
use crate::cfi::Detail;
use crate::fault::Fault;
use crate::plan::{self, Fallback, Plan};
use crate::registers::Registers;
use crate::row::Row;

/// Nested signals and stack switches that may take a walk down the stack.
const MAX_NON_ASCENDING_STEPS: usize = 64;
/// Any closer than this below sp is not on another stack.
const NEAR_SP: u64 = 256;
/// The sizes of address space that an aarch64 kernel can be built for. The
/// signature of a return address starts above.
const ARM_ADDRESS_BITS: [u32; 6] = [52, 48, 47, 42, 39, 36];

/// The next frame, not yet taken.
pub(super) struct Caller {
    pub(super) registers: Registers,
    pub(super) address: u64,
    pub(super) exact: bool,
    pub(super) inferred: bool,
}

impl Walker<'_> {
    pub(super) fn step(&mut self) -> Result<(), Stop> {
        let caller = match self.plan_at(self.address, self.exact)? {
            Some(plan) => self.by_plan(&plan)?,
            None => self.out_of_jit_code()?,
        };
        self.check_progress(&caller)?;
        self.push(caller.address, caller.exact, &caller.registers)?;
        self.inferred |= caller.inferred;
        if let (Some(start), Some(end)) = (self.registers.sp(), caller.registers.sp()) {
            self.large_frames.note(start..end);
        }
        (self.registers, self.exact) = (caller.registers, caller.exact);
        Ok(())
    }

    /// `None` in JIT code.
    pub(super) fn plan_at(&mut self, address: u64, exact: bool) -> Result<Option<Arc<Plan>>, Stop> {
        let region = self.regions.find(address);
        let region = region.ok_or(Stop::Unmapped { address })?;
        match (region.locate(address), &region.content) {
            (Some((module, at)), _) => {
                let make = || plan::make(module, at, exact, Detail::Full);
                Ok(Some(
                    self.caches.plans.get(region.keys.key(address, exact), make),
                ))
            }
            (None, Content::Jit) => Ok(None),
            (None, Content::Elf(_)) => Err(Stop::NoUnwindInfo),
            (None, Content::Missing) => Err(Stop::NoBinary),
        }
    }

    /// Adds a caller of which only the address is known.
    pub(super) fn push_address(&mut self, address: u64) -> Result<(), Stop> {
        self.push(address, false, &Registers::new(self.registers.arch()))
    }

    fn push(&mut self, address: u64, exact: bool, registers: &Registers) -> Result<(), Stop> {
        if self.frames.len() >= self.limit {
            return Err(Stop::TooDeep);
        }
        self.frames.push(address);
        self.states.push(address, exact, registers);
        self.address = address;
        Ok(())
    }

    fn by_plan(&mut self, plan: &Plan) -> Result<Caller, Stop> {
        match plan {
            Plan::Root => Err(Stop::Root),
            Plan::CoroutineRoot => {
                self.mark_trampoline();
                Err(Stop::Root)
            }
            Plan::AfterClone(_) if self.registers.get(0) == Some(0) => Err(Stop::Root),
            Plan::AfterClone(parent) => self.by_plan(parent),
            Plan::Row(row) => self.by_table(row),
            Plan::Guesses(guesses) => self.by_guesses(guesses),
            Plan::GoSwitch(switch) => self.back_to_goroutine(*switch),
            Plan::GoCallback(row) => self.out_of_callback(row),
            Plan::Malformed => self.by_tracing().ok_or(Stop::BadRule),
            Plan::Unknown => Err(Stop::NoUnwindInfo),
        }
    }

    pub(super) fn by_table(&mut self, row: &Row) -> Result<Caller, Stop> {
        if row.trampoline {
            self.mark_trampoline();
        }
        let registers = self.registers.clone();
        match self.follow(row, &registers) {
            // The walk starts again, and may then know the register.
            Err(Stop::UnknownRegister) if self.dropped_registers => Err(Stop::UnknownRegister),
            Err(Stop::UnknownRegister) => self.with_recovered_registers(row),
            Err(Stop::Unmapped { address }) if !row.interrupts => {
                if self.reached_null_frame(row) {
                    return Err(Stop::Root);
                }
                self.by_tracing().ok_or(Stop::Unmapped { address })
            }
            // No dump has what lies just below sp. The table of the 32-bit loader's `strcmp` points
            // there by mistake, and OpenSSL's AVX2 hashes keep their CFA there.
            Err(Stop::OutOfStack { wanted, sp })
                if (1..=NEAR_SP).contains(&sp.wrapping_sub(wanted)) =>
            {
                let caller = self
                    .with_copy_of_saved_sp(wanted, row)
                    .or_else(|| self.by_tracing());
                caller.ok_or(Stop::BadRule)
            }
            Err(stop @ Stop::OutOfStack { .. }) => {
                Err(self.past_the_dump_in_go(row).unwrap_or(stop))
            }
            result => result,
        }
    }

    /// The ABI's mark of the outermost frame, which coroutine libraries use. A wrong rule can also
    /// find zeros, so it counts only at a call, where exceptions depend on the table being right.
    fn reached_null_frame(&mut self, row: &Row) -> bool {
        let caller = row.apply(&self.registers, &self.memory);
        let null = caller.is_ok_and(|caller| caller.pc() == Some(0) && caller.fp() == Some(0));
        let reached = null && !self.exact;
        self.inferred |= reached && self.memory.take_used_live();
        reached
    }

    /// No call precedes a trampoline, so its own address says more than the one before.
    fn mark_trampoline(&mut self) {
        let pc = self.address.wrapping_add(1);
        if !self.exact
            && self.regions.find(pc).is_some()
            && let Some(last) = self.frames.last_mut()
        {
            *last = pc;
        }
    }

    /// Applies a row to the last frame's `registers`, and checks that it leads to code.
    pub(super) fn follow(&mut self, row: &Row, registers: &Registers) -> Result<Caller, Stop> {
        self.memory.take_used_live();
        let caller = row.apply(registers, &self.memory);
        self.checked_caller(row, caller.map_err(|fault| self.stop_at(fault))?)
    }

    /// Checks that the registers that `row` gave lead to code.
    pub(super) fn checked_caller(
        &mut self,
        row: &Row,
        mut caller: Registers,
    ) -> Result<Caller, Stop> {
        let before = u64::from(!row.interrupts);
        let raw = caller.pc().unwrap_or(0);
        let bits: &[u32] = match caller.arch() {
            Arch::Aarch64 => &ARM_ADDRESS_BITS,
            Arch::X86_64 | Arch::X86 => &[64],
        };
        let mut candidates = bits.iter().map(|bits| raw & u64::MAX >> (64 - bits));
        let Some(pc) = candidates.find(|pc| self.regions.find(pc.wrapping_sub(before)).is_some())
        else {
            let address = caller.arch().strip_signature(raw).wrapping_sub(before);
            return Err(Stop::Unmapped { address });
        };
        caller.set_pc(pc);
        Ok(Caller {
            registers: caller,
            address: pc.wrapping_sub(before),
            exact: row.interrupts,
            inferred: self.memory.take_used_live(),
        })
    }

    pub(super) fn stop_at(&self, fault: Fault) -> Stop {
        let sp = self.registers.sp().unwrap_or(0);
        match fault {
            Fault::Memory(wanted) => Stop::OutOfStack { wanted, sp },
            Fault::Register => Stop::UnknownRegister,
            Fault::Malformed => Stop::BadRule,
        }
    }

    /// A walk goes up the stack, except onto another stack or out of a function without a frame.
    fn check_progress(&mut self, caller: &Caller) -> Result<(), Stop> {
        let (old, new) = (self.registers.sp(), caller.registers.sp());
        let place = (caller.address, new.unwrap_or(0));
        if new > old {
            return Ok(());
        }
        let stuck = new == old && !self.exact;
        if stuck
            || self.non_ascending_steps.contains(&place)
            || self.non_ascending_steps.len() == MAX_NON_ASCENDING_STEPS
        {
            return Err(Stop::BadRule);
        }
        self.non_ascending_steps.push(place);
        Ok(())
    }

    /// What the code of the last frame offers in place of its table's row.
    pub(super) fn fallback(&mut self) -> Option<Arc<Fallback>> {
        let (address, exact) = (self.address, self.exact);
        let region = self.regions.find(address)?;
        let (module, at) = region.locate(address)?;
        let key = region.keys.key(address, exact);
        Some(
            self.caches
                .fallbacks
                .get(key, || plan::fallback(module, at, exact)),
        )
    }
}
