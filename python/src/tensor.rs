//! `Tensor`. Operations are lazy, as in Rust, but a mistake raises at once.
// pyo3 writes the operators' glue with the span of our macro, so its unsafe calls are blamed on this file.
#![allow(unsafe_op_in_unsafe_fn)]

use pyo3::basic::CompareOp;
use pyo3::exceptions::{PyBufferError, PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyFloat, PyInt, PyList, PySlice, PyTuple};
use tilewright::{DType, INFER, Keep, Operand, Scalar, Tensor};

use crate::arrays::{self, Values};
use crate::device::{self, PyDevice, Where};
use crate::dlpack;
use crate::error::OrRaise;

/// An array that is computed when it is needed, and never changes.
#[pyclass(name = "Tensor", module = "tilewright", frozen)]
pub struct PyTensor(pub Tensor);

type Made = PyResult<PyTensor>;

fn made(tensor: Tensor) -> Made {
    tensor.check().or_raise().map(|()| PyTensor(tensor))
}

/// A tensor or a number.
pub struct Other(Operand);

impl FromPyObject<'_, '_> for Other {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Other> {
        Ok(Other(match given.cast::<PyTensor>() {
            Ok(tensor) => (&tensor.get().0).into(),
            Err(_) if given.is_instance_of::<PyBool>() => given.extract::<bool>()?.into(),
            Err(_) if given.is_instance_of::<PyInt>() => Scalar::Integer(given.extract()?).into(),
            Err(_) if given.is_instance_of::<PyFloat>() => given.extract::<f64>()?.into(),
            Err(_) => return Err(PyTypeError::new_err("expected a Tensor or a number; wrap an array in Tensor(...)")),
        }))
    }
}

impl Other {
    /// As a tensor of the type that it takes beside another.
    fn beside(self, other: &Tensor) -> Tensor {
        match self.0 {
            Operand::Tensor(tensor) => tensor,
            Operand::Number(number) => Tensor::full(other.maximum(number).dtype(), [], number),
        }
    }
}

#[derive(FromPyObject)]
enum Axis {
    One(isize),
    Many(Vec<isize>),
}

impl Axis {
    fn list(axis: Option<Axis>, tensor: &Tensor) -> Vec<isize> {
        match axis {
            Some(Axis::One(axis)) => vec![axis],
            Some(Axis::Many(axes)) => axes,
            None => (0..tensor.rank() as isize).collect(),
        }
    }
}

/// Integers that are given one by one, or as one sequence.
fn integers(given: &Bound<PyTuple>) -> PyResult<Vec<isize>> {
    given.extract::<(Vec<isize>,)>().map(|(list,)| list).or_else(|_| given.extract())
}

/// Adds the methods that only pass their arguments on, since a class has one block of them.
macro_rules! methods {
    (
        plain: $($plain:ident)*;
        along: $($along:ident)*;
        reductions: $($reduction:ident)*;
        spreads: $($spread:ident)*;
        operators: $($operator:ident $reflected:ident |$a:ident, $b:ident| $result:expr),*;
        $($rest:tt)*
    ) => {
        #[pymethods]
        impl PyTensor {
            $(fn $plain(&self) -> Made {
                made(self.0.$plain())
            })*

            $(#[pyo3(signature = (axis = -1))]
            fn $along(&self, axis: isize) -> Made {
                made(self.0.$along(axis))
            })*

            $(#[pyo3(signature = (axis = None, keepdims = false))]
            fn $reduction(&self, axis: Option<Axis>, keepdims: bool) -> Made {
                let axes = &Axis::list(axis, &self.0)[..];
                made(if keepdims { self.0.$reduction(Keep(axes)) } else { self.0.$reduction(axes) })
            })*

            $(#[pyo3(signature = (axis = None, keepdims = false, ddof = 0))]
            fn $spread(&self, axis: Option<Axis>, keepdims: bool, ddof: usize) -> Made {
                let axes = &Axis::list(axis, &self.0)[..];
                made(if keepdims { self.0.$spread(Keep(axes), ddof) } else { self.0.$spread(axes, ddof) })
            })*

            $(fn $operator(&self, other: Other) -> Made {
                let ($a, $b) = (&self.0, other.0);
                made($result)
            }

            fn $reflected(&self, other: Other) -> Made {
                let ($a, $b) = (&other.beside(&self.0), Operand::from(&self.0));
                made($result)
            })*

            $($rest)*
        }
    };
}

