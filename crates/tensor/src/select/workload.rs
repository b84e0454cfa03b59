//! Work as amounts, all in f64 so that no size overflows.

use rustc_hash::FxHashSet;
use tilewright_graph::{BinaryOp, DType, Expr, Fold, Place, Plan, Role, Step, TermOp, UnaryOp, Work};

use crate::DeviceName;

/// The simple operations of one element in a sort, or in a search over keys.
const SORTING: f64 = 128.0;
/// Those of a division, a gather, or an element of a scan.
const SLOW: f64 = 4.0;
/// The bytes of an f32.
const WORD: f64 = 4.0;

/// How much arithmetic each element takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Complexity {
    /// One operation, as in an addition.
    Low,
    /// An elementary function and a few operations, as in an activation or a softmax.
    Medium,
    /// A row by a column, as in a product of square matrices with that many elements.
    High,
}

/// Bytes that work reads, by where they are now. Those that are in both places are in neither count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bytes {
    /// Only on the host.
    pub on_host: f64,
    /// Only on [`Workload::gpu`].
    pub on_gpu: f64,
}

/// An op or a graph, as a [`Selector`](super::Selector) sees it. The constructors describe one run on f32 data that is
/// on the host, where the results are wanted too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Workload {
    /// Simple elementwise operations in one run.
    pub elementwise: f64,
    /// Elementary functions.
    pub functions: f64,
    /// FLOPs of f32 matmuls and convolutions.
    pub matmul: f64,
    /// The same with f16, bf16 or quantised operands.
    pub narrow_matmul: f64,
    /// Bytes read.
    pub read: f64,
    /// Bytes written.
    pub written: f64,
    /// The memory that it takes at once.
    pub footprint: f64,
    /// Fused steps.
    pub steps: f64,
    /// Kernels that a GPU would have to compile.
    pub kernels: f64,
    /// What is new in every run.
    pub inputs: Bytes,
    /// What every run reads again, and so moves once.
    pub weights: Bytes,
    /// The results' bytes.
    pub results: f64,
    /// The GPU that has some of the data.
    pub gpu: Option<DeviceName>,
    /// The results are wanted on that GPU, and not on the host.
    pub results_on_gpu: bool,
    /// How often it will run. Infinity makes the setup free.
    pub runs: f64,
    /// No GPU can run it, as when it has f64.
    pub needs_cpu: bool,
}

impl Workload {
    /// A function of one tensor with this many elements, or with [`Complexity::High`] a product of two.
    #[inline]
    pub fn of_class(complexity: Complexity, elements: u64) -> Workload {
        let count = elements as f64;
        match complexity {
            Complexity::Low => Workload { elementwise: count, ..Workload::op(count, count) },
            Complexity::Medium => Workload { elementwise: 4.0 * count, functions: count, ..Workload::op(count, count) },
            Complexity::High => Workload { matmul: 2.0 * count * count.sqrt(), ..Workload::op(2.0 * count, count) },
        }
    }

    /// One operation on each of the elements of some operands.
    #[inline]
    pub fn elementwise(elements: u64, operands: u32) -> Workload {
        Workload {
            elementwise: elements as f64,
            ..Workload::op(elements as f64 * f64::from(operands), elements as f64)
        }
    }

    /// Folding this many elements to one.
    #[inline]
    pub fn reduction(elements: u64) -> Workload {
        Workload { elementwise: elements as f64, ..Workload::op(elements as f64, 1.0) }
    }

    /// The product of an `m × k` and a `k × n` matrix.
    #[inline]
    pub fn matmul(m: u64, n: u64, k: u64) -> Workload {
        let (m, n, k) = (m as f64, n as f64, k as f64);
        Workload { matmul: 2.0 * m * n * k, ..Workload::op((m + n) * k, m * n) }
    }

    #[inline]
    fn op(read: f64, written: f64) -> Workload {
        let (inputs, bytes) = (Bytes { on_host: WORD * read, on_gpu: 0.0 }, WORD * (read + written));
        let one = Workload { steps: 1.0, kernels: 1.0, runs: 1.0, ..Workload::default() };
        Workload {
            read: WORD * read,
            written: WORD * written,
            footprint: bytes,
            inputs,
            results: WORD * written,
            ..one
        }
    }

    /// The same with all its data on this GPU, where the results are wanted too.
    pub fn on(self, gpu: DeviceName) -> Workload {
        let moved = |bytes: Bytes| Bytes { on_host: 0.0, on_gpu: bytes.on_host + bytes.on_gpu };
        let (inputs, weights) = (moved(self.inputs), moved(self.weights));
        Workload { inputs, weights, gpu: Some(gpu), results_on_gpu: true, ..self }
    }

    /// The same, run again and again.
    pub fn repeated(self) -> Workload {
        Workload { runs: f64::INFINITY, ..self }
    }

