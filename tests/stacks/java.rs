//! HotSpot without flags. The JDK is the one in `$PREC_JAVA_HOME`, or else that of `javac`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use prec_format::StackEnd;
use prec_testkit::{Need, Perf, Run, Running, Sample, Scratch, fixture, require};

use crate::{Stacks, assert_stacks};

/// Without inlining, and with interpreted methods between compiled ones.
const MIXED: &str = "-XX:-Inline -XX:CompileCommand=quiet -XX:CompileCommand=exclude,Shapes::many \
    -XX:CompileCommand=exclude,Shapes::round -XX:CompileCommand=exclude,Shapes::locked";

/// A JDK, and a directory with programs that it has compiled.
struct Jdk {
    dir: Scratch,
    home: PathBuf,
}

impl Jdk {
    fn new() -> Self {
        let dir = Scratch::new();
        let given = std::env::var("PREC_JAVA_HOME").map(|it| format!("{it}/bin/javac"));
        // A package's `bin` may hold only links into the JDK.
        let script = "readlink -f \"$(command -v \"$0\")\"";
        let mut find = dir.command("sh");
        find.args(["-c", script, given.as_deref().unwrap_or("javac")]);
        let javac = find.run().success().stdout;
        let home = javac.trim().trim_end_matches("/bin/javac").into();
        Self { dir, home }
    }

    fn with(classes: &[&str]) -> Self {
        let jdk = Self::new();
        jdk.compile(classes);
        jdk
    }

    fn with_jni(class: &str) -> Self {
        let jdk = Self::with(&[class]);
        let [a, b] = ["", "/linux"].map(|it| format!("-I{}/include{it}", jdk.home.display()));
        let flags = ["-O2", "-shared", "-fPIC", &a, &b];
        (jdk.dir).compile_as("libshapes.so", "gcc", "stacks/shapes.c", &flags);
        jdk
    }

    fn compile(&self, classes: &[&str]) {
        let sources = classes
            .iter()
            .map(|it| fixture(format!("stacks/{it}.java")));
        let mut javac = self.dir.command(self.home.join("bin/javac"));
        javac.args(["-J-XX:TieredStopAtLevel=1", "-d", "."]);
        javac.args(sources).run().success();
    }

    fn prec(&self, args: &str) -> Command {
        let mut prec = self.dir.command(env!("CARGO_BIN_EXE_prec"));
        prec.args(args.split_whitespace());
        prec
    }

    /// Returns what the program printed.
    fn record(&self, flags: &str, java: &str) -> String {
        let mut prec = self.prec(&format!("record -q {flags} --"));
        prec.arg(self.home.join("bin/java"));
        prec.arg("-Djava.library.path=.");
        prec.args(java.split_whitespace()).run().success().stdout
    }

    fn start_server(&self) -> Running {
        let mut java = self.dir.command(self.home.join("bin/java"));
        let server = java.arg("Server").start();
        server.wait_for("ready");
        server
    }

    fn stacks(&self, flags: &str) -> Vec<Stack> {
        let report = format!("report --format folded --lines --mark-inferred {flags}");
        let folded = self.prec(&report).run().success().stdout;
        folded.lines().map(Stack::parse).collect()
    }
}

/// A line of folded output.
#[derive(Debug)]
struct Stack {
    /// Names without parameters, and lines or 0. The root is first.
    frames: Vec<(String, u32)>,
    count: u64,
}

impl Stack {
    fn parse(line: &str) -> Self {
        let (frames, count) = line.rsplit_once(' ').unwrap();
        let frame = |text: &str| {
            let name = text.split('(').next().unwrap().trim_end();
            let line = text.strip_suffix(')').and_then(|it| it.rsplit_once(':'));
            let line = line.and_then(|it| it.1.parse().ok());
            (name.to_owned(), line.unwrap_or(0))
        };
        Self {
            frames: frames.split(';').map(frame).collect(),
            count: count.parse().unwrap(),
        }
    }

    fn has(&self, prefix: &str) -> bool {
        self.frames.iter().any(|it| it.0.starts_with(prefix))
    }

