//! The flags that perf's users type, as far as prec has what they ask for.

use prec_report::Column;

/// What `perf report -g` chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallGraph {
    pub is_hidden: bool,
    pub is_folded: bool,
    pub percent_limit: Option<f64>,
}

impl CallGraph {
    /// Such as `graph,0.5,caller`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut chosen = Self::default();
        for word in text.split(',').map(str::trim) {
            match word {
                "none" => chosen.is_hidden = true,
                "folded" => chosen.is_folded = true,
                "" | "graph" | "caller" | "function" | "percent" | "count" | "period" => {}
                "callee" | "flat" | "fractal" | "address" | "srcline" | "branch" => {
                    return Err(
                        "prec's call tree starts at the root, with shares of the whole, as in graph,caller; --callers FUNCTION shows one function's callers, and `perf report` has the other kinds, and reads prec's files",
                    );
                }
                _ => {
                    let limit = word.parse().ok().filter(|it| (0.0..=100.0).contains(it));
                    chosen.percent_limit.get_or_insert(limit.ok_or(
                        "give graph, folded or none, perhaps with a least percentage, as in graph,0.5; a file comes before -g, or after -i",
                    )?);
                }
            }
        }
        Ok(chosen)
    }
}

/// A key of `--sort`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SortKey {
    Column(Column),
    Line,
    /// prec always shows it, and sorts by it.
    Overhead,
}

impl SortKey {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        Ok(Self::Column(match text.trim() {
            "comm" => Column::Comm,
            "pid" | "tgid" | "process" => Column::Process,
            "tid" | "thread" => Column::Thread,
            "dso" | "binary" => Column::Binary,
            "sym" | "symbol" | "function" => Column::Function,
            "srcfile" | "file" => Column::File,
            "srcline" => return Ok(Self::Line),
            "overhead" | "sample" => return Ok(Self::Overhead),
            _ => {
                return Err(
                    "prec has comm, pid, tid, dso, sym, srcfile and srcline; `perf report` has the other keys, and reads prec's files",
                );
            }
        }))
    }

    /// Each once.
    pub fn columns(keys: &[Self]) -> Vec<Column> {
        let columns = keys.iter().filter_map(|&key| match key {
            Self::Column(column) => Some(column),
            Self::Line => Some(Column::Function),
            Self::Overhead => None,
        });
        indexmap::IndexSet::<_>::from_iter(columns)
            .into_iter()
            .collect()
    }
}

/// They ask for what prec's text always has.
#[derive(clap::Args)]
#[group(skip)]
pub struct Accepted {
    #[arg(long, alias = "stdio2", hide = true)]
    stdio: bool,
    #[arg(short = 'n', long, hide = true)]
    show_nr_samples: bool,
    #[arg(short, long, hide = true)]
    force: bool,
    #[arg(long, hide = true)]
    children: bool,
    #[arg(long, hide = true)]
    no_children: bool,
    #[arg(short, long, action = clap::ArgAction::Count, hide = true)]
    verbose: u8,
    #[arg(long, hide = true)]
    demangle: bool,
}
