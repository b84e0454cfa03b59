//! The code that tensors compile to, as text.

use tilewright_gpu::kernels_of;
use tilewright_graph::{Result, ensure};
use tilewright_kernel::{Capabilities, Kernel, ptx, wgsl};

use crate::{Tensor, plan};

/// A stage of compilation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Form {
    /// The plan's steps, with each user kernel's operations on tiles.
    Tiles,
    /// What each thread does on a GPU with these capabilities.
    Ir(Capabilities),
    /// PTX for this compute capability, such as 90.
    Ptx(u32),
    /// WGSL for a GPU with only what WebGPU guarantees, and this many bytes of shared memory.
    Wgsl(u32),
}

/// The code that computes these tensors. It takes no GPU, and nothing runs.
pub fn listing(tensors: &[&Tensor], form: Form) -> Result<String> {
    let plan = plan(tensors)?;
    let all = |capabilities, print: &dyn Fn(&Kernel) -> String| {
        Ok(Vec::from_iter(kernels_of(&plan, capabilities)?.iter().map(|kernel| print(kernel))).join("\n"))
    };
    match form {
        Form::Tiles => Ok(format!("{plan:#}")),
        Form::Ir(capabilities) => all(capabilities, &Kernel::to_string),
        Form::Ptx(sm) => {
            ensure!(sm >= 75, "there is no PTX for sm_{sm}: the oldest is sm_75");
            all(Capabilities::cuda(sm, 132), &|kernel| ptx::emit(kernel, sm))
        }
        Form::Wgsl(shared_bytes) => all(Capabilities { shared_bytes, ..Capabilities::PORTABLE }, &wgsl::emit),
    }
}
