//! The `key=value` terms between an event's slashes.

use prec_format::Attr;

use super::error::advice;
use super::pmu::{Field, Pmu};
use super::syntax::{self, Term};
use super::{EventSpec, Rate, generic, pattern};

const COMMON: [&str; 7] = [
    "name", "period", "freq", "config", "config1", "config2", "config3",
];

/// Applies the user's terms. Those of a named event come first, so that the user's override them.
pub(super) fn apply(text: &str, pmu: Option<&Pmu>, event: &mut EventSpec) -> Result<(), String> {
    let mut own = Vec::new();
    for term in syntax::terms(text) {
        let name = match term {
            Term {
                key: "event",
                value: Some(name),
            } => name,
            Term { key, value: None } => key,
            _ => "",
        };
        let Some(meaning) = pmu
            .filter(|pmu| pmu.field(name).is_none())
            .and_then(|pmu| pmu.event(name))
        else {
            own.push(term);
            continue;
        };
        for part in syntax::terms(&meaning) {
            match part.value {
                Some("?") if syntax::terms(text).any(|given| given.key == part.key) => {}
                Some("?") => return Err(format!("`{name}` needs a value for `{}`", part.key)),
                _ => apply_one(part, pmu, event)?,
            }
        }
    }
    own.into_iter()
        .try_for_each(|term| apply_one(term, pmu, event))
}

fn apply_one(
    Term { key, value }: Term<'_>,
    pmu: Option<&Pmu>,
    event: &mut EventSpec,
) -> Result<(), String> {
    let number = || match value {
        Some(text) => syntax::number(text)
            .ok_or_else(|| format!("`{key}` needs a number of at most 64 bits, not `{text}`")),
        None => Ok(1),
    };
    let rate = || match number()? {
        count @ 1.. if value.is_some() => Ok(count),
        _ => Err(format!("`{key}` needs a number above 0")),
    };
    let whole_word = || Field::parse(&format!("{key}:0-63")).filter(|_| COMMON.contains(&key));
    let bare = pmu.filter(|_| value.is_none());
    if key == "name" {
        event.name = value
            .filter(|name| !name.is_empty())
            .ok_or("`name` needs a value")?
            .to_owned();
    } else if key == "period" {
        event.rate = Some(Rate::Period(rate()?));
    } else if key == "freq" {
        event.rate = Some(Rate::Frequency(rate()?));
    } else if let Some(field) = whole_word().or_else(|| pmu?.field(key)) {
        let number = number()?;
        if number > field.max_value() {
            return Err(format!("`{key}` is at most {:#x}", field.max_value()));
        }
        let attr = &mut event.attr;
        let words = [
            &mut attr.config,
            &mut attr.config1,
            &mut attr.config2,
            &mut attr.config3,
        ];
        let word = words
            .into_iter()
            .nth(field.word)
            .ok_or_else(|| format!("`{key}` is in a config word that prec does not know"))?;
        *word = *word & !field.mask | field.spread(number);
    } else if let Some(config) = bare.and(syntax::raw_config(key)) {
        event.attr.config = config;
    } else if let Some(pmu) = bare.filter(|pmu| pmu.is_core)
        && let Some((kind @ (Attr::HARDWARE | Attr::HW_CACHE), config)) = generic::find(key)
    {
        let is_hybrid = pmu.name != "cpu";
        event.attr.kind = kind;
        event.attr.config = if is_hybrid {
            pmu.qualify(config)
        } else {
            config
        };
    } else {
        let mut known: Vec<_> = COMMON.map(String::from).into();
        known.extend(pmu.into_iter().flat_map(Pmu::field_names));
        let otherwise = format!("the terms are {}", known.join(", "));
        known.extend(pmu.into_iter().flat_map(Pmu::event_names));
        return Err(format!(
            "unknown term `{key}`; {}",
            advice(&pattern::near(key, known), &otherwise)
        ));
    }
    Ok(())
}
