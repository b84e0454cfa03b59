//! Recurrent layers, laid out step by step. The inputs of all steps meet their weights in one product.

use tilewright_tensor::{Result, Tensor, ensure};

use super::elementwise::activate;
use super::index::reversed;
use super::{Operator, along, many};
use crate::call::{Call, dims, wide};
use crate::invalid;

/// The most steps. Each is a few nodes of one plan.
const MAX_STEPS: usize = 100_000;

pub const OPERATORS: &[Operator] = &[
    many("RNN", 3, |c| layer(c, &["Tanh"], [&c[1], &c[2]], simple)),
    many("GRU", 3, |c| layer(c, &["Sigmoid", "Tanh"], [&c[1], &c[2]], gated)),
    many("LSTM", 3, |c| layer(c, &["Sigmoid", "Tanh", "Tanh"], [&c[1], &c[2]], long_short)),
    many("LinearAttention", 3, linear_attention),
];

/// A name, an alpha and a beta.
type Activation<'a> = (&'a str, [Option<f32>; 2]);

/// One direction of a layer.
struct Cell<'a> {
    call: &'a Call<'a>,
    activations: &'a [Activation<'a>],
    /// The weights and the bias that the state meets.
    weights: Tensor,
    bias: Tensor,
    peepholes: Option<[Tensor; 3]>,
}

/// From a step's projected input and the states before it to the states after. The first state is the output.
type Step = fn(&Cell, &Tensor, &[Tensor]) -> Result<Vec<Tensor>>;

impl Cell<'_> {
    fn activate(&self, index: usize, x: Tensor) -> Result<Tensor> {
        let (name, parameters) = self.activations[index];
        let x =
            self.call.float_list("clip").first().filter(|_| index < 2).map_or(x.clone(), |&most| x.clamp(-most, most));
        activate(name, &x, &mut |which| parameters[usize::from(which == "beta")])
    }
}

fn simple(cell: &Cell, x: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![cell.activate(0, states[0].linear(&cell.weights) + &cell.bias + x)?])
}

fn gated(cell: &Cell, x: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
    let (h, size) = (&states[0], cell.bias.count() / 3);
    let project =
        |h: &Tensor, rows: std::ops::Range<usize>| h.linear(&cell.weights.at(rows.clone())) + cell.bias.at(rows);
    let [update, reset] = cell.activate(0, project(h, 0..2 * size) + x.slice(1, ..2 * size))?.chunk(1);
    let recalled = match cell.call.flag("linear_before_reset") {
        true => reset * project(h, 2 * size..3 * size),
        false => project(&(reset * h), 2 * size..3 * size),
    };
    let candidate = cell.activate(1, recalled + x.slice(1, 2 * size..))?;
    Ok(vec![(1.0 - &update) * candidate + update * h])
}

fn long_short(cell: &Cell, x: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
    let [input, output, forget, candidate] = (states[0].linear(&cell.weights) + &cell.bias + x).chunk(1);
    let gate = |sum: Tensor, index: usize, memory: &Tensor| {
        cell.activate(0, cell.peepholes.as_ref().map_or(sum.clone(), |peepholes| sum + &peepholes[index] * memory))
    };
    let input = gate(input, 0, &states[1])?;
    let forget = if cell.call.flag("input_forget") { 1.0 - &input } else { gate(forget, 2, &states[1])? };
    let memory = forget * &states[1] + input * cell.activate(1, candidate)?;
    Ok(vec![gate(output, 1, &memory)? * cell.activate(2, memory.clone())?, memory])
}

