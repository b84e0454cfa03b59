//! Shape arithmetic on the host. Exporters spend most of their nodes on it, and a plan for each would be slow.

use tilewright_tensor::DType;

use super::shape::{measured, slice_range};
use crate::array::{Array, Origin, SMALL, position};
use crate::call::Call;
use crate::graph::Attribute;

const MAX_COUNT: i64 = SMALL as i64;

/// An element of a result, from a way to get the element at its place in each input.
type Elementwise<'a> = &'a dyn Fn(&dyn Fn(usize) -> i64) -> Option<i64>;

/// The result of a node whose inputs are known i64 or bool scalars and lists, if it is one of the usual few.
pub fn fold(c: &Call, origin: Origin) -> Option<Array> {
    let made = |dtype, is_list: bool, values: Vec<i64>| {
        let shape = [values.len()];
        (values.len() <= SMALL).then(|| Array::of_ints(dtype, &shape[..usize::from(is_list)], values, origin))
    };
    if c.op.name == "Shape" {
        return made(DType::I64, true, measured(c));
    }
    if let ("ConstantOfShape", Some(Attribute::Array(value))) = (c.op.name, c.attribute("value"))
        && let (DType::I64, Some(&[value])) = (value.tensor.dtype(), value.known_ints())
        && let &[count @ 0..=MAX_COUNT] = c.array(0)?.known_ints()?
    {
        return made(DType::I64, true, vec![value; count as usize]);
    }
    let is_plain = |array: &Array| array.tensor.rank() <= 1 && matches!(array.tensor.dtype(), DType::I64 | DType::Bool);
    if !c.inputs.iter().flatten().all(|array| array.known_ints().is_some() && is_plain(array)) {
        return None;
    }
    let ints = |index| c.array(index)?.known_ints();
    let setting = |name, index| c.list(name).or_else(|| ints(index));
    let (x, dtype, is_list) = (ints(0)?, c[0].dtype(), c[0].rank() == 1);
    let is_first_axis = is_list && matches!(c.int("axis", 0), 0 | -1);
    let zipped = |dtype, function: Elementwise| {
        let lists: Vec<&[i64]> = (0..c.inputs.len()).map(ints).collect::<Option<_>>()?;
        let len = lists.iter().map(|list| list.len()).find(|&len| len != 1).unwrap_or(1);
        lists.iter().all(|list| list.len() == 1 || list.len() == len).then_some(())?;
        let values = (0..len).map(|at| function(&|index| lists[index][at % lists[index].len()]));
        made(dtype, c.tensors().iter().any(|tensor| tensor.rank() == 1), values.collect::<Option<_>>()?)
    };
    match c.op.name {
        "Cast" if c.maybe_int("to") == Some(7) => made(DType::I64, is_list, x.into()),
        "Unsqueeze" if !is_list && matches!(setting("axes", 1)?, [0 | -1]) => made(dtype, true, x.into()),
        "Squeeze" if is_list && x.len() == 1 && matches!(setting("axes", 1), None | Some([0 | -1])) => {
            made(dtype, false, x.into())
        }
        "Reshape" if matches!(*ints(1)?, [size] if size == -1 || size == x.len() as i64) => made(dtype, true, x.into()),
        "Concat" if is_first_axis && c.tensors().iter().all(|part| part.rank() == 1 && part.dtype() == dtype) => {
            made(dtype, true, (0..c.inputs.len()).filter_map(ints).flatten().copied().collect())
        }
        "Gather" if is_first_axis => {
            let values = ints(1)?.iter().map(|&at| Some(x[position(at, x.len()).ok()?]));
            made(dtype, c[1].rank() == 1, values.collect::<Option<_>>()?)
        }
        "Slice"
            if is_list
                && matches!(setting("axes", 3), None | Some([0 | -1]))
                && matches!(ints(4), None | Some([1])) =>
        {
            let (&[start], &[end]) = (setting("starts", 1)?, setting("ends", 2)?) else { return None };
            made(dtype, true, x[slice_range(start, end, 1, x.len())].into())
        }
        "Where" if c[1].dtype() == c[2].dtype() => zipped(c[1].dtype(), &|at| Some(at(if at(0) != 0 { 1 } else { 2 }))),
        "Equal" => zipped(DType::Bool, &|at| Some((at(0) == at(1)).into())),
        _ if dtype != DType::I64 => None,
        "Add" => zipped(dtype, &|at| at(0).checked_add(at(1))),
        "Sub" => zipped(dtype, &|at| at(0).checked_sub(at(1))),
        "Mul" => zipped(dtype, &|at| at(0).checked_mul(at(1))),
        "Div" => zipped(dtype, &|at| at(0).checked_div(at(1))),
        _ => None,
    }
}
