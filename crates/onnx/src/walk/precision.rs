//! Runs an f32 model in half precision, where that is safe.
//!
//! Products with weights take half-precision operands, and their results and those of norms are kept that way. So is
//! what only moves such values, or joins them elementwise with each other and with constants that fit. All else is f32:
//! sums, powers, and whatever comes from indices or masks. Arithmetic itself is always f32.

use tilewright_tensor::{DType, Device, Result, Tensor};

use crate::array::{Array, Origin};
use crate::call::Call;
use crate::ops::Class;

const LARGEST_F16: f64 = 65504.0;
/// A weight whose largest value is smaller would lose most of its bits.
const SMALLEST_F16: f64 = 1.0 / 4096.0;
/// A product of fewer terms is no faster in half precision, and is how positions meet frequencies.
const MIN_DEPTH: usize = 4;

/// What becomes of an operator's float results.
pub enum Narrowing {
    /// They stay as they are.
    None,
    /// Those of this type stand for f32.
    Keep(DType),
    /// The same, and f32 is rounded to it.
    Round(DType),
}

impl Narrowing {
    pub fn finish(&self, array: Array) -> Array {
        match (self, array.tensor.dtype()) {
            (&Narrowing::Round(half), DType::F32) => {
                Array { tensor: array.tensor.cast(half), is_narrowed: true, ..array }
            }
            (&(Narrowing::Round(half) | Narrowing::Keep(half)), dtype) => Array { is_narrowed: dtype == half, ..array },
            (Narrowing::None, _) => array,
        }
    }
}

/// Gives a call's inputs the types in which its operator should see them.
pub fn choose(call: &mut Call, origin: Origin) -> Result<Narrowing> {
    let Some(half) = call.context.half() else { return Ok(Narrowing::None) };
    let (class, host) = (call.node.op.class, &call.context.host);
    let has_narrowed = call.inputs.iter().flatten().any(|array| array.is_narrowed);
    let is_single = call.array(0).is_some_and(|array| array.is_narrowed || array.tensor.dtype() == DType::F32);
    let mut narrowing = Narrowing::None;
    match class {
        Class::View | Class::Move if has_narrowed => return Ok(Narrowing::Keep(half)),
        _ if origin != Origin::Data => {}
        Class::Norm if is_single => return Ok(Narrowing::Round(half)),
        Class::Product if is_single && narrow_factors(call, half)? => return Ok(Narrowing::Round(half)),
        Class::Plain if has_narrowed => {
            let mut is_safe = call.node.inputs.len() != 2 || call.node.inputs[0] != call.node.inputs[1];
            for array in call.inputs.iter().flatten().filter(|array| !array.is_narrowed) {
                is_safe &= !array.tensor.dtype().is_float()
                    || array.origin < Origin::Data && fits(largest(array, host)?, half, 0.0);
            }
            narrowing = if is_safe { Narrowing::Round(half) } else { Narrowing::None };
        }
        _ => {}
    }
    for array in call.inputs.iter_mut().flatten().filter(|array| array.is_narrowed) {
        *array = Array::new(array.wide(), array.origin);
    }
    Ok(narrowing)
}

/// Narrows a product's two factors, if one is narrow already or the second is a weight that fits.
fn narrow_factors(call: &mut Call, half: DType) -> Result<bool> {
    let [Some(left), Some(right), ..] = &mut call.inputs[..] else { return Ok(false) };
    if right.origin <= Origin::Folded {
        let narrowed = call.node.narrowed.get_or_init(|| {
            let (host, size) = (&call.context.host, right.tensor.count());
            let is_deep = size >= MIN_DEPTH * right.tensor.shape().iter().max().unwrap_or(&1);
            let fits = is_deep && fits(largest(right, host)?, half, SMALLEST_F16);
            fits.then(|| right.tensor.cast(half).to(host).map(Tensor::into_weight)).transpose()
        });
        let Some(weight) = narrowed.clone()? else { return Ok(false) };
        *right = Array::new(weight, Origin::Stored);
    } else if [&*left, &*right].iter().any(|factor| factor.is_narrowed)
        && [&*left, &*right].iter().all(|factor| factor.origin == Origin::Data)
    {
        right.tensor = right.tensor.cast(half);
    } else {
        return Ok(false);
    }
    left.tensor = left.tensor.cast(half);
    Ok(true)
}

/// The largest magnitude in a value that does not depend on the inputs' elements.
fn largest(array: &Array, host: &Device) -> Result<f64> {
    let measure = || Ok(array.tensor.abs().max(..).to(host)?.to_f64()?[0]);
    array.known_number().map_or_else(measure, |number| Ok(number.abs()))
}

fn fits(largest: f64, half: DType, least: f64) -> bool {
    half == DType::BF16 || largest <= 0.0 || (least..=LARGEST_F16).contains(&largest)
}
