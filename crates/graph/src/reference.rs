//! Evaluates a graph node by node in f64, as plainly as possible: the oracle for every back end.
//!
//! Results in f16 or bf16 are rounded to their type, since that rounding is part of what a graph means. Results in
//! f32 are not. Integers are exact: between nodes, an f64 holds the bits of a 64-bit integer and not its value. Only
//! inputs and outputs beyond 2⁵³ are rounded.

use crate::window::pixels;
use crate::{
    BinaryOp, DType, Graph, Op, PoolShape, ReduceOp, Result, RowFunction, Scoring, Type, UnaryOp, View, ensure,
};

/// The outputs' elements, given the inputs'. State among the inputs is updated in place.
pub fn evaluate(graph: &Graph, inputs: &mut [Vec<f64>]) -> Result<Vec<Vec<f64>>> {
    let nodes = graph.nodes();
    let input_ids: Vec<usize> = (0..nodes.len()).filter(|&id| matches!(nodes[id].op, Op::Input(..))).collect();
    let fits = input_ids.iter().map(|&id| nodes[id].ty.count()).eq(inputs.iter().map(Vec::len));
    ensure!(fits, "the inputs do not have the graph's sizes");
    let input_index = |id| input_ids.partition_point(|&input| input < id);

    let mut values: Vec<Vec<f64>> = Vec::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        let x: Vec<&[f64]> = node.operands.iter().map(|&id| &values[id][..]).collect();
        let types: Vec<&Type> = node.operands.iter().map(|&id| &nodes[id].ty).collect();
        let mut result = match node.op {
            Op::Input(..) => {
                inputs[input_index(id)].iter().map(|&value| cast(DType::F64, node.ty.dtype(), value)).collect()
            }
            Op::PagedAttention(scoring) => {
                paged_attention(&scoring, &x, &types, &mut inputs[input_index(node.operands[3])])?
            }
            _ if node.ty.count() == 0 => Vec::new(),
            Op::Rows(function) => {
                let width = node.ty.shape()[node.ty.shape().len() - 1];
                let row = |start: usize| {
                    row_function(
                        function,
                        &x.iter().map(|values| &values[start % values.len()..][..width]).collect::<Vec<_>>(),
                    )
                };
                (0..node.ty.count()).step_by(width).flat_map(row).collect()
            }
            Op::Linear(packing) => {
                crate::linear::evaluate(packing, &x, &types, node.ty.shape()[node.ty.shape().len() - 1])
            }
            Op::Custom(ref custom, which) => {
                let recast = |values: &[f64], from, to| values.iter().map(|&value| cast(from, to, value)).collect();
                let operands = x.iter().zip(&types).map(|(x, ty)| recast(x, ty.dtype(), DType::F64));
                let results = custom.routine().evaluate(&Vec::from_iter(operands), &types)?;
                recast(&results[which], DType::F64, node.ty.dtype())
            }
            Op::Scan(op) => scan(op, types[0], x[0]),
            Op::Scatter(join) => scatter(join, &x, &types),
            Op::ArgSort(keep) => x[0].chunks(types[0].shape()[1]).flat_map(|keys| smallest(keep, keys)).collect(),
            Op::Attention(scoring) => attention(&scoring, &x, &types),
            _ => (0..node.ty.count()).map(|i| element(&node.op, &x, &types, node.ty.shape(), i)).collect(),
        };
        result.iter_mut().for_each(|value| *value = rounded(node.ty.dtype(), *value));
        values.push(result);
    }
    let output = |&id: &usize| values[id].iter().map(|&held| cast(nodes[id].ty.dtype(), DType::F64, held)).collect();
    Ok(graph.outputs().iter().map(output).collect())
}

fn is_held_as_bits(dtype: DType) -> bool {
    matches!(dtype, DType::U64 | DType::I64)
}

fn word(dtype: DType, held: f64) -> u64 {
    if is_held_as_bits(dtype) { held.to_bits() } else { dtype.word(held) }
}

fn held(dtype: DType, word: u64) -> f64 {
    if is_held_as_bits(dtype) { f64::from_bits(word) } else { dtype.value(word) }
}

fn rounded(dtype: DType, value: f64) -> f64 {
    if dtype == DType::F32 { value } else { held(dtype, word(dtype, value)) }
}

fn exact(dtype: DType, held: f64) -> i128 {
    match dtype {
        DType::U64 => held.to_bits().into(),
        DType::I64 => (held.to_bits() as i64).into(),
        _ => held as i128,
    }
}

