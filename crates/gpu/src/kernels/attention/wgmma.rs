//! Attention on Hopper's tensor cores.
//!
//! One thread has the copy engine keep rings of keys and of values full. Each warpgroup owns 64 queries, multiplies them
//! by the keys from shared memory, and multiplies the weights by the values from its registers. It starts a tile's
//! scores together with the values of the tile before, so that tensor cores work while it takes the softmax. f32, and
//! what the copy engine cannot address, is first copied as planes.

use tilewright_graph::{DType, Result};
use tilewright_kernel::ir::{Left, Matrix};
use tilewright_kernel::{MatrixUnit, Val, Variable};

use super::dense::Dense;
use super::flash::{Block, Grid, Softmax, Weights};
use crate::kernels::frame::Region;
use crate::kernels::tiles::planes::{Planes, common_type};
use crate::kernels::tiles::ring::{GROUP, GROUP_ROWS, Ring, Source, Stage, Tiles};
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// `None` where the device or the size of a head does not serve, or a copy of the operands would not pay.
pub fn build(site: &Site, dense: &Dense) -> Option<Result<Vec<Recipe>>> {
    let (device, dtype) = (site.capabilities, common_type([dense.dtype()].into_iter()));
    let (dims, planes) =
        (dense.dims.map(|dim| dim.next_multiple_of(64) as u32), Planes::of(dense.dtype(), dtype).count);
    let (widest, is_direct) =
        (dims[0].max(dims[1]), dense.operands.iter().all(|operand| Source::is_direct(operand, dtype)));
    if device.matrix != MatrixUnit::Warpgroup
        || widest > if planes > 1 { 128 } else { 256 }
        || !is_direct && dense.queries * dense.group < 32
    {
        return None;
    }
    let is_large =
        dense.queries > 64 && 3 * dense.heads * dense.queries.div_ceil(128) >= 2 * device.processors as usize;
    let is_plain = dense.work.mask.is_none() && dense.work.scoring.soft_cap_bits.is_none() && planes == 1;
    let tile = [GROUP_ROWS << u32::from(is_large), if widest <= 128 && is_plain && dense.keys > 64 { 128 } else { 64 }];
    let stages =
        ((device.shared_bytes / (2 * planes) - 512 - tile[0] * dims[0]) / (tile[1] * (dims[0] + dims[1]))).min(2);

    let mut scratch = Region::default();
    let grid = Grid::new(site, dense, tile, 1, &mut scratch);
    let sources = dense.operands.each_ref().map(|operand| Source::new(operand, dtype, 1, &mut scratch));
    let attend = site.kernel("attention_wgmma", 2 * tile[0] + GROUP, Sizes::Variable, |f| {
        let (block, [q, k, v]) = (grid.block(f), &sources);
        let tiles = [q.tiles(f, [tile[0], dims[0]]), k.tiles(f, [tile[1], dims[0]]), v.tiles(f, [dims[1], tile[1]])];
        let rings = Ring::set_up(f, [(1, tiles[0].words()), (stages, tiles[1].words()), (stages, tiles[2].words())]);
        // At least one, so that the steps before and after the loop need no condition.
        let count = ((block.keys[1] - block.keys[0] + (tile[1] - 1)) / tile[1]).max(1);
        let pipeline = Pipeline { f, block: &block, tiles, rings, count, keys: tile[1], dim: dims[0] };
        f.k.wait();
        Ring::start_producer(f, || pipeline.produce());
        let softmax = block.softmax(dims[1]);
        if dense.dtype() == DType::F32 {
            pipeline.consume_planes(&softmax)
        } else {
            pipeline.consume(&softmax)
        }
        softmax.finish();
        grid.blocks()
    });
    Some(Source::copies(site, &sources).into_iter().chain([attend]).chain(grid.last_launches(site)).collect())
}

struct Pipeline<'a, 'k> {
    f: &'a Frame<'k>,
    block: &'a Block<'a, 'k>,
    /// For queries, keys and values.
    tiles: [Tiles<'a, 'k>; 3],
    rings: [Ring<'a, 'k>; 3],
    /// The tiles of keys, the keys in each, and their padded size.
    count: Val<'k>,
    keys: u32,
    dim: u32,
}

