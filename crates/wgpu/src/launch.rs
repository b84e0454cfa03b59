//! Lists of launches, each encoded as one compute pass.
//!
//! A command buffer runs only once. So a list that is repeated encodes its next run while the GPU works on this one.

use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_graph::{ALIGNMENT, Result};
use tilewright_kernel::wgsl::HEADER;
use tilewright_kernel::{Binding, Launch};

use crate::Wgpu;
use crate::context::Context;
use crate::pipeline::Pipeline;

/// The lists that stay bound.
const MAX_REPEATS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Kernels address a buffer in units of up to this many bytes.
const UNIT: usize = 16;

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    grid: [u32; 2],
}

/// Launches with their bind groups.
struct Bound {
    dispatches: Vec<Dispatch>,
    /// Buffers, each with the mirror that it is copied to at the end.
    mirrors: Vec<[wgpu::Buffer; 2]>,
    next: Mutex<Option<wgpu::CommandBuffer>>,
}

impl Bound {
    fn new(context: &Context, launches: &[Launch<Wgpu>], mirrors: Vec<[wgpu::Buffer; 2]>) -> Result<Bound> {
        let launches = launches.iter().filter(|launch| launch.blocks > 0);
        let (mut words, mut ranges) = (Vec::<u32>::new(), Vec::new());
        for launch in launches.clone() {
            ranges.push((4 * words.len(), (4 * (HEADER + launch.arguments.len())).next_multiple_of(UNIT)));
            words.extend([launch.blocks, 0].iter().chain(&launch.arguments));
            words.resize(words.len().next_multiple_of(ALIGNMENT / 4), 0);
        }
        let contents = bytemuck::cast_slice(&words);
        let arguments = context.attempt("binding arguments", contents.len(), || {
            let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
            let size = contents.len() as u64;
            let buffer = context.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            });
            context.queue.write_buffer(&buffer, 0, contents);
            buffer
        })?;
        let dispatches =
            launches.zip(ranges).map(|(launch, (at, bytes))| bind(context, launch, part(&arguments, at as u64, bytes)));
        Ok(Bound { dispatches: dispatches.collect::<Result<_>>()?, mirrors, next: Mutex::default() })
    }

    fn encode(&self, context: &Context) -> wgpu::CommandBuffer {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for Dispatch { pipeline, group, grid } in &self.dispatches {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(grid[0], grid[1], 1);
        }
        drop(pass);
        self.mirrors.iter().for_each(|[from, to]| encoder.copy_buffer_to_buffer(from, 0, to, 0, None));
        encoder.finish()
    }

    fn start(&self, context: &Context, will_repeat: bool) -> Result<()> {
        context.attempt("starting kernels", 0, || {
            let ready = self.next.lock().take();
            context.queue.submit([ready.unwrap_or_else(|| self.encode(context))]);
            *self.next.lock() = will_repeat.then(|| self.encode(context));
        })
    }
}

fn part(buffer: &wgpu::Buffer, offset: u64, bytes: usize) -> wgpu::BindingResource<'_> {
    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes as u64) })
}

fn bind(context: &Context, launch: &Launch<Wgpu>, arguments: wgpu::BindingResource) -> Result<Dispatch> {
    let (mut resources, mut splits) = (vec![arguments], Vec::new());
    for &Binding { ref memory, offset, bytes } in &launch.buffers {
        // A binding cannot be empty.
        let range = if bytes == 0 { 0..UNIT } else { offset..offset + bytes.next_multiple_of(UNIT) };
        resources.extend(memory.pieces(range.clone()).map(|(buffer, at, share)| part(buffer, at, share.len())));
        splits.push(memory.pieces(range).skip(1).map(|(.., share)| share.start - offset).collect());
    }
    let Pipeline { pipeline, layout } = launch.module.pipeline(context, splits)?;
    let entries =
        Vec::from_iter((0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }));
    let descriptor =
        wgpu::BindGroupDescriptor { label: Some(launch.module.kernel.name), layout: &layout, entries: &entries };
    let group = context.attempt("binding buffers", 0, || context.device.create_bind_group(&descriptor))?;
    let rows = launch.blocks.div_ceil(context.adapter.limits.max_compute_workgroups_per_dimension);
    Ok(Dispatch { pipeline, group, grid: [launch.blocks.div_ceil(rows), rows] })
}

/// Launches that keep their memory.
pub struct Recording {
    bound: Bound,
    _launches: Vec<Launch<Wgpu>>,
    /// What they write that has a mirror.
    mirrored: Vec<Binding<Wgpu>>,
}

impl Recording {
    pub(crate) fn new(context: &Context, launches: Vec<Launch<Wgpu>>) -> Result<Recording> {
        let (mut mirrors, mut mirrored) = (Vec::new(), Vec::new());
        for binding in written(&launches) {
            if let Some(pair) = binding.memory.with_mirror()?.filter(|pair| !mirrors.contains(pair)) {
                mirrors.push(pair);
                mirrored.push(binding.clone());
            }
        }
        Ok(Recording { bound: Bound::new(context, &launches, mirrors)?, _launches: launches, mirrored })
    }

    pub(crate) fn start(&self, context: &Context) -> Result<()> {
        self.mirrored.iter().for_each(|binding| binding.memory.set_mirrored(true));
        self.bound.start(context, true)
    }
}

fn written(launches: &[Launch<Wgpu>]) -> impl Iterator<Item = &Binding<Wgpu>> {
    let buffers = launches.iter().flat_map(|launch| launch.buffers.iter().zip(&launch.module.kernel.buffers));
    buffers.filter(|(_, (_, usage))| usage.written).map(|(binding, _)| binding)
}

/// The latest lists, by all that they hold. Pooled memory makes a plan's runs come with the same few.
pub(crate) struct Repeats(Mutex<LruCache<Vec<usize>, Arc<Bound>, FxBuildHasher>>);

impl Default for Repeats {
    fn default() -> Self {
        Repeats(Mutex::new(LruCache::with_hasher(MAX_REPEATS, FxBuildHasher)))
    }
}

impl Repeats {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// Starts launches that have not been recorded.
pub(crate) fn start(context: &Context, launches: &[Launch<Wgpu>]) -> Result<()> {
    let mut key = Vec::new();
    for Launch { module, blocks, buffers, arguments, .. } in launches {
        key.extend([module.serial, *blocks as usize]);
        key.extend(buffers.iter().flat_map(|binding| [binding.memory.serial(), binding.offset, binding.bytes]));
        key.extend(arguments.iter().map(|&word| word as usize));
    }
    written(launches).for_each(|binding| binding.memory.set_mirrored(false));
    let known = context.repeats.0.lock().get(&key).cloned();
    if let Some(bound) = known {
        return bound.start(context, true);
    }
    let bound = Arc::new(Bound::new(context, launches, Vec::new())?);
    context.repeats.0.lock().put(key, bound.clone());
    bound.start(context, false)
}
