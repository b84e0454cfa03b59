//! The cache's memory: a pool of pages for each layer, which grows as sequences need it.

use tilewright_tensor::{Device, Tensor};

use super::pages::{Allocator, PAGE};
use crate::{Config, Decoder, Error, Result};

pub struct Cache {
    pub pools: Vec<Tensor>,
    pub allocator: Allocator,
    /// The most pages that there may be.
    pub limit: usize,
}

pub fn pool_shape(config: &Config, pages: usize) -> [usize; 5] {
    [pages, 2, config.kv_heads, PAGE, config.head_dim]
}

impl Cache {
    /// It has no pages yet.
    pub fn new(limit: usize) -> Cache {
        Cache { pools: Vec::new(), allocator: Allocator::new(), limit }
    }

    /// How many pages it should have for `more` to be added: twice as many as now if there is room, else few extra.
    pub fn size_for(&self, more: usize, decoder: &Decoder, device: &Device) -> Result<usize> {
        let (now, needed) = (self.allocator.len(), self.allocator.len() + more);
        if needed > self.limit {
            return Err(Error::CacheFull { tokens: self.limit * PAGE });
        }
        // A layer's old pool lives beside its new one for a moment.
        let fits =
            |pages: usize| decoder.check_fit(device, (pages - now + now.div_ceil(decoder.config().layers)) * PAGE);
        let roomy = [2 * now, needed + needed / 8].map(|pages| pages.clamp(needed, self.limit));
        roomy.into_iter().find(|&pages| fits(pages).is_ok()).map_or_else(|| fits(needed).map(|()| needed), Ok)
    }

    /// Moves to larger pools, a layer at a time. If that fails, the pages that there were are all still good.
    pub fn grow_to(&mut self, pages: usize, decoder: &Decoder, device: &Device) -> Result<()> {
        let config = decoder.config();
        for layer in 0..config.layers {
            let held = self.pools.get(layer).map(|pool| pool.shape()[0]);
            if held.is_some_and(|held| held >= pages) {
                continue;
            }
            let pool = device.state(decoder.cache_dtype(), pool_shape(config, pages))?;
            if let Some(held) = held {
                device.eval_into(&self.pools[layer].pad(0, [0, pages - held], 0), &pool)?;
                self.pools[layer] = pool;
            } else {
                self.pools.push(pool);
            }
        }
        self.allocator.grow_to(pages);
        Ok(())
    }
}
