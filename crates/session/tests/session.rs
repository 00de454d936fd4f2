//! Real recordings through the library, judged by perf and by the programs' own clocks.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prec_format::{Malformed, Reader, WriteOptions, Writer};
use prec_pipeline::{Item, Sink};
use prec_record::events::Catalog;
use prec_record::{CallGraph, now};
use prec_report::query::{State, WaitKind};
use prec_report::{Options, Profile, ProfileBuilder, TimeRange};
use prec_session::{Config, End, Error, Header, OpenSession, PerfDataSink, Session};
use prec_symbols::{Cache, Finder};
use prec_testkit::{Need, Perf, Run, Sample, Scratch, project, require, wait_until};

const MS: u64 = 1_000_000;

fn config(dir: &Scratch, command: &[&Path]) -> Config {
    let command: Vec<OsString> = command.iter().map(Into::into).collect();
    let mut config = Config::for_command(&command).unwrap();
    config.settings.groups = Catalog::system().parse(&["cpu-clock".to_owned()]).unwrap();
    config.cache = Some(Cache::new(dir.home().join(".debug")));
    config
}

fn file(dir: &Scratch, name: &str, header: &Header) -> PerfDataSink {
    let (file, options) = (
        File::create(dir.join(name)).unwrap(),
        WriteOptions::default(),
    );
    let writer = Writer::to_file(file, header.codec.events(), &header.features, options);
    PerfDataSink::new(writer.unwrap(), header).unwrap()
}

fn start_to_file(dir: &Scratch, config: Config, name: &str) -> Session<PerfDataSink> {
    let opened = OpenSession::new(config).unwrap();
    let sink = file(dir, name, opened.header());
    opened.start(sink).unwrap()
}

/// One thread spins in `spin`, and one sleeps in `nap`.
fn spinner(dir: &Scratch) -> Config {
    let program = dir.compile("gcc", "session/spin_and_nap.c", &["-O2", "-pthread"]);
    let mut config = config(dir, &[&program]);
    config.settings.off_cpu = true;
    config
}

fn more_samples<S: Sink + Send + 'static>(session: &Session<S>, more: u64) {
    let goal = session.statistics().summary.samples + more;
    wait_until("more samples", || {
        session.statistics().summary.samples >= goal
    });
}

fn is_wait(sample: &Sample) -> bool {
    sample.event == "offcpu-time"
}

fn builder(header: &Header, finder: Finder) -> ProfileBuilder {
    let finder = finder.with_same_kernel(true);
    ProfileBuilder::new(&header.codec, &header.features, finder, &Options::default()).unwrap()
}

fn profile_of(config: Config) -> Profile {
    let opened = OpenSession::new(config).unwrap();
    let builder = builder(opened.header(), Finder::new());
    let mut session = opened.start(builder).unwrap();
    assert_eq!(session.wait(None, None), Some(End::CommandExited));
    let outcome = session.stop().unwrap();
    outcome.sink.into_profile(&outcome.features).unwrap()
}

/// The weight of the stacks that have a function whose name holds `part`.
fn weight_under(profile: &Profile, part: &str) -> u64 {
    let stacks = profile.query();
    let under = stacks.filter(|stack| stack.frames().any(|it| it.function.name().contains(part)));
    under.weight().total
}

