//! Folded stacks: `root;caller;leaf COUNT`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::Style;
use crate::abridge::MaxDepth;
use crate::profile::{Profile, Unit};
use crate::tree::Tree;

/// Each line repeats its callers, so a runaway recursion with long names could fill a disk.
const MAX_DEEP_BYTES: usize = 64 << 20;

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    let depth = MaxDepth::to_save(profile, MAX_DEEP_BYTES);
    omissions.extend(depth.note(profile));
    let tree = Tree::new(profile, style, depth);
    // The format has no escapes.
    let texts: Vec<String> = tree
        .labels
        .values()
        .iter()
        .map(|label| label.text.replace(';', ":"))
        .collect();
    let divisor = if profile.unit == Unit::Nanoseconds {
        1000
    } else {
        1
    };
    // Each line's rounding error goes to the next, so that the total is right.
    let mut carried = divisor / 2;

    // Nodes that differ only in binary, or in being inlined, read the same and make one line.
    let mut stack: Vec<&str> = Vec::new();
    let mut pending = vec![(0, None, vec![Tree::ROOT])];
    while let Some((depth, text, paths)) = pending.pop() {
        stack.truncate(depth);
        stack.extend(text);
        let mut children = BTreeMap::<&str, Vec<_>>::new();
        for node in paths.into_iter().map(|path| tree.node(path)) {
            carried = node.own.saturating_add(carried);
            for &child in &node.children {
                let text = tree
                    .label_number(child)
                    .map_or("", |label| &texts[label as usize]);
                children.entry(text).or_default().push(child);
            }
        }
        if carried >= divisor {
            writeln!(out, "{} {}", stack.join(";"), carried / divisor)?;
            carried %= divisor;
        }
        pending.extend(
            children
                .into_iter()
                .rev()
                .map(|(text, paths)| (stack.len(), Some(text), paths)),
        );
    }
    Ok(())
}
