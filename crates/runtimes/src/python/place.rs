//! Which native frame evaluates which Python frames.

use std::ops::Range;

use super::capture::{Chain, RawFrame};
use super::layout::Entry;
use crate::Walked;

/// A frame object's address is looked for this far either way from its evaluator.
const MAX_SEARCH: u64 = 4096;

/// What goes above one native frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Run {
    /// These frames of the chain.
    Frames(Range<usize>),
    /// Python frames that the chain lacks.
    UnknownPython,
    /// Native frames that the walk did not reach.
    UnknownNative,
}

/// The runs by the index of their native frame, innermost first. `evaluators` are the indexes of the
/// frames that are known to evaluate Python. `None` if the chain is not of this stack.
pub(super) fn place(
    chain: &Chain,
    kind: Entry,
    evaluators: &[usize],
    walked: &Walked<'_>,
) -> Option<Vec<(usize, Run)>> {
    let (mut runs, placed) = match kind {
        Entry::None => by_order(chain, evaluators, walked)?,
        _ => by_anchors(chain, evaluators, walked),
    };
    let after = runs.last().map_or(0, |it| it.0 + 1);
    let next_evaluator = evaluators.iter().copied().find(|&it| it >= after);
    let (rest, last) = (
        placed..chain.frames.len(),
        walked.frames.len().checked_sub(1)?,
    );
    let is_own = placed > 0 || chain.native_id == walked.tid as u64;
    let has_anchor = chain.frames[rest.clone()].iter().any(|it| it.anchor != 0);
    let end = match next_evaluator {
        _ if rest.is_empty() => next_evaluator.unwrap_or(last),
        // The chain was cut within the run of this frame.
        Some(index) if !has_anchor && !chain.is_whole => {
            runs.push((index, Run::Frames(rest)));
            index
        }
        _ if walked.is_whole || !is_own => return None,
        _ => {
            // The walk cannot tell where its last frame ends, so that may be the evaluator.
            let gap = match next_evaluator == Some(last) {
                true => chain.frames[rest.clone()]
                    .iter()
                    .position(|it| it.anchor != 0)
                    .map_or(rest.end, |it| placed + it + 1),
                false => placed,
            };
            runs.push((last, Run::Frames(placed..gap)));
            if gap < rest.end {
                runs.extend([
                    (last, Run::UnknownNative),
                    (last, Run::Frames(gap..rest.end)),
                ]);
            }
            last
        }
    };
    runs.extend((!chain.is_whole).then_some((end, Run::UnknownPython)));
    Some(runs)
}

/// Returns the runs, and how many frames they hold.
fn by_anchors(
    chain: &Chain,
    evaluators: &[usize],
    walked: &Walked<'_>,
) -> (Vec<(usize, Run)>, usize) {
    let (mut runs, mut placed) = (Vec::new(), 0);
    let mut natives = walked.frames.windows(2).enumerate();
    let mut evaluators = evaluators.iter().copied().peekable();
    for (index, frame) in chain
        .frames
        .iter()
        .enumerate()
        .filter(|it| it.1.anchor != 0)
    {
        let holds_anchor = |(_, pair): &(usize, &[prec_unwind::FrameState])| {
            pair[0]
                .sp
                .zip(pair[1].sp)
                .is_some_and(|(start, end)| (start..end).contains(&frame.anchor))
        };
        let Some((native, _)) = natives.find(holds_anchor) else {
            break;
        };
        while let Some(evaluator) = evaluators.next_if(|&it| it <= native) {
            // The sampled one may be just setting up or leaving. Any other runs another interpreter.
            runs.extend(
                (0 < evaluator && evaluator < native).then_some((evaluator, Run::UnknownPython)),
            );
        }
        runs.push((native, Run::Frames(placed..index + 1)));
        placed = index + 1;
    }
    (runs, placed)
}

/// Up to 3.10 each Python frame has a native one, which links it a moment after it starts.
fn by_order(
    chain: &Chain,
    evaluators: &[usize],
    walked: &Walked<'_>,
) -> Option<(Vec<(usize, Run)>, usize)> {
    let is_unlinked =
        walked.is_whole && chain.is_whole && evaluators.len() == chain.frames.len() + 1;
    let evaluators = &evaluators[usize::from(is_unlinked)..];
    if let (Some(&evaluator), Some(frame)) = (evaluators.first(), chain.frames.first())
        && !is_on_stack(frame, evaluator, walked)
    {
        return None;
    }
    let pairs = evaluators.iter().zip(0..chain.frames.len());
    let runs: Vec<_> = pairs
        .map(|(&native, at)| (native, Run::Frames(at..at + 1)))
        .collect();
    let placed = runs.len();
    Some((runs, placed))
}

/// Whoever calls the evaluator keeps the frame, so this tells the thread's own from another's.
fn is_on_stack(frame: &RawFrame, evaluator: usize, walked: &Walked<'_>) -> bool {
    let (Some(start), Some(sp)) = (walked.sampled.sp(), walked.frames[evaluator].sp) else {
        return false;
    };
    // A callee may have saved the register that holds it.
    let places =
        (start.max(sp.saturating_sub(MAX_SEARCH))..sp.saturating_add(MAX_SEARCH)).step_by(8);
    let registers = (0..32).filter_map(|number| walked.sampled.get(number));
    registers
        .chain(places.filter_map(|it| walked.stack.word(it)))
        .any(|it| it == frame.anchor)
}
