//! A recording keeps its names after its binary is rebuilt, within the cache's size.

use std::fs;

use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::{Folded, PREC, build_shop, prec};

const RECORD: &str = "record -e cpu-clock -o old.data -- ./shop 30 0";

#[test]
fn names_and_lines_outlast_a_rebuild() {
    require!(
        Need::Recording,
        Need::Tool("gcc"),
        Need::Tool("objcopy"),
        Need::Perf
    );
    for (flags, is_split) in [
        ("", false),
        ("-Wl,--build-id=none", false),
        ("", true),
        ("-Wl,--build-id=none", true),
    ] {
        let dir = Scratch::new();
        let build = |more: &str| {
            build_shop(&dir, &format!("{flags} {more}"));
            let split = "objcopy --only-keep-debug shop shop.debug && objcopy -S --add-gnu-debuglink=shop.debug shop";
            is_split.then(|| dir.command("sh").args(["-c", split]).run().success());
        };
        build("");
        let summary = prec(&dir, RECORD).success().stderr;
        assert!(
            !summary.contains("no copy") && !summary.contains("Copied"),
            "{summary}"
        );
        build("-Dparse=renamed -DEXTRA=1");
        Folded::of(&dir, "old.data --lines").assert_share(";parse (shop.c:", 0.3);
        if flags.is_empty() {
            let theirs = dir.perf(&Perf::installed(), ["report", "--stdio", "-i", "old.data"]);
            assert!(theirs.contains("] parse"), "{theirs}");
        }
    }
}

#[test]
fn perfs_hard_link_is_not_taken_for_a_copy() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    build_shop(&dir, "");
    crate::perf_record(&dir, "./shop 30 0");
    prec(&dir, RECORD).success();
    fs::copy("/bin/true", dir.join("shop")).unwrap();
    Folded::of(&dir, "old.data").assert_share(";parse", 0.3);
}

#[test]
fn the_cache_keeps_to_its_size_and_says_what_it_cannot_take() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    // With libc and the loader, there is room for two builds of 6 MB and not for three.
    dir.write("ballast.c", "char ballast[6 << 20] = {1};");
    let record = |size: &str, name: &str| {
        let mut prec = dir.command(PREC);
        prec.env("PREC_CACHE_SIZE", size)
            .args(RECORD.replace("old.data", name).split(' '));
        prec.run().success()
    };
    let is_named = |name: &str| Folded::of(&dir, name).with(";parse") > 0;
    for (number, name) in ["a", "b", "c"].into_iter().enumerate() {
        build_shop(&dir, &format!("ballast.c -DEXTRA={number}"));
        record("18M", name);
        // A baseline that is still read stays.
        assert!(is_named("a"));
    }
    build_shop(&dir, "ballast.c -DEXTRA=9");
    assert_eq!(["a", "b", "c"].map(is_named), [true, false, true]);
    record("1M", "d").says("so a rebuild will cost this recording its names: it is too large");
    record("lots", "d").says("PREC_CACHE_SIZE is not a size");
}

#[test]
fn nothing_is_kept_for_a_recording_that_is_not() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    for arguments in ["-N", "-o out.svg"] {
        prec(&dir, &format!("record {arguments} -- ./shop 30 0")).success();
    }
    assert!(fs::read_dir(dir.home().join(".debug/.prec/used")).is_err());
}
