//! Rings made of plain memory.
