//! A sleeping thread, of which /proc gives only the stack pointer and the pc.

use object::{Object, ObjectSymbol};
use prec_testkit::{Need, Run, Scratch, require};
use prec_unwind::{Arch, Registers, Stack, Stop, Window};

use super::tracee::Tracee;
use super::view::{Lacking, View};

#[test]
fn the_frame_pointer_is_recovered() {
    require!(Need::Tool("gcc"));
    for (level, inferred) in [("-O0", true), ("-O2", false)] {
        let dir = Scratch::new();
        let program = dir.compile("gcc", "programs/sleeper.c", &[level, "-no-pie"]);
        let running = dir.command(&program).start();
        let pid = running.pid() as i32;
        let mut line = String::new();
        running.wait_until("it to sleep", || {
            line = std::fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
            line.starts_with(&format!("{} ", libc::SYS_clock_nanosleep))
        });
        running.signal(prec_testkit::Signal::STOP);
        let mut numbers = line.split_whitespace().rev();
        let mut number = || u64::from_str_radix(&numbers.next().unwrap()[2..], 16).unwrap();
        let (pc, start) = (number(), number());
        let mut registers = Registers::new(Arch::X86_64);
        registers.set_pc(pc);
        registers.set_sp(start);

        let (tracee, mut buffer) = (Tracee::new(pid, false), vec![0; 1 << 16]);
        let bytes = tracee.read(start, &mut buffer);
        let (mut view, mut frames) = (View::new(Lacking::Nothing), Vec::new());
        let (unwinder, mut space) = view.parts(&tracee);
        let stack = Stack::new(Window { start, bytes });
        let walk = unwinder.walk(&registers, &stack, &mut space, 99, &mut frames);

        let image = std::fs::read(&program).unwrap();
        let file = object::File::parse(&*image).unwrap();
        let name = |&address: &u64| {
            let mut symbols = file.symbols();
            symbols
                .find(|symbol| address.wrapping_sub(symbol.address()) < symbol.size())?
                .name()
                .ok()
        };
        let names: Vec<_> = frames.iter().rev().filter_map(name).collect();
        assert_eq!(names, ["_start", "main", "outer", "inner"]);
        assert_eq!((walk.stop, walk.inferred), (Stop::Root, inferred));
    }
}
