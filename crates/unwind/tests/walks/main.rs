//! Walks through the public interface: over assembled tables, and beside real programs.

mod assembled;
mod caching;
mod fake_process;
mod hostile;
#[cfg(target_arch = "x86_64")]
mod lockstep;
