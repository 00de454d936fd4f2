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
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MaxDepth(usize);

impl MaxDepth {
    pub(crate) const NONE: Self = Self(usize::MAX);

    /// The greatest depth at which the call tree has at most `max_nodes`, or else the smallest of
    /// [`DEPTHS`]. `root` numbers the subtree that a stack goes into.
    pub(crate) fn to_fit(
        profile: &Profile,
        max_nodes: usize,
        root: impl Fn(Stack<'_>) -> u32,
    ) -> Self {
        let (all, depths) = (profile.query(), profile.depths());
        let depths = (all.stacks()).map(|stack| depths[stack.entry.stack.index()] as usize);
        let (sum, deepest) = depths.fold((0, 0), |(sum, max), depth| (sum + depth, depth.max(max)));
        if sum <= max_nodes {
            return Self::NONE;
        }
        let fits = |depth: Self| {
            let mut labels = Interner::default();
            let mut tree = CallPaths::new(profile, depth, max_nodes);
            let mut known = FxHashSet::default();
            all.stacks().all(|stack| {
                if known.insert((root(stack), stack.entry.stack)) {
                    let root = tree.paths.push(PathId::EMPTY, root(stack));
                    tree.push(root, stack, |frame| labels.intern(frame));
                }
                tree.paths.all().len() <= max_nodes
            })
        };
        let mut depth = Self::NONE;
        for smaller in DEPTHS.into_iter().filter(|&smaller| smaller < deepest) {
            if fits(depth) {
                break;
            }
            depth = Self(smaller);
        }
        depth
    }

    pub(crate) fn abridges(self, depth: u32) -> bool {
        depth as usize > self.0
    }

    /// A stack's frames, the root first, with one `None` for all that are left out.
    pub(crate) fn frames(self, stack: Stack<'_>) -> Vec<Option<Frame>> {
        let mut frames: Vec<_> = stack.raw_frames().map(Some).collect();
        frames.reverse();
        if frames.len() > self.0 {
            frames.splice(self.0 / 2..frames.len() - self.0 / 2, [None]);
        }
        frames
    }

    /// Says what is left out, if anything is.
    pub(crate) fn note(self, profile: &Profile) -> Option<String> {
        (self != Self::NONE).then(|| {
            let (all, depths) = (profile.query(), profile.depths());
            let deep = all.filter(|stack| self.abridges(depths[stack.entry.stack.index()]));
            format!(
                "Stacks deeper than {} frames ({} of the profile) show only their first and last {}. --format pprof keeps every frame.",
                number(self.0 as u64),
                percent(deep.weight().total, all.weight().total),
                self.0 / 2
            )
        })
    }
}
