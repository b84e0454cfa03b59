//! Evaluates a graph node by node in f64, as plainly as possible: the oracle for every back end.
//!
//! Results in f16 or bf16 are rounded to their type, since that rounding is part of what a graph means. Results in
//! f32 are not.

use crate::{BinaryOp, DType, Graph, Op, PoolShape, ReduceOp, Result, Type, UnaryOp, View, ensure};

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
            Op::Input(..) => inputs[input_index(id)].clone(),
            Op::PagedAttention(scale) => {
                attention(&x, &types, f32::from_bits(scale).into(), &mut inputs[input_index(node.operands[3])])?
            }
            _ => (0..node.ty.count()).map(|i| element(&node.op, &x, &types, node.ty.shape(), i)).collect(),
        };
        result.iter_mut().for_each(|value| *value = rounded(node.ty.dtype(), *value));
        values.push(result);
    }
    Ok(graph.outputs().iter().map(|&id| values[id].clone()).collect())
}

fn rounded(dtype: DType, value: f64) -> f64 {
    if dtype == DType::F32 { value } else { dtype.value(dtype.word(value)) }
}

/// Element `i` of the result, whose shape is `shape`.
fn element(op: &Op, x: &[&[f64]], types: &[&Type], shape: &[usize], i: usize) -> f64 {
    let source = || View::dense(types[0].shape());
    let width = types.first().and_then(|ty| ty.shape().last()).copied().unwrap_or(1);
    let row = |operand: usize, row: usize| &x[operand][row * width..][..width];
    match op {
        Op::Const(dtype, word) => dtype.value(*word),
        Op::Iota(_) => i as f64,
        Op::Unary(op) => unary(*op, x[0][i]),
        Op::Binary(op) => binary(*op, types[0].dtype(), x[0][i], x[1][i]),
        Op::Select => x[if x[0][i] != 0.0 { 1 } else { 2 }][i],
        Op::Cast(to) if to.is_integer() && types[0].dtype().is_integer() => to.value(x[0][i] as i64 as u32),
        Op::Cast(_) | Op::Reshape(_) => x[0][i],
        Op::Permute(order) => {
            let strides = order.iter().map(|&axis| source().strides[axis]).collect();
            x[0][View { offset: 0, strides }.position(shape, i)]
        }
        Op::Broadcast(_) => x[0][source().position(shape, i)],
        Op::Slice { axis, start, .. } => x[0][source().position(shape, i) + start * source().strides[*axis]],
        Op::Reduce(ReduceOp::Sum) => row(0, i).iter().sum(),
        Op::Reduce(ReduceOp::Max) => max(row(0, i)),
        Op::Gather => {
            let len: usize = shape[1..].iter().product();
            let index = x[1][i / len];
            if (0.0..types[0].shape()[0] as f64).contains(&index) { x[0][index as usize * len + i % len] } else { 0.0 }
        }
        Op::Matmul => dot(row(0, i / shape[1]), row(1, i % shape[1])),
        Op::RmsNorm(epsilon) => {
            let mean = dot(row(0, i / width), row(0, i / width)) / width as f64;
            x[0][i] / (mean + f64::from(f32::from_bits(*epsilon))).sqrt() * x[1][i]
        }
        Op::Rope => x[0][i] * x[1][i] + row(0, i / width)[(i + width / 2) % width] * x[2][i],
        Op::Pick => {
            let (scores, logits) = (row(0, i / 2), row(1, i / 2));
            let best = max(scores);
            let index = scores.iter().position(|&score| score == best || score.is_nan()).unwrap_or(0);
            let top = max(logits);
            let log_probability = logits[index] - top - logits.iter().map(|l| (l - top).exp()).sum::<f64>().ln();
            if i.is_multiple_of(2) { index as f64 } else { (log_probability as f32).to_bits().into() }
        }
        Op::Input(..) | Op::PagedAttention(_) => unreachable!("evaluated as a whole"),
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn max(values: &[f64]) -> f64 {
    values.iter().fold(f64::NEG_INFINITY, |a, &b| binary(BinaryOp::Max, DType::F32, a, b))
}

fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
    }
}

fn binary(op: BinaryOp, dtype: DType, a: f64, b: f64) -> f64 {
    let (m, n) = (a as i128, b as i128);
    let wrapped = |exact: i128| dtype.value(exact as u32);
    match op {
        BinaryOp::Add if dtype.is_float() => a + b,
        BinaryOp::Sub if dtype.is_float() => a - b,
        BinaryOp::Mul if dtype.is_float() => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::Add => wrapped(m + n),
        BinaryOp::Sub => wrapped(m - n),
        BinaryOp::Mul => wrapped(m * n),
        BinaryOp::And => wrapped(m & n),
        BinaryOp::Or => wrapped(m | n),
        BinaryOp::Xor => wrapped(m ^ n),
        BinaryOp::Shl => wrapped(m << (n % 32)),
        BinaryOp::Shr => wrapped(m >> (n % 32)),
        BinaryOp::Lt => f64::from(a < b),
        BinaryOp::Eq => f64::from(a == b),
    }
}

fn attention(x: &[&[f64]], types: &[&Type], scale: f64, pool: &mut [f64]) -> Result<Vec<f64>> {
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
        let keys: Vec<usize> =
            (0..=positions[token] as usize).map(|p| key(token, head / (heads / layout.heads), p)).collect();
        let scores: Vec<f64> = keys.iter().map(|&key| scale * dot(&q[at..at + dim], &pool[key..key + dim])).collect();
        let top = max(&scores);
        let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
        for (key, score) in keys.iter().zip(&scores) {
            for d in 0..dim {
                out[at + d] += (score - top).exp() / total * pool[key + layout.value_offset() + d];
            }
        }
    }
    Ok(out)
}
