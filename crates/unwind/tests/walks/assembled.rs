//! One rule or one way to stop in each test, on tables and code written out by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use prec_unwind::{Arch, Module, ModuleError, Stop, Unwinder, Window};

use crate::fake_process::{FakeProcess, JIT, MISSING, SP, TEXT, words};
use prec_testkit::elf::Elf;

const BX: u8 = 3;
const BP: u8 = 6;
const R10: u8 = 10;
const LR: u8 = 30;

/// The three functions of [`module`], and the return address of the call that each starts with.
const LEAF: u64 = TEXT;
const MIDDLE: u64 = TEXT + 0x10;
const INTO_MIDDLE: u64 = MIDDLE + 2;
const INTO_ROOT: u64 = TEXT + 0x22;

const CFA_OFFSET: u8 = 0x0e;
const CFA: u8 = 0x0c;
const CFA_EXPRESSION: u8 = 0x0f;
const SAVED: u8 = 0x80;
const ADVANCE: u8 = 0x40;
/// `push %rbp; mov %rsp, %rbp`.
const FRAME_POINTER: &[u8] = &[CFA, BP, 16, SAVED | BP, 2];

/// Functions that call `*%rax` and then halt, so that their code tells nothing.
fn functions(arch: Arch, leaf: &[u8], middle: &[u8]) -> Elf {
    let function = [&[0xff, 0xd0][..], &[0xf4; 14]].concat();
    let return_column = match arch {
        Arch::X86 => 8,
        Arch::Aarch64 => LR,
        _ => 16,
    };
    Elf::new(arch)
        .code(&function.repeat(3))
        .function(0, 16, leaf)
        .function(0x10, 16, middle)
        .function(0x20, 16, &[0x07, return_column])
}

fn module(leaf: &[u8], middle: &[u8]) -> FakeProcess {
    FakeProcess::new(functions(Arch::X86_64, leaf, middle).bytes())
}

#[track_caller]
fn check(mut process: FakeProcess, callers: &[u64], stop: Stop, inferred: bool) {
    let callers = callers.iter().map(|address| address - 1);
    let expected: Vec<_> = process.registers.pc().into_iter().chain(callers).collect();
    let (frames, walk) = process.walk();
    assert_eq!(format!("{frames:x?}"), format!("{expected:x?}"));
    assert_eq!((walk.stop, walk.inferred), (stop, inferred));
}

#[track_caller]
fn whole(process: FakeProcess) {
    check(process, &[INTO_MIDDLE, INTO_ROOT], Stop::Root, false);
}

#[test]
fn rows_change_at_their_exact_addresses() {
    let program = [
        ADVANCE | 1,
        CFA_OFFSET,
        16,
        ADVANCE | 2,
        0x0a,
        CFA_OFFSET,
        8,
        ADVANCE | 1,
        0x0b,
    ];
    for (offset, pushed) in [(0, 0), (1, 1), (2, 1), (3, 0), (4, 1), (15, 1)] {
        let stack = [&vec![7; pushed][..], &[INTO_MIDDLE, INTO_ROOT]].concat();
        whole(module(&program, &[]).at(LEAF + offset, &stack));
    }
}

#[test]
fn a_call_that_ends_its_function_belongs_to_it() {
    let process = module(&[], &[]).at(LEAF, &[MIDDLE + 16, INTO_ROOT]);
    check(process, &[MIDDLE + 16, INTO_ROOT], Stop::Root, false);
}

#[test]
fn a_popped_register_is_live_and_one_in_the_red_zone_is_lost() {
    let stack = [INTO_MIDDLE, 0, 0, INTO_ROOT];
    let popped = [CFA_OFFSET, 16, SAVED | BP, 2, ADVANCE | 1, CFA_OFFSET, 8];
    whole(
        module(&popped, FRAME_POINTER)
            .set(BP, SP + 16)
            .at(LEAF + 1, &stack),
    );
    let red_zone = module(&[SAVED | BP, 2], FRAME_POINTER).set(BP, SP + 16);
    check(
        red_zone.at(LEAF + 1, &stack),
        &[INTO_MIDDLE],
        Stop::UnknownRegister,
        false,
    );
}

