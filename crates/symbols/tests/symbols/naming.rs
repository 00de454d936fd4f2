use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};
use prec_symbols::names::{Detail, KernelMissing, KernelNames, Place, RecordedKernel, demangle};
use prec_symbols::{BuildId, Finder, Wanted};
use prec_testkit::{Need, Run, Scratch, require};

use crate::{id_of, with_id};

pub fn everything() -> Detail {
    let mut detail = Detail::default();
    (detail.inlined, detail.lines) = (true, true);
    detail
}

/// The file offsets of `addresses` in the binary `bytes`.
pub fn offsets(bytes: &[u8], addresses: &[u64]) -> Vec<u64> {
    let file = object::File::parse(bytes).unwrap();
    let text = file.section_by_name(".text").unwrap();
    addresses
        .iter()
        .map(|address| address + text.file_range().unwrap().0 - text.address())
        .collect()
}

pub fn places(finder: &Finder, path: &Path, addresses: &[u64]) -> Vec<Place> {
    let offsets = offsets(&fs::read(path).unwrap(), addresses);
    let names = finder
        .name_offsets(&Wanted::new(path), 0..0, &offsets, everything())
        .unwrap();
    assert!(!names.bad_dwarf);
    names.places
}

pub fn stack(place: &Place) -> String {
    match place {
        Place::Named(frames) => frames
            .iter()
            .map(|f| f.name.as_str())
            .collect::<Vec<_>>()
            .join(";"),
        Place::Unnamed { into_function } => format!("?+{into_function}"),
    }
}

/// Every address in the functions whose names hold `part`.
pub fn addresses_in(path: &Path, part: &str) -> Vec<u64> {
    let bytes = fs::read(path).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let symbols = file.symbols().filter(|s| s.name().unwrap().contains(part));
    symbols
        .flat_map(|s| s.address()..s.address() + s.size())
        .collect()
}

pub fn shell(dir: &Scratch, script: &str) {
    dir.command("sh").args(["-ec", script]).run().success();
}

/// Compares each inlined name, and each frame's file and line.
fn agrees_with_llvm(dir: &Scratch, path: &Path, function: &str, innermost: &str) {
    let addresses = addresses_in(path, function);
    let mut llvm = dir.command("llvm-symbolizer");
    llvm.args([
        "--no-demangle",
        "--basenames",
        "--output-style=LLVM",
        "--obj",
    ])
    .arg(path);
    let answer = llvm
        .args(addresses.iter().map(|a| format!("{a:#x}")))
        .run()
        .success()
        .stdout;
    let ours = places(&Finder::new(), path, &addresses);
    assert_eq!(answer.trim_end().split("\n\n").count(), ours.len());
    for (block, place) in answer.trim_end().split("\n\n").zip(&ours) {
        let lines: Vec<&str> = block.lines().collect();
        let theirs = lines.rchunks(2).map(|f| {
            (
                demangle(f[0].as_bytes()),
                f[1].rsplit_once(':').unwrap().0.to_owned(),
            )
        });
        let Place::Named(frames) = place else {
            panic!("{block}")
        };
        let ours = frames.iter().map(|f| {
            let file = f.file.as_deref().unwrap().rsplit('/').next().unwrap();
            (f.name.clone(), format!("{file}:{}", f.line.unwrap_or(0)))
        });
        assert_eq!(ours.collect::<Vec<_>>(), theirs.collect::<Vec<_>>());
    }
    assert!(
        ours.iter().any(|place| stack(place).contains(innermost)),
        "{ours:?}"
    );
}

pub const CPP_STACK: &str = "shapes::Grid<long>::sum;shapes::Grid<long>::row;shapes::mix<long>";

fn cpp_program(dir: &Scratch) -> (PathBuf, Vec<u64>) {
    let path = dir.compile("g++", "report/inlined.cpp", &["-O2", "-g"]);
    let addresses = addresses_in(&path, "3sumEv");
    (path, addresses)
}

#[test]
fn inlined_frames_and_lines_agree_with_llvm_on_cpp() {
    require!(
        Need::Tool("g++"),
        Need::Tool("clang++"),
        Need::Tool("llvm-symbolizer")
    );
    let dir = Scratch::new();
    for (compiler, flag) in [("g++", "-gz"), ("clang++", "-gdwarf-4")] {
        let path = dir.compile(compiler, "report/inlined.cpp", &["-O2", "-g", flag]);
        agrees_with_llvm(&dir, &path, "3sumEv", CPP_STACK);
    }
}

