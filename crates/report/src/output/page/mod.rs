//! The page: one HTML file with the recording's events and the script that explores them.
//!
//! All that comes from the recording is in one block of base64, but for the title. The script makes
//! only text nodes of it, and the page's policy forbids markup from strings and any request.

mod columns;
mod events;
mod lanes;
mod rows;
mod source;
mod tree;

use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prec_format::WaitNote;
use prec_util::time::nanos;
use serde_json::{Map, Value, json};

use super::svg::Xml;
use crate::collect::MAX_STACK_DISTANCE;
use crate::profile::Profile;
use crate::summary::Summary;
use crate::tracks::Tracks;
use crate::{Comparison, Style, View};
use columns::Columns;

macro_rules! modules {
    ($($name:literal),*) => {
        [$((concat!("prec/", $name, ".js"), include_str!(concat!("script/", $name, ".js")))),*]
    };
}

const MODULES: &[(&str, &str)] = &modules![
    "around",
    "bar",
    "boxes",
    "data",
    "details",
    "dom",
    "flame",
    "format",
    "functions",
    "lanes",
    "main",
    "merged",
    "noise",
    "selection",
    "state",
    "summary",
    "sums",
    "table",
    "timeline",
    "waits",
    "weigh"
];

pub(super) fn write(
    profile: &Profile,
    comparison: Option<&Comparison>,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    if profile.tracks.is_empty() || matches!(profile.view, View::Wakers | View::KernelLocks) {
        return Err(io::Error::other("the profile was not read for a page"));
    }
    let mut columns = Columns::default();
    let mut header = rows::write(profile, comparison, style, &mut columns, omissions);
    let own = [profile.summary(String::new())];
    let summaries = comparison.map_or(&own[..], |it| &it.summaries);
    let sides = summaries.iter().zip(&profile.tracks).map(side);
    let has_paths = comparison.is_none() && !profile.tracks[0].paths.is_empty();
    let views = match profile.view {
        View::Wall => &["wall", "cpu", "waits", "path"][..3 + usize::from(has_paths)],
        View::Cpu => &["cpu"],
        View::CriticalPath => &["path"],
        _ => &["waits"],
    };
    let notes = comparison.map_or_else(|| profile.notes.clone(), Comparison::notes);
    let margin = nanos(MAX_STACK_DISTANCE);
    let about = [
        ("sides", Value::from_iter(sides)),
        ("views", json!(views)),
        ("notes", json!([&notes[..], omissions].concat())),
        ("cpuUnit", json!(profile.tracks[0].cpu_unit.word())),
        ("event", json!(profile.metadata.event)),
        ("byShare", json!(comparison.is_some_and(|it| it.by_share))),
        ("hasWakers", json!(profile.causes.has_wakeups)),
        ("arguments", json!(style.arguments)),
        ("filters", json!(style.filters)),
        (
            "margins",
            json!([margin, margin - nanos(WaitNote::MAX_UNBORROWED_DISTANCE)]),
        ),
    ];
    header.extend(about.map(|(key, value)| (key.to_owned(), value)));

    let url = |text| format!("data:text/javascript;base64,{}", STANDARD.encode(text));
    let imports = Map::from_iter(
        MODULES
            .iter()
            .map(|&(name, text)| (name.into(), url(text).into())),
    );
    write!(
        out,
        include_str!("page.html"),
        title = Xml(profile.title()),
        style = include_str!("page.css"),
        imports = json!({ "imports": imports }),
        data = STANDARD.encode(columns.pack(header)?),
    )
}

fn side((summary, tracks): (&Summary, &Tracks)) -> Value {
    let running = &tracks.running;
    json!({
        "name": summary.name,
        "command": summary.command,
        "machine": summary.machine,
        "date": summary.date,
        "began": summary.began,
        "headline": summary.headline,
        "stacks": summary.stacks,
        "pauses": Vec::from_iter(tracks.pauses.iter().map(|it| [it.start, it.end].map(|time| time.wrapping_sub(tracks.zero) as i64))),
        "hasAllCpus": tracks.has_all_cpus,
        "interval": running.interval,
        "isClock": running.is_clock,
        "isLossless": running.is_lossless,
        "seesAll": running.sees_all,
    })
}
