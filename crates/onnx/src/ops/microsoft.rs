//! The transformer layers that ONNX Runtime's optimiser and model builder put into files.

use tilewright_tensor::{Attention, DType, Result, Tensor, ensure};

use super::Class::{Norm, Plain};
use super::attention::{after, attend, distances, hide, join_heads, rotary, rotate, scoring, split_heads};
use super::norm::normalize;
use super::{Operator, along, many, one, plus};
use crate::array::{size, sizes};
use crate::call::{Call, dims, wide};
use crate::graph::Node;
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.SkipLayerNormalization", 3, |c| skip_norm(c, true)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", 3, |c| skip_norm(c, false)),
    many("com.microsoft.EmbedLayerNormalization", 1, embed_norm),
    many("com.microsoft.Attention", 2, projected).refusing(|node| {
        (node.flag("do_rotary") || node.flag("past_present_share_buffer")).then_some("rotation or a shared cache")
    }),
    many("com.microsoft.MultiHeadAttention", 1, multi_head)
        .is(Norm)
        .refusing(|node| (has_inputs_from(node, 8) || node.has_output(3)).then_some("a shared cache or its scores")),
    many("com.microsoft.GroupQueryAttention", 1, grouped).is(Norm).reading(&[6]).refusing(|node| {
        let is_special = has_inputs_from(node, 11) || node.int("smooth_softmax", 0) > 0 || node.has_output(3);
        is_special.then_some("sinks, a smooth softmax, norms, a quantised cache or its scores")
    }),
    one("com.microsoft.RotaryEmbedding", 4, |c| {
        let length = c[0].shape().iter().rev().nth(1).copied().unwrap_or(0);
        let positions = if c[1].count() == 1 { along(&c[1], 0, 2) + Tensor::arange(length) } else { c[1].clone() };
        rotary(c, &c[2].take(&positions), &c[3].take(&positions))
    })
    .is(Plain)
    .refusing(|node| node.flag("is_packed_batching").then_some("packed batches")),
];

fn has_inputs_from(node: &Node, first: usize) -> bool {
    node.inputs.iter().skip(first).any(Option::is_some)
}

fn rows_norm(c: &Call, x: &Tensor, is_centered: bool, affine: [Option<&Tensor>; 2]) -> Tensor {
    normalize(x, &[x.rank().saturating_sub(1)], is_centered, affine, c.float("epsilon", 1e-12))
}

fn skip_norm(c: &Call, is_centered: bool) -> Result<Vec<Tensor>> {
    let (shift, bias) = if is_centered { (c.optional(3), c.optional(4)) } else { (None, c.optional(3)) };
    let sum = plus(c[0].clone(), bias) + &c[1];
    let (x, rows) = (wide(&sum), tilewright_tensor::Keep(-1));
    let spread = if is_centered { x.var(rows, 0) } else { x.square().mean(rows) };
    let inverse = (spread + c.float("epsilon", 1e-12)).rsqrt();
    Ok(vec![rows_norm(c, &sum, is_centered, [c.optional(2), shift]), x.mean(rows), inverse, sum])
}

fn embed_norm(c: &Call) -> Result<Vec<Tensor>> {
    let (Some(words), Some(places)) = (c.optional(2), c.optional(3)) else { return Err(invalid!("it lacks a table")) };
    let [batch, length] = dims(&c[0])?;
    let places = c.optional(8).map_or(places.at(..length), |positions| places.take(positions));
    let segments = c.optional(4).zip(c.optional(1)).map(|(table, ids)| table.take(ids));
    let sum = plus(words.take(&c[0]) + places, segments.as_ref());
    let lengths = c.optional(7).map_or(Tensor::zeros(DType::I32, [batch]), |mask| mask.equals(1).sum(-1));
    Ok(vec![rows_norm(c, &sum, true, [c.optional(5), c.optional(6)]), lengths, sum])
}

/// Attention with a mask of lengths, of ends and then starts, or of flags, which lowers the scores of what it hides.
fn masked(c: &Call, [q, k, v]: [&Tensor; 3], mask: Option<&Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
    let ([batch, _, queries, _], [_, _, keys, _]) = (dims(q)?, dims(k)?);
    let (steps, each) = (Tensor::arange(keys), |x: Tensor| along(&x, 0, 4));
    let is_seen = |mask: &Tensor| match *mask.shape() {
        [count] if count == batch => Ok(steps.lt(each(mask.clone()))),
        [count] if count == 2 * batch => Ok(steps.lt(each(mask.at(..batch))) & steps.ge(each(mask.at(batch..)))),
        [rows, columns] => Ok(mask.reshape([rows, 1, 1, columns]).gt(0)),
        [_, _, _] => Ok(mask.unsqueeze(1).gt(0)),
        _ => Err(invalid!("the mask {mask:?} has a layout that is not supported")),
    };
    let lowered = mask.map(is_seen).transpose()?.map(|is| is.select(0f32, c.float("mask_filter_value", -10000.0)));
    let mask = lowered.map(|lowered| plus(lowered, bias)).or(bias.cloned());
    let causal = c.flag("unidirectional") && queries > 1;
    Ok(join_heads(&attend(q, k, v, &Attention { mask, causal, ..scoring(c) })?))
}

