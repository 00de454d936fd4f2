//! Lists the branches of the call tree that have inferred frames.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;

use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::profile::Profile;
use crate::tree::Tree;

/// A branch that is at least this percent inferred takes one row, with all that is below it.
const MIN_BRANCH_PERCENT: u128 = 90;

pub(super) fn write(
    profile: &Profile,
    tree: &Tree,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let name = |path| tree.label(path).map_or("", |label| label.text.as_str());
    // The inferred weight, the weight that it is a part of, the node and its caller.
    let mut rows = Vec::new();
    let mut pending = vec![(Tree::ROOT, Tree::ROOT)];
    while let Some((path, caller)) = pending.pop() {
        let node = tree.node(path);
        if path != Tree::ROOT
            && u128::from(node.weight.inferred) * 100
                >= u128::from(node.weight.total) * MIN_BRANCH_PERCENT
        {
            rows.push((node.weight.inferred, node.weight.total, path, caller));
            continue;
        }
        let mut own = node.weight.inferred;
        for &child in node.children.iter().rev() {
            if let inferred @ 1.. = tree.node(child).weight.inferred {
                own = own.saturating_sub(inferred);
                pending.push((child, path));
            }
        }
        rows.extend((own > 0).then_some((own, node.weight.total, path, caller)));
    }
    if rows.is_empty() {
        return Ok(());
    }
    rows.sort_by_key(|&(inferred, ..)| Reverse(inferred));
    let whole = tree.node(Tree::ROOT).weight.total;
    let mut table = Table::new(["Inferred", "", "Of branch", "Branch", "Caller"], 3);
    for &(inferred, total, path, caller) in rows.iter().take(style.rows) {
        table.rows.push([
            percent(inferred, whole),
            profile.unit.amount(inferred),
            percent(inferred, total),
            name(path).to_owned(),
            name(caller).to_owned(),
        ]);
    }
    writeln!(out, "\nWhere in the tree stacks have inferred frames")?;
    table.write(style.width, out)?;
    write_omitted_count(rows.len(), style, out)
}