#[test]
fn a_callers_cfa_may_be_in_any_saved_register() {
    let process = module(&[CFA_OFFSET, 16, SAVED | BX, 2], &[CFA, BX, 8]).set(BX, 1);
    whole(process.at(LEAF, &[SP + 24, INTO_MIDDLE, 0, INTO_ROOT]));
}

#[test]
fn a_register_that_was_not_recorded_is_not_guessed() {
    let process = module(&[], &[CFA, BX, 8]).at(LEAF, &[INTO_MIDDLE, INTO_ROOT]);
    check(process, &[INTO_MIDDLE], Stop::UnknownRegister, false);
    check(module(&[], &[]), &[], Stop::UnknownRegister, false);
}

#[test]
fn the_return_address_may_be_in_a_register() {
    let vfork = [CFA_OFFSET, 0, 0x09, 16, R10];
    whole(
        module(&vfork, &[])
            .set(R10, INTO_MIDDLE)
            .at(LEAF, &[INTO_ROOT]),
    );
}

#[test]
fn the_expression_of_a_plt_depends_on_the_pc() {
    // sp + 8 + ((pc & 15 >= 11) << 3)
    let plt = [
        CFA_EXPRESSION,
        11,
        0x77,
        8,
        0x80,
        0,
        0x3f,
        0x1a,
        0x3b,
        0x2a,
        0x33,
        0x24,
        0x22,
    ];
    whole(module(&plt, &[]).at(LEAF + 10, &[INTO_MIDDLE, INTO_ROOT]));
    whole(module(&plt, &[]).at(LEAF + 11, &[7, INTO_MIDDLE, INTO_ROOT]));
}

#[test]
fn expressions_compute_and_branch() {
    // Each leaves 8, which is then added to sp. 0x30 + n pushes n.
    let eights: [&[u8]; 8] = [
        &[0x33, 0x3b, 0x16, 0x1c],                         // 3 11 swap minus
        &[0x32, 0x34, 0x39, 0x17, 0x1e, 0x16, 0x13],       // 2 4 9 rot mul swap drop
        &[0x40, 0x1f, 0x32, 0x1b, 0x19],                   // 16 neg 2 div abs
        &[0x4a, 0x39, 0x1d],                               // 26 9 mod
        &[0x40, 0x1f, 0x31, 0x26, 0x1f],                   // 16 neg 1 shra neg
        &[0x34, 0x12, 0x22],                               // 4 dup plus
        &[0x38, 0x31, 0x1f, 0x30, 0x2d, 0x28, 1, 0, 0x20], // 8, and if -1 < 0 skip `not`
        &[0x37, 0x30, 0x28, 2, 0, 0x23, 1],                // 7, and unless 0 add 1
    ];
    for eight in eights {
        let program = [
            &[CFA_EXPRESSION, eight.len() as u8 + 3, 0x77, 0],
            eight,
            &[0x22],
        ]
        .concat();
        whole(module(&program, &[]).at(LEAF, &[INTO_MIDDLE, INTO_ROOT]));
    }
}

#[test]
fn absurd_rules_end_the_walk() {
    let programs: [&[u8]; 7] = [
        &[CFA_EXPRESSION, 3, 0x2f, 0xfd, 0xff], // an endless loop
        &[CFA_EXPRESSION, 4, 0x30, 0x2f, 0xfc, 0xff], // endless pushes
        &[CFA_EXPRESSION, 3, 0x31, 0x30, 0x1b], // a division by zero
        &[CFA_EXPRESSION, 0],
        &[0x0b], // a state that was never remembered
        &[0x0a; 100],
        &[0x08, 16], // the caller is this very instruction
    ];
    for program in programs {
        let process = module(&[], program).at(LEAF, &[INTO_MIDDLE, INTO_ROOT]);
        check(process, &[INTO_MIDDLE], Stop::BadRule, false);
    }
}

