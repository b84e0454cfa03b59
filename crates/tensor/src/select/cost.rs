//! The model of cost: from rates and amounts to times.

use super::rates::CACHE_BYTES;
use super::{Candidate, Estimate, Link, Target, Workload};

/// A candidate with the seconds that each unit of work takes, so that an estimate divides nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Priced {
    pub candidate: Candidate,
    /// As in [`Demand::amounts`].
    prices: [[f64; 2]; 4],
    link: Option<Toll>,
}

/// A [`Link`] in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Toll {
    latency: f64,
    up: f64,
    down: f64,
}

impl From<Candidate> for Priced {
    fn from(candidate: Candidate) -> Priced {
        let rates = candidate.rates;
        let toll = |link: Link| Toll { latency: link.latency, up: link.upload.recip(), down: link.download.recip() };
        let pairs = [
            [rates.elementwise, rates.cache_read],
            [rates.functions, rates.cache_write],
            [rates.matmul, rates.memory],
            [rates.narrow_matmul, f64::INFINITY],
        ];
        Priced { candidate, prices: pairs.map(|pair| pair.map(f64::recip)), link: rates.link.map(toll) }
    }
}

/// What is the same in all of a workload's estimates.
pub(super) struct Demand<'a> {
    work: &'a Workload,
    /// Each kind of arithmetic beside a kind of memory traffic, so that both are summed in one vector.
    amounts: [[f64; 2]; 4],
    further_steps: f64,
    /// The GPU that has some of the data.
    holder: Option<&'a Priced>,
    /// The seconds on its link if the work runs elsewhere: in each run, and once.
    leaving: [f64; 2],
}

impl<'a> Demand<'a> {
    #[inline(always)]
    pub fn new(all: &'a [Priced], work: &'a Workload) -> Self {
        let holder = work.gpu.and_then(|name| all.iter().find(|one| one.candidate.target == Target::Gpu(name)));
        let cached = if work.footprint > CACHE_BYTES { CACHE_BYTES / work.footprint } else { 1.0 };
        let amounts = [
            [work.elementwise, cached * work.read],
            [work.functions, cached * work.written],
            [work.matmul, (1.0 - cached) * (work.read + work.written)],
            [work.narrow_matmul, 0.0],
        ];
        let leaving = holder.and_then(|holder| holder.link).map_or([0.0; 2], |toll| {
            let back = if work.results_on_gpu { work.results } else { 0.0 };
            [toll.seconds(back, work.inputs.on_gpu), toll.seconds(0.0, work.weights.on_gpu)]
        });
        Demand { work, amounts, further_steps: if work.steps > 1.0 { work.steps - 1.0 } else { 0.0 }, holder, leaving }
    }

    #[inline(always)]
    pub fn on(&self, one: &Priced) -> Estimate {
        let (Candidate { target, ref rates, is_started, .. }, work) = (one.candidate, self.work);
        let is_holder = self.holder.is_some_and(|holder| std::ptr::eq(holder, one));
        let (inputs, weights) = (work.inputs, work.weights);
        let [transfer, once] = match (&one.link, is_holder) {
            (None, false) => self.leaving,
            (None, true) => [0.0; 2],
            // What another GPU has, or is to get, passes through the host.
            (Some(toll), false) => [
                self.leaving[0] + toll.seconds(inputs.on_host + inputs.on_gpu, work.results),
                self.leaving[1] + toll.seconds(weights.on_host + weights.on_gpu, 0.0),
            ],
            (Some(toll), true) => {
                let back = if work.results_on_gpu { 0.0 } else { work.results };
                [toll.seconds(inputs.on_host, back), toll.seconds(weights.on_host, 0.0)]
            }
        };
        let term = |kind: usize, side: usize| self.amounts[kind][side] * one.prices[kind][side];
        let [arithmetic, memory] = [0, 1].map(|side| (term(0, side) + term(1, side)) + (term(2, side) + term(3, side)));
        Estimate {
            target,
            // Arithmetic and memory overlap.
            compute: rates.launch
                + self.further_steps * rates.step
                + if memory > arithmetic { memory } else { arithmetic },
            transfer,
            setup: once + work.kernels * rates.compile + if is_started || is_holder { 0.0 } else { rates.start },
            obstacle: if one.candidate.is_gpu() { one.obstacle(work, is_holder) } else { None },
        }
    }
}

pub(super) fn estimates(all: &[Priced], work: &Workload) -> Vec<Estimate> {
    let demand = Demand::new(all, work);
    all.iter().map(|one| demand.on(one)).collect()
}

impl Toll {
    #[inline(always)]
    fn seconds(&self, up: f64, down: f64) -> f64 {
        let one_way = |bytes: f64, each: f64| if bytes > 0.0 { self.latency + bytes * each } else { 0.0 };
        one_way(up, self.up) + one_way(down, self.down)
    }
}

impl Priced {
    #[inline(always)]
    fn obstacle(&self, work: &Workload, is_holder: bool) -> Option<&'static str> {
        let Candidate { is_unified, is_software, free_bytes, .. } = self.candidate;
        let there = if is_holder { work.inputs.on_gpu + work.weights.on_gpu } else { 0.0 };
        let twice = if is_unified { work.inputs.on_host + work.results } else { 0.0 };
        if is_software {
            Some("it is a software adapter")
        } else if work.needs_cpu {
            Some("it cannot run this plan")
        } else if work.footprint - there + twice > free_bytes {
            Some("the work does not fit")
        } else {
            None
        }
    }
}