#[test]
fn inlined_frames_and_lines_agree_with_llvm_on_rust() {
    require!(Need::Tool("rustc"), Need::Tool("llvm-symbolizer"));
    let dir = Scratch::new();
    for flags in [
        &["-O", "-g"][..],
        &["-O", "-g", "-Csymbol-mangling-version=v0"],
    ] {
        let path = dir.compile("rustc", "report/inlined.rs", flags);
        agrees_with_llvm(&dir, &path, "8checksum", ";inlined::mix;");
    }
}

#[test]
fn a_name_in_a_unit_with_no_sampled_code_is_found() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let library = dir.compile("gcc", "report/borrowed.s", &["-shared", "-nostdlib"]);
    let found = places(&Finder::new(), &library, &addresses_in(&library, "caller"));
    assert_eq!(stack(&found[0]), "caller;helper");
}

#[test]
fn a_debug_file_is_found_by_link_or_build_id_and_serves_without_the_binary() {
    require!(Need::Tool("g++"), Need::Tool("objcopy"), Need::Tool("dwz"));
    let dir = Scratch::new();
    let (app, addresses) = cpp_program(&dir);
    let (id, bytes) = (id_of(&app), fs::read(&app).unwrap());
    let expected = places(&Finder::new(), &app, &addresses);
    assert!(expected.iter().any(|place| stack(place) == CPP_STACK));

    shell(
        &dir,
        "mkdir .debug; objcopy --only-keep-debug inlined .debug/names; cp .debug/names .debug/twin
        dwz -m .debug/common -r .debug/names .debug/twin
        objcopy --strip-all --add-gnu-debuglink=.debug/names inlined",
    );
    assert_eq!(places(&Finder::new(), &app, &addresses), expected);

    let hex = id.to_string();
    shell(
        &dir,
        &format!(
            "mkdir -p d/.build-id/{0}; mv .debug/* d; ln -s ../../names d/.build-id/{0}/{1}.debug",
            &hex[..2],
            &hex[2..]
        ),
    );
    assert_eq!(stack(&places(&Finder::new(), &app, &addresses)[5]), "?+5");
    let finder = Finder::new().with_debug_dir(dir.join("d"));
    assert_eq!(places(&finder, &app, &addresses), expected);

    fs::remove_file(&app).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let (start, size) = file
        .segments()
        .find(|s| s.permissions().executable())
        .unwrap()
        .file_range();
    let mapped = start / 4096 * 4096..(start + size).next_multiple_of(4096);
    let name = |mapped| {
        finder.name_offsets(
            &with_id(&app, id),
            mapped,
            &offsets(&bytes, &addresses),
            everything(),
        )
    };
    assert_eq!(name(mapped.clone()).unwrap().places, expected);
    assert!(name(mapped.start..mapped.end + 4096).is_err());
}

#[test]
fn without_build_ids_a_debug_link_needs_its_checksum() {
    require!(Need::Tool("gcc"), Need::Tool("objcopy"));
    let dir = Scratch::new();
    let app = dir.compile(
        "gcc",
        "report/shares.c",
        &["-pthread", "-Wl,--build-id=none"],
    );
    let light = addresses_in(&app, "light");
    shell(
        &dir,
        "objcopy --only-keep-debug shares names; objcopy -S --add-gnu-debuglink=names shares",
    );
    assert_eq!(stack(&places(&Finder::new(), &app, &light)[0]), "light");
    shell(&dir, "echo >> names");
    assert_eq!(stack(&places(&Finder::new(), &app, &light)[0]), "?+0");
}

