//! Devices, element types and the hub, from what Python gives for them.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tilewright::llm::Hub;
use tilewright::{DType, Device, DeviceName};

use crate::error::OrRaise;

/// NumPy's names, in the order of [`DType::ALL`].
const DTYPES: [&str; 13] = [
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16", "bfloat16", "float32",
    "float64",
];

pub fn dtype_name(dtype: DType) -> &'static str {
    DTYPES[DType::ALL.iter().position(|&other| other == dtype).expect("every type is listed")]
}

pub fn dtype(name: &str) -> PyResult<DType> {
    let found = DType::ALL.into_iter().find(|&dtype| dtype_name(dtype) == name || dtype.to_string() == name);
    found.ok_or_else(|| PyValueError::new_err(format!("`{name}` is not a type; use one of {}", DTYPES.join(", "))))
}

pub fn hub(offline: bool) -> Hub {
    let hub = Hub::from_env();
    Hub { offline: hub.offline || offline, ..hub }
}

/// Each device is opened once in a process, so that tensors on `cuda` are all on the same one.
pub fn open(py: Python, name: DeviceName, threads: Option<usize>) -> PyResult<Device> {
    static OPEN: Mutex<Vec<(DeviceName, Option<usize>, Device)>> = Mutex::new(Vec::new());
    let threads = threads.filter(|_| matches!(name, DeviceName::Auto | DeviceName::Cpu));
    py.detach(|| {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., device)) = open.iter().find(|known| (known.0, known.1) == (name, threads)) {
            return Ok(device.clone());
        }
        Device::open(name, threads).inspect(|device| open.push((name, threads, device.clone())))
    })
    .or_raise()
}

/// Somewhere to compute: `auto`, `cpu`, `cuda[:N]` or `wgpu[:N]`. `threads` is for the CPU.
#[pyclass(name = "Device", module = "tilewright", frozen, eq)]
#[derive(PartialEq)]
pub struct PyDevice(pub Device);

#[pymethods]
impl PyDevice {
    #[new]
    #[pyo3(signature = (name = "auto", threads = None))]
    fn new(py: Python, name: &str, threads: Option<usize>) -> PyResult<Self> {
        open(py, name.parse().or_raise()?, threads).map(PyDevice)
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("<Device {:?}>", self.0)
    }
}

/// A `Device`, or its name.
pub struct Where(pub Device);

impl FromPyObject<'_, '_> for Where {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Where> {
        match given.cast::<PyDevice>() {
            Ok(device) => Ok(Where(device.get().0.clone())),
            Err(_) => PyDevice::new(given.py(), &given.extract::<String>()?, None).map(|device| Where(device.0)),
        }
    }
}
