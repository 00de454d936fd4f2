//! Finds binaries and debug files, and names addresses.