#[test]
fn mini_debug_info_names_local_functions() {
    require!(Need::Tool("gcc"), Need::Tool("objcopy"), Need::Tool("xz"));
    let dir = Scratch::new();
    let app = dir.compile("gcc", "report/shares.c", &["-pthread"]);
    let addresses = ["light", "heavy"].map(|name| addresses_in(&app, name)[1]);
    shell(
        &dir,
        "objcopy --only-keep-debug shares mini; objcopy -S -K light mini; xz mini
        objcopy -S --add-section .gnu_debugdata=mini.xz shares",
    );
    let names: Vec<_> = places(&Finder::new(), &app, &addresses)
        .iter()
        .map(stack)
        .collect();
    assert_eq!(names, ["light", "?+1"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn plt_stubs_have_the_names_that_a_disassembler_gives() {
    require!(
        Need::Tool("gcc"),
        Need::Tool("objdump"),
        Need::Tool("ld.lld"),
        Need::Tool("mold")
    );
    let dir = Scratch::new();
    for flags in [
        &["-fuse-ld=bfd"][..],
        &["-fcf-protection", "-Wl,-z,ibtplt"],
        &["-m32"],
        &["-m32", "-no-pie", "-fno-pie"],
        &["-fuse-ld=lld"],
        &["-fuse-ld=mold"],
    ] {
        let app = dir.compile("gcc", "report/idle.c", flags);
        let listing = dir
            .command("objdump")
            .arg("-d")
            .arg(&app)
            .run()
            .success()
            .stdout;
        // mold gives its stubs symbols, such as `puts$plt`, which would hide the decoding.
        shell(&dir, "strip idle");
        let stub = |line: &str| {
            let (address, name) = line.strip_suffix(">:")?.split_once(" <")?;
            let name = name.replace("$pltgot", "@plt").replace("$plt", "@plt");
            name.ends_with("@plt")
                .then(|| (u64::from_str_radix(address, 16).unwrap() + 5, name))
        };
        let (addresses, expected): (Vec<_>, Vec<_>) = listing.lines().filter_map(stub).unzip();
        assert!(expected.contains(&"puts@plt".to_owned()), "{flags:?}");
        let names: Vec<_> = places(&Finder::new(), &app, &addresses)
            .iter()
            .map(stack)
            .collect();
        assert_eq!(names, expected, "{flags:?}");
    }
}

#[test]
fn a_corrupt_binary_gives_an_answer_or_an_error() {
    require!(Need::Tool("g++"));
    let dir = Scratch::new();
    let (app, addresses) = cpp_program(&dir);
    let bytes = fs::read(&app).unwrap();
    let mut offsets = offsets(&bytes, &addresses);
    offsets.extend((0..0x2000).step_by(0x10).chain([u64::MAX]));
    let mut seed = 1u64;
    let mut random = |bound: usize| {
        seed = seed
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (seed >> 33) as usize % bound
    };
    let mut answered = 0;
    for round in 0..300 {
        let mut damaged = bytes.clone();
        // Headers, dynamic tables and the section table take turns with the whole file.
        let region =
            [0..bytes.len(), 4..0x800, bytes.len() - 0x1400..bytes.len()][round % 3].clone();
        for _ in 0..8 {
            let at = region.start + random(region.len() - 8);
            damaged[at..at + [1, 8][random(2)]].fill([0, 0xff, random(256) as u8][random(3)]);
        }
        fs::write(&app, damaged).unwrap();
        let names = Finder::new().name_offsets(&Wanted::new(&app), 0..0, &offsets, everything());
        answered += names.map_or(0, |names| usize::from(names.places.len() == offsets.len()));
    }
    assert!(answered > 100, "{answered}");
}

#[test]
fn endless_inlining_does_not_exhaust_the_stack() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let library = dir.compile("gcc", "report/nested.s", &["-shared", "-nostdlib"]);
    let offsets = offsets(
        &fs::read(&library).unwrap(),
        &addresses_in(&library, "nested"),
    );
    let names = Finder::new()
        .name_offsets(&Wanted::new(&library), 0..0, &offsets, everything())
        .unwrap();
    assert_eq!(
        (stack(&names.places[0]).as_str(), names.bad_dwarf),
        ("nested", true)
    );
}

#[test]
fn a_vmlinux_names_a_kernel_that_kaslr_has_moved() {
    require!(Need::Tool("g++"));
    const SLIDE: u64 = 0xffff_ffff_9a00_0000;
    let dir = Scratch::new();
    // Any ELF file will stand in for the image, with any of its symbols as the anchor.
    let (image, addresses) = cpp_program(&dir);
    dir.write("root/boot/vmlinux-1.2.3", fs::read(&image).unwrap());
    let mut kernel = RecordedKernel::default();
    kernel.release = Some("1.2.3".into());
    kernel.anchor = Some(("_fini".into(), SLIDE + symbol_address(&image, "_fini")));
    let finder = Finder::new().with_symfs(dir.join("root"));
    let moved: Vec<_> = addresses.iter().map(|address| address + SLIDE).collect();
    let mut name_as = |id| {
        kernel.build_id = id;
        KernelNames::new(&finder, &kernel)
            .unwrap()
            .name_kernel(&moved, everything())
    };
    assert_eq!(
        name_as(Some(id_of(&image))),
        Ok(places(&Finder::new(), &image, &addresses))
    );
    assert_eq!(
        name_as(BuildId::new(&[1; 20])),
        Err(KernelMissing::OtherKernel)
    );
}

fn symbol_address(path: &Path, name: &str) -> u64 {
    let bytes = fs::read(path).unwrap();
    object::File::parse(&*bytes)
        .unwrap()
        .symbol_by_name(name)
        .unwrap()
        .address()
}
