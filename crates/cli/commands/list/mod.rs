//! `prec list`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::ensure;
use prec_record::events::{Catalog, Offer, Source, glob_matches};
use prec_record::host::HostState;
use prec_record::{OpenError, Opened, Settings, Target};

use crate::messages::say;

/// List the events that can be recorded here
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  prec list sched\n  prec list 'syscalls:sys_enter_*'\n  prec list --all cache"
)]
pub struct Args {
    /// Show only events that match: a part of a name, a glob, or one of hw, cache, sw, pmu, tracepoint
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,

    /// Also show the events that the kernel refuses to sample, with the reason
    #[arg(long)]
    all: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (catalog, host) = (Catalog::system(), HostState::read());
    let wanted = |offer: &Offer| {
        args.patterns.is_empty() || args.patterns.iter().any(|it| matches(it, offer))
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let (mut shown, mut refusals) = (0, Vec::new());

    let counters = catalog.counters_on_offer();
    let tracepoints = catalog.tracepoints_on_offer();
    for offer in counters
        .iter()
        .chain(tracepoints.iter().flatten())
        .filter(|offer| wanted(offer))
    {
        let mut description = kind_names(offer.source)[0].to_owned();
        if !offer.aliases.is_empty() {
            description += &format!(", also {}", offer.aliases.join(", "));
        }
        match try_open(&catalog, &host, offer) {
            Ok(None) => {}
            Ok(Some(condition)) => description += &format!(", {condition}"),
            Err(cause) if args.all => description += &format!(", unavailable: {cause}"),
            Err(cause) => {
                refusals.push(cause);
                continue;
            }
        }
        writeln!(out, "{:<47} {description}", offer.name)?;
        shown += 1;
    }
    out.flush()?;

    if let Some(cause) = refusals.first() {
        let count = refusals.len();
        say(format_args!(
            "Not listed: {count} that cannot be sampled here (see --all). The first: {cause}"
        ));
    }
    if let Err(error) = tracepoints {
        say(format_args!("Not listed: tracepoints, as {error}"));
    }
    ensure!(
        shown > 0 || !args.patterns.is_empty(),
        "nothing can be recorded here; `prec check` says why"
    );
    ensure!(
        shown > 0,
        "no event that can be recorded matches `{}`",
        args.patterns.join("` or `")
    );
    Ok(ExitCode::SUCCESS)
}

/// Opens the event, and returns any condition for recording it, or why it is refused.
fn try_open(
    catalog: &Catalog,
    host: &HostState,
    offer: &Offer,
) -> Result<Option<&'static str>, String> {
    // Closing a tracepoint waits for every CPU, some 50 ms, and there are thousands.
    if offer.source == Source::Tracepoint {
        let is_permitted = host.is_privileged() || host.paranoid.is_some_and(|level| level < 0);
        return Ok((!is_permitted).then_some("may need root or CAP_PERFMON"));
    }
    let groups = catalog
        .parse(&[&offer.name])
        .map_err(|error| error.to_string())?;
    let probe = |target| {
        let mut settings = Settings::new(target);
        settings.groups = groups.clone();
        Opened::probe(&settings, host)
    };
    match probe(Target::Command(std::process::id())) {
        Ok(()) => Ok(None),
        Err(_) if probe(Target::System).is_ok() => Ok(Some("needs -a")),
        Err(OpenError::Refused(_, refusal)) => Err(refusal.cause),
        Err(other) => Err(other.to_string()),
    }
}

/// A source's label, then perf's other words for it.
fn kind_names(source: Source) -> &'static [&'static str] {
    match source {
        Source::Hardware => &["hardware", "hw"],
        Source::Cache => &["cache", "hwcache"],
        Source::Software => &["software", "sw"],
        Source::Tracepoint => &["tracepoint"],
        _ => &["pmu"],
    }
}

fn matches(pattern: &str, offer: &Offer) -> bool {
    let pattern = pattern.to_lowercase();
    let sources = [
        Source::Hardware,
        Source::Cache,
        Source::Software,
        Source::Pmu,
        Source::Tracepoint,
    ];
    if let Some(source) = sources
        .into_iter()
        .find(|&source| kind_names(source).contains(&&*pattern))
    {
        return offer.source == source;
    }
    let is_glob = pattern.contains(['*', '?', '[']);
    let names = offer.aliases.iter().copied().chain([&*offer.name]);
    names.map(str::to_lowercase).any(|name| {
        if is_glob {
            glob_matches(&pattern, &name)
        } else {
            name.contains(&pattern)
        }
    })
}
