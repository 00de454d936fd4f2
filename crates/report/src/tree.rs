//! The call tree that text, folded stacks and flame graphs show.

use prec_format::StackEnd;
use rustc_hash::FxHashMap;

use crate::intern::{Interner, PathId, Paths};
use crate::profile::{Entry, Frame, Kind, Profile, State};
use crate::{GroupBy, Style};

/// What a box in the tree stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub(crate) text: String,
    pub(crate) role: Role,
    /// The name of its binary, for code.
    pub(crate) binary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Code {
        kind: Kind,
        inlined: bool,
    },
    /// A thread or process.
    Group,
    /// Says that something is missing or doubtful.
    Remark,
    /// Ends a stack that waited.
    Wait,
}

impl Label {
    fn new(text: String, role: Role) -> Self {
        Self {
            text,
            role,
            binary: String::new(),
        }
    }

    pub(crate) fn of_frame(profile: &Profile, frame: Frame) -> Self {
        let binary = profile.code.binary_of(frame.function);
        Self {
            text: profile.code.label(frame),
            role: Role::Code {
                kind: binary.kind,
                inlined: frame.inlined,
            },
            binary: binary.name().to_owned(),
        }
    }

    /// The remarks that stand between an entry's thread and its outermost frame.
    pub(crate) fn roots(entry: &Entry, style: &Style) -> impl Iterator<Item = Self> + use<> {
        let cut = entry.cut().map(|end| match end {
            StackEnd::NotTaken => "[stack unknown]".to_owned(),
            _ => format!("[cut: {}]", end.describe()),
        });
        let inferred =
            (style.mark_inferred && entry.is_inferred()).then(|| "[inferred]".to_owned());
        cut.into_iter()
            .chain(inferred)
            .map(|text| Self::new(text, Role::Remark))
    }

    /// What follows an entry's innermost frame.
    pub(crate) fn leaf(entry: &Entry) -> Option<Self> {
        match entry.state {
            State::Running if entry.stack == PathId::EMPTY && entry.cut().is_none() => {
                Some(Self::new("[no frames]".into(), Role::Remark))
            }
            State::Running => None,
            State::NotSampled => Some(Self::new("[running, not sampled]".into(), Role::Remark)),
            State::Waiting(kind) => {
                Some(Self::new(format!("[off-cpu: {}]", kind.name()), Role::Wait))
            }
        }
    }

    fn group(profile: &Profile, entry: &Entry, by: GroupBy) -> Option<Self> {
        let thread = &profile.threads[entry.thread as usize];
        let text = match by {
            GroupBy::Comm => thread.name.clone(),
            GroupBy::Process => format!("{}-{}", thread.process, thread.pid as i32),
            GroupBy::Thread => format!("{}-{}", thread.name, thread.tid as i32),
            GroupBy::Nothing => return None,
        };
        Some(Self::new(text, Role::Group))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    /// The weight of the stacks that end here.
    pub(crate) own: u64,
    pub(crate) total: u64,
    /// The parts of `total` that waited, and that have inferred frames.
    pub(crate) waiting: u64,
    pub(crate) inferred: u64,
    /// In the order of their labels.
    pub(crate) children: Vec<PathId>,
}

pub(crate) struct Tree {
    pub(crate) labels: Interner<Label>,
    paths: Paths,
    nodes: Vec<Node>,
}

impl Tree {
    pub(crate) const ROOT: PathId = PathId::EMPTY;

    pub(crate) fn new(profile: &Profile, style: &Style) -> Self {
        let mut labels = Interner::default();
        let mut paths = Paths::default();
        let mut of_frame = FxHashMap::default();
        let mut frames = Vec::new();
        let mut ends = Vec::new();
        for entry in profile.entries.iter().filter(|entry| entry.weight > 0) {
            let roots = Label::group(profile, entry, style.group_by)
                .into_iter()
                .chain(Label::roots(entry, style));
            let mut path = roots.fold(Self::ROOT, |path, label| {
                paths.push(path, labels.intern(label))
            });
            frames.extend(profile.frames(entry.stack));
            for frame in frames.drain(..).rev() {
                let label = of_frame
                    .entry(frame)
                    .or_insert_with(|| labels.intern(Label::of_frame(profile, frame)));
                path = paths.push(path, *label);
            }
            if let Some(label) = Label::leaf(entry) {
                path = paths.push(path, labels.intern(label));
            }
            ends.push((path, entry));
        }

        let mut nodes = vec![Node::default(); paths.all().len()];
        for (path, entry) in ends {
            let node = &mut nodes[path.index()];
            let share = |applies: bool| if applies { entry.weight } else { 0 };
            node.own = node.own.saturating_add(entry.weight);
            node.add([
                entry.weight,
                share(entry.is_waiting()),
                share(entry.is_inferred()),
            ]);
        }
        for path in paths.all().rev() {
            let node = &mut nodes[path.index()];
            node.children
                .sort_by_key(|&child| paths.split(child).map(|(_, label)| &labels[label].text));
            let sums = [node.total, node.waiting, node.inferred];
            if let Some((parent, _)) = paths.split(path) {
                nodes[parent.index()].add(sums);
                nodes[parent.index()].children.push(path);
            }
        }
        Self {
            labels,
            paths,
            nodes,
        }
    }

    pub(crate) fn node(&self, path: PathId) -> &Node {
        &self.nodes[path.index()]
    }

    /// The number of a node's label. The root has none.
    pub(crate) fn label_number(&self, path: PathId) -> Option<u32> {
        Some(self.paths.split(path)?.1)
    }

    pub(crate) fn label(&self, path: PathId) -> Option<&Label> {
        Some(&self.labels[self.label_number(path)?])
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

impl Node {
    fn add(&mut self, [total, waiting, inferred]: [u64; 3]) {
        self.total = self.total.saturating_add(total);
        self.waiting = self.waiting.saturating_add(waiting);
        self.inferred = self.inferred.saturating_add(inferred);
    }
}
