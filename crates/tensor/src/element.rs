use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};
use tilewright_graph::DType;

/// A Rust type that a tensor can hold.
pub trait Element: NoUninit + CheckedBitPattern<Bits: NoUninit> + Send + Sync + sealed::Sealed {
    /// Its element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(bool => Bool, u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
