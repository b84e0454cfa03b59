//! The host's share of evaluating small graphs: `cargo run --release -p tilewright-tensor --example overhead [DEVICE]`.

use std::hint::black_box;
use std::time::Instant;

use tilewright_tensor::{Device, Result, Sampling, Tensor, compile};

type Build<'a> = &'a (dyn Fn(&Tensor) -> Tensor + Sync);

/// The median microseconds of one call, over batches of them.
fn microseconds<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..51 {
        let start = Instant::now();
        (0..100).try_for_each(|_| work().map(|result| drop(black_box(result))))?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / 100.0);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).as_deref().unwrap_or("cpu").parse()?, None)?;
    let (x, gain) = (Tensor::uniform([1, 64], 1).to(&device)?, Tensor::uniform([64], 2).to(&device)?);
    let sampling = Sampling { temperature: 0.8, top_k: 5, top_p: 0.9, min_p: 0.1, ..Sampling::default() };
    let graphs: [(&str, Build); 7] = [
        ("x + x", &|x| x + x),
        ("softmax", &|x| x.softmax(-1)),
        ("RMSNorm", &|x| x.rms_norm(&gain, 1e-5)),
        ("sum", &|x| x.sum(-1)),
        ("silu(x) * x", &|x| x.silu() * x),
        ("greedy sampler", &|x| Sampling::default().sample(x)),
        ("sampler with three filters", &|x| sampling.sample(x)),
    ];
    println!("| µs on {device:?} | build and drop | and find the plan | and run it | compiled, run |");
    println!("|---|---|---|---|---|");
    for (name, graph) in graphs {
        let compiled = compile(graph);
        let built = microseconds(|| Ok(graph(&x)))?;
        let found = microseconds(|| device.engines(&[&graph(&x)]))?;
        let evaluated = microseconds(|| device.eval(&[&graph(&x)]))?;
        let replayed = microseconds(|| device.eval(&[&compiled.call(&x)?]))?;
        println!("| {name} | {built:.2} | {found:.2} | {evaluated:.2} | {replayed:.2} |");
    }
    Ok(())
}
