//! The event to sample when the user names none.

use std::io;

use prec_format::Attr;

use super::attrs::Attrs;
use super::negotiate::{negotiate, open_group};
use crate::Settings;
use crate::events::{Catalog, Group};
use crate::host::{HostState, Scope};
use crate::sys::Subject;

/// `cycles` where the machine can sample it, which most virtual ones cannot, and else `cpu-clock`.
/// Returns a notice if the user had reason to expect `cycles`.
pub(super) fn choose(
    settings: &mut Settings,
    catalog: &Catalog,
    host: &HostState,
) -> Option<String> {
    let cycles = catalog.parse(&["cycles"]).unwrap_or_default();
    let is_named = !settings.groups.is_empty();
    if is_named && settings.groups != cycles {
        return None;
    }
    let cause = match try_on_each_cpu(&cycles, settings, host) {
        Ok(()) => {
            settings.groups = cycles;
            return None;
        }
        Err(cause) => cause,
    };
    settings.groups = catalog.parse(&["cpu-clock"]).unwrap_or_default();
    match catalog.has_core_pmu() {
        true => Some(format!(
            "this machine cannot sample cycles, so cpu-clock is recorded instead: {cause}"
        )),
        false => is_named
            .then(|| "this machine cannot sample cycles, so cpu-clock is recorded instead".into()),
    }
}

/// A CPU without the event would be missing from the profile.
fn try_on_each_cpu(groups: &[Group], settings: &Settings, host: &HostState) -> Result<(), String> {
    let all = Attrs::new(settings, host.max_sample_rate);
    let mut uncovered = settings.cpus.as_slice().to_vec();
    for group in groups {
        let cpus: Vec<u32>;
        (cpus, uncovered) = uncovered.iter().partition(|&&cpu| group.runs_on(cpu));
        let Some(&first) = cpus.first() else {
            continue;
        };
        let mut attrs = all.group(group);
        let explain = |error: io::Error, attr: &Attr| host.explain_open(&error, attr, Scope::Own);
        negotiate(&group.events, &mut attrs, Subject::Thread(0), first)
            .map_err(|(_, error)| explain(error, &attrs[0]).cause)?;
        // The last close of a hardware event releases the PMU on all CPUs, so one stays open.
        let mut _previous = Vec::new();
        for cpu in cpus {
            _previous = open_group(&attrs, Subject::Thread(0), cpu).map_err(|(_, error)| {
                format!("on CPU {cpu}, {}", explain(error, &attrs[0]).cause)
            })?;
        }
    }
    match uncovered.first() {
        Some(cpu) => Err(format!("CPU {cpu} has no hardware counters")),
        None => Ok(()),
    }
}
