//! Steps out of code that was made at run time, by its runtime or its frame pointer.

use super::general::Caller;
use super::regions::Content;
use super::{Stop, Walker};
use crate::arch::Arch;
use crate::fault::Fault;
use crate::registers::Registers;
use crate::row::Row;
use crate::space::{JitFrame, JitStep};
use crate::stack::Stack;
use crate::trace::Text;
use crate::trace::forward::{self, Exit};

/// Enough code to get from any instruction of a prologue or an epilogue to its end.
const CODE_AHEAD: usize = 192;
/// How far either way a trace to a return may go.
const CODE_AROUND: u64 = 8192;
/// JIT code may change, so such traces cannot be cached, and a walk gets only so many.
pub(super) const MAX_TRACES: u8 = 3;
const MAX_CALL_SIZE: usize = 8;
/// In words: HotSpot's entry frame, and twice the 255 arguments that a Java method can have.
const MAX_PAIR_DEPTH: u64 = 600;

impl Walker<'_> {
    pub(super) fn out_of_jit_code(&mut self) -> Result<Caller, Stop> {
        if let Some(result) = self.by_runtime() {
            return result;
        }
        match self.by_jit_frame_pointer() {
            Ok(caller) if self.skips_java_frames(&caller) => {
                self.back_to_interpreter().ok_or(Stop::NoUnwindInfo)
            }
            // HotSpot's adapters move the stack pointer between frames, which no trace can see.
            Err(stop @ (Stop::NoUnwindInfo | Stop::UnknownRegister))
                if self.exact || !self.regions.space.holds_hotspot() =>
            {
                let caller = self.by_tracing_jit_code().or_else(|| self.by_entry_stub());
                caller.ok_or(stop)
            }
            result => result,
        }
    }

    /// Whether the frame pointer that led to `caller` belongs to a frame further out.
    ///
    /// HotSpot's compiled methods save the register below their return address, and then may never
    /// set it. It still points to the interpreted frame or the entry from C++ that called the first
    /// of them, and that method's saved pair lies in between. Compiled frames hold stale pairs, so
    /// only those two kinds of frame are searched, which do not.
    fn skips_java_frames(&mut self, caller: &Caller) -> bool {
        let (Some(sp), Some(fp)) = (self.registers.sp(), self.registers.fp()) else {
            return false;
        };
        if self.registers.arch() != Arch::X86_64 || caller.registers.sp() != fp.checked_add(16) {
            return false;
        }
        let stack = self.memory.stack;
        // The adapter to compiled code may copy the return address down, past stale words. The
        // original shows that this frame is the one that made the call.
        let pc = self.registers.pc();
        let end = match interpreted_call_sp(stack, fp) {
            Some(end) if stack.word(end.wrapping_sub(8)) == pc => return false,
            // Before a prologue and after an epilogue there is no pair.
            Some(end) if self.exact && self.has_called(sp, end) => {
                return self.regions.space.holds_hotspot();
            }
            Some(end) => end,
            None if !self.is_jit_code(caller.address) => fp,
            None => return false,
        };
        let slots = (1..=MAX_PAIR_DEPTH).map_while(|words| end.checked_sub(8 * (words + 1)));
        let mut return_addresses = slots
            .take_while(|&slot| slot >= sp)
            .filter(|&slot| stack.word(slot) == Some(fp))
            .filter_map(|slot| stack.word(slot + 8));
        return_addresses.any(|it| Some(it) != pc && self.is_jit_code(it))
            && self.regions.space.holds_hotspot()
    }

    /// Whether a return address shows that an interpreted frame's call from `call_sp` has begun.
    fn has_called(&mut self, sp: u64, call_sp: u64) -> bool {
        let (stack, slot) = (self.memory.stack, call_sp.saturating_sub(8));
        let mut words = [sp, slot].into_iter().filter_map(|it| stack.word(it));
        sp <= slot && words.any(|it| self.is_jit_code(it))
    }

    /// For the callee of an interpreted frame, while it has no frame of its own.
    fn back_to_interpreter(&mut self) -> Option<Caller> {
        /// The adapter aligns the stack. Further down, a copy of the return address may be stale.
        const MAX_SHIFT: u64 = 16;
        let (stack, registers) = (self.memory.stack, self.registers.clone());
        let slot = interpreted_call_sp(stack, registers.fp()?)?.checked_sub(8)?;
        let sp = registers.sp()?;
        if !self.exact || slot.wrapping_sub(sp) > MAX_SHIFT || stack.word(sp) != stack.word(slot) {
            return None;
        }
        self.try_row(&Row::without_frame(registers.arch()), &registers)
            .ok()
    }

    pub(super) fn is_jit_code(&mut self, address: u64) -> bool {
        let region = self.regions.find(address);
        region.is_some_and(|region| matches!(region.content, Content::Jit))
    }

    fn by_runtime(&mut self) -> Option<Result<Caller, Stop>> {
        let (arch, stack) = (self.registers.arch(), self.memory.stack);
        let step = self.regions.space.step_jit_frame(&JitFrame {
            registers: &self.registers,
            is_exact: self.exact,
            stack,
        });
        let (pc, sp, fp, is_inferred) = match step {
            JitStep::Unknown => return None,
            JitStep::OutOfStack(wanted) => return Some(Err(self.stop_at(Fault::Memory(wanted)))),
            JitStep::Stop(stop) => return Some(Err(stop)),
            JitStep::Caller {
                pc,
                sp,
                fp,
                is_inferred,
            } => (pc, sp, fp, is_inferred),
        };
        let mut registers = Registers::new(arch);
        registers.set_pc(pc);
        registers.set_sp(sp);
        registers.assign(arch.fp(), fp);
        // The return address lies just below the caller's frame.
        let used_live = stack.is_late && stack.dump.read(sp.wrapping_sub(8), 8).is_none();
        let caller = self.checked_caller(&forward::frame_pointer_row(arch), registers);
        Some(caller.map(|caller| Caller {
            inferred: is_inferred || used_live,
            ..caller
        }))
    }

    /// For compilers that keep no frame pointer, such as PCRE2's.
    fn by_tracing_jit_code(&mut self) -> Option<Caller> {
        self.jit_traces_left = self.jit_traces_left.checked_sub(1)?;
        let region = self.regions.find(self.address)?.start;
        let pc = self.address.wrapping_add((!self.exact).into());
        let mut code = vec![0; 2 * CODE_AROUND as usize];
        let text = self.jit_text(pc.saturating_sub(CODE_AROUND).max(region), &mut code)?;
        let Exit::Certain(row) = forward::to_exit(&text, pc, self.exact)? else {
            return None;
        };
        let caller = self.try_row(&row, &self.registers.clone()).ok()?;
        self.may_follow_jit_call(caller.address).then_some(caller)
    }

    fn by_jit_frame_pointer(&mut self) -> Result<Caller, Stop> {
        if self.exact {
            let mut code = [0; CODE_AHEAD];
            if let Some(text) = self.jit_text(self.address, &mut code) {
                return self.by_jit_rows(&forward::to_frame(&text, self.address));
            }
            if let Some(caller) = self.by_top_of_stack() {
                return Ok(caller);
            }
        }
        let registers = self.registers.clone();
        self.try_row(&forward::frame_pointer_row(registers.arch()), &registers)
    }

    /// Without the code, the top word is the only sign of a function that has no frame just now.
    fn by_top_of_stack(&mut self) -> Option<Caller> {
        let mut registers = self.registers.clone();
        let (arch, sp) = (registers.arch(), registers.sp()?);
        let row = if Some(self.memory.read(sp, arch.word())?) == registers.fp() {
            registers.set(arch.fp(), sp);
            forward::frame_pointer_row(arch)
        } else {
            // The JVM's frames often have an old return address on top, but they keep sp aligned.
            (arch == Arch::X86_64 && sp % 16 == 8).then(|| Row::without_frame(arch))?
        };
        self.try_row(&row, &registers).ok()
    }

    /// Takes the first row that leads to a call. The last is the most reliable.
    fn by_jit_rows(&mut self, rows: &[Row]) -> Result<Caller, Stop> {
        let registers = self.registers.clone();
        let (last, doubtful) = rows.split_last().ok_or(Stop::NoUnwindInfo)?;
        for row in doubtful {
            if let Ok(caller) = self.try_row(row, &registers)
                && self.may_follow_jit_call(caller.address)
            {
                return Ok(caller);
            }
        }
        self.try_row(last, &registers)
    }

    /// JIT regions hold data too, so a pointer into one need not be a return address.
    fn may_follow_jit_call(&mut self, address: u64) -> bool {
        if !self.is_jit_code(address) {
            return true;
        }
        let pc = address.wrapping_add(1);
        let mut code = [0; MAX_CALL_SIZE];
        let text = self.jit_text(pc.wrapping_sub(MAX_CALL_SIZE as u64), &mut code);
        let is_code = |target| self.regions.find(target).is_some();
        text.is_some_and(|text| text.call_before(pc, is_code).is_some())
    }

    pub(super) fn jit_text<'b>(&mut self, start: u64, buffer: &'b mut [u8]) -> Option<Text<'b>> {
        let size = self.regions.space.read_jit_code(start, buffer);
        let bytes = buffer.get(..size).filter(|bytes| !bytes.is_empty())?;
        let arch = self.registers.arch();
        Some(Text { arch, start, bytes })
    }
}

/// If `fp` is that of a frame of HotSpot's interpreter that is calling a method: its stack pointer
/// at the call.
fn interpreted_call_sp(stack: &Stack<'_>, fp: u64) -> Option<u64> {
    /// In words. JDK 8 has one slot fewer than the later ones.
    const FIXED_FRAME: std::ops::RangeInclusive<u64> = 8..=9;
    const MAX_FRAME: u64 = 1 << 20;
    // From JDK 21 these slots hold a number of words from `fp`.
    let slot = |words: u64| {
        let value = stack.word(fp.checked_sub(8 * words)?)?;
        let is_relative = value.cast_signed() < 0;
        Some(match is_relative {
            true => fp.wrapping_add(value.wrapping_mul(8)),
            false => value,
        })
    };
    let (sender_sp, call_sp) = (slot(1)?, slot(2)?);
    let is_frame = (16..MAX_FRAME).contains(&sender_sp.wrapping_sub(fp))
        && fp.wrapping_sub(call_sp) < MAX_FRAME
        && FIXED_FRAME.into_iter().any(|words| {
            // The last slot points to the end of the monitors, which follow it.
            slot(words).is_some_and(|end| (call_sp..=fp - 8 * words).contains(&end))
        });
    is_frame.then_some(call_sp)
}
