//! Tests on constructed records.
