//! A runtime's frames, in their places among the native ones.

use std::borrow::Cow;

use prec_util::language::Language;

use crate::FunctionId;

/// One call of a function of the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What was called.
    pub function: FunctionId,
    /// Where it stands.
    pub line: Option<u32>,
    /// It was compiled into its caller.
    pub is_inlined: bool,
}

impl Frame {
    /// One that is not inlined.
    pub fn new(function: FunctionId, line: Option<u32>) -> Self {
        Self {
            function,
            line,
            is_inlined: false,
        }
    }
}

/// Why frames are missing, and what would add them. Samples with equal problems share one note.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Problem {
    /// Whose frames.
    pub language: Language,
    /// It completes "Python frames are missing in 3% of the samples: ", and has no full stop.
    pub cause: Cow<'static, str>,
}

/// One element of a finished stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The native frame with this index.
    Native(usize),
    /// A runtime's frame.
    Named(Frame),
}

/// What runtimes add to one walk. Indexes count native frames from the innermost.
#[derive(Debug, Default)]
pub struct Frames {
    /// The index, and whether the native frame stays.
    placed: Vec<(usize, bool, Option<Frame>)>,
    /// The first thing that cost this stack some frames or names.
    pub problem: Option<Problem>,
    /// Some frame or its place rests on more than evidence from the sample's moment.
    pub is_inferred: bool,
}

impl Frames {
    /// Shows `frame` in place of a native frame. Several for one index go innermost first.
    pub fn replace(&mut self, index: usize, frame: Frame) {
        self.placed.push((index, false, Some(frame)));
    }

    /// Leaves out a native frame.
    pub fn remove(&mut self, index: usize) {
        self.placed.push((index, false, None));
    }

    /// Shows `frame` between a native frame and its caller. Several go innermost first.
    pub fn add_above(&mut self, index: usize, frame: Frame) {
        self.placed.push((index, true, Some(frame)));
    }

    /// Says that some frame or name is missing.
    pub fn miss(&mut self, language: Language, cause: impl Into<Cow<'static, str>>) {
        let cause = cause.into();
        self.problem.get_or_insert(Problem { language, cause });
    }

    /// Whether no frame was added or removed.
    pub fn is_empty(&self) -> bool {
        self.placed.is_empty()
    }

    /// Gives `push` the stack of that many `native` frames and these, innermost first.
    pub fn merge(mut self, native: usize, mut push: impl FnMut(Link)) {
        self.placed.sort_by_key(|&(index, stays, _)| (index, stays));
        let mut placed = self.placed.into_iter().peekable();
        for index in 0..native {
            if placed.peek().is_none_or(|it| it.0 != index || it.1) {
                push(Link::Native(index));
            }
            while let Some((.., frame)) = placed.next_if(|it| it.0 == index) {
                frame.into_iter().map(Link::Named).for_each(&mut push);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_of_two_runtimes_go_to_their_places_in_their_order() {
        let function = FunctionId {
            number: 0,
            language: Language::Java,
            start_line: 1,
        };
        let [a, b, c, d] = [1, 2, 3, 4].map(|line| Frame::new(function, Some(line)));
        let (mut frames, mut links) = (Frames::default(), Vec::new());
        frames.add_above(2, c);
        frames.add_above(2, d);
        frames.replace(0, a);
        frames.replace(0, b);
        frames.merge(4, |link| links.push(link));
        let [a, b, c, d] = [a, b, c, d].map(Link::Named);
        let [one, two, three] = [1, 2, 3].map(Link::Native);
        assert_eq!(links, [a, b, one, two, c, d, three]);
    }
}
