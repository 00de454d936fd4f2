//! Finding the nearest thing to what was asked for that the kernel will open.

use std::io;

use prec_format::software::{CGROUP_SWITCHES, CONTEXT_SWITCHES, CPU_MIGRATIONS};
use prec_format::{Attr, AttrFlags as Flag, SampleType};

use crate::events::EventSpec;
use crate::sys::{EventFd, Subject};

/// What had to be given up.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Concessions {
    pub user_only: bool,
    pub no_inherit: bool,
}

/// Adjusts a group's attrs until it opens. An error comes with the member that was refused.
pub(super) fn negotiate(
    specs: &[EventSpec],
    attrs: &mut [Attr],
    subject: Subject<'_>,
    cpu: u32,
) -> Result<Concessions, (usize, io::Error)> {
    let mut concessions = Concessions::default();
    loop {
        let Err((member, error)) = open_group(attrs, subject, cpu) else {
            return Ok(concessions);
        };
        let (spec, attr) = (&specs[member], &mut attrs[member]);
        let is_unsupported = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP));
        let may_leave_kernel = !spec.levels_given && !fires_only_in_kernel(attr);
        if error.kind() == io::ErrorKind::PermissionDenied
            && may_leave_kernel
            && !attr.flags.contains(Flag::EXCLUDE_KERNEL)
        {
            attr.flags |= Flag::USER_ONLY;
            concessions.user_only = true;
        } else if is_unsupported && spec.most_precise && attr.flags.precise_ip() > 0 {
            attr.flags.set_precise_ip(attr.flags.precise_ip() - 1);
        } else if is_unsupported && attr.flags.contains(Flag::EXCLUDE_GUEST) {
            attr.flags -= Flag::EXCLUDE_GUEST;
        } else if is_unsupported
            && attr.flags.contains(Flag::INHERIT)
            && attr.sample_type.contains(SampleType::READ)
        {
            // Linux 6.12 was the first to read the counters of inherited events into samples.
            attrs
                .iter_mut()
                .for_each(|attr| attr.flags -= Flag::INHERIT);
            concessions.no_inherit = true;
        } else {
            return Err((member, error));
        }
    }
}

/// Without the kernel such an event opens and stays silent, which would pass for an answer.
fn fires_only_in_kernel(attr: &Attr) -> bool {
    attr.kind == Attr::TRACEPOINT
        || attr.kind == Attr::SOFTWARE
            && matches!(
                attr.config,
                CONTEXT_SWITCHES | CPU_MIGRATIONS | CGROUP_SWITCHES
            )
}

pub(super) fn open_group(
    attrs: &[Attr],
    subject: Subject<'_>,
    cpu: u32,
) -> Result<Vec<EventFd>, (usize, io::Error)> {
    let mut fds = Vec::with_capacity(attrs.len());
    for (member, attr) in attrs.iter().enumerate() {
        fds.push(
            EventFd::open(attr, subject, Some(cpu), fds.first())
                .map_err(|error| (member, error))?,
        );
    }
    Ok(fds)
}
