//! Times of day in `--time`, as logs write them.

use std::ops::Range;

use anyhow::{Context, ensure};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};
use prec_format::ClockData;

/// A single time stands for this long on either side of it.
const AROUND: SignedDuration = SignedDuration::from_secs(1);

const HELP: &str = "expected times of day such as 14:03:07.25,14:03:09 or 2026-01-31T14:03:07Z; \
    for a zone, give its offset such as +01:00 and not its name";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Exact(Timestamp),
    Local(DateTime),
    /// In local time, in some year.
    Yearly(DateTime),
    /// On some day, with an offset from UTC or else in local time.
    Daily(Time, Option<jiff::tz::Offset>),
}

/// Each end may be open.
#[derive(Clone, Debug, PartialEq)]
pub enum TimesOfDay {
    Around(Moment),
    Between(Option<Moment>, Option<Moment>),
}

impl TimesOfDay {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        // Some logs have a comma before the fraction, but no time lacks a colon.
        let mut ends: Vec<String> = Vec::new();
        for part in text.split(',').map(|it| it.trim().trim_matches(['[', ']'])) {
            let is_fraction = part.starts_with(|it: char| it.is_ascii_digit())
                && !part
                    .split(['+', '-', ' '])
                    .next()
                    .is_some_and(|it| it.contains(':'))
                && !part.contains(['T', 't'])
                && part.matches(':').count() < 2
                && part.matches('-').count() < 2;
            match ends
                .last_mut()
                .filter(|it| is_fraction && it.matches(':').count() == 2)
            {
                Some(last) => *last += &format!(".{part}"),
                None => ends.push(part.into()),
            }
        }
        let end = |text: &String| {
            (!text.is_empty())
                .then(|| Moment::parse(text).ok_or(HELP))
                .transpose()
        };
        match &ends[..] {
            [only] => Ok(Self::Around(end(only)?.ok_or(HELP)?)),
            [start, stop] => Ok(Self::Between(end(start)?, end(stop)?)),
            _ => Err(HELP),
        }
    }

    /// The range on a recording's clock. A time without a date is the first that does not lie
    /// before the recording.
    pub fn on_clock(
        &self,
        clock: ClockData,
        last: Option<u64>,
        zone: &TimeZone,
    ) -> anyhow::Result<Range<u64>> {
        let to_wall = |time: u64| {
            Timestamp::from_nanosecond(
                i128::from(clock.wall) + i128::from(time) - i128::from(clock.clock),
            )
        };
        let (began, ended) = (to_wall(clock.clock)?, last.map(to_wall).transpose()?);
        let (start, end) = match self {
            Self::Around(moment) => {
                let time = moment.first_from(began.checked_sub(AROUND)?, zone)?;
                (
                    Some(time.checked_sub(AROUND)?),
                    Some(time.checked_add(AROUND)?),
                )
            }
            Self::Between(start, end) => {
                let end = end.map(|it| it.first_from(began, zone)).transpose()?;
                // With an end, the start is the last such time before it, and else the nearest.
                let latest =
                    end.unwrap_or(began.checked_add(12.hours())?.max(ended.unwrap_or(began)));
                let earliest = latest.checked_sub(24.hours())?;
                let first = start.map(|it| it.first_from(earliest, zone)).transpose()?;
                // Such a time of day was meant as one of the recording's, and after the end.
                let too_early = began.checked_sub(12.hours())?;
                let is_reversed =
                    matches!(start, Some(Moment::Daily(..))) && first < Some(too_early);
                ensure!(!is_reversed, "--time ends before it starts");
                (first, end)
            }
        };
        let show = |time: Timestamp| {
            time.to_zoned_datetime(zone.clone())
                .strftime("%F %T%.3f %:z")
                .to_string()
        };
        let span = format!(
            "it began at {}{}",
            show(began),
            ended.map_or(String::new(), |it| format!(" and ended at {}", show(it)))
        );
        ensure!(
            start.zip(end).is_none_or(|it| it.0 < it.1),
            "--time ends before it starts"
        );
        ensure!(
            end.is_none_or(|it| it > began) && start.zip(ended).is_none_or(|it| it.0 <= it.1),
            "--time lies outside the recording: {span}. For another time zone, add its offset or set TZ"
        );
        let to_clock = |time: Timestamp| {
            let time = time.as_nanosecond() - i128::from(clock.wall) + i128::from(clock.clock);
            time.clamp(0, u64::MAX.into()) as u64
        };
        Ok(start.map_or(0, to_clock)..end.map_or(u64::MAX, to_clock))
    }
}

