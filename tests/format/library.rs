//! What the writer makes of constructed records, opened by perf.

use std::fs::File;

use prec_format::*;
use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::{each_record, perfs_with_zstd};

fn events() -> [Event; 2] {
    use SampleType as Has;
    let attr = Attr {
        kind: Attr::SOFTWARE,
        sample_type: Has::IDENTIFIER
            | Has::IP
            | Has::TID
            | Has::TIME
            | Has::PERIOD
            | Has::CALLCHAIN,
        flags: AttrFlags::SAMPLE_ID_ALL | AttrFlags::EXCLUDE_KERNEL,
        ..Attr::default()
    };
    [(1, "first"), (2, "second")].map(|(id, name)| Event {
        attr: attr.clone(),
        ids: vec![id],
        name: name.into(),
    })
}

fn features(order: ByteOrder) -> Features {
    let mut features = Features::new(order);
    features.set_cpu_count(CpuCount {
        available: 4096,
        online: 4096,
    });
    features
}

fn start(dir: &Scratch, order: ByteOrder, compression: Option<i32>) -> Writer {
    let file = File::create(dir.join("perf.data")).unwrap();
    let options = WriteOptions::default().with_compression(compression);
    Writer::to_file(file, &events(), &features(order), options).unwrap()
}

/// Samples of up to the largest size, which barely compress.
fn write_samples(writer: &mut Writer, count: u64) {
    let comm = Comm {
        pid: 7,
        tid: 8,
        name: b"worker",
        ..Comm::default()
    };
    writer.write_record(&Record::Comm(comm)).unwrap();
    for time in 1..=count {
        let frames = if time % 10 == 0 { 8184 } else { 3 };
        let frame = |index: u64| {
            (index * time + 1)
                .wrapping_pow(5)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                >> 2
        };
        let chain: Vec<_> = (0..frames).map(frame).collect();
        let sample = Sample {
            event: time as usize % 2,
            misc: misc::USER,
            pid: 7,
            tid: 8,
            time,
            period: 1000 + time,
            callchain: chain[..].into(),
            ..Sample::default()
        };
        writer.write_record(&Record::Sample(sample)).unwrap();
        writer.finish_round().unwrap();
    }
}

fn assert_has_samples(dir: &Scratch, perf: &Perf, count: u64) {
    let text = dir.perf(perf, ["script", "-Fcomm,pid,tid,period,event"]);
    let line = |time| {
        format!(
            "worker 7/8 {} {}:",
            1000 + time,
            ["first", "second"][time as usize % 2]
        )
    };
    let expected: Vec<_> = (1..=count).map(line).collect();
    assert_eq!(
        text.split_whitespace().collect::<Vec<_>>().join(" "),
        expected.join(" "),
        "{perf}"
    );
}

#[test]
fn every_perf_reads_both_byte_orders() {
    let dir = Scratch::new();
    for order in [ByteOrder::Little, ByteOrder::Big] {
        let mut writer = start(&dir, order, None);
        write_samples(&mut writer, 20);
        writer.finish(&features(order)).unwrap();
        Perf::all()
            .iter()
            .for_each(|perf| assert_has_samples(&dir, perf, 20));
    }
}

#[test]
fn every_perf_reads_the_cpu_map() {
    let dir = Scratch::new();
    let mut writer = start(&dir, ByteOrder::NATIVE, None);
    let cpus = [0, 2].into_iter().chain(64..4096).collect();
    writer
        .write_record(&Record::CpuMap(CpuMap { any: false, cpus }))
        .unwrap();
    write_samples(&mut writer, 2);
    writer.finish(&features(ByteOrder::NATIVE)).unwrap();
    for perf in Perf::all() {
        let text = dir.perf(&perf, ["report", "-D"]);
        assert!(text.contains("PERF_RECORD_CPU_MAP: 0,2,64-4095"), "{perf}");
    }
}

#[test]
fn perf_reads_a_compressed_file_finished_or_not() {
    require!(Need::Perf);
    let dir = Scratch::new();
    let mut writer = start(&dir, ByteOrder::NATIVE, Some(1));
    write_samples(&mut writer, 200);
    writer.checkpoint().unwrap();
    perfs_with_zstd()
        .iter()
        .for_each(|perf| assert_has_samples(&dir, perf, 200));
    writer.finish(&features(ByteOrder::NATIVE)).unwrap();
    perfs_with_zstd()
        .iter()
        .for_each(|perf| assert_has_samples(&dir, perf, 200));
}

#[test]
fn a_tracepoint_keeps_its_fields_in_a_pipe_and_in_an_unfinished_file() {
    require!(Need::Root, Need::Perf, Need::Tool("unshare"));
    let dir = Scratch::new();
    let script = "mount -t tracefs none /sys/kernel/tracing 2>/dev/null; \
                  perf record -q --no-bpf-event -e sched:sched_process_exec -o in.data true";
    dir.command("unshare")
        .args(["-m", "sh", "-c", script])
        .run()
        .success();
    let reader = Reader::open(dir.join("in.data")).unwrap();
    let (events, features) = (reader.events(), reader.features());
    let create = |name| File::create(dir.join(name)).unwrap();
    let options = WriteOptions::default();
    let writers = [
        (
            "killed",
            Writer::to_file(create("killed"), events, features, options),
        ),
        (
            "pipe",
            Writer::to_pipe(create("pipe"), events, features, options),
        ),
    ];
    for (name, writer) in writers {
        let mut writer = writer.unwrap();
        each_record(dir.join("in.data"), |_, raw| {
            writer
                .write(raw.bytes)
                .and_then(|()| writer.checkpoint())
                .unwrap();
        });
        let text = dir.perf(&Perf::installed(), ["script", "-i", name]);
        assert_eq!(text.matches("filename=/").count(), 1, "{name}: {text}");
    }
}
