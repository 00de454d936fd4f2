//! What the BPF program is told, given the walks of its samples.

use std::ops::Range;
use std::sync::Mutex;

use super::machine::MS;
use crate::Live;
use crate::deep::planner::Planner;
use crate::walk::Extent;

const TID: i32 = 7;
const KERNEL_TID: u32 = 7007;
const TOP: u64 = 0x7f00_0000_0000;
const KIB: u64 = 1024;

/// The ranges, and the limit of the guess.
type Plan = (Vec<Range<u64>>, Option<u64>);

/// Every plan so far.
#[derive(Default)]
struct Program(Mutex<Vec<Plan>>);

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

    fn max_guess(&self) -> Option<u64> {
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

    fn plan_extensions(&self, kernel_tid: u32, ranges: &[Range<u64>], max_guess: Option<u64>) {
        assert_eq!(kernel_tid, KERNEL_TID);
        assert!(ranges.iter().flat_map(|it| [it.start, it.end]).is_sorted());
        self.0.lock().unwrap().push((ranges.to_vec(), max_guess));
    }

    fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
}

fn start() -> (Planner, Program) {
    let mut planner = Planner::default();
    planner.add_thread(TID, Some(KERNEL_TID));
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
    assert!(program.max_guess().is_none() && !program.copies(TOP));
}

#[test]
fn a_thread_with_many_shallow_stacks_gets_only_as_much_as_its_deep_ones_need() {
    let (mut planner, program) = start();
    for step in 0..10 {
        planner.wasted(TID, step * MS, Some(TOP + step * 128 * KIB), &program);
    }
    assert!(program.max_guess() == Some(0) && !program.copies(TOP));
    // Go's step from a system stack to a goroutine's is none that a guess could follow.
    planner.missed(TID, 90 * MS, TOP, TOP / 2, &program);
    assert_eq!(program.max_guess(), Some(0));
    planner.missed(TID, 100 * MS, TOP, TOP + KIB, &program);
    assert_eq!(program.max_guess(), Some(64 * KIB));
    planner.missed(TID, 200 * MS, TOP, TOP + 64 * KIB, &program);
    planner.wasted(TID, 300 * MS, Some(TOP), &program);
    assert_eq!(program.max_guess(), Some(160 * KIB));
    planner.wasted(TID, 20_000 * MS, Some(TOP), &program);
    assert_eq!(program.max_guess(), Some(0));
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
        [1200, 1033, 500, 8, 0].map(copied),
        [true, true, false, true, true]
    );
    planner.missed(TID, 3 * MS, TOP - 1060 * KIB, TOP - 500 * KIB, &program);
    assert_eq!([600, 500, 400].map(copied), [false, true, false]);
}
