//! What a new input length costs a text model on the CPU: `lengths MODEL.onnx [LONGEST]`.
//!
//! Each length runs three times, and the first run is set against the quicker of the others.

use std::time::Instant;

use tilewright_onnx::{Model, Options};
use tilewright_tensor::{DType, Device, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("name a model whose inputs are i64 [batch, length]")?;
    let longest: usize = std::env::args().nth(2).map_or(Ok(100), |text| text.parse())?;
    let start = Instant::now();
    let model = Model::open(path, &Device::cpu()?, Options::default())?;
    let run = |length: usize| -> tilewright_tensor::Result<f64> {
        let inputs = vec![Tensor::ones(DType::I64, [1, length]).to(model.device())?; model.inputs().len()];
        let start = Instant::now();
        model.run(&inputs).map(|_| start.elapsed().as_secs_f64() * 1e3)
    };
    println!("open {:.1} ms, first result {:.1} ms", start.elapsed().as_secs_f64() * 1e3, run(longest + 1)?);
    let extra = (5..=longest).map(|length| Ok(run(length)? - run(length)?.min(run(length)?)));
    let mut extra = extra.collect::<tilewright_tensor::Result<Vec<f64>>>()?;
    extra.sort_by(f64::total_cmp);
    println!(
        "a new length costs {:.2} ms more, as the median of {}",
        extra.get(extra.len() / 2).ok_or("too short")?,
        extra.len()
    );
    Ok(())
}
