//! Queries, against recordings that are written here with known stacks, and against perf's counts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use prec_format::{
    Attr, AttrFlags, ByteOrder, Comm, Event, Features, Mmap, OFF_CPU_EVENT, Reader, Record, Sample,
    SampleType, StackEnd, StackNote, WaitNote, WriteOptions, Writer, context, misc, software,
};
use prec_report::query::{Function, Query, Stack, State, Unit, WaitKind, Weight};
use prec_report::{Options, Profile, View};
use prec_symbols::Finder;
use proptest::prelude::*;

const PID: i32 = 100;
/// A perf map names these, at [`SPACING`] bytes from each other. `kernel` is an unnamed function.
const FUNCTIONS: [&str; 6] = ["main", "parse", "eval", "alloc", "nanosleep", "unused"];
const CODE_START: u64 = 0x10_0000;
const SPACING: u64 = 0x100;
const KERNEL_ADDRESS: u64 = 0xffff_ffff_8100_0010;

/// One sample to write.
#[derive(Clone, Debug)]
struct Planted {
    /// The root first.
    frames: Vec<&'static str>,
    period: u64,
    tid: i32,
    note: Option<StackNote>,
    wait: Option<WaitNote>,
}

fn ran(stack: &'static str, period: u64) -> Planted {
    Planted {
        frames: stack.split_whitespace().collect(),
        period,
        tid: PID,
        note: Some(StackNote::new(StackEnd::Root)),
        wait: None,
    }
}

fn waited(stack: &'static str, period: u64) -> Planted {
    Planted {
        wait: Some(WaitNote::new(period, false)),
        ..ran(stack, period)
    }
}

fn empty_directory(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("query-{name}"));
    let _ = fs::remove_dir_all(&path);
    fs::create_dir_all(&path).unwrap();
    path
}

fn read(recording: &Path, symfs: &Path, view: View, by_period: bool) -> Profile {
    let mut options = Options::default();
    (options.view, options.by_period) = (Some(view), by_period);
    let finder = Finder::new().with_symfs(symfs);
    Profile::read(Reader::open(recording).unwrap(), finder, &options).unwrap()
}

fn callchain(frames: &[&str]) -> Vec<u64> {
    let mut chain = Vec::new();
    if frames.contains(&"kernel") {
        chain.extend([context::KERNEL, KERNEL_ADDRESS]);
    }
    let user = frames.iter().rev();
    let indices = user.filter_map(|name| FUNCTIONS.iter().position(|it| it == name));
    chain.push(context::USER);
    chain.extend(indices.map(|index| CODE_START + index as u64 * SPACING + 8));
    chain
}

fn profile_of(test: &str, view: View, samples: &[Planted]) -> Profile {
    let root = empty_directory(test);
    let line = |(index, name)| format!("{:x} {SPACING:x} {name}\n", CODE_START + index * SPACING);
    let map: String = (0u64..).zip(FUNCTIONS).map(line).collect();
    fs::create_dir(root.join("tmp")).unwrap();
    fs::write(root.join(format!("tmp/perf-{PID}.map")), map).unwrap();

    let event = |id, name: &str, config| Event {
        attr: Attr {
            kind: Attr::SOFTWARE,
            config,
            sample_period: 1,
            flags: AttrFlags::SAMPLE_ID_ALL,
            sample_type: SampleType::IDENTIFIER
                | SampleType::IP
                | SampleType::TID
                | SampleType::TIME
                | SampleType::PERIOD
                | SampleType::CALLCHAIN
                | SampleType::RAW,
            ..Attr::default()
        },
        ids: vec![id],
        name: name.into(),
    };
    let events = [
        event(1, "cpu-clock", software::CPU_CLOCK),
        event(2, OFF_CPU_EVENT, software::CONTEXT_SWITCHES),
    ];
    let (path, features) = (root.join("perf.data"), Features::new(ByteOrder::NATIVE));
    let file = File::create(&path).unwrap();
    let mut writer = Writer::to_file(file, &events, &features, WriteOptions::default()).unwrap();
    let mut write = |record: Record<'_>| writer.write_record(&record).unwrap();
    for (tid, name) in [(PID, "app"), (PID + 1, "worker")] {
        write(Record::Comm(Comm {
            pid: PID,
            tid,
            name: name.as_bytes(),
            ..Comm::default()
        }));
    }
    write(Record::Mmap(Mmap {
        misc: misc::USER,
        pid: PID,
        tid: PID,
        start: CODE_START,
        len: 0x1000,
        path: b"//anon",
        ..Mmap::default()
    }));
    for (planted, second) in samples.iter().zip(1u64..) {
        let chain = callchain(&planted.frames);
        let raw = planted.wait.map(WaitNote::to_raw);
        let note = planted.note;
        write(Record::Sample(Sample {
            event: usize::from(planted.wait.is_some()),
            misc: note.map_or(misc::USER, |note| note.into_misc(misc::USER)),
            ip: chain.get(1).copied().unwrap_or(0),
            pid: PID,
            tid: planted.tid,
            time: second * 1_000_000_000,
            period: planted.period,
            callchain: chain[..].into(),
            raw: raw.as_ref().map_or(&[], |raw| raw),
            ..Sample::default()
        }));
    }
    writer.finish(&features).unwrap();
    read(&path, &root, view, true)
}

