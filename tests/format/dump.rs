//! `prec dump`, on good files and bad.

use std::fs::{self, File};

use prec_format::*;
use prec_testkit::{Run, Scratch};

use crate::{prec, sample_count, shell};

/// Writes a name and three samples, all holding `text`, and returns the offset of the last record.
fn write(dir: &Scratch, text: &str) -> u64 {
    let attr = Attr {
        sample_type: SampleType::IP | SampleType::CALLCHAIN,
        ..Attr::default()
    };
    let events = [Event {
        attr,
        ids: vec![1],
        name: text.into(),
    }];
    let mut features = Features::default();
    features.set_text(Feature::HOSTNAME, text);
    features.set_command_line(&[text]);
    features.add_build_id(&BuildIdEntry {
        path: text.into(),
        ..BuildIdEntry::default()
    });
    let file = File::create(dir.join("perf.data")).unwrap();
    let mut writer = Writer::to_file(file, &events, &features, WriteOptions::default()).unwrap();
    let (name, path) = (text.as_bytes(), text.as_bytes());
    writer
        .write_record(&Record::Comm(Comm {
            name,
            ..Comm::default()
        }))
        .unwrap();
    writer
        .write_record(&Record::Mmap(Mmap {
            path,
            ..Mmap::default()
        }))
        .unwrap();
    let mut note = StackNote::new(StackEnd::NoBinary);
    note.inferred = true;
    let sample = Record::Sample(Sample {
        misc: note.into_misc(misc::USER),
        callchain: [context::USER, 0xabc][..].into(),
        ..Sample::default()
    });
    let mut last = 0;
    for _ in 0..3 {
        last = writer.bytes_written();
        writer.write_record(&sample).unwrap();
    }
    writer.finish(&features).unwrap();
    last
}

#[test]
fn records_are_shown_and_counted() {
    let dir = Scratch::new();
    write(&dir, "name");
    let stats = prec(&dir, "dump --stats").run().success().stdout;
    assert_eq!(
        stats,
        "MMAP  1\nCOMM  1\nSAMPLE  3\nEVENT_UPDATE  1\nTOTAL  6\n"
    );
    let text = prec(&dir, "dump").run().success().stdout;
    assert!(
        text.ends_with("    chain: user 0xabc\n    stack: binary not found, inferred\n"),
        "{text}"
    );
    let header = prec(&dir, "dump --header-only").run().success().stdout;
    assert!(text.starts_with(&header) && header.lines().all(|line| line.starts_with('#')));
    assert!(header.contains("# HOSTNAME: \"name\"\n"), "{header}");
}

#[test]
fn no_control_code_reaches_the_terminal() {
    let dir = Scratch::new();
    write(&dir, "\x1b[2J\r\u{9b}\u{202e}\nmark");
    let text = prec(&dir, "dump").run().success().stdout;
    assert_eq!(text.matches("\\nmark").count(), 10, "{text}");
    assert!(
        text.chars()
            .all(|it| it == '\n' || it == ' ' || it.is_ascii_graphic())
    );
}

#[test]
fn damage_is_told_apart() {
    let dir = Scratch::new();
    let last = write(&dir, "name") as usize;
    let mut file = fs::read(dir.join("perf.data")).unwrap();

    dir.write("cut", &file[..last + 20]);
    let cut = prec(&dir, "dump --stats -i cut")
        .run()
        .success()
        .says("warning: the file is truncated");
    assert_eq!(sample_count(&cut.stdout), 2);

    file[last + 16..last + 24].fill(0xff);
    dir.write("bad", &file);
    let bad = prec(&dir, "dump --stats -i bad").run().failure();
    assert_eq!(
        sample_count(&bad.says(&format!("corrupt at offset {last} ")).stdout),
        2
    );

    dir.write("text", "hello");
    prec(&dir, "dump -i text")
        .run()
        .failure()
        .says("not a perf.data file");
    prec(&dir, "dump -i .")
        .run()
        .failure()
        .says("it is a directory");
    prec(&dir, "dump -i absent")
        .run()
        .failure()
        .says("cannot read absent");
}

#[test]
fn claimed_sizes_and_inflation_fit_a_small_address_space() {
    let dir = Scratch::new();
    let limited = |file| {
        shell(
            &dir,
            &format!("ulimit -v 200000; prec dump --stats -i {file}"),
        )
        .run()
    };
    write(&dir, "name");
    let file = fs::read(dir.join("perf.data")).unwrap();
    // Whichever word makes the claim, the outcome is a count or a message, never an abort.
    for at in (8..file.len() - 8).step_by(8) {
        let mut file = file.clone();
        // Just under 1 GiB, in one or both halves of the word.
        let claim: u64 = [0x3fff_fff8, 0x3fff_fff8_3fff_fff8][at / 16 % 2];
        file[at..at + 8].copy_from_slice(&claim.to_ne_bytes());
        dir.write("claim", file);
        let outcome = limited("claim");
        assert!(
            matches!(outcome.status.code(), Some(0 | 1)),
            "{at}: {}",
            outcome.stderr
        );
    }

    // 400 MB of records in a few hundred kilobytes.
    let attr = Attr {
        sample_type: SampleType::RAW,
        ..Attr::default()
    };
    let events = [Event {
        attr,
        ..Event::default()
    }];
    let (file, features) = (File::create(dir.join("bomb")).unwrap(), Features::default());
    let options = WriteOptions::default().with_compression(Some(1));
    let mut writer = Writer::to_pipe(file, &events, &features, options).unwrap();
    for _ in 0..6400 {
        writer
            .write_record(&Record::Sample(Sample {
                raw: &[0; 64000],
                ..Sample::default()
            }))
            .unwrap();
    }
    assert!(writer.finish(&features).unwrap().bytes < 1 << 20);
    assert_eq!(sample_count(&limited("bomb").success().stdout), 6400);

    // A payload of 1 GiB that never comes.
    let mut stream = fs::read(dir.join("bomb")).unwrap();
    stream.extend(RecordKind::AUXTRACE.0.to_ne_bytes());
    stream.extend([0, 16].map(u16::to_ne_bytes).concat());
    stream.extend(limits::PAYLOAD.to_ne_bytes());
    dir.write("payload", stream);
    limited("payload").success().says("truncated");
}
