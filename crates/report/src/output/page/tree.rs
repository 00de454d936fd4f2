//! The page's tree of all stacks, down to their lines, and how it is kept within a size.

use std::cmp::Reverse;

use prec_util::human::{number, percent};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::columns::Columns;
use crate::call_paths::CallPaths;
use crate::fit::shorter_forms;
use crate::intern::{Interner, PathId, Paths};
use crate::label::{Label, Role};
use crate::profile::{BinaryKind, Frame, Profile};
use crate::query::Stack;
use crate::{GroupBy, Style};

/// Each redraw passes over them a few times.
const MAX_NODES: usize = 500_000;
/// In a tree that is too large, only so many functions keep their lines.
const MAX_FUNCTIONS_WITH_LINES: usize = 100;

/// What a node is named after.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Function(u32),
    Other(Label),
}

/// What tells a node from its siblings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Site {
    pub name: u32,
    pub is_inlined: bool,
    /// A file and a line.
    pub place: Option<(u32, u32)>,
}

/// Where a stack is in the tree.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ends {
    pub leaf: PathId,
    /// The innermost frame that counts in tables, or the reason that there is none.
    pub counted: PathId,
}

pub(super) struct Tree<'a> {
    profile: &'a Profile,
    pub names: Interner<Name>,
    pub sites: Interner<Site>,
    calls: CallPaths,
    of_frame: FxHashMap<Frame, u32>,
    /// By name and file.
    pub start_lines: FxHashMap<(u32, u32), u32>,
    /// By function.
    go_functions: Vec<bool>,
}

