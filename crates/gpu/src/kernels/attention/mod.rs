//! Attention. Many queries go through tensor cores in tiles; a few, and all on other devices, one at a time.

mod dense;
mod flash;
mod mma;
mod paged;
mod teams;
mod wgmma;

use tilewright_graph::{Attention, Result};

use self::dense::Dense;
pub use self::paged::build as paged;
use super::{Recipe, Site};

pub const NAMES: &[&str] = &[
    "paged_store",
    "paged_attention",
    "attention",
    "attention_join",
    "attention_mma",
    "attention_wgmma",
    "attention_repair",
];

pub fn build(site: &Site, attention: &Attention) -> Result<Vec<Recipe>> {
    let dense = Dense::new(attention);
    // A warp takes sixteen queries. Small jobs are over before a tile would be staged.
    let is_tiled = dense.queries > 4 && attention.q.rows() * dense.keys > 32 * site.capabilities.processors as usize;
    let tiled = is_tiled.then(|| wgmma::build(site, &dense).or_else(|| mma::build(site, &dense))).flatten();
    tiled.unwrap_or_else(|| dense.by_teams(site))
}