/// A conversion, but for the rounding that every result gets.
fn cast(from: DType, to: DType, value: f64) -> f64 {
    match (from.is_integer(), to.is_integer()) {
        (true, true) => wrapped(to, exact(from, value)),
        (true, false) => exact(from, value) as f64,
        (false, true) => held(to, to.word(value)),
        (false, false) => value,
    }
}

/// An exact integer, wrapped into a type.
fn wrapped(dtype: DType, exact: i128) -> f64 {
    if is_held_as_bits(dtype) {
        return held(dtype, exact as u64);
    }
    let spare = 128 - 8 * dtype.size() as u32;
    if dtype.is_signed() { (exact << spare >> spare) as f64 } else { ((exact as u128) << spare >> spare) as f64 }
}

/// Element `i` of the result, whose shape is `shape`.
fn element(op: &Op, x: &[&[f64]], types: &[&Type], shape: &[usize], i: usize) -> f64 {
    let (source, dtype) = (|| View::dense(types[0].shape()), types.first().map_or(DType::F64, |ty| ty.dtype()));
    let width = types.first().and_then(|ty| ty.shape().last()).copied().unwrap_or(1);
    let row = |operand: usize, row: usize| &x[operand][row * width..][..width];
    // The coordinates of `i` before, along and after an axis, and the elements after it.
    let around = |axis: usize| {
        let inner: usize = shape[axis + 1..].iter().product();
        (i / inner / shape[axis], i / inner % shape[axis], i % inner, inner)
    };
    match op {
        Op::Const(dtype, word) => held(*dtype, *word),
        Op::Iota(_) => i as f64,
        Op::Unary(op) => unary(*op, x[0][i]),
        Op::Binary(op) => binary(*op, dtype, x[0][i], x[1][i]),
        Op::Select => x[if x[0][i] != 0.0 { 1 } else { 2 }][i],
        Op::Cast(to) => cast(dtype, *to, x[0][i]),
        Op::Reshape(_) => x[0][i],
        Op::Bitcast(to) => held(*to, word(dtype, x[0][i])),
        Op::Permute(order) => {
            let strides = order.iter().map(|&axis| source().strides[axis]).collect();
            x[0][View { offset: 0, strides }.position(shape, i)]
        }
        Op::Broadcast(_) => x[0][source().with_rank(shape.len()).position(shape, i)],
        &Op::Slice { axis, start, step, .. } => {
            let (outer, along, inner, len) = around(axis);
            x[0][(outer * types[0].shape()[axis] + start + along * step) * len + inner]
        }
        &Op::Concat(axis) => {
            let ((outer, mut along, inner, len), mut part) = (around(axis), 0);
            while along >= types[part].shape()[axis] {
                (along, part) = (along - types[part].shape()[axis], part + 1);
            }
            x[part][(outer * types[part].shape()[axis] + along) * len + inner]
        }
        Op::Reduce(op) => fold(*op, dtype, row(0, i)),
        Op::ArgReduce(op) => position_of(*op, dtype, row(0, i)) as f64,
        &Op::Gather(axis) => {
            let ((outer, _, inner, len), size) = (around(axis), types[0].shape()[axis]);
            if (0.0..size as f64).contains(&x[1][i]) {
                x[0][(outer * size + x[1][i] as usize) * len + inner]
            } else {
                0.0
            }
        }
        Op::Threshold => {
            let mut pairs: Vec<_> = row(0, i).iter().zip(row(1, i)).collect();
            pairs.sort_by(|a, b| b.0.total_cmp(a.0));
            let mut total = 0.0;
            let reached = pairs.into_iter().find(|(_, weight)| {
                total += *weight;
                total >= x[2][i]
            });
            if x[2][i] == 0.0 { u32::MAX.into() } else { reached.map_or(0.0, |(key, _)| *key) }
        }
        Op::Matmul(_) | Op::WholeMatmul(_) => {
            let (batch, _, column, n) = around(shape.len() - 2);
            dot(row(0, i / n), row(1, batch * n + column))
        }
        Op::Conv(slides) => {
            let (&[groups, n, depth], output) = (types[1].shape(), i % shape[shape.len() - 1]) else { return 0.0 };
            let (channels, bias) = (width / groups, x.get(2).map_or(0.0, |bias| bias[output]));
            let taps =
                pixels(slides, types[0], i / (groups * n)).into_iter().zip(x[1][output * depth..].chunks(channels));
            let product = |(pixel, weights): (Option<usize>, &[f64])| match pixel {
                Some(pixel) => dot(&row(0, pixel)[output / n * channels..], weights),
                None => dot(&vec![0.0; channels], weights),
            };
            taps.map(product).sum::<f64>() + bias
        }
        Op::Pool(op, slides) => {
            let inside = pixels(slides, types[0], i / width).into_iter().flatten();
            fold(*op, DType::F64, &Vec::from_iter(inside.map(|pixel| row(0, pixel)[i % width])))
        }
        Op::Pick => {
            let (scores, logits) = (row(0, i / 2), row(1, i / 2));
            let index = position_of(ReduceOp::Max, dtype, scores);
            if i.is_multiple_of(2) { index as f64 } else { (log_softmax(logits)[index] as f32).to_bits().into() }
        }
        _ => unreachable!("{op:?} is evaluated as a whole"),
    }
}