#[test]
fn circles_end_the_walk() {
    let process = module(&[], FRAME_POINTER).set(BP, SP + 8);
    let process = process.at(LEAF, &[INTO_MIDDLE, SP + 8, INTO_MIDDLE]);
    check(process, &[INTO_MIDDLE, INTO_MIDDLE], Stop::BadRule, false);

    let (first, second) = (SP + 8, SP + 24);
    let process = module(&[], FRAME_POINTER).set(BP, first);
    let (frames, walk) = process
        .at(
            LEAF,
            &[INTO_MIDDLE, second, INTO_MIDDLE, first, INTO_MIDDLE],
        )
        .walk();
    assert_eq!((frames.len(), walk.stop), (6, Stop::BadRule));
}

#[test]
fn a_signal_frame_leads_to_the_very_instruction() {
    let elf = functions(Arch::X86_64, &[], &[])
        .code(&[0x90; 16])
        .signal_frame(0x30, 16, &[]);
    let trampoline = TEXT + 0x31;
    let (frames, walk) = FakeProcess::new(elf.bytes())
        .at(LEAF, &[trampoline, MIDDLE, INTO_ROOT])
        .walk();
    assert_eq!(frames, [LEAF, trampoline, MIDDLE, INTO_ROOT - 1]);
    assert_eq!(walk.stop, Stop::Root);
}

#[test]
fn each_way_of_ending_early_has_its_reason() {
    let from_leaf = |stack| module(&[], &[CFA_OFFSET, 24]).at(LEAF, stack);
    let (wanted, sp) = (SP + 24, SP + 8);
    check(
        from_leaf(&[INTO_MIDDLE]),
        &[INTO_MIDDLE],
        Stop::OutOfStack { wanted, sp },
        false,
    );
    check(
        from_leaf(&[MISSING + 5, INTO_ROOT]),
        &[MISSING + 5],
        Stop::NoBinary,
        false,
    );
    check(
        from_leaf(&[TEXT + 0x9000, INTO_ROOT]),
        &[TEXT + 0x9000],
        Stop::NoUnwindInfo,
        false,
    );
    check(
        from_leaf(&[0x1235]),
        &[],
        Stop::Unmapped { address: 0x1234 },
        false,
    );
    check(
        module(&[], &[]).at(0x1234, &[INTO_ROOT]),
        &[],
        Stop::Unmapped { address: 0x1234 },
        false,
    );
}

#[test]
fn only_a_stack_longer_than_the_limit_is_too_deep() {
    for (max_frames, stop) in [(0, Stop::TooDeep), (2, Stop::TooDeep), (3, Stop::Root)] {
        let mut process = module(&[], &[]).at(LEAF, &[INTO_MIDDLE, INTO_ROOT]);
        process.max_frames = max_frames;
        let (frames, walk) = process.walk();
        assert_eq!((frames.len(), walk.stop), (max_frames, stop));
    }
}

#[test]
fn zeros_mark_a_root_only_with_a_null_frame_pointer_at_a_call() {
    let unmapped = Stop::Unmapped { address: u64::MAX };
    let below = |bp| module(&[], &[]).set(BP, bp).at(LEAF, &[INTO_MIDDLE, 0]);
    check(below(0), &[INTO_MIDDLE], Stop::Root, false);
    check(below(1), &[INTO_MIDDLE], unmapped, false);
    check(
        module(&[], &[]).set(BP, 0).at(LEAF, &[0]),
        &[],
        unmapped,
        false,
    );
}

#[test]
fn a_programs_entry_point_is_a_root_whatever_its_table_says() {
    let process = FakeProcess::new(functions(Arch::X86_64, &[], &[]).entry(0x10).bytes());
    check(
        process.at(LEAF, &[INTO_MIDDLE, INTO_ROOT]),
        &[INTO_MIDDLE],
        Stop::Root,
        false,
    );
}

