//! Sizes and types that reach each variant of the general kernels.

use crate::compare::Group;

pub const GROUPS: &[Group] = &[];
