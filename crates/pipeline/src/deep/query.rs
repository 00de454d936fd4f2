//! A sample whose walk needs more than its dump, and what can be made of it.

use prec_format::{Attr, EventRole, Sample, StackNote};
use prec_unwind::Window;

use super::reading::Reading;
use crate::walk::{Beyond, Job, Outcome, Run, Walker};

pub(super) struct Query<'a> {
    pub run: Run<'a>,
    pub attr: &'a Attr,
    pub role: EventRole,
    pub sample: Sample<'a>,
    pub job: &'a Job,
    /// The first address that the dump lacks and the walk needs.
    pub wanted: u64,
    /// How many frames the dump gave.
    pub known_frames: usize,
}

impl Query<'_> {
    /// Whether the sample brings the stack of a wait.
    pub fn is_wait(&self) -> bool {
        self.role.is_wait_source()
    }

    pub fn walk(&self, walker: &mut Walker, reading: &Reading) -> Walk {
        self.walk_beyond(
            walker,
            Beyond::Later(&reading.windows().collect::<Vec<_>>()),
        )
    }

    /// The walk if the thread has not run between the sample and the reading of `windows`.
    pub fn walk_still(&self, walker: &mut Walker, windows: &[Window<'_>]) -> Walk {
        self.walk_beyond(walker, Beyond::Unchanged(windows))
    }

    pub fn walk_beyond(&self, walker: &mut Walker, beyond: Beyond<'_>) -> Walk {
        let outcome = walker.walk(self.run, self.attr, &self.sample, self.job, beyond);
        Walk {
            frames: walker.frames.split_off(outcome.frames.start),
            outcome,
        }
    }
}

/// A walk that owns its frames.
pub(crate) struct Walk {
    pub outcome: Outcome,
    pub frames: Vec<u64>,
}

impl Walk {
    pub fn note(&self) -> StackNote {
        self.outcome.note
    }

    /// Whether more stack bytes could add nothing.
    pub fn is_complete(&self) -> bool {
        use prec_format::StackEnd::{Root, TooDeep};
        matches!(self.note().end, Root | TooDeep)
    }
}
