//! One node with its inputs: all that an operator sees.

use std::ops::{Deref, Index};

use smallvec::SmallVec;
use tilewright_tensor::{DType, Device, Result, Tensor, ensure};

use crate::array::{Array, Origin, position};
use crate::graph::Node;
use crate::{import, invalid};

/// What all of a model's nodes share.
pub struct Context {
    /// Where constants and shapes are worked out.
    pub host: Device,
    pub is_for_gpu: bool,
    pub precision: Option<DType>,
}

impl Context {
    /// The half-precision type that stands in for f32, if any does.
    pub fn half(&self) -> Option<DType> {
        self.precision.filter(|dtype| dtype.size() == 2)
    }

    /// The type that a value of the file's type counts as. A half precision that was not asked for counts as f32.
    pub fn meant(&self, dtype: DType) -> DType {
        if self.precision.is_some_and(|asked| asked != dtype) && dtype.is_float() { dtype.computed() } else { dtype }
    }
}

/// `call[i]` is the tensor of an input that the operator requires. Attributes are read through the node.
pub struct Call<'a> {
    pub node: &'a Node,
    pub inputs: SmallVec<Option<Array>, 4>,
    pub context: &'a Context,
    /// For an operator that draws random numbers, two u32.
    pub key: Option<Tensor>,
}

impl Deref for Call<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

impl Index<usize> for Call<'_> {
    type Output = Tensor;

    fn index(&self, index: usize) -> &Tensor {
        self.optional(index).expect("the importer checks that required inputs are there")
    }
}

impl Call<'_> {
    pub fn array(&self, index: usize) -> Option<&Array> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn optional(&self, index: usize) -> Option<&Tensor> {
        self.array(index).map(|array| &array.tensor)
    }

    pub fn tensors(&self) -> SmallVec<&Tensor, 4> {
        self.inputs.iter().flatten().map(|array| &array.tensor).collect()
    }

    fn required(&self, index: usize) -> Result<&Array> {
        self.array(index).ok_or_else(|| invalid!("its input {index} is missing"))
    }

    /// The elements of an input that the operator [reads](crate::ops::Operator::reads).
    pub fn ints(&self, index: usize) -> Result<Vec<i64>> {
        self.required(index)?.ints(&self.context.host)
    }

    pub fn floats(&self, index: usize) -> Result<Vec<f64>> {
        self.required(index)?.floats(&self.context.host)
    }

    /// The one element of such an input, if the input is there.
    pub fn scalar(&self, index: usize) -> Result<Option<i64>> {
        self.array(index).map(|_| only(&self.ints(index)?)).transpose()
    }

    pub fn number(&self, index: usize) -> Result<Option<f64>> {
        self.array(index).map(|_| only(&self.floats(index)?)).transpose()
    }

    /// A list that is an attribute in older opsets and an input in newer ones.
    pub fn setting(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match self.list(name) {
            Some(values) => Ok(Some(values.to_vec())),
            None => self.array(index).map(|_| self.ints(index)).transpose(),
        }
    }

    /// The axis of the first input that the attribute `axis` names.
    pub fn axis(&self, default: i64) -> Result<usize> {
        position(self.int("axis", default), self[0].rank())
    }

    /// The element type that an attribute names, if it names one.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let number = self.maybe_int(name).filter(|&number| number != 0);
        number.map(|number| Ok(self.context.meant(import::dtype(number)?))).transpose()
    }

    /// Whether the file alone decides these inputs.
    pub fn are_fixed(&self, inputs: &[usize]) -> bool {
        inputs.iter().filter_map(|&index| self.array(index)).all(|array| array.origin <= Origin::Folded)
    }

    /// A tensor that `make` builds from these inputs alone. If they are fixed it is computed once, as a weight.
    pub fn weight(&self, from: &[usize], make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        if !self.are_fixed(from) {
            return make();
        }
        self.prepared.get_or_init(|| Ok(make()?.to(&self.context.host)?.into_weight())).clone()
    }
}

fn only<T: Copy>(values: &[T]) -> Result<T> {
    ensure!(values.len() == 1, "an input has {} elements, where it needs one", values.len());
    Ok(values[0])
}

/// The sizes of a tensor that must have `N` axes.
pub fn dims<const N: usize>(tensor: &Tensor) -> Result<[usize; N]> {
    tensor.check()?;
    tensor.shape().try_into().map_err(|_| invalid!("it needs {N} axes, and got {tensor:?}"))
}

/// As f32, or f64 if it is that: what a formula of several steps works in, so that it rounds only once.
pub fn wide(tensor: &Tensor) -> Tensor {
    tensor.cast(if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}