    /// A graph's work, from its [`plan`](crate::plan).
    pub fn of_plan(plan: &Plan) -> Workload {
        let mut work = Workload {
            steps: plan.steps.len() as f64,
            kernels: plan.steps.iter().map(|step| &step.work).collect::<FxHashSet<_>>().len() as f64,
            results: plan.outputs.iter().map(|ty| ty.bytes() as f64).sum(),
            runs: 1.0,
            needs_cpu: plan.values.iter().any(|value| value.ty.dtype() == DType::F64),
            ..Workload::default()
        };
        for value in plan.values.iter().filter(|value| matches!(value.place, Place::Input(_))) {
            let kind = if value.role == Role::Data { &mut work.inputs } else { &mut work.weights };
            kind.on_host += value.ty.bytes() as f64;
        }
        work.footprint = work.inputs.on_host + work.weights.on_host + work.results + plan.arena_bytes as f64;
        plan.steps.iter().for_each(|step| work.add(plan, step));
        work
    }

    fn add(&mut self, plan: &Plan, step: &Step) {
        let mut exprs: Vec<&Expr> = Vec::new();
        // A step reads no more of a value than it has points, as when it gathers from a table.
        let mut reach = f64::INFINITY;
        match &step.work {
            Work::Map(map) => (reach, exprs) = (points(&map.expr), vec![&map.expr]),
            Work::Assemble(parts) => {
                exprs.extend(parts.iter().map(|part| &part.expr));
                reach = exprs.iter().copied().map(points).sum();
            }
            Work::Matmul(matmul) => {
                for branch in &matmul.branches {
                    let products = points(&branch.epilogue) * matmul.a.width() as f64;
                    for matrix in &branch.matrices {
                        self.multiply(products, matmul.is_packed() || matrix.dtype() != DType::F32);
                    }
                    exprs.push(&branch.epilogue);
                }
            }
            Work::Sliding(sliding) => {
                let taps = points(&sliding.epilogue) * sliding.taps() as f64;
                match &sliding.fold {
                    Fold::Matrix(weights) => {
                        self.multiply(taps * sliding.channels() as f64, weights.dtype() != DType::F32)
                    }
                    _ => self.elementwise += taps,
                }
                exprs.push(&sliding.epilogue);
            }
            Work::Attention(attention) => self.attend(&attention.q, attention.k.dims[attention.k.dims.len() - 2]),
            Work::PagedAttention(paged) => self.attend(&paged.q, paged.table_shape[1] * paged.pool_shape.page_size),
            Work::Scan(scan) => self.elementwise += SLOW * points(&scan.expr),
            Work::Scatter(scatter) => self.elementwise += points(&scatter.base) + SLOW * points(&scatter.updates),
            Work::Sort(sort) => self.elementwise += SORTING * points(&sort.keys),
            Work::Threshold(search) => self.elementwise += SORTING * points(&search.keys),
            Work::Pick(pick) => self.functions += points(&pick.scores),
            Work::Custom(_) => {}
        }
        exprs.into_iter().for_each(|expr| self.evaluate(expr));
        let bytes = |values: &[usize]| -> f64 {
            let types = values.iter().map(|&value| &plan.values[value].ty);
            types.map(|ty| (ty.count() as f64).min(reach) * ty.dtype().size() as f64).sum()
        };
        (self.read, self.written) = (self.read + bytes(&step.inputs), self.written + bytes(&step.outputs));
    }

    fn evaluate(&mut self, expr: &Expr) {
        for (term, is_uniform) in expr.terms.iter().zip(expr.uniform_terms()) {
            let (simple, functions) = match term.op {
                TermOp::RowReduce(..) => (1.0, 0.0),
                TermOp::Const(_) | TermOp::Load { .. } | TermOp::Product(_) | TermOp::Bitcast(_) => continue,
                _ if is_uniform => continue,
                TermOp::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Floor | UnaryOp::Round, _) => (1.0, 0.0),
                TermOp::Unary(UnaryOp::Sqrt, _) | TermOp::Binary(BinaryOp::Div, ..) | TermOp::Gather { .. } => {
                    (SLOW, 0.0)
                }
                TermOp::Unary(..) => (0.0, 1.0),
                _ => (1.0, 0.0),
            };
            self.elementwise += simple * points(expr);
            self.functions += functions * points(expr);
        }
    }

    fn multiply(&mut self, products: f64, is_narrow: bool) {
        *if is_narrow { &mut self.narrow_matmul } else { &mut self.matmul } += 2.0 * products;
    }

    fn attend(&mut self, queries: &Expr, keys: usize) {
        self.multiply(2.0 * points(queries) * keys as f64, queries.dtype() != DType::F32);
        self.functions += queries.rows() as f64 * keys as f64;
    }
}

fn points(expr: &Expr) -> f64 {
    expr.dims.iter().map(|&size| size as f64).product()
}
