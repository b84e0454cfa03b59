//! The operations on tensors.

pub(crate) mod arithmetic;
mod attention;
mod axes;
mod compare;
mod conv;
mod create;
mod division;
mod einsum;
mod experts;
mod functions;
mod index;
mod join;
mod layers;
mod matmul;
mod pool;
mod random;
mod reduce;
mod resize;
mod rope;
mod sampler;
mod shape;
mod slice;
mod sort;
mod window;

pub use self::attention::{Attention, Pages};
pub use self::axes::{Axes, Keep};
pub use self::random::random_key;
pub use self::resize::{Coordinates, Filter, Resize, Rounding};
pub use self::rope::{MAX_POSITION, Pairing, Rope, RopeOptions, Rotation};
pub use self::sampler::{Draw, Sampler, SamplerLayout, SamplerRow, Sampling, Stage};
pub use self::shape::INFER;
pub use self::slice::{Span, Spans};
pub use self::window::{Padding, Window};
use crate::{Error, Tensor};

/// The first error that an operand holds, or else a new one at the caller's line.
#[track_caller]
fn refuse(operands: &[&Tensor], why: String) -> Tensor {
    Tensor::attempt(|| operands.iter().try_for_each(|operand| operand.check()).and(Err(Error::Invalid(why))))
}
