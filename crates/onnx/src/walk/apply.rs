//! Runs one operator, and works out what its results depend on.

use smallvec::SmallVec;
use tilewright_tensor::{DType, Result, ensure};

use super::precision;
use crate::array::{Array, Known, MAX_RANK, Origin, SHAPE_SIZED, SMALL};
use crate::call::Call;
use crate::ops::{self, Class, Run};

pub type Arrays = SmallVec<Array, 1>;

/// A node's outputs. `is_folding` says that its inputs come from the file, and that this is done once.
pub fn apply(call: &mut Call, is_folding: bool) -> Result<Arrays> {
    let (op, host) = (call.node.op, &call.context.host);
    let least = match op.class {
        Class::Random => Origin::Data,
        _ if !is_folding => Origin::Shapes,
        Class::View => Origin::Stored,
        _ => Origin::Folded,
    };
    let passed_on = |(index, array): (usize, &Option<Array>)| {
        array.as_ref().map(|array| array.origin).filter(|_| op.measures != Some(index))
    };
    let origin = call.inputs.iter().enumerate().filter_map(passed_on).fold(least, Origin::max);
    if let Some(array) = (origin < Origin::Data).then(|| ops::fold(call, origin)).flatten() {
        return Ok([array].into());
    }

    let narrowing = precision::choose(call, origin)?;
    for (index, input) in call.inputs.iter_mut().enumerate().filter(|_| !is_folding) {
        let is_operand = op.measures != Some(index) && !op.reads.contains(&index);
        let is_due = |array: &mut Array| is_operand && (origin == Origin::Data || array.origin == Origin::Folded);
        if let Some(array) = input.take_if(is_due) {
            *input = Some(array.settled(host)?);
        }
    }
    let tensors: SmallVec<_, 1> = match op.run {
        Run::One(run) => [run(call)?].into(),
        Run::Many(run) => run(call)?.into(),
        Run::Control(_) => unreachable!("the walk runs control flow itself"),
    };

    let keeps_elements = matches!(op.name, "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze");
    let input =
        call.array(0).map(|array| &array.known).filter(|known| keeps_elements && matches!(known, Known::Input(_)));
    let has_double = call.inputs.iter().flatten().any(|array| array.tensor.dtype() == DType::F64);
    let mut arrays = Arrays::new();
    for tensor in tensors {
        tensor.check()?;
        ensure!(tensor.rank() <= MAX_RANK, "its result has {} axes, and the limit is {MAX_RANK}", tensor.rank());
        let is_index = tensor.count() <= SMALL && !tensor.dtype().is_float();
        let array = match origin {
            Origin::Stored | Origin::Folded if is_index || tensor.count() == 1 => {
                Array::of_value(tensor.to(host)?, origin)?
            }
            Origin::Shapes if is_index && tensor.count() <= SHAPE_SIZED || has_double => {
                Array::of_value(tensor.to(host)?, origin)?
            }
            _ => Array { known: input.cloned().unwrap_or(Known::Nothing), ..Array::new(tensor, origin) },
        };
        arrays.push(narrowing.finish(array));
    }
    Ok(arrays)
}
