//! What `prec record` writes, opened by every perf and by the linux-perf-data crate.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufReader;

use linux_perf_data::linux_perf_event_reader::{RecordType, SampleFormat};
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use prec_testkit::{Need, Perf, Run, Sample, Scratch, fixture, require};

use crate::{build_threads, count_with_perf, count_with_prec, perfs_with_zstd, prec, shell};

fn count_with_crate(dir: &Scratch, file: &str) -> usize {
    let input = BufReader::new(File::open(dir.join(file)).unwrap());
    let PerfFileReader {
        mut perf_file,
        mut record_iter,
    } = PerfFileReader::parse_file(input).unwrap();
    assert!(
        perf_file
            .event_attributes()
            .iter()
            .all(|event| event.name().is_some())
    );
    let mut count = 0;
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        match record {
            PerfFileRecord::EventRecord { record, .. } => {
                let is_sample = record.record_type == RecordType::SAMPLE;
                count += usize::from(is_sample);
                // The crate has the two layouts of counter values the wrong way round.
                if !(is_sample && record.parse_info.sample_format.contains(SampleFormat::READ)) {
                    record.parse().unwrap();
                }
            }
            PerfFileRecord::UserRecord(record) => drop(record.parse().unwrap()),
        }
    }
    count
}

/// Each sample's time, event, period and functions within the test program.
fn compared_fields(samples: &[Sample]) -> Vec<(u64, &str, u64, Vec<&str>)> {
    fn functions(sample: &Sample) -> Vec<&str> {
        let own = sample
            .frames
            .iter()
            .filter(|frame| frame.dso.ends_with("/threads"));
        own.map(|frame| frame.symbol.as_str()).collect()
    }
    samples
        .iter()
        .map(|it| (it.time, it.event.as_str(), it.period, functions(it)))
        .collect()
}

/// Checks that all readers agree about `file`, and returns its samples.
pub fn assert_loads(dir: &Scratch, file: &str, perfs: &[Perf]) -> Vec<Sample> {
    let count = count_with_prec(dir, file);
    assert_eq!(count_with_crate(dir, file), count, "{file}");
    let expected = dir.samples(&Perf::installed(), file);
    let in_touch: Vec<_> = expected.iter().filter(|it| it.has("touch")).collect();
    assert!(in_touch.len() > 20, "{file}: {} samples", in_touch.len());
    assert!(in_touch.iter().all(|it| it.has("worker")), "{file}");
    for perf in perfs {
        assert_eq!(count_with_perf(dir, perf, file), count, "{file} in {perf}");
        assert_eq!(
            compared_fields(&dir.samples(perf, file)),
            compared_fields(&expected),
            "{file} in {perf}"
        );
    }
    expected
}

#[test]
fn every_reader_agrees_on_chains_dumps_and_unwound_dumps() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    prec(&dir, "record -o default ./threads").run().success();
    prec(&dir, "record --no-unwind -o dumps ./threads")
        .run()
        .success();
    prec(&dir, "unwind -i dumps -o unwound").run().success();
    let [_, dumps, unwound] =
        ["default", "dumps", "unwound"].map(|file| assert_loads(&dir, file, &Perf::all()));
    let in_touch = |samples: Vec<Sample>| {
        samples
            .into_iter()
            .filter(|it| it.has("touch"))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        compared_fields(&in_touch(dumps)),
        compared_fields(&in_touch(unwound))
    );
}

#[test]
fn group_members_have_the_right_period_in_each_thread() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 2000);
    prec(&dir, "record -e {cpu-clock,page-faults}:S ./threads")
        .run()
        .success();
    let samples = assert_loads(&dir, "perf.data", &Perf::all());
    let mut faults = BTreeMap::<_, u64>::new();
    for sample in samples.iter().filter(|it| it.tid != it.pid) {
        assert!(sample.period < 1 << 34, "{sample:?}");
        if sample.event.starts_with("page-faults") {
            *faults.entry(sample.tid).or_default() += sample.period;
        }
    }
    assert_eq!(faults.len(), 2);
    // The faults after a thread's last sample on each CPU are in no sample.
    assert!(
        faults.values().all(|count| (1500..2050).contains(count)),
        "{faults:?}"
    );
}

#[test]
fn a_pipe_opens_in_every_perf_and_converts_to_a_file() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    let script = "prec record --no-unwind -o - ./threads | prec unwind -i - -o - | tee pipe \
                  | prec unwind -i - -o file";
    shell(&dir, script).run().success();
    let expected = assert_loads(&dir, "file", &Perf::all());
    for perf in Perf::all() {
        assert_eq!(
            compared_fields(&dir.samples(&perf, "pipe")),
            compared_fields(&expected),
            "{perf}"
        );
    }
}

#[test]
fn a_compressed_recording_opens_wherever_there_is_zstd() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_threads(&dir, 1500);
    prec(&dir, "record -z ./threads").run().success();
    assert_loads(&dir, "perf.data", &perfs_with_zstd());
}

#[test]
fn compressed_python_takes_at_most_60_bytes_per_sample() {
    require!(Need::Recording, Need::File("/usr/bin/python3"));
    // Switch records from other tests' load would count against the samples.
    let dir = Scratch::alone();
    let mut record = prec(&dir, "record -z /usr/bin/python3");
    record.arg(fixture("programs/pywork.py")).run().success();
    let size = fs::metadata(dir.join("perf.data")).unwrap().len() as usize;
    let samples = count_with_prec(&dir, "perf.data");
    assert!(size <= 60 * samples, "{size} bytes for {samples} samples");
}

#[test]
fn a_full_disk_leaves_the_records_that_fitted() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("unshare")
    );
    let dir = Scratch::new();
    build_threads(&dir, 5000);
    // Without compression and with it, which keeps a table of features after the data.
    for flags in ["--no-unwind", "--no-unwind -z"] {
        let script = format!(
            "mkdir -p small; mount -t tmpfs -o size=64k none small; \
             ! \"$0\" record -F 5000 {flags} -o small/out ./threads && cp small/out ."
        );
        let mut command = dir.command("unshare");
        command.args(["-m", "bash", "-e", "-c", &script, crate::PREC]);
        command.run().success().says("No space left");
        let count = count_with_prec(&dir, "out");
        assert!(count > 0, "{flags}");
        assert_eq!(
            count_with_perf(&dir, &Perf::installed(), "out"),
            count,
            "{flags}"
        );
    }
}
