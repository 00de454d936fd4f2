//! Go's own tables, against what its runtime and its DWARF say.

use std::fs;
use std::path::Path;

use object::{Object, ObjectSection};
use prec_symbols::names::{Frame, Gap, Place};
use prec_symbols::{Finder, Wanted};
use prec_testkit::{Go, Need, Run, Scratch, fixture, require};

use crate::naming::{addresses_in, everything, offsets, places, shell, stack};

fn frames(place: &Place) -> &[Frame] {
    match place {
        Place::Named(frames) => frames,
        Place::Unnamed { .. } => &[],
    }
}

/// Tracebacks show type arguments as `[...]`.
fn printed(frame: &Frame) -> String {
    let name = match (frame.name.find('['), frame.name.rfind(']')) {
        (Some(start), Some(end)) => {
            format!("{}[...]{}", &frame.name[..start], &frame.name[end + 1..])
        }
        _ => frame.name.clone(),
    };
    let file = frame.file.as_deref().unwrap_or_default();
    format!("\t{name}\t{file}\t{}", frame.line.unwrap_or(0))
}

fn assert_agrees_with_runtime(dir: &Scratch, go: &Go, program: &Path, main: u64) {
    let truth = dir.command(program).run().success().stderr;
    let lines = truth.lines().map(|it| it.split_at(it.find('\t').unwrap()));
    let (addresses, expected): (Vec<_>, Vec<_>) = lines
        // The runtime takes the name at offset 0, its first function's, for none.
        .filter(|(_, frames)| !frames.contains("\t\t"))
        .map(|(distance, frames)| (main - distance.parse::<u64>().unwrap(), frames))
        .unzip();
    let found = places(&Finder::new(), program, &addresses);
    let has_callers = go.minor_version() >= 23;
    for (place, expected) in found.iter().zip(expected) {
        let mut inner_first = frames(place).iter().rev();
        let mut ours = inner_first.next().map(printed).expect(expected);
        ours.extend((inner_first.filter(|it| has_callers && !it.is_go_wrapper)).map(printed));
        assert_eq!(ours, expected, "{go:?}");
    }
    let deep = found.iter().filter(|place| frames(place).len() > 2);
    assert!(found.len() > 10_000 && deep.count() > 100, "{go:?}");
}

#[test]
fn stripped_programs_have_the_names_that_their_runtime_gives() {
    require!(Need::Tool("gcc"), Need::Tool("ld.lld"), Need::Tool("strip"));
    let dir = Scratch::new();
    let program = dir.join("program");
    let sources = ["report/runtime_names.go", "report/with_c.go"];
    for go in Go::all() {
        for (mode, link, count) in [
            ("exe", "", 1),
            ("exe", "-linkmode=external", 2),
            ("pie", "", 1),
            ("pie", "-linkmode=external", 2),
            ("pie", "-linkmode=external -extldflags=-fuse-ld=lld", 2),
        ] {
            let flags = [format!("-buildmode={mode}"), format!("-ldflags=-w {link}")];
            go.build(&program, &[&flags[0], &flags[1]], &sources[..count]);
            let bytes = fs::read(&program).unwrap();
            let file = object::File::parse(&*bytes).unwrap();
            let main = object::ObjectSymbol::address(&file.symbol_by_name("main.main").unwrap());
            let text = file.section_by_name(".text").unwrap().file_range().unwrap();
            shell(&dir, "strip program");
            let spread: Vec<_> = (text.0..text.0 + text.1).step_by(61).collect();
            let names =
                Finder::new().name_offsets(&Wanted::new(&program), 0..0, &spread, everything());
            assert_eq!(names.unwrap().gaps, [], "{go:?} {flags:?}");
            assert_agrees_with_runtime(&dir, &go, &program, main);
        }
    }
}

#[test]
fn inlined_calls_agree_with_dwarf_and_start_lines_with_the_source() {
    require!(Need::Tool("llvm-symbolizer"));
    let dir = Scratch::new();
    let (full, stripped) = (dir.join("full"), dir.join("stripped"));
    let source = fs::read_to_string(fixture("report/stripped.go")).unwrap();
    for go in Go::all() {
        go.build(&full, &[], &["report/stripped.go"]);
        go.build(&stripped, &["-ldflags=-s -w"], &["report/stripped.go"]);
        let mut addresses = addresses_in(&full, "main.outer");
        addresses.extend(addresses_in(&full, "main.mixer.mix"));
        let found = places(&Finder::new(), &stripped, &addresses);
        assert_eq!(found, places(&Finder::new(), &full, &addresses));
        assert!(found.iter().any(|it| stack(it) == "main.outer;main.middle"));

        let mut llvm = dir.command("llvm-symbolizer");
        llvm.arg("--obj").arg(&full);
        let llvm = llvm.args(addresses.iter().map(|it| format!("{it:#x}")));
        let answer = llvm.run().success().stdout;
        let has_start_lines = go.minor_version() >= 20;
        assert_eq!(answer.trim_end().split("\n\n").count(), found.len());
        for (block, place) in answer.trim_end().split("\n\n").zip(&found) {
            let lines: Vec<_> = block.lines().collect();
            assert_eq!(lines.len(), 2 * frames(place).len(), "{block} {place:?}");
            for (theirs, ours) in lines.rchunks(2).zip(frames(place)) {
                let name = ours.name.split('[').next().unwrap();
                assert_eq!(theirs[0].split('[').next(), Some(name));
                let at = format!("{}:{}:", ours.file.as_ref().unwrap(), ours.line.unwrap());
                assert!(theirs[1].starts_with(&at), "{block} {place:?}");
                let declared = match name {
                    "main.mixer.mix" => "func (m mixer)".into(),
                    _ => name.replace("main.", "func "),
                };
                let line = source.lines().position(|it| it.starts_with(&declared));
                let line = line.unwrap() as u32 + 1;
                assert_eq!(ours.start_line, has_start_lines.then_some(line));
            }
        }
    }
}