fn projected(c: &Call) -> Result<Vec<Tensor>> {
    let (all, [_, width]) = (plus(c[0].matmul(&c[1]), c.optional(2)), dims(&c[1])?);
    let widths = c.list("qkv_hidden_sizes").map_or(Ok(vec![width / 3; 3]), sizes)?;
    let widths = widths.try_into().map_err(|_| invalid!("it needs three hidden sizes"))?;
    let [q, k, v] = all.split(-1, widths).map(|x| split_heads(&x, || c.count("num_heads")));
    let past = |index: usize| c.optional(4).map(|past| past.at(index));
    let (k, v) = (after(past(0).as_ref(), k?), after(past(1).as_ref(), v?));
    let y = masked(c, [&q?, &k, &v], c.optional(3), c.optional(5))?;
    Ok(if c.has_output(1) { vec![y, Tensor::stack(&[k, v], 0)] } else { vec![y] })
}

fn multi_head(c: &Call) -> Result<Vec<Tensor>> {
    let unpacked = |packed: &Tensor, index: usize| packed.slice(3, index).flatten(2, 3);
    let mut parts = match (c.optional(1), c.optional(2)) {
        (Some(k), Some(v)) => [c[0].clone(), k.clone(), v.clone()],
        (Some(both), None) => [c[0].clone(), unpacked(both, 0), unpacked(both, 1)],
        _ => [0, 1, 2].map(|index| unpacked(&c[0], index)),
    };
    if let Some(bias) = c.optional(3) {
        let [.., width] = dims::<3>(&parts[0])?;
        let biases = bias.split(0, [width, width, bias.count().saturating_sub(2 * width)]);
        for (part, bias) in parts.iter_mut().zip(biases).filter(|(part, _)| part.rank() == 3) {
            *part = (&*part + bias).cast(part.dtype());
        }
    }
    let [q, k, v] = parts.map(|x| split_heads(&x, || c.count("num_heads")));
    let (k, v) = (after(c.optional(6), k?), after(c.optional(7), v?));
    Ok(vec![masked(c, [&q?, &k, &v], c.optional(4), c.optional(5))?, k, v])
}

/// Each sequence's new keys and values go into its cache after those that it already has.
fn grouped(c: &Call) -> Result<Vec<Tensor>> {
    let (heads, key_heads) = (c.count("num_heads")?, c.count("kv_num_heads")?);
    let [mut q, mut k, v] = match c.optional(1).zip(c.optional(2)) {
        Some((k, v)) => {
            [split_heads(&c[0], || Ok(heads))?, split_heads(k, || Ok(key_heads))?, split_heads(v, || Ok(key_heads))?]
        }
        None => split_heads(&c[0], || Ok(heads + 2 * key_heads))?.split(1, [heads, key_heads, key_heads]),
    };
    let (Some(lasts), Some(total)) = (c.optional(5), c.scalar(6)?) else {
        return Err(invalid!("it lacks its lengths"));
    };
    let ([batch, _, queries, dim], total, lasts) = (dims(&q)?, size(total)?, along(lasts, 0, 2));
    ensure!(total >= queries, "its total length of {total} is less than its {queries} new tokens");
    let starts = if total == queries { lasts.full_like(0) } else { &lasts + 1 - queries };
    let places = &starts + Tensor::arange(queries).cast(DType::I32);
    if c.flag("do_rotary") {
        let (Some(cos), Some(sin)) = (c.optional(7), c.optional(8)) else {
            return Err(invalid!("it lacks its angles"));
        };
        let positions = c.optional(9).unwrap_or(&places);
        let turn = |x| rotate(x, &cos.take(positions), &sin.take(positions), c.flag("rotary_interleaved"));
        (q, k) = (turn(&q)?, turn(&k)?);
    }
    let keys = total.max(c.optional(3).map_or(Ok(0), |past| dims::<4>(past).map(|shape| shape[2]))?);
    let cached = |index, new: Tensor| {
        let past = c.optional(index).cloned().unwrap_or(Tensor::zeros(new.dtype(), [batch, key_heads, 0, dim]));
        let room = past.pad(2, [0, keys.saturating_sub(dims::<4>(&past)?[2])], 0);
        Result::<_>::Ok(room.scatter(2, &places.reshape([batch, 1, queries, 1]), new))
    };
    let (k, v, behind) = (cached(3, k)?, cached(4, v)?, distances(queries, keys, &starts));
    let window = Some(c.int("local_window_size", -1)).filter(|&window| window > 0).unwrap_or(i64::MAX);
    let bias = c.optional(10).map(|bias| bias.pad(-1, [0, keys - total], 0));
    let options = Attention { mask: hide(bias, &(behind.ge(0) & behind.lt(window))), ..scoring(c) };
    Ok(vec![join_heads(&attend(&q, &k, &v, &options)?).cast(q.dtype()), k, v])
}
