//! Making a sample of a blocked thread, whose stack cannot change. The thread is never stopped.

use std::io::{ErrorKind, Read};
use std::sync::Arc;

use prec_format::{Codec, Regs, Sample, StackExtension, Trailer, misc};

use super::KernelFrames;
use crate::activity::ThreadActivity;
use crate::procfs::{SyscallState, state_of};
use crate::{RuntimeHooks, StackReader, now};

/// Leaves room in the record for its other fields.
const MAX_STACK_BYTES: usize = 63 << 10;
/// The kernel's own mark for a register that it did not save.
const UNKNOWN: u64 = u64::MAX;

/// perf's numbers of the stack pointer, the program counter, and the arguments of a system call.
#[cfg(not(target_arch = "aarch64"))]
const REGISTER_NUMBERS: (u32, u32, [u32; 6]) = (7, 8, [5, 4, 3, 18, 16, 17]);
#[cfg(target_arch = "aarch64")]
const REGISTER_NUMBERS: (u32, u32, [u32; 6]) = (31, 32, [0, 1, 2, 3, 4, 5]);
const ARGUMENTS_OF_32_BIT: [u32; 6] = [1, 2, 3, 4, 5, 6];

pub(super) enum Outcome {
    /// A sample was made, or the thread is running.
    Done,
    /// The sample tells only that the thread is blocked.
    NotPermitted,
    Gone,
}

pub(super) struct Reader {
    codec: Arc<Codec>,
    event: usize,
    stack: Vec<u8>,
    memory: StackReader,
    kernel: KernelFrames,
    hooks: Option<Arc<dyn RuntimeHooks>>,
}

impl Reader {
    pub fn new(
        codec: Arc<Codec>,
        event: usize,
        kernel: KernelFrames,
        hooks: Option<Arc<dyn RuntimeHooks>>,
    ) -> Self {
        let room = codec.events()[event].attr.sample_stack_user as usize;
        Self {
            codec,
            event,
            memory: StackReader::default(),
            kernel,
            hooks,
            stack: vec![0; room.min(MAX_STACK_BYTES)],
        }
    }

    /// Whether the thread is in a wait that a reading would tell more about.
    pub fn is_needed_for(&self, thread: ThreadActivity) -> bool {
        let has_runtime = || {
            self.hooks
                .as_ref()
                .is_some_and(|it| it.has_runtime(thread.pid))
        };
        thread.lacks_stack() || thread.lacks_capture() && has_runtime()
    }

    /// Appends a sample whose period is how long the reading took. Only the switch records can
    /// tell whether the thread ran meanwhile, so that is left to the pipeline.
    pub fn read(&mut self, pid: i32, tid: i32, out: &mut Vec<u8>) -> Outcome {
        let started = now();
        let mask = self.codec.events()[self.event].attr.sample_regs_user;
        let mut values = vec![UNKNOWN; mask.count_ones() as usize];
        let mut sample = Sample {
            event: self.event,
            misc: misc::USER,
            pid,
            tid,
            ..Sample::default()
        };
        let (mut outcome, mut captures) = (Outcome::Done, Vec::new());
        match SyscallState::of(pid as u32, tid as u32) {
            Ok(SyscallState::Running) => return Outcome::Done,
            Ok(SyscallState::Blocked { syscall, sp, pc }) if pc != 0 => {
                let is_32_bit = sp.max(pc) <= u32::MAX.into() && runs_32_bit_program(tid);
                let (sp_number, pc_number, numbers) = REGISTER_NUMBERS;
                let numbers = if is_32_bit {
                    ARGUMENTS_OF_32_BIT
                } else {
                    numbers
                };
                // vfork keeps its return address in the register of the first argument.
                let arguments = syscall
                    .into_iter()
                    .flat_map(|(_, arguments)| numbers.into_iter().zip(arguments));
                for (number, value) in arguments.chain([(sp_number, sp), (pc_number, pc)]) {
                    values[(mask & ((1 << number) - 1)).count_ones() as usize] = value;
                }
                self.memory.wait_until_ready(pid, sp);
                let len = self.memory.read(pid, tid, sp, &mut self.stack);
                if let Some(hooks) = &self.hooks {
                    captures = hooks.capture(pid, tid, sp);
                }
                let abi = if is_32_bit {
                    Regs::ABI_32
                } else {
                    Regs::ABI_64
                };
                sample.regs_user = Regs {
                    abi,
                    mask,
                    values: values[..].into(),
                };
                (sample.ip, sample.stack_user) = (pc, &self.stack[..len]);
            }
            result => match state_of(tid as u32) {
                None | Some(b'Z' | b'X') => return Outcome::Gone,
                Some(b'R') => return Outcome::Done,
                Some(_) if result.is_err_and(|it| it.kind() == ErrorKind::PermissionDenied) => {
                    outcome = Outcome::NotPermitted
                }
                // A kernel thread.
                Some(_) => sample.misc = misc::KERNEL,
            },
        }
        let chain = self.kernel.of(tid);
        if let Some(&ip) = chain.get(1) {
            (sample.misc, sample.ip, sample.callchain) = (misc::KERNEL, ip, chain[..].into());
        }
        sample.time = now();
        sample.period = sample.time - started;
        let trailer = Trailer {
            pid,
            tid,
            time: sample.time,
            ..Trailer::default()
        };
        for capture in captures {
            let body = StackExtension::capture_body(&capture);
            let _ = self
                .codec
                .encode(&StackExtension::record(&body, trailer), out);
        }
        match self.codec.encode_sample(&sample, out) {
            Ok(()) => outcome,
            Err(_) => Outcome::Done,
        }
    }
}

fn runs_32_bit_program(tid: i32) -> bool {
    let mut start = [0; 5];
    let read = std::fs::File::open(format!("/proc/{tid}/exe"))
        .and_then(|mut it| it.read_exact(&mut start));
    read.is_ok() && start == *b"\x7fELF\x01"
}