impl<'a> Tree<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut go_functions = vec![false; profile.code.functions.values().len()];
        for frame in profile.code.locations.iter().flat_map(|it| &it.frames) {
            go_functions[frame.function as usize] |= frame.go.is_some();
        }
        Self {
            profile,
            names: Interner::default(),
            sites: Interner::default(),
            calls: CallPaths::new(profile, 0),
            of_frame: FxHashMap::default(),
            start_lines: FxHashMap::default(),
            go_functions,
        }
    }

    pub fn paths(&self) -> &Paths {
        &self.calls.paths
    }

    pub fn site(&self, node: PathId) -> Option<Site> {
        Some(self.sites[self.paths().split(node)?.1])
    }

    fn parent(&self, node: PathId) -> PathId {
        self.paths().split(node).map_or(PathId::EMPTY, |it| it.0)
    }

    fn push_label(&mut self, node: PathId, label: Label) -> PathId {
        let name = self.names.intern(Name::Other(label));
        let site = self.sites.intern(Site {
            name,
            is_inlined: false,
            place: None,
        });
        self.calls.paths.push(node, site)
    }

    /// A stack that `is_composed` has its cuts among its frames.
    pub fn add(
        &mut self,
        stack: Stack<'_>,
        group_by: GroupBy,
        is_composed: bool,
        style: &Style,
    ) -> Ends {
        let group =
            Label::group(stack.thread(), group_by).map(|it| self.push_label(PathId::EMPTY, it));
        let (mut root, mut reason) = (group.unwrap_or(PathId::EMPTY), None);
        for label in Label::roots_of(stack, style, is_composed) {
            root = self.push_label(root, label);
            reason.get_or_insert(root);
        }
        let last = self.calls.push(root, stack, |frame| {
            *self.of_frame.entry(frame).or_insert_with(|| {
                let (name, place) = (
                    self.names.intern(Name::Function(frame.function)),
                    frame.source.filter(|it| it.1 > 0),
                );
                self.start_lines
                    .extend(place.map(|it| ((name, it.0), frame.start_line)));
                self.sites.intern(Site {
                    name,
                    is_inlined: frame.inlined,
                    place,
                })
            })
        });
        let leaf = Label::leaf(stack).map_or(last, |it| self.push_label(last, it));
        let is_user = |it: Frame| !self.profile.code.is_in_kernel(it.function);
        let skipped = stack
            .is_waiting()
            .then(|| stack.raw_frames().position(is_user))
            .flatten();
        let counted = match last == root {
            true => reason.unwrap_or(leaf),
            false => (0..skipped.unwrap_or(0)).fold(last, |it, _| self.parent(it)),
        };
        Ends { leaf, counted }
    }

    /// For each node, the sum of the `counts` of the stacks that go through it.
    pub fn sums(&self, ends: &[Ends], counts: &[u64]) -> Vec<u64> {
        let mut sums = vec![0; self.paths().all().len()];
        (ends.iter().zip(counts)).for_each(|(it, count)| sums[it.leaf.index()] += count);
        for node in self.paths().all().skip(1).rev() {
            sums[self.parent(node).index()] += sums[node.index()];
        }
        sums
    }

    /// Gives up lines, and then the callers of rare stacks, until the tree is small enough and
    /// `fits` accepts the new `ends`. `counts` has the number of events of each.
    pub fn shrink(
        &mut self,
        ends: &mut Vec<Ends>,
        counts: &[u64],
        fits: impl Fn(&[Ends]) -> bool,
    ) -> Vec<String> {
        let is_small = |paths: &Paths, ends: &[Ends]| paths.all().len() <= MAX_NODES && fits(ends);
        let mut notes = Vec::new();
        if !is_small(self.paths(), ends) && self.drop_lines(ends, counts) {
            notes.push(format!("To keep the page small, only the {MAX_FUNCTIONS_WITH_LINES} heaviest functions have lines; `prec annotate` has all."));
        }
        if is_small(self.paths(), ends) {
            return notes;
        }
        let sums = self.sums(ends, counts);
        let mut ranked: Vec<_> = self.paths().all().collect();
        // A parent comes before its children.
        ranked.sort_unstable_by_key(|it| (Reverse(sums[it.index()]), *it));
        let mut kept = ranked.len().min(MAX_NODES);
        loop {
            kept = kept * 2 / 3;
            let (paths, new_ends, abridged) = self.abridged(&ranked[..kept.max(1)], ends, counts);
            if is_small(&paths, &new_ends) || kept == 0 {
                (self.calls.paths, *ends) = (paths, new_ends);
                notes.push(format!(
                    "A page holds {} frames of stacks, so the rarest stacks ({} of the samples and waits) have [frames left out]. Self times are exact; totals of rare callers are low. Narrow it with --pid, --from or --to.",
                    number(MAX_NODES as u64),
                    percent(abridged, sums[0])
                ));
                return notes;
            }
        }
    }

    /// Returns whether there were any.
    fn drop_lines(&mut self, ends: &mut [Ends], counts: &[u64]) -> bool {
        let mut weights = FxHashMap::<u32, u64>::default();
        for (end, count) in ends.iter().zip(counts) {
            let site = self
                .site(self.holder(end.counted))
                .filter(|it| it.place.is_some());
            site.iter()
                .for_each(|it| *weights.entry(it.name).or_default() += count);
        }
        let mut ranked: Vec<_> = weights.into_iter().collect();
        ranked.sort_unstable_by_key(|&(name, weight)| (Reverse(weight), name));
        let kept: FxHashMap<_, _> = ranked.into_iter().take(MAX_FUNCTIONS_WITH_LINES).collect();
        let (old, mut nodes, mut has_dropped) = (
            std::mem::take(&mut self.calls.paths),
            vec![PathId::EMPTY],
            false,
        );
        for (parent, site) in old.since(1) {
            let mut site = self.sites[site];
            has_dropped |= site
                .place
                .take_if(|_| !kept.contains_key(&site.name))
                .is_some();
            nodes.push(
                self.calls
                    .paths
                    .push(nodes[parent.index()], self.sites.intern(site)),
            );
        }
        for it in ends {
            (it.leaf, it.counted) = (nodes[it.leaf.index()], nodes[it.counted.index()]);
        }
        has_dropped
    }

    /// The frame that a node's code was inlined into, or else the node.
    fn holder(&self, mut node: PathId) -> PathId {
        while self.site(node).is_some_and(|it| it.is_inlined) {
            node = self.parent(node);
        }
        node
    }

    /// A tree of the nodes `kept`, in which other stacks go on with a pseudo-frame, the function
    /// that has their self weight, and their state. Also gives the sum of their counts.
    fn abridged(
        &mut self,
        kept: &[PathId],
        ends: &[Ends],
        counts: &[u64],
    ) -> (Paths, Vec<Ends>, u64) {
        let name = self
            .names
            .intern(Name::Other(Label::of_frame(self.profile, None)));
        let left_out = self.sites.intern(Site {
            name,
            is_inlined: false,
            place: None,
        });
        let mut is_kept = vec![false; self.paths().all().len()];
        kept.iter().for_each(|it| is_kept[it.index()] = true);
        // That of a node that goes is the nearest that stays.
        let (mut paths, mut nodes, mut abridged) = (Paths::default(), vec![PathId::EMPTY], 0);
        for (parent, site) in self.paths().since(1) {
            let parent = nodes[parent.index()];
            nodes.push(if is_kept[nodes.len()] {
                paths.push(parent, site)
            } else {
                parent
            });
        }
        let new_ends = ends.iter().zip(counts).map(|(old, count)| {
            let mut new = Ends {
                leaf: nodes[old.leaf.index()],
                counted: nodes[old.counted.index()],
            };
            if is_kept[old.leaf.index()] {
                return new;
            }
            abridged += count;
            new.leaf = paths.push(new.leaf, left_out);
            let (holder, site) = (self.holder(old.counted), |it| {
                self.paths().split(it).map_or(left_out, |it| it.1)
            });
            if !is_kept[holder.index()] {
                new.leaf = paths.push(new.leaf, site(holder));
                new.counted = new.leaf;
            }
            if holder != old.leaf
                && matches!(self.names[self.sites[site(old.leaf)].name], Name::Other(_))
            {
                new.leaf = paths.push(new.leaf, site(old.leaf));
            }
            new
        });
        let new_ends = new_ends.collect();
        (paths, new_ends, abridged)
    }

    /// Writes the nodes, each before its descendants and right after its parent or those of an earlier
    /// sibling. Returns the place of each in that order, and the names.
    pub fn write(&self, columns: &mut Columns) -> (Vec<u32>, Value) {
        let paths = self.paths();
        let mut sizes = vec![1u32; paths.all().len()];
        for node in paths.all().skip(1).rev() {
            sizes[self.parent(node).index()] += sizes[node.index()];
        }
        let (mut places, mut next, mut ordered) = (vec![0], vec![1], vec![(0, 0); sizes.len()]);
        for (parent, site) in paths.since(1) {
            let place = next[parent.index()];
            next[parent.index()] += sizes[places.len()];
            ordered[place as usize] = (place - places[parent.index()], site);
            places.push(place);
            next.push(place + 1);
        }
        columns.add("nodeUp", ordered.iter().map(|it| it.0));
        columns.add("nodeSite", ordered.iter().map(|it| it.1));
        let sites = || self.sites.values().iter();
        columns.add(
            "siteLabel",
            sites().map(|it| 2 * it.name + u32::from(it.is_inlined)),
        );
        columns.add(
            "siteFile",
            sites().map(|it| it.place.map_or(-1, |it| i64::from(it.0))),
        );
        columns.add("siteLine", sites().map(|it| it.place.map_or(0, |it| it.1)));
        (
            places,
            self.names
                .values()
                .iter()
                .map(|it| self.describe(it))
                .collect(),
        )
    }

    /// The name, its shorter forms, the binary and the category, as `data.js` has them.
    fn describe(&self, name: &Name) -> Value {
        let (label, is_go) = match name {
            &Name::Function(id) => (
                &Label::of_frame(self.profile, Some(Frame::of(id))),
                self.go_functions[id as usize],
            ),
            Name::Other(label) => (label, false),
        };
        let category = match (label.role, name) {
            (Role::Code { .. }, _) if is_go => "Go",
            (
                Role::Code {
                    kind: BinaryKind::Kernel,
                    ..
                },
                _,
            ) => "kernel",
            (
                Role::Code {
                    kind: BinaryKind::Jit,
                    ..
                },
                _,
            ) => "JIT",
            (
                Role::Code {
                    kind: BinaryKind::Runtime(language),
                    ..
                },
                _,
            ) => language.name(),
            (Role::Code { .. }, _) => "native",
            (_, Name::Function(_)) => "marker",
            (Role::Group, _) => "group",
            (Role::Wait, _) => "wait",
            (Role::Pseudo, _) => "missing",
        };
        let forms = shorter_forms(&label.text);
        json!([
            label.text,
            forms[forms.len().saturating_sub(3).max(1)..],
            label.binary,
            category
        ])
    }
}
