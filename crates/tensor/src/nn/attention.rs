//! Attention with its projections.

use tilewright_graph::{Result, ensure};

use super::{Linear, Weights};
use crate::{Attention, Rope, Tensor};

/// Projects `[batch, length, width]` to heads, attends, and projects back. Keys and values may have fewer heads than
/// queries: as many as their projections hold.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    /// To queries.
    pub q: Linear,
    /// To keys.
    pub k: Linear,
    /// To values.
    pub v: Linear,
    /// From the joined heads.
    pub o: Linear,
    /// The number of query heads.
    pub heads: usize,
    /// What turns queries and keys, if anything.
    pub rope: Option<Rope>,
}

/// The keys and values that one layer has seen.
///
/// It grows by copying, and each length has its own plan. [`Tensor::paged_attention`] does neither.
#[derive(Clone, Debug, Default)]
pub struct KvCache(Option<[Tensor; 2]>);

impl KvCache {
    /// How many positions it holds.
    pub fn positions(&self) -> usize {
        self.0.as_ref().and_then(|[keys, _]| keys.shape().get(2).copied()).unwrap_or(0)
    }

    /// What it holds. Evaluate these with each step's result, or the next step computes them again.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.iter().flatten()
    }
}

impl MultiHeadAttention {
    /// From `q_proj`, `k_proj`, `v_proj`, and `o_proj` or `out_proj`.
    pub fn load(weights: &Weights, heads: usize, rope: Option<Rope>) -> Result<MultiHeadAttention> {
        let output = if weights.at("out_proj").names().next().is_some() { "out_proj" } else { "o_proj" };
        let [q, k, v, o] = ["q_proj", "k_proj", "v_proj", output].map(|name| Linear::load(&weights.at(name)));
        let layer = MultiHeadAttention { q: q?, k: k?, v: v?, o: o?, heads, rope };
        layer.kv_heads().map(|_| layer)
    }

    /// Attention of a sequence to itself.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, options: &Attention) -> Tensor {
        self.attend(x, x, options, &mut KvCache::default())
    }

    /// Attention of `x` to the positions in `cache` and then those of `source`, which are added to it. `source` is `x`
    /// itself in a decoder, and an encoder's result in cross attention. After a mistake the cache is as it was.
    #[track_caller]
    pub fn attend(&self, x: &Tensor, source: &Tensor, options: &Attention, cache: &mut KvCache) -> Tensor {
        let kv_heads = match self.kv_heads() {
            Ok(kv_heads) => kv_heads,
            Err(error) => return Tensor::attempt(|| Err(error)),
        };
        if let Some(wrong) = [x, source].into_iter().find(|input| input.rank() != 3) {
            return wrong.refuse(format!("an attention layer takes [batch, length, width], not {wrong:?}"));
        }
        let mut q = split_heads(&self.q.forward(x), self.heads);
        let (mut k, mut v) =
            (split_heads(&self.k.forward(source), kv_heads), split_heads(&self.v.forward(source), kv_heads));
        if let Some(rope) = &self.rope {
            let rotation = |x: &Tensor| rope.rotation(&Rope::positions(x.shape()[1], cache.positions().into()));
            let turns = rotation(x);
            q = q.rope(&turns);
            k = k.rope(&if source.shape()[1] == x.shape()[1] { turns } else { rotation(source) });
        }
        if let Some([keys, values]) = &cache.0 {
            (k, v) = (Tensor::concat(&[keys, &k], 2), Tensor::concat(&[values, &v], 2));
        }
        let result = self.o.forward(&q.attention(&k, &v, options).transpose(1, 2).flatten(2, 3));
        if result.check().is_ok() {
            cache.0 = Some([k, v]);
        }
        result
    }

    fn kv_heads(&self) -> Result<usize> {
        [&self.q, &self.k].into_iter().try_for_each(|layer| layer.weight.check())?;
        let ([q, k], heads) = ([&self.q, &self.k].map(|layer| *layer.weight.shape().first().unwrap_or(&0)), self.heads);
        let fits = q > 0 && q.is_multiple_of(heads) && k.is_multiple_of(q / heads) && q.is_multiple_of(k);
        ensure!(fits, "projections to {q} query values and {k} key values do not divide into {heads} heads");
        Ok(k / (q / heads))
    }
}

/// From `[batch, length, heads * dim]` to `[batch, heads, length, dim]`.
#[track_caller]
fn split_heads(x: &Tensor, heads: usize) -> Tensor {
    x.unflatten(-1, [heads, x.shape().last().map_or(0, |width| width / heads)]).transpose(1, 2)
}
