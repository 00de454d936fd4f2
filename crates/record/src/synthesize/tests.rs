use prec_format::{Attr, AttrFlags, ByteOrder, Event, RawRecords, SampleType};
use prec_testkit::Scratch;

use super::*;
use crate::procfs::process_of;

/// One line for each record that `synthesize` appends.
fn synthesized(proc: PathBuf, synthesize: impl FnOnce(&mut Synthesizer<'_>)) -> Vec<String> {
    let attr = Attr {
        sample_type: SampleType::TID | SampleType::TIME,
        flags: AttrFlags::SAMPLE_ID_ALL,
        ..Attr::default()
    };
    let codec = Codec::new(
        ByteOrder::NATIVE,
        &[Event {
            attr,
            ..Event::default()
        }],
    );
    let mut out = Vec::new();
    synthesize(&mut Synthesizer {
        proc,
        ..Synthesizer::new(&codec, 77, &mut out)
    });
    let line = |raw| {
        assert_eq!(codec.time(raw), Some(77));
        match codec.decode(raw).unwrap() {
            Record::Fork(it) => format!("fork {}/{} of {}", it.pid, it.tid, it.ptid),
            Record::Comm(it) => format!("comm {} {}", it.tid, it.name.escape_ascii()),
            Record::Mmap(it) => format!(
                "mmap {:x}+{:x}@{:x} {}",
                it.start,
                it.len,
                it.offset,
                it.path.escape_ascii()
            ),
            other => panic!("{other:?}"),
        }
    };
    RawRecords::new(ByteOrder::NATIVE, &out).map(line).collect()
}

#[test]
fn synthesizes_a_process_whose_main_thread_has_exited() {
    let proc = Scratch::new();
    proc.write("900/stat", "900 (a) (b) Z 1 900 900 0 -1 4194560");
    proc.write("900/maps", "");
    proc.write("900/task/900/maps", "");
    proc.write("900/task/5/comm", b"two\nlines\xff\n");
    proc.write("900/task/4/vanished", "");
    let maps = [
        "1000-2000 r--p 00000000 fe:00 12     /bin/data",
        "2000-4000 r-xp 00001000 fe:00 12     /my bin/a\\012b  (deleted)",
        "7000-8000 rwxp 00000000 00:00 0 ",
        &format!(
            "9000-a000 r-xp 00000000 fe:00 13     /{}",
            "x".repeat(70_000)
        ),
        "b000-a000 r-xp 00000000 fe:00 14     /backwards",
    ];
    proc.write("900/task/5/maps", maps.join("\n"));
    proc.write(
        "2/stat",
        "2 (kworker/0:0H-events_highpri) I 0 0 0 0 -1 69238880",
    );
    proc.write("901/vanished", "");

    let lines = synthesized(proc.path().into(), |it| assert_eq!(it.all().unwrap(), 2));
    let expected = [
        "fork 2/2 of 0",
        "comm 2 kworker/0:0H-ev",
        "fork 900/900 of 1",
        "comm 900 a) (b",
        "fork 900/5 of 900",
        "comm 5 two\\nlines\\xff",
        "mmap 2000+2000@1000 /my bin/a\\nb  (deleted)",
        "mmap 7000+1000@7000 //anon",
        "mmap 9000+1000@0 //toolong",
    ];
    assert_eq!(lines, expected);

    let with_data = synthesized(proc.path().into(), |it| {
        it.with_data = true;
        it.mappings(900).unwrap();
    });
    assert_eq!(with_data[0], "mmap 1000+1000@0 /bin/data");
    assert_eq!(with_data[1..], expected[6..]);
}

#[test]
fn synthesizes_this_process() {
    let (pid, tid) = (
        std::process::id(),
        rustix::thread::gettid().as_raw_nonzero().get() as u32,
    );
    assert_eq!(process_of(tid).unwrap(), pid);
    assert!(threads(pid).unwrap().contains(&tid));

    let lines = synthesized("/proc".into(), |it| it.process(pid).unwrap());
    let program = std::env::current_exe().unwrap();
    assert!(
        lines
            .iter()
            .any(|line| line.starts_with(&format!("fork {pid}/{tid} ")))
    );
    assert!(
        lines
            .iter()
            .any(|line| line.ends_with(program.to_str().unwrap()))
    );
    assert!(lines.iter().any(|line| line.ends_with(" [vdso]")));

    let machine = Machine::read();
    assert_eq!(machine.arch, std::env::consts::ARCH);
    assert!((1..=machine.cpus_available).contains(&machine.cpus_online));
    assert!(machine.memory_kb > Some(1024));
}