/// Each activation of each direction, with the parameters that are its turn to take.
fn activations<'a>(c: &'a Call, defaults: &[&'a str], directions: usize) -> Result<Vec<Activation<'a>>> {
    let given = Vec::from_iter(c.texts("activations").iter().map(String::as_str));
    let names = if given.is_empty() { defaults.repeat(directions) } else { given };
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let mut lists = ["activation_alpha", "activation_beta"].map(|name| c.float_list(name).iter().copied());
    let resolve = |name| {
        let mut taken = [None; 2];
        activate(name, &c[0], &mut |which| {
            let index = usize::from(which == "beta");
            taken[index] = lists[index].next();
            taken[index]
        })?;
        Ok((name, taken))
    };
    names.into_iter().map(resolve).collect()
}

fn layer(c: &Call, defaults: &[&str], [input_weights, weights]: [&Tensor; 2], step: Step) -> Result<Vec<Tensor>> {
    let direction = c.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let in_layout = |x: &Tensor| if c.flag("layout") { x.transpose(0, 1) } else { x.clone() };
    let (x, dtype, lengths) = (wide(&in_layout(&c[0])), c[0].dtype(), c.optional(4));
    let ([steps, batch, _], [directions, gates, size]) = (dims(&x)?, dims(weights)?);
    ensure!(directions == 1 + usize::from(direction == "bidirectional"), "{weights:?} does not fit its direction");
    ensure!(steps <= MAX_STEPS, "it takes up to {MAX_STEPS} steps, not {steps}");
    let (activations, state_count) = (activations(c, defaults, directions)?, 1 + defaults.len() / 3);

    let mut results = vec![Vec::new(); 1 + state_count];
    for side in 0..directions {
        let is_backward = direction == "reverse" || side == 1;
        let [input_bias, bias] = c.optional(3).map_or(Tensor::zeros(x.dtype(), [2 * gates]), |b| b.at(side)).chunk(0);
        let (activations, peepholes) =
            (&activations[side * defaults.len()..], c.optional(7).map(|p| p.at(side).chunk(0)));
        let cell = Cell { call: c, activations, weights: weights.at(side), bias, peepholes };
        let turned = |x: Tensor| match lengths {
            Some(lengths) if is_backward && x.rank() == 3 => reversed(&x, lengths, 0, 1),
            _ => x,
        };
        let projected = turned(x.linear(&input_weights.at(side)) + input_bias);
        let initial = |index| c.optional(5 + index).map(|state| wide(&in_layout(state)).at(side));
        let zeros = Tensor::zeros(x.dtype(), [batch, size]);
        let mut states = Vec::from_iter((0..state_count).map(|index| initial(index).unwrap_or(zeros.clone())));
        let mut outputs = vec![zeros.clone(); steps];
        for count in 0..steps {
            let at = if is_backward && lengths.is_none() { steps - 1 - count } else { count };
            let next = step(&cell, &projected.at(at), &states)?;
            next[0].check()?;
            let is_running = lengths.map(|lengths| along(lengths, 0, 2).gt(at));
            let keep = |new: &Tensor, old: &Tensor| is_running.as_ref().map_or(new.clone(), |is| is.select(new, old));
            outputs[at] = keep(&next[0], &zeros);
            states = next.iter().zip(&states).map(|(new, old)| keep(new, old)).collect();
        }
        let all = if steps == 0 { Tensor::zeros(x.dtype(), [0, batch, size]) } else { Tensor::stack(&outputs, 0) };
        results.iter_mut().zip([turned(all)].into_iter().chain(states)).for_each(|(list, part)| list.push(part));
    }
    let all = Tensor::stack(&results[0], 1);
    let all = if c.flag("layout") { all.move_axis(2, 0) } else { all };
    let lasts = results[1..].iter().map(|parts| in_layout(&Tensor::stack(parts, 0)));
    Ok([all].into_iter().chain(lasts).map(|result| result.cast(dtype)).collect())
}

/// A matrix of state for each head, which decays, takes in each key's value, and answers each query.
fn linear_attention(c: &Call) -> Result<Vec<Tensor>> {
    let rule = c.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let ([batch, steps, width], query_heads, key_heads) =
        (dims(&c[0])?, c.count("q_num_heads")?, c.count("kv_num_heads")?);
    let heads = if c.flag("v_num_heads") { c.count("v_num_heads")? } else { key_heads };
    let (depth, value_depth) = (width / query_heads, dims::<3>(&c[2])?[2] / heads);
    ensure!(steps <= MAX_STEPS, "it takes up to {MAX_STEPS} steps, not {steps}");
    // Everything becomes [batch, steps, heads, rows, columns].
    let split = |x: &Tensor, heads, each| wide(x).reshape([batch, steps, heads, 1, each]);
    let keys = split(&c[1], key_heads, depth).repeat(2, heads / key_heads);
    let queries = split(&c[0], query_heads, depth).repeat(2, heads / key_heads);
    let queries = queries.reshape([batch, steps, heads, query_heads / key_heads, depth]);
    let input = |index, is_needed: bool| {
        let missing = || invalid!("the rule `{rule}` needs its input {index}");
        is_needed.then(|| c.optional(index).ok_or_else(missing).and_then(|x| Ok((x, dims::<3>(x)?[2])))).transpose()
    };
    let decay = input(4, rule.contains("gated"))?.map(|(x, all)| split(x, heads, all / heads).transpose(3, 4).exp());
    let rates = input(5, rule.contains("delta"))?.map(|(x, all)| split(x, all, 1));
    let values = split(&c[2], heads, value_depth);

    let mut state = c.optional(3).map_or(Tensor::zeros(keys.dtype(), [batch, heads, depth, value_depth]), wide);
    let (mut outputs, mut states) = (vec![queries.slice(1, ..0).matmul(&state.unsqueeze(1))], Vec::new());
    states.push(state.unsqueeze(1).slice(1, ..0));
    for at in 0..steps {
        let (key, mut value) = (keys.slice(1, at), values.slice(1, at));
        if let Some(decay) = &decay {
            state *= decay.slice(1, at);
        }
        if let Some(rates) = &rates {
            value = (value - key.matmul(&state)) * rates.slice(1, at);
        }
        state += key.transpose(2, 3) * value;
        state.check()?;
        outputs.push(queries.slice(1, at).matmul(&state).unsqueeze(1));
        states.push(state.unsqueeze(1));
    }
    let scale = Some(c.float("scale", 0.0)).filter(|&scale| scale != 0.0).unwrap_or((depth as f32).sqrt().recip());
    let (output, stored) = (Tensor::concat(&outputs, 1).flatten(2, -1) * scale, c.optional(3).unwrap_or(&c[0]).dtype());
    Ok(vec![output.cast(c[0].dtype()), state.cast(stored), Tensor::concat(&states, 1).cast(stored)])
}
