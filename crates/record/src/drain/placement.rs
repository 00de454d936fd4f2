//! Keeping a drain off the CPUs that have a storm of switches.
//!
//! A real-time thread wakes where it last ran, whatever runs there. In a storm the drain has much to
//! copy, and would take that time from the very threads whose waits it measures.

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

pub(super) struct Placement {
    /// A thread that is never moved. It shows a `taskset` to the very CPUs that the drain is on.
    witness: Pid,
    avoided: Vec<u32>,
    /// The affinity from before the storm.
    allowed: CpuSet,
    /// The drain's and the witness's affinity after the last move. A change is the user's doing.
    placed: Option<[CpuSet; 2]>,
}

impl Placement {
    pub fn new(witness: Pid) -> Self {
        Self {
            witness,
            avoided: Vec::new(),
            allowed: CpuSet::new(),
            placed: None,
        }
    }

    fn affinities(&self) -> [CpuSet; 2] {
        [None, Some(self.witness)].map(|it| sched_getaffinity(it).unwrap_or_default())
    }

    /// Moves the calling thread away from `stormy`, unless that leaves it no CPU.
    pub fn avoid(&mut self, stormy: Vec<u32>) {
        if stormy == self.avoided {
            return;
        }
        let [own, witness] = self.affinities();
        let is_users = |[was, witness_was]: [CpuSet; 2]| {
            own != was || (witness != witness_was && witness == own)
        };
        if self.placed.is_none_or(is_users) {
            self.allowed = own;
        }
        let mut calm = self.allowed;
        let cpus = stormy.iter().map(|&it| it as usize);
        cpus.filter(|&it| it < CpuSet::MAX_CPU)
            .for_each(|it| calm.unset(it));
        // The kernel refuses a set with no usable CPU.
        let _ = sched_setaffinity(None, &calm).or_else(|_| sched_setaffinity(None, &self.allowed));
        (self.avoided, self.placed) = (stormy, Some(self.affinities()));
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_storm_is_avoided_while_another_cpu_is_left() {
        let affinity = || {
            let set = sched_getaffinity(None).unwrap();
            let cpus = (0..CpuSet::MAX_CPU).filter(|&it| set.is_set(it));
            cpus.map(|it| it as u32).collect::<Vec<_>>()
        };
        let mut witness = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (all, pid) = (affinity(), Pid::from_child(&witness));
        let (whole, mut placement) = (sched_getaffinity(None).unwrap(), Placement::new(pid));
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

        sched_setaffinity(None, &whole).unwrap();
        placement.avoid(all[..all.len() - 1].into());
        sched_setaffinity(Some(pid), &chosen).unwrap();
        placement.avoid(Vec::new());
        assert_eq!(affinity(), [last], "also one to where the drain already is");

        sched_setaffinity(None, &whole).unwrap();
        placement.avoid(vec![last]);
        sched_setaffinity(Some(pid), &whole).unwrap();
        placement.avoid(Vec::new());
        assert_eq!(affinity(), all, "but not one of the witness alone");
        witness.wait().unwrap();
    }
}
