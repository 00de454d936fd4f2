//! Reading the values of `prec record`'s flags.

use std::time::Duration;

use prec_record::CallGraph;
use prec_record::events::Rate;
use prec_record::host::HostState;
use prec_session::outputs::SwitchAfter;
use prec_util::human::number_and_unit;
pub use prec_util::human::parse_size as size;

const MAX_RING_SIZE: u64 = 1 << 30;
/// Records come to the outputs about this often.
pub const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Frequency {
    Hertz(u64),
    Max,
}

impl Frequency {
    pub fn rate(self, host: &HostState) -> Rate {
        Rate::Frequency(match self {
            Self::Hertz(hertz) => hertz,
            Self::Max => host.max_sample_rate,
        })
    }
}

pub fn task_id(text: &str) -> Result<u32, &'static str> {
    let id = text.trim().parse::<i32>().ok().filter(|&id| id > 0);
    id.map(i32::unsigned_abs)
        .ok_or("give ids above 0, separated by commas, as `pgrep -d,` prints them")
}

pub fn user(text: &str) -> Result<u32, &'static str> {
    let named = uzers::get_user_by_name(text.trim()).map(|it| it.uid());
    (named.or(text.trim().parse().ok()))
        .ok_or("there is no such user; give a name or a number, as `id` prints them")
}

pub fn process_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("give a program's name, or a pattern such as 'python*'"),
        name if name.contains('/') => Err("give the program's name without its directory"),
        name if name.contains(['^', '$', '|']) || name.starts_with(".*") => Err(
            "this is a pattern as in the shell, with * and ?, for the whole name; separate several with commas",
        ),
        name => Ok(name.into()),
    }
}

/// In seconds, unless it has a unit.
pub fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    const HELP: &str = "give a time in seconds, such as 10 or 0.5, or with ms, s, m, h or d";
    let (number, unit) = number_and_unit(text);
    let scale = match unit {
        "ms" => 0.001,
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return Err(HELP),
    };
    let seconds = number.parse::<f64>().ok();
    seconds
        .and_then(|it| Duration::try_from_secs_f64(it * scale).ok())
        .ok_or(HELP)
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    (duration_or_zero(text).ok().filter(|it| !it.is_zero()))
        .ok_or("give a time above 0 in seconds, such as 10 or 0.5, or with ms, s, m, h or d")
}

/// Where a bare number could mean seconds, milliseconds or bytes.
pub fn duration_with_unit(text: &str) -> Option<Duration> {
    duration(text)
        .ok()
        .filter(|_| !number_and_unit(text).1.is_empty())
}

/// `m` is minutes, and `M` mebibytes.
pub fn time_or_size(text: &str) -> Result<SwitchAfter, &'static str> {
    match duration_with_unit(text) {
        Some(time) if time < MIN_INTERVAL => Err("the shortest time is 100ms"),
        Some(time) => Ok(SwitchAfter::Time(time)),
        None => (size(text).map(SwitchAfter::Size)).map_err(
            |_| "give a time with s, m, h or d, or a size with B, K, M or G, such as 60s or 200M",
        ),
    }
}

pub fn frequency(text: &str) -> Result<Frequency, &'static str> {
    match text.trim() {
        "max" => Ok(Frequency::Max),
        text => text
            .parse()
            .ok()
            .filter(|&it| it > 0)
            .map(Frequency::Hertz)
            .ok_or("give a whole number above 0, or `max`"),
    }
}

/// Rounded up to a power of two, as in perf.
pub fn ring_size(text: &str) -> Result<usize, &'static str> {
    let bytes = match text.trim().parse::<u64>() {
        Ok(pages) => pages.checked_mul(rustix::param::page_size() as u64),
        Err(_) => size(text).ok(),
    };
    let bytes = bytes.filter(|bytes| (1..=MAX_RING_SIZE).contains(bytes));
    bytes
        .map(|it| it.next_power_of_two() as usize)
        .ok_or("give a number of pages, or a size with B, K, M or G, up to 1G")
}

pub fn call_graph(text: &str) -> Result<CallGraph, &'static str> {
    match text.split_once(',') {
        None if text == "dwarf" => Ok(CallGraph::Dwarf(CallGraph::LARGEST_DUMP)),
        None if text == "fp" => Ok(CallGraph::FramePointers),
        None if text == "none" || text == "no" => Ok(CallGraph::None),
        None if text == "lbr" => {
            Err("prec reads no branch records; its default, dwarf, needs no frame pointers either")
        }
        Some(("dwarf", size)) => {
            let size = size
                .trim()
                .parse::<u32>()
                .ok()
                .filter(|size| (1..=CallGraph::LARGEST_DUMP).contains(size));
            size.map(|it| CallGraph::Dwarf(it.next_multiple_of(8)))
                .ok_or("the kernel copies from 8 to 65528 bytes of stack")
        }
        _ => Err("give dwarf, dwarf,BYTES, fp or none"),
    }
}

pub fn clock(text: &str) -> Result<(), &'static str> {
    match text
        .trim()
        .to_ascii_lowercase()
        .trim_start_matches("clock_")
    {
        "1" | "mono" | "monotonic" => Ok(()),
        _ => Err(
            "prec always uses CLOCK_MONOTONIC, and stores the time of day too, for `prec report --time`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_perf_reads_them() {
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("2 m"), Ok(Duration::from_secs(120)));
        assert_eq!(
            time_or_size("2m"),
            Ok(SwitchAfter::Time(Duration::from_secs(120)))
        );
        assert_eq!(time_or_size("2M"), Ok(SwitchAfter::Size(2 << 20)));
        assert_eq!([size("2m"), size("0.5 GiB")], [Ok(2 << 20), Ok(1 << 29)]);
        assert!(time_or_size("60").is_err() && size("60").is_err());
        assert_eq!(ring_size("3M"), Ok(4 << 20));
        assert_eq!(ring_size("8"), Ok(8 * rustix::param::page_size()));
        assert_eq!(call_graph("dwarf,4093"), Ok(CallGraph::Dwarf(4096)));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "",
            "0",
            "-1",
            "nan",
            "inf",
            "1e400",
            "99999999999999999999999",
            "1,5",
            "5x",
        ] {
            assert!(
                duration(text).is_err() && ring_size(text).is_err(),
                "{text}"
            );
            assert!(frequency(text).is_err() && task_id(text).is_err(), "{text}");
            assert!(call_graph(&format!("dwarf,{text}")).is_err(), "{text}");
        }
    }
}
