//! `tilewright._native`. Whatever computes or waits lets go of the GIL first.

mod arrays;
mod compile;
mod device;
mod dlpack;
mod embed;
mod error;
mod llm;
mod onnx;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::compile::Compiled;
    #[pymodule_export]
    use crate::device::PyDevice;
    #[pymodule_export]
    use crate::embed::Embedder;
    #[pymodule_export]
    use crate::llm::{Generation, Language};
    #[pymodule_export]
    use crate::onnx::Onnx;
    #[pymodule_export]
    use crate::tensor::{PyTensor, concat, einsum, eval, from_dlpack, stack, where_};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
