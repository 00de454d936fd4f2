//! The text of each view. By default that is a summary, the top functions and a call tree.

use std::io::{self, Write};

use super::table::MIN_NAME_WIDTH;
use super::{
    kernel_locks, queues, routes, stalls, text_functions, text_inferred, text_sorted, text_tree,
    waits, wakers,
};
use crate::fit::{truncate, wrap};
use crate::profile::Profile;
use crate::query::Query;
use crate::tree::Tree;
use crate::{Style, View};

/// The call tree is built whole before it is pruned, at about 160 bytes a node.
const MAX_NODES: usize = 2_000_000;
/// Of the summary's texts.
const INDENT: usize = 10;

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    if profile.view == View::Wall {
        routes::write_opening(profile, style, out)?;
    }
    write_summary(profile, style, out)?;
    if profile.is_empty() {
        return Ok(());
    }
    let [busy, idle] = profile.busy_and_idle();
    match profile.view {
        View::Stalls => stalls::write(profile, style, out),
        View::KernelLocks => kernel_locks::write(profile, style, out),
        View::Wakers => {
            wakers::write(profile, style, out)?;
            write_tree(profile, &busy, style, out, omissions)
        }
        View::CriticalPath => {
            routes::write(profile, style, out)?;
            write_tree(profile, &profile.query(), style, out, omissions)?;
            queues::write(profile, style, out)
        }
        View::Cpu | View::OffCpu | View::Wall => {
            write_shares_note(&busy, &idle, out)?;
            match style.columns.is_empty() {
                true => text_functions::write(profile, &busy, style, out)?,
                false => text_sorted::write(profile, &busy, style, out)?,
            }
            write_tree(profile, &busy, style, out, omissions)?;
            queues::write(profile, style, out)?;
            waits::write_idle(profile, &idle, style, out)
        }
    }
}

pub(super) fn write_shares_note(
    busy: &Query<'_>,
    idle: &Query<'_>,
    out: &mut dyn Write,
) -> io::Result<()> {
    if idle.stacks().next().is_none() {
        return Ok(());
    }
    let amount = busy.profile.unit.amount(busy.weight().total);
    writeln!(
        out,
        "\nShares are of the {amount} that remain without the threads that only wait for work."
    )
}

fn write_tree(
    profile: &Profile,
    stacks: &Query<'_>,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    if profile.metadata.has_stacks && style.call_tree {
        let (tree, note) = Tree::abridged(profile, stacks, style, MAX_NODES);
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
    let room = style.width.unwrap_or(usize::MAX).saturating_sub(INDENT);
    let command = profile.metadata.command.as_ref();
    let fields = [
        (
            "Command:",
            command.map(|it| truncate(it, room.max(MIN_NAME_WIDTH))),
        ),
        ("Machine:", profile.metadata.machine.clone()),
        ("Profile:", Some(profile.headline())),
        (
            "Stacks:",
            (!profile.is_empty()).then(|| profile.completeness()),
        ),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(heading, text)| Some((heading, text?)));
    let notes = profile.notes.iter().map(|note| ("Note:", note.clone()));
    write_fields(fields.chain(notes), style, out)
}

/// Each text beside its heading.
pub(super) fn write_fields(
    fields: impl IntoIterator<Item = (&'static str, String)>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let width = style.width.unwrap_or(usize::MAX);
    fields.into_iter().try_for_each(|(heading, text)| {
        writeln!(
            out,
            "{}",
            wrap(&format!("{heading:INDENT$}{text}"), INDENT, width)
        )
    })
}
