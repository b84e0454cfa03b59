//! The operations on tensors.

mod arithmetic;
mod attention;
mod layers;
mod matmul;
mod random;
mod reduce;
mod sampler;
mod shape;

pub use self::attention::{Attention, Pages};
pub use self::layers::{MAX_POSITION, Rotation};
pub use self::random::random_key;
pub use self::sampler::Draw;
