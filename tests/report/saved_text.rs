//! Perf maps and kallsyms, as editors, terminals and other systems save them.

use std::fs;

use prec_format::{Mmap, Record, Sample, context, misc};
use prec_testkit::Scratch;

use crate::made_up::{MadeUp, PID, WHOLE, sample, trailer};
use crate::{Folded, prec};

/// Each line is given as its two leading fields and the rest. `numbers` of the fields are hex.
fn spellings(lines: &[[&str; 3]], numbers: usize) -> Vec<String> {
    let spell = |start: &str, pad: &str, prefix: &str, gap: &str, end: &str| {
        let line = |fields: &[&str; 3]| {
            let mut fields = fields.map(String::from);
            for field in &mut fields[..numbers] {
                *field = match prefix {
                    "0X" => format!("0X{}", field.to_uppercase()),
                    _ => format!("{prefix}{field}"),
                };
            }
            format!("{pad}{}{pad}{end}", fields.join(gap))
        };
        let text = start.to_owned() + &lines.iter().map(line).collect::<String>();
        text.trim_end().to_owned()
    };
    vec![
        spell("", "", "", " ", "\n"),
        spell("\u{feff}", "", "", " ", "\r\n"),
        spell("", "", "0x", "\t", "\r"),
        spell("\n\n", " \t", "0X", "   ", "\n\n"),
    ]
}

#[test]
fn a_perf_map_reads_the_same_however_it_is_spelt_and_through_an_archive() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    file.run(PID, 0..1, &["root", "leaf"], WHOLE);
    file.finish("app");
    let lines = [
        ["10000", "1", "JS:*main a.js"],
        ["10001", "af", "two  spaces"],
    ];
    let expected = [("app;two  spaces;JS:*main a.js", 1)];
    for text in spellings(&lines, 2) {
        dir.write("tmp/perf-10.map", text);
        Folded::of(&dir, "--symfs .").assert_is(&expected);
        prec(&dir, "archive --symfs .").success();
        prec(&dir, "archive --unpack perf.data.tar.zst -o run").success();
        Folded::of(&dir, "--symfs run").assert_is(&expected);
        fs::remove_dir_all(dir.join("run")).unwrap();
    }
    dir.write("tmp/perf-10.map", "10000 1 main\n10001,1,other\n");
    let report = prec(&dir, "report --symfs . --format folded").success();
    report.says("has 1 line other than START SIZE NAME");
}

#[test]
fn kallsyms_read_the_same_however_they_are_spelt() {
    const TEXT: u64 = 0xffff_ffff_8a00_0000;
    const MODULE: u64 = 0xffff_ffff_c000_2000;
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    for (start, path) in [(TEXT, &b"[kernel.kallsyms]_text"[..]), (MODULE, b"[xfs]")] {
        file.add(Record::Mmap(Mmap {
            misc: misc::KERNEL,
            pid: -1,
            start,
            len: 0x1000,
            offset: start,
            path,
            trailer: trailer(PID, 0),
            ..Mmap::default()
        }));
    }
    let chain = [context::KERNEL, MODULE + 0x20, TEXT + 0xb00];
    file.add(Record::Sample(Sample {
        misc: misc::KERNEL,
        ..sample(PID, 1, &chain, WHOLE)
    }));
    file.finish("app");
    let lines = [
        ["ffffffff81000000", "T", "_text"],
        ["ffffffff81000af0", "t", "vfs_read"],
        ["ffffffff81001000", "T", "_etext"],
        ["ffffffffc0002010", "t", "xfs_read \t [xfs]"],
    ];
    for text in spellings(&lines, 1) {
        dir.write("kallsyms", text);
        Folded::of(&dir, "--kallsyms kallsyms").assert_is(&[("app;vfs_read;xfs_read", 1)]);
    }
    for (text, cause) in [
        ("0000000000000000\tT\t_text\n", "copy it as root"),
        ("ffffffff81000000,T,_text\n", "ADDRESS TYPE NAME"),
    ] {
        dir.write("kallsyms", text);
        prec(&dir, "report --kallsyms kallsyms")
            .failure()
            .says(cause);
    }
}
