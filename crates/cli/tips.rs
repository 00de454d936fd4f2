//! What to say of a flag or a command that prec does not have.
//!
//! clap would suggest whatever is spelled alike, even its opposite, or that it be passed as a value.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const PERF_READS_IT: &str = "`perf report` has it, and reads prec's files";

/// The spellings of perf's flags, and what to do instead.
const RECORD: &[(&str, &str)] = &[
    (
        "-i --no-inherit",
        "prec follows the threads and children of its target; leave this out, and give `prec report` --pid or --tid, or record only some threads with -t",
    ),
    (
        "-b -j --branch-any --branch-filter",
        "prec records no branch stacks, and needs none for call stacks; for branches, use `perf record`",
    ),
    (
        "-d --data -W --weight --phys-data -I --intr-regs --user-regs",
        "prec records stacks, and no data addresses, weights or registers; for those, use `perf record`",
    ),
    ("--all-user", "add :u to the event, as in -e cycles:u"),
    ("--all-kernel", "add :k to the event, as in -e cycles:k"),
    ("--per-thread", "name the threads with -t"),
    (
        "-r --realtime",
        "prec raises its own priority where it may; leave this out",
    ),
    (
        "--timestamp-filename",
        "--switch-output names each file by its time",
    ),
    (
        "-S --snapshot",
        "--overwrite keeps the newest samples, and SIGUSR2 writes them",
    ),
    (
        "--switch-output-event",
        "--trigger takes a snapshot at a long wait or at high CPU use",
    ),
    (
        "--exclude-perf",
        "use --filter '!(comm ~ \"prec*\")' after the event",
    ),
    (
        "--threads --aio --affinity --mmap-flush --no-buffering",
        "prec sizes its own threads and buffers; leave this out",
    ),
    (
        "--latency",
        "--off-cpu records waits, and `prec report --view critical-path` shows what held the program up",
    ),
    (
        "--user-callchains --kernel-callchains",
        "prec records both; an event with :u has user frames only",
    ),
    ("--uid-filter --user", "use -u USER"),
    ("--comm --comms", "use --name PATTERN"),
    ("--time --timeout", "use --duration"),
    (
        "--unwind",
        "that is the default, which --no-unwind turns off",
    ),
    (
        "--group",
        "put the events in braces, as in -e '{cycles,instructions}'",
    ),
    (
        "-1 -2 -3 -4 -5 -6 -7 -8 -9",
        "for a level of compression, write -z=LEVEL; for a delay, -D=-1",
    ),
    (
        "-n --no-samples --all-cgroups --aux-sample --buildid-all --buildid-mmap --clang-opt --clang-path --code-page-size --data-page-size --debuginfod --dry-run --kcore --namespaces --num-thread-synthesize --proc-map-timeout --running-time --sample-identifier --strict-freq --synth --tail-synthesize --timestamp-boundary --transaction --vmlinux",
        "prec has nothing like it; leave this out, or use `perf record`",
    ),
];

const REPORT: &[(&str, &str)] = &[
    (
        "--header --header-only -I --show-info",
        "use `prec dump --header-only`",
    ),
    ("-D --dump-raw-trace", "use `prec dump`"),
    ("--stats", "use `prec dump --stats`"),
    (
        "--tui --gtk",
        "use -o profile.html, for a page that can be explored",
    ),
    (
        "-k --vmlinux",
        "put the vmlinux under --debug-dir, or use --kallsyms",
    ),
    ("-T --threads", "use --sort tid"),
    (
        "-H --hierarchy",
        "use --sort for a table, and --group-by for the root of the call tree",
    ),
    ("-F --fields", "--sort chooses the columns"),
    (
        "-t --field-separator",
        "--format folded gives a line for each stack, for scripts",
    ),
    ("--source --full-source-path", "use --lines"),
    ("--max-stack", "prec shows whole stacks; leave this out"),
    (
        "-G --inverted",
        "prec's call tree always starts at the root; --callers FUNCTION goes the other way, and so does a page",
    ),
    (
        "--latency",
        "use --view critical-path, after `prec record --off-cpu`",
    ),
    (
        "-d --dsos -S --symbols --symbol-filter -p --parent",
        "use --focus REGEX, which keeps the stacks that have such a function or binary anywhere",
    ),
    (
        "-b --branch-stack --branch-history --itrace --mem-mode --samples --prefix --prefix-strip -m --modules \
         -M --disassembler-style -q --quiet -U --hide-unresolved -w --column-widths -x --exclude-other --asm-raw --demangle-kernel --no-demangle \
         --disable-order --group --group-sort-idx --ignore-callees --ignore-vmlinux --mmaps --ns --objdump --percent-type --percentage --pretty \
         --raw-trace --show-cpu-utilization --show-on-off-events --show-ref-call-graph --show-total-period --skip-empty --socket-filter \
         --stdio-color --stitch-lbr --switch-off --switch-on --tasks --time-quantum --total-cycles",
        PERF_READS_IT,
    ),
];

