//! Users' kernels: a tile program as the code of one block.
//!
//! Tiles live in registers, spread over the block's threads as [`layout`] describes. A kernel depends on its program,
//! the device and each array's [`Class`]. All sizes, strides and scalars are arguments, so it is made once for them all.

mod arrays;
mod choices;
mod collective;
mod fetches;
mod flat;
mod layout;
mod product;
mod streams;
mod values;

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tilewright_graph::{CustomStep, DType, Result, Strided, View, ensure};
use tilewright_kernel::tile::{Call, Program};
use tilewright_kernel::{Capabilities, Recent, Val};

use self::arrays::{Array, Class};
use self::choices::{Choices, Plain};
use self::collective::Shared;
use self::fetches::Fetch;
use self::flat::{Flat, Id, Item, Kind, Loop};
use self::layout::Layout;
use self::product::Prepared;
use self::streams::Stream;
use self::values::Known;
use super::number::{Accumulator, Elements, Number, declared};
use super::{Frame, Input, Recipe, Site, Sizes};

/// The most rounds whose operands are in shared memory at once.
const MAX_STAGES: u32 = 4;

/// All that decides a kernel.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    program: Arc<Program>,
    /// Each array's class, and the step's input that each of the program's is in.
    classes: Vec<Class>,
    buffers: Vec<usize>,
    inputs: Vec<Input>,
    capabilities: Capabilities,
}

/// A kernel, with what its last arguments describe to the copy engine.
struct Lowered {
    recipe: Recipe,
    maps: Vec<Plain>,
}

/// The latest used. Making a large kernel's IR takes far longer than the rest of a new plan.
static LOWERED: LazyLock<Recent<(Key, Arc<Lowered>)>> = LazyLock::new(|| Recent::new(256, usize::MAX));

pub fn build(site: &Site, step: &CustomStep) -> Result<Vec<Recipe>> {
    let call = Call::of(step)?;
    ensure!(call.tiles() <= i32::MAX as usize, "`{call}` has too many tiles for a GPU; make them larger");
    let dense = |(input, ty): (usize, &tilewright_graph::Type)| Strided {
        input,
        ty: ty.clone(),
        view: View::dense(ty.shape()),
    };
    let outputs: Vec<_> = call.outputs.iter().enumerate().map(dense).collect();
    let arrays = || step.operands.iter().chain(&outputs);
    let key = Key {
        program: call.program.clone(),
        classes: arrays().map(Class::of).collect(),
        buffers: step.operands.iter().map(|operand| operand.input).collect(),
        inputs: site.inputs.clone(),
        capabilities: site.capabilities,
    };
    let hash = FxBuildHasher.hash_one(&key);
    let lowered = match LOWERED.find(hash, |(known, lowered)| (*known == key).then(|| lowered.clone())) {
        Some(lowered) => lowered,
        None => {
            let lowered = Arc::new(lower(site, call, [&step.operands, &outputs], &key.classes)?);
            LOWERED.insert(hash, (key, lowered.clone()), 0);
            lowered
        }
    };

    let numbers = call.grid.iter().map(|&tiles| tiles as u32).chain(call.scalars.iter().copied());
    let extents = lowered.maps.iter().map(|map| arrays::extent(&step.operands[map.input], &map.order));
    let extents = extents.flat_map(bytemuck::cast::<_, [u32; 8]>);
    let arguments = arrays().flat_map(arrays::words).chain(numbers).chain(extents).collect();
    Ok(vec![Recipe { arguments, blocks: call.tiles() as u32, ..lowered.recipe.clone() }])
}

