//! Attention and rotary positions.

use tilewright_tensor::{Attention, DType, Keep, Result, Tensor, ensure};

use super::Class::{Norm, Plain};
use super::norm::softmax;
use super::{Operator, along, many, one, plus};
use crate::array::{Origin, position, size};
use crate::call::{Call, dims, wide};

/// The widest head that the fused kernels take.
const MAX_FUSED_HEAD: usize = 512;

pub const OPERATORS: &[Operator] = &[
    many("Attention", 3, standard).is(Norm),
    one("tilewright.Attention", 3, recovered).is(Norm),
    one("RotaryEmbedding", 3, |c| {
        let rows = |table: &Tensor| c.optional(3).map_or(table.clone(), |positions| table.take(positions));
        rotary(c, &rows(&c[1]), &rows(&c[2]))
    })
    .is(Plain),
];

/// `[batch, length, heads * dim]` as `[batch, heads, length, dim]`; a tensor of four axes is that already.
pub fn split_heads(x: &Tensor, heads: impl FnOnce() -> Result<usize>) -> Result<Tensor> {
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let ([batch, length, width], heads) = (dims(x)?, heads()?);
    ensure!(heads > 0 && width % heads == 0, "{x:?} does not hold {heads} heads");
    Ok(x.reshape([batch, length, heads, width / heads]).transpose(1, 2))
}

pub fn join_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten(2, 3)
}

/// A mask that is added to the scores, and hides all that one or the other hides.
pub fn hide(mask: Option<Tensor>, is_seen: &Tensor) -> Option<Tensor> {
    Some(is_seen.select(mask.unwrap_or_else(|| Tensor::zeros(DType::F32, [])), f64::NEG_INFINITY))
}

/// The products, the same after the soft cap, those with the mask, and their softmax. A row that is all hidden is zeros.
fn stages(q: &Tensor, k: &Tensor, options: &Attention) -> Result<[Tensor; 4]> {
    let ([_, heads, _, dim], [_, key_heads, ..]) = (dims(q)?, dims::<4>(k)?);
    let keys = wide(k).repeat(1, heads / key_heads.max(1)).transpose(2, 3);
    let products = wide(q).matmul(&keys) * options.scale.map_or((dim as f64).sqrt().recip(), f64::from);
    let capped = options.soft_cap.map_or(products.clone(), |cap| (&products / cap).tanh() * cap);
    let masked = plus(capped.clone(), options.mask.as_ref());
    let shares = masked.max(Keep(-1)).equals(f64::NEG_INFINITY).select(0, masked.softmax(-1));
    Ok([products, capped, masked, shares])
}

fn can_fuse(q: &Tensor, v: &Tensor) -> bool {
    let is_narrow = |x: &Tensor| x.shape().last().is_some_and(|dim| (1..=MAX_FUSED_HEAD).contains(dim));
    q.dtype().computed() == DType::F32 && is_narrow(q) && is_narrow(v)
}

/// Attention in any type and for heads of any size. Its mask, if any, is of floats.
pub fn attend(q: &Tensor, k: &Tensor, v: &Tensor, options: &Attention) -> Result<Tensor> {
    if can_fuse(q, v) {
        return Ok(q.attention(k, v, options));
    }
    let ([_, _, queries, _], [_, key_heads, keys, _]) = (dims(q)?, dims(v)?);
    let is_seen = distances(queries, keys, &Tensor::scalar(keys as i32 - queries as i32)).ge(0);
    let mask = if options.causal { hide(options.mask.clone(), &is_seen) } else { options.mask.clone() };
    let [.., shares] = stages(q, k, &Attention { mask, ..options.clone() })?;
    Ok(shares.matmul(&wide(v).repeat(1, q.shape()[1] / key_heads.max(1))).cast(q.dtype()))
}

/// `[batch or 1, 1, queries, keys]`: how far each key is behind each query, when the first query is at `offsets`.
pub fn distances(queries: usize, keys: usize, offsets: &Tensor) -> Tensor {
    let steps = |count| Tensor::arange(count).cast(DType::I32);
    along(offsets, 0, 4).cast(DType::I32) + steps(queries).unsqueeze(1) - steps(keys)
}

/// Keys or values after those of earlier calls.
pub fn after(past: Option<&Tensor>, new: Tensor) -> Tensor {
    past.map_or(new.clone(), |past| super::shape::concat(&[past, &new], 2))
}

/// The options that all of these operators spell alike.
pub fn scoring(c: &Call) -> Attention {
    let given = |name| c.float_list(name).first().copied().filter(|&value| value != 0.0);
    Attention { scale: given("scale"), soft_cap: given("softcap").filter(|&cap| cap > 0.0), ..Attention::default() }
}

