//! The threads behind a target.

use super::OpenError;
use crate::Target;
use crate::procfs::{process_of, processes, state_of, threads};

/// The threads to open events on, after checking that those named exist.
pub(super) fn initial(target: &Target) -> Result<Vec<u32>, OpenError> {
    match target {
        Target::Command(pid) => Ok(vec![*pid]),
        Target::Running { pids, tids } => {
            let named = pids
                .iter()
                .map(|&id| ("process", id))
                .chain(tids.iter().map(|&id| ("thread", id)));
            for (what, id) in named {
                process_of(id).map_err(|_| OpenError::NoTarget(what, id))?;
            }
            Ok(running_threads(target)
                .into_iter()
                .map(|(_, tid)| tid)
                .collect())
        }
        Target::System | Target::Cgroups(_) => Ok(Vec::new()),
    }
}

/// The process and thread ids of all that already runs in a target, sorted, each once.
pub(crate) fn running_threads(target: &Target) -> Vec<(u32, u32)> {
    let (pids, tids) = match target {
        Target::Command(_) => return Vec::new(),
        Target::System => (processes().unwrap_or_default(), &[][..]),
        Target::Cgroups(cgroups) => (cgroups.iter().flat_map(|it| it.pids()).collect(), &[][..]),
        Target::Running { pids, tids } => (
            pids.iter().filter_map(|&id| process_of(id).ok()).collect(),
            &tids[..],
        ),
    };
    let whole = pids.into_iter().flat_map(|pid| {
        threads(pid)
            .unwrap_or_default()
            .into_iter()
            .map(move |tid| (pid, tid))
    });
    let single = tids
        .iter()
        .filter_map(|&tid| Some((process_of(tid).ok()?, tid)));
    let mut all: Vec<_> = whole.chain(single).collect();
    all.sort_unstable();
    all.dedup();
    all
}

/// Whether any of the processes and threads that were attached to still runs.
pub(crate) fn is_alive(target: &Target) -> bool {
    let Target::Running { pids, tids } = target else {
        return true;
    };
    let runs = |tid| state_of(tid).is_some_and(|state| !b"ZX".contains(&state));
    // A main thread that has exited stays a zombie while the others go on.
    let has_threads = |pid| threads(pid).is_ok_and(|all| all.into_iter().any(runs));
    tids.iter().any(|&tid| runs(tid)) || pids.iter().any(|&pid| runs(pid) || has_threads(pid))
}
