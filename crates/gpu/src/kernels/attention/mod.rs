//! Attention. Many queries go through tensor cores in tiles; a few, and all on other devices, one at a time.

mod dense;
mod flash;
mod mma;
mod paged;
mod teams;
mod warps;
mod wgmma;

use tilewright_graph::{Attention, Result};

use self::dense::Dense;
pub use self::paged::build as paged;
use super::{Recipe, Site};

pub const NAMES: &[&str] = &[
    "paged_store",
    "paged_attention",
    "paged_attention_mma",
    "attention",
    "attention_join",
    "attention_mma",
    "attention_wgmma",
    "attention_repair",
];

pub fn build(site: &Site, attention: &Attention) -> Result<Vec<Recipe>> {
    let dense = Dense::new(attention);
    // Small jobs are over before a tile would be staged, and a warp's tile of sixteen queries needs a few of them.
    let is_large = attention.q.rows() * dense.keys > 32 * site.capabilities.processors as usize;
    let by_warps = || (dense.queries > 4).then(|| mma::build(site, &dense)).flatten();
    let by_groups = || (dense.queries > 4 || dense.keys >= 256).then(|| wgmma::build(site, &dense)).flatten();
    let tiled = is_large.then(|| by_groups().or_else(by_warps)).flatten();
    tiled.unwrap_or_else(|| dense.by_teams(site))
}