fn lower(site: &Site, call: &Call, [inputs, outputs]: [&[Strided]; 2], classes: &[Class]) -> Result<Lowered> {
    let (flat, limit) = (Flat::new(&call.program, site.capabilities)?, site.capabilities.shared_bytes);
    let has_f64 = flat.tiles.iter().any(|tile| tile.dtype == DType::F64);
    ensure!(!has_f64, "`{call}` uses f64, which runs on the CPU only: cast to f32 there, or use the CPU");
    let (choices, mut stages) = (Choices::new(site, &flat, classes), MAX_STAGES);
    loop {
        let (mut maps, mut stage_bytes) = (Vec::new(), 0);
        let recipe = site.kernel(call.program.name, choices.block, Sizes::Variable, |f| {
            let mut lowering = Lowering::new(f, call, (&flat, &choices), [inputs, outputs]);
            lowering.stages = stages;
            lowering.open_streams(inputs);
            lowering.open_fetches();
            maps.extend(lowering.streams.iter().map(|stream| stream.plain.clone()));
            let fetched = lowering.fetches.iter().map(|fetch| fetch.padded.plane_bytes());
            stage_bytes = lowering.streams.iter().map(Stream::stage_bytes).chain(fetched).sum();
            f.k.wait();
            lowering.body(&flat.body);
            (0..outputs.len())
                .for_each(|output| lowering.store(output, call.program.parameters.outputs[output].shape()));
            call.tiles()
        })?;
        let Some(excess @ 1..) = recipe.kernel.shared_bytes().checked_sub(limit) else {
            return Ok(Lowered { recipe, maps });
        };
        let least = limit + excess - (stages - 1) * stage_bytes;
        ensure!(
            least <= limit,
            "`{call}` needs {least} bytes of shared memory and the GPU has {limit}; use smaller tiles"
        );
        stages -= excess.div_ceil(stage_bytes);
    }
}

/// A kernel that is being made.
struct Lowering<'a, 'k> {
    f: &'a Frame<'k>,
    flat: &'a Flat,
    choices: &'a Choices<'a>,
    inputs: Vec<Array<'k>>,
    outputs: Vec<Array<'k>>,
    position: Vec<Val<'k>>,
    scalars: Vec<Val<'k>>,
    /// The number of open loops, and the values in each open scope.
    depth: usize,
    known: Vec<Known<'k>>,
    /// The shared memory through which tiles change their layout.
    exchange: Option<tilewright_kernel::Array<'k>>,
    /// The rounds whose operands shared memory holds at once, and the operands that are brought ahead of time.
    stages: u32,
    streams: Vec<Stream<'a, 'k>>,
    fetches: Vec<Fetch<'k>>,
    prepared: FxHashMap<(Id, usize), Prepared<'k>>,
}

impl<'a, 'k> Lowering<'a, 'k> {
    /// Declares the arguments, in the order in which [`build`] lists them.
    fn new(
        f: &'a Frame<'k>,
        call: &Call,
        (flat, choices): (&'a Flat, &'a Choices),
        [inputs, outputs]: [&[Strided]; 2],
    ) -> Self {
        let input = |it: &Strided| Array::new(f, it, Elements { array: f.input(it.input), dtype: it.ty.dtype() });
        let inputs = inputs.iter().map(input).collect();
        let outputs =
            outputs.iter().map(|it| Array::new(f, it, Elements::output(f, it.input, it.ty.dtype()))).collect();
        let (mut position, mut rest) =
            (Vec::from_iter(call.grid.iter().map(|&tiles| f.variable_size(tiles))), f.k.block());
        position.iter_mut().skip(1).rev().for_each(|axis| (*axis, rest) = (rest % *axis, rest / *axis));
        position.iter_mut().take(1).for_each(|axis| *axis = rest);
        let scalars = call.program.parameters.scalars.iter().zip(&call.scalars);
        let scalars = scalars.map(|(&dtype, &word)| f.k.argument(declared(dtype), word)).collect();
        let (known, (streams, fetches, prepared)) = (vec![Known::default()], Default::default());
        Lowering {
            f,
            flat,
            choices,
            inputs,
            outputs,
            position,
            scalars,
            depth: 0,
            known,
            exchange: None,
            stages: 1,
            streams,
            fetches,
            prepared,
        }
    }

    fn body(&mut self, body: &[Item]) {
        for item in body {
            match *item {
                Item::Loop(ref it) => self.repeat(it),
                Item::Tile(id) if self.flat.tiles[id].is_live => self.tile(id),
                Item::Tile(_) => {}
            }
        }
    }