    fn is_whole_and_named(&self) -> bool {
        !["[cut", "[jit", "[unknown Java"]
            .iter()
            .any(|it| self.has(it))
    }

    /// As `Thread.getStackTrace` has them, which hides the classes that lambdas get.
    fn trace(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let shown =
            (self.frames.iter()).filter(|it| is_wanted(&it.0) && !it.0.contains("$$Lambda"));
        shown
            .map(|(name, line)| format!("{name}:{line};"))
            .collect()
    }
}

#[track_caller]
fn assert_whole_and_named(stacks: &[Stack], share: f64) {
    let all: u64 = stacks.iter().map(|it| it.count).sum();
    let bad: Vec<_> = stacks
        .iter()
        .filter(|it| !it.is_whole_and_named())
        .collect();
    let count: u64 = bad.iter().map(|it| it.count).sum();
    assert!(all >= 50, "only {all} samples");
    assert!(
        count as f64 <= (1.0 - share) * all as f64,
        "of {all}: {bad:?}"
    );
}

#[test]
fn every_stack_is_one_that_the_program_can_have() {
    require!(
        Need::Recording,
        Need::Perf,
        Need::Tool("javac"),
        Need::Tool("gcc")
    );
    let jdk = Jdk::with_jni("Shapes");
    let mut seen = BTreeSet::new();
    for mode in ["", "-Xint", "-XX:TieredStopAtLevel=1", MIXED] {
        let printed = jdk.record("-F 2999", &format!("{mode} Shapes 1000"));
        let possible: Vec<_> = printed
            .lines()
            .flat_map(|it| it.strip_prefix("stack "))
            .collect();
        let mut stacks = jdk.stacks("");
        stacks.retain(|it| (it.has("Shapes.loop") || it.has("[cut")) && !it.has("Describe"));
        // While the JVM starts, a page that it has not touched yet can end a dump.
        stacks.retain(|it| !it.has("[cut: out of stack bytes") || it.has("Shapes"));
        assert_whole_and_named(&stacks, 0.97);
        stacks.retain(Stack::is_whole_and_named);
        for stack in &stacks {
            let trace = stack.trace(|it| it.starts_with("Shapes"));
            // The innermost method can be at any of its lines.
            let start = &trace[..=trace.rfind(':').unwrap()];
            let is_possible = possible.iter().any(|it| it.starts_with(start));
            let may_be_inlined = stack.has("[inferred]") && mode != "-Xint" && mode != MIXED;
            assert!(
                is_possible || may_be_inlined,
                "{mode}: {trace} in {stack:?}"
            );
            seen.extend(stack.frames.iter().map(|it| it.0.clone()));
        }
    }
    for wanted in [
        "Shapes.recurse",
        "Shapes.indirect",
        "Shapes.exceptions",
        "spin_in_c",
        "call_stub",
        "vtable chunks",
    ] {
        assert!(seen.contains(wanted), "no {wanted} in {seen:?}");
    }
    perf_shows_the_same_methods(&jdk);
}

fn perf_shows_the_same_methods(jdk: &Jdk) {
    let methods = |names: Vec<&str>| {
        let own = names.into_iter().filter(|it| it.starts_with("Shapes"));
        own.collect::<Vec<_>>().join(";")
    };
    let (mut by_perf, mut by_prec) = (BTreeMap::new(), BTreeMap::new());
    for sample in jdk.dir.samples(&Perf::installed(), "perf.data") {
        *by_perf.entry(methods(sample.user_stack())).or_insert(0) += 1;
    }
    for stack in jdk.stacks("") {
        let names = stack.frames.iter().map(|it| &*it.0).collect();
        *by_prec.entry(methods(names)).or_insert(0) += stack.count;
    }
    assert_eq!(by_perf, by_prec);
}

