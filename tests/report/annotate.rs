//! `prec annotate`.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use prec_testkit::{Need, Run, Scratch, require};

use crate::{build_shop, prec, words_of};

/// The self share of the line that has `part`.
fn share(text: &str, part: &str) -> f64 {
    words_of(text, part)[0]
        .trim_end_matches('%')
        .parse()
        .expect(text)
}

#[test]
fn lines_have_the_time_that_the_program_spends_at_them() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::alone();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -F 2999 -- ./shop 300 0").success();
    let annotate = |arguments: &str| {
        prec(&dir, &format!("annotate {arguments}"))
            .success()
            .stdout
    };
    for (function, part, expected) in [
        ("", "the first loop", 30.0),
        ("parse", "the second loop", 20.0),
        ("hash_order", "the call of mix", 30.0),
        ("hash_order", "the line of mix", 30.0),
        ("mix", "the line of mix", 30.0),
        ("mix --focus index_order", "the line of mix", 100.0),
    ] {
        let text = annotate(function);
        assert!(
            (share(&text, part) - expected).abs() < 6.0 && !text.contains("Warning"),
            "{text}"
        );
    }
    let caller = annotate("index_order");
    assert!(
        words_of(&caller, "└").ends_with(&["hash_order"]),
        "{caller}"
    );
    prec(&dir, "annotate pars")
        .failure()
        .says("there are parse");
}

#[test]
fn the_source_is_found_as_it_was_saved_and_doubted_once_it_has_changed() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -- ./shop 60 0").success();
    let (path, source) = (
        dir.join("shop.c"),
        fs::read_to_string(dir.join("shop.c")).unwrap(),
    );
    let annotate = |more: &str| {
        prec(&dir, &format!("annotate parse {more}"))
            .success()
            .stdout
    };
    let clean = annotate("");
    for variant in [
        source.replace('\n', "\r\n"),
        source.replace('\n', "\r"),
        format!("\u{feff}{}", source.replace("    ", "\t")),
    ] {
        fs::write(&path, variant).unwrap();
        File::open(&path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(600))
            .unwrap();
        assert_eq!(annotate(""), clean);
    }

    // The binary is now the cache's copy, which is younger than the source but has the build's date.
    fs::write(&path, source.replace("first loop", "\x1b[2J")).unwrap();
    build_shop(&dir, "-DEXTRA=1");
    let text = annotate("");
    assert!(
        text.contains("shop.c is newer than the binary") && text.contains(r"the \x1b[2J"),
        "{text}"
    );

    dir.write("moved/shop.c", &source);
    fs::write(&path, "int another_project;\n".repeat(99)).unwrap();
    let text = annotate("");
    assert!(
        text.contains("does not have the function") && !text.contains("another_project"),
        "{text}"
    );
    assert!(annotate("--source-dir moved").contains("the first loop"));

    dir.command("strip").args(["-g", "shop"]).run().success();
    prec(&dir, "record -e cpu-clock -- ./shop 60 0").success();
    assert!(annotate("").contains("Build it with -g"));
}

#[test]
fn python_has_lines_too() {
    require!(Need::Root, Need::File("/usr/bin/python3"));
    let dir = Scratch::new();
    dir.write("app.py", "def work():\n    total = 0\n    total += sum(range(20_000_000))  # slow\n    return total\n\nwork()\n");
    prec(&dir, "record -e cpu-clock -- /usr/bin/python3 app.py").success();
    let text = prec(&dir, "annotate work").success().stdout;
    assert!(share(&text, "# slow") > 50.0, "{text}");
}
