//! Steps out of JIT code whose only frame is made by the stub that it was entered through.
//!
//! The rest of such code is reached by jumps and has no return to trace to. Guile and QEMU work so.

use super::Walker;
use super::general::Caller;
use crate::trace::prologue;

const MAX_STUB_BYTES: usize = 192;
/// QEMU's frame has 152.
const MAX_FRAME_WORDS: u64 = 256;

impl Walker<'_> {
    /// Looks for the return address of a call to a stub that makes a frame of just that size.
    pub(super) fn by_entry_stub(&mut self) -> Option<Caller> {
        let (stack, registers) = (self.memory.stack, self.registers.clone());
        let sp = registers.sp()?;
        let mut slots = (1..=MAX_FRAME_WORDS).map_while(|words| sp.checked_add(8 * words));
        slots.find_map(|slot| {
            let stub = self.jit_callee(stack.word(slot)?)?;
            let mut code = [0; MAX_STUB_BYTES];
            let row = prologue::entry_stub(&self.jit_text(stub, &mut code)?)?;
            let caller = self.try_row(&row, &registers).ok()?;
            (caller.registers.sp() == slot.checked_add(8)).then_some(caller)
        })
    }

    /// The JIT code that a binary called through a global variable, if that is how it came to `return_address`.
    fn jit_callee(&mut self, return_address: u64) -> Option<u64> {
        let (module, at) = self.regions.locate(return_address)?;
        let distance = module.text(at)?.pointer_called_before(at.0)?;
        let (pointer, mut bytes) = (return_address.wrapping_add_signed(distance), [0; 8]);
        let size = self.regions.space.read_jit_code(pointer, &mut bytes);
        let callee = u64::from_le_bytes(bytes);
        (size == bytes.len() && self.is_jit_code(callee)).then_some(callee)
    }
}
