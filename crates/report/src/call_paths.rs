//! Puts a profile's stacks into a call tree. Callers that stacks share are looked up once.

use crate::abridge::MaxDepth;
use crate::intern::{PathId, Paths};
use crate::profile::{Frame, Profile};
use crate::query::Stack;

pub(crate) struct CallPaths {
    pub(crate) paths: Paths,
    max_depth: MaxDepth,
    depths: Vec<u32>,
    /// For each of the profile's stacks: the root that it was last put under, and its path there.
    known: Vec<Option<(PathId, PathId)>>,
}

impl CallPaths {
    pub(crate) fn new(profile: &Profile, max_depth: MaxDepth, max_nodes: usize) -> Self {
        let depths = profile.depths();
        Self {
            paths: Paths::with_capacity(profile.estimated_tree_nodes().min(max_nodes)),
            max_depth,
            known: vec![None; depths.len()],
            depths,
        }
    }

    /// The path of `stack` under `root`. `label` numbers a frame, or the gap in an abridged stack.
    pub(crate) fn push(
        &mut self,
        root: PathId,
        stack: Stack<'_>,
        mut label: impl FnMut(Option<Frame>) -> u32,
    ) -> PathId {
        let (profile, mut at) = (stack.profile, stack.entry.stack);
        if self.max_depth.abridges(self.depths[at.index()]) {
            let frames = self.max_depth.frames(stack).into_iter();
            return frames.fold(root, |path, frame| self.paths.push(path, label(frame)));
        }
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
                path = self.paths.push(path, label(Some(frame)));
            }
            self.known[at.index()] = Some((root, path));
        }
        path
    }
}