fn position_of(extreme: ReduceOp, dtype: DType, values: &[f64]) -> usize {
    let wanted = fold(extreme, dtype, values);
    let is_found =
        |&value: &f64| binary(BinaryOp::Eq, dtype, value, wanted) != 0.0 || dtype.is_float() && value.is_nan();
    values.iter().position(is_found).unwrap_or(0)
}

fn log_softmax(values: &[f64]) -> Vec<f64> {
    let top = max(values);
    let total: f64 = values.iter().map(|value| (value - top).exp()).sum();
    values.iter().map(|value| value - top - total.ln()).collect()
}

/// A function of one row of each operand.
fn row_function(function: RowFunction, x: &[&[f64]]) -> Vec<f64> {
    let (columns, mean) =
        (0..x[0].len(), |values: &mut dyn Iterator<Item = f64>| values.sum::<f64>() / x[0].len() as f64);
    let normalised = |centre: f64, epsilon: u32| {
        let root =
            (mean(&mut x[0].iter().map(|value| (value - centre).powi(2))) + f64::from(f32::from_bits(epsilon))).sqrt();
        columns.clone().map(move |i| (x[0][i] - centre) / root * x[1][i])
    };
    match function {
        RowFunction::Softmax => log_softmax(x[0]).into_iter().map(f64::exp).collect(),
        RowFunction::LogSoftmax => log_softmax(x[0]),
        RowFunction::RmsNorm(epsilon) => normalised(0.0, epsilon).collect(),
        RowFunction::LayerNorm(epsilon) => {
            normalised(mean(&mut x[0].iter().copied()), epsilon).zip(x[2]).map(|(a, b)| a + b).collect()
        }
        RowFunction::Rope(run) => {
            let partner = |i: usize| if (i / run).is_multiple_of(2) { i + run } else { i - run };
            columns.clone().map(|i| x[0][i] * x[1][i] + x[0][partner(i)] * x[2][i]).collect()
        }
    }
}

fn scan(op: ReduceOp, ty: &Type, values: &[f64]) -> Vec<f64> {
    let (mut out, n, inner) = (values.to_vec(), ty.shape()[1], ty.shape()[2]);
    for i in (0..out.len()).filter(|i| i / inner % n > 0) {
        out[i] = binary(op.join(), ty.dtype(), out[i - inner], out[i]);
    }
    out
}

fn scatter(join: Option<ReduceOp>, x: &[&[f64]], types: &[&Type]) -> Vec<f64> {
    let (mut out, dtype, n, m, inner) =
        (x[0].to_vec(), types[0].dtype(), types[0].shape()[1], types[1].shape()[1], types[0].shape()[2]);
    for (i, (&index, &update)) in x[1].iter().zip(x[2]).enumerate().filter(|(_, (index, _))| **index < n as f64) {
        let slot = &mut out[(i / inner / m * n + index as usize) * inner + i % inner];
        *slot = join.map_or(update, |op| rounded(dtype, binary(op.join(), dtype, *slot, update)));
    }
    out
}

fn smallest(keep: usize, keys: &[f64]) -> impl Iterator<Item = f64> + use<> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    order.into_iter().take(keep).map(|index| index as f64)
}

fn attention(scoring: &Scoring, x: &[&[f64]], types: &[&Type]) -> Vec<f64> {
    let (&[_, heads, queries, dim], &[_, kv_heads, keys, value_dim]) = (types[0].shape(), types[2].shape()) else {
        return Vec::new();
    };
    let mut out = vec![0.0; x[0].len() / dim * value_dim];
    for (row, q) in x[0].chunks(dim).enumerate() {
        let (first, seen) = (row / queries / (heads / kv_heads) * keys, scoring.visible(row % queries, queries, keys));
        let score = |key: usize| {
            score(scoring, q, &x[1][(first + key) * dim..][..dim]) + x.get(3).map_or(0.0, |mask| mask[row * keys + key])
        };
        let scores: Vec<f64> = seen.clone().map(score).collect();
        let sees_any = max(&scores) != f64::NEG_INFINITY;
        for (key, weight) in seen.zip(log_softmax(&scores)).filter(|_| sees_any) {
            (0..value_dim).for_each(|d| out[row * value_dim + d] += weight.exp() * x[2][(first + key) * value_dim + d]);
        }
    }
    out
}

