//! The one matmul: loaders for both operands, an engine that sums their products, and an epilogue.
//!
//! The engine, its tiles and the split of the depth are a fixed function of the shape and the device (see [`choice`]),
//! so timing never changes the order of a sum.

mod across;
mod bytes;
mod choice;
mod expand;
mod fma;
mod job;
mod mma;
mod packed;
mod pipelined;
mod squares;
mod streaming;
mod thin;
mod wgmma;

use tilewright_graph::{Engine, Matmul, Result};

use self::job::Job;
pub use self::job::{Output, Sums};
use super::{Recipe, Site};

pub const NAMES: &[&str] = &[
    "matmul_streaming",
    "matmul_packed",
    "matmul_thin",
    "matmul_expand",
    "matmul_across",
    "matmul_fma",
    "matmul_mma",
    "matmul_squares",
    "matmul_wgmma",
    "matmul_pipelined",
    "planes",
    "matmul_repair",
    "matmul_sum",
];

pub fn build(site: &Site, matmul: &Matmul) -> Result<Vec<Recipe>> {
    let streamed = |recipe: Result<Recipe>| Ok(vec![Recipe { engine: Some(Engine::Streaming), ..recipe? }]);
    if matmul.is_packed() {
        return match matmul.m() > streaming::MAX_ROWS && thin::serves(site, matmul) {
            true if expand::serves(matmul) => expand::build(site, matmul),
            true => thin::build(site, matmul),
            false => streamed(packed::build(site, matmul)),
        };
    } else if streaming::serves(site, matmul) {
        return streamed(streaming::build(site, matmul));
    } else if thin::serves(site, matmul) {
        return thin::build(site, matmul);
    }
    tiled(site, matmul)
}

/// The same on the engines that take tiles, which also serve convolutions.
pub fn tiled(site: &Site, matmul: &Matmul) -> Result<Vec<Recipe>> {
    let mut recipes = Vec::new();
    for branch in 0..matmul.branches.len() {
        let job = Job::new(site, matmul, branch)?;
        let launches = match job.choice.engine {
            Engine::Streaming => vec![across::build(&job)?],
            Engine::Mma if site.capabilities.squares.is_some() => vec![squares::build(&job)?],
            Engine::Mma => vec![mma::build(&job)?],
            Engine::Pipelined => vec![pipelined::build(&job)?],
            Engine::Wgmma => wgmma::build(&job)?,
            _ => vec![fma::build(&job)?],
        };
        let after = [job.flags.is_some().then(|| fma::repair(&job)), job.sum_splits()].into_iter().flatten();
        recipes.extend(launches.into_iter().map(|recipe| Recipe { engine: Some(job.choice.engine), ..recipe }));
        recipes.extend(after.collect::<Result<Vec<_>>>()?);
    }
    Ok(recipes)
}
