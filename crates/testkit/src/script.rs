//! The output of `perf script`, as values.

/// One sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    /// The thread's name.
    pub comm: String,
    /// The process, or -1.
    pub pid: i32,
    /// The thread, or -1.
    pub tid: i32,
    /// The CPU, if `-F +cpu` asked for it.
    pub cpu: Option<u32>,
    /// Nanoseconds.
    pub time: u64,
    /// The event's name, modifiers included.
    pub event: String,
    /// The sample's weight.
    pub period: u64,
    /// The leaf first.
    pub frames: Vec<Frame>,
}

/// One frame of a [`Sample`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// A virtual address or a file offset, by perf's version.
    pub address: u64,
    /// The function, or `[unknown]`.
    pub symbol: String,
    /// Bytes into the function.
    pub offset: u64,
    /// The mapped file.
    pub dso: String,
}

impl Frame {
    /// Whether the address is in the kernel's half.
    pub fn is_kernel(&self) -> bool {
        self.address >> 63 == 1
    }
}

impl Sample {
    /// The arguments under which perf prints what [`parse_script`] reads.
    pub const SCRIPT_ARGS: &[&str] = &[
        "script",
        "--force",
        "--ns",
        "--no-inline",
        "--max-stack=8000",
        "-Fcomm,pid,tid,time,period,event,ip,sym,symoff,dso",
    ];

    /// Whether some frame is in this function.
    pub fn has(&self, symbol: &str) -> bool {
        self.frames.iter().any(|frame| frame.symbol == symbol)
    }

    /// The user-space functions, the root first.
    pub fn user_stack(&self) -> Vec<&str> {
        let frames = self.frames.iter().rev().filter(|frame| !frame.is_kernel());
        frames.map(|frame| frame.symbol.as_str()).collect()
    }

    /// The user-space functions as `root;...;leaf`.
    pub fn folded(&self) -> String {
        self.user_stack().join(";")
    }
}

/// Parses what perf printed under [`Sample::SCRIPT_ARGS`]. Any other line fails the test.
#[track_caller]
pub fn parse_script(text: &str) -> Vec<Sample> {
    let mut samples: Vec<Sample> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let parsed = match samples.last_mut() {
            Some(sample) if line.starts_with('\t') => frame(line).map(|it| sample.frames.push(it)),
            _ => heading(line).map(|it| samples.push(it)),
        };
        assert!(
            parsed.is_some(),
            "unexpected line from perf script: {line:?}"
        );
    }
    samples
}

fn word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_start();
    let (word, after) = text.split_once(' ').unwrap_or((text, ""));
    *rest = after;
    word
}

/// A thread's name can hold anything, so every space is tried as its end.
fn heading(line: &str) -> Option<Sample> {
    line.match_indices(' ').find_map(|(end, _)| {
        let (comm, mut rest) = line.split_at(end);
        let (pid, tid) = word(&mut rest).split_once('/')?;
        let cpu = match rest.trim_start().starts_with('[') {
            true => word(&mut rest).trim_matches(['[', ']']).parse().ok(),
            false => None,
        };
        let (seconds, nanos) = word(&mut rest).strip_suffix(':')?.split_once('.')?;
        let period = word(&mut rest).parse().ok()?;
        let event = word(&mut rest).strip_suffix(':')?.to_owned();
        Some(Sample {
            comm: comm.trim().to_owned(),
            pid: pid.parse().ok()?,
            tid: tid.parse().ok()?,
            cpu,
            time: seconds.parse::<u64>().ok()? * 1_000_000_000 + nanos.parse::<u64>().ok()?,
            event,
            period,
            frames: frame(rest).into_iter().collect(),
        })
    })
}

fn frame(mut line: &str) -> Option<Frame> {
    let address = u64::from_str_radix(word(&mut line), 16).ok()?;
    let text = line.trim().strip_suffix(')')?;
    // Both a C++ name and a deleted file's can hold " (".
    let dso_at = text.find(" (/").or_else(|| text.rfind(" ("))?;
    let (name, dso) = (&text[..dso_at], &text[dso_at + 2..]);
    let (symbol, offset) = name.rsplit_once("+0x").unwrap_or((name, "0"));
    Some(Frame {
        address,
        symbol: symbol.to_owned(),
        offset: u64::from_str_radix(offset, 16).ok()?,
        dso: dso.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_odd_names_and_both_layouts() {
        let samples = parse_script(
            "a 1/2 b   7/8    12.000000034:    1001 sched:sched_switch: \n\
             \tffffffff81000010 schedule+0x10 ([kernel.kallsyms])\n\
             \t            1139 f(void (*)(int))+0x9 (/tmp/x (deleted))\n\
             \t               0 [unknown] ([unknown])\n\n\
             \x20  :-1    -1/-1  [003]  13.000000000:  5 cpu-clock:u:      4011 main+0x1 (/bin/y)\n",
        );
        let [first, second] = &samples[..] else {
            panic!("{samples:?}")
        };
        assert_eq!(
            (first.comm.as_str(), first.tid, first.time),
            ("a 1/2 b", 8, 12_000_000_034)
        );
        assert_eq!(first.event, "sched:sched_switch");
        assert_eq!(first.folded(), "[unknown];f(void (*)(int))");
        assert_eq!(first.frames[1].dso, "/tmp/x (deleted)");
        assert_eq!((second.pid, second.cpu, second.period), (-1, Some(3), 5));
        assert_eq!(second.folded(), "main");
    }
}
