//! The operations on tensors.

mod arithmetic;
mod attention;
mod axes;
mod compare;
mod create;
mod division;
mod einsum;
mod experts;
mod functions;
mod index;
mod join;
mod layers;
mod matmul;
mod random;
mod reduce;
mod rope;
mod sampler;
mod shape;
mod slice;
mod sort;

pub use self::attention::{Attention, Pages};
pub use self::axes::{Axes, Keep};
pub use self::random::random_key;
pub use self::rope::{MAX_POSITION, Pairing, Rope, RopeOptions, Rotation};
pub use self::sampler::{Draw, Sampler, SamplerLayout, SamplerRow, Sampling, Stage};
pub use self::shape::INFER;
pub use self::slice::{Span, Spans};
use crate::{Error, Tensor};

/// The first error that an operand holds, or else a new one at the caller's line.
#[track_caller]
fn refuse(operands: &[&Tensor], why: String) -> Tensor {
    Tensor::attempt(|| operands.iter().try_for_each(|operand| operand.check()).and(Err(Error::Invalid(why))))
}
