//! The flame graph, with its root at the top, where a browser opens it however deep it is.
//!
//! The file holds a finished picture, for viewers that run no script, and the whole tree as data.
//! The script redraws from the data, so zoom and search also reach frames too thin for the picture.

use std::fmt::{self, Display};
use std::hash::BuildHasher;
use std::io::{self, Write};

use serde_json::json;

use prec_util::human::{number, percent};

use prec_format::Language;

use crate::fit::{fit, shorter_forms, truncate};
use crate::intern::PathId;
use crate::label::{Label, Role};
use crate::profile::{BinaryKind, Profile};
use crate::tree::{Node, Tree};
use crate::{Comparison, Style};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const HEADER_HEIGHT: usize = 112;
const ROW_HEIGHT: usize = 17;
/// The advance of the 12-pixel monospace font.
const CHAR_WIDTH: f64 = 7.23;
/// No window has room for a longer form of a name.
const MAX_LABEL_LENGTH: usize = 250;
const MIN_WIDTH: f64 = 0.5;
/// The most frames in the data, at about 15 bytes each, and in one picture, at about 200.
const MAX_NODES: usize = 1_000_000;
const MAX_DRAWN: usize = 40_000;

const USER: &str = "#f6b565";
const KERNEL: &str = "#ec8a8a";
/// Not Go's own blue, which would look like waiting.
const GO: &str = "#ee8fd8";
const JIT: &str = "#8fd08a";
const OFF_CPU: &str = "#8ab8ee";
const PSEUDO_FRAME: &str = "#cbb6e6";
const GROUP: &str = "#d5d5d5";
const INFERRED: &str = "#6b46a8";
pub(super) const UNCHANGED: &str = "#e4e4e4";

/// How a frame of a differential flame graph has changed.
pub(super) struct Shade {
    pub fill: String,
    pub text: String,
}

/// Text as XML content. Profiles hold no characters that XML forbids.
pub(super) struct Xml<'a>(pub &'a str);

impl Display for Xml<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            _ => fmt::Write::write_char(f, c),
        })
    }
}

