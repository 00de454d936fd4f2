//! The arguments of `prec report`.

use std::path::Path;

use anyhow::{bail, ensure};
use prec_report::{Column, Format, GroupBy, Options, Style, View};

use super::output::{Output, PageSources};
use super::perf_flags::{Accepted, CallGraph, SortKey};
use super::selection::{Inputs, NAMES, Selection, percentage};

/// Show where the time went: as text, a page to explore, a flame graph, or a file for pprof or the Firefox Profiler
#[derive(clap::Parser)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub(super) inputs: Inputs,
    #[command(flatten)]
    pub(super) output: Output,
    /// The output format. By default, it follows the extension of -o (.html, .svg, .folded, .collapsed,
    /// .pprof, .pb, .pb.gz, .json, .json.gz, .txt), and is otherwise text
    #[arg(long, value_enum)]
    format: Option<FormatName>,
    /// What to show. The default is wall for a recording made with --off-cpu and otherwise cpu
    #[arg(long, value_enum)]
    view: Option<ViewName>,
    /// Show who calls this function and what it calls, in place of the tables and the call tree
    #[arg(long, value_name = "FUNCTION", conflicts_with = "sort")]
    pub(super) callers: Option<String>,

    #[command(flatten)]
    pub(super) selection: Selection,

    /// Add the source file and line to each frame
    #[arg(long, help_heading = NAMES)]
    lines: bool,
    #[command(flatten)]
    pub(super) page_sources: PageSources,

    /// What to group stacks by, as their root frame
    #[arg(long, value_enum, default_value = "comm", help_heading = LAYOUT)]
    group_by: GroupName,
    /// Group stacks with inferred frames under the root `[inferred]`
    #[arg(long, help_heading = LAYOUT)]
    mark_inferred: bool,
    /// Weight each sample by its period; the default for every event but cpu-clock and task-clock
    #[arg(long, help_heading = LAYOUT)]
    by_period: bool,
    /// Count each sample once, whatever its period
    #[arg(long, conflicts_with = "by_period", help_heading = LAYOUT)]
    by_count: bool,
    /// The number of rows in each table
    #[arg(long, value_name = "N", default_value_t = Style::default().rows, help_heading = LAYOUT)]
    top: usize,
    /// Show every frame of the call tree that has at least this share
    #[arg(long, value_name = "PERCENT", value_parser = percentage, help_heading = LAYOUT)]
    percent_limit: Option<f64>,
    /// Show a table by binary, process, thread, comm, function, srcfile or srcline, in place of the top functions
    #[arg(short, long, value_name = "KEY,...", value_delimiter = ',', value_parser = SortKey::parse, help_heading = LAYOUT)]
    sort: Vec<SortKey>,
    /// As in perf: graph, folded or none, and the least percentage to show, as in graph,0.5
    #[arg(short = 'g', long, value_name = "KIND", num_args = 0..=1, default_missing_value = "graph")]
    #[arg(value_parser = CallGraph::parse, help_heading = LAYOUT)]
    call_graph: Option<CallGraph>,
    #[arg(long, hide = true)]
    no_call_graph: bool,
    #[command(flatten)]
    _accepted: Accepted,
}

const LAYOUT: &str = "Layout";

const EXAMPLES: &str = "\
Examples:
  prec report                                Top functions and a call tree of perf.data
  prec report perf.data.2*                   Rotated files or snapshots, as one
  prec report -o profile.html                A page with a timeline, a flame graph, tables and source
  prec report -o profile.svg                 Just the flame graph
  prec report --callers malloc               Who calls it, and what it calls
  prec report --focus parse --hide '^std::'  Only the stacks through parse, without the library's frames
  prec report --sort binary                  The time in each binary
  prec report --view waits                   Who waits, for what and how long (record with --off-cpu)
  prec report --view critical-path           What the main thread waited for, from waker to waker
  prec report --view stalls --time 14:03:07  The longest waits around a line in a log
  prec report --comm worker --from 2 --to 5  Three seconds of the threads named worker
  prec report -o profile.pb.gz               For go tool pprof, Pyroscope and Parca
  prec report -o profile.json.gz             Timelines for profiler.firefox.com";

