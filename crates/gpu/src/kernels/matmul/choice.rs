//! Chooses a branch's engine, tile and split of the depth, by a model of their cost in cycles.
//!
//! Its constants are a fit to the times of every choice on fifty shapes, on an H100.

use tilewright_graph::{Branch, DType, Engine, Error, Matmul, Result, Sliding, Tiling};
use tilewright_kernel::{Capabilities, MatrixUnit};

use super::{across, fma, mma, pipelined, squares, streaming, wgmma};
use crate::kernels::loader::vector_width;
use crate::kernels::map::store_width;
use crate::kernels::tiles::operand::Operand;
use crate::kernels::tiles::planes::{Planes, common_type};
use crate::kernels::tiles::windows::Windows;

/// A split of the depth is a multiple of every engine's slab.
const SPLIT_UNIT: usize = 64;
/// The cycles that one more launch adds.
pub const LAUNCH: f64 = 1400.0;

/// One branch of a matmul, as an engine sees it.
pub struct Problem<'a> {
    pub matmul: &'a Matmul,
    pub branch: &'a Branch,
    /// `None` if it has a prologue.
    pub a: Option<Operand>,
    pub b: Vec<Operand>,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The convolution that it is, if any.
    pub sliding: Option<&'a Sliding>,
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub engine: Engine,
    /// Rows, and columns of each matrix.
    pub tile: [u32; 2],
    pub splits: usize,
}

/// What one tile costs an engine, in cycles of a multiprocessor.
pub struct Cost {
    /// The depth that it takes at once.
    pub slab: u32,
    /// Work, which blocks on one multiprocessor do in turn: for each depth, and for each store of a thread.
    pub per_depth: f64,
    pub per_store: f64,
    /// Waiting, which they do together: for each slab, and to start and end.
    pub per_slab: f64,
    pub fixed: f64,
    /// Blocks that fit on a multiprocessor together.
    pub resident: usize,
    /// For launches before and after, in all.
    pub extra: f64,
}

impl Choice {
    /// The warps that multiply, on tensor cores.
    pub fn warps(self) -> u32 {
        if self.engine == Engine::Wgmma { self.tile[0] / 16 } else { mma::WARPS }
    }
}

