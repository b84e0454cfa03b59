//! What a caller passes to a kernel, and what its function gets for each.

use tilewright_graph::DType;
use tilewright_kernel::tile::{Number, Parameters};

use super::Input;
use super::handles::number;
use crate::{Element, Tensor};

/// A `usize` or `bool` that the kernel's function gets as it is. Each value has its own code.
#[derive(Clone, Copy, Debug)]
pub struct Const<T>(pub T);

/// An argument, whatever its Rust type.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Tensor(&'a Tensor),
    Scalar(DType, u32),
    Const(usize),
}

pub fn tensors<'a>(values: &[Value<'a>]) -> impl Iterator<Item = &'a Tensor> + Clone {
    values.iter().filter_map(|value| if let Value::Tensor(tensor) = value { Some(*tensor) } else { None })
}

/// One argument of a kernel.
///
/// | passed | the function gets |
/// |---|---|
/// | `&Tensor` | an [`Input`] |
/// | `f32`, `i32`, `u32` | a tile with no axes; a new value compiles nothing |
/// | [`Const`] | the value |
pub trait Argument {
    /// What the function gets.
    type Parameter;

    #[doc(hidden)]
    fn value(&self) -> Value<'_>;
    #[doc(hidden)]
    fn declare(&self, parameters: &mut Parameters) -> Self::Parameter;
}

impl Argument for &Tensor {
    type Parameter = Input;

    #[inline]
    fn value(&self) -> Value<'_> {
        Value::Tensor(self)
    }

    fn declare(&self, parameters: &mut Parameters) -> Input {
        parameters.inputs.push((self.dtype(), self.rank()));
        Input::new(parameters.inputs.len() - 1, self.dtype(), self.rank())
    }
}

macro_rules! scalars {
    ($($rust:ty),*) => {$(
        impl Argument for $rust {
            type Parameter = Tensor;

            #[inline]
    fn value(&self) -> Value<'_> {
                Value::Scalar(Self::DTYPE, bytemuck::cast(*self))
            }

            fn declare(&self, parameters: &mut Parameters) -> Tensor {
                parameters.scalars.push(Self::DTYPE);
                number(Number::Scalar(parameters.scalars.len() - 1), Self::DTYPE)
            }
        }
    )*};
}
scalars!(f32, i32, u32);

macro_rules! constants {
    ($($rust:ty),*) => {$(
        impl Argument for Const<$rust> {
            type Parameter = $rust;

            #[inline]
    fn value(&self) -> Value<'_> {
                Value::Const(self.0.into())
            }

            fn declare(&self, _: &mut Parameters) -> $rust {
                self.0
            }
        }
    )*};
}
constants!(usize, bool);

/// A tuple of up to twelve [`Argument`]s.
pub trait Arguments {
    #[doc(hidden)]
    fn values(&self) -> impl AsRef<[Value<'_>]>;
}

/// A function or closure that takes a kernel's outputs `O`, and then a parameter for each of the arguments `A`.
#[diagnostic::on_unimplemented(
    message = "the kernel's function does not take these outputs and arguments",
    note = "it takes `Output` or `[Output; N]`, then `Input` for each `&Tensor`, `Tensor` for each number, and the value of each `Const`"
)]
pub trait Function<O, A>: 'static {
    #[doc(hidden)]
    fn trace(&self, outputs: O, arguments: &A, parameters: &mut Parameters);
}

macro_rules! tuples {
    ([$($name:ident $index:tt)*]) => {
        impl<$($name: Argument),*> Arguments for ($($name,)*) {
            #[inline]
            fn values(&self) -> impl AsRef<[Value<'_>]> {
                [$(self.$index.value()),*]
            }
        }

        impl<T: Fn(O, $($name::Parameter),*) + 'static, O, $($name: Argument),*> Function<O, ($($name,)*)> for T {
            fn trace(&self, outputs: O, _arguments: &($($name,)*), _parameters: &mut Parameters) {
                self(outputs, $(_arguments.$index.declare(_parameters)),*)
            }
        }
    };
    ([$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        tuples!([$($done)*]);
        tuples!([$($done)* $name $index] $($rest)*);
    };
}
tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11);
