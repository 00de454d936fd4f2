//! `prec unwind` on perf's own dumps: finding the binaries, and keeping the input safe.

use std::fs;
use std::sync::Arc;

use prec_format::{Codec, Features, RawRecord, RawRecords, Reader, Record, Sorter};
use prec_pipeline::{Live, Options, Pipeline, Recording};
use prec_symbols::Finder;
use prec_testkit::{Need, Perf, Run, Scratch, fixture, require};

use crate::{build_threads, count_with_perf, count_with_prec, each_record, prec, shell};

const RECORD: &str = "perf record -q --no-bpf-event -e cpu-clock:u -F 999 --call-graph dwarf";

/// A directory with `threads`, and perf's dumps of it in `in`.
fn recorded(flags: &str) -> Scratch {
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    shell(&dir, &format!("{RECORD} {flags} -o in ./threads"))
        .run()
        .success();
    dir
}

/// Of the samples in `touch` in `out`: how many there are, and how many reach `worker`.
fn reach(dir: &Scratch) -> (usize, usize) {
    let samples = dir.samples(&Perf::installed(), "out");
    let in_touch = samples.iter().filter(|it| it.has("touch"));
    (
        in_touch.clone().count(),
        in_touch.filter(|it| it.has("worker")).count(),
    )
}

#[track_caller]
fn assert_whole(dir: &Scratch) {
    let (samples, whole) = reach(dir);
    assert!(samples > 20 && whole == samples, "{whole} of {samples}");
}

#[test]
fn dumps_are_taken_plain_compressed_piped_or_from_a_directory() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    let scripts = [
        "-o in ./threads; prec unwind -i in -o out",
        "-z -o in ./threads; prec unwind -i in -o out",
        "-o - ./threads | tee in | prec unwind -i - -o out",
        "--threads -o in ./threads; prec unwind -i in -o out",
        "--threads -z -o in ./threads; prec unwind -i in -o out",
        "-z -o - ./threads | tee in | prec unwind -i - -o out",
    ];
    for script in scripts {
        shell(&dir, &format!("rm -rf in; {RECORD} {script}"))
            .run()
            .success();
        assert_whole(&dir);
        // `perf report --stats` cannot inflate a pipe.
        let expected = match script.starts_with("-z -o -") {
            true => count_with_prec(&dir, "in"),
            false => count_with_perf(&dir, &Perf::installed(), "in"),
        };
        assert_eq!(count_with_prec(&dir, "out"), expected, "{script}");
    }
}

#[test]
fn a_binary_that_is_gone_is_found_in_perfs_cache() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("");
    fs::remove_file(dir.join("threads")).unwrap();
    prec(&dir, "unwind -i in -o out").run().success();
    assert_whole(&dir);
}

#[test]
fn a_binary_that_is_gone_is_found_under_symfs() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("--no-buildid-cache");
    let script = "mkdir -p root$PWD; mv threads root$PWD; prec unwind -i in -o out --symfs root; \
                  mv root$PWD/threads .";
    shell(&dir, script).run().success();
    assert_whole(&dir);
}

#[test]
fn a_binary_that_is_gone_is_found_in_a_debug_directory() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("--no-buildid-cache");
    let script = "id=$(perf buildid-list -i threads); kept=debug/.build-id/${id:0:2}/${id:2}; \
                  install -D threads $kept; rm threads; \
                  prec unwind -i in -o out --debug-dir debug; cp $kept threads";
    shell(&dir, script).run().success();
    assert_whole(&dir);
}

#[test]
fn another_build_is_never_used_and_its_cost_is_listed() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("--no-buildid-cache");
    // Written in place, so that only the build id tells the two apart.
    let original = fs::read(dir.join("threads")).unwrap();
    let elsewhere = Scratch::new();
    build_threads(&elsewhere, 1501);
    dir.write("threads", fs::read(elsewhere.join("threads")).unwrap());
    let told = prec(&dir, "unwind -i in -o out").run().success().stderr;

    dir.write("threads", original);
    assert!(matches!(reach(&dir), (20.., 0)));
    let dump = prec(&dir, "dump -i out").run().success().stdout;
    let cost = dump.matches("stack: binary not found").count().to_string();
    let line = told
        .lines()
        .find(|line| line.contains("/threads"))
        .expect(&told);
    assert!(
        line.replace(',', "")
            .split(|it: char| !it.is_ascii_digit())
            .any(|it| it == cost),
        "{cost}: {told}"
    );
}

#[test]
fn the_input_survives_being_the_output() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("");
    let input = fs::read(dir.join("in")).unwrap();
    for setup in [
        "mv copy out; set -- out",
        "ln copy out; set -- copy",
        "ln -s copy out; set -- copy",
    ] {
        dir.write("copy", &input);
        shell(&dir, &format!("{setup}; prec unwind -i $1 -o out"))
            .run()
            .success();
        assert_whole(&dir);
        let is_kept = |name: &&str| fs::read(dir.join(name)).is_ok_and(|it| it == input);
        assert!(
            ["copy", "copy.old", "out.old"].iter().any(is_kept),
            "{setup}"
        );
        shell(&dir, "rm -f copy* out*").run().success();
    }
}

