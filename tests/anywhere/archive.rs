//! `prec archive`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use prec_testkit::{Need, Perf, Run, Scratch, require};
use tar::EntryType::{self, Fifo, Link, Regular, Symlink};

use crate::{assert_spins, prec, record, shell, spin};

/// Packs the recording, and unpacks it as `run` where neither the program nor the cache is.
fn elsewhere(here: Scratch) -> Scratch {
    prec(&here, "archive").run().success();
    let archive = here.join("perf.data.tar.zst");
    assert_eq!(
        archive.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let there = Scratch::new();
    fs::copy(archive, there.join("it.tar.zst")).unwrap();
    drop(here);
    prec(&there, "archive --unpack it.tar.zst -o run")
        .run()
        .success()
        .says("--symfs run");
    there
}

fn folded(dir: &Scratch) -> String {
    prec(dir, "report -i run/perf.data --symfs run --format folded")
        .run()
        .success()
        .stdout
}

#[test]
fn dumps_of_a_stripped_program_are_unwound_and_named_elsewhere() {
    require!(
        Need::Root,
        Need::Tool("gcc"),
        Need::Tool("objcopy"),
        Need::Perf
    );
    let here = Scratch::new();
    // Not a second program, since perf's unwinder is unreliable after an exec.
    here.write("vdso.c", "#include <time.h>\n__attribute__((constructor)) void early(void) { while (clock() < 50000) {} }");
    here.compile(
        "gcc",
        "faults/spin.c",
        &["vdso.c", "-O2", "-g", "-Wl,--build-id"],
    );
    shell(&here, "objcopy --only-keep-debug spin spin.debug; objcopy --strip-all --add-gnu-debuglink=spin.debug spin").success();
    record(
        &here,
        "--no-unwind -e cpu-clock -e page-faults/period=1/k -- ./spin 150",
    )
    .success();
    let there = elsewhere(here);

    let from_archive = ["--symfs", "run", "--kallsyms", "run/kallsyms"];
    let samples = there.samples_with(&Perf::installed(), "run/perf.data", &from_archive);
    assert_spins(&samples);
    assert!(
        samples.iter().any(|it| it.has("load_elf_binary")),
        "kernel frames have no names"
    );
    assert!(folded(&there).contains(";main;outer;inner "));

    // This machine's own libc and vdso would hide their absence from the archive.
    let files = shell(&there, "find run -type f").success().stdout;
    for name in ["/libc.so.6/", "/vdso\n", "/kallsyms\n"] {
        assert!(files.contains(name), "no {name} among {files}");
    }
    prec(&there, "unwind -i run/perf.data --symfs run -o chains.data")
        .run()
        .success();
    for perf in Perf::all() {
        assert_spins(&there.samples_with(&perf, "chains.data", &from_archive));
    }
}

#[test]
fn a_program_without_a_build_id_travels_under_its_path() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let here = Scratch::new();
    here.compile("gcc", "faults/spin.c", &["-O2", "-Wl,--build-id=none"]);
    record(&here, "-e cpu-clock:u -- ./spin 60").success();
    let there = elsewhere(here);
    assert_spins(&there.samples_with(&Perf::installed(), "run/perf.data", &["--symfs", "run"]));
    assert!(folded(&there).contains(";main;outer;inner "));
}

#[test]
fn names_of_generated_code_travel_too() {
    require!(Need::Recording, Need::Tool("node"));
    let here = Scratch::new();
    here.write(
        "hot.js",
        "function hot() { let x = 0; for (let i = 0; i < 1e6; i++) x ^= i * x + 1; return x }
        while (process.cpuUsage().user < 4e5) hot(); console.log(process.pid)",
    );
    let pid = record(&here, "-- node --perf-basic-prof hot.js")
        .success()
        .stdout;
    let there = elsewhere(here);
    fs::remove_file(format!("/tmp/perf-{}.map", pid.trim())).unwrap();
    assert!(folded(&there).contains("hot.js"));
}

#[test]
fn a_recording_by_perf_is_packed_and_what_is_missing_is_named() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    spin(&dir);
    shell(
        &dir,
        "perf record -N --no-bpf-event -e cpu-clock:u ./spin 30",
    )
    .success();
    let whole = prec(&dir, "archive perf.data -o a.tar.zst").run().success();
    assert!(!whole.stderr.contains("Not packed"), "{}", whole.stderr);
    fs::remove_file(dir.join("spin")).unwrap();
    prec(&dir, "archive")
        .run()
        .success()
        .says("Not packed")
        .says("/spin: not found");

    prec(&dir, "archive -o perf.data")
        .run()
        .failure()
        .says("would replace the recording");
    prec(&dir, "archive -i a.tar.zst")
        .run()
        .failure()
        .says("a.tar.zst");
    prec(&dir, "archive --unpack perf.data")
        .run()
        .failure()
        .says("not made by `prec archive`");
    prec(&dir, "archive --unpack a.tar.zst -o home/..")
        .run()
        .failure()
        .says("exists already");
}

/// An archive with these entries after its recording. The tar crate would refuse most of the names.
fn crafted(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, name, target) in [(Regular, "perf.data", "")].iter().chain(entries) {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(0);
        header.set_cksum();
        tar.append(&header, &[][..]).unwrap();
    }
    zstd::encode_all(&tar.into_inner().unwrap()[..], 0).unwrap()
}

