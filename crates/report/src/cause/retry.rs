//! Waits for a lock that time out and go on.
//!
//! PostgreSQL wakes up to look for a deadlock, and Java's monitors and Python's GIL to look again.
//! The timer is then not what the thread waits for: that is whoever ends the last of those waits.

use super::history::{Ending, Spot, WakerId};
use super::waker::{Waker, WakerKind};
use crate::intern::Interner;
use crate::profile::{Entry, Profile, State};
use crate::wait_kind::WaitKind;
use crate::wait_stack::split_frames;

pub(super) struct Retries {
    /// By spot. Waits for a lock have the same number if the program's own frames are the same.
    places: Vec<Option<u32>>,
    /// By waker.
    is_timer: Vec<bool>,
}

impl Retries {
    pub fn new(profile: &Profile, spots: &[Entry], wakers: &[Waker]) -> Self {
        let mut places = Interner::default();
        let place = |spot: &Entry| {
            (spot.state == State::Waiting(WaitKind::Lock)).then(|| {
                let frames: Vec<_> = profile.frames(spot.stack).collect();
                let own = split_frames(&profile.code, &frames).2.iter();
                places.intern(Vec::from_iter(own.map(|it| it.function)))
            })
        };
        let is_timer = |it: &Waker| matches!(it.kind, WakerKind::Interrupt("timer" | "interrupt"));
        Self {
            places: spots.iter().map(place).collect(),
            is_timer: wakers.iter().map(is_timer).collect(),
        }
    }

    /// Whether a wait at `spot` that `waker` ended went on as the one at `last`.
    pub fn goes_on(&self, (spot, waker): (Spot, WakerId), last: Spot) -> bool {
        let [place, last] = [spot, last].map(|it| self.places[it.0 as usize]);
        self.is_timer[waker.0 as usize] && place.is_some() && place == last
    }

    /// The one of the two that a wait counts for.
    pub fn decisive(&self, own: Ending, last: Ending) -> Ending {
        match self.goes_on((own.spot, own.waker), last.spot) {
            true => last,
            false => own,
        }
    }
}
