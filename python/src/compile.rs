//! `compile`: a Python function that is traced once for each list of shapes, and replayed after.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tilewright::{Device, Tensor};

use crate::device::Where;
use crate::error::OrRaise;
use crate::tensor::PyTensor;

thread_local! {
    /// What the function raised while this thread traced it.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// A function of tensors that gives a tensor or a tuple of them. What it captures is fixed when it is traced.
#[pyclass(module = "tilewright", frozen)]
pub struct Compiled {
    inner: tilewright::Compiled<'static, Vec<Tensor>, Vec<Tensor>>,
    gives_one: Arc<AtomicBool>,
    device: Option<Device>,
}

#[pymethods]
impl Compiled {
    #[new]
    #[pyo3(signature = (function, device = None))]
    fn new(function: Py<PyAny>, device: Option<Where>) -> Compiled {
        let gives_one = Arc::new(AtomicBool::new(false));
        let noted = gives_one.clone();
        let trace = move |py: Python, arguments: &[Tensor]| -> PyResult<Vec<Tensor>> {
            let result = function.bind(py).call1(PyTuple::new(py, arguments.iter().cloned().map(PyTensor))?)?;
            noted.store(result.is_instance_of::<PyTensor>(), Ordering::Relaxed);
            let one = result.cast::<PyTensor>().map(|tensor| vec![tensor.clone()]);
            let all = one.or_else(|_| result.extract::<Vec<Bound<PyTensor>>>());
            let all =
                all.map_err(|_| PyTypeError::new_err("a compiled function must return a Tensor or a tuple of them"))?;
            Ok(all.iter().map(|tensor| tensor.get().0.clone()).collect())
        };
        let inner = tilewright::compile(move |arguments: &Vec<Tensor>| {
            Python::attach(|py| trace(py, arguments)).unwrap_or_else(|error| {
                RAISED.set(Some(error));
                // A tensor that holds a mistake, so that this trace is not kept.
                vec![Tensor::from_vec(Vec::<f32>::new(), [1])]
            })
        });
        Compiled { inner, gives_one, device: device.map(|device| device.0) }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, py: Python<'py>, arguments: Vec<PyRef<PyTensor>>) -> PyResult<Bound<'py, PyAny>> {
        let arguments = Vec::from_iter(arguments.iter().map(|tensor| tensor.0.clone()));
        let results = py.detach(|| match &self.device {
            Some(device) => self.inner.call_on(device, &arguments),
            None => self.inner.call(&arguments),
        });
        match (
            RAISED.take().map_or(Ok(()), Err).and(results.or_raise())?.as_slice(),
            self.gives_one.load(Ordering::Relaxed),
        ) {
            ([one], true) => PyTensor(one.clone()).into_bound_py_any(py),
            (all, _) => PyTuple::new(py, all.iter().cloned().map(PyTensor)).map(Bound::into_any),
        }
    }
}
