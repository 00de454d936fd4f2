//! Says what a profile holds and how complete it is.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use prec_format::StackEnd;
use prec_symbols::names::escape_control_chars;
use prec_util::human::{counted, duration, percent};
use rustc_hash::FxHashSet;

use crate::View;
use crate::fit::truncate;
use crate::profile::{Profile, State, Unit};
use crate::query::Query;

/// All that heads a report, as text.
#[derive(Debug)]
pub(crate) struct Summary {
    /// What the user calls the recording, in a comparison.
    pub name: String,
    pub command: Option<String>,
    pub machine: Option<String>,
    /// With the offset of this machine's zone.
    pub date: Option<String>,
    /// What relative times count from, in milliseconds since 1970, as if that zone were UTC.
    pub began: Option<f64>,
    pub headline: String,
    pub stacks: String,
    pub notes: Vec<String>,
    pub is_incomplete: bool,
}

impl Summary {
    /// Such as `old.data: ./app, on box, Linux 6.1, x86_64, at 2026-01-31 12:00:00 +00:00`.
    pub fn origin(&self) -> String {
        let parts = [
            ("", self.command.as_ref().map(|it| truncate(it, 60))),
            ("on ", self.machine.clone()),
            ("at ", self.date.clone()),
        ];
        let parts = parts
            .into_iter()
            .filter_map(|(word, text)| Some(word.to_owned() + &text?));
        let parts = [self.name.clone(), Vec::from_iter(parts).join(", ")];
        Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join(": ")
    }
}

impl Profile {
    pub(crate) fn summary(&self, name: String) -> Summary {
        let about = &self.metadata;
        let zero = about
            .wall_clock
            .map(|it| i128::from(it) + i128::from(about.zero) - i128::from(about.origin));
        let time = zero.and_then(|it| Timestamp::from_nanosecond(it).ok());
        let time = time.map(|it| it.to_zoned_datetime(TimeZone::system()));
        let local = zero
            .zip(time.as_ref())
            .map(|(zero, it)| zero as f64 / 1e6 + 1e3 * f64::from(it.offset().seconds()));
        Summary {
            name: escape_control_chars(name.as_bytes()),
            command: about.command.clone(),
            machine: about.machine.clone(),
            date: time.map(|it| it.strftime("%F %T %:z").to_string()),
            began: local,
            headline: self.headline(),
            stacks: self.completeness(),
            notes: self.notes.clone(),
            is_incomplete: about.is_incomplete,
        }
    }

    /// One line on what the weights are, their total, and what share of that is estimated.
    pub fn headline(&self) -> String {
        let all = self.query();
        let weight = all.weight();
        let total = self.unit.phrase(weight.total);
        let what = match self.view {
            View::Cpu if self.unit == Unit::Samples => {
                format!("{total} of {}", self.metadata.event)
            }
            View::Cpu => format!(
                "{total} of {} in {}",
                self.metadata.event,
                counted(all.totals().count, "sample")
            ),
            View::OffCpu | View::Stalls => format!("{total} off the CPU"),
            View::Wakers => format!("{total} blocked"),
            View::KernelLocks => format!(
                "{total} in {} for kernel locks",
                counted(all.totals().count, "wait")
            ),
            View::CriticalPath => format!(
                "{total} of critical path ({} running, {} waiting)",
                duration(weight.total - weight.waiting),
                duration(weight.waiting),
            ),
            View::Wall => format!(
                "{total} of thread time ({} running, {} waiting)",
                duration(all.filter(|stack| !stack.is_waiting()).weight().total),
                duration(weight.waiting),
            ),
        };
        let (pids, tids): (FxHashSet<_>, FxHashSet<_>) =
            all.stacks().map(|stack| (stack.pid(), stack.tid())).unzip();
        let span = match self.metadata.duration {
            0 => String::new(),
            length => format!(" over {}", duration(length)),
        };
        let threads = counted(tids.len() as u64, "thread");
        let estimated = match (self.view, weight.estimated) {
            (View::Cpu, 0) => String::new(),
            (_, part) => format!(", {} estimated", percent(part, weight.total)),
        };
        format!(
            "{what}{span}, {threads} in {}{estimated}",
            counted(pids.len() as u64, "process")
        )
    }

    /// One line on how many stacks are whole, cut and inferred.
    pub fn completeness(&self) -> String {
        if !self.metadata.has_stacks {
            return "none were recorded, only the sampled addresses".into();
        }
        let sampled = self.sampled();
        let weight = sampled.weight();
        let mut parts = Vec::new();
        let mut add = |part: u64, what: &str| {
            parts.extend((part > 0).then(|| format!("{} {what}", percent(part, weight.total))));
        };
        let whole = sampled.filter(|stack| stack.is_whole());
        add(whole.weight().total, "whole");
        for (end, stacks) in sampled.group_by(|stack| stack.cut()) {
            let what = match end {
                None => continue,
                Some(StackEnd::NotTaken) => "unknown".to_owned(),
                Some(end) => format!("cut ({})", end.describe()),
            };
            add(stacks.weight().total, &what);
        }
        let by_kernel = sampled.filter(|stack| !stack.is_whole() && stack.cut().is_none());
        add(
            by_kernel.weight().total,
            "as the kernel walked them, which may be short without frame pointers",
        );
        add(
            weight.inferred,
            "with inferred frames (see --mark-inferred)",
        );
        if parts.is_empty() {
            "none".into()
        } else {
            parts.join(", ")
        }
    }

    /// The share of the stacks that have inferred frames, if any have.
    pub(crate) fn inferred_share(&self) -> Option<String> {
        let weight = self.sampled().weight();
        (weight.inferred > 0).then(|| percent(weight.inferred, weight.total))
    }

    /// The share of the weight that is estimated, if any is.
    pub(crate) fn estimated_share(&self) -> Option<String> {
        let weight = self.query().weight();
        (weight.estimated > 0).then(|| percent(weight.estimated, weight.total))
    }

    /// What shares of stacks are taken of. Time without samples says nothing about unwinding.
    fn sampled(&self) -> Query<'_> {
        self.query()
            .filter(|stack| stack.state() != State::NotSampled)
    }

    /// What is missing or doubtful, each with how to fix it.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The recorded command, or else what the profile is of.
    pub(crate) fn title(&self) -> &str {
        self.metadata
            .command
            .as_deref()
            .unwrap_or(&self.metadata.event)
    }
}
