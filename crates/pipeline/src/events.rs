//! The events that come in, and those that go out in their place.

use prec_format::{
    Attr, AttrFlags, Event, EventRole, OFF_CPU_EVENT, SampleType, WAKEUP_EVENT, software,
};

const DUMP: SampleType = SampleType::REGS_USER.union(SampleType::STACK_USER);

/// What becomes of the samples of one event of the input.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub role: EventRole,
    /// Its event in the output. The samples that bring the stacks of waits have none.
    pub output: Option<usize>,
}

pub(crate) struct Events {
    /// For each event of the input.
    pub routes: Vec<Route>,
    pub output: Vec<Event>,
    /// The event in the output for the waits that the pipeline makes.
    pub waits: Option<usize>,
    /// The same for wake-ups.
    pub wakeups: Option<usize>,
}

impl Events {
    /// Events that `roles` does not cover have the role that they would have in a file.
    pub fn new(input: &[Event], roles: &[EventRole], unwinds: bool) -> Self {
        let (mut routes, mut output, mut wait_event) = (Vec::new(), Vec::new(), None);
        for (index, event) in input.iter().enumerate() {
            let role = roles.get(index).copied().unwrap_or_else(|| event.role());
            if role == EventRole::BlockedThreads {
                wait_event = Some(off_cpu_event(event));
            }
            let is_kept = !role.is_wait_source() && role != EventRole::Scheduler;
            routes.push(Route {
                role,
                output: is_kept.then_some(output.len()),
            });
            output.extend(is_kept.then(|| event.clone()));
        }
        let waits = wait_event.as_ref().map(|_| output.len());
        let tracepoint = routes.iter().position(|it| it.role == EventRole::Scheduler);
        let wakeup_event = wait_event
            .as_ref()
            .zip(tracepoint)
            .map(|(waits, it)| Event {
                attr: waits.attr.clone(),
                ids: input[it].ids.clone(),
                name: WAKEUP_EVENT.into(),
            });
        output.extend(wait_event);
        let wakeups = wakeup_event.as_ref().map(|_| output.len());
        output.extend(wakeup_event);
        for event in output.iter_mut().filter(|it| unwinds && has_dump(it)) {
            drop_dump(&mut event.attr);
        }
        Self {
            routes,
            output,
            waits,
            wakeups,
        }
    }
}

pub(crate) fn has_dump(event: &Event) -> bool {
    event.attr.sample_type.contains(DUMP)
}

/// perf appends its own unwinding to the chain of any sample that still has a dump.
fn drop_dump(attr: &mut Attr) {
    attr.sample_type = (attr.sample_type - DUMP) | SampleType::CALLCHAIN;
    attr.flags -= AttrFlags::EXCLUDE_CALLCHAIN_USER;
    (attr.sample_regs_user, attr.sample_stack_user) = (0, 0);
}

/// `offcpu-time`, with the layout and the ids of the event for blocked threads.
fn off_cpu_event(Event { attr, ids, .. }: &Event) -> Event {
    let attr = Attr {
        kind: Attr::SOFTWARE,
        // perf 5.10 aborts on the config that perf's own event of this name has.
        config: software::CONTEXT_SWITCHES,
        sample_period: 1,
        sample_type: attr.sample_type | SampleType::RAW,
        flags: attr.flags - AttrFlags::FREQ,
        ..attr.clone()
    };
    Event {
        attr,
        ids: ids.clone(),
        name: OFF_CPU_EVENT.into(),
    }
}
