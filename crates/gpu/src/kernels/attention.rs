use tilewright_graph::{Attention, Result};

use super::{Recipe, Site};

pub const NAMES: &[&str] = &[];

pub fn build(_: &Site, _: &Attention) -> Result<Vec<Recipe>> {
    todo!()
}
