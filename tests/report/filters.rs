//! `--focus`, `--ignore`, `--hide`, `--comm`, `--callers` and the tables of `--sort`.

use prec_testkit::{Need, Scratch, require};

use crate::formats::pprof;
use crate::made_up::{MadeUp, PID, WHOLE, two_threads};
use crate::{Folded, build_shop, prec, words_of};

#[test]
fn stacks_are_chosen_by_their_frames_before_any_is_hidden() {
    let dir = Scratch::new();
    two_threads(&dir);
    let folded = |filters: &str| Folded::of(&dir, &format!("--symfs . --group-by none {filters}"));
    folded("--focus save").assert_is(&[
        ("main;save", 6000),
        ("main;save;pthread_mutex_lock;[off-cpu: lock]", 30_000),
    ]);
    folded("--focus save --ignore mutex --hide save").assert_is(&[("main", 6000)]);
    folded("--focus ^serve$ --focus deep --hide serve").assert_is(&[
        ("[cut: out of stack bytes];deep", 4000),
        ("poll;[off-cpu: poll]", 98_000),
    ]);
    assert_eq!(folded("--focus= --hide=").total(), 200_000);

    let text = prec(&dir, "report --symfs . --focus save").success().stdout;
    assert!(
        text.contains("keep 36.0 ms of 200.0 ms (18.0%)")
            && text.contains("9.0 ms had a cut or unknown stack"),
        "{text}"
    );
    let waits = prec(&dir, "report --symfs . --view waits --hide save")
        .success()
        .stdout;
    assert_eq!(
        words_of(&waits, "pthread_mutex_lock")[8..10],
        ["lock", "main"]
    );
    prec(&dir, "report --symfs . --format folded --ignore sav$")
        .success()
        .says("--ignore matches no frame");
    prec(&dir, "report --symfs . --focus nothing")
        .failure()
        .says("none of its samples match");
    prec(&dir, "report --focus operator[]")
        .failure()
        .says(r"write 'operator\[\]'");

    let firefox = prec(
        &dir,
        "report --symfs . --format firefox --focus save --hide main",
    )
    .success()
    .stdout;
    assert!(
        firefox.contains(r#""save""#)
            && !firefox.contains(r#""parse""#)
            && !firefox.contains(r#""main""#)
    );
}

#[test]
fn pprof_keeps_the_same_stacks() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Tool("go"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -- ./shop 60").success();
    let rows = |text: &str| {
        let rows = text.lines().map(|it| Vec::from_iter(it.split_whitespace()));
        let rows = rows.filter(|it| it.len() > 5 && it[2].ends_with('%'));
        let mut rows: Vec<_> = rows.map(|it| [it[5], it[0], it[3]].join(" ")).collect();
        rows.sort();
        rows
    };
    let top = "-top -nodefraction=0 -sample_index=samples";
    for filters in [
        "--focus=store",
        "--ignore=mix|^parse$",
        "--hide=hash_order",
        "--focus=mix --hide=mix|serve",
        r"--hide=shop\.c",
        "--focus=libc --hide=libc",
    ] {
        prec(&dir, "report -o out.pb.gz").success();
        let theirs = rows(&pprof(&dir, &format!("{top} {filters}")));
        prec(&dir, &format!("report -o out.pb.gz {filters}")).success();
        assert!(!theirs.is_empty());
        assert_eq!(rows(&pprof(&dir, top)), theirs, "{filters}");
    }
}

#[test]
fn the_views_of_causes_are_filtered_too() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record --off-cpu -- ./shop 250").success();
    let text = |arguments: &str| {
        prec(&dir, &format!("report -g none {arguments}"))
            .success()
            .stdout
    };
    // The workers' stall is ended by `checkpoint`, which is only in the waker's stack.
    let wakers = text("--view wakers --focus ^checkpoint$ --ignore ^usleep$");
    assert!(
        wakers.contains(" store ") && !wakers.contains(" flush_to_disk "),
        "{wakers}"
    );
    let stalls = text("--view stalls --focus flush_to_disk --hide ^checkpoint$");
    assert!(
        stalls.matches("  --from ").count() < 4 && stalls.contains("in flush_to_disk"),
        "{stalls}"
    );
    let path = text("--view critical-path --comm shop-audit --focus flush_to_disk");
    assert!(
        words_of(&path, " flush_to_disk").contains(&"sleep") && !path.contains(" parse"),
        "{path}"
    );
}

#[test]
fn a_pattern_finds_a_thread_whose_name_the_kernel_has_cut() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    for (tid, name) in (1..).zip(["tokio-runtime-w", "tokio-blocking", "worker-1", "worker-12"]) {
        file.name_thread(PID + tid, name.as_bytes());
        file.run(
            PID + tid,
            10 * tid as u64..10 * tid as u64 + (1 << (tid - 1)),
            &["main"],
            WHOLE,
        );
    }
    file.finish("app");
    for (pattern, samples) in [
        ("tokio-runtime-worker", 1),
        ("tokio-*", 3),
        ("*-worker", 1),
        ("worker-1", 4),
        ("worker-12", 8),
        ("worker-?,*blocking", 6),
    ] {
        assert_eq!(
            Folded::of(&dir, &format!("--symfs . --comm {pattern}")).total(),
            samples,
            "{pattern}"
        );
    }
}

#[test]
fn callers_and_callees_add_up_under_recursion() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    file.run(
        PID,
        0..50,
        &["main", "app::walk", "app::walk", "app::walk"],
        WHOLE,
    );
    file.run(PID, 50..80, &["main", "load", "app::walk", "visit"], WHOLE);
    file.run(PID, 80..100, &["main", "idle"], WHOLE);
    file.finish("app");
    let text = prec(&dir, "report --symfs . --callers walk")
        .success()
        .stdout;
    assert!(
        text.contains("app::walk in [jit]: self 50.0% (50 samples), total 80.0% (80 samples)"),
        "{text}"
    );
    assert_eq!(words_of(&text, "├")[..4], ["50.0%", "50", "├", "main"]);
    assert_eq!(words_of(&text, "└")[..4], ["30.0%", "30", "└", "load"]);
    assert_eq!(words_of(&text, "visit")[..2], ["30.0%", "30"]);
    prec(&dir, "report --symfs . --callers wal")
        .failure()
        .says("there are app::walk");
    prec(&dir, "report --callers walk -o x.svg")
        .failure()
        .says("use --focus");
}

#[test]
fn tables_by_binary_process_thread_and_file_have_all_the_samples() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -- ./shop 60").success();
    let total = Folded::of(&dir, "").total();
    for (key, first, share) in [
        ("binary", "shop", 0.8),
        ("process", "shop-", 0.99),
        ("thread", "shop-", 0.25),
        ("file", "/shop.c", 0.8),
    ] {
        let text = prec(&dir, &format!("report -g none --top 999 --sort {key}"))
            .success()
            .stdout;
        let rows: Vec<_> = text
            .lines()
            .skip_while(|it| !it.contains(" Self "))
            .skip(1)
            .collect();
        let count = |row: &&str| {
            row.split_whitespace()
                .nth(1)
                .unwrap()
                .replace(',', "")
                .parse::<u64>()
                .unwrap()
        };
        assert_eq!(rows.iter().map(count).sum::<u64>(), total, "{text}");
        assert!(
            rows[0].contains(first) && count(&rows[0]) as f64 > share * total as f64,
            "{text}"
        );
    }
}
