//! Putting a sample's user frames together with what the kernel gave.

use prec_format::{Attr, AttrFlags, NamedFrame, Regs, Sample, StackNote, context, misc};

/// `sample` with a chain in place of its dump: the kernel's or the guest's part, then `frames`.
pub(super) fn with_chain<'a>(
    sample: &Sample<'a>,
    attr: &Attr,
    note: StackNote,
    frames: &[u64],
    chain: &'a mut Vec<u64>,
) -> Sample<'a> {
    let (mut misc, mut ip) = (sample.misc, sample.ip);
    let is_user = |&entry: &u64| entry == context::USER || entry == context::USER_DEFERRED;
    chain.clear();
    chain.extend(sample.callchain.iter().take_while(|it| !is_user(it)));
    match (misc & misc::MODE_MASK, frames.first()) {
        // The counter ran out in user code, and its interrupt came only after the kernel's entry.
        (misc::KERNEL, Some(&pc))
            if attr.flags.contains(AttrFlags::EXCLUDE_KERNEL) && is_sampled(attr) =>
        {
            chain.clear();
            (misc, ip) = (misc & !misc::MODE_MASK | misc::USER, pc);
        }
        // Without a chain of the kernel's, perf would show no frame for the sampled address.
        (misc::KERNEL, _) if chain.is_empty() => chain.extend([context::KERNEL, ip]),
        // A runtime has named the sampled address.
        (misc::USER, Some(&frame)) if NamedFrame::at(frame).is_some() => ip = frame,
        // The registers are those of the host's thread, which waits in `ioctl` for the guest.
        (misc::GUEST_KERNEL, _) => drop(chain.splice(0..0, [context::GUEST_KERNEL, ip])),
        (misc::GUEST_USER, _) => drop(chain.splice(0..0, [context::GUEST_USER, ip])),
        _ => {}
    }
    if !frames.is_empty() {
        chain.push(context::USER);
        chain.extend_from_slice(frames);
    }
    Sample {
        misc: note.into_misc(misc),
        ip,
        callchain: chain[..].into(),
        regs_user: Regs::default(),
        stack_user: &[],
        ..*sample
    }
}

/// Readings of blocked threads have kernel frames if /proc gave them, whatever their attr says.
fn is_sampled(attr: &Attr) -> bool {
    (attr.kind, attr.config) != (Attr::SOFTWARE, prec_format::software::CONTEXT_SWITCHES)
}
