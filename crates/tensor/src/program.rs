use tilewright_graph::{Fusion, Replay, Result, Type, ensure};

use crate::select::{Placement, Usage};
use crate::tensor::Source;
use crate::trace::Trace;
use crate::{Device, Tensor, profile};

/// A graph compiled once and replayed with new inputs. A run neither compiles nor allocates.
///
/// ```
/// use tilewright_tensor::{DType, Device, Program, Tensor};
///
/// let x = Tensor::placeholder(DType::F32, [3]);
/// let mut program = Program::new(&Device::cpu()?, &[&x], &[&(&x * &x).sum(0)])?;
/// let mut total = [0f32];
/// program.run(&[bytemuck::cast_slice(&[1f32, 2.0, 3.0])], &mut [bytemuck::cast_slice_mut(&mut total)])?;
/// assert_eq!(total, [14.0]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub struct Program {
    replay: Box<dyn Replay>,
    inputs: Vec<Type>,
    outputs: Vec<Type>,
}

impl Program {
    /// Compiles the `outputs` as a function of the placeholders in `inputs`. All else that they use is put on the device.
    pub fn new(device: &Device, inputs: &[&Tensor], outputs: &[&Tensor]) -> Result<Program> {
        let trace = trace(inputs, outputs)?;
        let Placement { device, executable, .. } = device.place(&trace, Fusion::On, Usage::FED_BY_HOST)?;
        let bound = device.buffers(trace.inputs().skip(inputs.len()))?.into_iter().map(Some);
        let buffers: Vec<_> = inputs.iter().map(|_| None).chain(bound).collect();
        let types =
            |tensors: &[&Tensor]| tensors.iter().map(|tensor| Ok(tensor.node()?.ty.clone())).collect::<Result<_>>();
        let replay = executable.bind(&buffers)?;
        Ok(Program { replay, inputs: types(inputs)?, outputs: types(outputs)? })
    }

    /// Compiles all that [`Program::new`] would, but launches and uploads nothing. Whatever the outputs use may be a
    /// [meta tensor](Tensor::to_meta).
    pub fn warm_up(device: &Device, inputs: &[&Tensor], outputs: &[&Tensor]) -> Result<()> {
        let trace = trace(inputs, outputs)?;
        let Placement { device, executable, .. } = device.place(&trace, Fusion::On, Usage::FED_BY_HOST)?;
        executable.warm_up_binding(inputs.len())?;
        device.warm_up_weights(&trace)
    }

    /// Runs it on the inputs' bytes, waits, and writes the outputs' bytes.
    pub fn run(&mut self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        check_sizes("input", &self.inputs, inputs.iter().map(|bytes| bytes.len()))?;
        check_sizes("output", &self.outputs, outputs.iter().map(|bytes| bytes.len()))?;
        self.replay.run(inputs, outputs)?;
        profile::note(|| self.replay.profile())
    }
}

fn trace(inputs: &[&Tensor], outputs: &[&Tensor]) -> Result<Trace> {
    for (index, input) in inputs.iter().enumerate() {
        let node = input.node()?;
        ensure!(
            matches!(*node.source.lock(), Source::Placeholder),
            "input {index} of the program is not a placeholder"
        );
        ensure!(input.role == tilewright_graph::Role::Data, "input {index} of the program is marked as a weight");
        let is_repeated =
            inputs[..index].iter().any(|other| other.node().is_ok_and(|other| std::sync::Arc::ptr_eq(node, other)));
        ensure!(!is_repeated, "input {index} of the program is listed twice");
    }
    Trace::new(inputs, outputs)
}

fn check_sizes(what: &str, types: &[Type], sizes: impl ExactSizeIterator<Item = usize>) -> Result<()> {
    ensure!(sizes.len() == types.len(), "the program has {} {what}s, not {}", types.len(), sizes.len());
    for (index, (ty, size)) in types.iter().zip(sizes).enumerate() {
        ensure!(size == ty.bytes(), "{what} {index} is {ty}, which takes {} bytes, not {size}", ty.bytes());
    }
    Ok(())
}
