//! Code that is recognised by its bytes: where threads and coroutines begin, and where signals return.

use std::ops::ControlFlow;

use super::paths::Search;
use super::{Flow, Text, x86};
use crate::arch::{Arch, Reg};
use crate::row::{Cfa, Row, Rule};

/// Stands for a word of a signal context that is not a general register.
const OTHER: Reg = Reg::MAX;

/// Code that makes the `sigreturn` system call, and the context that the kernel left for it.
struct Trampoline {
    code: &'static [u8],
    /// The offset in `code` of each place that a thread can be at, and from sp to the context then.
    places: &'static [(u64, i32)],
}

/// The trampolines of an architecture, and the register in each word of its signal context.
fn trampolines(arch: Arch) -> (&'static [Trampoline], &'static [Reg]) {
    const fn with(code: &'static [u8], places: &'static [(u64, i32)]) -> Trampoline {
        Trampoline { code, places }
    }
    const X86_64: &[Trampoline] = &[
        with(
            b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05",
            &[(0, 40), (7, 40), (9, 40)],
        ),
        with(b"\xb8\x0f\0\0\0\x0f\x05", &[(0, 40), (5, 40), (7, 40)]),
    ];
    const X86: &[Trampoline] = &[
        with(b"\xb8\xad\0\0\0\xcd\x80", &[(0, 176), (5, 176), (7, 176)]),
        with(
            b"\x58\xb8\x77\0\0\0\xcd\x80",
            &[(0, 20), (1, 16), (6, 16), (8, 16)],
        ),
    ];
    const AARCH64: &[Trampoline] = &[with(
        b"\x68\x11\x80\xd2\x01\0\0\xd4",
        &[(0, 312), (4, 312), (8, 312)],
    )];
    match arch {
        Arch::X86_64 => (
            X86_64,
            &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16],
        ),
        Arch::X86 => (X86, &[7, 6, 5, 4, 3, 2, 1, 0, OTHER, OTHER, 8]),
        Arch::Aarch64 => (
            AARCH64,
            &[
                0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22,
                23, 24, 25, 26, 27, 28, 29, 30, 31, 32,
            ],
        ),
    }
}

/// The row of a signal trampoline that is interrupted at `pc` if `exact`, or else starts there.
pub(crate) fn signal_return(text: &Text, pc: u64, exact: bool) -> Option<Row> {
    let arch = text.arch;
    let (trampolines, order) = trampolines(arch);
    let context = trampolines.iter().find_map(|trampoline| {
        let mut places = trampoline
            .places
            .iter()
            .filter(|place| exact || place.0 == 0);
        places.find(|place| {
            text.from(pc.wrapping_sub(place.0))
                .starts_with(trampoline.code)
        })
    })?;
    let offsets = (context.1..).step_by(arch.word().into());
    let slots = order.iter().zip(offsets).filter(|slot| *slot.0 != OTHER);
    let mut saved: Vec<_> = slots.map(|(&r, offset)| (r, Rule::At(offset))).collect();
    let (_, pc) = saved.pop()?;
    Some(Row::new(Cfa::Register(arch.sp(), 0), pc, saved).of_signal())
}

/// Whether `pc` is what `makecontext` or Boost.Context gives a coroutine as its return address.
pub(crate) fn ends_coroutine(text: &Text, pc: u64) -> bool {
    const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
    let code = text.from(pc);
    let code = code.strip_prefix(ENDBR64).unwrap_or(code);
    match text.arch {
        // glibc: `mov %rbx, %rsp; mov (%rsp), %rdi`. Boost: `jmp *%rbx`, then `xor %rdi, %rdi; call`.
        Arch::X86_64 => {
            code.starts_with(b"\x48\x89\xdc\x48\x8b\x3c\x24")
                || code.starts_with(b"\x48\x31\xff\xe8") && text.before(pc).ends_with(b"\xff\xe3")
        }
        // glibc: `lea (%esp,%ebx,4), %esp`, which drops the function's arguments.
        Arch::X86 => code.starts_with(b"\x8d\x24\x9c"),
        // glibc: `mov x0, x19; cbnz x0, setcontext`, perhaps after `bti c`.
        Arch::Aarch64 => {
            let code = code.strip_prefix(b"\x5f\x24\x03\xd5").unwrap_or(code);
            let matches = matches!(code, [0xe0, 0x03, 0x13, 0xaa, _, _, _, 0xb5, ..]);
            matches && text.call_before(pc, |_| true).is_none()
        }
    }
}

