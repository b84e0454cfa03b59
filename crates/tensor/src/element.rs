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

/// Evaluates an expression in which a name stands for the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_element!($dtype, $name => $body; Bool bool, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64,
            I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $name:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(tilewright_graph::DType::$variant => {
                type $name = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_element;
