//! What x86 instructions, 32-bit and 64-bit, do to a [`Machine`].

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};

use super::machine::Machine;
use super::{Flow, Text};
use crate::arch::{Arch, Reg};
use crate::value::Value;

/// DWARF's numbers on x86-64, in the order of the instruction encoding. On x86 the two agree.
const DWARF_NUMBERS: [Reg; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

fn decode(text: &Text, address: u64) -> Option<Instruction> {
    let bits = 8 * u32::from(text.arch.word());
    let bytes = text.from(address);
    let instruction = Decoder::with_ip(bits, bytes, address, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

/// The general register that `register` is, or is part of.
fn containing(arch: Arch, register: Register) -> Option<Reg> {
    let full = Some(register.full_register()).filter(|full| full.is_gpr64())?;
    Some(match arch {
        Arch::X86 => full.number() as Reg,
        _ => DWARF_NUMBERS[full.number()],
    })
}

fn whole(arch: Arch, register: Register) -> Option<Reg> {
    containing(arch, register).filter(|_| register.size() == arch.word().into())
}

/// The length of the instruction at `address` and where control goes after it.
pub(super) fn flow(text: &Text, address: u64) -> Option<(u64, Flow)> {
    let instruction = decode(text, address)?;
    Some((instruction.len() as u64, flow_of(text, &instruction)))
}

fn flow_of(text: &Text, instruction: &Instruction) -> Flow {
    let target = instruction.near_branch_target();
    match (instruction.mnemonic(), instruction.flow_control()) {
        (Mnemonic::Nop, _) => Flow::Padding,
        // 32-bit code is padded with `lea 0(%esi), %esi`.
        (Mnemonic::Lea, _)
            if instruction.memory_base() == instruction.op0_register()
                && instruction.memory_index() == Register::None
                && instruction.memory_displacement64() == 0 =>
        {
            Flow::Padding
        }
        (Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int, _) => Flow::Syscall,
        // 32-bit glibc enters the kernel through a pointer in its thread block.
        (Mnemonic::Call, _) if instruction.segment_prefix() == Register::GS => Flow::Syscall,
        // Position-independent 32-bit code calls, at any stack depth, only to learn its address.
        (Mnemonic::Call, FlowControl::Call)
            if target == instruction.next_ip() || is_pc_thunk(text, target) =>
        {
            Flow::Next
        }
        (Mnemonic::Call, FlowControl::Call) => Flow::Call(Some(target)),
        (Mnemonic::Call, _) => Flow::Call(None),
        (Mnemonic::Ret, _) => Flow::Return,
        (Mnemonic::Hlt, _) => Flow::Halt,
        (_, FlowControl::Next | FlowControl::XbeginXabortXend) => Flow::Next,
        (_, FlowControl::UnconditionalBranch) => Flow::Jump(target),
        (_, FlowControl::ConditionalBranch) => Flow::Branch(target),
        (_, FlowControl::IndirectBranch) => indirect_jump(text, instruction),
        _ => Flow::Halt,
    }
}

/// Whether the function at `address` is `mov (%esp), %reg; ret`.
pub(super) fn is_pc_thunk(text: &Text, address: u64) -> bool {
    text.arch == Arch::X86 && matches!(text.from(address), [0x8b, _, 0x24, 0xc3, ..])
}

/// Whether the jump at `address` takes its target from a table, as a `switch` does.
pub(super) fn jumps_by_table(text: &Text, address: u64) -> bool {
    text.arch != Arch::Aarch64
        && decode(text, address).is_some_and(|it| it.memory_index() != Register::None)
}

fn indirect_jump(text: &Text, instruction: &Instruction) -> Flow {
    if instruction.op0_kind() != OpKind::Memory || instruction.memory_index() != Register::None {
        return Flow::Indirect;
    }
    // The first entry of a PLT pushes a word from the GOT, on top of the symbol's number.
    let resolver = matches!(
        text.before(instruction.ip()),
        [.., 0xff, 0x35, _, _, _, _] | [.., 0xff, 0xb3, 4, 0, 0, 0] | [.., 0xff, 0x31]
    );
    let pushed = if resolver { 2 * text.arch.word() } else { 0 };
    Flow::Tail { pushed }
}

/// Whether the instruction is one that functions start with.
pub(super) fn looks_like_prologue(text: &Text, address: u64) -> bool {
    decode(text, address).is_some_and(|instruction| {
        let register = whole(text.arch, instruction.op0_register());
        match instruction.mnemonic() {
            Mnemonic::Endbr64 | Mnemonic::Endbr32 => true,
            Mnemonic::Call => is_pc_thunk(text, instruction.near_branch_target()),
            Mnemonic::Push => register.is_some(),
            Mnemonic::Sub => register == Some(text.arch.sp()),
            _ => false,
        }
    })
}

/// Runs the instruction at `machine.at`. Calls and returns leave the machine as it is.
pub(super) fn execute(
    text: &Text,
    machine: &mut Machine,
    info: &mut InstructionInfoFactory,
) -> Option<(u64, Flow)> {
    let instruction = decode(text, machine.at)?;
    let flow = flow_of(text, &instruction);
    match flow {
        Flow::Next if instruction.mnemonic() == Mnemonic::Call => {
            let target = instruction.near_branch_target();
            match text.from(target) {
                [_, operands, ..] if is_pc_thunk(text, target) => {
                    machine.set(operands >> 3 & 7, None)
                }
                _ => push(machine, None),
            }
        }
        Flow::Syscall => machine.set(0, None),
        Flow::Next if follow(&instruction, machine).is_none() => {
            forget_written(&instruction, machine, info);
        }
        _ => {}
    }
    Some((instruction.len() as u64, flow))
}

fn push(machine: &mut Machine, value: Option<Value>) {
    let sp = machine.sp().plus(-i64::from(machine.arch.word()));
    machine.set(machine.arch.sp(), sp);
    machine.store(sp, value);
}

fn pop(machine: &mut Machine, register: Reg) {
    let sp = machine.sp();
    machine.set(machine.arch.sp(), sp.plus(machine.arch.word().into()));
    machine.set(register, machine.load(Some(sp)));
}

/// Runs the instructions that move whole words about. `None` for the others.
fn follow(instruction: &Instruction, machine: &mut Machine) -> Option<()> {
    let arch = machine.arch;
    let signed = |value: u64| match arch {
        Arch::X86 => i64::from(value as i32),
        _ => value.cast_signed(),
    };
    let address = whole(arch, instruction.memory_base())
        .filter(|_| instruction.memory_index() == Register::None)
        .and_then(|base| machine.sum(base, signed(instruction.memory_displacement64())));
    let operand = |index| match instruction.op_kind(index) {
        OpKind::Register => machine.get(whole(arch, instruction.op_register(index))?),
        OpKind::Memory => machine.load(address),
        _ => None,
    };
    let destination = whole(arch, instruction.op0_register());
    match instruction.mnemonic() {
        Mnemonic::Push => push(machine, operand(0)),
        Mnemonic::Pop => pop(machine, destination?),
        Mnemonic::Leave => {
            machine.set(arch.sp(), machine.get(arch.fp()));
            pop(machine, arch.fp());
        }
        Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
            machine.store(address, operand(1));
        }
        Mnemonic::Mov => machine.set(destination?, operand(1)),
        Mnemonic::Lea => machine.set(destination?, address),
        mnemonic @ (Mnemonic::Add | Mnemonic::Sub) => {
            let amount = signed(instruction.try_immediate(1).ok()?);
            let amount = match mnemonic {
                Mnemonic::Add => amount,
                _ => amount.wrapping_neg(),
            };
            machine.set(destination?, machine.sum(destination?, amount));
        }
        _ => return None,
    }
    Some(())
}

fn forget_written(
    instruction: &Instruction,
    machine: &mut Machine,
    info: &mut InstructionInfoFactory,
) {
    let arch = machine.arch;
    let sp = machine.sp();
    let info = info.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
    for used in info.used_registers() {
        if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            && let Some(register) = containing(arch, used.register())
        {
            machine.set(register, None);
        }
    }
    // Such as `pushf`, and `pop` into memory.
    let moved = instruction.stack_pointer_increment();
    if moved != 0 {
        machine.set(arch.sp(), sp.plus(moved.into()));
    }
}

/// The call that ends at `address`, if the bytes can be read as one, with its target if direct.
///
/// This runs for every inferred frame, so it matches the few encodings and does not decode.
pub(super) fn call_before(
    text: &Text,
    address: u64,
    is_code: impl FnOnce(u64) -> bool,
) -> Option<Flow> {
    let before = text.before(address);
    if let &[.., 0xe8, a, b, c, d] = before {
        let target = address.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
        let target = text.arch.wrap(target);
        if is_code(target) {
            return Some(Flow::Call(Some(target)));
        }
    }
    let indirect = (2..=before.len().min(7)).any(|length| {
        let [0xff, modrm, ref rest @ ..] = before[before.len() - length..] else {
            return false;
        };
        let operand_size = match (modrm >> 6, modrm & 7) {
            (0, 4) if rest.first().is_some_and(|sib| sib & 7 == 5) => 5,
            (0, 5) | (2, 0..4 | 5..) => 4,
            (2, 4) => 5,
            (1, 4) => 2,
            (0, 4) | (1, _) => 1,
            _ => 0,
        };
        modrm >> 3 & 7 == 2 && rest.len() == operand_size
    });
    indirect.then_some(Flow::Call(None))
}
