//! One step by the full rules.

use super::regions::Content;
use super::{Stop, Walker};
use crate::plan::{self, Plan};
use crate::row::{Fault, Kind};

impl Walker<'_> {
    pub(super) fn step(&mut self) -> Result<(), Stop> {
        let address = self.address;
        let region = self
            .regions
            .find(address)
            .ok_or(Stop::Unmapped { address })?;
        let Some((module, at)) = region.locate(address) else {
            return Err(match region.content {
                Content::Missing => Stop::NoBinary,
                _ => Stop::NoUnwindInfo,
            });
        };
        let key = region.keys.key(address, self.exact);
        let plan = self
            .caches
            .plans
            .get(key, || plan::make(module, at, self.exact));
        let row = match &*plan {
            Plan::Root => return Err(Stop::Root),
            Plan::Malformed => return Err(Stop::BadRule),
            Plan::Unknown => return Err(Stop::NoUnwindInfo),
            Plan::Row(row) => row,
        };
        let sp = self.registers.sp().unwrap_or(0);
        let caller = row
            .apply(&self.registers, &self.memory)
            .map_err(|fault| match fault {
                Fault::Memory(wanted) => Stop::OutOfStack { wanted, sp },
                Fault::Register => Stop::UnknownRegister,
                Fault::Malformed => Stop::BadRule,
            })?;
        let exact = row.kind == Kind::Signal;
        let address = caller.pc().unwrap_or(0).wrapping_sub((!exact).into());
        self.regions
            .find(address)
            .ok_or(Stop::Unmapped { address })?;
        if self.frames.len() >= self.limit {
            return Err(Stop::TooDeep);
        }
        self.frames.push(address);
        self.inferred |= self.memory.take_used_live();
        (self.registers, self.address, self.exact) = (caller, address, exact);
        Ok(())
    }
}