fn function<'a>(profile: &'a Profile, name: &str) -> Function<'a> {
    let found: Vec<_> = profile.functions_named(name).collect();
    assert_eq!(found.len(), 1, "{name}: {found:?}");
    found[0]
}

/// The name, the self weight and the total weight of each function.
fn table<'a>(query: &Query<'a>) -> Vec<(&'a str, u64, u64)> {
    let rows = query.functions().into_iter();
    rows.map(|it| {
        (
            it.function.name(),
            it.self_weight.total,
            it.total_weight.total,
        )
    })
    .collect()
}

fn by_name<'a>(calls: Vec<(Function<'a>, Weight)>) -> Vec<(&'a str, u64)> {
    let calls = calls.into_iter();
    calls
        .map(|(it, weight)| (it.name(), weight.total))
        .collect()
}

#[test]
fn recursion_counts_once_for_each_stack() {
    let samples = [
        ran("main eval eval eval alloc", 1),
        ran("main eval parse eval", 20),
        ran("main parse alloc", 300),
    ];
    let profile = profile_of("recursion", View::Cpu, &samples);
    let (all, eval) = (profile.query(), function(&profile, "eval"));
    assert_eq!(
        (profile.unit(), all.weight().total),
        (Unit::Nanoseconds, 321)
    );
    assert_eq!(
        table(&all),
        [
            ("alloc", 301, 301),
            ("eval", 20, 21),
            ("main", 0, 321),
            ("parse", 0, 320)
        ]
    );
    assert_eq!(
        by_name(all.callers(eval)),
        [("main", 21), ("parse", 20), ("eval", 1)]
    );
    assert_eq!(
        by_name(all.callees(eval)),
        [("parse", 20), ("alloc", 1), ("eval", 1)]
    );
    assert_eq!(all.callers(function(&profile, "main")), []);
    assert_eq!(profile.functions_named("unused").count(), 0);

    let twin = profile_of("recursion", View::Cpu, &samples);
    assert_ne!(function(&twin, "eval"), eval);
    assert_eq!(twin.query().callers(eval), []);
}

#[test]
fn stacks_are_filtered_and_grouped() {
    let in_worker = |planted| Planted {
        tid: PID + 1,
        ..planted
    };
    let samples = [
        ran("main parse", 1),
        ran("main parse", 1),
        in_worker(ran("eval alloc", 20)),
        in_worker(waited("eval nanosleep", 300)),
    ];
    let profile = profile_of("groups", View::Wall, &samples);
    let all = profile.query();
    let groups = all.group_by(|it| {
        (
            it.pid(),
            it.process_name(),
            it.tid(),
            it.thread_name(),
            it.state(),
        )
    });
    let sums = groups.iter().map(|(&key, stacks)| {
        let count: u64 = stacks.stacks().map(Stack::count).sum();
        (key, count, stacks.weight().total)
    });
    assert_eq!(
        sums.collect::<Vec<_>>(),
        [
            ((100, "app", 100, "app", State::Running), 2, 2),
            ((100, "app", 101, "worker", State::Running), 1, 20),
            (
                (100, "app", 101, "worker", State::Waiting(WaitKind::Sleep)),
                1,
                300
            ),
        ]
    );
    let worker = all.filter(|stack| stack.thread_name() == "worker");
    let running = worker.filter(|stack| !stack.is_waiting());
    assert_eq!(table(&running), [("alloc", 20, 20), ("eval", 0, 20)]);
    let none = all.filter(|_| false);
    assert_eq!((none.weight(), table(&none)), (Weight::default(), vec![]));
}

#[test]
fn a_wait_counts_for_its_innermost_user_function() {
    let samples = [
        ran("main alloc kernel", 1),
        waited("main nanosleep kernel", 20),
        waited("kernel", 300),
        waited("", 4000),
    ];
    let profile = profile_of("waits", View::Wall, &samples);
    let all = profile.query();
    let lengths: Vec<_> = all.stacks().map(|it| it.frames().count()).collect();
    assert_eq!((lengths, all.weight().total), (vec![3, 3, 1, 0], 4321));
    let rows = table(&all);
    assert_eq!((rows[0].1, rows[0].2), (301, 301), "the kernel's: {rows:?}");
    assert_eq!(
        rows[1..],
        [("nanosleep", 20, 20), ("main", 0, 21), ("alloc", 0, 1)]
    );
    assert_eq!(all.callees(function(&profile, "nanosleep")), []);
}

