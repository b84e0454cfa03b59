//! Sharing a GPU's memory with other libraries in the process.

use tilewright_graph::{DType, Lent, Result, Role, Type, ensure};

use crate::tensor::Source;
use crate::{Device, Tensor, eval};

impl Device {
    /// A tensor over another library's memory on this NVIDIA GPU, with no copy. It waits for that library's work.
    pub fn borrow_memory(&self, dtype: DType, shape: impl Into<Vec<usize>>, memory: Lent) -> Result<Tensor> {
        let (ty, device) = (Type::new(dtype, shape.into())?, self.concrete());
        ensure!(memory.bytes() == ty.bytes(), "{ty} takes {} bytes, not {}", ty.bytes(), memory.bytes());
        Ok(Tensor::leaf(ty, Source::placed(device, device.backend().borrow(memory)?)))
    }
}

impl Tensor {
    /// Its memory on the NVIDIA GPU that last received it, for another library to read. It is computed first.
    pub fn lend_memory(&self) -> Result<Lent> {
        ensure!(self.role != Role::State, "state changes in place, so it cannot be lent");
        let plain = self.unpack();
        eval(&[&plain])?;
        let Some(device) = plain.device() else { return Lent::refusal() };
        device.backend().lend(&device.buffer(plain.node()?, plain.role)?)
    }
}