#[test]
fn the_example_prints_folded_stacks_and_leaves_no_file() {
    require!(Need::Recording, Need::Tool("gcc"));
    let source = std::fs::read_to_string(project().join("crates/session/examples/profile.rs"));
    assert!(source.unwrap().lines().count() <= 50);

    let dir = Scratch::alone();
    let program = dir.compile("gcc", "report/shares.c", &["-O2", "-pthread"]);
    let files = || std::fs::read_dir(dir.path()).unwrap().count();
    let (before, test) = (files(), std::env::current_exe().unwrap());
    // Unless it is given a --test, `cargo test` builds the examples too.
    let example = test.ancestors().nth(2).unwrap().join("examples/profile");
    let folded = dir.command(&example).arg(program).run().success().stdout;
    let weight = |part: &str| -> f64 {
        let lines = folded.lines().filter(|line| line.contains(part));
        lines
            .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
            .sum()
    };
    let ratio = weight(";main;heavy") / weight(";main;light");
    assert!((2.0..4.5).contains(&ratio), "{ratio} in {folded}");
    assert_eq!(files(), before);
    let mut failing = dir.command(&example);
    let failed = failing.args(["sh", "-c", "exit 7"]).output().unwrap();
    assert_eq!(failed.status.code(), Some(7));
    let inlined = dir.compile("gcc", "session/vanish.c", &["-O2", "-g"]);
    let folded = dir
        .command(&example)
        .args([inlined.as_os_str(), "200".as_ref()])
        .run()
        .success()
        .stdout;
    assert!(folded.contains(";main;spin;step"), "{folded}");
    let without_id = dir.compile("gcc", "session/vanish.c", &["-O2", "-Wl,--build-id=none"]);
    let lost = dir
        .command(&example)
        .env("PERF_BUILDID_DIR", "/dev/null/cache")
        .args([without_id.as_os_str(), "200".as_ref()])
        .run()
        .success();
    lost.says("No copy was kept of");
    dir.command(example)
        .arg("/no/such/program")
        .run()
        .failure()
        .says("cannot run");
}

#[test]
fn a_live_profile_has_the_waits_that_the_program_asked_for() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let mut config = config(&dir, &[&dir.compile("gcc", "programs/sleeper.c", &["-O2"])]);
    config.settings.off_cpu = true;
    let waited = weight_under(&profile_of(config), "inner");
    assert!((995 * MS..1100 * MS).contains(&waited), "{waited}");
}

#[test]
fn a_live_profile_names_code_that_was_compiled_after_its_first_sample() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = dir.compile("gcc", "session/late_jit.c", &["-O2"]);
    let profile = profile_of(config(&dir, &[&program]));
    let pid = profile.query().stacks().next().unwrap().pid();
    std::fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
    for name in ["early_code", "late_code"] {
        assert!(weight_under(&profile, name) >= 100, "{name}");
    }
}

#[test]
fn each_file_stands_alone_and_no_sample_or_waiting_is_lost_or_repeated() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let names = ["0.data", "1.data", "2.data"];
    let mut session = start_to_file(&dir, spinner(&dir), names[0]);
    for name in &names[1..] {
        more_samples(&session, 100);
        let old = session
            .change_sink(file(&dir, name, session.header()))
            .unwrap();
        assert!(old.sink.written().is_some());
    }
    more_samples(&session, 100);
    let outcome = session.stop().unwrap();

    for perf in Perf::all() {
        let (mut times, mut naps) = (BTreeSet::new(), Vec::new());
        for name in names {
            let (waits, samples): (Vec<_>, Vec<_>) =
                dir.samples(&perf, name).into_iter().partition(is_wait);
            let spinning = samples.iter().filter(|it| it.has("spin") && it.has("main"));
            assert!(spinning.count() * 10 >= samples.len() * 9, "{name}");
            assert!(
                samples.iter().all(|it| times.insert((it.time, it.tid))),
                "{name}"
            );
            let nap = waits.iter().rfind(|it| it.has("nap")).expect(name);
            assert!(nap.comm == "napper" && nap.has("schedule"), "{nap:?}");
            naps.push(nap.time - nap.period..nap.time);
        }
        assert_eq!(times.len() as u64, outcome.summary.samples);
        assert!(
            naps.windows(2).all(|it| it[0].end == it[1].start),
            "{naps:?}"
        );
    }
    for name in names {
        let reader = Reader::open(dir.join(name)).unwrap();
        assert!(
            reader
                .features()
                .build_ids()
                .any(|it| it.path.ends_with(b"spin_and_nap"))
        );
        let profile = Profile::read(reader, Finder::new(), &Options::default()).unwrap();
        assert!(weight_under(&profile, "spin") > 0 && weight_under(&profile, "nap") > 0);
    }
}

