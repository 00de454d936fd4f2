//! Follows tasks through a record stream, unwinds its samples and accounts for waits.
