//! The letters after an event's colon.

use prec_format::AttrFlags as Flag;

use super::EventSpec;

const LETTERS: &str = "ukhGHIpPSDe";

/// Whether `text` is meant as modifiers rather than as a tracepoint's name. It includes the
/// letters that only `perf stat` has, so that they get a fitting error.
pub(super) fn could_be(text: &str) -> bool {
    text.chars()
        .all(|letter| LETTERS.contains(letter) || "WbRX".contains(letter))
}

/// Applies the event's own letters together with its group's.
pub(super) fn apply(letters: &str, event: &mut EventSpec) -> Result<(), String> {
    if let Some(letter) = letters.chars().find(|&letter| !LETTERS.contains(letter)) {
        return Err(format!("`{letter}` is not a modifier; they are {LETTERS}"));
    }
    let has = |letter| letters.contains(letter);
    let flags = &mut event.attr.flags;
    // Naming one of a kind excludes those not named.
    let mut only = |choices: &[(char, Flag)]| {
        let is_given = choices.iter().any(|&(letter, _)| has(letter));
        for &(letter, exclusion) in choices {
            flags.set(exclusion, is_given && !has(letter));
        }
        is_given
    };
    event.levels_given = only(&[
        ('u', Flag::EXCLUDE_USER),
        ('k', Flag::EXCLUDE_KERNEL),
        ('h', Flag::EXCLUDE_HV),
    ]);
    event.guest_or_host_given = only(&[('H', Flag::EXCLUDE_HOST), ('G', Flag::EXCLUDE_GUEST)]);

    let precision = letters.matches('p').count();
    if precision > 3 {
        return Err("the highest precision is `ppp`".into());
    }
    flags.set_precise_ip(if has('P') { 3 } else { precision as u8 });
    // PEBS cannot follow a guest, and some kernels want that spelled out.
    if flags.precise_ip() > 0 && !event.guest_or_host_given {
        flags.insert(Flag::EXCLUDE_GUEST);
    }
    flags.set(Flag::EXCLUDE_IDLE, has('I'));
    flags.set(Flag::PINNED, has('D'));
    flags.set(Flag::EXCLUSIVE, has('e'));
    event.precise_max = has('P');
    event.sample_read = has('S');
    Ok(())
}