    fn tile(&mut self, id: Id) {
        let (tile, layout) = (&self.flat.tiles[id], self.choices.home(id));
        let values = match &tile.kind {
            Kind::Reduce(op, width) => self.reduce(*op, *width, tile.operands[0]),
            Kind::Scan(op, sizes) => self.scan(id, *op, *sizes),
            Kind::Product(it) => self.product(id, it),
            Kind::Concat(places) => {
                let homes = Vec::from_iter(tile.operands.iter().map(|&part| self.choices.home(part)));
                let values = Vec::from_iter(tile.operands.iter().zip(&homes).map(|(&part, home)| self.get(part, home)));
                let places = homes.iter().zip(places).map(|(home, place)| home.through(&place.dims, &place.view));
                self.share(id, &Vec::from_iter(places.zip(values.iter().map(Vec::as_slice)))).read_all(&layout)
            }
            _ => return self.fill_now(id),
        };
        self.remember(id, layout, values);
    }

    /// Runs `work` in a scope of its own, in which the loop's counter is `round`.
    fn in_round(&mut self, it: &Loop, round: Val<'k>, work: impl FnOnce(&mut Self)) {
        self.known.push(Known::default());
        self.remember(it.counter, self.everywhere(), vec![Number::Word(round)]);
        work(self);
        self.known.pop();
    }

    fn repeat(&mut self, it: &Loop) {
        let (count, layouts) =
            (self.scalar(it.count), Vec::from_iter(it.carried.iter().map(|c| self.choices.home(c.inside))));
        self.fill_ahead(it, count, None);
        self.fetch_ahead(it, count, None);
        let inside = [it].into_iter().chain(Flat::loops(&it.body)).flat_map(|it| &it.body);
        self.prepare(&Vec::from_iter(
            inside.filter_map(|item| if let Item::Tile(id) = item { Some(*id) } else { None }),
        ));
        let first = it.carried.iter().zip(&layouts).map(|(c, layout)| self.get(c.first, layout));
        let variables: Vec<Vec<_>> = first.map(|values| values.into_iter().map(Accumulator::new).collect()).collect();
        let name = |this: &mut Self, id: fn(&flat::Carried) -> Id| {
            for ((c, layout), variables) in it.carried.iter().zip(&layouts).zip(&variables) {
                this.remember(id(c), layout.clone(), variables.iter().map(Accumulator::get).collect());
            }
        };
        self.depth += 1;
        self.f.k.repeat(0, count, 1, |round| {
            self.fill_ahead(it, count, Some(round));
            self.fetch_ahead(it, count, Some(round));
            self.in_round(it, round, |this| {
                name(this, |c| c.inside);
                this.body(&it.body);
                this.release_streams(&it.body);
                let next: Vec<_> =
                    it.carried.iter().zip(&layouts).flat_map(|(c, layout)| this.get(c.next, layout)).collect();
                variables.iter().flatten().zip(next).for_each(|(variable, value)| variable.set(value));
            });
        });
        self.depth -= 1;
        self.end_fetches(it);
        name(self, |c| c.last);
    }

    fn store(&mut self, output: usize, shape: &[usize]) {
        let (id, class) = (self.flat.stored[output], self.outputs[output].class);
        let (tile, mut layout) = (&self.flat.tiles[id], self.choices.home(id));
        let mut values = self.get(id, &layout);
        // Where neighbouring threads would write far apart, they trade elements first.
        let [unit, len, _] = class.runs(shape);
        let is_scattered = len >= 8 && layout.threads[0] > 0 && !(unit..=8 * unit).contains(&layout.threads[0]);
        if is_scattered && 4 * Shared::words(tile.count, tile.dtype) <= self.f.site.capabilities.shared_bytes / 2 {
            let shared = self.share(id, &[(layout, &values)]);
            layout = Layout::in_runs(tile.count, self.choices.block, class.runs(shape));
            values = shared.read_all(&layout);
        }
        self.outputs[output].store(shape, &self.position[..shape.len()], &layout, &values);
    }
}
