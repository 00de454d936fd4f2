//! The names that call trees, folded stacks and exports give to frames, threads and pseudo-frames.

use prec_format::StackEnd;

use crate::intern::PathId;
use crate::profile::{BinaryKind, Frame, Profile, State, Thread};
use crate::query::Stack;
use crate::{GroupBy, Style, View};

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
        kind: BinaryKind,
        inlined: bool,
        is_go: bool,
    },
    /// A thread or process.
    Group,
    /// A pseudo-frame, which says that something is missing or uncertain.
    Pseudo,
    /// Ends a stack that waited.
    Wait,
}

impl Label {
    pub(crate) fn new(text: String, role: Role) -> Self {
        Self {
            text,
            role,
            binary: String::new(),
        }
    }

    /// `None` stands for the frames that were left out of a deep stack.
    pub(crate) fn of_frame(profile: &Profile, frame: Option<Frame>) -> Self {
        let Some(frame) = frame else {
            return Self::new("[frames left out]".into(), Role::Pseudo);
        };
        let binary = profile.code.binary_of(frame.function);
        Self {
            text: profile.code.label(frame),
            role: match binary.kind {
                BinaryKind::Runtime(_) if !profile.code.functions[frame.function].is_named => {
                    Role::Pseudo
                }
                BinaryKind::Marker => Role::Pseudo,
                kind => Role::Code {
                    kind,
                    inlined: frame.inlined,
                    is_go: frame.go.is_some(),
                },
            },
            binary: binary.name().to_owned(),
        }
    }

    /// The caller of a stack's outermost function.
    pub(crate) fn thread_start() -> Self {
        Self::new("[no caller]".into(), Role::Pseudo)
    }

    /// The pseudo-frame that stands for the frames that a stack lacks.
    pub(crate) fn of_cut(end: StackEnd) -> String {
        match end {
            StackEnd::NotTaken => "[stack unknown]".to_owned(),
            _ => format!("[cut: {}]", end.describe()),
        }
    }

    /// The pseudo-frames between a stack's thread and its outermost frame.
    pub(crate) fn roots(stack: Stack<'_>, style: &Style) -> impl Iterator<Item = Self> + use<> {
        Self::roots_of(stack, style, stack.profile.view.is_composed())
    }

    /// A stack that `is_composed` has its cuts among its frames.
    pub(crate) fn roots_of(
        stack: Stack<'_>,
        style: &Style,
        is_composed: bool,
    ) -> impl Iterator<Item = Self> + use<> {
        let cut = stack.cut().filter(|_| !is_composed).map(Self::of_cut);
        let inferred =
            (style.mark_inferred && stack.is_inferred()).then(|| "[inferred]".to_owned());
        cut.into_iter()
            .chain(inferred)
            .map(|text| Self::new(text, Role::Pseudo))
    }

    /// All that comes before a stack's outermost frame: its group, then its [`roots`](Self::roots).
    pub(crate) fn prefix(stack: Stack<'_>, style: &Style) -> impl Iterator<Item = Self> + use<> {
        let group = Self::group(stack.thread(), style.group_by);
        group.into_iter().chain(Self::roots(stack, style))
    }

    /// Why a stack has no frames.
    pub(crate) fn reason(stack: Stack<'_>, style: &Style) -> Self {
        let first = Self::roots(stack, style).chain(Self::leaf(stack)).next();
        first.unwrap_or_else(|| Self::new(String::new(), Role::Pseudo))
    }

    /// What follows a stack's innermost frame.
    pub(crate) fn leaf(stack: Stack<'_>) -> Option<Self> {
        match stack.state() {
            // These end in a waker, which did not wait, or in a lock, which may spin.
            _ if matches!(stack.profile.view, View::Wakers | View::KernelLocks) => None,
            State::Running if stack.entry.stack == PathId::EMPTY && stack.cut().is_none() => {
                Some(Self::new("[no frames]".into(), Role::Pseudo))
            }
            State::Running => None,
            State::NotSampled => Some(Self::new("[running, not sampled]".into(), Role::Pseudo)),
            State::Waiting(kind) => {
                Some(Self::new(format!("[off-cpu: {}]", kind.name()), Role::Wait))
            }
        }
    }

    pub(crate) fn group(thread: &Thread, by: GroupBy) -> Option<Self> {
        let text = match by {
            GroupBy::Comm => thread.name.clone(),
            GroupBy::Process => format!("{}-{}", thread.process, thread.pid as i32),
            GroupBy::Thread => format!("{}-{}", thread.name, thread.tid as i32),
            GroupBy::ProcessName => thread.process.clone(),
            GroupBy::Nothing => return None,
        };
        Some(Self::new(text, Role::Group))
    }
}
