//! Opening a recording's events, on every CPU and for every target.

mod attrs;
mod default_event;
mod descriptors;
mod instance;
mod negotiate;
mod opener;
mod rings;
#[cfg(test)]
pub(crate) mod tests;
mod threads;
mod waits;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use prec_format::{Attr, AttrFlags, ByteOrder, Codec, Event, EventRole};

use crate::events::Catalog;
use crate::host::{Cgroup, HostState, Refusal};
use crate::sys::{EventFd, Subject};
use crate::{BpfProgram, Settings, Target};
pub(crate) use attrs::inert;
use attrs::{Attrs, SIDEBAND};
use descriptors::Descriptors;
pub(crate) use instance::{Instance, Role};
use opener::Opener;
pub(crate) use rings::CpuRings;
pub(crate) use threads::{is_alive, running_threads, state_of};
pub use waits::WaitSources;

/// Threads started during an attach are looked for this often; later ones have a covered parent.
const ATTACH_PASSES: usize = 8;

/// Why a recording cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The kernel refused this event.
    #[error("cannot record {0}: {1}")]
    Refused(String, Refusal),
    /// There is no such process or thread.
    #[error("there is no {0} {1}; `ps -eLf` lists the running ones")]
    NoTarget(&'static str, u32),
    /// The event exists on none of the chosen CPUs.
    #[error("cannot record {0}: it is not available on any of the chosen CPUs; widen -C")]
    NoCpu(String),
    /// A call on an open event failed.
    #[error("cannot set up the events: {0}")]
    Io(#[from] io::Error),
}

/// A recording's events, open and not yet counting.
pub struct Opened {
    pub(crate) target: Target,
    pub(crate) rings: Vec<CpuRings>,
    pub(crate) instances: Vec<Instance>,
    /// Some thread may have both inherited events and its own.
    pub(crate) may_duplicate: bool,
    pub(crate) bpf: Option<Arc<BpfProgram>>,
    codec: Codec,
    roles: Vec<EventRole>,
    groups: Vec<prec_format::Group>,
    waits: Option<WaitSources>,
    notices: Vec<String>,
    is_user_only: bool,
}

impl Opened {
    /// Opens what `settings` ask for, or the nearest that is permitted.
    pub fn new(
        mut settings: Settings,
        catalog: &Catalog,
        host: &HostState,
    ) -> Result<Self, OpenError> {
        let tids = threads::initial(&settings.target)?;
        let notices = Vec::from_iter(default_event::choose(&mut settings, catalog, host));
        let subjects = subjects(&settings.target, &tids);
        let mut opener = Opener::new(&settings, host, notices);

        let samples_switches = settings.off_cpu && may_sample_kernel();
        let attrs = Attrs::new(&settings, host.max_sample_rate);
        opener.add_sideband(&attrs);
        let mut groups = Vec::new();
        for group in &settings.groups {
            let leader = opener.events.len() as u32;
            opener.add_group(group, &attrs, &subjects)?;
            if let members @ 2.. = group.events.len() as u32 {
                let name = group.name.clone().unwrap_or_else(|| "{anon_group}".into());
                groups.push(prec_format::Group {
                    name,
                    leader,
                    members,
                });
            }
        }
        let waits = settings
            .off_cpu
            .then(|| opener.add_waits(&attrs, samples_switches));

        let descriptors = Descriptors::count(&opener.templates, host.online.as_slice().len());
        let too_many = |refusal| OpenError::Refused("this target".into(), refusal);
        descriptors
            .check(subjects.len(), tids.len())
            .map_err(too_many)?;
        let rings = opener.map_rings(samples_switches)?;
        let mut instances = Vec::new();
        for &subject in &subjects {
            opener.instantiate(subject, &rings, &mut instances)?;
        }
        let mut covered: rustc_hash::FxHashSet<u32> = tids.iter().copied().collect();
        let is_attach = matches!(settings.target, Target::Running { .. });
        for _ in 0..if is_attach { ATTACH_PASSES } else { 0 } {
            let mut late = running_threads(&settings.target);
            late.retain(|&(_, tid)| covered.insert(tid));
            if late.is_empty() {
                break;
            }
            descriptors
                .check(covered.len(), covered.len())
                .map_err(too_many)?;
            for (_, tid) in late {
                opener.instantiate(Subject::Thread(tid), &rings, &mut instances)?;
            }
        }
        if instances.is_empty() {
            return Err(OpenError::NoTarget(
                "thread",
                tids.first().copied().unwrap_or(0),
            ));
        }

        let Opener {
            mut events,
            roles,
            notices,
            is_user_only,
            ..
        } = opener;
        complete(&mut events, &settings);
        let is_nested = matches!(&settings.target, Target::Cgroups(cgroups) if overlap(cgroups));
        let may_duplicate = is_nested || covered.len() > tids.len();
        let codec = Codec::new(ByteOrder::NATIVE, &events);
        Ok(Self {
            target: settings.target,
            rings,
            instances,
            may_duplicate,
            bpf: None,
            codec,
            roles,
            groups,
            waits,
            notices,
            is_user_only,
        })
    }

    /// Whether the kernel takes the events of `settings`, with the fallbacks of [`new`](Self::new) but
    /// no other event in place of one that is named. It maps no rings, so it is quick.
    pub fn probe(settings: &Settings, host: &HostState) -> Result<(), OpenError> {
        let subjects = subjects(&settings.target, &threads::initial(&settings.target)?);
        let attrs = Attrs::new(settings, host.max_sample_rate);
        let mut opener = Opener::new(settings, host, Vec::new());
        let mut groups = settings.groups.iter();
        groups.try_for_each(|group| opener.add_group(group, &attrs, &subjects))
    }

    /// The events, and the layout of their records.
    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    /// The role of each of the [`codec`](Self::codec)'s events.
    pub fn roles(&self) -> &[EventRole] {
        &self.roles
    }

    /// The groups among the events.
    pub fn groups(&self) -> &[prec_format::Group] {
        &self.groups
    }

    /// The events that bring the stacks of waiting threads.
    pub fn waits(&self) -> Option<WaitSources> {
        self.waits
    }

    /// What differs from the settings, in sentences for the user.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Whether some event leaves out the kernel for lack of permission.
    pub fn is_user_only(&self) -> bool {
        self.is_user_only
    }

    /// The threads that the events were opened on; none if they watch whole CPUs.
    pub fn threads(&self) -> Vec<u32> {
        threads::initial(&self.target).unwrap_or_default()
    }
}

fn subjects<'a>(target: &'a Target, tids: &[u32]) -> Vec<Subject<'a>> {
    match target {
        Target::System => vec![Subject::Everything],
        Target::Cgroups(cgroups) => cgroups
            .iter()
            .map(|it| Subject::Cgroup(it.as_fd()))
            .collect(),
        _ => tids.iter().map(|&tid| Subject::Thread(tid)).collect(),
    }
}

/// An event on a cgroup also counts in those below it.
fn overlap(cgroups: &[Cgroup]) -> bool {
    let holders = |inner: &Cgroup| {
        cgroups
            .iter()
            .filter(|it| inner.path().starts_with(it.path()))
            .count()
    };
    cgroups.iter().any(|it| holders(it) > 1)
}

fn may_sample_kernel() -> bool {
    let attr = Attr {
        flags: attrs::inert().flags - AttrFlags::USER_ONLY,
        ..attrs::inert()
    };
    EventFd::open(&attr, Subject::Thread(0), None, None).is_ok()
}

/// Makes the list read like perf's own, where the first event brings the other records.
fn complete(events: &mut [Event], settings: &Settings) {
    // Far from the kernel's ids, which count up from 1.
    let unopened = events.iter_mut().filter(|event| event.ids.is_empty());
    unopened
        .zip(1 << 48..)
        .for_each(|(event, id)| event.ids.push(id));
    if let Some(first) = events.first_mut() {
        first.attr.flags |= SIDEBAND;
        first
            .attr
            .flags
            .set(AttrFlags::MMAP_DATA, !settings.unwinds);
        first
            .attr
            .flags
            .set(AttrFlags::CONTEXT_SWITCH, settings.switch_records);
    }
}