impl<'k> Pipeline<'_, 'k> {
    fn first_key(&self, tile: Val<'k>) -> Val<'k> {
        self.block.keys[0] + tile * self.keys
    }

    fn produce(&self) {
        let (k, zero, [q, key, value], block) = (self.f.k, self.f.k.uint(0), &self.tiles, self.block);
        let (key_at, value_at) = (key.locate(block.kv_head), value.locate(block.kv_head));
        let copy_keys = |tile| key.copy(&self.rings[1].to_fill(tile), 0, key_at, self.first_key(tile), zero);
        q.copy(&self.rings[0].to_fill(zero), 0, q.locate(block.head), block.first_query, zero);
        copy_keys(zero);
        k.repeat(0, self.count, 1, |tile| {
            value.copy(&self.rings[2].to_fill(tile), 0, value_at, zero, self.first_key(tile));
            k.when((tile + 1).lt(self.count), || copy_keys(tile + 1));
        });
    }

    /// Starts a batch of products over `depth` depths from a ring's tile, which replace the sums unless `accumulate`.
    fn start(
        &self,
        which: usize,
        tile: Val<'k>,
        depth: u32,
        sums: &[Variable<'k>],
        accumulate: bool,
        left: impl Fn(u32, u32) -> Left,
    ) {
        let (k, stage, planes) = (self.f.k, self.rings[which].to_read(tile), self.tiles[which].planes());
        k.matrix(Matrix::GroupFence);
        let steps =
            planes.products(planes).into_iter().flat_map(|pair| (0..depth).step_by(16).map(move |depth| (pair, depth)));
        for (index, ((i, j), depth)) in steps.enumerate() {
            let (right, adds) = (self.tiles[which].at(&stage, 0, j, k.uint(0), depth), accumulate || index > 0);
            k.group_multiply(planes.dtype, sums, left(i, depth), right, k.constant(DType::Bool, adds.into()));
        }
        k.matrix(Matrix::GroupCommit);
    }

    fn start_scores(&self, q: &Stage<'k>, tile: Val<'k>, products: &[Variable<'k>]) {
        let left = |plane, depth| Left::Tile(self.tiles[0].at(q, 0, plane, self.f.k.thread() / GROUP, depth));
        self.start(1, tile, self.dim, products, false, left);
    }

    fn start_values(&self, tile: Val<'k>, weights: &Weights<'k>, sums: &[Variable<'k>], accumulate: bool) {
        self.start(2, tile, self.keys, sums, accumulate, |plane, depth| {
            Left::fragment(weights[depth as usize / 16][plane as usize])
        });
    }

    /// Waits for all but `unfinished` batches, of which the last read a ring's tile.
    fn end(&self, which: usize, tile: Val<'k>, unfinished: u32) {
        self.f.k.matrix(Matrix::GroupWait(unfinished));
        self.rings[which].release(tile, self.f.always());
    }

    fn consume(&self, softmax: &Softmax<'_, 'k>) {
        let (k, zero, products) = (self.f.k, self.f.k.uint(0), self.f.zeros(self.keys / 2));
        let (q, held) = (
            self.rings[0].to_read(zero),
            Vec::from_iter((0..self.keys / 16).map(|_| [(); 4].map(|()| k.variable(zero)))),
        );
        let weights = || held.iter().map(|words| vec![words.map(Variable::get)]).collect::<Weights>();
        let take_softmax = |tile: Val<'k>, unfinished: u32| {
            self.end(1, tile, unfinished);
            let end_values = || (0..unfinished).for_each(|_| self.end(2, tile - 1, 0));
            let weights = softmax.weights(self.first_key(tile), &products, self.tiles[2].planes(), end_values);
            held.iter()
                .flatten()
                .zip(weights.iter().flat_map(|planes| planes[0]))
                .for_each(|(held, word)| held.set(word));
        };
        self.start_scores(&q, zero, &products);
        take_softmax(zero, 0);
        k.repeat(1, self.count, 1, |tile| {
            let weights = weights();
            self.start_scores(&q, tile, &products);
            self.start_values(tile - 1, &weights, &softmax.sums, true);
            take_softmax(tile, 1);
        });
        self.start_values(self.count - 1, &weights(), &softmax.sums, true);
        self.end(2, self.count - 1, 0);
    }

    /// With planes, each tile's values are added outside the tensor cores, which leaves no registers to overlap with.
    fn consume_planes(&self, softmax: &Softmax<'_, 'k>) {
        let (f, q) = (self.f, self.rings[0].to_read(self.f.k.uint(0)));
        f.k.repeat(0, self.count, 1, |tile| {
            let products = f.zeros(self.keys / 2);
            self.start_scores(&q, tile, &products);
            self.end(1, tile, 0);
            let weights = softmax.weights(self.first_key(tile), &products, self.tiles[2].planes(), || ());
            let partial = f.zeros(softmax.sums.len() as u32);
            self.start_values(tile, &weights, &partial, false);
            self.end(2, tile, 0);
            softmax.sums.iter().zip(partial).for_each(|(sum, partial)| sum.set(sum.get() + partial.get()));
        });
    }
}
