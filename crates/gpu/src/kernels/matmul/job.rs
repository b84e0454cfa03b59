//! What every tiled engine shares: which tile a block takes, and what becomes of its sums.

use tilewright_graph::{Branch, DType, Engine, Expr, Matmul, Result, Work};
use tilewright_kernel::{Usage, Val};

use super::choice::{Choice, Problem};
use super::squares::Form;
use crate::kernels::frame::Region;
use crate::kernels::loader::{Loader, Strides};
use crate::kernels::number::Elements;
use crate::kernels::tiles::{fragment, planes};
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// Tiles are taken in bands of this many rows of tiles, so that those in flight share their operands in L2.
const BAND: u32 = 16;

/// One branch of a matmul, with the way to compute it.
pub struct Job<'a> {
    pub site: &'a Site<'a>,
    pub problem: Problem<'a>,
    pub choice: Choice,
    index: usize,
    /// Each split's sums, as `[split][matrix][row][column]`.
    partials: Option<Region>,
    /// For each item and warp, whether its sums need to be redone; see [`planes`].
    pub flags: Option<Region>,
    /// The last scratch taken so far.
    pub scratch: Region,
}

/// One tile of one matrix of the batch, over one split of the depth.
#[derive(Clone, Copy)]
pub struct Item<'k> {
    pub index: Val<'k>,
    pub batch: Val<'k>,
    pub row: Val<'k>,
    pub column: Val<'k>,
    pub depths: [Val<'k>; 2],
    split: Val<'k>,
}

/// Each matrix's sums for some neighbouring columns of one row, counted from an item's first.
pub struct Sums<'k> {
    pub row: Val<'k>,
    pub column: Val<'k>,
    pub products: Vec<Vec<Val<'k>>>,
}

impl<'a> Job<'a> {
    pub fn new(site: &'a Site<'a>, matmul: &'a Matmul, index: usize) -> Result<Self> {
        let sliding = if let Work::Sliding(sliding) = site.work { Some(&**sliding) } else { None };
        let problem = Problem::new(matmul, &matmul.branches[index], sliding);
        problem
            .choose(site.capabilities)
            .map(|choice| Job::with_choice(site, problem, index, choice, Region::default()))
    }

    /// `scratch` is the last that has been taken.
    pub fn with_choice(
        site: &'a Site<'a>,
        problem: Problem<'a>,
        index: usize,
        choice: Choice,
        mut scratch: Region,
    ) -> Self {
        let partials =
            (choice.splits > 1).then(|| scratch.next(4 * choice.splits * problem.b.len() * problem.outputs()));
        let has_planes =
            site.capabilities.squares.map_or(problem.is_split(), |unit| Form::of(&problem, unit) == Form::Scaled);
        let is_split =
            matches!(choice.engine, Engine::Mma | Engine::Wgmma) && !problem.matmul.is_packed() && has_planes;
        let flags = is_split.then(|| scratch.next(4 * problem.items(choice) * choice.warps() as usize));
        Job { site, problem, choice, index, partials, flags, scratch }
    }

    pub fn items(&self) -> usize {
        self.problem.items(self.choice)
    }

