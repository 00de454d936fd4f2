//! The default report: a summary, the top functions and a call tree.

use std::io::{self, Write};

use super::table::MIN_NAME_WIDTH;
use super::{text_functions, text_inferred, text_tree};
use crate::Style;
use crate::fit::{truncate, wrap};
use crate::profile::Profile;
use crate::tree::Tree;

/// The call tree is built whole before it is pruned, at about 160 bytes a node.
const MAX_NODES: usize = 2_000_000;

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    write_summary(profile, style, out)?;
    if profile.is_empty() {
        return Ok(());
    }
    text_functions::write(profile, style, out)?;
    if profile.metadata.has_stacks {
        let (tree, note) = Tree::abridged(profile, style, MAX_NODES);
        text_tree::write(profile, &tree, style, out)?;
        if let Some(note) = note {
            writeln!(
                out,
                "{}",
                wrap(
                    &format!("Note: {note}"),
                    6,
                    style.width.unwrap_or(usize::MAX)
                )
            )?;
            omissions.push(note);
        }
        text_inferred::write(profile, &tree, style, out)?;
    }
    Ok(())
}

pub(super) fn write_summary(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    const INDENT: usize = 10;
    let width = style.width.unwrap_or(usize::MAX);
    let room = width.saturating_sub(INDENT).max(MIN_NAME_WIDTH);
    let lines = [
        (
            "Command:",
            profile
                .metadata
                .command
                .as_ref()
                .map(|command| truncate(command, room)),
        ),
        ("Machine:", profile.metadata.machine.clone()),
        ("Profile:", Some(profile.headline())),
        (
            "Stacks:",
            (!profile.is_empty()).then(|| profile.completeness()),
        ),
    ];
    let notes = profile
        .notes
        .iter()
        .map(|note| ("Note:", Some(note.clone())));
    for (heading, text) in lines.into_iter().chain(notes) {
        if let Some(text) = text {
            writeln!(
                out,
                "{}",
                wrap(&format!("{heading:INDENT$}{text}"), INDENT, width)
            )?;
        }
    }
    Ok(())
}
