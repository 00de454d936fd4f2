//! The line that a terminal shows while recording.

use std::io::{self, Write};
use std::time::Duration;

use prec_format::StackEnd;
use prec_session::Statistics;
use prec_util::human::{counted, precise_percent};

use crate::messages::size;

pub fn show(elapsed: Duration, statistics: &Statistics) {
    let (summary, losses) = (&statistics.summary, &statistics.losses);
    let mut line = format!(
        "Recording {:.1} s: {}",
        elapsed.as_secs_f64(),
        counted(summary.samples, "sample")
    );
    if let stacks @ 1.. = summary.stacks.user_stacks() {
        let whole = summary.stacks.ending(StackEnd::Root);
        line += &format!(", {} whole", precise_percent(whole, stacks));
    }
    let lost = losses.samples_lost + losses.samples_dropped + losses.records_lost;
    line += &format!(
        ", {lost} lost, {}. Ctrl-C stops.",
        size(statistics.bytes_written)
    );
    let columns =
        rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |it| usize::from(it.ws_col));
    if columns > 0 {
        line.truncate(columns - 1);
    }
    // The cursor goes back, so that a command's own output overwrites the line rather than follows it.
    let _ = io::stderr().write_all(format!("\r{line}\x1b[K\r").as_bytes());
}

pub fn clear() {
    let _ = io::stderr().write_all(b"\r\x1b[K");
}
