//! Keeping a drain off the CPUs that have a storm of switches.
//!
//! A real-time thread wakes where it last ran, whatever runs there. In a storm the drain has much to
//! copy, and would take that time from the very threads whose waits it measures.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Default)]
pub(super) struct Placement {
    avoided: Vec<u32>,
    /// The affinity from before the storm.
    allowed: CpuSet,
    /// The affinity after the last move. Any other is the user's doing.
    placed: Option<CpuSet>,
}

impl Placement {
    /// Moves the calling thread away from `stormy`, unless that leaves it no CPU.
    pub fn avoid(&mut self, stormy: Vec<u32>) {
        if stormy == self.avoided {
            return;
        }
        let current = sched_getaffinity(None).unwrap_or_default();
        if self.placed != Some(current) {
            self.allowed = current;
        }
        let mut calm = self.allowed;
        let cpus = stormy.iter().map(|&it| it as usize);
        cpus.filter(|&it| it < CpuSet::MAX_CPU)
            .for_each(|it| calm.unset(it));
        // The kernel refuses a set with no usable CPU.
        let _ = sched_setaffinity(None, &calm).or_else(|_| sched_setaffinity(None, &self.allowed));
        (self.avoided, self.placed) = (stormy, sched_getaffinity(None).ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_is_avoided_while_another_cpu_is_left() {
        let affinity = || {
            let set = sched_getaffinity(None).unwrap();
            let cpus = (0..CpuSet::MAX_CPU).filter(|&it| set.is_set(it));
            cpus.map(|it| it as u32).collect::<Vec<_>>()
        };
        let (all, mut placement) = (affinity(), Placement::default());
        placement.avoid(vec![all[0], 99_999]);
        assert_eq!(affinity(), all[usize::from(all.len() > 1)..]);
        placement.avoid(all.clone());
        assert_eq!(affinity(), all);
        placement.avoid(all[1..].into());
        assert_eq!(affinity(), all[..1]);
        placement.avoid(Vec::new());
        assert_eq!(affinity(), all);

        placement.avoid(all[1..].into());
        let (mut chosen, last) = (CpuSet::new(), all[all.len() - 1]);
        chosen.set(last as usize);
        sched_setaffinity(None, &chosen).unwrap();
        placement.avoid(Vec::new());
        assert_eq!(affinity(), [last], "a taskset during a storm holds");
    }
}
