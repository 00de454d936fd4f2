//! What a large binary costs in memory, by the kernel's count of the pages that are mapped.

use std::fs;
use std::io::Write;

use prec_symbols::{Cache, Finder, Wanted};
use prec_testkit::{Need, Scratch, require};

#[test]
fn keeping_a_copy_of_a_binary_does_not_make_it_resident() {
    require!(Need::Tool("gcc"));
    let dir = Scratch::new();
    let path = dir.compile("gcc", "faults/spin.c", &["-Wl,--build-id"]);
    let mut file = fs::File::options().append(true).open(&path).unwrap();
    file.write_all(&vec![7; 40 << 20]).unwrap();
    let binary = Finder::new().find(&Wanted::new(&path)).unwrap();
    let copy = Cache::new(dir.join("cache")).store(&path, &binary).unwrap();
    assert!(fs::read(copy).unwrap() == fs::read(&path).unwrap());

    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let (_, mapping) = maps.split_once(path.to_str().unwrap()).unwrap();
    let (_, resident) = mapping.split_once("Rss:").unwrap();
    let kib: u64 = resident.split_whitespace().next().unwrap().parse().unwrap();
    assert!(kib < 8 << 10, "{kib} KiB");
}