#[derive(Clone, Copy, clap::ValueEnum)]
enum FormatName {
    Text,
    Folded,
    Svg,
    Pprof,
    Firefox,
    Html,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ViewName {
    /// The samples of one event
    Cpu,
    /// Time spent waiting
    OffCpu,
    /// Running and waiting together
    Wall,
    /// A table of waits by kind and caller
    Waits,
    /// Each wait with the stack that ended it
    Wakers,
    /// One thread's time, with each wait replaced by what its waker did
    CriticalPath,
    /// The longest single waits
    Stalls,
    /// Waits for the kernel's locks, after `prec record --kernel-locks`
    KernelLocks,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum GroupName {
    Comm,
    Process,
    Thread,
    None,
}

impl From<GroupName> for GroupBy {
    fn from(name: GroupName) -> Self {
        match name {
            GroupName::Comm => Self::Comm,
            GroupName::Process => Self::Process,
            GroupName::Thread => Self::Thread,
            GroupName::None => Self::Nothing,
        }
    }
}

/// The views in which each stack is one thread's own.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PlainView {
    /// The samples of one event
    Cpu,
    /// Time spent waiting
    #[value(alias = "off-cpu")]
    Waits,
    /// Running and waiting together
    Wall,
}

impl From<PlainView> for View {
    fn from(name: PlainView) -> Self {
        match name {
            PlainView::Cpu => Self::Cpu,
            PlainView::Waits => Self::OffCpu,
            PlainView::Wall => Self::Wall,
        }
    }
}

impl Args {
    /// Those that decide the numbers, for a page to show.
    pub(super) fn arguments(&self) -> Option<String> {
        let mut words = self.selection.arguments(&self.inputs.paths())?;
        let switches = [
            (self.by_period, " --by-period"),
            (self.by_count, " --by-count"),
            (self.lines, " --lines"),
            (self.mark_inferred, " --mark-inferred"),
        ];
        words.extend(switches.iter().filter(|it| it.0).map(|it| it.1));
        Some(words)
    }

    pub(super) fn has_format(&self) -> bool {
        self.format.is_some()
    }

    pub(super) fn format(&self) -> anyhow::Result<Format> {
        let by_name = self.output.file().and_then(Format::of_path);
        let format = match self.format {
            None if self.call_graph.is_some_and(|it| it.is_folded) => {
                by_name.unwrap_or(Format::Folded)
            }
            None => by_name.unwrap_or(Format::Text),
            Some(FormatName::Text) => Format::Text,
            Some(FormatName::Folded) => Format::Folded,
            Some(FormatName::Svg) => Format::Svg,
            Some(FormatName::Html) => Format::Html,
            Some(FormatName::Pprof) => Format::Pprof,
            Some(FormatName::Firefox) => match self.output.file().and_then(Path::extension) {
                Some(extension) if extension == "gz" => Format::FirefoxGzip,
                _ => Format::Firefox,
            },
        };
        ensure!(
            self.callers.is_none() || format == Format::Text,
            "--callers is a part of the text report; for other formats use --focus, or choose the function in a page"
        );
        match (self.view, format) {
            (Some(ViewName::Waits), Format::Html) => Ok(format),
            (Some(ViewName::Stalls | ViewName::Wakers), Format::Html) => {
                bail!("a page has the longest waits and their wakers under Waits; leave out --view")
            }
            (Some(ViewName::KernelLocks), Format::Html) => {
                bail!("a page has no view of kernel locks; use -o locks.svg")
            }
            (Some(ViewName::Waits), Format::Text) => Ok(Format::Waits),
            (Some(ViewName::Waits), _) => {
                bail!("--view waits is a table in text; for other formats use --view off-cpu")
            }
            (Some(ViewName::Stalls), format) if format != Format::Text => {
                bail!("--view stalls is a list in text; for other formats use --view wakers")
            }
            _ => Ok(format),
        }
    }

    pub(super) fn options(&self, format: Format) -> anyhow::Result<Options> {
        let mut options = self.selection.options()?;
        options.view = self.view.map(|view| match view {
            ViewName::Cpu => View::Cpu,
            ViewName::OffCpu | ViewName::Waits => View::OffCpu,
            ViewName::Wall => View::Wall,
            ViewName::Wakers => View::Wakers,
            ViewName::CriticalPath => View::CriticalPath,
            ViewName::Stalls => View::Stalls,
            ViewName::KernelLocks => View::KernelLocks,
        });
        if options.view == Some(View::CriticalPath) && !options.filter.cpus.is_empty() {
            bail!("a critical path follows its threads to any CPU; leave out -C");
        }
        options.explain_waits = matches!(format, Format::Text | Format::Waits);
        options.name_wakers_by = self.style().group_by;
        (options.by_period, options.by_count) = (self.by_period, self.by_count);
        options.detail.lines = self.lines || self.sort.contains(&SortKey::Line);
        options.detail.user_lines = format == Format::Pprof;
        options.source_lines = self.sort.contains(&SortKey::Column(Column::File));
        options.page = format == Format::Html;
        options.timeline = matches!(format, Format::Firefox | Format::FirefoxGzip);

        Ok(options)
    }

    pub(super) fn style(&self) -> Style {
        let mut style = Style::default();
        style.group_by = self.group_by.into();
        (style.mark_inferred, style.width) = (self.mark_inferred, self.output.width());
        let call_graph = self.call_graph.unwrap_or_default();
        (style.rows, style.percent_limit) =
            (self.top, self.percent_limit.or(call_graph.percent_limit));
        style.call_tree = !call_graph.is_hidden && !self.no_call_graph;
        style.filters = self.selection.filters();
        style.columns = SortKey::columns(&self.sort);
        style
    }
}
