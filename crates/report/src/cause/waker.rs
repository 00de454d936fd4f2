//! Telling who or what ended a wait, from what was running at that moment.

use prec_format::{StackEnd, StackNote, WakerContext};

use super::history::Sighting;
use crate::intern::PathId;
use crate::profile::{Entry, Profile, State, Totals};
use crate::wait_names::{self, is_listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WakerKind {
    Unknown,
    /// The recording ended before the wait.
    Unfinished,
    Thread,
    /// A thread outside the recording. It has only kernel frames.
    Outsider,
    /// A thread whose exit was the end of the waiter. It is not what that waited for.
    Killer,
    /// A thread whose signal the waiter did not outlive for long. No record tells whether it was fatal or awaited.
    Signaller,
    /// With its source. It has only the handler's frames.
    Interrupt(&'static str),
}

#[derive(Debug)]
pub(crate) struct Waker {
    pub kind: WakerKind,
    /// Its stack and, if it is a thread, that thread.
    pub at: Entry,
    /// The thread was in a soft interrupt, and is taken for its cause.
    pub is_inferred: bool,
}

impl Waker {
    pub(super) fn of(sighting: Sighting, spots: &[Entry], profile: &mut Profile) -> Self {
        let without_thread = |kind, stack| Self {
            kind,
            at: Entry {
                thread: 0,
                stack,
                state: State::Running,
                note: Some(StackNote::new(StackEnd::NoUserStack)),
                totals: Totals::default(),
                weight: 0,
            },
            is_inferred: false,
        };
        let (at, context, is_outsider, is_last) = match sighting {
            Sighting::Unknown => return without_thread(WakerKind::Unknown, PathId::EMPTY),
            Sighting::Unfinished => return without_thread(WakerKind::Unfinished, PathId::EMPTY),
            Sighting::Wakeup {
                spot,
                context,
                is_outsider,
                is_last,
            } => (
                spots[spot.0 as usize].clone(),
                context,
                is_outsider,
                is_last,
            ),
        };
        let (sites, names) = kernel_part(profile, at.stack);
        if context != WakerContext::Thread {
            let is_thread = context == WakerContext::SoftInterrupt
                && (is_outsider || profile.threads[at.thread as usize].tid != 0)
                && is_own_packet(&names);
            if !is_thread {
                // What lies further out is the code that happened to be interrupted.
                let entry = names
                    .iter()
                    .position(|it| is_listed(wait_names::INTERRUPT_ENTRIES, it));
                let handler = &names[..entry.unwrap_or(0)];
                let source = handler.iter().find_map(|name| {
                    let mut sources = wait_names::INTERRUPT_SOURCES.iter();
                    Some(sources.find(|it| is_listed(it.1, name))?.0)
                });
                let handler = sites[..handler.len()].iter().rev();
                let stack =
                    handler.fold(PathId::EMPTY, |stack, &at| profile.stacks.push(stack, at));
                return without_thread(WakerKind::Interrupt(source.unwrap_or("interrupt")), stack);
            }
        }
        let has = |list| names.iter().any(|it| is_listed(list, it));
        // A child's exit is a signal too.
        let is_signal = has(wait_names::SIGNALS) && !has("do_notify_parent*");
        let kind = match is_outsider {
            _ if has(wait_names::GROUP_EXITS) => WakerKind::Killer,
            _ if is_last && is_signal => WakerKind::Signaller,
            true => WakerKind::Outsider,
            false => WakerKind::Thread,
        };
        Self {
            kind,
            at,
            is_inferred: context != WakerContext::Thread,
        }
    }

    pub fn is_thread(&self) -> bool {
        matches!(
            self.kind,
            WakerKind::Thread | WakerKind::Outsider | WakerKind::Killer | WakerKind::Signaller
        )
    }

    /// That of its thread, or what it is.
    pub fn name<'a>(&self, profile: &'a Profile) -> &'a str {
        match self.kind {
            WakerKind::Unknown => "[waker unknown]",
            WakerKind::Unfinished => "[not woken before the end]",
            WakerKind::Interrupt(source) => source,
            WakerKind::Thread | WakerKind::Outsider | WakerKind::Killer | WakerKind::Signaller => {
                &profile.threads[self.at.thread as usize].name
            }
        }
    }
}

/// The kernel's locations in a stack and the functions that hold them, the innermost first.
fn kernel_part(profile: &Profile, stack: PathId) -> (Vec<u32>, Vec<String>) {
    let code = &profile.code;
    let function = |at: u32| code.locations[at as usize].frames[0].function;
    let sites = profile.stacks.backwards(stack);
    sites
        .take_while(|&at| code.is_in_kernel(function(at)))
        .map(|at| {
            (
                at,
                wait_names::kernel_name(&code.functions[function(at)].name).to_owned(),
            )
        })
        .unzip()
}

/// Whether a soft interrupt delivers the packet that its thread has just sent to this machine. The
/// sender runs it on its way out of the driver, and no hard interrupt comes between.
fn is_own_packet(names: &[String]) -> bool {
    let mut steps = [
        "process_backlog",
        "*local_bh_enable*",
        // Older kernels keep soft interrupts off until the IP layer is done.
        "*dev_queue_xmit netif_rx* ip_finish_output2 ip6_finish_output2",
    ]
    .iter()
    .peekable();
    for name in names {
        if is_listed(wait_names::HARD_INTERRUPT_ENTRIES, name) {
            return false;
        }
        steps.next_if(|it| is_listed(it, name));
    }
    steps.peek().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_senders_own_delivery_is_blamed_on_it() {
        let is_own =
            |stack: String| is_own_packet(&Vec::from_iter(stack.split(' ').map(String::from)));
        let (receive, send) = (
            "sock_def_readable process_backlog net_rx_action handle_softirqs",
            "__dev_queue_xmit tcp_sendmsg",
        );
        assert!(is_own(format!(
            "{receive} do_softirq __local_bh_enable_ip {send}"
        )));
        // Linux 5.10.
        assert!(is_own(format!(
            "{receive} asm_call_sysvec_on_stack do_softirq __local_bh_enable_ip ip_finish_output2"
        )));
        assert!(!is_own(format!(
            "{receive} irq_exit_rcu asm_common_interrupt __local_bh_enable_ip {send}"
        )));
        assert!(!is_own(format!(
            "{receive} do_softirq __local_bh_enable_ip kernel_fpu_end"
        )));
        assert!(!is_own(format!(
            "virtnet_poll net_rx_action __local_bh_enable_ip {send}"
        )));
    }
}
