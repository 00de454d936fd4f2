//! Where our namespaces make /proc or the clock disagree with the kernel's records.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use super::Refusal;
use crate::procfs::status_field;

/// Fails if this process's namespaces rule out a correct recording.
pub fn check_namespaces() -> Result<(), Refusal> {
    check("/proc".as_ref())
}

fn check(proc: &Path) -> Result<(), Refusal> {
    // Records carry the ids of our pid namespace, and /proc those of its mounter's.
    let foreign = Refusal::new(
        "/proc belongs to another pid namespace, so its process ids are not those in the records",
        "mount this namespace's own: give `unshare` --mount-proc, give `nsenter` both --pid and --mount, \
         or run prec under `unshare --mount-proc`",
    );
    let own = proc.join("self");
    match fs::read(own.join("status")) {
        // One id for each namespace from that of /proc down to ours.
        Ok(status) => {
            if status_field(&status, "NSpid").is_some_and(|it| it.split_whitespace().count() > 1) {
                return Err(foreign);
            }
        }
        Err(_) if own.is_symlink() => return Err(foreign),
        Err(_) => {
            return Err(Refusal::new(
                "/proc is not mounted",
                "mount it with `mount -t proc proc /proc`",
            ));
        }
    }
    // Since Linux 6.2 an exec enters the time namespace, so that case is left only before.
    match ["pid", "time"].iter().find(|it| is_unentered(&own, it)) {
        Some(kind) => Err(Refusal::new(
            format!(
                "prec is outside the {kind} namespace of its children, so it cannot start threads"
            ),
            "give `unshare` --fork, or leave --no-fork out of `nsenter`",
        )),
        None => Ok(()),
    }
}

/// Whether the process has a namespace for its children that it is not in itself.
fn is_unentered(process: &Path, kind: &str) -> bool {
    let [own, children] = ["", "_for_children"].map(|it| process.join(format!("ns/{kind}{it}")));
    // The link to a pid namespace leads nowhere until that has a process.
    children.is_symlink() && fs::read_link(own).ok() != fs::read_link(children).ok()
}

/// Whether tasks have the same ids for us as inside the kernel, whose tracepoints give those.
#[doc(hidden)]
pub fn is_initial_pid_namespace() -> bool {
    // The kernel fixes this namespace's inode number.
    fs::read_link("/proc/self/ns/pid").map_or(true, |it| it == Path::new("pid:[4026531836]"))
}

/// The nanoseconds that our time namespace adds to `CLOCK_MONOTONIC`. Records are stamped without them.
pub(crate) fn monotonic_offset() -> i64 {
    static OFFSET: OnceLock<i64> = OnceLock::new();
    *OFFSET.get_or_init(|| offset_of("/proc/self".as_ref()).unwrap_or(0))
}

fn offset_of(process: &Path) -> Option<i64> {
    // The file describes the namespace for children.
    if is_unentered(process, "time") {
        return None;
    }
    let offsets = fs::read_to_string(process.join("timens_offsets")).ok()?;
    // It is the first line: the clock, seconds, and nanoseconds that are never negative.
    let mut numbers = offsets.split_whitespace().skip(1).map(str::parse::<i64>);
    let (seconds, nanoseconds) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    seconds.checked_mul(1_000_000_000)?.checked_add(nanoseconds)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use prec_testkit::Scratch;

    use super::*;

    /// A /proc in which our children's clock is 2.25 s behind, and we are in this time namespace.
    fn proc(own: &str) -> Scratch {
        let dir = Scratch::new();
        dir.write("self/status", "Name:\tprec\nNSpid:\t77\n");
        dir.write(
            "self/timens_offsets",
            "monotonic          -3 750000000\nboottime            9         0\n",
        );
        fs::create_dir(dir.join("self/ns")).unwrap();
        symlink(own, dir.join("self/ns/time")).unwrap();
        symlink("time:[2]", dir.join("self/ns/time_for_children")).unwrap();
        dir
    }

    #[test]
    fn the_offset_holds_only_once_its_namespace_is_entered() {
        let (entered, unshared) = (proc("time:[2]"), proc("time:[1]"));
        assert_eq!(offset_of(&entered.join("self")), Some(-2_250_000_000));
        assert_eq!(check(entered.path()), Ok(()));
        assert_eq!(offset_of(&unshared.join("self")), None);
        assert!(check(unshared.path()).unwrap_err().fix.contains("--fork"));
    }
}
