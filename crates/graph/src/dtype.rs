use std::fmt;

use half::{bf16, f16};

use crate::{Result, ensure};

/// The type of a tensor's elements.
///
/// While it is computed on, every element is one 32-bit *word*: a float's f32 bits, an integer, or 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// Signed 32-bit integer; arithmetic wraps.
    I32,
    /// Unsigned 32-bit integer; arithmetic wraps.
    U32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
    /// IEEE single precision.
    F32,
}

impl DType {
    /// Bytes per stored element.
    pub const fn size(self) -> usize {
        match self {
            DType::Bool => 1,
            DType::F16 | DType::BF16 => 2,
            DType::I32 | DType::U32 | DType::F32 => 4,
        }
    }

    /// Whether this is f16, bf16 or f32.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32)
    }

    /// Whether this is i32 or u32.
    pub const fn is_integer(self) -> bool {
        matches!(self, DType::I32 | DType::U32)
    }

    /// The type in which arithmetic on this type is done.
    pub const fn computed(self) -> DType {
        if self.is_float() { DType::F32 } else { self }
    }

    /// The type of an operation on one value of each type.
    pub fn promote(self, other: DType) -> DType {
        match (self, other) {
            (a, b) if a == b => a,
            (a, b) if a.is_float() && b.is_float() => DType::F32,
            (a, b) | (b, a) if a.is_float() || b == DType::Bool => a,
            _ => DType::I32,
        }
    }

    /// The word of the value of this type that `value` converts to.
    pub fn word(self, value: f64) -> u32 {
        match self {
            DType::Bool => u32::from(value != 0.0),
            DType::I32 => value as i32 as u32,
            DType::U32 => value as u32,
            DType::F16 => f16::from_f32(value as f32).to_f32().to_bits(),
            DType::BF16 => bf16::from_f32(value as f32).to_f32().to_bits(),
            DType::F32 => (value as f32).to_bits(),
        }
    }

    /// The value of a word of this type.
    pub fn value(self, word: u32) -> f64 {
        match self {
            DType::I32 => f64::from(word as i32),
            DType::Bool | DType::U32 => f64::from(word),
            DType::F16 | DType::BF16 | DType::F32 => f64::from(f32::from_bits(word)),
        }
    }

    /// Widens stored elements to words. `bytes` is aligned for this type.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], words: &mut [u32]) {
        use half::slice::HalfFloatSliceExt;
        match self {
            DType::Bool => words.iter_mut().zip(bytes).for_each(|(word, &byte)| *word = u32::from(byte != 0)),
            DType::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(bytemuck::cast_slice_mut(words)),
            DType::BF16 => {
                for (word, half) in words.iter_mut().zip(bytes.as_chunks().0) {
                    *word = u32::from(u16::from_le_bytes(*half)) << 16;
                }
            }
            DType::I32 | DType::U32 | DType::F32 => bytemuck::cast_slice_mut(words).copy_from_slice(bytes),
        }
    }

    /// Stores words that already hold values of this type. `bytes` is aligned for it.
    #[inline(always)]
    pub fn encode(self, words: &[u32], bytes: &mut [u8]) {
        use half::slice::HalfFloatSliceExt;
        match self {
            DType::Bool => bytes.iter_mut().zip(words).for_each(|(byte, &word)| *byte = word as u8),
            DType::F16 => {
                bytemuck::cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(bytemuck::cast_slice(words))
            }
            DType::BF16 => {
                for (half, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
                    *half = ((word >> 16) as u16).to_le_bytes();
                }
            }
            DType::I32 | DType::U32 | DType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(words)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            DType::Bool => "bool",
            DType::I32 => "i32",
            DType::U32 => "u32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::F32 => "f32",
        })
    }
}

/// A tensor's element type and shape. Its size in bytes never overflows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    dtype: DType,
    shape: Vec<usize>,
}

impl Type {
    /// The most elements a tensor may have.
    pub const MAX_ELEMENTS: usize = isize::MAX as usize >> 15;

    /// Fails if the shape holds more than [`Type::MAX_ELEMENTS`].
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        ensure!(count.is_some_and(|count| count <= Self::MAX_ELEMENTS), "shape {shape:?} has too many elements");
        Ok(Type { dtype, shape })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size when stored densely.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
