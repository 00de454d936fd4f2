//! One interval of `prec top`, and the words around its tables.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use prec_report::Profile;
use prec_report::query::{Query, Unit};
use prec_util::human::{counted, duration, number};

pub struct Frame {
    pub profile: Profile,
    pub ended: Timestamp,
    pub length: Duration,
    /// The samples and other records that did not get through meanwhile.
    pub lost: u64,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Running,
    Waiting,
    Idle,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Running, Self::Waiting, Self::Idle];
}

impl Frame {
    pub fn heading(&self) -> Vec<String> {
        let lost = match self.lost {
            0 => "nothing".into(),
            count => counted(count, "record") + ", so the totals are low",
        };
        vec![
            format!(
                "{}  {}",
                self.ended
                    .to_zoned_datetime(TimeZone::system())
                    .strftime("%T"),
                self.profile.headline()
            ),
            format!("Lost: {lost}. Stacks: {}", self.profile.completeness()),
        ]
    }

    pub fn notes(&self) -> Vec<String> {
        [&self.warnings[..], self.profile.notes()].concat()
    }

    pub fn stacks(&self, table: Table) -> Query<'_> {
        let [busy, idle] = self.profile.busy_and_idle();
        match table {
            Table::Running => self.profile.query().filter(|it| !it.is_waiting()),
            Table::Waiting => busy.filter(|it| it.is_waiting()),
            Table::Idle => idle.filter(|it| it.is_waiting()),
        }
    }

    pub fn title(&self, table: Table) -> String {
        let total = self.stacks(table).weight().total;
        let mean = total as f64 / self.length.as_nanos().max(1) as f64;
        match (table, self.profile.unit()) {
            (Table::Running, _) if total == 0 => {
                "Running: nothing was sampled in this interval".into()
            }
            (Table::Running, Unit::Nanoseconds) => {
                format!("Running: {}, or {mean:.2} CPUs", duration(total))
            }
            (Table::Running, _) => format!("Running: {} events", number(total)),
            (Table::Waiting, _) => format!(
                "Waiting: {}, without the {} of threads that only wait for work",
                duration(total),
                duration(self.stacks(Table::Idle).weight().total)
            ),
            (Table::Idle, _) => format!("Threads that only wait for work: {}", duration(total)),
        }
    }
}
