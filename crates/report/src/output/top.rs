//! The table of `prec top`.

use std::cmp::Reverse;

use prec_util::human::{duration, percent};
use rustc_hash::FxHashMap;

use super::table::Table;
use crate::Style;
use crate::hotspot::Hotspot;
use crate::query::{Function, Query};

/// Lines of text, the heaviest first.
#[derive(Debug, Default)]
pub struct TopTable<'a> {
    /// The names of the columns.
    pub heading: String,
    /// Each with its function, if it has one.
    pub rows: Vec<(String, Option<Function<'a>>)>,
    /// How many more there are than [`Style::rows`].
    pub omitted: usize,
}

impl<'a> Query<'a> {
    /// The functions that run, or those that wait with the kinds of their waits. The stacks should
    /// be all of one or all of the other.
    #[doc(hidden)]
    pub fn top_table(&self, style: &Style) -> TopTable<'a> {
        let (profile, whole) = (self.profile, self.weight());
        let groups = self.visible().group_by(Hotspot::of).into_iter();
        let mut groups: Vec<_> = groups
            .map(|(hotspot, stacks)| (hotspot, stacks.weight(), stacks))
            .collect();
        groups.sort_by_key(|it| Reverse(it.1.total));
        let omitted = groups.split_off(groups.len().min(style.rows)).len();
        let totals = self.functions().into_iter();
        let totals: FxHashMap<_, _> = totals
            .map(|it| (it.function.id, it.total_weight.total))
            .collect();
        let mut table = match whole.waiting > 0 {
            true => Table::new(
                [
                    "Share", "Time", "Longest", "Kind", "Function", "Binary", "Process",
                ],
                3,
            ),
            false => Table::new(
                ["Self", "", "Total", "", "Function", "Binary", "Process"],
                3,
            ),
        };
        for (hotspot, weight, stacks) in &groups {
            let processes = stacks.group_by(|it| it.process_name());
            let heaviest = processes.iter().max_by_key(|it| it.1.weight().total);
            let mut process = heaviest.map_or(String::new(), |it| it.0.to_string());
            process += &if processes.len() > 1 {
                format!(" +{}", processes.len() - 1)
            } else {
                String::new()
            };
            let total = hotspot.function.as_ref().ok().and_then(|it| totals.get(it));
            let (third, kind) = match hotspot.wait {
                Some(kind) => (duration(stacks.totals().longest), kind.name()),
                None => (
                    percent(total.copied().unwrap_or(weight.total), whole.total),
                    "",
                ),
            };
            let tilde = if weight.estimated > 0 { "~" } else { "" };
            let amount = tilde.to_owned() + &profile.unit.amount(weight.total);
            let [kind, name, binary] =
                [kind, hotspot.name(profile), hotspot.binary(profile)].map(String::from);
            (table.rows).push([
                percent(weight.total, whole.total),
                amount,
                third,
                kind,
                name,
                binary,
                process,
            ]);
        }
        let mut lines = table.lines(style.width).into_iter();
        let functions = groups
            .iter()
            .map(|it| Some(profile.function(*it.0.function.as_ref().ok()?)));
        TopTable {
            heading: lines.next().unwrap_or_default(),
            rows: lines.zip(functions).collect(),
            omitted,
        }
    }
}
