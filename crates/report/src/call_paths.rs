//! Puts a profile's stacks into a call tree. Callers that stacks share are looked up once.

use crate::intern::{PathId, Paths};
use crate::profile::{Frame, Profile};
use crate::query::Stack;

pub(crate) struct CallPaths {
    pub(crate) paths: Paths,
    /// For each of the profile's stacks: the root that it was last put under, and its path there.
    known: Vec<Option<(PathId, PathId)>>,
}

impl CallPaths {
    pub(crate) fn new(profile: &Profile, capacity: usize) -> Self {
        Self {
            paths: Paths::with_capacity(capacity),
            known: vec![None; profile.stacks.all().len()],
        }
    }

    /// The path of the whole of `stack` under `root`. `label` numbers a frame.
    pub(crate) fn push(
        &mut self,
        root: PathId,
        stack: Stack<'_>,
        mut label: impl FnMut(Frame) -> u32,
    ) -> PathId {
        let (profile, mut at) = (stack.profile, stack.entry.stack);
        let mut unknown = Vec::new();
        let mut path = loop {
            match (self.known[at.index()], profile.stacks.split(at)) {
                (Some((under, path)), _) if under == root => break path,
                (_, None) => break root,
                (_, Some((callers, location))) => {
                    unknown.push((at, location));
                    at = callers;
                }
            }
        };
        for (at, location) in unknown.into_iter().rev() {
            for &frame in &profile.code.locations[location as usize].frames {
                path = self.paths.push(path, label(frame));
            }
            self.known[at.index()] = Some((root, path));
        }
        path
    }
}
