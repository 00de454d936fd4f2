//! The call tree that text and flame graphs show.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::Style;
use crate::abridge::MaxDepth;
use crate::call_paths::CallPaths;
use crate::intern::{Interner, PathId, Paths};
use crate::label::{Label, Role};
use crate::profile::Profile;
use crate::query::{Query, Weight};

#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    /// The weight of the stacks that end here.
    pub(crate) self_weight: u64,
    /// The weight of the stacks that end here or below.
    pub(crate) weight: Weight,
    /// In the order of their labels.
    pub(crate) children: Vec<PathId>,
}

pub(crate) struct Tree {
    pub(crate) labels: Interner<Label>,
    paths: Paths,
    nodes: Vec<Node>,
    /// Where each of the stacks that have weight ends.
    pub(crate) ends: Vec<PathId>,
}

impl Tree {
    pub(crate) const ROOT: PathId = PathId::EMPTY;

    /// Builds the tree. If it would have more than `max_nodes`, leaves out the middle of deep
    /// stacks and returns a note that says so.
    pub(crate) fn abridged(
        profile: &Profile,
        stacks: &Query<'_>,
        style: &Style,
        max_nodes: usize,
    ) -> (Self, Option<String>) {
        let mut groups = Interner::default();
        let threads = profile.threads.iter();
        let groups: Vec<_> = threads
            .map(|it| groups.intern(Label::group(it, style.group_by)))
            .collect();
        let depth = MaxDepth::to_fit(profile, max_nodes, |stack| {
            groups[stack.entry.thread as usize]
        });
        let capacity = profile.estimated_tree_nodes().min(max_nodes);
        (
            Self::new(profile, stacks, style, &depth, capacity),
            depth.note(profile),
        )
    }

    fn new(
        profile: &Profile,
        stacks: &Query<'_>,
        style: &Style,
        depth: &MaxDepth,
        capacity: usize,
    ) -> Self {
        let mut labels = Interner::default();
        let mut calls = CallPaths::new(profile, capacity);
        let mut of_frame = FxHashMap::default();
        let mut ends = Vec::new();
        for stack in stacks.visible().stacks() {
            let root = Label::prefix(stack, style).fold(Self::ROOT, |path, label| {
                calls.paths.push(path, labels.intern(label))
            });
            let mut path = depth.push(&mut calls, root, stack, |frame| {
                let label = || labels.intern(Label::of_frame(profile, frame));
                *of_frame.entry(frame).or_insert_with(label)
            });
            if let Some(label) = Label::leaf(stack) {
                path = calls.paths.push(path, labels.intern(label));
            }
            ends.push((path, stack.weight()));
        }
        Self::summed(labels, calls.paths, ends)
    }

    /// A tree of any sequences of labels.
    pub(crate) fn of_paths(all: impl Iterator<Item = (Vec<Label>, Weight)>) -> Self {
        let (mut labels, mut paths) = (Interner::default(), Paths::default());
        let mut push = |path, label| paths.push(path, labels.intern(label));
        let ends =
            all.map(|(labels, weight)| (labels.into_iter().fold(Self::ROOT, &mut push), weight));
        let ends = ends.collect();
        Self::summed(labels, paths, ends)
    }

    fn summed(labels: Interner<Label>, paths: Paths, ends: Vec<(PathId, Weight)>) -> Self {
        let mut nodes = vec![Node::default(); paths.all().len()];
        for &(path, weight) in &ends {
            let node = &mut nodes[path.index()];
            node.self_weight = node.self_weight.saturating_add(weight.total);
            node.weight += weight;
        }
        for path in paths.all().rev() {
            let node = &mut nodes[path.index()];
            node.children
                .sort_by_key(|&child| paths.split(child).map(|(_, label)| &labels[label].text));
            let weight = node.weight;
            if let Some((parent, _)) = paths.split(path) {
                nodes[parent.index()].weight += weight;
                nodes[parent.index()].children.push(path);
            }
        }
        Self {
            labels,
            paths,
            nodes,
            ends: ends.into_iter().map(|it| it.0).collect(),
        }
    }

    pub(crate) fn node(&self, path: PathId) -> &Node {
        &self.nodes[path.index()]
    }

    /// The number of a node's label. The root has none.
    pub(crate) fn label_number(&self, path: PathId) -> Option<u32> {
        Some(self.paths.split(path)?.1)
    }

    /// Each comes after its parent.
    pub(crate) fn paths(
        &self,
    ) -> impl DoubleEndedIterator<Item = PathId> + ExactSizeIterator + use<> {
        self.paths.all()
    }

    pub(crate) fn parent(&self, path: PathId) -> Option<PathId> {
        Some(self.paths.split(path)?.0)
    }

    pub(crate) fn label(&self, path: PathId) -> Option<&Label> {
        Some(&self.labels[self.label_number(path)?])
    }

    /// A predicate on a node and its depth that accepts at most `count` nodes: the widest, and among
    /// equals the outermost, so that it accepts the parent of each too.
    pub(crate) fn widest(&self, count: usize) -> impl Fn(&Node, usize) -> bool + use<> {
        let rank = |node: &Node, depth| (Reverse(node.weight.total), depth);
        let ranks = self
            .walk()
            .map(|(path, depth)| rank(self.node(path), depth));
        let mut ranks: Vec<_> = ranks.collect();
        let cutoff = (count < ranks.len()).then(|| *ranks.select_nth_unstable(count).1);
        move |node, depth| cutoff.is_none_or(|out| rank(node, depth) < out)
    }

    /// Gets down to `max_nodes` by merging each node's thinnest callees into one pseudo-frame.
    /// Returns the weight of those.
    pub(crate) fn prune(&mut self, max_nodes: usize) -> u64 {
        if self.nodes.len() <= max_nodes {
            return 0;
        }
        // Each node that stays may get a pseudo-frame.
        let stays = self.widest(max_nodes / 2);
        let pseudo_frame = Label::new("[thin callees left out]".into(), Role::Pseudo);
        let (pseudo_frame, mut merged_weight) = (self.labels.intern(pseudo_frame), 0u64);
        let mut pending = vec![(Self::ROOT, 0)];
        while let Some((path, depth)) = pending.pop() {
            let mut children = std::mem::take(&mut self.nodes[path.index()].children);
            let mut merged = Node::default();
            for child in children.extract_if(.., |child| !stays(self.node(*child), depth + 1)) {
                merged.weight += self.node(child).weight;
            }
            pending.extend(children.iter().map(|&child| (child, depth + 1)));
            if merged.weight.total > 0 {
                merged.self_weight = merged.weight.total;
                merged_weight = merged_weight.saturating_add(merged.weight.total);
                children.push(self.paths.push(path, pseudo_frame));
                self.nodes.push(merged);
            }
            self.nodes[path.index()].children = children;
        }
        merged_weight
    }

    /// Every node with its depth, parents before their children. Stacks are too deep for recursion.
    pub(crate) fn walk(&self) -> impl Iterator<Item = (PathId, usize)> {
        let mut pending = vec![(Self::ROOT, 0)];
        std::iter::from_fn(move || {
            let (path, depth) = pending.pop()?;
            pending.extend(
                self.node(path)
                    .children
                    .iter()
                    .rev()
                    .map(|&child| (child, depth + 1)),
            );
            Some((path, depth))
        })
    }
}
