//! The kernels, by the kind of step that they serve.

mod attention;
mod frame;
mod index;
mod loader;
mod map;
mod matmul;
mod number;
mod pick;
mod reduce;
mod scan;
mod scatter;
mod sliding;
mod softmax;
mod sort;
mod teams;
mod threshold;
mod tiles;
mod user;

use tilewright_graph::{DType, Expr, Result, Work, ensure};

use self::frame::{Frame, Sizes};
pub use self::frame::{Input, MAX_SIZE, Recipe, Site, Slot};

const NAMES: &[&str] = &[
    "map",
    "reduce",
    "reduce_parts",
    "reduce_join",
    "channelwise",
    "scan",
    "scan_totals",
    "scatter",
    "scatter_level",
    "sort_tiles",
    "sort_merge",
    "threshold",
    "threshold_digit",
    "threshold_join",
    "pick_candidates",
    "pick_winner",
];

/// Every kernel's name, so that tests can show that they reach them all.
pub fn kernel_names() -> Vec<&'static str> {
    [NAMES, matmul::NAMES, attention::NAMES].concat()
}

/// The launches that do a step's work.
pub fn build(site: &Site) -> Result<Vec<Recipe>> {
    let has_f64 = expressions(site.work).iter().flat_map(|expr| &expr.terms).any(|term| term.dtype == DType::F64);
    ensure!(!has_f64, "`{}` uses f64, which runs on the CPU only: cast to f32 there, or use the CPU", site.work);
    let mut site = site.clone();
    site.inputs.iter_mut().for_each(|input| input.dtype = number::declared(input.dtype));
    match site.work {
        Work::Map(map) => map::build(&site, map),
        Work::Assemble(parts) => map::assemble(&site, parts),
        Work::Sliding(sliding) => sliding::build(&site, sliding),
        Work::Scan(scan) => scan::build(&site, scan),
        Work::Scatter(scatter) => scatter::build(&site, scatter),
        Work::Sort(sort) => sort::build(&site, sort),
        Work::Threshold(threshold) => threshold::build(&site, threshold),
        Work::Matmul(matmul) => matmul::build(&site, matmul),
        Work::PagedAttention(attention) => attention::paged(&site, attention),
        Work::Custom(step) => user::build(&site, step),
        Work::Pick(pick) => pick::build(&site, pick),
        Work::Attention(attention) => attention::build(&site, attention),
    }
}

fn expressions(work: &Work) -> Vec<&Expr> {
    match work {
        Work::Map(map) => vec![&map.expr],
        Work::Assemble(parts) => parts.iter().map(|part| &part.expr).collect(),
        Work::Sliding(sliding) => vec![&sliding.epilogue],
        Work::Scan(scan) => vec![&scan.expr],
        Work::Scatter(scatter) => vec![&scatter.base, &scatter.indices, &scatter.updates],
        Work::Sort(sort) => vec![&sort.keys],
        Work::Threshold(search) => vec![&search.keys, &search.weights, &search.targets],
        Work::Matmul(matmul) => matmul.branches.iter().map(|branch| &branch.epilogue).chain([&matmul.a]).collect(),
        Work::PagedAttention(attention) => vec![&attention.q, &attention.k, &attention.v],
        Work::Custom(_) => Vec::new(),
        Work::Pick(pick) => vec![&pick.scores, &pick.logits],
        Work::Attention(attention) => attention.mask.iter().collect(),
    }
}
