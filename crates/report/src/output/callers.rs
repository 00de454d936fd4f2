//! One function's callers, as a tree that grows towards the root, and its callees.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;
use rustc_hash::FxHashMap;

use super::table::{Table, write_omitted_count};
use super::text::{write_shares_note, write_summary};
use super::text_tree;
use crate::Style;
use crate::label::Label;
use crate::profile::{Frame, Profile};
use crate::query::{Function, Query, Weight};
use crate::tree::Tree;

/// Of a stack's callers, the nearest.
const MAX_DEPTH: usize = 256;
/// A name such as `new` can mean hundreds.
const MAX_FUNCTIONS: usize = 5;

impl Profile {
    /// Writes the summary, and the callers and callees of each of `functions`.
    #[doc(hidden)]
    pub fn write_callers(
        &self,
        functions: &[Function<'_>],
        style: &Style,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        for_each_function(self, functions, style, out, |stacks, function, out| {
            stacks.write_callers(function, style, out)
        })
    }
}

/// Writes the summary, and then calls `write` with the stacks that the tables of functions show.
pub(super) fn for_each_function<'a>(
    profile: &'a Profile,
    functions: &[Function<'a>],
    style: &Style,
    out: &mut dyn Write,
    mut write: impl FnMut(&Query<'a>, Function<'a>, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    write_summary(profile, style, out)?;
    let ([busy, idle], shown) = (
        profile.busy_and_idle(),
        &functions[..functions.len().min(MAX_FUNCTIONS)],
    );
    let stacks = match shown.iter().all(|&it| busy.around(it).next().is_some()) {
        true => write_shares_note(&busy, &idle, out).map(|()| busy)?,
        false => profile.query(),
    };
    shown.iter().try_for_each(|&it| write(&stacks, it, out))?;
    match functions.len() - shown.len() {
        0 => Ok(()),
        more => writeln!(
            out,
            "\n{more} more have that name, such as {}; give more of it.",
            functions[shown.len()].name()
        ),
    }
}

impl<'a> Query<'a> {
    /// Writes a line on `function`, its callers and its callees.
    #[doc(hidden)]
    pub fn write_callers(
        &self,
        function: Function<'a>,
        style: &Style,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (profile, total) = (self.profile, self.weight().total);
        write_heading(self, function, out)?;
        let label = |function| Label::of_frame(profile, Some(Frame::of(function)));
        let paths = self.around(function).map(|(stack, around)| {
            let mut labels: Vec<_> = around
                .callers
                .iter()
                .take(MAX_DEPTH)
                .map(|&it| label(it))
                .collect();
            match around.callers.len() > MAX_DEPTH {
                true => labels.push(Label::of_frame(profile, None)),
                false => labels.extend(
                    Label::roots(stack, style).chain(labels.is_empty().then(Label::thread_start)),
                ),
            }
            labels.insert(0, label(function.id));
            (labels, around.weight)
        });
        text_tree::write_callers(profile, &Tree::of_paths(paths), total, style, out)?;

        let mut callees = FxHashMap::<u32, Weight>::default();
        for (callee, weight) in self
            .around(function)
            .filter_map(|(_, it)| Some((it.callee?, it.weight)))
        {
            *callees.entry(callee).or_default() += weight;
        }
        let mut callees: Vec<_> = callees
            .into_iter()
            .map(|it| (Reverse(it.1.total), label(it.0)))
            .collect();
        callees.sort_by(|a, b| (a.0, &a.1.text).cmp(&(b.0, &b.1.text)));
        if callees.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(["Total", "", "Function", "Binary"], 2);
        for (Reverse(weight), label) in callees.iter().take(style.rows) {
            let (share, amount) = (percent(*weight, total), profile.unit.amount(*weight));
            (table.rows).push([share, amount, label.text.clone(), label.binary.clone()]);
        }
        writeln!(out, "\nCallees")?;
        table.write(style.width, out)?;
        write_omitted_count(callees.len(), style, out)
    }
}

/// The function's name, its weights, and how much of them is in doubt.
pub(super) fn write_heading<'a>(
    stacks: &Query<'a>,
    function: Function<'a>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let [mut all, mut own, mut inlined] = [Weight::default(); 3];
    for (_, around) in stacks.around(function) {
        all += around.weight;
        own += if around.callee.is_none() {
            around.weight
        } else {
            Weight::default()
        };
        inlined += if around.is_inlined {
            around.weight
        } else {
            Weight::default()
        };
    }
    let (unit, total) = (stacks.profile.unit, stacks.weight().total);
    let [own_text, all_text] =
        [own, all].map(|it| format!("{} ({})", percent(it.total, total), unit.phrase(it.total)));
    write!(
        out,
        "\n{} in {}: self {own_text}, total {all_text}",
        function.name(),
        function.binary()
    )?;
    for (part, what) in [
        (inlined.total, "inlined into its callers"),
        (all.waiting, "waiting"),
        (all.inferred, "in inferred stacks"),
        (all.estimated, "estimated"),
    ] {
        if part > 0 {
            write!(out, ", {} of it {what}", percent(part, all.total))?;
        }
    }
    writeln!(out)
}
