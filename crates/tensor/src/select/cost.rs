//! The model of cost: from rates and amounts to times.

use super::rates::CACHE_BYTES;
use super::{Candidate, Estimate, Link, Target, Workload};

/// A candidate with the seconds that each unit of work takes, so that an estimate divides nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Priced {
    candidate: Candidate,
    arithmetic: [f64; 4],
    memory: [f64; 3],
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
        Priced {
            candidate,
            arithmetic: [rates.elementwise, rates.functions, rates.matmul, rates.narrow_matmul].map(f64::recip),
            memory: [rates.cache_read, rates.cache_write, rates.memory].map(f64::recip),
            link: rates.link.map(toll),
        }
    }
}

#[inline(always)]
pub(super) fn estimates(all: &[Priced], work: &Workload) -> impl Iterator<Item = Estimate> {
    let holder = work.gpu.and_then(|name| all.iter().find(|one| one.candidate.target == Target::Gpu(name)));
    let cached = if work.footprint > CACHE_BYTES { CACHE_BYTES / work.footprint } else { 1.0 };
    let memory = [cached * work.read, cached * work.written, (1.0 - cached) * (work.read + work.written)];
    all.iter().map(
        #[inline(always)]
        move |one| one.estimate(work, &memory, holder),
    )
}

#[inline(always)]
fn moving(link: Option<&Toll>, up: f64, down: f64) -> f64 {
    let one_way = |toll: &Toll, bytes: f64, each: f64| if bytes > 0.0 { toll.latency + bytes * each } else { 0.0 };
    link.map_or(0.0, |toll| one_way(toll, up, toll.up) + one_way(toll, down, toll.down))
}

#[inline(always)]
fn total<const N: usize>(amounts: &[f64; N], prices: &[f64; N]) -> f64 {
    amounts.iter().zip(prices).map(|(amount, price)| amount * price).sum()
}

impl Priced {
    /// `holder` is the GPU that has some of the data.
    #[inline(always)]
    fn estimate(&self, work: &Workload, memory: &[f64; 3], holder: Option<&Priced>) -> Estimate {
        let Candidate { target, ref rates, is_started, .. } = self.candidate;
        let is_holder = holder.is_some_and(|holder| std::ptr::eq(holder, self));
        let [to_host, to_holder] = if work.results_on_gpu { [0.0, work.results] } else { [work.results, 0.0] };
        let (own, holders) = (self.link.as_ref(), holder.and_then(|holder| holder.link.as_ref()));
        let (inputs, weights) = (work.inputs, work.weights);
        let [transfer, once] = if is_holder {
            [moving(own, inputs.on_host, to_host), moving(own, weights.on_host, 0.0)]
        } else {
            // What another GPU has, or is to get, passes through the host.
            [
                moving(holders, to_holder, inputs.on_gpu) + moving(own, inputs.on_host + inputs.on_gpu, work.results),
                moving(holders, 0.0, weights.on_gpu) + moving(own, weights.on_host + weights.on_gpu, 0.0),
            ]
        };
        // Arithmetic and memory overlap.
        let arithmetic = total(&[work.elementwise, work.functions, work.matmul, work.narrow_matmul], &self.arithmetic);
        let memory = total(memory, &self.memory);
        let launches = rates.launch + if work.steps > 1.0 { (work.steps - 1.0) * rates.step } else { 0.0 };
        Estimate {
            target,
            compute: launches + if memory > arithmetic { memory } else { arithmetic },
            transfer,
            setup: once + work.kernels * rates.compile + if is_started || is_holder { 0.0 } else { rates.start },
            obstacle: if self.candidate.is_gpu() { self.obstacle(work, is_holder) } else { None },
        }
    }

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
