//! Recordings by perf 3.2 to 6.x from other people's machines.

use std::fs;
use std::path::{Path, PathBuf};

use prec_format::{Feature, Reader, RecordKind};
use prec_testkit::{Need, Run, Scratch, corpus, require};

use crate::{count_with_prec, each_record, prec, sample_count};

/// Each file, with the number of samples that perf finds in it.
fn files() -> Vec<(PathBuf, usize)> {
    let table = fs::read_to_string(corpus().join("expected.tsv")).unwrap();
    let rows = table
        .lines()
        .skip(1)
        .map(|line| line.split_once('\t').unwrap());
    let files: Vec<_> = rows
        .map(|(name, count)| (corpus().join(name), count.parse().unwrap()))
        .collect();
    assert!(!files.is_empty());
    files
}

#[test]
fn every_sample_is_counted_and_printed() {
    require!(Need::Corpus);
    let dir = Scratch::new();
    for (file, expected) in files() {
        assert_eq!(count_with_prec(&dir, &file), expected, "{file:?}");
        let piped = crate::shell(&dir, "cat \"$1\" | prec dump --stats -i -")
            .arg(&file)
            .run()
            .success();
        assert_eq!(sample_count(&piped.stdout), expected, "{file:?}");
        let text = prec(&dir, "dump -i").arg(&file).run().success();
        assert_eq!(
            text.stdout.matches(" SAMPLE size=").count(),
            expected,
            "{file:?}"
        );
        assert_eq!(text.stderr, "", "{file:?}");
    }
}

/// Every record but the round markers, sorted, and the finished reader.
fn contents(file: impl AsRef<Path>) -> (Vec<Vec<u8>>, Reader) {
    let mut records = Vec::new();
    let reader = each_record(file, |_, raw| {
        if ![RecordKind::FINISHED_ROUND, RecordKind::FINISHED_INIT].contains(&raw.kind) {
            records.push(raw.bytes.to_vec());
        }
    });
    records.sort();
    (records, reader)
}

#[test]
fn everything_passes_through_unwind_intact() {
    require!(Need::Corpus, Need::Perf);
    let dir = Scratch::new();
    for (file, expected) in files() {
        prec(&dir, "unwind -o out -i").arg(&file).run().success();
        assert_eq!(count_with_prec(&dir, "out"), expected, "{file:?}");
        let ((before, input), (after, output)) = (contents(&file), contents(dir.join("out")));
        assert!(before == after, "{file:?}");
        let mut events = input.events().to_vec();
        events
            .iter_mut()
            .for_each(|event| event.attr = event.attr.portable());
        assert_eq!(events, output.events(), "{file:?}");
        let remade = [Feature::EVENT_DESC, Feature::COMPRESSED, Feature::AUXTRACE];
        for (feature, body) in input.features().iter().filter(|it| !remade.contains(&it.0)) {
            let copy = output.features().get(feature).unwrap();
            let date = copy.strip_prefix(body).map(<[u8]>::len);
            assert!(
                date == Some(0) || feature == Feature::VERSION && date == Some(16),
                "{feature} of {file:?}"
            );
        }
        // Some of the inputs make perf warn, so only its count is checked.
        let stats = dir
            .command("perf")
            .args(["report", "--stats", "-i", "out"])
            .run()
            .success();
        assert_eq!(sample_count(&stats.stdout), expected, "{file:?}");
    }
}
