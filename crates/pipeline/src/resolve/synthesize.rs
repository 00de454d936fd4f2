//! Records that describe the tasks as they are now, like those that start a recording.

use std::sync::Arc;

use prec_format::{Comm, FileId, Malformed, Mmap, Record, Task, Trailer, misc};

use crate::{MappedFile, Tasks};

/// Gives `push` FORK and COMM for each thread and then the mappings, process by process.
///
/// A task that has just exited keeps its name, since it can still be sampled in the kernel.
pub(super) fn tasks(
    tasks: &Tasks<Arc<MappedFile>>,
    file_id: impl Fn(&Mmap<'_>) -> FileId,
    mut push: impl FnMut(Record<'_>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let trailer = |pid, tid| Trailer {
        pid,
        tid,
        ..Trailer::default()
    };
    let mut threads: Vec<_> = tasks.threads().collect();
    // The main thread is the parent of the others, so it comes first even when ids have wrapped.
    threads.sort_unstable_by_key(|&(pid, tid)| (pid, tid != pid, tid));
    for process in threads.chunk_by(|a, b| a.0 == b.0) {
        for &(pid, tid) in process {
            let trailer = trailer(pid, tid);
            // With no parent, a process inherits no name.
            let parent = if pid == tid { -1 } else { pid };
            push(Record::Fork(Task {
                misc: misc::FORK_EXEC,
                pid,
                ppid: parent,
                tid,
                ptid: parent,
                time: 0,
                trailer,
            }))?;
            if let Some(name) = tasks.name(tid) {
                push(Record::Comm(Comm {
                    misc: 0,
                    pid,
                    tid,
                    name,
                    trailer,
                }))?;
            }
        }
        let pid = process[0].0;
        for mapping in tasks.mappings(pid) {
            let mut mmap = Mmap {
                pid,
                tid: pid,
                start: mapping.start,
                len: mapping.end - mapping.start,
                offset: mapping.offset,
                trailer: trailer(pid, pid),
                ..mapping.backing.to_mmap()
            };
            mmap.file = file_id(&mmap);
            push(Record::Mmap(mmap))?;
        }
    }
    Ok(())
}
