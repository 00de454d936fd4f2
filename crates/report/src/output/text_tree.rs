//! The call tree as text, pruned to what can be read at a glance.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;
use rustc_hash::FxHashSet;
use unicode_width::UnicodeWidthStr;

use super::boilerplate::is_boilerplate;
use super::table::MIN_NAME_WIDTH;
use crate::Style;
use crate::fit::fit;
use crate::intern::PathId;
use crate::label::Role;
use crate::profile::{BinaryKind, Profile};
use crate::tree::{Node, Tree};

/// The smallest of these limits that keeps the tree within `TARGET_LINES` is used.
const PERCENT_LIMITS: [f64; 5] = [1.0, 2.0, 3.0, 5.0, 10.0];
const TARGET_LINES: usize = 60;
/// The tree may grow to this, if it then has all of the user's functions.
const MAX_LINES: usize = 100;
/// Of a longer run of frames that each lead only to the next, just the two ends are shown.
const RUN_HEAD: usize = 2;
const RUN_TAIL: usize = 4;

/// Which frames of a long run are shown.
#[derive(Clone, Copy, PartialEq)]
enum Keep {
    All,
    /// Its ends, and each of the user's functions once.
    UserFunctions,
    Ends,
}

struct Line {
    /// The node, or else the number of frames left out here.
    node: Result<PathId, usize>,
    branches: String,
}

pub(super) fn write(
    profile: &Profile,
    tree: &Tree,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some((limit, lines)) = pruned(tree, style) else {
        return Ok(());
    };
    writeln!(
        out,
        "\nCall tree down to {limit}% (see --percent-limit)\n   Total    Self"
    )?;
    let total = tree.node(Tree::ROOT).weight.total;
    let numbers = |node: &Node| {
        let own = (node.self_weight > 0).then(|| percent(node.self_weight, total));
        format!(
            "{:>8}{:>8}",
            percent(node.weight.total, total),
            own.unwrap_or_default()
        )
    };
    write_lines(profile, tree, lines, numbers, style, out)
}

/// Each frame of `tree` is called by its children. Shares are of `total`.
pub(super) fn write_callers(
    profile: &Profile,
    tree: &Tree,
    total: u64,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some((limit, lines)) = pruned(tree, style) else {
        return Ok(());
    };
    writeln!(
        out,
        "\nCallers, each below what it calls, down to {limit}% of the function"
    )?;
    let width = profile
        .unit
        .amount(tree.node(Tree::ROOT).weight.total)
        .len()
        .max(8)
        + 2;
    let numbers = |node: &Node| {
        let weight = node.weight.total;
        format!(
            "{:>8}{:>width$}",
            percent(weight, total),
            profile.unit.amount(weight)
        )
    };
    write_lines(profile, tree, lines, numbers, style, out)
}

/// The least percentage that is shown, and the lines.
fn pruned(tree: &Tree, style: &Style) -> Option<(f64, Vec<Line>)> {
    let total = tree.node(Tree::ROOT).weight.total;
    let min_weight = |limit: f64| (total as f64 * limit / 100.0).ceil() as u64;
    let keep = style.percent_limit.map_or(Keep::Ends, |_| Keep::All);
    let mut pruned = (0.0, Vec::new());
    for limit in style
        .percent_limit
        .map_or(PERCENT_LIMITS.to_vec(), |limit| vec![limit])
    {
        let lines = lines(tree, min_weight(limit), keep);
        if lines.is_empty() {
            break;
        }
        pruned = (limit, lines);
        if pruned.1.len() <= TARGET_LINES {
            break;
        }
    }
    let (limit, short) = Some(pruned).filter(|it| !it.1.is_empty())?;
    let longer = (keep == Keep::Ends).then(|| lines(tree, min_weight(limit), Keep::UserFunctions));
    Some((
        limit,
        longer.filter(|it| it.len() <= MAX_LINES).unwrap_or(short),
    ))
}

