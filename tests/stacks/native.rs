//! Every awkward frame, from every toolchain and with every way of storing the tables.
#![cfg(target_arch = "x86_64")]

use std::path::Path;
use std::process::Command;

use prec_testkit::{Need, Run, Scratch, fixture, require};

use crate::{Stacks, assert_stacks, record};

const MILLISECONDS_EACH: &str = "15";

/// It needs the live process, which may have moved on before it is read.
const ON_OTHER_STACK: &str = "main;on_other_stack;other_stack_handler;spin";

/// Records `awkward.c` as `change` leaves it, and names the frames by the file as it was built.
fn awkward_with(compiler: &str, flags: &str, change: impl Fn(&Scratch, &Path)) {
    require!(Need::Recording, Need::Perf, Need::Tool(compiler));
    let dir = Scratch::new();
    let flags: Vec<_> = flags
        .split(' ')
        .chain(["-pthread", "-Wl,--build-id"])
        .collect();
    let program = dir.compile(compiler, "stacks/awkward.c", &flags);
    let built = std::fs::read(&program).unwrap();
    change(&dir, &program);
    record(&dir, [program.as_os_str(), MILLISECONDS_EACH.as_ref()]);
    std::fs::write(&program, built).unwrap();
    let _ = std::fs::remove_dir_all(dir.home().join(".debug"));

    let source = std::fs::read_to_string(fixture("stacks/awkward.c")).unwrap();
    let listed = source
        .lines()
        .filter_map(|line| line.strip_prefix("//   ")?.split(' ').next());
    let mut expected: Vec<_> = listed.collect();
    let names: Vec<_> = expected.iter().flat_map(|stack| stack.split(';')).collect();
    expected.retain(|&stack| stack != ON_OTHER_STACK);
    expected.retain(|stack| compiler != "musl-gcc" || !stack.starts_with("coroutine"));

    let stacks = Stacks::read(&dir);
    let mut found = stacks.ending_in("spin", |name| names.contains(&name).then_some(name));
    found.remove(ON_OTHER_STACK);
    assert_stacks(&found, &expected);
    stacks.assert_whole(0.0, |sample| {
        sample.has("spin") && !sample.has("other_stack_handler")
    });
    let in_vdso = |sample: &prec_testkit::Sample| {
        sample
            .frames
            .iter()
            .any(|frame| frame.dso.starts_with("[vdso"))
    };
    stacks.assert_whole(0.0, |sample| {
        in_vdso(sample) && !sample.has("other_stack_handler")
    });
}

fn awkward(compiler: &str, flags: &str) {
    awkward_with(compiler, flags, |_, _| {});
}

fn objcopy(dir: &Scratch, arguments: &str) {
    dir.command("objcopy")
        .args(arguments.split(' '))
        .run()
        .success();
}

#[test]
fn gcc_as_pie_fixed_and_static() {
    for flags in ["-O2", "-O0 -no-pie", "-O3 -static", "-Os -static-pie"] {
        awkward("gcc", flags);
    }
}

#[test]
fn clang_with_each_linker() {
    require!(
        Need::Tool("ld.gold"),
        Need::Tool("ld.lld"),
        Need::Tool("ld.mold")
    );
    for linker in ["gold", "lld", "mold"] {
        awkward("clang", &format!("-O2 -fuse-ld={linker}"));
    }
}

#[test]
fn x86_processes() {
    awkward("gcc", "-O2 -m32");
    awkward("gcc", "-O2 -m32 -static");
}

#[test]
fn musl() {
    awkward("musl-gcc", "-O2");
    awkward_with("musl-gcc", "-O2 -static", |dir, _| {
        objcopy(dir, "-S awkward")
    });
}

#[test]
fn addresses_far_from_file_offsets() {
    awkward("gcc", "-O2 -no-pie -Wl,--section-start=.text=0x1234560");
}

#[test]
fn without_section_headers() {
    for flags in ["-O2", "-O2 -static"] {
        awkward_with("gcc", flags, |_, program| {
            let mut image = std::fs::read(program).unwrap();
            // e_shoff, then e_shnum and e_shstrndx.
            image[40..48].fill(0);
            image[60..64].fill(0);
            std::fs::write(program, image).unwrap();
        });
    }
}

/// Code without tables is walked too, so what shows that they were used is that nothing is inferred.
#[test]
fn debug_frame_plain_compressed_and_in_a_separate_file() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let split = [
        "--only-keep-debug deep deep.debug",
        "-g --add-gnu-debuglink=deep.debug deep",
    ];
    let cases: [(&[&str], bool); 6] = [
        (&[], false),
        (&["--compress-debug-sections=zlib deep"], false),
        (&["--compress-debug-sections=zlib-gnu deep"], false),
        (&["--compress-debug-sections=zstd deep"], false),
        (&split, false),
        (&["-g deep"], true),
    ];
    for (changes, inferred) in cases {
        let dir = Scratch::new();
        let flags = [
            "-O2",
            "-g",
            "-fno-asynchronous-unwind-tables",
            "-fno-unwind-tables",
        ];
        let program = dir.compile("gcc", "programs/deep.c", &flags);
        changes.iter().for_each(|change| objcopy(&dir, change));
        // It is killed after a tenth of a second of CPU time, in whole ticks of the timer.
        let mut prec = dir.command(env!("CARGO_BIN_EXE_prec"));
        prec.args(["record", "-q", "--duration", "0.15", "--"])
            .arg(program)
            .arg("2")
            .run();

        let stacks = Stacks::read(&dir);
        let own = ["main", "left", "descend", "spin_left"];
        let found = stacks.ending_in("spin_left", |name| own.contains(&name).then_some(name));
        assert_stacks(&found, &["main;left;descend;descend;descend;spin_left"]);
        let mut spinning = stacks
            .0
            .iter()
            .filter(|(sample, _)| sample.has("spin_left"));
        assert!(
            spinning.all(|(_, note)| note.inferred == inferred),
            "{changes:?}"
        );
    }
}

#[test]
fn rust() {
    require!(Need::Recording, Need::Perf, Need::Tool("rustc"));
    let dir = Scratch::new();
    let program = dir.join("small");
    let mut rustc = Command::new("rustc");
    rustc
        .arg(fixture("stacks/small.rs"))
        .args(["-O", "-o"])
        .arg(&program)
        .run()
        .success();
    record(&dir, [program.as_os_str(), "200".as_ref()]);
    let stacks = Stacks::read(&dir);
    let found = stacks.ending_in("spin", |name| {
        name.strip_prefix("small::")
            .filter(|name| !name.contains("closure"))
    });
    assert_stacks(&found, &["main;outer;spin", "worker;outer;spin"]);
    stacks.assert_whole(0.0, |sample| sample.has("small::spin"));
}