#[test]
fn an_attached_server_is_named_where_it_runs_and_where_it_waits() {
    require!(Need::Recording, Need::Tool("javac"), Need::Tool("gcc"));
    let jdk = Jdk::with_jni("Server");
    let server = jdk.start_server();
    let record = format!("record -q --off-cpu --duration 2 -p {}", server.pid());
    jdk.prec(&record).run().success();
    let mut running = jdk.stacks("--view cpu");
    running.retain(|it| !it.has("C1 ") && !it.has("C2 "));
    assert_whole_and_named(&running, 0.98);
    assert!(
        running
            .iter()
            .any(|it| it.has("Server.page") && it.has("java.lang.String.format"))
    );

    let printed = server.stdout();
    let waits: Vec<_> = printed
        .lines()
        .flat_map(|it| it.strip_prefix("waits "))
        .collect();
    assert_eq!(waits.len(), 6);
    for (thread, expected) in waits.iter().flat_map(|it| it.split_once(' ')) {
        let is_method = |name: &str| {
            let is_hidden = name == "java.lang.Thread.runWith" && !expected.contains(name);
            ["java.", "jdk.", "sun.", "Server"]
                .iter()
                .any(|it| name.starts_with(it))
                && !is_hidden
        };
        // A thread that waits for a monitor wakes every second, so its first wait can end unread.
        let stacks = jdk.stacks(&format!("--view off-cpu --comm {thread} --from 0.5"));
        let found: BTreeSet<_> = stacks.iter().map(|it| it.trace(is_method)).collect();
        assert_eq!(found, [expected.to_owned()].into());
    }
}

#[test]
fn a_class_never_gets_the_name_of_a_later_one_in_its_place() {
    require!(Need::Recording, Need::Perf, Need::Tool("javac"));
    let jdk = Jdk::with(&["Unload", "Gen00000"]);
    let printed = jdk.record("", "-XX:+UseSerialGC Unload 2500");
    let ran: BTreeMap<_, _> = (printed.lines())
        .map(|line| {
            let words: Vec<_> = line.split(' ').collect();
            (
                words[1],
                words[2].parse().unwrap()..=words[3].parse().unwrap(),
            )
        })
        .collect();
    let mut named = BTreeSet::new();
    for sample in jdk.dir.samples(&Perf::installed(), "perf.data") {
        let classes = sample
            .user_stack()
            .into_iter()
            .flat_map(|it| it.split_once('.'));
        for (class, _) in classes.filter(|it| it.0.starts_with("Gen0")) {
            let (time, span) = (sample.time, &ran[class]);
            assert!(
                span.contains(&time),
                "{class} ran in {span:?}, not at {time}"
            );
            named.insert(class.to_owned());
        }
    }
    assert!(named.len() >= 3, "{named:?} of {}", ran.len());
}

#[test]
fn a_redefined_method_never_has_the_name_of_an_earlier_one_in_its_place() {
    require!(Need::Recording, Need::Tool("javac"));
    let jdk = Jdk::with(&["Redefine"]);
    let manifest = "Premain-Class: Redefine\nCan-Redefine-Classes: true\n";
    std::fs::write(jdk.dir.join("manifest"), manifest).unwrap();
    let mut jar = jdk.dir.command(jdk.home.join("bin/jar"));
    jar.args(["cfm", "agent.jar", "manifest"]).run().success();
    jdk.record("", "-Xint -javaagent:agent.jar Redefine 2000");
    let mut calls = BTreeSet::new();
    for stack in jdk.stacks("") {
        for pair in stack.frames.windows(2) {
            let caller = pair[0].0.strip_prefix("Redefine.call");
            let call = caller.zip(pair[1].0.strip_prefix("Redefine$"));
            calls.extend(call.map(|(caller, callee)| format!("{caller};{callee}")));
        }
    }
    assert_stacks(&calls, &["A;A.work", "B;B.work", "C;C.work"]);
}

#[test]
fn a_running_method_is_not_put_in_the_rare_branch_that_follows_its_return() {
    require!(Need::Recording, Need::Tool("javac"));
    let jdk = Jdk::with(&["Rare"]);
    let flags = "-Xbatch -XX:-TieredCompilation -XX:CompileCommand=dontinline,Rare::*Called";
    jdk.record("", &format!("{flags} Rare 600"));
    let mut stacks = jdk.stacks("");
    stacks.retain(|it| it.has("Rare.measured") && it.has("Rare.hotCalled"));
    let is_right = !stacks.is_empty() && !stacks.iter().any(|it| it.has("Rare.rare"));
    assert!(is_right, "{stacks:?}");
}