/// Whether `pc` is the start of a builtin that V8's deoptimizer gives as the return address of a frame
/// that it has rebuilt. Each begins by loading from that frame.
pub(crate) fn resumes_v8_frame(text: &Text, pc: u64) -> bool {
    let loads_frame = matches!(
        text.from(pc),
        // The function, its shared part, and that one's bytecode.
        [0x48, 0x8b, 0x5d | 0x7d, 0xf0, 0x48, 0x8b, 0x5b | 0x5f, _, 0x48, 0x8b, 0x5b, 0x07, ..]
        // The bytecode and the offset in it.
        | [0x4c, 0x8b, 0x65, 0xe0, 0x44, 0x8b, 0x4d, 0xdc, 0x49, 0x83, 0xf9, ..]
    );
    text.arch == Arch::X86_64 && loads_frame
}

/// The row for `address` if it is in a function that only gives 32-bit code its own address.
pub(crate) fn pc_thunk(text: &Text, address: u64) -> Option<Row> {
    let mut starts = [0, 3].into_iter().map(|back| address.wrapping_sub(back));
    starts
        .any(|start| x86::is_pc_thunk(text, start))
        .then(|| Row::without_frame(text.arch))
}

/// Whether `address` is in the run of code that starts at a file's entry point and never returns.
pub(crate) fn in_entry_code(text: &Text, entry: u64, address: u64) -> bool {
    const MAX_SIZE: u64 = 512;
    if address.wrapping_sub(entry) >= MAX_SIZE {
        return false;
    }
    let mut callees = Vec::new();
    let mut end = entry;
    let mut after_call = false;
    for (start, next, flow) in text.sweep(entry) {
        let left = callees.contains(&start) || after_call && flow == Flow::Padding;
        if left || start.wrapping_sub(entry) >= MAX_SIZE {
            break;
        }
        // Old linkers make a library's first function its entry point.
        if flow == Flow::Return {
            return false;
        }
        end = next;
        after_call = matches!(flow, Flow::Call(_));
        match flow {
            Flow::Call(callee) => callees.push(callee.unwrap_or(0)),
            Flow::Jump(_) | Flow::Tail { .. } | Flow::Indirect | Flow::Halt => break,
            _ => {}
        }
    }
    // With no call, the run may as well be a function that ends in a tail call.
    address < end && !callees.is_empty()
}

/// Which threads run a part of a `clone` wrapper after its system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AfterClone {
    /// Only the new one.
    Child,
    /// Either. The new one is that in which the call gave 0.
    Either,
}

/// Recognises the code between a `clone` system call and the `exit` that ends the new thread.
pub(crate) fn after_clone(text: &Text, address: u64, exact: bool) -> Option<AfterClone> {
    const MAX_SIZE: u64 = 128;
    let pc = address.wrapping_add((!exact).into());
    let mut starts = (0..MAX_SIZE).map(|distance| pc.wrapping_sub(distance));
    let start = starts.find(|&start| follows_clone(text, start))?;

    // A wrapper calls the thread's function through a pointer, and then exits. `fork` does not.
    let near = text
        .sweep(start)
        .take_while(|(at, ..)| at.wrapping_sub(start) < MAX_SIZE);
    let mut rest = near.skip_while(|&(.., flow)| flow != Flow::Call(None));
    let (call, ..) = rest.next()?;
    let (_, end, _) = rest.take(4).find(|&(.., flow)| flow == Flow::Syscall)?;
    if address >= end {
        return None;
    }
    let mut search = Search::new(text, pc, MAX_SIZE as usize);
    let returns = search.run(|path, _, flow| match flow {
        _ if path.machine.at == call => ControlFlow::Break(false),
        Flow::Return | Flow::Branch(_) => ControlFlow::Break(true),
        _ => ControlFlow::Continue(()),
    });
    match returns {
        _ if address >= call => Some(AfterClone::Child),
        Some(false) => Some(AfterClone::Child),
        _ => exact.then_some(AfterClone::Either),
    }
}

/// Whether a `clone` or `clone3` system call ends at `address`.
fn follows_clone(text: &Text, address: u64) -> bool {
    let (syscall, numbers): (&[u8], &[&[u8]]) = match text.arch {
        Arch::X86_64 => (
            b"\x0f\x05",
            &[b"\xb8\x38\0\0", b"\xb8\xb3\x01\0", b"\x31\xc0\xb0\x38"],
        ),
        Arch::X86 => (
            b"\xcd\x80",
            &[b"\xb8\x78\0\0", b"\xb8\xb3\x01\0", b"\x31\xc0\xb0\x78"],
        ),
        Arch::Aarch64 => (b"\x01\0\0\xd4", &[b"\x88\x1b\x80\xd2", b"\x68\x36\x80\xd2"]),
    };
    text.before(address)
        .strip_suffix(syscall)
        .is_some_and(|before| {
            let near = &before[before.len().saturating_sub(64)..];
            near.windows(4).any(|code| numbers.contains(&code))
        })
}