#[test]
fn a_librarys_entry_point_is_a_root_if_its_table_ever_says_so() {
    let from_entry = |program| {
        let mut image = functions(Arch::X86_64, program, &[]).entry(0).bytes();
        // e_type = ET_DYN
        image[16] = 3;
        FakeProcess::new(image).at(LEAF, &[INTO_MIDDLE, INTO_ROOT])
    };
    check(from_entry(&[ADVANCE | 4, 0x07, 16]), &[], Stop::Root, false);
    whole(from_entry(&[]));
}

#[test]
fn only_a_walk_that_needs_live_memory_is_inferred() {
    let later = words(Arch::X86_64, &[0xbad, INTO_MIDDLE, INTO_ROOT]);
    let live = [Window {
        start: SP,
        bytes: &later,
    }];
    let dump = [INTO_MIDDLE, INTO_MIDDLE, INTO_ROOT];
    for size in 1..=3 {
        let mut process = module(&[], &[]).at(LEAF, &dump[..size]);
        let (frames, walk) = process.walk_with(&mut Unwinder::new(), &live);
        assert_eq!(frames[1..], dump.map(|address| address - 1));
        assert_eq!((walk.stop, walk.inferred), (Stop::Root, size < 3));
    }
}

#[test]
fn x86_has_four_byte_words() {
    let process = FakeProcess::new(functions(Arch::X86, &[CFA_OFFSET, 8], &[CFA, 5, 8]).bytes());
    whole(
        process
            .set(5, SP + 12)
            .at(LEAF, &[7, INTO_MIDDLE, 7, 7, INTO_ROOT]),
    );
}

#[test]
fn aarch64_strips_signatures_for_any_size_of_address_space() {
    let frame = [0x2d, CFA_OFFSET, 16, SAVED | 29, 2, SAVED | LR, 1];
    for signature in [0, 0x3a << 48, 0x3a_5580 << 32] {
        let process = FakeProcess::new(functions(Arch::Aarch64, &[], &frame).bytes());
        whole(
            process
                .set(LR, INTO_MIDDLE | signature)
                .at(LEAF, &[0, INTO_ROOT | signature]),
        );
    }
}

#[test]
fn aarch64_uses_the_link_register_once() {
    let process = FakeProcess::new(functions(Arch::Aarch64, &[], &[]).bytes());
    check(
        process.set(LR, INTO_MIDDLE).at(LEAF, &[]),
        &[INTO_MIDDLE],
        Stop::UnknownRegister,
        false,
    );
}

#[test]
fn code_without_a_table_is_traced_and_must_lead_to_a_call() {
    // add $8, %rsp; pop %rbp; ret
    let elf = || functions(Arch::X86_64, &[], FRAME_POINTER).code(b"\x48\x83\xc4\x08\x5d\xc3");
    let from = |caller| {
        FakeProcess::new(elf().bytes()).at(TEXT + 0x30, &[INTO_ROOT, SP + 24, caller, 0, INTO_ROOT])
    };
    check(
        from(INTO_MIDDLE),
        &[INTO_MIDDLE, INTO_ROOT],
        Stop::Root,
        true,
    );
    check(from(INTO_MIDDLE + 4), &[], Stop::NoUnwindInfo, false);
}

#[test]
fn a_wrong_table_gives_way_to_the_code() {
    // pop %rbx; ret
    let elf = functions(Arch::X86_64, &[], &[])
        .code(b"\x5b\xc3")
        .function(0x30, 2, &[]);
    let process = FakeProcess::new(elf.bytes()).at(TEXT + 0x30, &[7, INTO_ROOT]);
    check(process, &[INTO_ROOT], Stop::Root, true);
}

