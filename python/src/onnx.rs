//! An ONNX model, for `tilewright.onnx` to wrap.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};
use tilewright::onnx::{Dim, Model, Options, Port, Value};

use crate::arrays::{Values, borrowed, copied};
use crate::device::{self, Where};
use crate::error::OrRaise;
use crate::tensor::PyTensor;

#[pyclass(module = "tilewright._native", frozen)]
pub struct Onnx {
    model: Model,
    /// The inputs' names, as the keys of a feed.
    keys: Vec<Py<PyString>>,
}

/// A name, an element type, a shape, and whether it is a sequence and an optional.
type Described<'py> = (String, Option<&'static str>, Option<Vec<Bound<'py, PyAny>>>, bool, bool);

fn describe<'py>(py: Python<'py>, ports: &[Port]) -> PyResult<Vec<Described<'py>>> {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => size.into_bound_py_any(py),
        Dim::Named(name) => name.into_bound_py_any(py),
        Dim::Any => Ok(py.None().into_bound(py)),
    };
    let port = |port: &Port| {
        let shape = port.shape.as_ref().map(|dims| dims.iter().map(dim).collect::<PyResult<_>>()).transpose()?;
        Ok((port.name.clone(), port.dtype.map(device::dtype_name), shape, port.is_sequence, port.is_optional))
    };
    ports.iter().map(port).collect()
}

/// An output that has been waited for.
enum Output<T> {
    One(T),
    Many(Vec<T>),
    Absent,
}

impl<T> Output<T> {
    fn of(value: &Value, read: impl Fn(&tilewright::Tensor) -> tilewright::Result<T>) -> tilewright::Result<Self> {
        Ok(match value {
            Value::Tensor(tensor) => Output::One(read(tensor)?),
            Value::Sequence(tensors) => Output::Many(tensors.iter().map(read).collect::<Result<_, _>>()?),
            Value::Absent => Output::Absent,
        })
    }
}

#[pymethods]
impl Onnx {
    #[new]
    fn new(py: Python, model: PathBuf, device: Where, precision: Option<&str>, offline: bool) -> PyResult<Onnx> {
        let options = Options { precision: precision.map(device::dtype).transpose()?, ..Options::default() };
        let model = py.detach(|| {
            let path =
                device::hub(offline).resolve_onnx(model).map_err(|error| PyOSError::new_err(error.to_string()))?;
            Model::open(path, &device.0, options).or_raise()
        })?;
        Ok(Onnx { keys: model.inputs().iter().map(|port| PyString::intern(py, &port.name).unbind()).collect(), model })
    }

    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        describe(py, self.model.inputs())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        describe(py, self.model.outputs())
    }

    fn metadata(&self) -> (&str, BTreeMap<String, String>) {
        (&self.model.summary().producer, self.model.metadata().clone())
    }

    /// The outputs as new arrays. The inputs are read where they lie, and only during the call.
    fn run<'py>(&self, names: Option<Vec<String>>, feed: &Bound<'py, PyDict>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.outputs_of(names, feed, Values::of, |values| values.to_array(feed.py()))
    }

    /// The outputs as tensors, which stay on their device.
    fn run_tensors<'py>(
        &self,
        names: Option<Vec<String>>,
        feed: &Bound<'py, PyDict>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.outputs_of(
            names,
            feed,
            |tensor| Ok(tensor.clone()),
            |tensor| PyTensor(tensor.clone()).into_bound_py_any(feed.py()),
        )
    }
}

impl Onnx {
    fn values(&self, feed: &Bound<PyDict>) -> PyResult<Vec<Value>> {
        let (mut values, mut found) = (Vec::with_capacity(self.keys.len()), 0);
        for (key, port) in self.keys.iter().zip(self.model.inputs()) {
            let given = feed.get_item(key)?.inspect(|_| found += 1).filter(|given| !given.is_none());
            let tensor = |given: &Bound<PyAny>| match given.hasattr(pyo3::intern!(feed.py(), "__dlpack__"))? {
                true => borrowed(given),
                false => copied(given, port.dtype),
            };
            values.push(match given {
                Some(list) if port.is_sequence => {
                    Value::Sequence(list.try_iter()?.map(|item| tensor(&item?)).collect::<PyResult<_>>()?)
                }
                Some(array) => Value::Tensor(tensor(&array)?),
                None => Value::Absent,
            });
        }
        let unknown =
            || PyValueError::new_err(format!("the model takes {:?}, not {}", names(self.model.inputs()), feed.keys()));
        if found == feed.len() { Ok(values) } else { Err(unknown()) }
    }

    fn outputs_of<'py, T: Send>(
        &self,
        wanted: Option<Vec<String>>,
        feed: &Bound<'py, PyDict>,
        read: impl Fn(&tilewright::Tensor) -> tilewright::Result<T> + Sync,
        convert: impl Fn(&T) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, ports) = (feed.py(), self.model.outputs());
        let place = |name: &String| {
            let unknown = || PyValueError::new_err(format!("the model gives {:?}, not `{name}`", names(ports)));
            ports.iter().position(|port| port.name == *name).ok_or_else(unknown)
        };
        let places: Vec<_> = match wanted.filter(|names| !names.is_empty()) {
            Some(names) => names.iter().map(place).collect::<PyResult<_>>()?,
            None => (0..ports.len()).collect(),
        };
        let inputs = self.values(feed)?;
        let outputs = py.detach(|| {
            let all = self.model.run_values(&inputs)?;
            places.iter().map(|&place| Output::of(&all[place], &read)).collect::<tilewright::Result<Vec<_>>>()
        });
        let to_python = |output: &Output<T>| match output {
            Output::One(value) => convert(value),
            Output::Many(values) => {
                PyList::new(py, values.iter().map(&convert).collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
            }
            Output::Absent => Ok(py.None().into_bound(py)),
        };
        outputs.or_raise()?.iter().map(to_python).collect()
    }
}

fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| port.name.as_str()).collect()
}
