//! A plan recorded once and replayed. Feeds and small outputs go through host memory that kernels reach directly,
//! so a run is one submission and one wait, with no separate transfers.

use std::sync::Arc;

use tilewright_graph::{ALIGNMENT, Buffer, DType, Expr, Map, Replay, Result, Term, TermOp, Timed, Type, View, Work};
use tilewright_kernel::{Binding, Driver, Launch, Residence};

use crate::backend::{Compiled, Context, binding};
use crate::kernels::{self, Input, Recipe, Site, Slot};

/// Larger outputs are written on the device and then copied, since kernels cross the bus in small pieces.
const MAX_HOST_OUTPUT: usize = 4096;

pub(crate) struct Recorded<D: Driver> {
    compiled: Arc<Compiled<D>>,
    /// The plan's own launches, without the one that brings the feeds.
    launches: Vec<Launch<D>>,
    recording: D::Recording,
    /// All feeds, on the host, and where each starts.
    staging: Binding<D>,
    feed_offsets: Vec<usize>,
    outputs: Vec<Binding<D>>,
}

impl<D: Driver> Recorded<D> {
    pub fn new(compiled: Arc<Compiled<D>>, inputs: &[Option<Buffer>]) -> Result<Self> {
        let (context, plan) = (compiled.context.clone(), &compiled.plan);
        let fed = plan.inputs.iter().zip(inputs).filter(|(_, buffer)| buffer.is_none());
        let fed_bytes = staged_bytes(fed.map(|(ty, _)| ty));
        let staging = context.allocate(fed_bytes, Residence::Host)?;
        context.driver.write(&staging.memory, 0, &vec![0; fed_bytes])?;
        let feeds = context.allocate(fed_bytes, Residence::Device)?;

        let (mut feed_offsets, mut offset, mut bindings) = (Vec::new(), 0, Vec::new());
        for (ty, buffer) in plan.inputs.iter().zip(inputs) {
            bindings.push(match buffer {
                Some(buffer) => binding(buffer)?.clone(),
                None => Binding { offset, bytes: ty.bytes(), ..feeds.clone() },
            });
            if buffer.is_none() {
                feed_offsets.push(offset);
                offset += ty.bytes().next_multiple_of(ALIGNMENT);
            }
        }
        let residence = |bytes| if bytes <= MAX_HOST_OUTPUT { Residence::Host } else { Residence::Device };
        let outputs = plan.outputs.iter().map(|ty| context.allocate(ty.bytes(), residence(ty.bytes())));
        let outputs: Vec<_> = outputs.collect::<Result<_>>()?;

        let launches = compiled.launches(&bindings, &outputs)?;
        let bring = (fed_bytes > 0).then(|| copy(&context, &staging, &feeds)).transpose()?;
        let recording = context.driver.record(bring.into_iter().chain(launches.iter().cloned()).collect())?;
        Ok(Recorded { compiled, launches, recording, staging, feed_offsets, outputs })
    }
}

fn staged_bytes<'a>(feeds: impl Iterator<Item = &'a Type>) -> usize {
    feeds.map(|ty| ty.bytes().next_multiple_of(ALIGNMENT)).sum()
}

/// Compiles the kernel that brings these feeds to the device.
pub(crate) fn warm_up<D: Driver>(context: &Context<D>, feeds: &[Type]) -> Result<()> {
    match staged_bytes(feeds.iter()) {
        0 => Ok(()),
        bytes => context.kernels.get(&context.driver, &copy_recipe(context, bytes)?.kernel).map(drop),
    }
}

fn copy_recipe<D: Driver>(context: &Context<D>, bytes: usize) -> Result<Recipe> {
    let dims = vec![bytes / 4];
    let load = Term { op: TermOp::Load { input: 0, view: View::dense(&dims) }, dtype: DType::U32 };
    let work = Work::Map(Map { expr: Expr { dims: dims.into(), terms: vec![load] }, per_row: false });
    let inputs = vec![Input { dtype: DType::U32, is_weight: false, settled: false }];
    Ok(kernels::build(&Site { work: &work, inputs, capabilities: context.driver.capabilities() })?.remove(0))
}

fn copy<D: Driver>(context: &Context<D>, from: &Binding<D>, to: &Binding<D>) -> Result<Launch<D>> {
    let recipe = copy_recipe(context, from.bytes)?;
    Ok(Launch {
        module: context.kernels.get(&context.driver, &recipe.kernel)?,
        blocks: recipe.blocks,
        buffers: recipe.slots.iter().map(|slot| if *slot == Slot::Input(0) { from } else { to }.clone()).collect(),
        arguments: recipe.arguments,
        overlap: false,
    })
}

impl<D: Driver> Replay for Recorded<D> {
    fn run(&mut self, feeds: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let driver = &self.compiled.context.driver;
        for (bytes, &offset) in feeds.iter().zip(&self.feed_offsets) {
            driver.write(&self.staging.memory, offset, bytes)?;
        }
        driver.replay(&self.recording)?;
        driver.wait()?;
        self.outputs.iter().zip(outputs).try_for_each(|(output, bytes)| driver.read(&output.memory, bytes))
    }

    fn profile(&mut self) -> Result<Vec<Timed>> {
        self.compiled.time_each(&self.launches)
    }
}
