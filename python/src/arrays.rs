//! Between tensors and NumPy's arrays.

use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyTuple, PyType};
use tilewright::{DType, HostBytes, Tensor};

use crate::device::dtype_name;
use crate::dlpack;
use crate::tensor::PyTensor;

fn ndarray(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    NDARRAY.import(py, "numpy", "ndarray")
}

/// A tensor as it is, or one over an array's own memory.
pub fn shared(object: &Bound<PyAny>) -> PyResult<Tensor> {
    let strided =
        || PyBufferError::new_err("the array's elements are not in row-major order; make it contiguous first");
    in_order(object)?.ok_or_else(strided)
}

/// The same, but an array whose elements are in another order is copied.
pub fn borrowed(object: &Bound<PyAny>) -> PyResult<Tensor> {
    in_order(object)?.map_or_else(|| copied(object, None), Ok)
}

fn in_order(object: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    object.cast::<PyTensor>().map_or_else(|_| dlpack::import(object), |tensor| Ok(Some(tensor.get().0.clone())))
}

/// A tensor with its own copy of whatever `numpy.array` takes.
pub fn copied(object: &Bound<PyAny>, dtype: Option<DType>) -> PyResult<Tensor> {
    let name = dtype.map(|dtype| dtype_name(if dtype == DType::BF16 { DType::F32 } else { dtype }));
    let array = object.py().import("numpy")?.call_method1("asarray", (object, name))?;
    let tensor = shared(&array.call_method1("copy", ("C",))?)?;
    Ok(dtype.map_or(tensor.clone(), |dtype| tensor.cast(dtype)))
}

/// A tensor's values on the host. NumPy has no bf16, and f32 holds it exactly.
pub struct Values(Tensor, Arc<dyn HostBytes>);

impl Values {
    /// Computes them and waits, so it is called without the GIL.
    pub fn of(tensor: &Tensor) -> tilewright::Result<Values> {
        let tensor = if tensor.dtype() == DType::BF16 { tensor.cast(DType::F32) } else { tensor.clone() };
        tensor.to_shared().map(|bytes| Values(tensor, bytes))
    }

    /// A new array, which its owner may change.
    pub fn to_array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (shape, bytes) = (PyTuple::new(py, self.0.shape())?, PyByteArray::new(py, self.1.bytes()));
        ndarray(py)?.call1((shape, dtype_name(self.0.dtype()), bytes))
    }
}
