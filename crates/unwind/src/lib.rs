//! Turns registers and stack bytes into call chains.