#[test]
fn a_frame_of_variable_size_is_scanned_for_the_one_call_of_its_function() {
    // 0x30: push %rbp; mov %rsp, %rbp; sub %rax, %rsp; call *%rax; hlt.  0x3a: call 0x30.
    let code = b"\x55\x48\x89\xe5\x48\x29\xc4\xff\xd0\xf4\xe8\xf1\xff\xff\xff\xf4";
    let elf = || {
        let program = [&[ADVANCE | 4], FRAME_POINTER].concat();
        let elf = functions(Arch::X86_64, &[], &[]).code(code);
        elf.function(0x30, 10, &program)
            .function(0x3a, 6, &[0x07, 16])
    };
    let (inner, outer) = (TEXT + 0x39, TEXT + 0x3f);
    let with = |stale| FakeProcess::new(elf().bytes()).at(LEAF, &[inner, stale, 0, 0, outer]);
    check(with(INTO_MIDDLE), &[inner, outer], Stop::Root, true);
    check(with(outer), &[inner], Stop::UnknownRegister, false);
}

#[test]
fn jit_code_is_left_from_every_instruction_of_a_function() {
    // push %rbp; mov %rsp, %rbp; push %rsi; call *%rax; mov %rbp, %rsp; pop %rbp; ret
    let code = b"\x55\x48\x89\xe5\x56\xff\xd0\x48\x89\xec\x5d\xc3";
    // The offset, the words pushed, and whether bp is the function's own.
    let places = [
        (0, 0, false),
        (1, 1, false),
        (4, 1, true),
        (5, 2, true),
        (7, 2, true),
        (10, 1, true),
        (11, 0, false),
    ];
    for (offset, pushed, framed) in places {
        let callers_bp = SP + 8 * (pushed + 1);
        let stack = [INTO_ROOT, callers_bp, JIT + 7, 0, INTO_ROOT];
        let mut process = module(&[], &[]).at(JIT + offset, &stack[2 - pushed as usize..]);
        process.jit_code = code.to_vec();
        let bp = if framed { callers_bp - 16 } else { callers_bp };
        check(process.set(BP, bp), &[JIT + 7, INTO_ROOT], Stop::Root, true);
    }
}

#[test]
fn a_switch_in_jit_code_does_not_make_a_caller_of_an_old_return_address() {
    let mut process = module(&[], &[]).at(JIT, &[INTO_MIDDLE, 0, INTO_ROOT]);
    // jmp *(%r10,%rax,8)
    process.jit_code = b"\x41\xff\x24\xc2".to_vec();
    check(process.set(BP, SP + 8), &[INTO_ROOT], Stop::Root, true);
}

#[test]
fn java_code_without_a_frame_does_not_skip_its_interpreted_caller() {
    let (interpreter, call_sp, bp) = (JIT + 0x100, SP + 24, SP + 96);
    let from = |top| {
        // An adapter has copied the return address down. The interpreted frame follows the original.
        let frame = [call_sp, 0, 0, 0, 0, 0, 0, call_sp, bp + 16, 0, INTO_ROOT];
        let stack = [&[top, 0, interpreter][..], &frame].concat();
        let mut process = module(&[], &[]).set(BP, bp).at(JIT, &stack);
        // jmp *%rax
        (process.jit_code, process.holds_hotspot) = (b"\xff\xe0".into(), true);
        process
    };
    check(
        from(interpreter),
        &[interpreter, INTO_ROOT],
        Stop::Root,
        true,
    );
    check(from(7), &[], Stop::NoUnwindInfo, false);
}

#[test]
fn a_java_frame_that_saved_the_frame_pointer_and_kept_it_ends_the_walk() {
    let (interpreter, compiled, call_sp, bp) = (JIT + 0x100, JIT + 0x200, SP + 48, SP + 120);
    let frame = [call_sp, 0, 0, 0, 0, 0, 0, call_sp, bp + 16, 0, INTO_ROOT];
    // From JDK 21 the adapter leaves the return address in place if the stack is aligned.
    for saved in [[0, 0, bp, interpreter], [0, bp, interpreter, interpreter]] {
        let stack = [&[bp, compiled][..], &saved, &frame].concat();
        let mut process = module(FRAME_POINTER, &[]).set(BP, SP).at(LEAF, &stack);
        process.holds_hotspot = true;
        check(process, &[compiled], Stop::NoUnwindInfo, false);
    }
}

