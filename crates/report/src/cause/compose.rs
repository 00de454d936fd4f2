//! Making one stack of several threads' stacks, with pseudo-frames between them.

use prec_format::{StackEnd, StackNote};
use rustc_hash::FxHashMap;

use super::waker::{Waker, WakerKind};
use crate::GroupBy;
use crate::intern::PathId;
use crate::label::Label;
use crate::profile::{Binary, BinaryKind, Entry, Frame, Function, Location, Profile};

/// A stack so far.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Composed {
    pub stack: PathId,
    /// Its first cut, and whether any part is inferred.
    pub note: StackNote,
}

impl Composed {
    pub const EMPTY: Self = Self {
        stack: PathId::EMPTY,
        note: StackNote::new(StackEnd::Root),
    };
}

/// The location of a pseudo-frame.
#[derive(Clone, Copy)]
pub(super) struct Marker(u32);

pub(super) struct Composer<'a> {
    pub profile: &'a mut Profile,
    group_by: GroupBy,
    binary: u32,
    markers: FxHashMap<String, Marker>,
    appended: FxHashMap<(PathId, PathId, Option<StackEnd>), PathId>,
}

impl<'a> Composer<'a> {
    pub fn new(profile: &'a mut Profile, group_by: GroupBy) -> Self {
        profile.code.binaries.push(Binary {
            path: String::new(),
            build_id: None,
            kind: BinaryKind::Marker,
        });
        Self {
            binary: profile.code.binaries.len() as u32 - 1,
            profile,
            group_by,
            markers: FxHashMap::default(),
            appended: FxHashMap::default(),
        }
    }

    pub fn marker(&mut self, text: &str) -> Marker {
        if let Some(&marker) = self.markers.get(text) {
            return marker;
        }
        let code = &mut self.profile.code;
        let function = code.functions.intern(Function {
            name: text.into(),
            is_named: true,
            binary: self.binary,
        });
        let marker = Marker(code.locations.len() as u32);
        code.locations.push(Location {
            offset: 0,
            frames: vec![Frame::of(function)],
        });
        self.markers.insert(text.into(), marker);
        marker
    }

    /// Such as `[woken by NAME]`.
    pub fn thread_marker(&mut self, verb: &str, thread: u32) -> Marker {
        let thread = &self.profile.threads[thread as usize];
        let name = Label::group(thread, self.group_by).map_or(thread.name.clone(), |it| it.text);
        self.marker(&format!("[{verb} by {name}]"))
    }

    pub fn waker_marker(&mut self, waker: &Waker) -> Marker {
        let name = waker.name(self.profile).to_owned();
        match waker.kind {
            WakerKind::Unknown | WakerKind::Unfinished => self.marker(&name),
            WakerKind::Interrupt(_) => self.marker(&format!("[woken by {name}]")),
            WakerKind::Thread | WakerKind::Outsider => self.thread_marker("woken", waker.at.thread),
            WakerKind::Killer => self.thread_marker("killed", waker.at.thread),
            WakerKind::Signaller => self.thread_marker("signalled", waker.at.thread),
        }
    }

    pub fn push(&mut self, mut composed: Composed, marker: Marker) -> Composed {
        composed.stack = self.profile.stacks.push(composed.stack, marker.0);
        composed
    }

    pub fn push_text(&mut self, composed: Composed, text: &str) -> Composed {
        let marker = self.marker(text);
        self.push(composed, marker)
    }

    /// Adds the frames of `entry`, after a pseudo-frame if they lack their root.
    pub fn append(&mut self, mut composed: Composed, entry: &Entry) -> Composed {
        let cut = entry.cut();
        composed.note.inferred |= entry.note.is_some_and(|it| it.inferred);
        if composed.note.end == StackEnd::Root {
            composed.note.end = cut.unwrap_or(StackEnd::Root);
        }
        let key = (composed.stack, entry.stack, cut);
        if let Some(&stack) = self.appended.get(&key) {
            return Composed { stack, ..composed };
        }
        if let Some(end) = cut {
            composed = self.push_text(composed, &Label::of_cut(end));
        }
        let stacks = &mut self.profile.stacks;
        let locations: Vec<_> = stacks.backwards(entry.stack).collect();
        composed.stack =
            (locations.into_iter().rev()).fold(composed.stack, |it, at| stacks.push(it, at));
        self.appended.insert(key, composed.stack);
        composed
    }

    /// Adds all that is known of the moment of a wake-up.
    pub fn append_waker(&mut self, composed: Composed, waker: &Waker) -> Composed {
        let marker = self.waker_marker(waker);
        let (mut composed, mut at) = (self.push(composed, marker), waker.at.clone());
        composed.note.inferred |= waker.is_inferred;
        if matches!(waker.kind, WakerKind::Killer | WakerKind::Signaller) {
            return composed;
        }
        if waker.kind == WakerKind::Outsider {
            composed = self.push_text(composed, NOT_RECORDED);
            at.note
                .iter_mut()
                .for_each(|it| it.end = StackEnd::NoUserStack);
        }
        self.append(composed, &at)
    }
}

pub(super) const NOT_RECORDED: &str = "[not recorded]";
