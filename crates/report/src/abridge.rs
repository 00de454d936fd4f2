//! Leaves out the middle of very deep stacks, where a call tree would be too large to hold or to view.

use prec_util::human::{number, percent};
use rustc_hash::FxHashSet;

use crate::call_paths::CallPaths;
use crate::intern::{Interner, PathId};
use crate::profile::{Frame, Profile};
use crate::query::Stack;

/// The depths that are tried. Stacks without runaway recursion stay below the last as a rule.
const DEPTHS: [usize; 3] = [1024, 512, 256];

/// The most frames to keep of a stack: half from each end.
pub(crate) struct MaxDepth {
    limit: usize,
    /// Of each of the profile's stacks.
    depths: Vec<u32>,
}

impl MaxDepth {
    const NO_LIMIT: usize = usize::MAX;

    /// The greatest depth at which the call tree has at most `max_nodes`, or else the smallest of
    /// [`DEPTHS`]. `root` numbers the subtree that a stack goes into.
    pub(crate) fn to_fit(
        profile: &Profile,
        max_nodes: usize,
        root: impl Fn(Stack<'_>) -> u32,
    ) -> Self {
        let all = profile.query();
        let mut max = Self {
            limit: Self::NO_LIMIT,
            depths: profile.depths(),
        };
        let depths = all.stacks().map(|stack| max.depth_of(stack));
        let (sum, deepest) = depths.fold((0, 0), |(sum, max), depth| (sum + depth, depth.max(max)));
        if sum <= max_nodes {
            return max;
        }
        let capacity = profile.estimated_tree_nodes().min(max_nodes);
        let fits = |max: &Self| {
            let (mut labels, mut tree) = (Interner::default(), CallPaths::new(profile, capacity));
            let mut known = FxHashSet::default();
            all.stacks().all(|stack| {
                if known.insert((root(stack), stack.entry.stack)) {
                    let root = tree.paths.push(PathId::EMPTY, root(stack));
                    max.push(&mut tree, root, stack, |frame| labels.intern(frame));
                }
                tree.paths.all().len() <= max_nodes
            })
        };
        for smaller in DEPTHS.into_iter().filter(|&smaller| smaller < deepest) {
            if fits(&max) {
                break;
            }
            max.limit = smaller;
        }
        max
    }

    fn depth_of(&self, stack: Stack<'_>) -> usize {
        self.depths[stack.entry.stack.index()] as usize
    }

    fn abridges(&self, stack: Stack<'_>) -> bool {
        self.depth_of(stack) > self.limit
    }

    /// A stack's frames, the root first, with one `None` for all that are left out.
    pub(crate) fn frames(&self, stack: Stack<'_>) -> Vec<Option<Frame>> {
        let mut frames: Vec<_> = stack.raw_frames().map(Some).collect();
        frames.reverse();
        if self.abridges(stack) {
            frames.splice(self.limit / 2..frames.len() - self.limit / 2, [None]);
        }
        frames
    }

    /// Puts those [`frames`](Self::frames) into `tree` under `root`, as `label` numbers them.
    pub(crate) fn push(
        &self,
        tree: &mut CallPaths,
        root: PathId,
        stack: Stack<'_>,
        mut label: impl FnMut(Option<Frame>) -> u32,
    ) -> PathId {
        if !self.abridges(stack) {
            return tree.push(root, stack, |frame| label(Some(frame)));
        }
        let frames = self.frames(stack).into_iter();
        frames.fold(root, |path, frame| tree.paths.push(path, label(frame)))
    }

    /// Says what is left out, if anything is.
    pub(crate) fn note(&self, profile: &Profile) -> Option<String> {
        (self.limit != Self::NO_LIMIT).then(|| {
            let all = profile.query();
            let deep = all.filter(|stack| self.abridges(stack));
            format!(
                "Stacks deeper than {} frames ({} of the profile) show only their first and last {}. --format pprof keeps every frame.",
                number(self.limit as u64),
                percent(deep.weight().total, all.weight().total),
                self.limit / 2
            )
        })
    }
}
