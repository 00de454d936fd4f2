//! The events that bring the stacks of waiting threads.

use std::hash::{BuildHasher, RandomState};

use prec_format::software::CONTEXT_SWITCHES;
use prec_format::{Attr, AttrFlags, Event, EventRole, SampleType as Has};

use super::attrs::{Attrs, COMMON};
use super::descriptors::Descriptors;
use super::opener::{Opener, Template};
use super::{Role, threads};

/// The periods of the events that take turns in a storm, the densest first. Each recording draws
/// one prime from each row, so that no program's cycle is in step with them as a rule.
const SPARSE_PERIODS: [&[u64]; 4] = [
    &[7],
    &[13, 17, 19],
    &[41, 43, 47, 53, 59],
    &[79, 83, 89, 97, 103, 107],
];

/// The last events of an off-CPU recording, by their index.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WaitSources {
    /// Samples every switch, unless there is a storm.
    pub every_switch: usize,
    /// Samples switches by chance, in a storm. So do the events between this one and `blocked`.
    pub some_switches: usize,
    /// Stands for the readings of blocked threads.
    pub blocked: usize,
    /// Whether switches can be sampled, which takes access to the kernel.
    pub samples_switches: bool,
}

impl Opener<'_> {
    pub fn add_waits(&mut self, attrs: &Attrs<'_>, samples_switches: bool) -> WaitSources {
        let mut every = Attr {
            config: CONTEXT_SWITCHES,
            sample_period: 1,
            sample_type: COMMON | Has::IP,
            ..attrs.base.clone()
        };
        attrs.add_dump(&mut every);
        every.flags |= AttrFlags::EXCLUDE_CALLCHAIN_USER;
        every.flags.set(AttrFlags::USER_ONLY, !samples_switches);
        let opened = |role| samples_switches.then_some(role);
        let every_switch = self.add_wait_event(
            every.clone(),
            EventRole::EverySwitch,
            opened(Role::EverySwitch),
        );

        // The drains enable these.
        let mut some = every.clone();
        some.flags -= AttrFlags::ENABLE_ON_EXEC;
        let rows = match self.has_descriptors_for(SPARSE_PERIODS.len()) {
            true => &SPARSE_PERIODS[..],
            false => &SPARSE_PERIODS[2..3],
        };
        for primes in rows {
            let draw = RandomState::new().hash_one(()) as usize;
            some.sample_period = primes[draw % primes.len()];
            self.add_wait_event(
                some.clone(),
                EventRole::SomeSwitches,
                opened(Role::SomeSwitches),
            );
        }
        // The drains open this one, on single threads.
        some.flags -= AttrFlags::INHERIT;
        self.add_wait_event(some, EventRole::SomeSwitches, None);

        every.sample_type |= Has::PERIOD;
        WaitSources {
            every_switch,
            some_switches: every_switch + 1,
            blocked: self.add_wait_event(every, EventRole::BlockedThreads, None),
            samples_switches,
        }
    }

    /// Whether so many `more` events would fit the limit on descriptors.
    fn has_descriptors_for(&mut self, more: usize) -> bool {
        let threads = threads::initial(&self.settings.target).map_or(0, |it| it.len());
        let cpus = self.settings.cpus.as_slice();
        self.templates.push(Template {
            role: Role::SomeSwitches,
            attrs: vec![Attr::default(); more],
            event: 0,
            cpus: cpus.to_vec(),
        });
        let descriptors = Descriptors::count(&self.templates, cpus.len());
        self.templates.pop();
        descriptors.check(threads.max(1), threads).is_ok()
    }

    /// Returns the event's index. One that is not `opened` only lends its layout and its id.
    fn add_wait_event(&mut self, attr: Attr, role: EventRole, opened: Option<Role>) -> usize {
        let event = self.events.len();
        self.templates.extend(opened.map(|role| Template {
            role,
            attrs: vec![attr.clone()],
            event,
            cpus: self.settings.cpus.as_slice().to_vec(),
        }));
        let (ids, name) = (Vec::new(), "context-switches".into());
        self.add_event(Event { attr, ids, name }, role)
    }
}
