//! Which native frame evaluates which Python frames.

use std::ops::Range;

use super::capture::{Chain, PAUSED, RawFrame};
use super::layout::Entry;
use super::locals::Evaluating;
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
    /// The chain has ended early, and the stack dump tells the function.
    FromDump,
    /// Native frames that the walk did not reach.
    UnknownNative,
}

/// The runs by the index of their native frame, innermost first. `evaluators` are the indexes of the
/// frames that are known to evaluate Python. `evaluating` is what the stack dump shows of one. `None`
/// if the chain is not of this stack.
pub(super) fn place(
    chain: &Chain,
    kind: Entry,
    evaluators: &[usize],
    evaluating: impl Fn(usize) -> Evaluating,
    walked: &Walked<'_>,
) -> Option<Vec<(usize, Run)>> {
    // Only the sampled evaluator can be without a frame, while it sets up or leaves.
    if chain.frames.is_empty() && chain.is_whole && evaluators.iter().any(|&it| it > 0) {
        return None;
    }
    let (mut runs, placed) = match kind {
        Entry::None if chain.has_paused_frames() => by_code(chain, evaluators, evaluating)
            .or_else(|| by_order(chain, evaluators, walked))?,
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

/// In 3.9 and 3.10 a `throw()` links the generators that it passes, which have no native frames. So
/// each evaluator takes the next frame with its code, and those before that go with their callee.
fn by_code(
    chain: &Chain,
    evaluators: &[usize],
    evaluating: impl Fn(usize) -> Evaluating,
) -> Option<(Vec<(usize, Run)>, usize)> {
    let (mut runs, mut placed) = (Vec::<(usize, Run)>::new(), 0);
    // 3.9 does not link such a generator to its caller.
    let ends_early = chain.is_whole && chain.frames.last()?.is_paused();
    for (nth, &native) in evaluators.iter().enumerate() {
        let code = match evaluating(native) {
            Evaluating::Code(pointers, _) => pointers.code,
            Evaluating::Nothing if nth == 0 => continue,
            _ => return None,
        };
        let (rest, callee) = (&chain.frames[placed..], runs.last().map(|it| it.0));
        let has_code = |it: &RawFrame| it.code.address == code;
        match rest.iter().position(|it| has_code(it) || !it.is_paused()) {
            Some(passed) if has_code(&rest[passed]) => {
                let own = placed + passed;
                runs.push((callee.unwrap_or(native), Run::Frames(placed..own)));
                runs.push((native, Run::Frames(own..own + 1)));
                placed = own + 1;
            }
            // It has unlinked its frame.
            Some(_) if nth == 0 => {}
            Some(_) => return None,
            None if ends_early => {
                runs.extend(callee.map(|it| (it, Run::Frames(placed..chain.frames.len()))));
                runs.extend(evaluators[nth..].iter().map(|&it| (it, Run::FromDump)));
                return Some((runs, chain.frames.len()));
            }
            None if rest.is_empty() => break,
            None => return None,
        }
    }
    (placed > 0).then_some((runs, placed))
}

/// Up to 3.10 each Python frame has a native one, which links it a moment after it starts.
fn by_order(
    chain: &Chain,
    evaluators: &[usize],
    walked: &Walked<'_>,
) -> Option<(Vec<(usize, Run)>, usize)> {
    // Some of these may have no native frame, which only a count of both would show.
    let can_count = walked.is_whole && chain.is_whole;
    let mut callers = chain.frames.iter().skip(1);
    if (!can_count && callers.any(RawFrame::is_paused))
        || (evaluators.len() > 1 && chain.frames.last().is_some_and(RawFrame::is_paused))
    {
        return None;
    }
    let is_unlinked = can_count && evaluators.len() == chain.frames.len() + 1;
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
        .any(|it| it == frame.anchor & !PAUSED)
}