methods! {
    plain: abs ceil cos erf exp expm1 floor gelu gelu_tanh log log1p log2 relu round rsqrt sigmoid sign silu sin softplus
        sqrt square tan tanh;
    along: argsort cumprod cumsum log_softmax softmax sort;
    reductions: all any argmax argmin logsumexp max mean min prod sum;
    spreads: std var;
    operators:
        __add__ __radd__ |a, b| a + b,
        __sub__ __rsub__ |a, b| a - b,
        __mul__ __rmul__ |a, b| a * b,
        __truediv__ __rtruediv__ |a, b| a / b,
        __floordiv__ __rfloordiv__ |a, b| a.floor_div(b),
        __mod__ __rmod__ |a, b| a % b,
        __and__ __rand__ |a, b| a & b,
        __or__ __ror__ |a, b| a | b,
        __xor__ __rxor__ |a, b| a ^ b;

    /// Copies an array, a number or nested lists. Python's floats become float32.
    #[new]
    #[pyo3(signature = (data, dtype = None))]
    fn new(data: &Bound<PyAny>, dtype: Option<&str>) -> Made {
        let dtype = dtype.map(device::dtype).transpose()?;
        let tensor = arrays::copied(data, dtype)?;
        let is_plain = data.is_instance_of::<PyList>() || data.is_instance_of::<PyTuple>() || data.is_exact_instance_of::<PyFloat>();
        match is_plain && dtype.is_none() && tensor.dtype() == DType::F64 {
            true => made(arrays::copied(data, Some(DType::F32))?),
            false => made(tensor),
        }
    }

    #[staticmethod]
    #[pyo3(signature = (shape, value, dtype = "float32"))]
    fn full(shape: Vec<usize>, value: Other, dtype: &str) -> Made {
        let Operand::Number(value) = value.0 else { return Err(PyTypeError::new_err("the value must be a number")) };
        made(Tensor::full(device::dtype(dtype)?, shape, value))
    }

    #[staticmethod]
    fn arange(count: usize) -> Made {
        made(Tensor::arange(count))
    }

    #[staticmethod]
    fn uniform(shape: Vec<usize>, seed: u64) -> Made {
        made(Tensor::uniform(shape, seed))
    }

    #[staticmethod]
    fn normal(shape: Vec<usize>, seed: u64) -> Made {
        made(Tensor::normal(shape, seed))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn ndim(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        device::dtype_name(self.0.dtype())
    }

    /// The device that last received it, if any has.
    #[getter]
    fn device(&self, py: Python) -> Option<PyDevice> {
        py.detach(|| self.0.device()).map(PyDevice)
    }

    /// Computes it on a device, or copies it there.
    fn to(&self, py: Python, device: Where) -> Made {
        py.detach(|| self.0.to(&device.0)).or_raise().map(PyTensor)
    }

    /// Marks it as a model's weight, which is computed once and may be repacked.
    fn as_weight(&self) -> PyTensor {
        PyTensor(self.0.clone().into_weight())
    }

    /// A copy of its values. `numpy.from_dlpack` shares them instead.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.detach(|| Values::of(&self.0)).or_raise()?.to_array(py)
    }

    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.numpy(py)?.call_method0("tolist")
    }

    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.numpy(py)?.call_method0("item")
    }

    fn astype(&self, dtype: &str) -> Made {
        made(self.0.cast(device::dtype(dtype)?))
    }

    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<PyTuple>) -> Made {
        let size = |size| if size == -1 { Ok(INFER) } else { usize::try_from(size) };
        made(self.0.reshape(integers(shape)?.into_iter().map(size).collect::<Result<Vec<_>, _>>()?))
    }

    #[pyo3(signature = (*order))]
    fn permute(&self, order: &Bound<PyTuple>) -> Made {
        let axis = |axis: isize| usize::try_from(if axis < 0 { axis + self.0.rank() as isize } else { axis });
        made(self.0.permute(integers(order)?.into_iter().map(axis).collect::<Result<Vec<_>, _>>()?))
    }

    #[getter(T)]
    fn reversed(&self) -> Made {
        made(self.0.permute(Vec::from_iter((0..self.0.rank()).rev())))
    }

    fn swapaxes(&self, a: isize, b: isize) -> Made {
        made(self.0.transpose(a, b))
    }

    fn squeeze(&self, axis: isize) -> Made {
        made(self.0.squeeze(axis))
    }

    fn unsqueeze(&self, axis: isize) -> Made {
        made(self.0.unsqueeze(axis))
    }

    fn broadcast_to(&self, shape: Vec<usize>) -> Made {
        made(self.0.broadcast(shape))
    }

    fn maximum(&self, other: Other) -> Made {
        made(self.0.maximum(other.0))
    }

    fn minimum(&self, other: Other) -> Made {
        made(self.0.minimum(other.0))
    }

    fn clip(&self, low: Other, high: Other) -> Made {
        made(self.0.clamp(low.0, high.0))
    }

    #[pyo3(signature = (indices, axis = 0))]
    fn take(&self, indices: &PyTensor, axis: isize) -> Made {
        made(self.0.take_axis(axis, &indices.0))
    }

    #[pyo3(signature = (k, axis = -1))]
    fn top_k(&self, k: usize, axis: isize) -> PyResult<(PyTensor, PyTensor)> {
        let (values, indices) = self.0.top_k(axis, k);
        Ok((made(values)?, made(indices)?))
    }

    /// `self @ weight.T`.
    fn linear(&self, weight: &PyTensor) -> Made {
        made(self.0.linear(&weight.0))
    }

    #[pyo3(signature = (weight, epsilon = 1e-5))]
    fn rms_norm(&self, weight: Other, epsilon: f32) -> Made {
        made(self.0.rms_norm(weight.0, epsilon))
    }

    #[pyo3(signature = (weight, bias, epsilon = 1e-5))]
    fn layer_norm(&self, weight: Other, bias: Other, epsilon: f32) -> Made {
        made(self.0.layer_norm(weight.0, bias.0, epsilon))
    }

    fn __matmul__(&self, other: &PyTensor) -> Made {
        made(self.0.matmul(&other.0))
    }

    fn __pow__(&self, other: Other, modulo: Option<Other>) -> Made {
        let power = made(self.0.pow(other.0))?;
        modulo.map_or(Ok(power.0.clone()), |modulo| Ok(&power.0 % modulo.0)).and_then(made)
    }

    fn __rpow__(&self, other: Other, modulo: Option<Other>) -> Made {
        PyTensor(other.beside(&self.0)).__pow__(Other((&self.0).into()), modulo)
    }

    fn __neg__(&self) -> Made {
        made(-&self.0)
    }

    fn __invert__(&self) -> Made {
        made(!&self.0)
    }

    fn __abs__(&self) -> Made {
        made(self.0.abs())
    }

    fn __richcmp__(&self, other: Other, comparison: CompareOp) -> Made {
        made(match comparison {
            CompareOp::Lt => self.0.lt(other.0),
            CompareOp::Le => self.0.le(other.0),
            CompareOp::Eq => self.0.equals(other.0),
            CompareOp::Ne => self.0.not_equals(other.0),
            CompareOp::Gt => self.0.gt(other.0),
            CompareOp::Ge => self.0.ge(other.0),
        })
    }

    fn __bool__(&self, py: Python) -> PyResult<bool> {
        self.numpy(py)?.is_truthy()
    }

    fn __len__(&self) -> PyResult<usize> {
        self.0.shape().first().copied().ok_or_else(|| PyTypeError::new_err("a scalar has no length"))
    }

    fn __getitem__(&self, index: &Bound<PyAny>) -> Made {
        let parts = index.cast::<PyTuple>().map_or_else(|_| vec![index.clone()], |parts| parts.iter().collect());
        made(part(&self.0, &parts)?)
    }

    fn __repr__(&self) -> String {
        format!("Tensor(shape={:?}, dtype={})", self.0.shape(), self.dtype())
    }

    /// NumPy's operators then refuse a tensor, and do not compute it behind the caller's back.
    #[classattr]
    fn __array_ufunc__() -> Option<bool> {
        None
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(this: &Bound<'py, Self>, dtype: Option<Bound<'py, PyAny>>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        let numpy = this.py().import("numpy")?;
        let array = if copy == Some(false) { numpy.call_method1("from_dlpack", (this,))? } else { this.get().numpy(this.py())? };
        numpy.call_method1("asarray", (array, dtype))
    }

    fn __dlpack_device__(&self, py: Python) -> PyResult<(i32, i32)> {
        py.detach(|| tilewright::eval(&[&self.0]).map(|()| dlpack::device_of(&self.0).into())).or_raise()
    }

    /// The tensor is complete when this returns, so no stream has to wait.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        drop(stream);
        if max_version.is_none_or(|(major, _)| major < 1) {
            return Err(PyBufferError::new_err("a tensor is read-only, which only DLPack 1 can say"));
        }
        let own = self.__dlpack_device__(py)?;
        dlpack::export(py, &self.0, dl_device.unwrap_or(own).into(), copy == Some(true))
    }
}

