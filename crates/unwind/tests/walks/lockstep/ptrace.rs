//! Runs a program one instruction at a time under ptrace.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use prec_unwind::{Arch, Registers};

use super::tracee::{Debugger, Event};

pub struct Ptrace {
    pub pid: i32,
}

fn ptrace(request: libc::c_uint, tid: i32, data: usize) -> bool {
    // SAFETY: the callers pass as `data` a number, or a pointer to what the request fills in.
    unsafe { libc::ptrace(request, tid, 0usize, data) == 0 }
}

impl Ptrace {
    /// Starts it, stopped before the first instruction of the dynamic loader.
    pub fn start(mut command: Command) -> Self {
        let trace_me = || match ptrace(libc::PTRACE_TRACEME, 0, 0) {
            true => Ok(()),
            false => Err(std::io::Error::last_os_error()),
        };
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        let pid = unsafe { command.pre_exec(trace_me) }.spawn().unwrap().id() as i32;
        assert_eq!(wait(pid), Event::Stepped);
        let options = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_EXITKILL;
        assert!(ptrace(libc::PTRACE_SETOPTIONS, pid, options as usize));
        Self { pid }
    }

    pub fn run_to_breakpoint(&self) {
        assert!(ptrace(libc::PTRACE_CONT, self.pid, 0));
        assert_eq!(wait(self.pid), Event::Stepped);
    }
}

impl Debugger for Ptrace {
    fn step(&mut self, tid: i32, signal: i32) -> Event {
        assert!(ptrace(libc::PTRACE_SINGLESTEP, tid, signal as usize));
        wait(tid)
    }

    fn registers(&mut self, tid: i32) -> Registers {
        // SAFETY: the structure is all integers.
        let mut r: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        assert!(ptrace(libc::PTRACE_GETREGS, tid, &raw mut r as usize));
        const CODE_SEGMENT_32: u64 = 0x23;
        let (arch, values) = match r.cs {
            CODE_SEGMENT_32 => (
                Arch::X86,
                vec![r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi],
            ),
            _ => {
                let low = [r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp];
                let high = [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15];
                (Arch::X86_64, [low, high].concat())
            }
        };
        let mut registers = Registers::new(arch);
        (0..)
            .zip(values)
            .for_each(|(n, value)| registers.set(n, value));
        registers.set_pc(r.rip);
        registers
    }
}

/// Waits for the thread's next stop.
fn wait(tid: i32) -> Event {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let stopped = unsafe { libc::waitpid(tid, &mut status, libc::__WALL) };
    assert_eq!(stopped, tid);
    if !libc::WIFSTOPPED(status) {
        assert_eq!(status, 0, "the program failed");
        return Event::Exited;
    }
    match libc::WSTOPSIG(status) {
        libc::SIGTRAP if status >> 16 == libc::PTRACE_EVENT_CLONE => {
            let mut child: libc::c_ulong = 0;
            assert!(ptrace(
                libc::PTRACE_GETEVENTMSG,
                tid,
                &raw mut child as usize
            ));
            assert_eq!(wait(child as i32), Event::Signal(libc::SIGSTOP));
            Event::Cloned(child as i32)
        }
        libc::SIGTRAP => Event::Stepped,
        signal => Event::Signal(signal),
    }
}

/// Keeps this thread, and what it starts, on its present CPU: a step is then no wake-up of another.
pub fn stay_on_this_cpu() {
    // SAFETY: the set is plain bits, and outlives the call that reads it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}
