//! The kernels, by the kind of step that they serve.

mod attention;
mod frame;
mod loader;
mod map;
mod matmul;
mod pick;
mod softmax;
mod tiles;

use tilewright_graph::{Result, Work};

use self::frame::{Frame, Sizes};
pub use self::frame::{Input, MAX_SIZE, Recipe, Site, Slot};

/// Every kernel's name, so that tests can show that they reach them all.
pub fn kernel_names() -> Vec<&'static str> {
    [&["map", "reduce", "pick_candidates", "pick_winner"], matmul::NAMES, attention::NAMES].concat()
}

/// The launches that do a step's work.
pub fn build(site: &Site) -> Result<Vec<Recipe>> {
    match site.work {
        Work::Map(map) => Ok(vec![map::build(site, map)?]),
        Work::Matmul(matmul) => matmul::build(site, matmul),
        Work::PagedAttention(attention) => attention::paged(site, attention),
        Work::Pick(pick) => pick::build(site, pick),
        Work::Attention(attention) => attention::build(site, attention),
        _ => todo!(),
    }
}