fn standard(c: &Call) -> Result<Vec<Tensor>> {
    let q = split_heads(&c[0], || c.count("q_num_heads"))?;
    let k = after(c.optional(4), split_heads(&c[1], || c.count("kv_num_heads"))?);
    let v = after(c.optional(5), split_heads(&c[2], || c.count("kv_num_heads"))?);
    let ([_, _, queries, _], [_, _, keys, _]) = (dims(&q)?, dims(&k)?);
    let (mut options, lengths) = (scoring(c), c.optional(6));
    if let Some(given) = c.optional(3) {
        let added = if given.dtype() == DType::Bool { given.select(0f32, f32::NEG_INFINITY) } else { wide(given) };
        let missing = added.shape().last().map_or(0, |&have| keys.saturating_sub(have));
        options.mask = Some(if missing > 0 { added.pad(-1, [0, missing], f64::NEG_INFINITY) } else { added });
    }
    let past = c.optional(4).map_or(Ok(0), |past| dims::<4>(past).map(|shape| shape[2]))?;
    let behind = distances(queries, keys, &lengths.map_or(Tensor::scalar(past as i32), |lengths| lengths - queries));
    options.causal = c.flag("is_causal") && lengths.is_none() && past + queries == keys && !c.has_output(3);
    let reach = |name| Some(c.int(name, -1)).filter(|&reach| reach >= 0);
    let limits = [
        (c.flag("is_causal") && !options.causal).then(|| behind.ge(0)),
        reach("left_window_size").map(|reach| behind.le(reach)),
        reach("right_window_size").map(|reach| behind.ge(-reach)),
        lengths.map(|lengths| Tensor::arange(keys).lt(along(lengths, 0, 4))),
    ];
    options.mask = limits.iter().flatten().fold(options.mask, hide);

    let y = attend(&q, &k, &v, &options)?.cast(q.dtype());
    let mut outputs = vec![if c[0].rank() == 3 { join_heads(&y) } else { y }, k, v];
    if c.has_output(3) {
        let stage = position(c.int("qk_matmul_output_mode", 0), 4)?;
        outputs.push(stages(&q, &outputs[1], &options)?[stage].cast(q.dtype()));
    }
    Ok(outputs)
}

/// `softmax((q * a) @ (k * b) * times / over + mask) @ v`, with the attributes of the softmax.
fn recovered(c: &Call) -> Result<Tensor> {
    let (q, k, v, mask, rank) = (&c[0], &c[1], &c[2], c.optional(3), c[0].rank());
    let number = |index| match c.array(index) {
        Some(array) => array.known_number().filter(|_| array.origin < Origin::Data && array.tensor.rank() <= rank),
        None => Some(1.0),
    };
    let scale = [4, 5, 6].map(number).into_iter().product::<Option<f64>>().zip(number(7)).map(|(a, b)| (a / b) as f32);
    let fits = (3..=4).contains(&rank)
        && [k, v].iter().all(|x| x.rank() == rank && x.shape()[..rank - 2] == q.shape()[..rank - 2])
        && position(c.int("axis", if c.opset < 13 { 1 } else { -1 }), rank)? == rank - 1
        && q.count() > 0
        && can_fuse(q, v)
        && mask.is_none_or(|mask| {
            mask.broadcast([&q.shape()[..rank - 1], &k.shape()[rank - 1..]].concat()).check().is_ok()
        });
    if let Some(scale) = scale.filter(|scale| fits && scale.is_normal() && *scale > 0.0) {
        let heads = |x: &Tensor| if rank == 3 { x.unsqueeze(0) } else { x.clone() };
        let options = Attention { scale: Some(scale), mask: mask.cloned(), ..Attention::default() };
        let y = heads(q).attention(&heads(k).transpose(2, 3), &heads(v), &options).cast(v.dtype());
        return Ok(if rank == 3 { y.squeeze(0) } else { y });
    }
    let times = |x: Tensor, index| c.optional(index).map_or(x.clone(), |factor| x * factor);
    let scores = times(times(wide(q), 4).matmul(&times(wide(k), 5)), 6);
    let scores = plus(c.optional(7).map_or(scores.clone(), |divisor| scores / divisor), mask);
    let shares = softmax(c, &scores, Tensor::softmax)?;
    let shares = if c.flag("zero_nan") { shares.is_nan().select(0, &shares) } else { shares };
    Ok(shares.matmul(&wide(v)).cast(v.dtype()))
}

/// Turns the first values of each head of `[batch, heads, length, dim]` by angles `[batch, length, pairs]`.
pub fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, is_interleaved: bool) -> Result<Tensor> {
    let ([.., dim], [.., pairs]) = (dims::<4>(x)?, dims::<3>(cos)?);
    ensure!(2 * pairs <= dim, "heads of {dim} values cannot be turned by {pairs} angles");
    let (turned, cos, sin) = (wide(x).slice(3, ..2 * pairs), cos.unsqueeze(1), sin.unsqueeze(1));
    let (shape, axis) = if is_interleaved { ([pairs, 2], 4) } else { ([2, pairs], 3) };
    let [a, b] = [0, 1].map(|half| turned.unflatten(3, shape).slice(axis, half));
    let y = Tensor::stack(&[&a * &cos - &b * &sin, a * sin + b * cos], axis).flatten(3, 4).cast(x.dtype());
    Ok(if 2 * pairs < dim { Tensor::concat(&[y, x.slice(3, 2 * pairs..)], 3) } else { y })
}

/// Turns a node's first input, which has three axes or four.
pub fn rotary(c: &Call, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let ([.., pairs], width) = (dims::<3>(cos)?, c[0].shape().last().copied().unwrap_or(0));
    let heads = || if c.flag("num_heads") { c.count("num_heads") } else { Ok(width / (2 * pairs).max(1)) };
    let pairs = if c.flag("rotary_embedding_dim") { size(c.int("rotary_embedding_dim", 0))? / 2 } else { pairs };
    let y = rotate(&split_heads(&c[0], heads)?, &cos.slice(2, ..pairs), &sin.slice(2, ..pairs), c.flag("interleaved"))?;
    Ok(if c[0].rank() == 3 { join_heads(&y) } else { y })
}
