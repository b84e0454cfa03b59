//! The values that nodes pass to each other, with what the host knows about them.

use std::sync::Arc;

use bytemuck::pod_collect_to_vec;
use tilewright_tensor::{DType, Device, Result, Tensor, ensure};

use crate::invalid;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 64;
/// The host keeps the elements of up to this many integers.
pub const SMALL: usize = 64;
/// A value of up to this many elements that comes from shapes is worked out on the host, as a shape would be.
pub const SHAPE_SIZED: usize = 4;

/// What a value depends on. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The file, as it is or through a view.
    Stored,
    /// Arithmetic on the file, which is done once, when the result is first needed.
    Folded,
    /// The inputs' shapes, and values that the host has read.
    Shapes,
    /// The inputs' elements.
    Data,
}

#[derive(Clone, Debug)]
pub enum Known {
    Nothing,
    /// Every element of a few integers or bools.
    Ints(Arc<[i64]>),
    /// The only element of a float.
    Number(f64),
    /// It has the elements of the model's nth input.
    Input(usize),
}

#[derive(Clone, Debug)]
pub struct Array {
    pub tensor: Tensor,
    pub origin: Origin,
    pub known: Known,
    /// The model means f32, and it is kept in half precision.
    pub is_narrowed: bool,
}

#[derive(Clone, Debug)]
pub enum Item {
    Array(Array),
    Sequence(Arc<Vec<Array>>),
    /// An empty optional.
    Absent,
}

impl Array {
    pub fn new(tensor: Tensor, origin: Origin) -> Array {
        Array { tensor, origin, known: Known::Nothing, is_narrowed: false }
    }

    /// Bools or signed integers, which fit their type. A single one from the file is compiled in.
    pub fn of_ints(dtype: DType, shape: &[usize], values: Vec<i64>, origin: Origin) -> Array {
        let known = Known::Ints(values[..].into());
        let tensor = match values[..] {
            [only] if origin < Origin::Shapes => Tensor::full(dtype, shape, only),
            _ if dtype == DType::I64 => Tensor::from_vec(values, shape),
            _ => {
                let low_bytes = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size()));
                Tensor::from_bytes(dtype, shape, low_bytes.collect())
            }
        };
        let origin = if origin == Origin::Folded { Origin::Stored } else { origin };
        Array { known, ..Array::new(tensor, origin) }
    }

    /// A tensor that has its value. The host reads it if it is small.
    pub fn of_value(tensor: Tensor, origin: Origin) -> Result<Array> {
        let (dtype, shape, is_fixed) = (tensor.dtype(), tensor.shape(), origin < Origin::Shapes);
        let origin = if is_fixed { Origin::Stored } else { origin };
        Ok(if tensor.count() <= SMALL && (dtype.is_signed() || dtype == DType::Bool) {
            Array::of_ints(dtype, shape, integers(&tensor)?, origin)
        } else if tensor.count() == 1 && dtype.is_float() {
            let number = tensor.to_f64()?[0];
            let tensor = if is_fixed { Tensor::full(dtype, shape, number) } else { tensor };
            Array { known: Known::Number(number), ..Array::new(tensor, origin) }
        } else {
            Array::new(if is_fixed { tensor.into_weight() } else { tensor }, origin)
        })
    }

    /// Ready to be an operand in a plan: a folded value becomes a weight, and a small one is worked out.
    pub fn settled(self, host: &Device) -> Result<Array> {
        let is_small = self.origin == Origin::Shapes && self.tensor.count() <= SHAPE_SIZED;
        if matches!(self.known, Known::Nothing) && (is_small || self.origin == Origin::Folded) {
            let value = Array::of_value(self.tensor.to(host)?, self.origin)?;
            return Ok(Array { is_narrowed: self.is_narrowed, ..value });
        }
        Ok(self)
    }

    /// Its tensor, in the type that the model means.
    pub fn wide(&self) -> Tensor {
        if self.is_narrowed { self.tensor.cast(DType::F32) } else { self.tensor.clone() }
    }

    pub fn known_ints(&self) -> Option<&[i64]> {
        if let Known::Ints(values) = &self.known { Some(values) } else { None }
    }

    /// Its only element, if the host knows it.
    pub fn known_number(&self) -> Option<f64> {
        match &self.known {
            Known::Number(number) => Some(*number),
            Known::Ints(values) if values.len() == 1 => Some(values[0] as f64),
            _ => None,
        }
    }

    /// Its elements, which do not depend on the inputs' or have been read.
    pub fn ints(&self, host: &Device) -> Result<Vec<i64>> {
        self.known_ints().map_or_else(|| integers(&self.tensor.to(host)?), |values| Ok(values.to_vec()))
    }

    pub fn floats(&self, host: &Device) -> Result<Vec<f64>> {
        self.known_number().map_or_else(|| self.tensor.to(host)?.to_f64(), |number| Ok(vec![number]))
    }
}

impl Item {
    pub fn array(&self) -> Result<&Array> {
        match self {
            Item::Array(array) => Ok(array),
            Item::Sequence(_) => Err(invalid!("it needs a tensor, and got a sequence")),
            Item::Absent => Err(invalid!("it needs a tensor, and got an empty optional")),
        }
    }

    pub fn sequence(&self) -> Result<&Arc<Vec<Array>>> {
        if let Item::Sequence(arrays) = self { Ok(arrays) } else { Err(invalid!("it needs a sequence")) }
    }

    pub fn arrays(&self) -> &[Array] {
        match self {
            Item::Array(array) => std::slice::from_ref(array),
            Item::Sequence(arrays) => arrays,
            Item::Absent => &[],
        }
    }

    pub fn arrays_mut(&mut self) -> &mut [Array] {
        match self {
            Item::Array(array) => std::slice::from_mut(array),
            Item::Sequence(arrays) => Arc::make_mut(arrays).as_mut_slice(),
            Item::Absent => &mut [],
        }
    }
}

/// The elements of a tensor of any type, as i64.
pub fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    if matches!(tensor.dtype(), DType::I64 | DType::U64) {
        return Ok(pod_collect_to_vec(&tensor.to_bytes()?));
    }
    Ok(tensor.to_f64()?.into_iter().map(|value| value as i64).collect())
}

/// A size, which is not negative and leaves room for arithmetic.
pub fn size(value: i64) -> Result<usize> {
    ensure!((0..1 << 48).contains(&value), "{value} is not a valid size");
    Ok(value as usize)
}

pub fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(value)).collect()
}

/// The index of an axis, or of any position among `count`, that may be counted from the end.
pub fn position(at: i64, count: usize) -> Result<usize> {
    let index = if at < 0 { at + count as i64 } else { at };
    ensure!((0..count as i64).contains(&index), "the axis or index {at} is outside the {count} that there are");
    Ok(index as usize)
}