fn score(scoring: &Scoring, q: &[f64], key: &[f64]) -> f64 {
    let float = |bits| f64::from(f32::from_bits(bits));
    let product = dot(q, key) * float(scoring.scale_bits);
    scoring.soft_cap_bits.map(float).map_or(product, |cap| cap * (product / cap).tanh())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn fold(op: ReduceOp, dtype: DType, values: &[f64]) -> f64 {
    values.iter().fold(held(dtype, op.identity(dtype)), |a, &b| binary(op.join(), dtype, a, b))
}

fn max(values: &[f64]) -> f64 {
    fold(ReduceOp::Max, DType::F64, values)
}

fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp | UnaryOp::QuickExp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Silu => x / (1.0 + (-x).exp()),
        UnaryOp::Gelu => 0.5 * x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)),
    }
}

fn binary(op: BinaryOp, dtype: DType, a: f64, b: f64) -> f64 {
    let (m, n, wrapped) = (exact(dtype, a), exact(dtype, b), |exact| wrapped(dtype, exact));
    let shift = n.rem_euclid(32 * dtype.words() as i128);
    match op {
        BinaryOp::Add if dtype.is_float() => a + b,
        BinaryOp::Sub if dtype.is_float() => a - b,
        BinaryOp::Mul if dtype.is_float() => a * b,
        BinaryOp::Div if dtype.is_float() => a / b,
        BinaryOp::Max if !dtype.is_float() => wrapped(m.max(n)),
        BinaryOp::Min if !dtype.is_float() => wrapped(m.min(n)),
        BinaryOp::Lt if !dtype.is_float() => f64::from(m < n),
        BinaryOp::Eq if !dtype.is_float() => f64::from(m == n),
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::Add => wrapped(m + n),
        BinaryOp::Sub => wrapped(m - n),
        BinaryOp::Mul => wrapped(m.wrapping_mul(n)),
        BinaryOp::MulHigh => wrapped((m * n) >> 32),
        BinaryOp::Div => wrapped(m.checked_div(n).unwrap_or(-1)),
        BinaryOp::And => wrapped(m & n),
        BinaryOp::Or => wrapped(m | n),
        BinaryOp::Xor => wrapped(m ^ n),
        BinaryOp::Shl => wrapped(m << shift),
        BinaryOp::Shr => wrapped(m >> shift),
        BinaryOp::Lt => f64::from(a < b),
        BinaryOp::Eq => f64::from(a == b),
    }
}

fn paged_attention(scoring: &Scoring, x: &[&[f64]], types: &[&Type], pool: &mut [f64]) -> Result<Vec<f64>> {
    let (q, k, v, tables, sequences, positions) = (x[0], x[1], x[2], x[4], x[5], x[6]);
    let layout = PoolShape::of(types[3])?;
    let (heads, dim, pages) = (types[0].shape()[1], layout.dim, types[4].shape()[1]);
    let key = |token: usize, head, position: usize| {
        let page = tables[sequences[token] as usize * pages + position / layout.page_size];
        layout.key(page as usize, head, position % layout.page_size)
    };
    let tokens = (0..positions.len()).filter(|&t| {
        (sequences[t] as usize) < types[4].shape()[0] && (positions[t] as usize) < pages * layout.page_size
    });

    for token in tokens.clone() {
        for (head, d) in (0..layout.heads * dim).map(|i| (i / dim, i % dim)) {
            let (from, to) = ((token * layout.heads + head) * dim + d, key(token, head, positions[token] as usize) + d);
            pool[to] = rounded(types[3].dtype(), k[from]);
            pool[to + layout.value_offset()] = rounded(types[3].dtype(), v[from]);
        }
    }
    let mut out = vec![0.0; q.len()];
    for (token, head) in tokens.flat_map(|token| (0..heads).map(move |head| (token, head))) {
        let at = (token * heads + head) * dim;
        let keys: Vec<usize> = scoring
            .visible(0, 1, positions[token] as usize + 1)
            .map(|p| key(token, head / (heads / layout.heads), p))
            .collect();
        let scores: Vec<f64> =
            keys.iter().map(|&key| score(scoring, &q[at..at + dim], &pool[key..key + dim])).collect();
        for (key, weight) in keys.iter().zip(log_softmax(&scores)) {
            for d in 0..dim {
                out[at + d] += weight.exp() * pool[key + layout.value_offset() + d];
            }
        }
    }
    Ok(out)
}