/// NumPy's basic indexing: integers, slices, `None` and one ellipsis.
fn part(tensor: &Tensor, indices: &[Bound<PyAny>]) -> PyResult<Tensor> {
    let is_ellipsis = |index: &&Bound<PyAny>| index.is_instance_of::<PyEllipsis>();
    let ellipses = indices.iter().filter(is_ellipsis).count();
    let named = indices.iter().filter(|index| !index.is_none()).count() - ellipses;
    let passed = tensor.rank().checked_sub(named).filter(|_| ellipses <= 1);
    let passed = passed.ok_or_else(|| PyIndexError::new_err(format!("too many indices for {tensor:?}")))?;
    let (mut part, mut axis) = (tensor.clone(), 0);
    for index in indices {
        let size = part.shape().get(axis as usize).map_or(0, |&size| size as isize);
        if is_ellipsis(&index) {
            axis += passed as isize;
        } else if index.is_none() {
            (part, axis) = (part.unsqueeze(axis), axis + 1);
        } else if let Ok(slice) = index.cast::<PySlice>() {
            let slice = slice.indices(size)?;
            let (first, last) = (slice.start, slice.start + (slice.slicelength as isize - 1) * slice.step);
            let span = if slice.slicelength == 0 { 0..0 } else { first.min(last)..first.max(last) + 1 };
            (part, axis) = (part.slice_by(axis, span, slice.step), axis + 1);
        } else {
            let at = index.extract::<isize>().ok().filter(|_| !index.is_instance_of::<PyBool>());
            let at =
                at.ok_or_else(|| PyTypeError::new_err("an index is an integer, a slice, None or ...; see `take`"))?;
            if !(-size..size).contains(&at) {
                return Err(PyIndexError::new_err(format!("index {at} is outside an axis of {size}")));
            }
            part = part.slice(axis, at);
        }
    }
    Ok(part)
}