impl<'a> Problem<'a> {
    pub fn new(matmul: &'a Matmul, branch: &'a Branch, sliding: Option<&'a Sliding>) -> Self {
        let windows = sliding.filter(|sliding| sliding.as_rows().is_none()).map(Windows::operand);
        let (a, b) = (windows.or(Operand::of(&matmul.a)), branch.matrices.iter().filter_map(Operand::of).collect());
        Problem {
            matmul,
            branch,
            a,
            b,
            batch: matmul.batch(),
            m: matmul.m(),
            n: branch.epilogue.width(),
            k: matmul.a.width(),
            sliding,
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.a.iter().chain(&self.b)
    }

    pub fn outputs(&self) -> usize {
        self.batch * self.m * self.n
    }

    /// The type in which tensor cores would multiply.
    pub fn dtype(&self) -> DType {
        common_type(self.operands().map(|operand| operand.dtype))
    }

    /// Whether they would need planes.
    pub fn is_split(&self) -> bool {
        self.operands().any(|operand| operand.dtype != self.dtype())
    }

    /// The products of planes, over all matrices.
    pub fn products(&self) -> usize {
        let planes = |dtype| Planes::of(dtype, self.dtype());
        self.b.iter().map(|b| planes(self.matmul.a.dtype()).products(planes(b.dtype)).len()).sum()
    }

    /// The sum of `size(operand, its rows in the tile)`.
    pub fn total(&self, tile: [u32; 2], size: impl Fn(&Operand, u32) -> u32) -> u32 {
        self.a.iter().map(|a| size(a, tile[0])).chain(self.b.iter().map(|b| size(b, tile[1]))).sum()
    }

    pub fn items(&self, Choice { tile, splits, .. }: Choice) -> usize {
        splits * self.batch * self.m.div_ceil(tile[0] as usize) * self.n.div_ceil(tile[1] as usize)
    }

    pub fn depth_per_split(&self, splits: usize) -> usize {
        self.k.div_ceil(splits).next_multiple_of(SPLIT_UNIT)
    }

    /// Every tile that an engine offers here, with its cost.
    fn offers(&self, engine: Engine, device: Capabilities) -> Vec<([u32; 2], Cost)> {
        let needed = if self.dtype() == DType::F16 { MatrixUnit::WarpF16 } else { MatrixUnit::Warp };
        match engine {
            Engine::Streaming if self.m <= streaming::MAX_ROWS && self.sliding.is_none() => across::offers(self),
            _ if self.a.is_none() => Vec::new(),
            Engine::Fma => fma::offers(self, device),
            Engine::Mma if device.matrix >= needed => mma::offers(self, device),
            Engine::Mma => squares::offers(self, device),
            Engine::Wgmma if self.operands().any(|operand| operand.windows.is_some()) => Vec::new(),
            Engine::Wgmma if device.matrix == MatrixUnit::Warpgroup => wgmma::offers(self, device),
            Engine::Pipelined if device.matrix == MatrixUnit::Warpgroup => pipelined::offers(self, device),
            _ => Vec::new(),
        }
    }

    fn cycles(&self, choice: Choice, cost: &Cost, processors: usize) -> f64 {
        let (each, is_split) = (self.items(choice).div_ceil(processors), choice.splits > 1);
        let slabs = self.depth_per_split(choice.splits).min(self.k).div_ceil(cost.slab as usize) as f64;
        let stores = f64::from(choice.tile[0] * choice.tile[1] / self.vector(choice));
        let work = each as f64 * (slabs * f64::from(cost.slab) * cost.per_depth + stores * cost.per_store);
        let waiting = each.div_ceil(cost.resident) as f64 * (slabs * cost.per_slab + cost.fixed);
        let partials = (choice.splits * self.outputs() * self.b.len()) as f64 / (7 * processors) as f64;
        work + waiting + cost.extra + if is_split { LAUNCH + partials } else { 0.0 }
    }

    /// The most neighbouring columns that a thread should store at once.
    pub fn vector(&self, choice: Choice) -> u32 {
        let epilogue = &self.branch.epilogue;
        let vector = vector_width(epilogue, if epilogue.dtype().size() < 4 && choice.splits == 1 { 8 } else { 4 });
        self.sliding.map_or(vector, |sliding| vector.min(store_width(epilogue, Some(&sliding.target))))
    }

    pub fn choose(&self, device: Capabilities) -> Result<Choice> {
        let Tiling { engine: required, tile: pinned } = self.matmul.tiling;
        let engines = [Engine::Streaming, Engine::Wgmma, Engine::Pipelined, Engine::Mma, Engine::Fma].into_iter();
        let offers = engines
            .flat_map(|engine| self.offers(engine, device).into_iter().map(move |(tile, cost)| (engine, tile, cost)));
        let offers: Vec<_> = offers.collect();
        // That engine's costs were fitted apart from the others', so it is not compared with them.
        let is_pipelined = pipelined::is_preferred(self) && offers.iter().any(|offer| offer.0 == Engine::Pipelined);
        let allowed = offers.iter().filter(|(engine, tile, _)| {
            let is_left_out = self.matmul.tiling == Tiling::default() && is_pipelined != (*engine == Engine::Pipelined);
            !is_left_out
                && required.is_none_or(|required| required == *engine)
                && pinned.is_none_or(|pinned| pinned == tile.map(|side| side as usize))
        });
        let splits = [1, 2, 3, 4, 6, 8, 12, 16, 32]
            .into_iter()
            .filter(|&splits| (splits - 1) * self.depth_per_split(splits) < self.k);
        let priced = allowed.flat_map(|(engine, tile, cost)| {
            let choices = splits.clone().map(|splits| Choice { engine: *engine, tile: *tile, splits });
            choices.map(|choice| (choice, self.cycles(choice, cost, device.processors as usize)))
        });
        let best = priced.min_by(|a, b| a.1.total_cmp(&b.1));
        best.map(|(choice, _)| choice).ok_or_else(|| {
            let wanted = [
                required.map(|engine| format!(" on the {engine:?} engine")),
                pinned.map(|tile| format!(" in tiles of {tile:?}")),
            ];
            let menu = offers
                .chunk_by(|a, b| a.0 == b.0)
                .map(|same| format!("{:?} {:?}", same[0].0, Vec::from_iter(same.iter().map(|offer| offer.1))));
            let ((m, n, k), wanted) = ((self.m, self.n, self.k), String::from_iter(wanted.into_iter().flatten()));
            Error::Invalid(format!(
                "this device cannot run a {m}x{n}x{k} matmul{wanted}; it offers {}",
                Vec::from_iter(menu).join(", ")
            ))
        })
    }
}
