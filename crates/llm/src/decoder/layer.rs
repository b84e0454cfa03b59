//! One layer: attention, then a feed-forward block, each added to the stream.

use tilewright_tensor::{Attention, DType, Pages, Rotation, Tensor};

use crate::{Activation, Config};

/// Up to this many rows, a product takes as long as reading its weights does.
const FEW_ROWS: usize = 4;

pub struct Layer {
    pub attention_norm: Norm,
    pub q: Linear,
    pub k: Linear,
    pub v: Linear,
    /// For queries and for keys.
    pub head_norms: Option<[Norm; 2]>,
    pub o: Linear,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
    /// For what attention gives, and what the feed-forward block does.
    pub result_norms: Option<[Norm; 2]>,
    pub window: Option<usize>,
}

pub enum FeedForward {
    Plain {
        gate: Option<Linear>,
        up: Linear,
        down: Linear,
    },
    /// The matrices are `[experts, outputs, inputs]`.
    Mixture {
        router: Tensor,
        gates: Tensor,
        ups: Tensor,
        downs: Tensor,
        chosen: usize,
        normalised: bool,
    },
}

pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Many rows are rounded to bf16, the weight's type, which matrix units multiply three times as fast as f32.
    pub takes_bf16: bool,
}

/// With a bias it is a layer norm, and without one an RMS norm.
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
}

impl Linear {
    /// Its input in the type that it is multiplied in. Projections that share an input must share this too.
    fn narrow(&self, x: &Tensor) -> Tensor {
        if self.takes_bf16 && x.shape().first().is_some_and(|&rows| rows > FEW_ROWS) {
            x.cast(DType::BF16)
        } else {
            x.clone()
        }
    }

    fn apply(&self, x: &Tensor) -> Tensor {
        self.bias.iter().fold(x.linear(&self.weight).cast(DType::F32), |y, bias| y + bias)
    }

    fn project(&self, x: &Tensor) -> Tensor {
        self.apply(&self.narrow(x))
    }
}

impl Norm {
    pub fn apply(&self, x: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => x.layer_norm(&self.weight, bias, self.epsilon),
            None => x.rms_norm(&self.weight, self.epsilon),
        }
    }
}

impl Layer {
    /// Every token's key and value are stored, but only the `wanted` tokens, if given, go on from there.
    pub fn apply(
        &self,
        config: &Config,
        (x, wanted): (Tensor, Option<&Tensor>),
        rotation: Option<&Rotation>,
        pages: &Pages,
        pool: &Tensor,
    ) -> Tensor {
        let result = |which: usize, y: Tensor| self.result_norms.iter().fold(y, |y, norms| norms[which].apply(&y));
        let kept = |x: Tensor| wanted.iter().fold(x, |x, wanted| x.take(wanted));
        let mixed = self.attend(config, &self.attention_norm.apply(&x), rotation, pages, pool);
        let x = kept(x) + result(0, self.o.apply(&kept(mixed)));
        &x + result(1, self.feed_forward.apply(&self.feed_forward_norm.apply(&x), config.activation))
    }

    fn attend(&self, config: &Config, x: &Tensor, rotation: Option<&Rotation>, pages: &Pages, pool: &Tensor) -> Tensor {
        let (count, &Config { heads, kv_heads, head_dim, .. }) = (pages.positions.count(), config);
        let x = &self.q.narrow(x);
        let mut q = self.q.apply(x).reshape([count, heads, head_dim]);
        let mut k = self.k.apply(x).reshape([count, kv_heads, head_dim]);
        let v = self.v.apply(x).reshape([count, kv_heads, head_dim]);
        if let Some([q_norm, k_norm]) = &self.head_norms {
            (q, k) = (q_norm.apply(&q), k_norm.apply(&k));
        }
        if let Some(rotation) = rotation {
            (q, k) = (q.rope(rotation), k.rope(rotation));
        }
        let (scale, soft_cap) = (Some(config.attention_scale), config.attention_cap);
        let options = Attention { scale, soft_cap, window: self.window, ..Attention::causal() };
        // Attention gives the type of its queries.
        self.o.narrow(&q).paged_attention_with(&k, &v, pool, pages, &options).reshape([count, heads * head_dim])
    }
}

impl FeedForward {
    fn apply(&self, x: &Tensor, activation: Activation) -> Tensor {
        let activate = |x: Tensor| match activation {
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
        };
        match self {
            FeedForward::Plain { gate: Some(gate), up, down } => {
                let x = &up.narrow(x);
                down.project(&(activate(gate.apply(x)) * up.apply(x)))
            }
            FeedForward::Plain { gate: None, up, down } => down.project(&activate(up.project(x))),
            FeedForward::Mixture { router, gates, ups, downs, chosen, normalised } => {
                let scores = x.linear(router);
                let (best, choices) = if *normalised { scores } else { scores.softmax(-1) }.top_k(-1, *chosen);
                let (shares, x) = (if *normalised { best.softmax(-1) } else { best }, x.unsqueeze(1));
                let inner = activate(x.linear_experts(gates, &choices)) * x.linear_experts(ups, &choices);
                (inner.linear_experts(downs, &choices) * shares.unsqueeze(-1)).sum(1)
            }
        }
    }
}