#[test]
fn jit_code_without_a_frame_pointer_ends_the_walk() {
    for bp in [0x1234, SP - 64, SP + 1, SP] {
        let process = module(&[], &[]).set(BP, bp).at(JIT, &[7, INTO_ROOT + 3, 7]);
        check(process, &[], Stop::NoUnwindInfo, false);
    }
}

#[test]
fn the_debug_file_is_asked_for_once_and_only_when_needed() {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&asked);
    let image = functions(Arch::X86_64, &[], &[]).code(&[0xf4; 8]).bytes();
    let module = Arc::new(
        Module::new(Arc::new(image))
            .unwrap()
            .with_debug_file(move || {
                count.fetch_add(1, Ordering::Relaxed);
                None
            }),
    );
    for (pc, times) in [(LEAF, 0), (TEXT + 0x30, 1), (TEXT + 0x31, 1)] {
        FakeProcess::of(Arc::clone(&module))
            .at(pc, &[INTO_ROOT])
            .walk();
        assert_eq!(asked.load(Ordering::Relaxed), times);
    }
}

#[test]
fn files_that_cannot_serve_say_why() {
    let changed = |offset: usize, byte| {
        let mut image = Elf::new(Arch::X86_64).bytes();
        image[offset] = byte;
        Module::new(Arc::new(image)).err()
    };
    assert_eq!(changed(1, b'X'), Some(ModuleError::NotElf));
    assert_eq!(changed(18, 243), Some(ModuleError::UnknownArchitecture));
    assert_eq!(changed(56, 0), Some(ModuleError::NoLayout));
}

#[test]
fn an_index_in_another_encoding_is_rebuilt() {
    let mut image = functions(Arch::X86_64, &[], &[]).bytes();
    let header = image
        .windows(4)
        .position(|bytes| bytes == [1, 0x1b, 3, 0x3b])
        .unwrap();
    image[header + 2..header + 4].fill(0xff);
    whole(FakeProcess::new(image).at(LEAF, &[INTO_MIDDLE, INTO_ROOT]));
}

#[test]
fn assembly_without_a_frame_may_call_only_what_is_seen_to_return() {
    // 0x30: call 0x36; ret.  0x36: the callee.
    let from = |callee| {
        let elf = functions(Arch::X86_64, &[], &[])
            .code(b"\xe8\x01\0\0\0\xc3")
            .code(&[callee]);
        FakeProcess::new(elf.bytes()).at(LEAF, &[TEXT + 0x35, INTO_ROOT])
    };
    check(from(0xc3), &[TEXT + 0x35, INTO_ROOT], Stop::Root, true);
    check(from(0xf4), &[TEXT + 0x35], Stop::NoUnwindInfo, false);
}

#[test]
fn a_cfa_saved_in_the_red_zone_is_found_by_its_copy() {
    // *(sp - 8) + 8
    let process = || module(&[CFA_EXPRESSION, 5, 0x77, 0x78, 0x06, 0x23, 8], &[]);
    check(
        process().at(LEAF, &[INTO_MIDDLE, SP + 16, SP + 24, INTO_ROOT]),
        &[INTO_ROOT],
        Stop::Root,
        true,
    );
    check(
        process().at(LEAF, &[INTO_MIDDLE, SP + 16, 0, INTO_ROOT]),
        &[],
        Stop::BadRule,
        false,
    );
}

#[test]
fn jit_code_without_a_frame_pointer_is_traced_if_it_can_be_read() {
    // 60 nops; add $8, %rsp; ret
    let mut process = module(&[], &[])
        .set(BP, 1)
        .at(JIT, &[INTO_MIDDLE, INTO_ROOT]);
    process.jit_code = [&[0x90; 60][..], b"\x48\x83\xc4\x08\xc3"].concat();
    check(process, &[INTO_ROOT], Stop::Root, true);
}

