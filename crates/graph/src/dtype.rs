use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use self::DType::*;
use crate::{Result, Sizes, ensure};

/// The type of a tensor's elements. Integer arithmetic wraps.
///
/// While it is computed on, an element is a value of its [`DType::computed`] type in one 32-bit *word*, or for the
/// 64-bit types in two, low word first. Slices of words that hold 64-bit values are aligned for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    /// The upper half of an f32.
    BF16,
    F32,
    /// On the CPU only.
    F64,
}

impl DType {
    /// Every type.
    pub const ALL: [DType; 13] = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64];

    /// Bytes per stored element.
    pub const fn size(self) -> usize {
        match self {
            Bool | U8 | I8 => 1,
            U16 | I16 | F16 | BF16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
        }
    }

    /// Words per element while it is computed on.
    pub const fn words(self) -> usize {
        self.size().div_ceil(4)
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    /// Whether this is an integer type, which bool is not.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Bool)
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed(self) -> bool {
        matches!(self, I8 | I16 | I32 | I64)
    }

    /// The type in which arithmetic on this type is done.
    pub const fn computed(self) -> DType {
        match self {
            U8 | U16 => U32,
            I8 | I16 => I32,
            F16 | BF16 => F32,
            other => other,
        }
    }

    /// The type of an operation on one value of each type: a float over an integer, an integer over bool, and within
    /// a kind the smallest that holds both (i64 for u64 and a signed type).
    pub fn promote(self, other: DType) -> DType {
        let (small, large) = if self.size() <= other.size() { (self, other) } else { (other, self) };
        match (small, large) {
            (a, b) if a == b => a,
            (F16, BF16) | (BF16, F16) => F32,
            (a, b) | (b, a) if b == Bool || a.is_float() && !b.is_float() => a,
            (a, b) if a.is_signed() == b.is_signed() || b.is_signed() && a.size() < b.size() => b,
            (_, U8 | I8) => I16,
            (_, U16 | I16) => I32,
            _ => I64,
        }
    }

    /// The word or words of the value of this type that `value` converts to, as by [`crate::cast`].
    pub fn word(self, value: f64) -> u64 {
        let mut word = [0u64];
        crate::cast(F64, self, &mut cast_slice_mut(&mut word)[..self.words()], cast_slice(&[value]));
        word[0]
    }

    /// The value of a word, or a pair of words, of this type.
    pub fn value(self, word: u64) -> f64 {
        let mut value = [0f64];
        crate::cast(self, F64, cast_slice_mut(&mut value), &cast_slice(&[word])[..self.words()]);
        value[0]
    }

    /// Widens stored elements to words. `bytes` is aligned for this type.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], words: &mut [u32]) {
        #[inline(always)]
        fn widen<const N: usize>(bytes: &[u8], words: &mut [u32], f: impl Fn([u8; N]) -> u32) {
            for (word, element) in words.iter_mut().zip(bytes.as_chunks().0) {
                *word = f(*element);
            }
        }
        match self {
            Bool => widen(bytes, words, |[byte]| u32::from(byte != 0)),
            U8 => widen(bytes, words, |[byte]| byte.into()),
            I8 => widen(bytes, words, |[byte]| byte as i8 as u32),
            U16 => widen(bytes, words, |pair| u16::from_le_bytes(pair).into()),
            I16 => widen(bytes, words, |pair| i16::from_le_bytes(pair) as u32),
            BF16 => widen(bytes, words, |pair| u32::from(u16::from_le_bytes(pair)) << 16),
            F16 => cast_slice::<u8, f16>(bytes).convert_to_f32_slice(cast_slice_mut(words)),
            U32 | I32 | F32 | U64 | I64 | F64 => cast_slice_mut(words).copy_from_slice(bytes),
        }
    }

    /// Stores words that already hold values of this type. `bytes` is aligned for it.
    #[inline(always)]
    pub fn encode(self, words: &[u32], bytes: &mut [u8]) {
        #[inline(always)]
        fn narrow<const N: usize>(words: &[u32], bytes: &mut [u8], f: impl Fn(u32) -> [u8; N]) {
            for (element, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
                *element = f(*word);
            }
        }
        match self {
            Bool | U8 | I8 => narrow(words, bytes, |word| [word as u8]),
            U16 | I16 => narrow(words, bytes, |word| (word as u16).to_le_bytes()),
            BF16 => narrow(words, bytes, |word| ((word >> 16) as u16).to_le_bytes()),
            F16 => cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(cast_slice(words)),
            U32 | I32 | F32 | U64 | I64 | F64 => bytes.copy_from_slice(cast_slice(words)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A tensor's element type and shape. Its size in bytes never overflows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    dtype: DType,
    shape: Sizes,
}

impl Type {
    /// The most elements a tensor may have.
    pub const MAX_ELEMENTS: usize = isize::MAX as usize >> 15;

    /// Fails if the shape holds more than [`Type::MAX_ELEMENTS`].
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = Sizes::from(shape.as_ref());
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
