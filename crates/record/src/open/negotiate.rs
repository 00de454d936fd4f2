//! Falling back to the closest attrs that the kernel will open.
//!
//! EINVAL does not say which field was at fault. So what depends on the kernel alone is decided first, each by
//! a probe of its own, and nothing is given up for an error that had another cause.

use std::io;

use prec_format::software::{CGROUP_SWITCHES, CONTEXT_SWITCHES, CPU_MIGRATIONS};
use prec_format::{Attr, AttrFlags as Flag, SampleType};

use crate::dummy::{COMMON_SAMPLE_TYPE, dummy_attr};
use crate::events::EventSpec;
use crate::sys::{EventFd, Subject};

/// The half of a generic event's config that may hold its PMU's type.
const EXTENDED_TYPE: u64 = !0 << 32;

/// What had to be given up.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fallbacks {
    pub user_only: bool,
    pub no_inherit: bool,
}

/// Adjusts a group's attrs until it opens. An error comes with the member that was refused.
pub(super) fn negotiate(
    specs: &[EventSpec],
    attrs: &mut [Attr],
    subject: Subject<'_>,
    cpu: u32,
) -> Result<Fallbacks, (usize, io::Error)> {
    let no_inherit = attrs.iter().any(cannot_inherit);
    for (spec, attr) in specs.iter().zip(&mut *attrs) {
        if no_inherit {
            attr.flags -= Flag::INHERIT;
        }
        // The plain config reaches the same PMU, since each declines the CPUs of the others.
        if spec.is_bound_to_pmu() && lacks_extended_type(attr, cpu) {
            attr.config &= !EXTENDED_TYPE;
        }
    }
    // A member may be refused for its leader's precision, which on AMD puts that on another PMU.
    let mut max_precision = if specs.iter().any(|it| it.precise_max) {
        3
    } else {
        0
    };
    loop {
        match open_members(specs, attrs, max_precision, subject, cpu) {
            Ok(()) => break,
            Err((_, error)) if max_precision > 0 && is_unsupported(&error) => max_precision -= 1,
            Err(refused) => return Err(refused),
        }
    }
    let lost_kernel = |(spec, attr): (&EventSpec, &Attr)| {
        (attr.flags - spec.attr.flags).contains(Flag::EXCLUDE_KERNEL)
    };
    Ok(Fallbacks {
        user_only: specs.iter().zip(&*attrs).any(lost_kernel),
        no_inherit,
    })
}

/// Linux 6.12 was the first to read the counters of inherited events into samples.
fn cannot_inherit(attr: &Attr) -> bool {
    let probe = Attr {
        flags: dummy_attr().flags | Flag::INHERIT,
        sample_type: COMMON_SAMPLE_TYPE | SampleType::READ,
        read_format: attr.read_format,
        ..dummy_attr()
    };
    attr.flags.contains(Flag::INHERIT)
        && attr.sample_type.contains(SampleType::READ)
        && EventFd::open(&probe, Subject::Thread(0), None, None)
            .is_err_and(|error| is_unsupported(&error))
}

/// Arm's PMUs take their type in the config only since Linux 6.6.
fn lacks_extended_type(attr: &Attr, cpu: u32) -> bool {
    let pmu = attr.config & EXTENDED_TYPE;
    // Config 0 is `cycles`, which every core PMU has.
    let mut cycles = Attr {
        kind: Attr::HARDWARE,
        config: pmu,
        ..dummy_attr()
    };
    matches!(attr.kind, Attr::HARDWARE | Attr::HW_CACHE)
        && pmu != 0
        && open_toggling_exclude_guest(&mut cycles, |it| {
            EventFd::open(it, Subject::Thread(0), Some(cpu), None)
        })
        .is_err_and(|error| is_unsupported(&error))
}

/// Opens the members in turn, those with `:P` as precisely as possible up to `max_precision`.
fn open_members(
    specs: &[EventSpec],
    attrs: &mut [Attr],
    max_precision: u8,
    subject: Subject<'_>,
    cpu: u32,
) -> Result<(), (usize, io::Error)> {
    let mut fds = Vec::with_capacity(attrs.len());
    for (member, (spec, attr)) in specs.iter().zip(attrs).enumerate() {
        if spec.precise_max {
            attr.flags.set_precise_ip(max_precision);
        }
        let open = |attr: &Attr| EventFd::open(attr, subject, Some(cpu), fds.first());
        fds.push(open_member(spec, attr, open).map_err(|error| (member, error))?);
    }
    Ok(())
}

fn open_member(
    spec: &EventSpec,
    attr: &mut Attr,
    open: impl Fn(&Attr) -> io::Result<EventFd>,
) -> io::Result<EventFd> {
    let open = |attr: &mut Attr| {
        if spec.guest_or_host_given {
            return open(attr);
        }
        let is_precise = attr.flags.precise_ip() > 0;
        attr.flags.set(Flag::EXCLUDE_GUEST, is_precise);
        open_toggling_exclude_guest(attr, &open)
    };
    loop {
        let error = match open(attr) {
            Ok(fd) => return Ok(fd),
            Err(error) => error,
        };
        let precision = attr.flags.precise_ip();
        if error.kind() == io::ErrorKind::PermissionDenied
            && !spec.levels_given
            && !fires_only_in_kernel(attr)
            && !attr.flags.contains(Flag::EXCLUDE_KERNEL)
        {
            attr.flags |= Flag::USER_ONLY;
        } else if !is_unsupported(&error) || precision == 0 {
            return Err(error);
        } else if spec.precise_max {
            attr.flags.set_precise_ip(precision - 1);
        } else {
            // The precision is to blame only if the event opens without it.
            attr.flags.set_precise_ip(0);
            open(attr)?;
            attr.flags.set_precise_ip(precision);
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
    }
}

/// Apple's PMUs demand `exclude_guest`, and AMD's IBS refuses it.
fn open_toggling_exclude_guest(
    attr: &mut Attr,
    open: impl Fn(&Attr) -> io::Result<EventFd>,
) -> io::Result<EventFd> {
    match open(attr) {
        Err(error) if is_unsupported(&error) => {
            attr.flags.toggle(Flag::EXCLUDE_GUEST);
            open(attr)
        }
        opened => opened,
    }
}

/// AMD answers ENOENT for a precise event that IBS does not have.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOENT)
    )
}

/// With the kernel excluded such an event opens but never fires, which would look like a result.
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
