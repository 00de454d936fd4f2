//! Reading the samples of the scheduler's tracepoints.

use prec_format::{Event, EventRole, Sample, TaskName, WakerContext};
use prec_util::tracepoint::{Field, Format, IN_HARD_INTERRUPT, IN_SOFT_INTERRUPT};

/// A thread's id in the initial pid namespace, which is the one that tracepoints use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelTid(pub u32);

/// In `prev_state`: the task is dead, or a zombie.
const HAS_EXITED: u64 = 0x30;

/// One hit. The task that ran is the sample's own.
pub(crate) enum Hit {
    Waking {
        waker: KernelTid,
        woken: KernelTid,
        context: WakerContext,
    },
    Switch {
        previous: (KernelTid, TaskName),
        next: (KernelTid, TaskName),
        has_exited: bool,
    },
    Migration {
        moved: KernelTid,
        from: u32,
        to: u32,
    },
}

#[derive(Clone)]
enum Layout {
    Waking([Field; 3]),
    Switch([Field; 5]),
    Migration([Field; 3]),
}

#[derive(Clone, Default)]
pub(crate) struct Decoder {
    /// By event of the input. The inner `None` is for a format that lacks a field.
    layouts: Vec<Option<Option<Layout>>>,
    /// Records have the same thread ids as tracepoints.
    pub has_kernel_tids: bool,
}

impl Decoder {
    /// `formats` is the text that tracefs has for the events of [`EventRole::Scheduler`].
    pub fn new(
        events: &[Event],
        roles: &[EventRole],
        formats: &str,
        has_kernel_tids: bool,
    ) -> Self {
        let layout = |event: &Event| {
            let name = event.name.strip_prefix("sched:")?;
            let format = Format::find(formats, name, cfg!(target_endian = "big"))?;
            Some(match name {
                "sched_waking" => {
                    Layout::Waking(fields(&format, ["common_pid", "pid", "common_flags"])?)
                }
                "sched_switch" => Layout::Switch(fields(
                    &format,
                    [
                        "prev_pid",
                        "prev_comm",
                        "next_pid",
                        "next_comm",
                        "prev_state",
                    ],
                )?),
                _ => Layout::Migration(fields(&format, ["pid", "orig_cpu", "dest_cpu"])?),
            })
        };
        let layouts = (events.iter().zip(roles))
            .map(|(event, &role)| (role == EventRole::Scheduler).then(|| layout(event)));
        Self {
            layouts: layouts.collect(),
            has_kernel_tids,
        }
    }

    /// Whether the sample is of one of these tracepoints.
    pub fn covers(&self, sample: &Sample<'_>) -> bool {
        self.layouts.get(sample.event).is_some_and(Option::is_some)
    }

    pub fn decode(&self, sample: &Sample<'_>) -> Option<Hit> {
        let number = |field: &Field| field.number(sample.raw);
        let tid = |field| Some(KernelTid(number(field)? as u32));
        let task = |id, name: &Field| Some((tid(id)?, TaskName::new(name.text(sample.raw)?)));
        Some(match self.layouts.get(sample.event)?.as_ref()?.as_ref()? {
            Layout::Waking([waker, woken, flags]) => Hit::Waking {
                waker: tid(waker)?,
                woken: tid(woken)?,
                context: match number(flags)? {
                    flags if flags & IN_HARD_INTERRUPT != 0 => WakerContext::HardInterrupt,
                    flags if flags & IN_SOFT_INTERRUPT != 0 => WakerContext::SoftInterrupt,
                    _ => WakerContext::Thread,
                },
            },
            Layout::Switch([previous, previous_name, next, next_name, state]) => Hit::Switch {
                previous: task(previous, previous_name)?,
                next: task(next, next_name)?,
                has_exited: number(state)? & HAS_EXITED != 0,
            },
            Layout::Migration([moved, from, to]) => Hit::Migration {
                moved: tid(moved)?,
                from: number(from)? as u32,
                to: number(to)? as u32,
            },
        })
    }

    /// Whether the user stack of a sample may be wanted. That of a task outside the recording never is.
    pub fn wants_stack(&self, sample: &Sample<'_>, is_known: impl Fn(i32) -> bool) -> bool {
        let Some(Hit::Waking { woken, context, .. }) = self.decode(sample) else {
            return false;
        };
        context != WakerContext::HardInterrupt
            && sample.tid > 0
            && is_known(sample.tid)
            && (!self.has_kernel_tids || is_known(woken.0 as i32))
    }
}

fn fields<const N: usize>(format: &Format<'_>, names: [&str; N]) -> Option<[Field; N]> {
    let found: Option<Vec<_>> = names.iter().map(|name| format.field(name)).collect();
    found?.try_into().ok()
}
