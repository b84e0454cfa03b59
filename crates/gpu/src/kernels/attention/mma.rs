//! Attention on tensor cores that a warp drives, for any layout, and for f32 by planes.
//!
//! A block stages its queries once. It then fetches the next keys and values into registers while it works on these.

use tilewright_graph::{DType, Result};
use tilewright_kernel::MatrixUnit;

use super::dense::Dense;
use super::flash::Grid;
use crate::kernels::frame::Region;
use crate::kernels::tiles::planes::common_type;
use crate::kernels::tiles::staged::{self, Staged};
use crate::kernels::{Recipe, Site, Sizes};

const QUERIES: u32 = 64;

/// `None` where the device's tensor cores or shared memory do not serve.
pub fn build(site: &Site, dense: &Dense) -> Option<Result<Vec<Recipe>>> {
    let (device, dtype) = (site.capabilities, common_type([dense.dtype()].into_iter()));
    let [dim, value_dim] = dense.dims.map(|dim| dim.next_multiple_of(16) as u32);
    // As many keys as registers can fetch ahead.
    let keys =
        [64, 32, 16].into_iter().find(|keys| keys * (dim + value_dim) * dense.dtype().size() as u32 <= 32 << 10)?;
    let tiles = [[QUERIES, dim], [keys, dim], [value_dim, keys]];
    let bytes: u32 = dense.operands.iter().zip(tiles).map(|(operand, tile)| Staged::bytes(operand, dtype, tile)).sum();
    let needed = if dtype == DType::F16 { MatrixUnit::WarpF16 } else { MatrixUnit::Warp };
    if device.matrix < needed || value_dim > 256 || bytes > device.shared_bytes {
        return None;
    }
    let grid =
        Grid::new(site, dense, [QUERIES, keys], (device.shared_bytes / bytes).min(2) as usize, &mut Region::default());
    let attend = site.kernel("attention_mma", 2 * QUERIES, Sizes::Variable, |f| {
        let (k, block) = (f.k, grid.block(f));
        let [q, key, value] = [0, 1, 2].map(|i| {
            Staged::new(f, &dense.operands[i], if i == 0 { block.head } else { block.kv_head }, dtype, tiles[i])
        });
        let fetch = |start| [key.fetch(start, k.uint(0)), value.fetch(k.uint(0), start)];
        let stage =
            |fetched: [Vec<_>; 2]| [&key, &value].iter().zip(fetched).for_each(|(tile, fetched)| tile.stage(&fetched));
        let softmax = block.softmax(value_dim);
        k.wait();
        q.stage(&q.fetch(block.first_query, k.uint(0)));
        stage(fetch(block.keys[0]));
        k.repeat(block.keys[0], block.keys[1], keys, |start| {
            let (next, products) = (fetch(start + keys), f.zeros(keys / 2));
            k.barrier();
            for depth in (0..dim).step_by(16) {
                let q = q.fragments(k.thread() / 32 * 16, depth);
                (0..)
                    .step_by(16)
                    .zip(products.chunks(8))
                    .for_each(|(row, sums)| staged::multiply(f, dtype, sums, &q, &key.fragments(k.uint(row), depth)));
            }
            for (depth, weights) in (0..).step_by(16).zip(softmax.weights(start, &products, value.planes, || ())) {
                let columns = (0..).step_by(16).zip(softmax.sums.chunks(8));
                columns.for_each(|(row, sums)| {
                    staged::multiply(f, dtype, sums, &weights, &value.fragments(k.uint(row), depth))
                });
            }
            k.barrier();
            stage(next);
        });
        softmax.finish();
        grid.blocks()
    });
    Some(std::iter::once(attend).chain(grid.last_launches(site)).collect())
}
