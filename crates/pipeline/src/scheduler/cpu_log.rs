//! What has recently run on one CPU.

use std::collections::VecDeque;
use std::ops::Range;

use prec_format::{CpuHolder, TaskName};

/// Seconds of a CPU that is not in a storm.
const MAX_TURNS: usize = 16_384;
/// A longer stretch is looked at in this many places, so that a long queue costs no more.
const MAX_VISITS: u64 = 64;

/// A task's time on the CPU, until the next one starts.
struct Turn {
    start: u64,
    pid: i32,
    name: TaskName,
}

#[derive(Default)]
pub(super) struct CpuLog {
    turns: VecDeque<Turn>,
    /// The first task to leave the CPU has had it since then.
    complete_since: u64,
    pub is_in_gap: bool,
}

impl CpuLog {
    /// Each task is a pid and a name. Only one that leaves is sure to have both right.
    pub fn switch(&mut self, time: u64, previous: (i32, TaskName), next: (i32, TaskName)) {
        let turn = |start, (pid, name)| Turn { start, pid, name };
        let start = self
            .turns
            .pop_back()
            .map_or(self.complete_since, |it| it.start);
        self.turns.extend([turn(start, previous), turn(time, next)]);
        if self.turns.len() > MAX_TURNS {
            self.turns.pop_front();
        }
    }

    /// Switches are missing from `time` on, or no longer are.
    pub fn mark_gap(&mut self, is_start: bool, time: u64) {
        self.turns.clear();
        (self.is_in_gap, self.complete_since) = (is_start, time);
    }

    /// Adds to `holders` the known part of that time.
    pub fn add_holders(&self, during: Range<u64>, holders: &mut Vec<CpuHolder>) {
        let Some(oldest) = self.turns.front().filter(|_| !self.is_in_gap) else {
            return;
        };
        let Range { start, end } = during.start.max(oldest.start)..during.end;
        if start >= end {
            return;
        }
        let index_at = |time| self.turns.partition_point(|it| it.start <= time).max(1) - 1;
        let mut add = |index: usize, time| {
            let Turn { pid, name, .. } = self.turns[index];
            let known = holders
                .iter()
                .position(|it| (it.pid, it.name) == (pid, name));
            let known = known.unwrap_or_else(|| {
                holders.push(CpuHolder::default());
                holders.len() - 1
            });
            let holder = &mut holders[known];
            (holder.pid, holder.name, holder.time) = (pid, name, holder.time + time);
        };
        let (first, last) = (index_at(start), index_at(end - 1));
        if last.saturating_sub(first) as u64 >= MAX_VISITS {
            let step = (end - start) / MAX_VISITS;
            return (0..MAX_VISITS).for_each(|n| add(index_at(start + n * step + step / 2), step));
        }
        for index in first..=last {
            let until = self
                .turns
                .get(index + 1)
                .map_or(end, |it| it.start.min(end));
            add(
                index,
                until.saturating_sub(self.turns[index].start.max(start)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_is_divided_among_the_tasks_that_ran_in_it() {
        let [a, b] = [(1, TaskName::new(b"a")), (2, TaskName::new(b"b"))];
        let holders = |log: &CpuLog, during| {
            let mut holders = Vec::new();
            log.add_holders(during, &mut holders);
            Vec::from_iter(holders.iter().map(|it| (it.pid, it.time)))
        };
        let mut log = CpuLog::default();
        log.switch(100, a, (0, b.1));
        log.switch(130, b, a);
        assert_eq!(holders(&log, 90..150), [(1, 30), (2, 30)]);
        for start in (1000..101_000).step_by(100) {
            log.switch(start, a, b);
            log.switch(start + 25, b, a);
        }
        let of_b = holders(&log, 1000..101_000)
            .into_iter()
            .find(|it| it.0 == 2);
        assert!((20_000..30_000).contains(&of_b.unwrap().1));
        log.mark_gap(true, 200_000);
        assert_eq!(holders(&log, 0..300_000), []);
        log.mark_gap(false, 250_000);
        log.switch(260_000, b, a);
        assert_eq!(holders(&log, 0..260_000), [(2, 10_000)]);
    }
}
