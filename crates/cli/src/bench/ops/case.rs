//! What each case computes. `bench/torch_ops.py` has the same in PyTorch.

use std::str::FromStr;
use std::sync::Arc;

use tilewright::{Attention, DType, Engine, Rope, RopeOptions, Sampler, SamplerRow, Sampling, Tensor, Tiling};

use super::inputs::{Input, Values};
use super::spec::{Parsed, Spec};

/// From the inputs to the results, of which the first is compared.
type Build = Arc<dyn Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync>;

const EPSILON: f32 = 1e-5;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub inputs: Vec<Input>,
    pub build: Build,
    /// Multiplications and additions, for the ops that are bound by them.
    pub flop: Option<f64>,
    sampling: Option<Sampling>,
}

/// A case under construction.
struct Draft<'a> {
    spec: Spec<'a>,
    values: Values,
    inputs: Vec<Input>,
    slots: Vec<Slot>,
    flop: Option<f64>,
    sampling: Option<Sampling>,
}

/// Finds one input among a case's.
#[derive(Clone, Copy)]
struct Slot {
    index: usize,
    is_transposed: bool,
}

impl Slot {
    fn of(self, inputs: &[Tensor]) -> Tensor {
        if self.is_transposed { inputs[self.index].transpose(-1, -2) } else { inputs[self.index].clone() }
    }
}

fn single(build: impl Fn(&[Tensor]) -> Tensor + Send + Sync + 'static) -> Build {
    Arc::new(move |inputs| vec![build(inputs)])
}

impl FromStr for Case {
    type Err = String;

    fn from_str(name: &str) -> Parsed<Case> {
        let mut spec = Spec::new(name)?;
        let values = if spec.flag("uniform") { Values::Uniform } else { Values::Normal };
        let mut draft = Draft { spec, values, inputs: Vec::new(), slots: Vec::new(), flop: None, sampling: None };
        let mut build = draft.build()?;
        if let Some(tile) = draft.spec.shape("kernel")?.or(draft.spec.flag("kernel").then(Vec::new)) {
            let (kernel, operands) = (super::kernels::of(name, &tile)?, std::mem::take(&mut draft.slots));
            build = single(move |x| kernel(&Vec::from_iter(operands.iter().map(|operand| operand.of(x)))));
        }
        let Draft { spec, inputs, flop, sampling, .. } = draft;
        spec.finish().map(|()| Case { name: name.into(), inputs, build, flop, sampling })
    }
}

impl Case {
    /// What is compared with PyTorch. Its draws differ from ours, so for those it is the number of tokens that are
    /// drawn from, or 0 where the token is not among them.
    pub fn compared(&self, inputs: &[Tensor]) -> tilewright::Result<Tensor> {
        let result = (self.build)(inputs).swap_remove(0);
        let Some(sampling) = self.sampling.as_ref().filter(|sampling| sampling.temperature > 0.0) else {
            return Ok(result);
        };
        let mut sampler = Sampler::new(inputs[0].shape()[1]);
        sampler.set((0..result.count()).map(|_| SamplerRow { sampling, prompt: &[], answer: &[], stream: 0 }))?;
        let kept = sampler.filtered(&inputs[0]).is_finite().cast(DType::F32);
        Ok(kept.sum(-1) * kept.gather(1, &result.unsqueeze(1)).squeeze(1))
    }
}