/// The frames of a `comparison` are as wide as both sides together, so that what has gone shows too.
pub(super) fn write(
    profile: &Profile,
    comparison: Option<&Comparison>,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    let stacks = comparison.map_or_else(|| profile.query(), Comparison::stacks);
    let (mut tree, note) = Tree::abridged(profile, &stacks, style, MAX_NODES);
    let shades = comparison.map(|it| it.shades(&tree)).unwrap_or_default();
    omissions.extend(note);
    let total = tree.node(Tree::ROOT).weight.total;
    if let merged @ 1.. = tree.prune(MAX_NODES) {
        omissions.push(format!(
            "The flame graph holds at most {} frames, so the thinnest are merged ({} of the profile ends there). Narrow it with --comm, --from or --to.",
            number(MAX_NODES as u64),
            percent(merged, total)
        ));
    }
    let scale = (WIDTH - 2.0 * MARGIN) / total.max(1) as f64;
    let is_wide = |node: &Node| node.weight.total as f64 * scale >= MIN_WIDTH;
    let wide = tree
        .walk()
        .filter(|&(path, _)| is_wide(tree.node(path)))
        .count();
    if wide > MAX_DRAWN {
        omissions.push(format!(
            "Of {} frames that are wide enough to see, only the widest {} are drawn at once. Zoom in for the others.",
            number(wide as u64),
            number(MAX_DRAWN as u64)
        ));
    }
    let is_among_widest = tree.widest(MAX_DRAWN);
    let is_visible =
        |path, depth| is_wide(tree.node(path)) && is_among_widest(tree.node(path), depth);
    let deepest = tree
        .walk()
        .filter(|&(path, depth)| is_visible(path, depth))
        .map(|(_, depth)| depth)
        .max();
    let rows = deepest.unwrap_or(0) + 1;
    let height = HEADER_HEIGHT + rows * ROW_HEIGHT + MARGIN as usize;

    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="DejaVu Sans Mono, Menlo, monospace" font-size="12">"#
    )?;
    writeln!(
        out,
        "<title>{}</title>\n<style>{}</style>",
        Xml(profile.title()),
        include_str!("flamegraph.css")
    )?;
    writeln!(
        out,
        r#"<defs><pattern id="inferred" width="4" height="{ROW_HEIGHT}" patternUnits="userSpaceOnUse"><rect width="2" height="{ROW_HEIGHT}" fill="{INFERRED}"/></pattern></defs>"#
    )?;
    writeln!(
        out,
        r#"<rect width="100%" height="100%" fill="white"/><g id="frames">"#
    )?;
    let root = Label {
        text: "all".into(),
        role: Role::Group,
        binary: String::new(),
    };
    // The weight to the left of the next node at each depth.
    let mut starts = vec![0];
    for (path, depth) in tree.walk() {
        let node = tree.node(path);
        let start = starts[depth];
        starts.truncate(depth);
        starts.extend([node.weight.total.saturating_add(start), start]);
        if !is_visible(path, depth) {
            continue;
        }
        let label = tree.label(path).unwrap_or(&root);
        let (x, width) = (
            MARGIN + start as f64 * scale,
            node.weight.total as f64 * scale,
        );
        let y = HEADER_HEIGHT + depth * ROW_HEIGHT;
        let (amount, share) = (
            profile.unit.phrase(node.weight.total),
            percent(node.weight.total, total),
        );
        // The larger part colours the frame, and a bar shows the smaller one.
        let (running, [on_cpu, off_cpu]) =
            (node.weight.total - node.weight.waiting, colours(label));
        let shade = shades.get(path.index());
        let (fill, bar, lesser) = match (shade, node.weight.waiting > running) {
            (Some(shade), _) => (shade.fill.clone(), USER, 0),
            (None, true) => (off_cpu, USER, running),
            (None, false) => (on_cpu, OFF_CPU, node.weight.waiting),
        };
        let facts = shade.map_or_else(|| format!("{amount}, {share}"), |it| it.text.clone());
        let name = truncate(&label.text, MAX_LABEL_LENGTH);
        write!(out, "<g><title>{} ({}", Xml(&name), Xml(&facts))?;
        for (part, what) in [
            (node.weight.inferred, "from inferred stacks"),
            (node.weight.estimated, "estimated"),
        ] {
            if part > 0 {
                write!(out, ", {} {what}", Xml(&percent(part, node.weight.total)))?;
            }
        }
        write!(out, ")</title>")?;
        write!(
            out,
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="16" fill="{fill}"/>"#
        )?;
        if lesser > 0 {
            let (y, width) = (y + 13, lesser as f64 * scale);
            write!(
                out,
                r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="3" fill="{bar}"/>"#
            )?;
        }
        if node.weight.inferred > 0 {
            let width = node.weight.inferred as f64 * scale;
            write!(
                out,
                r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="2" fill="url(#inferred)"/>"#
            )?;
        }
        if let room @ 3.. = ((width - 5.0) / CHAR_WIDTH) as usize {
            write!(
                out,
                r#"<text x="{:.1}" y="{}">{}</text>"#,
                x + 3.0,
                y + 12,
                Xml(&fit(&label.text, room))
            )?;
        }
        writeln!(out, "</g>")?;
    }
    writeln!(out, "</g>")?;
    write_header(profile, comparison, omissions, out)?;
    write_data(profile, (&tree, &shades), &root, out)?;
    writeln!(
        out,
        "<script><![CDATA[\n{}]]></script>\n</svg>",
        include_str!("flamegraph.js")
    )
}

