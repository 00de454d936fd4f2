//! Builds a profile from records and writes it as text, a flame graph, pprof or a Firefox profile.