impl Draft<'_> {
    fn input(&mut self, dtype: DType, values: Values, shape: &[usize], is_transposed: bool) -> Slot {
        let mut shape = shape.to_vec();
        if let ([.., rows, columns], true) = (&mut shape[..], is_transposed) {
            std::mem::swap(rows, columns);
        }
        self.inputs.push(Input { dtype, shape, values });
        self.slots.push(Slot { index: self.slots.len(), is_transposed });
        self.slots[self.slots.len() - 1]
    }

    fn floats(&mut self, shape: &[usize], is_transposed: bool) -> Slot {
        self.input(self.spec.dtype, self.values, shape, is_transposed)
    }

    /// An input of the case's sizes.
    fn operand(&mut self) -> Slot {
        let is_transposed = self.spec.flag("t");
        self.floats(&self.spec.sizes.clone(), is_transposed)
    }

    fn unary(&mut self, op: fn(&Tensor) -> Tensor) -> Build {
        let a = self.operand();
        single(move |x| op(&a.of(x)))
    }

    fn along(&mut self, op: fn(&Tensor, isize) -> Tensor) -> Parsed<Build> {
        let (a, axis) = (self.operand(), self.spec.number("axis", -1)?);
        Ok(single(move |x| op(&a.of(x), axis)))
    }

    fn binary(&mut self, op: fn(&Tensor, &Tensor) -> Tensor) -> Parsed<Build> {
        let (a, other) = (self.operand(), self.spec.shape("with")?.unwrap_or(self.spec.sizes.clone()));
        self.floats(&other, false);
        Ok(single(move |x| op(&a.of(x), &x[1])))
    }

    fn build(&mut self) -> Parsed<Build> {
        let width = self.spec.sizes[self.spec.sizes.len() - 1];
        Ok(match self.spec.op {
            "matmul" | "linear" | "mixed" => self.product()?,
            "attention" => self.attention()?,
            "sample" => self.sample()?,
            "softmax" => self.along(Tensor::softmax)?,
            "logsoftmax" => self.along(Tensor::log_softmax)?,
            "sum" => self.along(Tensor::sum)?,
            "mean" => self.along(Tensor::mean)?,
            "max" => self.along(Tensor::max)?,
            "argmax" => self.along(Tensor::argmax)?,
            "cumsum" => self.along(Tensor::cumsum)?,
            "silu" => self.unary(Tensor::silu),
            "gelu" => self.unary(Tensor::gelu),
            "exp" => self.unary(Tensor::exp),
            "tanh" => self.unary(Tensor::tanh),
            "transpose" => self.unary(|x| x.transpose(-1, -2)),
            "add" => self.binary(|a, b| a + b)?,
            "mul" => self.binary(|a, b| a * b)?,
            "swiglu" => self.binary(|a, b| a.silu() * b)?,
            "sort" => {
                let (a, axis) = (self.operand(), self.spec.number("axis", -1)?);
                // PyTorch gives the indices too.
                Arc::new(move |x| {
                    let order = a.of(x).argsort(axis);
                    vec![a.of(x).gather(axis, &order), order]
                })
            }
            "topk" => {
                let (a, axis, k) = (self.operand(), self.spec.number("axis", -1)?, self.spec.number("k", 1)?);
                Arc::new(move |x| <[Tensor; 2]>::from(a.of(x).top_k(axis, k)).into())
            }
            "rmsnorm" => {
                let (a, _) = (self.operand(), self.floats(&[width], false));
                single(move |x| a.of(x).rms_norm(&x[1], EPSILON))
            }
            "layernorm" => {
                let (a, ..) = (self.operand(), self.floats(&[width], false), self.floats(&[width], false));
                single(move |x| a.of(x).layer_norm(&x[1], &x[2], EPSILON))
            }
            "rope" => {
                let (a, rope) = (self.operand(), Rope::new(width, RopeOptions::default()));
                single(move |x| rope.forward(&a.of(x), 0))
            }
            "embedding" => {
                let [ids, rows, width] = self.spec.fixed("IDSxROWSxWIDTH")?;
                self.floats(&[rows, width], false);
                self.input(DType::U32, Values::Indices(rows), &[ids], false);
                single(|x| x[0].take(&x[1]))
            }
            "gather" => {
                let [rows, columns, taken] = self.spec.fixed("ROWSxCOLUMNSxTAKEN")?;
                self.floats(&[rows, columns], false);
                self.input(DType::U32, Values::Indices(columns), &[rows, taken], false);
                single(|x| x[0].gather(-1, &x[1]))
            }
            other => return Err(format!("there is no op `{other}`; `bench ops --help` lists them")),
        })
    }

    fn product(&mut self) -> Parsed<Build> {
        let flop = |sizes: &[usize]| Some(2.0 * sizes.iter().map(|&size| size as f64).product::<f64>());
        if self.spec.op == "linear" {
            let [m, n, k] = self.spec.fixed("MxNxK")?;
            (_, _, self.flop) = (self.floats(&[m, k], false), self.floats(&[n, k], false), flop(&[m, n, k]));
            return Ok(single(|x| x[0].linear(&x[1])));
        }
        let tiling = self.tiling()?;
        if self.spec.op == "mixed" {
            let [slices, groups, m, n, k] = self.spec.fixed("B1xB0xMxNxK")?;
            self.floats(&[slices, m, k], false);
            self.input(DType::BF16, self.values, &[groups, n, k], false);
            self.flop = flop(&[slices, m, n, k]);
            return Ok(single(move |x| x[0].mixed_matmul(&x[1], tiling)));
        }
        let (batch, &[m, n, k]) = self.spec.sizes.split_last_chunk().ok_or("matmul takes the sizes [Bx]MxNxK")?;
        let batch: Vec<_> = batch.iter().copied().filter(|&size| size != 1).collect();
        let layout = ["nn", "nt", "tn", "tt"].into_iter().find(|layout| self.spec.flag(layout)).unwrap_or("nn");
        let a = self.floats(&[&batch[..], &[m, k]].concat(), layout.starts_with('t'));
        let b = self.floats(&[&batch[..], &[k, n]].concat(), layout.ends_with('t'));
        self.flop = flop(&self.spec.sizes);
        Ok(single(move |x| a.of(x).matmul_with(&b.of(x), tiling)))
    }

    fn tiling(&mut self) -> Parsed<Tiling> {
        let engines = [Engine::Simd, Engine::Fma, Engine::Streaming, Engine::Mma, Engine::Wgmma];
        let named = |name| engines.into_iter().find(|&engine| engine_name(engine) == name);
        let engine = self.spec.text("engine").map(|name| named(name).ok_or(format!("there is no engine `{name}`")));
        let tile = self.spec.shape("tile")?.map(|tile| tile.try_into().map_err(|_| "a tile is ROWSxCOLUMNS"));
        Ok(Tiling { engine: engine.transpose()?, tile: tile.transpose()? })
    }

    fn attention(&mut self) -> Parsed<Build> {
        let [batch, heads, kv_heads, queries, keys, dim] = self.spec.fixed("BATCHxHEADSxKVHEADSxQUERIESxKEYSxDIM")?;
        let options = Attention { causal: self.spec.flag("causal"), ..Attention::default() };
        for (heads, length) in [(heads, queries), (kv_heads, keys), (kv_heads, keys)] {
            self.floats(&[batch, heads, length, dim], false);
        }
        let seen = keys as f64 - if options.causal { queries.min(keys) as f64 / 2.0 } else { 0.0 };
        self.flop = Some(4.0 * seen * [batch, heads, queries, dim].map(|size| size as f64).iter().product::<f64>());
        Ok(single(move |x| x[0].attention(&x[1], &x[2], &options)))
    }

    fn sample(&mut self) -> Parsed<Build> {
        let shape: [usize; 2] = self.spec.fixed("ROWSxVOCABULARY")?;
        let values = if matches!(self.values, Values::Uniform) { Values::Logits } else { self.values };
        self.input(self.spec.dtype, values, &shape, false);
        let sampling = Sampling {
            temperature: self.spec.number("temperature", 0.0)?,
            top_k: self.spec.number("top-k", 0)?,
            top_p: self.spec.number("top-p", 1.0)?,
            min_p: self.spec.number("min-p", 0.0)?,
            ..Sampling::default()
        };
        self.sampling = Some(sampling.clone());
        Ok(single(move |x| sampling.sample(&x[0])))
    }
}

pub fn engine_name(engine: Engine) -> String {
    format!("{engine:?}").to_lowercase()
}