fn unwrapped(tensors: &[PyRef<PyTensor>]) -> Vec<Tensor> {
    tensors.iter().map(|tensor| tensor.0.clone()).collect()
}

/// A tensor over the memory of a contiguous array, on the CPU or an NVIDIA GPU. The array must not change from then on.
#[pyfunction]
pub fn from_dlpack(array: &Bound<PyAny>) -> Made {
    made(arrays::shared(array)?)
}

/// Computes the tensors as one plan, on this device or else where their inputs are.
#[pyfunction]
#[pyo3(signature = (*tensors, device = None))]
pub fn eval(py: Python, tensors: Vec<PyRef<PyTensor>>, device: Option<Where>) -> PyResult<()> {
    let tensors = unwrapped(&tensors);
    let list = Vec::from_iter(&tensors);
    py.detach(|| device.map_or_else(|| tilewright::eval(&list), |device| device.0.eval(&list))).or_raise()
}

#[pyfunction]
#[pyo3(signature = (tensors, axis = 0))]
pub fn concat(tensors: Vec<PyRef<PyTensor>>, axis: isize) -> Made {
    made(Tensor::concat(&unwrapped(&tensors), axis))
}

#[pyfunction]
#[pyo3(signature = (tensors, axis = 0))]
pub fn stack(tensors: Vec<PyRef<PyTensor>>, axis: isize) -> Made {
    made(Tensor::stack(&unwrapped(&tensors), axis))
}

#[pyfunction]
#[pyo3(signature = (equation, *operands))]
pub fn einsum(equation: &str, operands: Vec<PyRef<PyTensor>>) -> Made {
    made(Tensor::einsum(equation, &unwrapped(&operands)))
}

#[pyfunction(name = "where")]
pub fn where_(condition: &PyTensor, then: Other, otherwise: Other) -> Made {
    made(condition.0.select(then.0, otherwise.0))
}
