//! Attention on Hopper's tensor cores, for f16 and bf16.
//!
//! One thread has the copy engine keep rings of keys and of values full. Each warpgroup owns 64 queries, multiplies them
//! by the keys from shared memory, and multiplies the weights by the values from its registers. It starts a tile's
//! scores together with the values of the tile before, so that tensor cores work while it takes the softmax.

use tilewright_graph::Result;
use tilewright_kernel::ir::{Left, Matrix};
use tilewright_kernel::{MatrixUnit, Val, Variable};

use super::dense::Dense;
use super::flash::Block;
use crate::kernels::frame::Region;
use crate::kernels::tiles::ring::{GROUP, GROUP_ROWS, Ring, Source};
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// `None` where the device, the type or the layout does not serve.
pub fn build(site: &Site, dense: &Dense) -> Option<Result<Vec<Recipe>>> {
    let (device, dtype) = (site.capabilities, dense.dtype());
    let dims = dense.dims.map(|dim| dim.next_multiple_of(64) as u32);
    let is_direct = dtype.size() == 2 && dense.operands.iter().all(|operand| Source::is_direct(operand, dtype));
    if device.matrix != MatrixUnit::Warpgroup || !is_direct || dims[0].max(dims[1]) > 256 {
        return None;
    }
    let is_large = dense.queries > 64 && 3 * Block::count(dense, 2 * GROUP_ROWS) >= 2 * device.processors as usize;
    let is_plain = dense.work.mask.is_none() && dense.work.scoring.soft_cap_bits.is_none();
    let tile = [
        GROUP_ROWS << u32::from(is_large),
        if dims[0].max(dims[1]) <= 128 && is_plain && dense.keys > 64 { 128 } else { 64 },
    ];
    let attend = site.kernel("attention_wgmma", 2 * tile[0] + GROUP, Sizes::Variable, |f| attend(f, dense, tile, dims));
    Some(attend.map(|recipe| vec![recipe]))
}

fn attend<'k>(f: &Frame<'k>, dense: &Dense, [queries, keys]: [u32; 2], [dim, value_dim]: [u32; 2]) -> usize {
    let (k, dtype, block, zero) = (f.k, dense.dtype(), Block::new(f, dense, [queries, keys]), f.k.uint(0));
    let sources = dense.operands.each_ref().map(|operand| Source::new(operand, dtype, &mut Region::default()));
    let (q, key, value) =
        (sources[0].tiles(f, [queries, dim]), sources[1].tiles(f, [keys, dim]), sources[2].tiles(f, [value_dim, keys]));
    let [q_ring, key_ring, value_ring] = Ring::set_up(f, [(1, q.words()), (2, key.words()), (2, value.words())]);
    // At least one, so that the steps before and after the loop need no condition.
    let tiles = ((block.keys[1].max(block.keys[0]) - block.keys[0] + (keys - 1)) / keys).max(1);
    let start = |tile: Val<'k>| block.keys[0] + tile * keys;
    k.wait();

    Ring::start_producer(f, || {
        let (key_at, value_at) = (key.locate(block.kv_head), value.locate(block.kv_head));
        q.copy(&q_ring.to_fill(zero), 0, q.locate(block.head), block.first_query, zero);
        key.copy(&key_ring.to_fill(zero), 0, key_at, start(zero), zero);
        k.repeat(0, tiles, 1, |tile| {
            k.when((tile + 1).lt(tiles), || key.copy(&key_ring.to_fill(tile + 1), 0, key_at, start(tile + 1), zero));
            value.copy(&value_ring.to_fill(tile), 0, value_at, zero, start(tile));
        });
    });

    let (softmax, products, q_stage) = (block.softmax(value_dim), f.zeros(keys / 2), q_ring.to_read(zero));
    let weights: Vec<[Variable; 4]> = (0..keys / 16).map(|_| [(); 4].map(|()| k.variable(zero))).collect();
    let start_scores = |tile| {
        let stage = key_ring.to_read(tile);
        k.matrix(Matrix::GroupFence);
        for depth in (0..dim).step_by(16) {
            let (left, right) = (q.at(&q_stage, 0, 0, k.thread() / GROUP, depth), key.at(&stage, 0, 0, zero, depth));
            k.group_multiply(
                dtype,
                &products,
                Left::Tile(left),
                right,
                if depth == 0 { !f.always() } else { f.always() },
            );
        }
        k.matrix(Matrix::GroupCommit);
    };
    let start_values = |tile, fragments: Vec<[Val<'k>; 4]>| {
        let stage = value_ring.to_read(tile);
        k.matrix(Matrix::GroupFence);
        for (depth, words) in (0..).step_by(16).zip(fragments) {
            k.group_multiply(
                dtype,
                &softmax.sums,
                Left::fragment(words),
                value.at(&stage, 0, 0, zero, depth),
                f.always(),
            );
        }
        k.matrix(Matrix::GroupCommit);
    };
    let end_values = |tile| {
        k.matrix(Matrix::GroupWait(0));
        value_ring.release(tile, f.always());
    };
    let held = || weights.iter().map(|words| words.map(Variable::get)).collect::<Vec<_>>();
    let take_softmax = |tile: Val<'k>, unfinished: u32| {
        k.matrix(Matrix::GroupWait(unfinished));
        key_ring.release(tile, f.always());
        let fragments = softmax
            .weights(start(tile), &products, value.planes(), || (0..unfinished).for_each(|_| end_values(tile - 1)));
        weights
            .iter()
            .flatten()
            .zip(fragments.iter().flat_map(|planes| planes[0]))
            .for_each(|(held, word)| held.set(word));
    };

    start_scores(zero);
    take_softmax(zero, 0);
    k.repeat(1, tiles, 1, |tile| {
        let fragments = held();
        start_scores(tile);
        start_values(tile - 1, fragments);
        take_softmax(tile, 1);
    });
    start_values(tiles - 1, held());
    end_values(tiles - 1);
    softmax.finish();
    Block::count(dense, queries)
}
