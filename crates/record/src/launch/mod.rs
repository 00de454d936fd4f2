//! The `launch` module.
