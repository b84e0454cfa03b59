//! Compiles kernels.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tilewright_graph::{Error, Result};
use tilewright_kernel::Kernel;
use tilewright_kernel::wgsl::{self, Dialect};
use wgpu::BufferBindingType::{Storage, Uniform};

use crate::context::Context;

/// For each buffer, the bytes at which each further binding takes over.
pub(crate) type Splits = Vec<Vec<usize>>;

/// A compiled kernel. Buffers that are larger than a binding need another form of it, which is compiled when they come.
pub struct Module {
    /// No other module of the process has had it.
    pub(crate) serial: usize,
    pub(crate) kernel: Arc<Kernel>,
    whole: Pipeline,
    split: Mutex<FxHashMap<Splits, Pipeline>>,
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

impl Module {
    pub(crate) fn new(context: &Context, kernel: &Arc<Kernel>) -> Result<Module> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let whole = compile(context, kernel, vec![Vec::new(); kernel.buffers.len()])?;
        Ok(Module {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            kernel: kernel.clone(),
            whole,
            split: Mutex::default(),
        })
    }

    pub(crate) fn pipeline(&self, context: &Context, splits: Splits) -> Result<Pipeline> {
        if splits.iter().all(Vec::is_empty) {
            return Ok(self.whole.clone());
        }
        let mut known = self.split.lock();
        if !known.contains_key(&splits) {
            known.insert(splits.clone(), compile(context, &self.kernel, splits.clone())?);
        }
        Ok(known[&splits].clone())
    }
}

#[allow(unsafe_code)]
fn compile(context: &Context, kernel: &Kernel, splits: Splits) -> Result<Pipeline> {
    let buffers = kernel.buffers.iter().zip(&splits).flat_map(|(&(_, usage), splits)| {
        std::iter::repeat_n(Storage { read_only: wgsl::is_read_only(usage) }, splits.len() + 1)
    });
    let entries = (0..).zip([Uniform].into_iter().chain(buffers)).map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    });
    let (entries, device, label) = (Vec::from_iter(entries), &context.device, Some(kernel.name));
    context.adapter.capabilities.check_bindings(kernel.name, entries.len() - 1)?;
    let source = wgpu::ShaderSource::Wgsl(Dialect { splits, ..context.dialect }.emit(kernel).into());
    let mut complaints = String::new();
    let compiled = context.attempt(&format!("compiling `{}`", kernel.name), 0, || {
        // SAFETY: kernels guard their own indices, and their loops end. The simulator checks both of every kind.
        let shader = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                wgpu::ShaderRuntimeChecks::unchecked(),
            )
        };
        complaints.extend(pollster::block_on(shader.get_compilation_info()).messages.into_iter().map(|it| it.message));
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let groups = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&groups)),
            module: &shader,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { pipeline, layout }
    });
    compiled.map_err(|error| if complaints.is_empty() { error } else { Error::Device(format!("{error}{complaints}")) })
}