fn write_lines(
    profile: &Profile,
    tree: &Tree,
    lines: Vec<Line>,
    numbers: impl Fn(&Node) -> String,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let indent = numbers(tree.node(Tree::ROOT)).len() + 2;
    for Line { node, branches } in lines {
        let path = match node {
            Ok(path) => path,
            Err(count) => {
                writeln!(out, "{:indent$}{branches}... {count} frames", "")?;
                continue;
            }
        };
        let (node, Some(label)) = (tree.node(path), tree.label(path)) else {
            continue;
        };
        let start = format!("{}  {branches}", numbers(node));
        let mut end = match label.role {
            Role::Code { inlined: true, .. } => " (inlined)".to_owned(),
            Role::Code {
                kind: BinaryKind::Kernel,
                ..
            } => " [k]".to_owned(),
            Role::Code {
                kind: BinaryKind::Jit,
                ..
            } => " [jit]".to_owned(),
            _ => String::new(),
        };
        if label.role == Role::Group {
            end = format!(" ({})", profile.unit.phrase(node.weight.total));
        }
        let room = style
            .width
            .unwrap_or(usize::MAX)
            .saturating_sub(start.width() + end.len());
        writeln!(
            out,
            "{start}{}{end}",
            fit(&label.text, room.max(MIN_NAME_WIDTH))
        )?;
    }
    Ok(())
}

/// A function's only callee is printed directly below it, so indentation grows only at branches.
fn lines(tree: &Tree, min_weight: u64, keep: Keep) -> Vec<Line> {
    let shown_children = |path: PathId| {
        let mut children = tree.node(path).children.clone();
        children.retain(|&child| tree.node(child).weight.total >= min_weight);
        children.sort_by_key(|&child| Reverse(tree.node(child).weight.total));
        children
    };
    let mut lines = Vec::new();
    let roots = shown_children(Tree::ROOT).into_iter().rev();
    let mut pending: Vec<_> = roots
        .map(|path| (path, String::new(), String::new()))
        .collect();
    while let Some((first, branch, indent)) = pending.pop() {
        let mut run = vec![first];
        let mut children = shown_children(first);
        while let [only] = children[..] {
            run.push(only);
            children = shown_children(only);
        }
        let mut nodes = abridged(tree, &run, min_weight, keep).into_iter();
        lines.extend(nodes.next().map(|node| Line {
            node,
            branches: branch,
        }));
        lines.extend(nodes.map(|node| Line {
            node,
            branches: indent.clone(),
        }));
        for (index, &child) in children.iter().rev().enumerate() {
            let (branch, below) = if index == 0 {
                ("└ ", "  ")
            } else {
                ("├ ", "│ ")
            };
            pending.push((
                child,
                format!("{indent}{branch}"),
                format!("{indent}{below}"),
            ));
        }
    }
    lines
}

/// Keeps the ends of a run, and the frames in it that have self time or are not code.
fn abridged(
    tree: &Tree,
    run: &[PathId],
    min_weight: u64,
    keep: Keep,
) -> Vec<Result<PathId, usize>> {
    let role = |path| tree.label(path).map(|label| label.role);
    let is_kernel = |path| {
        matches!(
            role(path),
            Some(Role::Code {
                kind: BinaryKind::Kernel,
                ..
            })
        )
    };
    // The user frames before a system call say more than the kernel's path to the scheduler.
    let user_end = run
        .iter()
        .rposition(|&path| !is_kernel(path) && role(path) != Some(Role::Wait));
    let waits = role(run[run.len() - 1]) == Some(Role::Wait);
    let near = |end: usize, index: usize| (index..index + RUN_TAIL).contains(&end);
    let mut seen = FxHashSet::default();
    let mut is_new_user_function = |path| {
        tree.label(path).is_some_and(|label| match label.role {
            Role::Code { kind, .. } => {
                !is_boilerplate(&label.text, &label.binary, kind) && seen.insert(label)
            }
            _ => false,
        })
    };
    let mut is_kept = |index: usize| {
        let path = run[index];
        keep == Keep::All
            || keep == Keep::UserFunctions && is_new_user_function(path)
            || index < RUN_HEAD
            || !waits && near(run.len() - 1, index)
            || user_end.is_some_and(|end| near(end, index))
            || tree.node(path).self_weight >= min_weight.max(1)
            || !matches!(role(path), Some(Role::Code { .. }))
    };
    let frames: Vec<_> = (0..run.len())
        .map(|index| (run[index], is_kept(index)))
        .collect();
    let groups = frames.chunk_by(|a, b| a.1 == b.1);
    groups
        .flat_map(|group| match group[0].1 || group.len() <= 2 {
            true => group.iter().map(|&(path, _)| Ok(path)).collect(),
            false => vec![Err(group.len())],
        })
        .collect()
}
