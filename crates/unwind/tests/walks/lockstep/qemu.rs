//! Steps the main thread of an aarch64 program, through the gdb stub of `qemu-aarch64`.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use prec_testkit::{Run, Running, Scratch, wait_until};
use prec_unwind::{Arch, Registers};

use super::tracee::{Debugger, Event};

pub const SYSROOT: &str = "/usr/aarch64-linux-gnu";
/// gdb has signal numbers of its own.
const SIGTRAP: i32 = 5;
const SIGCHLD: i32 = 20;

pub struct Qemu {
    pub process: Running,
    stub: BufReader<UnixStream>,
}

impl Qemu {
    pub fn start(dir: &Scratch, program: &Path) -> Self {
        let socket = dir.join("gdb");
        let mut command = dir.command("qemu-aarch64");
        command.args(["-cpu", "max,sve=off,sme=off", "-L", SYSROOT, "-g"]);
        let process = command.arg(&socket).arg(program).start();
        let mut stream = None;
        wait_until("qemu to listen", || {
            stream = UnixStream::connect(&socket).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        let stub = BufReader::new(stream);
        Self { process, stub }
    }

    pub fn run_to_breakpoint(&mut self) {
        assert!(self.ask("c").starts_with("T05"));
        let after = self.registers(0).pc().unwrap() + 4;
        assert!(self.ask(&format!("s{after:x}")).starts_with("T05"));
    }

    fn ask(&mut self, request: &str) -> String {
        let sum = request.bytes().fold(0, u8::wrapping_add);
        let packet = format!("${request}#{sum:02x}");
        self.stub.get_mut().write_all(packet.as_bytes()).unwrap();
        let mut reply = Vec::new();
        self.stub.skip_until(b'$').unwrap();
        self.stub.read_until(b'#', &mut reply).unwrap();
        self.stub.read_exact(&mut [0; 2]).unwrap();
        // After its last reply the emulator may be gone.
        let _ = self.stub.get_mut().write_all(b"+");
        reply.pop();
        String::from_utf8(reply).unwrap()
    }
}

impl Debugger for Qemu {
    fn step(&mut self, tid: i32, signal: i32) -> Event {
        let reply = self.ask(&format!("vCont;S{signal:02x}:{tid:x}"));
        match (&reply[..1], i32::from_str_radix(&reply[1..3], 16).unwrap()) {
            ("W", 0) => Event::Exited,
            ("T", SIGTRAP) => Event::Stepped,
            ("T", SIGCHLD) => Event::Signal(libc::SIGCHLD),
            ("T", signal) => Event::Signal(signal),
            _ => panic!("the program failed: {reply}"),
        }
    }

    fn registers(&mut self, _: i32) -> Registers {
        let reply = self.ask("g");
        let mut registers = Registers::new(Arch::Aarch64);
        for number in 0..=32 {
            let digits = &reply[usize::from(number) * 16..][..16];
            let value = u64::from_str_radix(digits, 16).unwrap().swap_bytes();
            registers.set(number, value);
        }
        registers
    }
}
