//! Compiling ahead.

use std::collections::BTreeSet;
use std::panic::resume_unwind;

use tilewright_tensor::{Program, SamplerRow, Sampling, Tensor};

use super::batch::{Shape, bucket, table_pages};
use super::cache::pool_shape;
use super::demands::Additions;
use super::pages::PAGE;
use super::run::Ending;
use super::{Engine, FIRST_PAGES};
use crate::Result;

impl Engine {
    /// Compiles the kernels for steps of every size that draw in this way. Nothing runs, and no weight is uploaded.
    pub fn warm_up(&mut self, sampling: &Sampling) -> Result<()> {
        let buckets = |most: usize| BTreeSet::from_iter((1..=most.min(Self::MAX_STEP)).map(bucket));
        let (config, sequences) = (self.decoder.config(), self.sequences.len());
        let pool = || Ok(self.device.state(self.decoder.cache_dtype(), pool_shape(config, FIRST_PAGES))?.to_meta());
        let pools = (0..config.layers).map(|_| pool()).collect::<Result<Vec<_>>>()?;
        for rows in buckets(sequences) {
            self.sampler.set((0..rows).map(|_| SamplerRow { sampling, prompt: &[], answer: &[], stream: 0 }))?;
            for pages in BTreeSet::from_iter((1..=self.context.div_ceil(PAGE)).map(table_pages)) {
                let ending = Ending::Draws(self.sampler.layout(), Additions::default());
                let graph =
                    |&tokens| self.graph(Shape { tokens, tables: [rows, pages], wanted: rows }, &ending, &pools);
                self.compile(&buckets(sequences * self.context).range(rows..).map(graph).collect::<Result<Vec<_>>>()?)?;
            }
        }
        Ok(())
    }

    fn compile(&self, graphs: &[(Vec<Tensor>, Tensor)]) -> Result<()> {
        let (device, threads) = (&self.device, std::thread::available_parallelism().map_or(1, usize::from));
        let compile =
            |(inputs, output): &(Vec<Tensor>, Tensor)| Program::warm_up(device, &Vec::from_iter(inputs), &[output]);
        std::thread::scope(|scope| {
            let shares = graphs.chunks(graphs.len().div_ceil(threads));
            let workers = Vec::from_iter(shares.map(|share| scope.spawn(move || share.iter().try_for_each(compile))));
            workers.into_iter().try_for_each(|worker| Ok(worker.join().unwrap_or_else(|panic| resume_unwind(panic))?))
        })
    }
}