    pub fn branch(&self) -> &'a Branch {
        self.problem.branch
    }

    pub fn item<'k>(&self, f: &Frame<'k>, index: Val<'k>) -> Item<'k> {
        let (Problem { m, n, k, batch, .. }, [rows, columns]) = (&self.problem, self.choice.tile);
        let [down, across] =
            [m.div_ceil(rows as usize), n.div_ceil(columns as usize)].map(|count| f.variable_size(count));
        let is_whole = batch * self.choice.splits == 1;
        let (matrix, tile) =
            if is_whole { (f.k.uint(0), index) } else { (index / (down * across), index % (down * across)) };
        let (band, within) = (tile / (across * BAND) * BAND, tile % (across * BAND));
        let height = (down - band).min(BAND);
        let (split, batch) = if self.choice.splits == 1 {
            (f.k.uint(0), matrix)
        } else {
            (matrix / f.size(*batch), matrix % f.size(*batch))
        };
        let share = f.variable_size(self.problem.depth_per_split(self.choice.splits));
        let depths = [split * share, (split * share + share).min(f.variable_size(*k))];
        Item { index, batch, row: (band + within % height) * rows, column: within / height * columns, depths, split }
    }

    pub fn vector(&self) -> u32 {
        self.problem.vector(self.choice)
    }

    /// Runs the epilogue and stores, or stores partial sums. What lies outside the output is dropped.
    pub fn finish<'k>(&self, f: &Frame<'k>, item: Item<'k>, sums: impl IntoIterator<Item = Sums<'k>>) {
        let (output, m) = (Output::new(f, self.index, self.branch()), f.variable_size(self.problem.m));
        let (n, partials) = (
            output.epilogue.width(),
            self.partials
                .map(|region| (f.region(region, DType::F32, Usage::WRITE), f.variable_size(self.problem.outputs()))),
        );
        let mut placed = sums.into_iter().map(|Sums { row, column, products }| {
            let (row, column, len) = (item.row + row, item.column + column, products[0].len() as u32);
            (
                Sums { row: item.batch * m + row.min(m - 1), column: column.min(n - len), products },
                row.lt(m) & column.lt(n),
            )
        });
        let Some((partials, outputs)) = partials else {
            // A batch's loads all come before its stores, which the compiler could not move them past.
            std::iter::from_fn(|| Some(Vec::from_iter(placed.by_ref().take(8))).filter(|batch| !batch.is_empty()))
                .for_each(|batch| output.finish(&batch));
            return;
        };
        for (Sums { row, column, products }, live) in placed {
            for (matrix, values) in (0u32..).zip(&products) {
                partials.store(
                    (item.split * products.len() as u32 + matrix) * outputs + row * n + column,
                    values,
                    Some(live),
                );
            }
        }
    }

    /// The same for a warp's fragments: for each 16 rows from `row`, each matrix's sums for the columns from `column`.
    pub fn finish_fragments<'k>(
        &self,
        f: &Frame<'k>,
        item: Item<'k>,
        (row, column): (Val<'k>, Val<'k>),
        sums: &[Vec<Vec<Val<'k>>>],
    ) {
        if let Some(flags) = self.flags {
            let index = item.index * self.choice.warps() + f.k.thread() / 32;
            planes::flag(f, f.region(flags, DType::U32, Usage::WRITE), index, sums.iter().flatten().flatten().copied());
        }
        let pieces = (0u32..)
            .step_by(16)
            .zip(sums)
            .flat_map(|(down, matrices)| (0..matrices[0].len()).step_by(16).map(move |at| (down, matrices, at)));
        let runs = pieces.flat_map(|(down, matrices, at)| {
            let runs: Vec<_> = matrices
                .iter()
                .map(|sums| fragment::runs(f.k, &sums[at..sums.len().min(at + 16)], self.vector()))
                .collect();
            (0..runs[0].len()).map(move |i| Sums {
                row: row + runs[0][i].row + down,
                column: column + runs[0][i].column + 2 * at as u32,
                products: runs.iter().map(|runs| runs[i].values.clone()).collect(),
            })
        });
        self.finish(f, item, runs);
    }

    /// The launch that adds up the splits and runs the epilogue, if there are splits.
    pub fn sum_splits(&self) -> Option<Result<Recipe>> {
        let (region, vector, matrices) = (self.partials?, self.vector(), self.problem.b.len() as u32);
        Some(self.site.kernel("matmul_sum", self.site.block_of(128), Sizes::Variable, |f| {
            let (k, partials, output) =
                (f.k, f.region(region, DType::F32, Usage::READ), Output::new(f, self.index, self.branch()));
            let (outputs, first) =
                (f.variable_size(self.problem.outputs()), (k.block() * k.threads() + k.thread()) * vector);
            let at = first.min(outputs - vector);
            k.wait();
            let total = |matrix: u32| {
                let parts = (0..self.choice.splits as u32)
                    .map(|split| partials.load(outputs * (split * matrices + matrix) + at, vector, None));
                parts
                    .reduce(|sums, part| sums.iter().zip(part).map(|(&sum, value)| sum + value).collect())
                    .unwrap_or_default()
            };
            let (n, products) = (output.epilogue.width(), (0..matrices).map(total).collect());
            output.finish(&[(Sums { row: at / n, column: at % n, products }, first.lt(outputs))]);
            self.problem.outputs().div_ceil((k.threads() * vector) as usize)
        }))
    }
}

/// A branch's epilogue and where its results go.
pub struct Output<'f, 'k> {
    pub epilogue: Loader<'f, 'k>,
    elements: Elements<'k>,
    /// `None` if they are stored densely.
    target: Option<Strides<'k>>,
}

impl<'f, 'k> Output<'f, 'k> {
    pub fn new(f: &'f Frame<'k>, index: usize, branch: &'f Branch) -> Self {
        Output::of(f, index, &branch.epilogue)
    }

    pub fn of(f: &'f Frame<'k>, index: usize, epilogue: &'f Expr) -> Self {
        Output {
            epilogue: Loader::new(f, epilogue),
            elements: Elements::output(f, index, epilogue.dtype()),
            target: if let Work::Sliding(sliding) = f.site.work {
                Some(Strides::new(f, &sliding.target))
            } else {
                None
            },
        }
    }

    /// Runs the epilogue on sums whose rows and columns are the output's own, and stores those that are live.
    pub fn finish(&self, batch: &[(Sums<'k>, Val<'k>)]) {
        let results = batch.iter().map(|(sums, _)| {
            self.epilogue.row(sums.row).numbers(sums.column, sums.products[0].len() as u32, &sums.products)
        });
        for (values, (sums, live)) in Vec::from_iter(results).iter().zip(batch) {
            let at = match &self.target {
                Some(target) => self.epilogue.row(sums.row).locate(target, sums.column),
                None => sums.row * self.epilogue.width() + sums.column,
            };
            self.elements.store(at, values, Some(*live));
        }
    }
}