/// Copies of a program, each with one part of the table at offset `table` damaged, and whether the
/// table should still name the function that is `entry` bytes into the text.
fn damaged_parts(bytes: &[u8], table: usize, entry: u64) -> Vec<(&'static str, Vec<u8>, bool)> {
    let word = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
    let [count, text, files, values, index] = [0, 2, 5, 6, 7].map(|field| table + 8 + 8 * field);
    let [files, values, index] = [files, values, index].map(|at| table + word(at) as usize);
    let mut slots = (index..).step_by(8);
    let slot = slots.find(|&at| u64::from(word(at)) == entry).unwrap();
    let with = |at: usize, new: &[u8]| [&bytes[..at], new, &bytes[at + new.len()..]].concat();
    let set = |at, value: u32| with(at, &value.to_le_bytes());
    vec![
        ("version", with(table, &[0xf7]), false),
        ("count", set(count, word(count) / 2), false),
        ("text", set(text, word(text) + 0x100), false),
        ("record", set(slot + 4, word(slot + 12)), false),
        ("start", set(slot, word(slot) + 4), false),
        ("files", with(files, &vec![0; values - files]), true),
        ("lines", with(values, &vec![0; index - values]), true),
    ]
}

#[test]
fn damaged_tables_cost_frames_and_say_so() {
    let dir = Scratch::new();
    let program = dir.join("program");
    for go in Go::all() {
        go.build(&program, &["-ldflags=-w"], &["report/stripped.go"]);
        let bytes = fs::read(&program).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let table = file.section_by_name(".gopclntab").unwrap();
        let text = file.symbol_by_name("runtime.text").unwrap();
        let entry = addresses_in(&program, "main.outer")[0] - object::ObjectSymbol::address(&text);
        let outer = offsets(&bytes, &addresses_in(&program, "main.outer"));
        let name = |bytes: &[u8], offsets: &[u64]| {
            fs::write(&program, bytes).unwrap();
            let names =
                Finder::new().name_offsets(&Wanted::new(&program), 0..0, offsets, everything());
            names.unwrap()
        };

        // As in a version that has moved `gofunc` out of reach.
        let pointer = table.address().to_le_bytes();
        let mut moved = bytes.clone();
        for at in (0..bytes.len() - 400).step_by(8) {
            if bytes[at..at + 8] == pointer {
                moved[at + 38 * 8..at + 48 * 8].fill(0);
            }
        }
        let names = name(&moved, &outer);
        assert_eq!(names.gaps, [Gap::GoTables]);
        assert!(names.places.iter().all(|it| stack(it) == "main.outer"));

        let (start, size) = table.file_range().unwrap();
        for (part, damaged, is_from_tables) in damaged_parts(&bytes, start as usize, entry) {
            let names = name(&damaged, &outer[..1]);
            assert_eq!(names.gaps, [Gap::GoTables], "{part} {go:?}");
            assert_eq!(stack(&names.places[0]), "main.outer", "{part} {go:?}");
            let frame = &frames(&names.places[0])[0];
            assert_eq!(
                (frame.is_go, &frame.file),
                (is_from_tables, &None),
                "{part} {go:?}"
            );
        }

        let spread: Vec<_> = (0..outer[0]).step_by(1009).collect();
        let whole = name(&bytes, &spread).places;
        let mut seed = 1u64;
        let mut random = |bound: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 33) % bound
        };
        let mut affected = 0;
        for round in 0..60 {
            let mut damaged = bytes.clone();
            let (region, count) = [(72, 1), (size, 5000)][round % 2];
            for _ in 0..count {
                let at = (start + random(region)) as usize;
                damaged[at] = [0, 0xff, random(256) as u8][random(3) as usize];
            }
            let places = name(&damaged, &spread).places;
            assert_eq!(places.len(), whole.len());
            affected += usize::from(places != whole);
        }
        assert!(affected >= 30, "{affected}");
    }
}