/// perf's other commands.
const COMMANDS: &[(&str, &str)] = &[
    (
        "script",
        "`prec report --format folded` gives the stacks, and `perf script` reads prec's files",
    ),
    (
        "probe",
        "record with -e uprobe:BINARY:FUNCTION; nothing needs to be set up first",
    ),
    ("sched", "use `prec record --off-cpu`"),
    (
        "lock",
        "use `prec record --kernel-locks`, or --off-cpu for a program's own locks",
    ),
    ("stat trace", "prec only samples; use perf for that"),
    ("inject evlist", "perf has it, and reads prec's files"),
];

/// Replaces the suggestions in `error` by some that hold. `command` is the first argument.
pub fn improve(mut error: clap::Error, cli: &clap::Command, command: &str) -> clap::Error {
    let (table, context) = match (error.kind(), command) {
        (ErrorKind::UnknownArgument, "record") => (RECORD, ContextKind::InvalidArg),
        (ErrorKind::UnknownArgument, "report") => (REPORT, ContextKind::InvalidArg),
        (ErrorKind::UnknownArgument, _) => (&[][..], ContextKind::InvalidArg),
        (ErrorKind::InvalidSubcommand, _) => (COMMANDS, ContextKind::InvalidSubcommand),
        _ => return error,
    };
    let typed = error
        .get(context)
        .map(ToString::to_string)
        .unwrap_or_default();
    let known = table
        .iter()
        .find(|it| it.0.split(' ').any(|it| it == typed));
    // The usage line has the suggested flag in it.
    error.remove(ContextKind::Usage);
    error.remove(ContextKind::Suggested);
    let similar = error
        .remove(ContextKind::SuggestedArg)
        .map(|it| it.to_string())
        .filter(|it| !is_hidden(cli, command, it));
    let tip = match (known, similar) {
        (Some(&(_, tip)), _) => tip.to_owned(),
        (None, Some(similar)) if similar.strip_prefix("--no-") == typed.strip_prefix("--") => {
            format!("that is the default, which {similar} turns off")
        }
        (None, Some(similar)) if is_typo(&typed, &similar) => format!("did you mean {similar}?"),
        _ => return error,
    };
    error.remove(ContextKind::SuggestedSubcommand);
    error.insert(
        ContextKind::Suggested,
        ContextValue::StyledStrs(vec![tip.into()]),
    );
    error
}

/// Such a flag is only there for perf's users, and does nothing.
fn is_hidden(cli: &clap::Command, command: &str, flag: &str) -> bool {
    let mut flags = cli
        .find_subcommand(command)
        .into_iter()
        .flat_map(clap::Command::get_arguments);
    flags.any(|it| it.is_hide_set() && it.get_long() == flag.strip_prefix("--"))
}

/// Whether `typed` is the start of `flag`, or a slip or two away from it.
fn is_typo(typed: &str, flag: &str) -> bool {
    let slips = (typed.len() / 5).clamp(1, 2);
    typed.starts_with("--no") == flag.starts_with("--no")
        && (flag.starts_with(typed) || strsim::damerau_levenshtein(typed, flag) <= slips)
}