#[test]
fn a_pause_is_missing_from_samples_and_waits() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let mut session = start_to_file(&dir, spinner(&dir), "perf.data");
    more_samples(&session, 50);
    session.pause();
    let paused_at = now();
    assert_eq!(session.wait(Some(Duration::from_millis(300)), None), None);
    let resumed_at = now();
    session.resume();
    more_samples(&session, 50);
    let outcome = session.stop().unwrap();
    assert_eq!(outcome.losses, Default::default());

    let samples = dir.samples(&Perf::installed(), "perf.data");
    let start = |it: &Sample| it.time - if is_wait(it) { it.period } else { 0 };
    let (before, after): (Vec<_>, Vec<_>) = samples.iter().partition(|it| it.time <= paused_at);
    assert!(after.iter().all(|it| start(it) >= resumed_at));
    for part in [before, after] {
        assert!(part.iter().any(|it| it.has("spin")) && part.iter().any(|it| it.has("nap")));
    }
}

/// Pauses for 500 ms. Returns the last sink, and bounds on the time that was recorded.
fn with_pause<S: Sink + Send + 'static>(
    dir: &Scratch,
    sink: impl FnOnce(&Header) -> S,
) -> (prec_session::Outcome<S>, std::ops::Range<u64>) {
    let opened = OpenSession::new(spinner(dir)).unwrap();
    let (sink, begun) = (sink(opened.header()), now());
    let mut session = opened.start(sink).unwrap();
    more_samples(&session, 50);
    session.pause();
    let paused_at = now();
    std::thread::sleep(Duration::from_millis(500));
    let paused = now() - paused_at;
    session.resume();
    let resumed_at = now();
    more_samples(&session, 50);
    let least = now() - resumed_at;
    let outcome = session.stop().unwrap();
    (outcome, least..now() - begun - paused)
}

#[test]
fn a_pause_counts_as_neither_running_nor_waiting() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let (live, live_bounds) = with_pause(&dir, |header| builder(header, Finder::new()));
    let (_, bounds) = with_pause(&dir, |header| file(&dir, "perf.data", header));
    let read = |time| {
        let (reader, mut options) = (Reader::open(dir.join("perf.data")), Options::default());
        options.filter.time = time;
        Profile::read(reader.unwrap(), Finder::new(), &options).unwrap()
    };
    for (profile, bounds) in [
        (live.sink.into_profile(&live.features).unwrap(), live_bounds),
        (read(None), bounds.clone()),
        (read(Some(TimeRange::Relative(1..u64::MAX))), bounds),
    ] {
        let threads = profile.query().group_by(|it| it.tid());
        assert_eq!(threads.len(), 2);
        for stacks in threads.values() {
            assert!(
                bounds.contains(&stacks.weight().total),
                "{bounds:?} {stacks:?}"
            );
        }
        let unknown = profile
            .query()
            .filter(|it| it.state() == State::Waiting(WaitKind::Unknown));
        assert!(unknown.weight().total < 250 * MS, "{unknown:?}");
        let notes = profile.notes().join("\n");
        let (_, length) = notes.split_once("was paused for ").expect(&notes);
        let length: f64 = length.split(' ').next().unwrap().parse().unwrap();
        assert!(
            length >= 500.0 || notes.contains(" s, which counts"),
            "{notes}"
        );
        assert!(!notes.contains("throttled"), "{notes}");
    }
    for perf in Perf::all() {
        assert!(dir.perf(&perf, ["report", "--stdio"]).contains("spin"));
    }
}

/// Keeps the time of the latest sample.
struct Latest(Arc<AtomicU64>);

impl Sink for Latest {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        if let Item::Sample(it) = item {
            self.0.store(it.sample.time, Relaxed);
        }
        Ok(())
    }
}

