//! `Embedder`.

use std::path::PathBuf;

use pyo3::prelude::*;
use tilewright::tasks::{self, EmbedOptions};
use tilewright::{DeviceName, Tensor};

use crate::arrays::Values;
use crate::device::{self, Where};
use crate::error::OrRaise;

/// A text encoder in ONNX, with its tokenizer and its pooling. Threads can share one.
#[pyclass(module = "tilewright", frozen)]
pub struct Embedder(tasks::Embedder);

#[pymethods]
impl Embedder {
    #[new]
    #[pyo3(signature = (model, *, device = None, precision = None, normalize = None, max_tokens = None, offline = false))]
    fn new(
        py: Python,
        model: PathBuf,
        device: Option<Where>,
        precision: Option<&str>,
        normalize: Option<bool>,
        max_tokens: Option<usize>,
        offline: bool,
    ) -> PyResult<Embedder> {
        let device = device.map_or_else(|| device::open(py, DeviceName::Auto, None), |device| Ok(device.0))?;
        let mut options = EmbedOptions { normalize, max_tokens, ..EmbedOptions::default() };
        options.model.precision = precision.map(device::dtype).transpose()?;
        py.detach(|| tasks::Embedder::load(&device::hub(offline), model, &device, options)).or_raise().map(Embedder)
    }

    /// The most tokens of a text that are read.
    #[getter]
    fn max_tokens(&self) -> usize {
        self.0.max_tokens()
    }

    /// A float32 row for each text.
    fn embed<'py>(&self, py: Python<'py>, texts: Vec<String>) -> PyResult<Bound<'py, PyAny>> {
        let vectors = py.detach(|| {
            let embeddings = self.0.embed(&texts).or_raise()?;
            let shape = [texts.len(), embeddings.first().map_or(0, |first| first.vector.len())];
            Values::of(&Tensor::from_vec(embeddings.into_iter().flat_map(|one| one.vector).collect(), shape)).or_raise()
        });
        vectors?.to_array(py)
    }
}