#[test]
fn a_jvm_that_is_gone_before_it_is_read_gets_one_note_and_no_advice_on_flags() {
    require!(Need::Recording, Need::Tool("javac"));
    let jdk = Jdk::with(&["Rare"]);
    let script = "kill -STOP $PPID; \"$0\" Rare 300; kill -CONT $PPID";
    let mut prec = jdk.prec("record -q -F 99 -- sh -c");
    prec.arg(script).arg(jdk.home.join("bin/java"));
    prec.run().success();
    let report = jdk.prec("report").run().success().stdout;
    let is_note =
        |it: &&str| it.starts_with("Note:") && (it.contains("Java") || it.contains("[jit]"));
    let notes: Vec<_> = report.lines().filter(is_note).collect();
    let is_right = matches!(notes[..], [it] if it.contains("had exited") && !it.contains("-XX"));
    assert!(is_right, "{report}");
}

#[test]
fn without_the_reader_no_stack_is_whole_with_a_frame_missing() {
    require!(
        Need::Recording,
        Need::Perf,
        Need::Tool("javac"),
        Need::Tool("gcc")
    );
    let jdk = Jdk::with_jni("Shapes");
    for (flags, pointer) in [
        ("--no-runtimes", '-'),
        ("--no-unwind", '-'),
        ("--no-unwind", '+'),
    ] {
        let java = format!("{MIXED} -XX:{pointer}PreserveFramePointer Shapes 1000");
        jdk.record(&format!("-F 2999 {flags}"), &java);
        if flags == "--no-unwind" {
            jdk.prec("unwind -o unwound.data").run().success();
            std::fs::rename(jdk.dir.join("unwound.data"), jdk.dir.join("perf.data")).unwrap();
        }
        let stacks = Stacks::read(&jdk.dir);
        let is_in_c = |it: &Sample| it.has("Java_Shapes_inC");
        let in_c: Vec<_> = stacks.0.iter().filter(|it| is_in_c(&it.0)).collect();
        assert!(!in_c.is_empty());
        for (sample, note) in in_c.iter().filter(|it| it.1.end == StackEnd::Root) {
            let outer = (sample.frames.iter()).skip_while(|it| it.symbol != "Java_Shapes_inC");
            let generated = outer.filter(|it| it.dso.ends_with(".map"));
            // The call stub, main, loop, round, jni and inC.
            assert_eq!(
                (generated.count(), note.inferred),
                (6, true),
                "{flags}: {sample:?}"
            );
        }
        if pointer == '+' {
            stacks.assert_whole(0.03, is_in_c);
        }
    }
}

#[test]
fn a_virtual_thread_is_whole_or_says_that_frames_are_on_the_heap() {
    require!(Need::Recording, Need::Tool("javac"));
    let jdk = Jdk::new();
    let mut javac = jdk.dir.command(jdk.home.join("bin/javac"));
    if !javac
        .args(["--release", "21", "-version"])
        .run()
        .status
        .success()
    {
        return eprintln!("this JDK has no virtual threads");
    }
    jdk.compile(&["Virtual"]);
    jdk.record("", "Virtual 1000");
    let mut found = BTreeSet::new();
    for stack in jdk.stacks("").iter().filter(|it| it.has("Virtual.spin")) {
        let names = stack.frames.iter().map(|it| &*it.0);
        let own = names.filter(|it| it.starts_with("Virtual.") || it.starts_with("[frames"));
        let own = own.collect::<Vec<_>>().join(";");
        let is_on_carrier = stack.has("java.util.concurrent.ForkJoinWorkerThread.run");
        assert!(is_on_carrier != stack.has("[cut"), "{stack:?}");
        found.insert(own.replace("Virtual.", ""));
    }
    assert!(found.remove("lambda$main$0;outer;before;spin"), "{found:?}");
    let is_after = |it: &String| {
        let whole = "lambda$main$0;outer;after;spin";
        let rest = it.strip_prefix("[frames on the heap];");
        rest.map_or(it == whole, |rest| whole.ends_with(rest))
    };
    assert!(!found.is_empty() && found.iter().all(is_after), "{found:?}");
}