/// A thread that misses the resume passes that on to all its successors.
#[test]
fn a_resume_reaches_a_thread_that_is_being_cloned() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = dir.compile("gcc", "session/relay.c", &["-O2", "-pthread"]);
    let mut config = config(&dir, &[&program]);
    config.settings.groups = Catalog::system().parse(&["page-faults/period=1/"]).unwrap();
    config.settings.call_graph = CallGraph::FramePointers;
    let latest = Arc::new(AtomicU64::new(0));
    let opened = OpenSession::new(config).unwrap();
    let mut session = opened.start(Latest(latest.clone())).unwrap();
    for _ in 0..40 {
        session.pause();
        std::thread::sleep(Duration::from_millis(3));
        session.resume();
        let soon = now() + 5 * MS;
        wait_until("a sample after the resume", || latest.load(Relaxed) > soon);
    }
    session.stop().unwrap();
}

#[test]
fn a_replaced_profile_names_a_deleted_program_and_later_ones_do_not_list_it() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = dir.compile("gcc", "session/vanish.c", &["-O2", "-Wl,--build-id"]);
    let script = format!("{} 300; while :; do :; done", program.display());
    let config = config(&dir, &["sh", "-c", &script].map(Path::new));
    let finder = Finder::new().with_cache(config.cache.clone().unwrap());
    let opened = OpenSession::new(config).unwrap();
    let first = builder(opened.header(), finder.clone());
    let mut session = opened.start(first).unwrap();
    let (mut spun, mut is_listed) = (0, true);
    wait_until("a profile without the program", || {
        more_samples(&session, 150);
        let next = builder(session.header(), finder.clone());
        let old = session.change_sink(next).unwrap();
        assert_eq!(old.copies.wait().failures, [""; 0]);
        is_listed = (old.features.build_ids()).any(|it| it.path.ends_with(b"vanish"));
        let profile = old.sink.into_profile(&old.features).unwrap();
        let in_spin = profile
            .query()
            .filter(|stack| stack.frames().any(|it| it.function.name() == "spin"));
        let weight = in_spin.weight().total;
        assert!(is_listed || weight == 0);
        spun += weight;
        !is_listed
    });
    assert!(spun >= 200, "{spun}");
}

#[test]
fn the_reader_of_blocked_threads_has_the_priority_of_the_pipeline() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    let session = start_to_file(&dir, spinner(&dir), "perf.data");
    more_samples(&session, 1);
    let nice_of = |name: &str| -> BTreeSet<String> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let stats = tasks.filter_map(|it| std::fs::read_to_string(it.path().join("stat")).ok());
        let nice = |stat: String| Some(stat.split_once(name)?.1.split(' ').nth(17)?.to_owned());
        stats.filter_map(nice).collect()
    };
    wait_until("equal priorities", || {
        let blocked = nice_of("(prec-blocked)");
        blocked.len() == 1 && blocked == nice_of("(prec-pipeline)")
    });
}

struct Failing;

impl Sink for Failing {
    fn push(&mut self, _: Item<'_>) -> Result<(), Malformed> {
        Ok(())
    }

    fn flush(&mut self, _: u64) -> std::io::Result<()> {
        Err(std::io::Error::other("no room"))
    }
}

#[test]
fn a_failing_sink_ends_the_recording_and_the_command() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let mut session = OpenSession::new(spinner(&dir))
        .unwrap()
        .start(Failing)
        .unwrap();
    assert_eq!(session.wait(None, None), Some(End::SinkEnded));
    assert!(matches!(session.change_sink(Failing), Err(Error::Ended)));
    assert_eq!(session.stop().err().unwrap().to_string(), "no room");
    let program = dir.join("spin_and_nap");
    let mut running = std::fs::read_dir("/proc").unwrap().flatten();
    assert!(!running.any(|it| {
        it.path()
            .join("exe")
            .read_link()
            .is_ok_and(|exe| exe == program)
    }));
}
