//! Every format shows what is inferred and what is estimated, without being asked.

use prec_format::{Record, Sample, WaitNote};
use prec_testkit::{Need, Scratch, require};
use serde_json::Value;

use crate::formats::{browse, pprof};
use crate::made_up::{MS, MadeUp, PID, WHOLE, sample};
use crate::prec;

/// 100 ms. Inferred: all 30 of `parse` and 10 of the 40 of `save`. Estimated: 20 of the 30 in `poll`.
fn doubtful(dir: &Scratch) {
    let mut inferred = WHOLE;
    inferred.inferred = true;
    let mut file = MadeUp::new(dir, Some(3));
    file.switch(PID, 0, 0);
    file.run(PID, 0..30, &["main", "parse", "scan"], inferred);
    file.run(PID, 30..40, &["main", "save"], inferred);
    file.run(PID, 40..70, &["main", "save"], WHOLE);
    file.wait(PID, 70..80, &["main", "poll"], false);
    file.switch(PID, 80, prec_format::misc::SWITCH_OUT);
    file.switch(PID, 100, 0);
    let (chain, mut note) = (file.chain(&["main", "poll"]), WaitNote::new(20 * MS, false));
    note.estimated = true;
    file.add(Record::Sample(Sample {
        event: 1,
        period: 20 * MS,
        raw: &note.to_raw(),
        ..sample(PID, 100, &chain, WHOLE)
    }));
    file.finish("app");
}

#[test]
fn text_lists_the_inferred_branches_and_every_view_says_the_shares() {
    let dir = Scratch::new();
    doubtful(&dir);
    let text = prec(&dir, "report --symfs .").success().stdout;
    let (_, table) = text.split_once("have inferred frames\n").expect(&text);
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        words.join(" "),
        "Inferred Of branch Branch Caller 30.0% 30.0 ms 100.0% parse main 10.0% 10.0 ms 25.0% save main"
    );
    for (view, share) in [("wall", "20.0%"), ("off-cpu", "66.7%"), ("waits", "66.7%")] {
        let text = prec(&dir, &format!("report --view {view}"))
            .success()
            .stdout;
        assert!(text.contains(&format!("{share} estimated")), "{text}");
    }
    let folded = prec(&dir, "report --format folded").success();
    folded.says("20.0% estimated").says("40.0% with inferred");
}

#[test]
fn the_flame_graph_marks_each_frames_inferred_share_and_splits_nothing() {
    require!(Need::Tool("chromium"));
    let dir = Scratch::new();
    doubtful(&dir);
    prec(&dir, "report --symfs . -o graph.svg").success();
    let svg = std::fs::read_to_string(dir.join("graph.svg")).unwrap();
    let save = svg.lines().find(|it| it.contains("<title>save (")).unwrap();
    assert!(save.contains("25.0% from inferred") && save.contains(r#"width="118.0" height="2""#));
    for part in [
        ">40.0% inferred<",
        ">20.0% estimated<",
        "poll (30.0 ms, 30.0%, 66.7% estimated)",
    ] {
        assert!(svg.contains(part), "{part} in {svg}");
    }
    let seen = &browse(&dir, "save")["start"];
    let widths = |of: &str| ["main", "parse", "save", "poll"].map(|name| seen[of][name].as_u64());
    assert_eq!(widths("widths"), [1180, 354, 472, 354].map(Some));
    assert_eq!(widths("inferred"), [472, 354, 118, 0].map(Some));
}

#[test]
fn pprof_has_the_shares_in_its_header_and_as_labels() {
    require!(Need::Tool("go"));
    let dir = Scratch::new();
    doubtful(&dir);
    prec(&dir, "report --symfs . -o out.pb.gz").success();
    let top = pprof(&dir, "-top");
    for part in ["20.0% estimated", "40.0% with inferred", "of 100ms total"] {
        assert!(top.contains(part), "{part} in {top}");
    }
    for (label, time) in [("estimated", "20ms"), ("inferred", "40ms")] {
        let top = pprof(&dir, &format!("-top -tagfocus={label}=true"));
        assert!(top.contains(&format!("accounting for {time},")), "{top}");
    }
}

#[test]
fn firefox_colours_inferred_samples_and_keeps_one_function_for_each_name() {
    let dir = Scratch::new();
    doubtful(&dir);
    let report = prec(&dir, "report --symfs . --format firefox").success();
    let json: Value = serde_json::from_str(&report.stdout).unwrap();
    let title = json["meta"]["product"].as_str().unwrap();
    assert!(title.contains("40.0% of stacks") && title.contains("20.0% of the time"));
    let thread = &json["threads"][0];
    let at = |list: &Value, index: &Value| list[index.as_u64().unwrap() as usize].clone();
    let mut inferred = 0;
    for (index, stack) in thread["samples"]["stack"]
        .as_array()
        .unwrap()
        .iter()
        .enumerate()
    {
        let frame = at(&thread["stackTable"]["frame"], stack);
        let category = at(
            &json["meta"]["categories"],
            &at(&thread["frameTable"]["category"], &frame),
        );
        if category["name"] == "JIT, inferred stack" {
            inferred += thread["samples"]["weight"][index].as_u64().unwrap();
        }
    }
    assert_eq!(inferred, 40);
    assert_eq!(thread["funcTable"]["length"], 6);
}
