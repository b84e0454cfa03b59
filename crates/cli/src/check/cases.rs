//! Programs that reach each kind of kernel, and the arithmetic that shader compilers tend to bend.

use std::cell::Cell;

use DType::{BF16, F16, F32, I8, I32, I64, U8};
use tilewright::tile::{Const, Kernel, Partition, examples};
use tilewright::{Attention, DType, Device, Engine, Format, Pages, Rope, RopeOptions, Tensor, Tiling, Window};

use crate::Result;

/// The error of rounding activations to bytes, which quantised products do.
const QUANTISED: f64 = 8e-3;

pub struct Case {
    pub name: String,
    pub result: Tensor,
    /// The largest relative error that passes.
    pub tolerance: f64,
}

struct List<'a> {
    device: &'a Device,
    host: Device,
    seed: Cell<u64>,
    cases: Vec<Case>,
}

pub fn all(device: &Device) -> Result<Vec<Case>> {
    let mut list = List { device, host: Device::cpu()?, seed: Cell::new(0), cases: Vec::new() };
    list.functions()?;
    list.rows()?;
    list.products()?;
    list.layers()?;
    list.user_kernels()?;
    Ok(list.cases)
}

impl List<'_> {
    /// Values from -1 to 1, made on the host.
    fn random(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let seed = self.seed.replace(self.seed.get() + 1);
        Ok((Tensor::uniform(shape, seed) * 2.0 - 1.0).cast(dtype).to(&self.host)?)
    }

    fn add(&mut self, name: impl ToString, result: Tensor) {
        // For the half types, one rounding that falls the other way.
        let tolerance = match result.dtype() {
            F32 => 2e-6,
            F16 => 5e-4,
            BF16 => 4e-3,
            _ => 0.0,
        };
        self.within(tolerance, name, result);
    }

    fn within(&mut self, tolerance: f64, name: impl ToString, result: Tensor) {
        self.cases.push(Case { name: name.to_string(), result, tolerance });
    }

    fn functions(&mut self) -> Result<()> {
        let (x, y) = (self.random(F32, &[1003])?, self.random(F32, &[1003])?);
        self.add("exp", (&x * 64.0).exp() * (&x * -64.0).exp());
        self.add("log and square root", x.abs().log() + y.abs().sqrt());
        self.add("sin and cos of large angles", (&x * 32768.0).sin() + (&y * 2f32.powi(40)).cos());
        self.add("tanh, GELU and SiLU", (&x * 4.0).tanh() + (&y * 4.0).gelu() + (&x * 8.0).silu());
        let far = Tensor::from([-100f32, -20.0, 20.0, 100.0]);
        self.within(0.0, "tanh and GELU saturate", far.tanh() + far.gelu_tanh());
        let whole = (Tensor::arange(4000) + 1).cast(F32).to(&self.host)?;
        self.within(0.0, "exact quotients and roots", (&whole * 41.0).to(&self.host)? / &whole + whole.square().sqrt());

        let odd = Tensor::from([0.0, -2.5, 1.0 / 3.0, 7e4, 3e9, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
        let column = odd.reshape([8, 1]);
        self.add("infinities and NaN in functions", Tensor::stack(&[(-odd.abs()).exp(), odd.log(), odd.tanh()], 0));
        self.add("infinities and NaN in arithmetic", Tensor::stack(&[odd.maximum(&column), &odd / &column], 0));
        self.add("infinities and NaN in comparisons", Tensor::stack(&[odd.lt(&column), odd.equals(&column)], 0));
        for dtype in [F16, BF16, I32, U8] {
            self.within(
                0.0,
                format!("rounding to {dtype}"),
                Tensor::concat(&[&x * 256.0, &y * 2f32.powi(-14), odd.clone()], 0).cast(dtype),
            );
        }
        self.add("integers of 8 and 64 bits", ((&x * 128.0).cast(I8).cast(I64) * (1i64 << 40) + 7) % 1_000_003);
        self.add("random numbers", Tensor::normal([1001], 1));
        Ok(())
    }

    fn rows(&mut self) -> Result<()> {
        let (x, long) = (self.random(F32, &[37, 576])?, self.random(F32, &[2, 40_001])?);
        let (gain, indices) = (self.random(F32, &[576])?, Tensor::from([36, 0, -1, 5, 5]));
        self.add("sums along both axes", x.abs().sum(0).sum(0) + long.abs().mean(1));
        self.add("softmax", (&long * 8.0).softmax(-1));
        self.add("RMSNorm in bf16", self.random(BF16, &[37, 576])?.rms_norm(&gain.cast(BF16), 1e-5));
        self.add("LayerNorm", x.layer_norm(&gain, &gain, 1e-5));
        self.add("RoPE", Rope::new(64, RopeOptions::default()).forward(&x.reshape([1, 9, 37, 64]), 0));
        self.add("argmax", long.argmax(-1));
        self.add("running sums", long.abs().cumsum(-1));
        self.add("sorting", long.argsort(-1));
        self.add("top k", long.top_k(-1, 50).1);
        self.add("gather, transpose and join", Tensor::concat(&[x.take(&indices), x.exp()], 0).transpose(0, 1));
        self.add("scatter", x.scatter_add(0, &indices.reshape([5, 1]).broadcast([5, 576]), 10));
        Ok(())
    }

    fn products(&mut self) -> Result<()> {
        for (left, right) in [(F32, F32), (F16, F16), (BF16, BF16), (F32, BF16)] {
            for (engine, m) in
                [(Engine::Simd, 67), (Engine::Streaming, 2), (Engine::Fma, 67), (Engine::Mma, 67), (Engine::Wgmma, 67)]
            {
                let (x, weight) = (self.random(left, &[m, 328])?, self.random(right, &[136, 328])?.transpose(0, 1));
                let product = x.matmul_with(&weight, Tiling { engine: Some(engine), tile: None });
                // A device refuses to plan on an engine that it lacks.
                if !matches!(self.device.engines(&[&product]), Err(tilewright::Error::Invalid(_))) {
                    self.add(format!("matmul of {left} by {right} on {engine:?}"), product);
                }
            }
            let (x, y) = (self.random(left, &[3, 75, 29])?.transpose(1, 2), self.random(right, &[3, 75, 41])?);
            self.add(format!("matmul of {left} by {right}, batched and ragged"), x.matmul(&y));
        }
        for format in Format::BLOCKS {
            let weight = Tensor::random_packed(format, [72, 512], 1.0, 1);
            let rows = [self.random(F32, &[1, 512])?, self.random(F32, &[21, 512])?].map(|x| x.linear(&weight));
            self.within(QUANTISED, format!("matmul by {format}"), Tensor::concat(&rows, 0));
        }
        Ok(())
    }

    fn layers(&mut self) -> Result<()> {
        for dtype in [F32, F16] {
            let (image, window) = (self.random(dtype, &[2, 32, 17, 19])?, Window::new(1, 1));
            let [dense, depthwise] = [[48, 32, 3, 3], [32, 1, 3, 3]].map(|shape| self.random(dtype, &shape));
            self.add(format!("convolution in {dtype}"), image.conv(&dense?.into_weight(), None, 1, &window).relu());
            let convolved = image.conv(&depthwise?.into_weight(), None, 32, &window);
            self.add(
                format!("depthwise convolution and pooling in {dtype}"),
                convolved.max_pool(&[3, 3], &Window::new(2, 1)),
            );

            let [q, k, v] = [4, 2, 2].map(|heads| self.random(dtype, &[1, heads, 70, 64]));
            self.add(format!("attention in {dtype}"), q?.attention(&k?, &v?, &Attention::causal()));
        }
        let [q, k, v] = [4, 2, 2].map(|heads| self.random(F32, &[40, heads, 64]));
        let (tables, sequences) = (Tensor::from([[2u32, 0, 1]]), Tensor::from(vec![0u32; 40]));
        let pages = Pages { tables, sequences, positions: Tensor::from(Vec::from_iter(0..40u32)) };
        let pool = self.device.state(F32, [3, 2, 2, 16, 64])?;
        self.add("attention over a paged cache", q?.paged_attention(&k?, &v?, &pool, &pages, 0.125));
        Ok(())
    }

    fn user_kernels(&mut self) -> Result<()> {
        let (x, y) = (self.random(F32, &[37, 100])?, self.random(F32, &[100, 50])?);
        self.add("a user's softmax kernel", Kernel::new(examples::softmax).call(Partition::rows(&x), (&x,)));
        let product = Partition::new(F32, [37, 50], [32, 32]);
        self.add("a user's matmul kernel", Kernel::new(examples::matmul).call(product, (&x, &y, Const(16))));
        Ok(())
    }
}
