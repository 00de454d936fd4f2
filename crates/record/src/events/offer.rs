//! The names that `-e` accepts here.

use prec_format::Attr;

use super::{Catalog, TracefsError, generic};

/// Where an event comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// The CPU's counters, by their generic names.
    Hardware,
    /// The CPU's cache counters, by their generic names.
    Cache,
    /// The kernel's own counts.
    Software,
    /// A PMU's list in sysfs.
    Pmu,
    /// Tracefs.
    Tracepoint,
}

/// An event's name. Whether the kernel will sample it shows only on trying.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// What to give to `-e`.
    pub name: String,
    /// Its other names.
    pub aliases: &'static [&'static str],
    /// Where it comes from.
    pub source: Source,
}

impl Catalog {
    /// Every named event but the tracepoints, by source.
    pub fn counters_on_offer(&self) -> Vec<Offer> {
        let generic = generic::all().into_iter().map(|it| {
            let source = match it.kind {
                Attr::HARDWARE => Source::Hardware,
                Attr::SOFTWARE => Source::Software,
                _ => Source::Cache,
            };
            Offer {
                name: it.name,
                aliases: it.aliases,
                source,
            }
        });
        let of_pmus = self.pmus.iter().flat_map(|pmu| {
            let offer = |event| Offer {
                name: format!("{}/{event}/", pmu.name),
                aliases: &[],
                source: Source::Pmu,
            };
            pmu.event_names().into_iter().map(offer)
        });
        let mut offers: Vec<_> = generic.chain(of_pmus).collect();
        offers.sort_by_key(|offer| offer.source);
        offers
    }

    /// Every tracepoint.
    pub fn tracepoints_on_offer(&self) -> Result<Vec<Offer>, TracefsError> {
        let all = self.tracefs()?.matching("*", "*").into_iter();
        Ok(all
            .map(|it| Offer {
                name: it.to_string(),
                aliases: &[],
                source: Source::Tracepoint,
            })
            .collect())
    }
}