#[test]
fn unpacking_stays_inside_its_directory() {
    let dir = Scratch::new();
    let victim = dir.write("victim", "untouched");
    let unpack = |bytes: &[u8]| {
        dir.write("it", bytes);
        prec(&dir, "archive --unpack it -o run").run()
    };
    for (entries, cause) in [
        (&[(Regular, "../escaped", "")][..], "outside the directory"),
        (
            &[(Regular, victim.to_str().unwrap(), "")],
            "outside the directory",
        ),
        (&[(Symlink, "a", "..")], "outside the directory"),
        (
            &[(Symlink, "a", victim.to_str().unwrap())],
            "outside the directory",
        ),
        (
            &[(Symlink, "d/up", ".."), (Symlink, "d/out", "up/../victim")],
            "outside the directory",
        ),
        (
            &[(Symlink, "d/up", ".."), (Symlink, "d/up/out", "../victim")],
            "through a link",
        ),
        (&[(Symlink, "a", "perf.data"), (Regular, "a", "")], "exists"),
        (&[(Link, "a", "../victim")], "neither a file"),
        (&[(Fifo, "a", "")], "neither a file"),
    ] {
        unpack(&crafted(entries)).failure().says(cause);
    }
    let good = crafted(&[(Symlink, "d/up", "../perf.data")]);
    unpack(&good[..good.len() - 3]).failure().says("damaged");

    assert_eq!(
        shell(&dir, "ls -A; cat victim").success().stdout,
        "home\nit\nprec\nvictim\nuntouched"
    );
    unpack(&good).success();
    assert!(dir.join("run/d/up").is_file());
}

/// A compressed header, to be followed by `size` bytes. zstd's frames can be strung together.
fn header_frame(kind: EntryType, name: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    if kind == EntryType::GNUSparse {
        header.set_size(0);
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(size);
        gnu.sparse[0].set_offset(size);
        gnu.sparse[0].set_length(0);
    }
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_data(&mut header, name, &[][..]).unwrap();
    zstd::encode_all(&tar.get_ref()[..], 0).unwrap()
}

#[test]
fn an_archive_past_a_limit_is_refused_before_anything_is_written() {
    const MIB: u64 = 1 << 20;
    let dir = Scratch::new();
    let zeros = zstd::encode_all(&vec![0; 16 * MIB as usize][..], 0).unwrap();
    let file = |name: &str, size: u64| {
        let data = zeros.repeat((size / (16 * MIB)) as usize);
        [header_frame(Regular, name, size), data].concat()
    };
    let deep = |top: usize, depth| format!("{top}/{}f", "d/".repeat(depth));
    let numbered = |count, entry: &dyn Fn(usize) -> Vec<u8>| (0..count).flat_map(entry).collect();
    for (bytes, cause) in [
        (file("perf.data", 64 << 30), "it unpacks to more than"),
        (header_frame(Regular, "perf.data", 1 << 62), "--max-gib"),
        (
            numbered(100, &|it| file(&it.to_string(), 128 * MIB)),
            "--max-gib",
        ),
        (
            header_frame(EntryType::GNUSparse, "perf.data", 1 << 40),
            "--max-gib",
        ),
        (
            header_frame(EntryType::GNUSparse, "perf.data", MIB),
            "GNUSparse",
        ),
        (
            header_frame(EntryType::Directory, "d", 0).repeat(250_001),
            "250,000 files",
        ),
        (
            numbered(2100, &|it| file(&deep(it, 120), 0)),
            "250,000 files",
        ),
        (file(&deep(0, 1500), 0), "128 deep"),
    ] {
        dir.write("it", bytes);
        // Writing a single block would be fatal.
        shell(
            &dir,
            "set -o pipefail; (ulimit -f 0; $PREC archive --unpack it -o run) 2>&1 | cat >&2",
        )
        .failure()
        .says(cause);
        assert_eq!(shell(&dir, "ls -A").success().stdout, "home\nit\nprec\n");
    }

    dir.write("it", file("perf.data", 16 * MIB));
    shell(
        &dir,
        "cat it | $PREC archive --unpack /dev/stdin -o run --max-gib 0",
    )
    .failure()
    .says("the limit set by --max-gib");
    shell(&dir, "cat it | $PREC archive --unpack /dev/stdin -o run").success();
    assert_eq!(
        dir.join("run/perf.data").metadata().unwrap().len(),
        16 * MIB
    );
}

#[test]
fn an_archive_does_not_fill_the_disk() {
    require!(Need::Root, Need::Tool("unshare"));
    let dir = Scratch::new();
    let data = zstd::encode_all(&vec![0; 2 << 20][..], 0).unwrap();
    dir.write(
        "it",
        [header_frame(Regular, "perf.data", 2 << 20), data].concat(),
    );
    let unpack = "mount -t tmpfs -o size=1m none home; $PREC archive --unpack it -o home/run";
    for (flag, cause) in [
        ("", "the free space on this disk"),
        ("--max-gib 1", "No space left"),
    ] {
        let script = format!("unshare -m sh -c '{unpack} {flag}; ls -A home'");
        assert_eq!(shell(&dir, &script).says(cause).stdout, "");
    }
}

#[test]
fn split_dwarf_is_packed_and_its_absence_is_said() {
    require!(Need::Recording, Need::Tool("g++"), Need::Tool("dwp"));
    const INLINED: &str = "::sum;shapes::Grid<long>::row";
    for change in ["true", "dwp *.dwo -o inlined.dwp; rm *.dwo", "rm *.dwo"] {
        let here = Scratch::new();
        let flags = ["-O2", "-gdwarf-4", "-gsplit-dwarf"];
        here.compile("g++", "report/inlined.cpp", &flags);
        shell(&here, change).success();
        record(&here, "-e cpu-clock:u -- ./inlined").success();
        let is_lost = change == "rm *.dwo";
        if is_lost {
            let report = prec(&here, "report --format folded").run().success();
            report.says("split DWARF was not found");
            let archive = prec(&here, "archive").run().success();
            archive.says("inlined.dwo: split DWARF");
        }
        assert_eq!(folded(&elsewhere(here)).contains(INLINED), !is_lost);
    }
}
