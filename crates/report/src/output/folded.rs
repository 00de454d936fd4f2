//! Folded stacks: `root;caller;leaf COUNT`.

use std::io::{self, Write};

use prec_util::human::{number, percent};
use rustc_hash::FxHashMap;

use crate::intern::Interner;
use crate::label::Label;
use crate::profile::{Profile, Unit};
use crate::query::Query;
use crate::{Comparison, Style};

/// Each line repeats its callers, so a runaway recursion with long names could fill a disk.
const MAX_BYTES: usize = 64 << 20;
/// Lines up to this size are never shortened, however many there are.
const MIN_LINE_LIMIT: usize = 64 << 10;
/// The most that a space, a count and a newline add to a stack.
const COUNT_BYTES: usize = 21;

/// Stacks that differ only in binary, or in being inlined, read the same and make one line.
#[derive(Default)]
struct Lines {
    texts: Interner<String>,
    /// By the numbers of a line's texts, the root first.
    /// A comparison has two weights, and a profile only the first.
    weights: FxHashMap<Vec<u32>, [u64; 2]>,
}

impl Lines {
    fn of(stacks: &Query<'_>, side_of: impl Fn(u32) -> usize, style: &Style) -> Self {
        let profile = stacks.profile;
        let (mut lines, mut of_frame) = (Self::default(), FxHashMap::default());
        for stack in stacks.visible().stacks() {
            let prefix = Label::prefix(stack, style);
            let mut line: Vec<_> = prefix.map(|label| lines.text(label)).collect();
            let first_frame = line.len();
            for frame in stack.raw_frames() {
                let text = || lines.text(Label::of_frame(profile, Some(frame)));
                line.push(*of_frame.entry(frame).or_insert_with(text));
            }
            line[first_frame..].reverse();
            line.extend(Label::leaf(stack).map(|label| lines.text(label)));
            let mut weights = [0; 2];
            weights[side_of(stack.entry.thread)] = stack.weight().total;
            lines.add(line, weights);
        }
        lines
    }

    /// The format has no escapes.
    fn text(&mut self, label: Label) -> u32 {
        self.texts.intern(label.text.replace(';', ":"))
    }

    fn add(&mut self, mut line: Vec<u32>, weights: [u64; 2]) {
        line.shrink_to_fit();
        let sums = self.weights.entry(line).or_default();
        *sums = [0, 1].map(|side| sums[side].saturating_add(weights[side]));
    }

    fn size(&self, text: u32) -> usize {
        self.texts[text].len() + 1
    }

    fn line_size(&self, line: &[u32]) -> usize {
        line.iter().map(|&text| self.size(text)).sum::<usize>() + COUNT_BYTES
    }

    /// The size to which the longest lines must shrink for all to fit into [`MAX_BYTES`].
    fn max_line_size(&self) -> Option<usize> {
        let mut sizes: Vec<_> = self.weights.keys().map(|it| self.line_size(it)).collect();
        sizes.sort_unstable();
        let mut room = MAX_BYTES;
        for (index, &size) in sizes.iter().enumerate() {
            let share = room / (sizes.len() - index);
            if size > share {
                return Some(share.max(MIN_LINE_LIMIT));
            }
            room -= size;
        }
        None
    }

    /// Puts `pseudo_frame` in place of the middle of each line over `max_size`. Returns their weight.
    fn abridge(&mut self, max_size: usize, pseudo_frame: Label) -> u64 {
        let pseudo_frame = self.text(pseudo_frame);
        let half = (max_size - self.size(pseudo_frame) - COUNT_BYTES) / 2;
        let mut abridged = 0u64;
        for (mut line, weight) in std::mem::take(&mut self.weights) {
            if self.line_size(&line) > max_size {
                let fits = |size: &mut usize, &text: &u32| {
                    *size += self.size(text);
                    (*size <= half).then_some(())
                };
                let head = line.iter().scan(0, fits).count();
                let tail = line.iter().rev().scan(0, fits).count();
                line.splice(head..line.len() - tail, [pseudo_frame]);
                abridged = abridged.saturating_add(weight[0]).saturating_add(weight[1]);
            }
            self.add(line, weight);
        }
        abridged
    }
}

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    let lines = Lines::of(&profile.query(), |_| 0, style);
    write_lines(profile, lines, 1, out, omissions)
}

/// Each line has both counts, as flamegraph.pl and inferno read them.
pub(super) fn write_comparison(
    comparison: &Comparison,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    let mut lines = Lines::of(&comparison.stacks(), |it| comparison.side_of(it), style);
    if comparison.by_share {
        let total = |side: usize| {
            lines
                .weights
                .values()
                .map(|it| it[side] as f64)
                .sum::<f64>()
        };
        let factor = total(0) / total(1).max(1.0);
        (lines.weights.values_mut()).for_each(|it| it[1] = (it[1] as f64 * factor) as u64);
    }
    write_lines(&comparison.profile, lines, 2, out, omissions)
}

fn write_lines(
    profile: &Profile,
    mut lines: Lines,
    sides: usize,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    if let Some(max_size) = lines.max_line_size()
        && let weight @ 1.. = lines.abridge(max_size, Label::of_frame(profile, None))
    {
        omissions.push(format!(
            "Stacks longer than {} bytes ({} of the profile) show only their first and last frames. --format pprof keeps every frame.",
            number(max_size as u64),
            percent(weight, profile.query().weight().total)
        ));
    }
    let text = |&text: &u32| lines.texts[text].as_str();
    let mut sorted: Vec<_> = lines.weights.iter().collect();
    sorted.sort_unstable_by(|(a, _), (b, _)| {
        let shared = a.iter().zip(*b).take_while(|(a, b)| a == b).count();
        a.get(shared).map(text).cmp(&b.get(shared).map(text))
    });

    let divisor = if profile.unit == Unit::Nanoseconds {
        1000
    } else {
        1
    };
    // Each line's rounding error goes to the next, so that the total is right.
    let mut carried = [divisor / 2; 2];
    for (line, weights) in sorted {
        let sums = [0, 1].map(|side| weights[side].saturating_add(carried[side]));
        carried = sums.map(|it| it % divisor);
        if sums.iter().any(|&it| it >= divisor) {
            let stack: Vec<_> = line.iter().map(text).collect();
            let counts = sums.map(|it| (it / divisor).to_string());
            writeln!(out, "{} {}", stack.join(";"), counts[..sides].join(" "))?;
        }
    }
    Ok(())
}
