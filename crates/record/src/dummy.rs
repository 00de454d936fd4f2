//! The dummy event, which other attrs start from.

use prec_format::software::DUMMY;
use prec_format::{Attr, AttrFlags as Flag, SampleType as Has};

/// With these in every event, all records have the same trailer and any id identifies its event.
pub(crate) const COMMON_SAMPLE_TYPE: Has = Has::IDENTIFIER
    .union(Has::TID)
    .union(Has::TIME)
    .union(Has::CPU);

/// An event that counts nothing and that anyone may open.
pub(crate) fn dummy_attr() -> Attr {
    Attr {
        kind: Attr::SOFTWARE,
        config: DUMMY,
        sample_type: COMMON_SAMPLE_TYPE,
        flags: Flag::DISABLED | Flag::SAMPLE_ID_ALL | Flag::USE_CLOCKID | Flag::USER_ONLY,
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::default()
    }
}
