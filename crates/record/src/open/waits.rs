//! The events that bring the stacks of waiting threads.

use prec_format::software::CONTEXT_SWITCHES;
use prec_format::{Attr, AttrFlags, Event, SampleType as Has};

use super::Role;
use super::attrs::{Attrs, COMMON};
use super::opener::{Opener, Template};

/// One switch in this many is sampled in a storm. A prime does not fall into step with a program's cycle.
const SPARSE_PERIOD: u64 = 61;

/// The last three events of an off-CPU recording, by their index.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WaitSources {
    /// Samples every switch, unless there is a storm.
    pub every_switch: usize,
    /// Samples one switch in so many.
    pub some_switches: usize,
    /// Stands for the readings of blocked threads.
    pub blocked: usize,
    /// Whether the first two could be opened, which takes access to the kernel.
    pub samples_switches: bool,
}

impl Attrs<'_> {
    /// The events that sample every switch and some switches, and the layout for blocked threads.
    fn waits(&self) -> [Attr; 3] {
        let mut every = Attr {
            config: CONTEXT_SWITCHES,
            sample_period: 1,
            sample_type: COMMON | Has::IP,
            ..self.base.clone()
        };
        self.add_dump(&mut every);
        every.flags |= AttrFlags::EXCLUDE_CALLCHAIN_USER;
        let some = Attr {
            sample_period: SPARSE_PERIOD,
            ..every.clone()
        };
        let blocked = Attr {
            sample_type: every.sample_type | Has::PERIOD,
            ..every.clone()
        };
        [every, some, blocked]
    }
}

impl Opener<'_> {
    pub fn add_waits(&mut self, attrs: &Attrs<'_>, samples_switches: bool) -> WaitSources {
        let first = self.events.len();
        let roles = [Some(Role::EverySwitch), Some(Role::SomeSwitches), None];
        for (mut attr, role) in attrs.waits().into_iter().zip(roles) {
            attr.flags.set(AttrFlags::USER_ONLY, !samples_switches);
            if let Some(role) = role.filter(|_| samples_switches) {
                let cpus = self.settings.cpus.as_slice().to_vec();
                self.templates.push(Template {
                    role,
                    attrs: vec![attr.clone()],
                    event: self.events.len(),
                    cpus,
                });
            }
            self.events.push(Event {
                attr,
                ids: Vec::new(),
                name: "context-switches".into(),
            });
        }
        WaitSources {
            every_switch: first,
            some_switches: first + 1,
            blocked: first + 2,
            samples_switches,
        }
    }
}