fn write_header(
    profile: &Profile,
    comparison: Option<&Comparison>,
    omissions: &[String],
    out: &mut dyn Write,
) -> io::Result<()> {
    let columns = ((WIDTH - 2.0 * MARGIN) / CHAR_WIDTH) as usize;
    writeln!(
        out,
        r#"<g id="header"><rect width="100%" height="{}" fill="white"/>"#,
        HEADER_HEIGHT - 4
    )?;
    writeln!(
        out,
        r#"<text x="{MARGIN}" y="22" font-size="15" font-weight="bold">{}</text>"#,
        Xml(&truncate(profile.title(), 80))
    )?;
    let own = profile.summary(String::new());
    let lines = match comparison {
        Some(it) => {
            let [before, after] = (it.summaries.each_ref()).map(|it| {
                [Some(&it.name), it.machine.as_ref(), it.date.as_ref()]
                    .into_iter()
                    .flatten()
            });
            let [before, after] = [before, after]
                .map(|it| truncate(&Vec::from_iter(it.cloned()).join(", "), columns / 2 - 5));
            [format!("From {before} to {after}"), it.verdict()]
        }
        None => {
            let origin = Vec::from_iter(own.machine.into_iter().chain(own.date)).join(", ");
            [origin, format!("{}. Stacks: {}", own.headline, own.stacks)]
        }
    };
    for (line, y) in lines.iter().zip([42, 62]) {
        writeln!(
            out,
            r#"<text x="{MARGIN}" y="{y}">{}</text>"#,
            Xml(&truncate(line, columns))
        )?;
    }
    let legend = [
        ("user", USER),
        ("kernel", KERNEL),
        ("JIT", JIT),
        ("off-CPU", OFF_CPU),
        ("cut or unknown", PSEUDO_FRAME),
    ];
    let mut x = MARGIN;
    let has = |&&language: &&Language| {
        (profile.code.binaries.iter()).any(|it| it.kind == BinaryKind::Runtime(language))
    };
    let languages = Language::ALL.iter().filter(has);
    let mut frames = profile.code.locations.iter().flat_map(|it| &it.frames);
    let go = frames.any(|it| it.go.is_some()).then_some(("Go", GO));
    let (legend, hint) = match comparison {
        Some(_) => (
            vec![
                ("grew", "#fa6e6e"),
                ("shrank", "#6ea0fa"),
                ("no change beyond noise", UNCHANGED),
            ],
            "(width: before + after)",
        ),
        None => (
            Vec::from_iter(
                languages
                    .map(|&it| (it.name(), colour_of(it)))
                    .chain(go)
                    .chain(legend),
            ),
            "(paler: inlined)",
        ),
    };
    for (name, fill) in legend {
        write!(
            out,
            r#"<rect x="{x:.0}" y="72" width="11" height="11" fill="{fill}"/>"#
        )?;
        writeln!(out, r#"<text x="{:.0}" y="82">{name}</text>"#, x + 15.0)?;
        x += 30.0 + name.len() as f64 * CHAR_WIDTH;
    }
    writeln!(out, r#"<text x="{x:.0}" y="82">{hint}</text>"#)?;
    x += (hint.len() + 2) as f64 * CHAR_WIDTH;
    // The summary above is cut to fit, and these two must always show.
    if let Some(share) = profile.inferred_share() {
        let text = format!("{share} inferred");
        write!(
            out,
            r#"<rect x="{x:.0}" y="77" width="12" height="2" fill="url(#inferred)"/>"#
        )?;
        writeln!(
            out,
            r#"<text x="{:.0}" y="82">{}</text>"#,
            x + 15.0,
            Xml(&text)
        )?;
        x += 30.0 + text.len() as f64 * CHAR_WIDTH;
    }
    if let Some(share) = profile.estimated_share() {
        writeln!(
            out,
            r#"<text x="{x:.0}" y="82">{} estimated</text>"#,
            Xml(&share)
        )?;
    }
    let notes = [omissions, &comparison.map_or(own.notes, Comparison::notes)].concat();
    if let Some(first) = notes.first() {
        let heading = match notes.len() {
            1 => "Note".to_owned(),
            count => format!("Note 1 of {count}"),
        };
        let line = truncate(&format!("{heading}: {first}"), columns);
        let all = notes.join("\n");
        writeln!(
            out,
            r#"<g id="notes"><title>{}</title><text x="{MARGIN}" y="102">{}</text></g>"#,
            Xml(&all),
            Xml(&line)
        )?;
    }
    writeln!(out, "</g>")
}

fn write_data(
    profile: &Profile,
    (tree, shades): (&Tree, &[Shade]),
    root: &Label,
    out: &mut dyn Write,
) -> io::Result<()> {
    let labels: Vec<_> = (tree.labels.values().iter().chain([root]))
        .map(|label| {
            let [running, waiting] = colours(label);
            let mut forms = shorter_forms(&label.text);
            forms.retain(|form| form.len() <= MAX_LABEL_LENGTH || *form == label.text);
            let inlined = matches!(label.role, Role::Code { inlined: true, .. });
            json!([forms, label.binary, u8::from(inlined), running, waiting])
        })
        .collect();
    let unit = profile.unit.word();
    let shade = |(path, _): (PathId, _)| shades.get(path.index()).map(|it| [&it.fill, &it.text]);
    let shades: Vec<_> = tree
        .walk()
        .map(shade)
        .filter(|_| !shades.is_empty())
        .collect();
    let layout = json!({ "margin": MARGIN, "header": HEADER_HEIGHT, "row": ROW_HEIGHT, "character": CHAR_WIDTH, "minWidth": MIN_WIDTH, "maxDrawn": MAX_DRAWN, "onCpu": USER, "offCpu": OFF_CPU });
    let head = format!(
        r#"{{"layout":{layout},"unit":"{unit}","labels":{},"shades":{},"nodes":["#,
        json!(labels),
        json!(shades)
    );
    write!(out, r#"<metadata id="data">{}"#, Xml(&head))?;
    for (path, depth) in tree.walk() {
        let (node, comma) = (tree.node(path), if depth == 0 { "" } else { "," });
        let label = tree.label_number(path).unwrap_or(labels.len() as u32 - 1);
        write!(out, "{comma}[{depth},{label},{}", node.weight.total)?;
        let parts = [
            node.weight.waiting,
            node.weight.inferred,
            node.weight.estimated,
        ];
        let last = parts.iter().rposition(|&part| part > 0);
        for part in &parts[..last.map_or(0, |last| last + 1)] {
            write!(out, ",{part}")?;
        }
        write!(out, "]")?;
    }
    writeln!(out, "]}}</metadata>")
}

fn colour_of(language: Language) -> &'static str {
    match language {
        Language::Python => "#6fcfc0",
        Language::Java => "#b5d46a",
        Language::JavaScript => "#f0df5e",
        _ => JIT,
    }
}

/// A frame's colour, and its colour when most of its time is waiting. The shade follows the name, so
/// that neighbours differ and a function looks the same everywhere.
fn colours(label: &Label) -> [String; 2] {
    let (running, waiting, paleness) = match label.role {
        Role::Group => return [GROUP, GROUP].map(String::from),
        Role::Pseudo => return [PSEUDO_FRAME, PSEUDO_FRAME].map(String::from),
        Role::Wait => return [OFF_CPU, OFF_CPU].map(String::from),
        Role::Code {
            kind,
            inlined,
            is_go,
        } => {
            let shade = (rustc_hash::FxBuildHasher.hash_one(&label.text) % 16) as u32;
            let paleness = shade + if inlined { 40 } else { 0 };
            match kind {
                BinaryKind::User if is_go => (GO, OFF_CPU, paleness),
                BinaryKind::User => (USER, OFF_CPU, paleness),
                BinaryKind::Marker => (PSEUDO_FRAME, PSEUDO_FRAME, 0),
                BinaryKind::Jit => (JIT, OFF_CPU, paleness),
                BinaryKind::Runtime(language) => (colour_of(language), OFF_CPU, paleness),
                BinaryKind::Kernel => (KERNEL, "#8f9fdc", paleness),
            }
        }
    };
    [running, waiting].map(|colour| {
        let [_, r, g, b] = u32::from_str_radix(&colour[1..], 16)
            .unwrap_or(0)
            .to_be_bytes();
        let [r, g, b] = [r, g, b].map(|c| u32::from(c) + u32::from(255 - c) * paleness / 100);
        format!("#{r:02x}{g:02x}{b:02x}")
    })
}