#[test]
fn jit_code_that_never_returns_has_the_frame_of_its_entry_stub() {
    // push %rbx; push %r12; sub $8, %rsp
    let (saves, jump, endless) = (b"\x53\x41\x54\x48\x83\xec\x08", b"\xff\xe6", b"\xeb\xfe");
    // call *pointer(%rip), in a root. The pointer is at the start of the JIT region, ahead of the code.
    let after_call = TEXT + 0x36;
    let call = [
        &b"\xff\x15"[..],
        &((JIT - after_call) as u32).to_le_bytes(),
        b"\xf4",
    ]
    .concat();
    let elf = functions(Arch::X86_64, &[], &[])
        .code(&call)
        .function(0x30, 7, &[0x07, 16])
        .bytes();
    let from = |stub: &[&[u8]], stack: &[u64]| {
        let mut process = FakeProcess::new(elf.clone()).set(BP, 1).at(JIT + 8, stack);
        process.jit_code = [&(JIT + 10).to_le_bytes()[..], endless, &stub.concat()].concat();
        process
    };
    let (stub, stack): (&[&[u8]], _) = (&[saves, jump], [INTO_MIDDLE, 7, 7, after_call]);
    check(from(stub, &stack), &[after_call], Stop::Root, true);
    for process in [
        // A call that may have gone anywhere.
        from(stub, &[INTO_MIDDLE, 7, 7, INTO_ROOT]),
        // The stack pointer is not where the stub left it.
        from(stub, &[7, 7, after_call, INTO_ROOT]),
        from(stub, &[7, 7, 7, INTO_ROOT, after_call]),
        // A function that calls or returns is no stub.
        from(&[saves, b"\xff\xd0", jump], &stack),
        from(&[saves, b"\xc3"], &stack),
    ] {
        check(process, &[], Stop::NoUnwindInfo, false);
    }
}

#[test]
fn assembly_may_keep_its_stack_pointer_in_a_scratch_register_over_a_call() {
    // call *%rax; mov %rcx, %rsp; ret
    let elf = functions(Arch::X86_64, &[], &[]).code(b"\xff\xd0\x48\x89\xcc\xc3");
    let process = FakeProcess::new(elf.bytes()).set(2, SP + 16);
    let callers = [TEXT + 0x32, INTO_ROOT];
    check(
        process.at(LEAF, &[callers[0], 7, callers[1]]),
        &callers,
        Stop::Root,
        true,
    );
}

#[test]
fn a_frame_that_ends_in_a_tail_call_is_found_though_its_callee_pops_arguments() {
    // call *%rax; mov (%rbp), %rbp; add $8, %rsp; jmp next; next: ret
    let code = b"\xff\xd0\x48\x8b\x6d\x00\x48\x83\xc4\x08\xeb\x00\xc3";
    let elf = functions(Arch::X86_64, &[], &[]).code(code);
    let process = FakeProcess::new(elf.bytes()).set(BP, SP + 24);
    let callers = [TEXT + 0x32, INTO_ROOT];
    let stack = [callers[0], 7, INTO_MIDDLE, 0, callers[1]];
    check(process.at(LEAF, &stack), &callers, Stop::Root, true);
}

#[test]
fn jit_code_that_cannot_be_read_is_judged_by_the_top_of_the_stack() {
    let bp = SP + 24;
    let from = |sp, top: [u64; 3]| {
        let stack = [&top[..], &[0, INTO_ROOT]].concat();
        module(&[], &[]).set(BP, bp).set(7, sp).at(JIT, &stack)
    };
    let callers = [JIT + 7, INTO_ROOT];
    check(from(SP + 8, [0, JIT + 7, 0]), &callers, Stop::Root, true);
    check(from(SP, [bp, JIT + 7, 0]), &callers, Stop::Root, true);
    check(from(SP, [JIT + 7, 0, 0]), &callers[1..], Stop::Root, true);
}
