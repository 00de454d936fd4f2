//! perf's `-e` syntax, resolved against what this machine offers.

mod generic;
mod modifiers;
mod offer;
mod pattern;
mod pmu;
mod resolve;
mod syntax;
mod terms;
mod tracefs;

use std::cell::OnceCell;
use std::io;
use std::path::{Path, PathBuf};

use prec_format::{Attr, AttrFlags};

use crate::host::CpuSet;
pub use offer::{Offer, Source};
pub use pattern::glob_matches;
use pmu::Pmu;
pub use tracefs::TracefsError;
use tracefs::{Tracefs, Tracepoint};

/// How often an event is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// So many times a second.
    Frequency(u64),
    /// Once in so many events.
    Period(u64),
}

/// One event as the user asked for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventSpec {
    /// The name to record it under.
    pub name: String,
    /// What to count and where. What to sample, and how often, is left at zero.
    pub attr: Attr,
    /// From a `period=` or `freq=` term, which overrides -c and -F.
    pub rate: Option<Rate>,
    /// Whether `:u`, `:k` or `:h` was given, so that falling back to user mode would defy the user.
    pub(crate) levels_given: bool,
    /// Whether `:G` or `:H` was given, so that `exclude_guest` is the user's choice.
    pub(crate) side_given: bool,
    /// `:P`: `precise_ip` is 3, and is to be lowered until the kernel accepts it.
    pub(crate) most_precise: bool,
    /// `:S`: samples carry counter values. On a group's leader, it alone samples.
    pub(crate) sample_read: bool,
    tracepoint: Option<Tracepoint>,
    /// The CPUs that its PMU is limited to.
    cpus: Option<CpuSet>,
}

impl EventSpec {
    /// Whether every hit is worth a sample unless the user sets a rate, as with tracepoints.
    pub(crate) fn samples_every_hit(&self) -> bool {
        matches!(self.attr.kind, Attr::TRACEPOINT | Attr::BREAKPOINT)
    }

    /// Whether it will be opened only on the CPUs of its PMU.
    pub(crate) fn is_bound_to_pmu(&self) -> bool {
        self.cpus.is_some()
    }
}

/// Events that are opened together, the leader first. An event outside braces is a group of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// The name before the braces, if any.
    pub name: Option<String>,
    /// The members; never empty.
    pub events: Vec<EventSpec>,
    /// The only CPUs that it can be opened on, as with each kind of core on a hybrid machine.
    pub cpus: Option<CpuSet>,
}

/// Why an `-e` argument was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// It cannot be understood: the text, and what is wrong with it.
    #[error("invalid event `{0}`: {1}")]
    Invalid(String, String),
    /// Nothing has this name; the others are close to it.
    #[error("no such event `{}`; {}", .0, advice(.1, "`prec list` shows what can be recorded here"))]
    Unknown(String, Vec<String>),
    /// It names a tracepoint, and those cannot be looked up.
    #[error("cannot look up tracepoint `{0}`: {1}")]
    Tracefs(String, TracefsError),
}

fn advice(near: &[String], otherwise: &str) -> String {
    match near {
        [] => otherwise.to_owned(),
        _ => format!("did you mean `{}`?", near.join("` or `")),
    }
}

/// The events that a machine offers. Tracefs is looked for only once a tracepoint is wanted.
#[derive(Debug)]
pub struct Catalog {
    pmus: Vec<Pmu>,
    tracefs_at: Option<PathBuf>,
    tracefs: OnceCell<Result<Tracefs, TracefsError>>,
}

impl Catalog {
    /// This machine's. If tracefs is not mounted, root gets a mount that nothing else sees.
    pub fn system() -> Self {
        Self {
            tracefs_at: None,
            ..Self::at("/sys".as_ref(), "".as_ref())
        }
    }

    /// That of a machine whose sysfs and tracefs are at these paths.
    pub fn at(sysfs: &Path, tracefs: &Path) -> Self {
        Self {
            pmus: Pmu::all(&sysfs.join("bus/event_source/devices")),
            tracefs_at: Some(tracefs.into()),
            tracefs: OnceCell::new(),
        }
    }

    /// Resolves each `-e` argument. A glob, or a generic event on a hybrid machine, gives several events.
    pub fn parse<S: AsRef<str>>(&self, arguments: &[S]) -> Result<Vec<Group>, EventError> {
        let mut groups = Vec::new();
        for list in arguments.iter().map(AsRef::as_ref) {
            for item in syntax::items(list).map_err(|why| EventError::Invalid(list.into(), why))? {
                let events = item
                    .events
                    .iter()
                    .map(|event| self.resolve(event, item.modifiers));
                let events = events.collect::<Result<Vec<_>, _>>()?.concat();
                match item.group_name {
                    Some(name) => groups.extend(Group::per_pmu(name, &events)),
                    None => {
                        groups.extend(events.chunks(1).flat_map(|event| Group::per_pmu("", event)))
                    }
                }
            }
        }
        Ok(groups)
    }

    /// The body of the TRACING_DATA feature, without which perf refuses a file that has tracepoints.
    /// `None` if these groups have none.
    pub fn tracing_data(&self, groups: &[Group]) -> io::Result<Option<Vec<u8>>> {
        let events = groups.iter().flat_map(|group| &group.events);
        let mut tracepoints = events
            .filter_map(|event| event.tracepoint.as_ref())
            .peekable();
        if tracepoints.peek().is_none() {
            return Ok(None);
        }
        self.tracefs()
            .map_err(io::Error::other)?
            .tracing_data(tracepoints)
            .map(Some)
    }

    /// Whether sysfs shows hardware counters.
    pub(crate) fn has_core_pmu(&self) -> bool {
        self.pmus.iter().any(|pmu| pmu.is_core)
    }

    fn tracefs(&self) -> Result<&Tracefs, TracefsError> {
        let found = self.tracefs.get_or_init(|| match &self.tracefs_at {
            Some(root) => Tracefs::among([root.clone()]),
            None => Tracefs::find(),
        });
        found.as_ref().map_err(Clone::clone)
    }
}

impl Group {
    pub(crate) fn runs_on(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|only| only.contains(cpu))
    }

    /// A group cannot span two kinds of core, so there is one for each, and each has the members
    /// that run anywhere.
    fn per_pmu(name: &str, events: &[EventSpec]) -> Vec<Self> {
        let mut places = Vec::new();
        for cpus in events.iter().map(|event| &event.cpus) {
            if cpus.is_some() && !places.contains(&cpus) {
                places.push(cpus);
            }
        }
        if places.is_empty() {
            places.push(&None);
        }
        let group = |cpus: &Option<CpuSet>| {
            let mut events: Vec<_> = events
                .iter()
                .filter(|event| event.cpus.is_none() || event.cpus == *cpus)
                .cloned()
                .collect();
            // The kernel allows these on the leader alone, where they hold for the whole group.
            for member in &mut events[1..] {
                member
                    .attr
                    .flags
                    .remove(AttrFlags::PINNED | AttrFlags::EXCLUSIVE);
            }
            Self {
                name: (!name.is_empty()).then(|| name.to_owned()),
                events,
                cpus: cpus.clone(),
            }
        };
        places.into_iter().map(group).collect()
    }
}

#[cfg(test)]
mod tests;
