//! What bounds the steps of a plan on a device.

/// How much one launch can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// The most bindings.
    pub bindings: usize,
    /// The most bytes in one, a multiple of [`crate::ALIGNMENT`]. A larger value takes several.
    pub binding_bytes: usize,
}

impl Limits {
    /// Those of a device that has pointers.
    pub const NONE: Limits = Limits { bindings: usize::MAX, binding_bytes: usize::MAX };
    /// What every WebGPU device offers.
    pub const PORTABLE: Limits = Limits { bindings: 8, binding_bytes: 128 << 20 };

    /// The bindings that values of these sizes take.
    pub fn bindings_for(self, bytes: impl Iterator<Item = usize>) -> usize {
        bytes.map(|bytes| bytes.div_ceil(self.binding_bytes).max(1)).sum()
    }
}
