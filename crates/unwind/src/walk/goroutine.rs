//! The step from a Go thread's system stack back to the goroutine that it works for.

use std::convert::Infallible;

use super::general::Caller;
use super::infer::CallSite;
use super::{Stop, Walker};
use crate::arch::Arch;
use crate::elf::ElfAddress;
use crate::fault::Fault;
use crate::go::{Site, Switch};
use crate::plan::Plan;
use crate::row::{Cfa, Row};
use crate::trace::forward;

impl<'a> Walker<'a> {
    pub(super) fn back_to_goroutine(&mut self, switch: Switch) -> Result<Caller, Stop> {
        let registers = self.registers.clone();
        let fp = registers.fp().ok_or(Stop::UnknownRegister)?;
        if let Some(chain @ [first, ..]) = self.chain_from(fp) {
            self.add_hidden_caller(switch, first.wrapping_sub(1))?;
            let Err(stop) = self.finish_with(chain, fp);
            return Err(stop);
        }
        let row = forward::frame_pointer_row(registers.arch());
        let mut caller = self.follow(&row, &registers).map_err(|stop| match stop {
            Stop::OutOfStack { .. } => self.stop_at(Fault::Memory(fp)),
            _ => Stop::NoUnwindInfo,
        })?;
        self.add_hidden_caller(switch, caller.address)?;
        caller.inferred = true;
        Ok(caller)
    }

    /// A thread that C started borrows a goroutine, whose root is made up. The real callers are on
    /// the thread's own stack.
    pub(super) fn out_of_callback(&mut self, row: &Row) -> Result<Caller, Stop> {
        let caller = self.by_table(row)?;
        match self.plan_at(caller.address, caller.exact)?.as_deref() {
            Some(Plan::Root) => Err(Stop::NoUnwindInfo),
            _ => Ok(caller),
        }
    }

    /// Finishes a Go stack that goes on outside the dump, as below a signal handler.
    pub(super) fn past_the_dump_in_go(&mut self, row: &Row) -> Option<Stop> {
        let (module, _) = self.regions.locate(self.address)?;
        module.go().filter(|_| module.arch() == Arch::X86_64)?;
        let Cfa::Register(base, offset) = row.cfa else {
            return None;
        };
        // The frame pointer must be this function's own, just below its return address.
        let record = self
            .registers
            .get(base)?
            .wrapping_add_signed(i64::from(offset) - 16);
        let chain = self.chain_from(self.registers.fp().filter(|&fp| fp == record)?)?;
        let Err(stop) = self.finish_with(chain, record);
        Some(stop)
    }

    /// The return addresses that the kernel found from the frame record at `fp` onwards.
    ///
    /// Its walk is repeated in the memory at hand, to be sure that it came through this record.
    fn chain_from(&self, fp: u64) -> Option<&'a [u64]> {
        let stack = self.memory.stack;
        let (mut record, mut chain) = (self.first_fp?, stack.chain.get(1..)?);
        while record != fp {
            let (&first, rest) = chain.split_first()?;
            (stack.word(record.wrapping_add(8))? == first).then_some(())?;
            (record, chain) = (stack.word(record)?, rest);
        }
        Some(chain).filter(|chain| !chain.is_empty())
    }

    /// Adds the caller of a switch that has no frame. `next` is the frame after that.
    fn add_hidden_caller(&mut self, switch: Switch, next: u64) -> Result<(), Stop> {
        if switch.has_frame {
            return Ok(());
        }
        let called = match self.call_site(next) {
            CallSite::DirectCall(target) => Some(target),
            _ => None,
        };
        let callee = self.frames[self.first..].iter().rev().nth(1).copied();
        let (module, at) = self
            .regions
            .locate(self.address)
            .ok_or(Stop::NoUnwindInfo)?;
        let bias = self.address.wrapping_sub(at.0);
        let within = |address: u64| ElfAddress(address.wrapping_sub(bias));
        let site = Site {
            switch: switch.function,
            callee: callee.map(within),
            caller: called.map(within),
        };
        let found = module.resolve_go_site(&site);
        let address = found.map(|found| found.0.wrapping_add(bias).wrapping_sub(1));
        let address = address.filter(|&address| self.regions.find(address).is_some());
        self.push_address(address.ok_or(Stop::NoUnwindInfo)?)?;
        self.inferred = true;
        Ok(())
    }

    fn finish_with(&mut self, chain: &[u64], fp: u64) -> Result<Infallible, Stop> {
        for (index, pc) in chain.iter().enumerate() {
            let address = pc.wrapping_sub(1);
            let plan = self.plan_at(address, false)?.ok_or(Stop::NoUnwindInfo)?;
            self.push_address(address)?;
            self.inferred = true;
            match *plan {
                Plan::Root => return Err(Stop::Root),
                // Below an injected call lies a function that may have had no frame yet.
                Plan::Row(ref row) if !row.interrupts => {}
                // A signal has interrupted work on the system stack.
                Plan::GoSwitch(switch) => {
                    let Some(next) = chain.get(index + 1) else {
                        break;
                    };
                    self.add_hidden_caller(switch, next.wrapping_sub(1))?;
                }
                _ => return Err(Stop::NoUnwindInfo),
            }
        }
        // The kernel stops at 127 frames.
        Err(self.stop_at(Fault::Memory(fp)))
    }
}
