//! What the tests share: skipping, building fixtures and running perf.
