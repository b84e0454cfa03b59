//! Quantised weights.
//!
//! A [`Format`] describes how a file stores a block of values. Whatever the format, its numbers are moved, unchanged,
//! into one [`Layout`] that every device reads, so a new format is one more description and no new kernel.

mod format;
mod layout;
mod quantize;

pub use self::format::Format;
pub use self::layout::{Layout, Levels, PANEL, Packing, Record, SLAB, TABLE};