impl Moment {
    fn parse(text: &str) -> Option<Self> {
        // As syslog and web servers write them.
        if let Ok(time) = DateTime::strptime("%Y %b %d %T%.f", format!("2000 {text}")) {
            return Some(Self::Yearly(time));
        }
        if let Ok(time) = Timestamp::strptime("%d/%b/%Y:%T %z", text) {
            return Some(Self::Exact(time));
        }
        let in_utc = ["UTC", "GMT"].iter().find_map(|it| text.strip_suffix(it));
        let text = in_utc.map_or(text.into(), |it| format!("{}Z", it.trim_end()));
        let text = text.replace(" +", "+").replace(" -", "-").replace('/', "-");
        if !text.get(..5)?.ends_with('-') {
            // jiff takes an offset only with a date.
            let text = format!(
                "1970-01-01T{}{text}",
                if text.get(1..2) == Some(":") { "0" } else { "" }
            );
            let pieces = jiff::fmt::temporal::Pieces::parse(&text).ok()?;
            // Such as 14:03-14:05, which is no time with an offset.
            let offset = pieces.to_numeric_offset();
            let is_real =
                offset.is_none_or(|it| it.seconds() % 900 == 0 && it.seconds().abs() <= 14 * 3600);
            return is_real.then_some(Self::Daily(pieces.time()?, offset));
        }
        (text
            .parse()
            .map(Self::Exact)
            .or_else(|_| text.parse().map(Self::Local)))
        .ok()
    }

    fn first_from(self, earliest: Timestamp, zone: &TimeZone) -> anyhow::Result<Timestamp> {
        match self {
            Self::Exact(time) => Ok(time),
            Self::Local(time) => (zone.to_ambiguous_timestamp(time).unambiguous())
                .ok()
                .context("the clocks changed at that time, so give --time its offset from UTC"),
            Self::Yearly(time) => {
                let year = earliest.to_zoned_datetime(zone.clone()).year();
                let in_year =
                    |year| Self::Local(time.with().year(year).build()?).first_from(earliest, zone);
                match in_year(year) {
                    Ok(time) if time >= earliest => Ok(time),
                    _ => in_year(year + 1),
                }
            }
            Self::Daily(time, offset) => {
                let zone = offset.map_or(zone.clone(), TimeZone::fixed);
                let day = earliest.to_zoned_datetime(zone.clone()).date();
                let on = |day: jiff::civil::Date| {
                    Self::Local(day.to_datetime(time)).first_from(earliest, &zone)
                };
                match on(day)? {
                    time if time >= earliest => Ok(time),
                    _ => on(day.tomorrow()?),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In milliseconds of a recording that runs from 23:59:50 at +02:00 for a minute.
    fn range(text: &str) -> Result<Range<i64>, String> {
        const START: u64 = 1_000_000_000_000;
        let wall: Timestamp = "2026-01-31T21:59:50Z".parse().unwrap();
        let clock = ClockData {
            clockid: 1,
            wall: wall.as_nanosecond() as u64,
            clock: START,
        };
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let range = TimesOfDay::parse(text)?.on_clock(clock, Some(START + 60_000_000_000), &zone);
        let at = |time: u64| (time.min(2 * START) as i64 - START as i64) / 1_000_000;
        range
            .map(|it| at(it.start)..at(it.end))
            .map_err(|it| it.to_string())
    }

    #[test]
    fn times_are_read_as_logs_write_them() {
        for text in [
            "23:59:55.25",
            "23:59:55,250",
            " [23:59:55.250] ",
            "21:59:55.25Z",
            "16:59:55.25-05:00",
            "2026-01-31 23:59:55,250",
            "2026/01/31 23:59:55.25",
            "2026-01-31T21:59:55.25Z",
            "2026-01-31 21:59:55.25 GMT",
            "Jan 31 23:59:55.25",
            "2026-01-31 21:59:55.250 UTC",
            "2026-01-31 22:59:55,250 +0100",
        ] {
            assert_eq!(range(text), Ok(4250..6250), "{text}");
        }
        assert_eq!(range("23:59:58,0:00:03"), Ok(8000..13_000));
        assert_eq!(range("23:59:58,500, 00:00:03,250"), Ok(8500..13_250));
        assert_eq!(range("23:59:00,00:00"), Ok(-50_000..10_000));
        assert_eq!(
            range("[31/Jan/2026:21:59:55 +0000],Feb  1 00:00:01"),
            Ok(5000..11_000)
        );
        assert!(
            range("23:59:56,23:59:55")
                .unwrap_err()
                .contains("before it starts")
        );
        assert_eq!(range("00:00:10,"), Ok(20_000..1_000_000));
        assert_eq!(range("23:59:55,2026-02-01 00:00:01"), Ok(5000..11_000));
        for outside in [
            "23:59:40",
            "00:02:00,",
            "12:00,13:00",
            "2026-01-30 23:59:55",
        ] {
            assert!(
                range(outside)
                    .unwrap_err()
                    .contains("2026-01-31 23:59:50.000 +02:00"),
                "{outside}"
            );
        }
        for wrong in [
            "25:00",
            "23:59-00:01",
            "1:2:3:4",
            "23:59:58,00:00:01,00:00:02",
            ":",
        ] {
            assert!(range(wrong).is_err(), "{wrong}");
        }
    }
}
