//! Says what a profile holds and how complete it is.

use prec_format::StackEnd;
use prec_util::human::{counted, duration, percent};
use rustc_hash::FxHashSet;

use crate::View;
use crate::profile::{Entry, Profile, State, Unit};

impl Profile {
    /// One line on what the weights are, their total, and what share of that is estimated.
    pub fn headline(&self) -> String {
        let total = self.unit.phrase(self.weight_of(|_| true));
        let what = match self.view {
            View::Cpu if self.unit == Unit::Samples => format!("{total} of {}", self.about.event),
            View::Cpu => {
                let samples = self.entries.iter().map(|entry| entry.totals.count).sum();
                format!(
                    "{total} of {} in {}",
                    self.about.event,
                    counted(samples, "sample")
                )
            }
            View::OffCpu => format!("{total} off the CPU"),
            View::Wall => format!(
                "{total} of thread time ({} running, {} waiting)",
                duration(self.weight_of(|entry| !entry.is_waiting())),
                duration(self.weight_of(Entry::is_waiting)),
            ),
        };
        let threads = self
            .entries
            .iter()
            .map(|entry| &self.threads[entry.thread as usize]);
        let (pids, tids): (FxHashSet<_>, FxHashSet<_>) = threads.map(|t| (t.pid, t.tid)).unzip();
        let span = match self.about.duration {
            0 => String::new(),
            length => format!(" over {}", duration(length)),
        };
        let threads = counted(tids.len() as u64, "thread");
        let estimated = match (self.view, self.estimated()) {
            (View::Cpu, 0) => String::new(),
            (_, part) => format!(", {} estimated", percent(part, self.weight_of(|_| true))),
        };
        format!(
            "{what}{span}, {threads} in {}{estimated}",
            counted(pids.len() as u64, "process")
        )
    }

    /// One line on how many stacks are whole, cut and inferred.
    pub fn completeness(&self) -> String {
        if !self.about.has_stacks {
            return "none were recorded, only the sampled addresses".into();
        }
        let total = self.weight_of(|entry| entry.state != State::NotSampled);
        let mut parts = Vec::new();
        let mut say = |what: &str, keep: &dyn Fn(&Entry) -> bool| {
            let weight = self.weight_of(|entry| entry.state != State::NotSampled && keep(entry));
            parts.extend((weight > 0).then(|| format!("{} {what}", percent(weight, total))));
        };
        say("whole", &|entry| {
            entry.note.is_some() && entry.cut().is_none()
        });
        for &end in StackEnd::ALL {
            let what = match end {
                StackEnd::NotTaken => "unknown".to_owned(),
                _ => format!("cut ({})", end.describe()),
            };
            say(&what, &|entry| entry.cut() == Some(end));
        }
        say(
            "as the kernel walked them, which may be short without frame pointers",
            &|entry| entry.note.is_none(),
        );
        say(
            "with inferred frames (see --mark-inferred)",
            &Entry::is_inferred,
        );
        if parts.is_empty() {
            "none".into()
        } else {
            parts.join(", ")
        }
    }

    /// The share of the stacks that have inferred frames, if any have.
    pub(crate) fn inferred_share(&self) -> Option<String> {
        let total = self.weight_of(|entry| entry.state != State::NotSampled);
        let inferred = self.weight_of(Entry::is_inferred);
        (inferred > 0).then(|| percent(inferred, total))
    }

    /// The share of the weight that is estimated, if any is.
    pub(crate) fn estimated_share(&self) -> Option<String> {
        let estimated = self.estimated();
        (estimated > 0).then(|| percent(estimated, self.weight_of(|_| true)))
    }

    /// What is missing or doubtful, each with the way to mend it.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The recorded command, or else what the profile is of.
    pub(crate) fn title(&self) -> &str {
        self.about.command.as_deref().unwrap_or(&self.about.event)
    }
}
