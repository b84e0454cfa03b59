//! Attention. No device stores the matrix of scores.

use tilewright_graph::{DType, Op, Scoring};

use crate::Tensor;

/// How [`Tensor::attention`] scores keys. The default scales by one over the root of the head size and hides nothing.
#[derive(Clone, Debug, Default)]
pub struct Attention {
    /// What the products of queries and keys are multiplied by.
    pub scale: Option<f32>,
    /// A query sees no key past its own position. The last query's position is that of the last key, as in decoding.
    pub causal: bool,
    /// A query sees only keys that are fewer than this many positions away.
    pub window: Option<usize>,
    /// `c`, to turn each scaled product `s` into `c * tanh(s / c)`.
    pub soft_cap: Option<f32>,
    /// Broadcast to `[batch, heads, queries, keys]`: bool, true where a key is seen, or floats to add to the scores.
    pub mask: Option<Tensor>,
}

impl Attention {
    /// The default, but causal.
    pub fn causal() -> Attention {
        Attention { causal: true, ..Attention::default() }
    }

    fn scoring(&self, dim: usize) -> Result<Scoring, String> {
        if let Some(cap) = self.soft_cap.filter(|cap| !(cap.is_finite() && *cap > 0.0)) {
            return Err(format!("attention's soft cap must be a positive number, not {cap}"));
        }
        Ok(Scoring {
            scale_bits: self.scale.unwrap_or((dim as f32).sqrt().recip()).to_bits(),
            soft_cap_bits: self.soft_cap.map(f32::to_bits),
            causal: self.causal,
            window: self.window,
        })
    }
}

/// Where tokens stand in a paged cache. All three tensors are u32.
#[derive(Clone, Debug)]
pub struct Pages {
    /// `[sequences, pages]`: each sequence's pages in the pool, in order.
    pub tables: Tensor,
    /// `[tokens]`: each token's row of `tables`. A row that does not exist marks padding, which gives zeros.
    pub sequences: Tensor,
    /// `[tokens]`: each token's position in its sequence.
    pub positions: Tensor,
}

impl Tensor {
    /// Attention of these queries, `[batch, heads, queries, dim]`, over `keys [batch, kv heads, keys, dim]` and `values
    /// [batch, kv heads, keys, value dim]`. Consecutive heads share a kv head. A query that sees no key gives zeros.
    ///
    /// ```
    /// use tilewright_tensor::{Attention, Tensor};
    ///
    /// let (q, v) = (Tensor::uniform([1, 1, 2, 8], 1), Tensor::from_vec(vec![3f32, 5.0], [1, 1, 2, 1]));
    /// let out = q.attention(&(&q * 0.0), &v, &Attention::causal());
    /// assert_eq!(out.to_vec::<f32>()?, [3.0, 4.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn attention(&self, keys: &Tensor, values: &Tensor, options: &Attention) -> Tensor {
        let (&[batch, heads, queries, dim], &[_, _, len, _]) = (self.shape(), keys.shape()) else {
            let wrong = if self.shape().len() == 4 { keys } else { self };
            return wrong.refuse(format!("attention takes [batch, heads, length, dim], not {wrong:?}"));
        };
        let scoring = match options.scoring(dim) {
            Ok(scoring) => scoring,
            Err(why) => return self.refuse(why),
        };
        let dtype = self.dtype().promote(keys.dtype()).promote(values.dtype());
        let [q, k, v] = [self, keys, values].map(|x| x.cast(dtype));
        let Some(mask) = &options.mask else { return Tensor::apply(Op::Attention(scoring), &[&q, &k, &v]) };
        let added = match mask.dtype() {
            DType::Bool => {
                mask.select(&Tensor::full(DType::F32, [], 0.0), &Tensor::full(DType::F32, [], f64::NEG_INFINITY))
            }
            dtype if dtype.is_float() => mask.cast(DType::F32),
            _ => mask.refuse(format!("attention's mask must be bool or floats, not {mask:?}")),
        };
        Tensor::apply(Op::Attention(scoring), &[&q, &k, &v, &added.broadcast([batch, heads, queries, len])])
    }

    /// Causal attention of these queries, `[tokens, heads, dim]`, over a paged cache.
    ///
    /// `keys` and `values`, `[tokens, kv heads, dim]`, are first stored at their tokens' places in `pool`, which is
    /// [`crate::Device::state`] of shape `[pages, 2, kv heads, page size, dim]`. Scores are multiplied by `scale`.
    #[track_caller]
    pub fn paged_attention(&self, keys: &Tensor, values: &Tensor, pool: &Tensor, pages: &Pages, scale: f32) -> Tensor {
        self.paged_attention_with(keys, values, pool, pages, &Attention { scale: Some(scale), ..Attention::causal() })
    }

    /// The same with a window or a soft cap. The options must be causal and have no mask. Pages that lie wholly before
    /// a token's window are not read, so their entries in the tables may be anything.
    #[track_caller]
    pub fn paged_attention_with(
        &self,
        keys: &Tensor,
        values: &Tensor,
        pool: &Tensor,
        pages: &Pages,
        options: &Attention,
    ) -> Tensor {
        let Pages { tables, sequences, positions } = pages;
        match options.scoring(self.shape().last().copied().unwrap_or(1)) {
            _ if options.mask.is_some() => self.refuse("paged attention takes no mask".into()),
            Ok(scoring) => {
                Tensor::apply(Op::PagedAttention(scoring), &[self, keys, values, pool, tables, sequences, positions])
            }
            Err(why) => self.refuse(why),
        }
    }
}
