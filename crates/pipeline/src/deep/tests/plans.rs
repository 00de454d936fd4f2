//! What the BPF program is told, given the walks of its samples.

use std::ops::Range;
use std::sync::Mutex;

use super::machine::MS;
use crate::Live;
use crate::deep::planner::{Extent, Planner};

const TID: i32 = 7;
const KERNEL_TID: u32 = 7007;
const TOP: u64 = 0x7f00_0000_0000;
const KIB: u64 = 1024;

/// Every plan so far: its ranges, and whether it guesses.
#[derive(Default)]
struct Program(Mutex<Vec<(Vec<Range<u64>>, bool)>>);

impl Program {
    fn copies(&self, address: u64) -> bool {
        let plans = self.0.lock().unwrap();
        plans
            .last()
            .unwrap()
            .0
            .iter()
            .any(|it| it.contains(&address))
    }

    fn guesses(&self) -> bool {
        self.0.lock().unwrap().last().unwrap().1
    }

    fn plans(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

impl Live for Program {
    fn now(&self) -> u64 {
        0
    }

    fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn plan_extensions(&self, kernel_tid: u32, ranges: &[Range<u64>], guesses: bool) {
        assert_eq!(kernel_tid, KERNEL_TID);
        assert!(ranges.iter().flat_map(|it| [it.start, it.end]).is_sorted());
        self.0.lock().unwrap().push((ranges.to_vec(), guesses));
    }

    fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
}

fn start() -> (Planner, Program) {
    let mut planner = Planner::default();
    planner.introduce(TID, Some(KERNEL_TID));
    (planner, Program::default())
}

#[test]
fn a_stack_that_other_memory_follows_is_copied_only_to_its_top() {
    let (mut planner, program) = start();
    (0..100).for_each(|time| planner.wasted(TID, time * MS, Some(TOP), &program));
    assert_eq!(program.plans(), 1);
    assert!(program.copies(TOP - 4096 * KIB) && program.copies(TOP));
    assert!(!program.copies(TOP + 32 * KIB));

    planner.forget(TID, &program);
    assert!(program.guesses() && !program.copies(TOP));
}

#[test]
fn a_thread_with_many_shallow_stacks_gets_no_copies_until_it_has_long_lacked_one() {
    let (mut planner, program) = start();
    for step in 0..10 {
        planner.wasted(TID, step * MS, Some(TOP + step * 128 * KIB), &program);
    }
    assert!(!program.guesses() && !program.copies(TOP));
    planner.missed(TID, 100 * MS, TOP, &program);
    assert!(!program.guesses());
    planner.missed(TID, 1100 * MS, TOP, &program);
    assert!(program.guesses());
}

#[test]
fn a_huge_frame_is_skipped_until_a_walk_needs_its_middle() {
    let (mut planner, program) = start();
    let extent = |size| Extent {
        stack: TOP - size - 100 * KIB..TOP,
        large_frames: Vec::from_iter(Some(TOP - size - 8 * KIB..TOP - 8 * KIB)),
    };
    let (small, huge) = (extent(128 * KIB), extent(1024 * KIB));
    planner.needed(TID, MS, small.stack.start + 64 * KIB, &small, &program);
    assert!(
        program.copies(TOP - 64 * KIB),
        "a short stack is copied whole"
    );

    planner.needed(TID, 2 * MS, huge.stack.start + 64 * KIB, &huge, &program);
    let copied = |kib: u64| program.copies(TOP - kib * KIB);
    assert_eq!(
        [1200, 1033, 500, 9, 0].map(copied),
        [true, true, false, true, true]
    );
    planner.missed(TID, 3 * MS, TOP - 500 * KIB, &program);
    assert_eq!([600, 500, 400].map(copied), [false, true, false]);
}