#[test]
fn every_sum_shows_what_is_estimated_inferred_and_cut() {
    let mut samples = [
        ran("eval alloc", 1),
        ran("eval alloc", 20),
        ran("eval alloc", 300),
        waited("eval alloc", 4000),
        waited("eval alloc", 50_000),
    ];
    samples[0].note = None;
    samples[1].note = Some(StackNote::new(StackEnd::OutOfStack));
    samples[2].note.as_mut().unwrap().inferred = true;
    samples[3].wait.as_mut().unwrap().estimated = true;
    let profile = profile_of("shares", View::Wall, &samples);
    let all = profile.query();
    let top = all.functions()[0];
    for it in [
        all.weight(),
        top.self_weight,
        top.total_weight,
        all.callers(function(&profile, "alloc"))[0].1,
        all.callees(function(&profile, "eval"))[0].1,
    ] {
        assert_eq!(
            [it.total, it.waiting, it.estimated, it.inferred, it.cut],
            [54_321, 54_000, 4000, 300, 20]
        );
    }
    let ends = all.group_by(|stack| (stack.is_whole(), stack.cut()));
    let ends = ends.iter().map(|(&end, it)| (end, it.weight().total));
    assert_eq!(
        ends.collect::<Vec<_>>(),
        [
            ((false, None), 1),
            ((false, Some(StackEnd::OutOfStack)), 20),
            ((true, None), 54_300)
        ]
    );
}

/// The `.expected` files hold what `perf script` counted.
#[test]
fn functions_have_the_samples_that_perf_counted() {
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/released/17887a2");
    let root = empty_directory("released");
    fs::create_dir(root.join("srv")).unwrap();
    fs::copy(release.join("workload"), root.join("srv/workload")).unwrap();
    let mut expected = BTreeMap::<_, (u64, u64)>::new();
    let text = fs::read_to_string(release.join("off-cpu-storm.expected")).unwrap();
    for line in text.lines() {
        if let ["stack", "cpu-clock:u", stack, count, _] = line.split(' ').collect::<Vec<_>>()[..] {
            let count: u64 = count.parse().unwrap();
            for (depth, name) in stack.rsplit(';').enumerate() {
                let (innermost, anywhere) = expected.entry(name).or_default();
                *innermost += if depth == 0 { count } else { 0 };
                *anywhere += count;
            }
        }
    }
    let profile = read(&release.join("off-cpu-storm.data"), &root, View::Cpu, false);
    let rows = table(&profile.query()).into_iter();
    let found: BTreeMap<_, _> = rows.map(|(name, own, all)| (name, (own, all))).collect();
    assert_eq!((profile.unit(), found), (Unit::Samples, expected));
    assert_eq!(function(&profile, "spin").binary(), "workload");
}

fn any_samples() -> impl Strategy<Value = Vec<Planted>> {
    let frames = prop::collection::vec(prop::sample::select(&FUNCTIONS[..4]), 1..8);
    let sample = (frames, 0..4u64).prop_map(|(frames, period)| Planted {
        frames,
        ..ran("", period)
    });
    prop::collection::vec(sample, 1..12)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn answers_equal_a_search_of_the_planted_stacks(samples in any_samples()) {
        let sum = |matches: &dyn Fn(&[&str]) -> bool| -> u64 {
            samples.iter().filter(|it| matches(&it.frames)).map(|it| it.period).sum()
        };
        let calls = |pair: [&str; 2]| sum(&|frames| frames.windows(2).any(|it| it == pair));
        let ranked = |mut rows: Vec<(&'static str, u64)>| {
            rows.retain(|row| row.1 > 0);
            rows.sort_by_key(|&(name, weight)| (u64::MAX - weight, name));
            rows
        };
        let row = |name| (name, sum(&|it| it.ends_with(&[name])), sum(&|it| it.contains(&name)));
        let mut rows: Vec<_> = FUNCTIONS.into_iter().map(row).filter(|row| row.2 > 0).collect();
        rows.sort_by_key(|&(name, own, all)| (u64::MAX - own, u64::MAX - all, name));

        let profile = profile_of("random", View::Cpu, &samples);
        let all = profile.query();
        prop_assert_eq!(&table(&all), &rows);
        for (name, ..) in rows {
            let function = function(&profile, name);
            let callers = FUNCTIONS.map(|other| (other, calls([other, name])));
            let callees = FUNCTIONS.map(|other| (other, calls([name, other])));
            prop_assert_eq!(by_name(all.callers(function)), ranked(callers.into()));
            prop_assert_eq!(by_name(all.callees(function)), ranked(callees.into()));
        }
    }
}
