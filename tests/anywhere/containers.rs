//! Binaries whose path will not serve: in a container, deleted, replaced, or in a memfd.

use std::fs;

use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::targets::LET_IT_RUN;
use crate::{assert_spins, prec, ready, record, shell, spin};

/// Both perf and prec name `spin`'s functions, with only the cache to go by.
#[track_caller]
fn assert_named_afterwards(dir: &Scratch) {
    for perf in Perf::all() {
        assert_spins(&dir.samples(&perf, "perf.data"));
    }
    let folded = prec(dir, "report --format folded").run().success().stdout;
    assert!(folded.contains(";main;outer;inner "), "{folded}");
}

/// A script that runs `spin` as /bin/ls, which on the host is another program, in a root that
/// exists only in the script's own namespaces.
fn container(dir: &Scratch) {
    spin(dir);
    shell(dir, "ldd spin | grep -o '/[^ ]*' > libraries").success();
    let inside = "mount -t tmpfs none root; mkdir root/bin root/old; mv spin root/bin/ls
        cp --parents $(cat libraries) root
        cd root; pivot_root . old; exec /bin/ls $1";
    dir.write("inside", inside);
    dir.write(
        "container",
        "mkdir root; exec unshare --mount --pid --fork sh -e inside $1",
    );
}

#[test]
fn a_container_is_named_after_it_has_gone() {
    require!(Need::Root, Need::Tool("gcc"), Need::Tool("unshare"));
    let dir = Scratch::new();
    container(&dir);
    record(&dir, "-- sh container 300").success();
    assert_named_afterwards(&dir);
}

#[test]
fn a_running_container_can_be_attached_to() {
    require!(Need::Root, Need::Tool("gcc"), Need::Tool("unshare"));
    let dir = Scratch::new();
    container(&dir);
    let outer = ready(dir.command("sh").args(["container", "0"]));
    let inner = fs::read_to_string(format!("/proc/{0}/task/{0}/children", outer.pid())).unwrap();
    dir.write("wait", LET_IT_RUN);
    record(&dir, &format!("-p {0} -- sh wait {0}", inner.trim())).success();
    drop(outer);
    assert_named_afterwards(&dir);
}

#[test]
fn a_deleted_or_replaced_binary_is_still_the_one_that_is_read() {
    require!(Need::Recording, Need::Tool("gcc"));
    for (before, during) in [
        ("rm spin", ""),
        ("cp /bin/ls new; mv new spin", ""),
        ("", "cp /bin/ls new; mv new spin"),
    ] {
        let dir = Scratch::new();
        let target = ready(&mut dir.command(spin(&dir)));
        dir.write("wait", format!("{LET_IT_RUN}\n{during}"));
        shell(
            &dir,
            &format!("{before}\n$PREC record -p {0} -- sh wait {0}", target.pid()),
        )
        .success();
        drop(target);
        assert_named_afterwards(&dir);
    }
}

#[test]
fn a_program_in_a_memfd_is_unwound_and_named() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    dir.compile("gcc", "faults/from_memfd.c", &["-O2"]);
    record(&dir, "-- ./from_memfd spin 300").success();
    assert_named_afterwards(&dir);
}

#[test]
fn the_cache_gets_the_kernel_the_vdso_and_the_sampled_binaries() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    let source = dir.write(
        "clock.c",
        "#include <time.h>\nint main() { while (clock() < 100000) {} }",
    );
    dir.compile("gcc", source, &["-O2"]);
    record(&dir, "-N -- ./clock").success();
    assert!(!dir.home().join(".debug").exists());
    record(&dir, "-- ./clock").success();
    let kept = shell(&dir, "find ~/.debug -type f -size +0 -printf '%f\n'")
        .success()
        .stdout;
    let kept: Vec<_> = kept.lines().collect();
    assert!(
        ["kallsyms", "vdso", "elf"]
            .iter()
            .all(|it| kept.contains(it)),
        "{kept:?}"
    );
}