#[test]
fn a_full_disk_is_an_error_that_spares_the_input() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("unshare")
    );
    let dir = recorded("");
    let script = "mkdir small; mount -t tmpfs -o size=$(( $(stat -c %s in) + 8192 )) none small; \
                  cp in small/in; ! \"$0\" unwind -i small/in -o small/in && cmp in small/in";
    let mut command = dir.command("unshare");
    command.args(["-m", "bash", "-e", "-c", script, crate::PREC]);
    command.run().success().says("No space left");
}

#[test]
fn a_truncated_input_keeps_its_whole_records_and_a_corrupt_one_fails() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded("");
    let mut input = fs::read(dir.join("in")).unwrap();
    let half = input.len() / 2;
    dir.write("cut", &input[..half]);
    prec(&dir, "unwind -i cut -o out")
        .run()
        .success()
        .says("truncated");
    let count = count_with_prec(&dir, "cut");
    assert!(count > 10);
    assert_eq!(count_with_prec(&dir, "out"), count);

    input[half..half + 20000].fill(0xff);
    dir.write("bad", input);
    prec(&dir, "unwind -i bad -o out")
        .run()
        .failure()
        .says("corrupt at offset");
}

#[test]
fn dumps_from_any_perf_come_out_readable_by_every_perf() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    for recorder in Perf::all() {
        let mut record = dir.command(recorder.program());
        record
            .args(RECORD.split(' ').skip(1))
            .args(["-o", "in", "./threads"])
            .run()
            .success();
        prec(&dir, "unwind -i in -o out").run().success();
        let samples = crate::recorded::assert_loads(&dir, "out", &Perf::all());
        assert_eq!(
            samples.len(),
            count_with_perf(&dir, &recorder, "in"),
            "{recorder}"
        );
    }
}

/// A system on which every process has already gone.
struct Gone;

impl Live for Gone {
    fn now(&self) -> u64 {
        0
    }

    fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
}

#[test]
fn one_stream_gives_the_same_chains_live_and_offline() {
    require!(Need::Recording, Need::File("/usr/bin/python3"));
    let dir = Scratch::new();
    let mut record = prec(&dir, "record --no-unwind -o in /usr/bin/python3");
    record
        .arg(fixture("programs/pywork.py"))
        .arg("5")
        .run()
        .success();
    let chain = |codec: &Codec, raw: RawRecord<'_>| match codec.decode(raw).unwrap() {
        Record::Sample(it) => Some((it.time, it.misc, it.callchain.iter().collect::<Vec<_>>())),
        _ => None,
    };

    // As the recorder does it: small batches, into a pipeline that is set up for recording.
    let mut reader = Reader::open(dir.join("in")).unwrap();
    let mut options = Options::new(Finder::new());
    options.recording = Some(Recording::new(Arc::new(Gone)));
    let mut pipeline = Pipeline::new(reader.codec(), &Features::default(), options);
    let mut sorter = Sorter::new(reader.byte_order(), usize::MAX);
    let mut records = Vec::new();
    while let Some(sorted) = sorter.next_from(&mut reader).unwrap() {
        sorted
            .chunks(7)
            .for_each(|batch| records.extend(pipeline.process(batch)));
    }
    let records = RawRecords::new(reader.byte_order(), &records);
    let live: Vec<_> = records
        .filter_map(|raw| chain(pipeline.codec(), raw))
        .collect();
    assert!(live.iter().filter(|(_, _, chain)| chain.len() > 10).count() > 20);

    prec(&dir, "unwind -i in -o out").run().success();
    let mut bytes = Vec::new();
    let output = each_record(dir.join("out"), |_, raw| bytes.extend(raw.bytes));
    let records = RawRecords::new(output.byte_order(), &bytes);
    assert!(
        records
            .filter_map(|raw| chain(output.codec(), raw))
            .eq(live)
    );
}

#[test]
fn perfs_own_group_reads_come_out_with_the_same_periods_in_every_perf() {
    require!(Need::Recording, Need::Tool("gcc"));
    let Some(newest) = Perf::newest() else { return };
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    let arguments =
        "record -q --no-bpf-event -e {cpu-clock,page-faults}:Su --call-graph dwarf -o in ./threads";
    dir.command(newest.program())
        .args(arguments.split(' '))
        .run()
        .success();
    prec(&dir, "unwind -i in -o out").run().success();
    let periods = |perf: &Perf, file| {
        let text = dir.perf(perf, ["script", "-G", "-Ftid,period", "-i", file]);
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let expected = periods(&newest, "in");
    assert!(!expected.is_empty());
    for perf in Perf::all() {
        assert!(periods(&perf, "out") == expected, "{perf}");
    }
}
