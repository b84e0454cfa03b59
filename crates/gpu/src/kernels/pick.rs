//! Picks each row's highest score, and takes the log-softmax of the logits there.
//!
//! Many blocks each reduce a share of a row to one candidate; a second launch reduces the candidates.

use tilewright_graph::{DType, Pick, Result, UnaryOp};
use tilewright_kernel::{Builder, Usage, Val};

use super::loader::{Loader, Team, vector_width};
use super::{Recipe, Site, Sizes, softmax};

const THREADS: u32 = 256;

/// The best score, its index and its logit, then a partial softmax of all logits seen.
type Candidate<'k> = [Val<'k>; 5];

pub fn build(site: &Site, pick: &Pick) -> Result<Vec<Recipe>> {
    let (rows, vector) = (pick.scores.rows(), vector_width(&pick.scores, 4));
    let parts = pick.scores.width().div_ceil(4 * THREADS as usize).next_power_of_two().min(THREADS as usize) as u32;
    let scratch_len = rows * parts as usize * 5;

    let candidates = site.kernel("pick_candidates", THREADS, Sizes::Variable, |f| {
        let (k, scores, logits) = (f.k, Loader::new(f, &pick.scores), Loader::new(f, &pick.logits));
        let team = Team { size: parts * THREADS, member: k.block() % parts * THREADS + k.thread(), vector };
        let best = nothing(k).map(|value| k.variable(value));
        k.wait();
        let (score_row, logit_row) = (scores.row(k.block() / parts), logits.row(k.block() / parts));
        scores.sweep(team, |column, live| {
            let before = best.map(|variable| variable.get());
            let pairs = score_row.at(column, vector).into_iter().zip(logit_row.at(column, vector));
            let after = (0u32..).zip(pairs).fold(before, |best, (i, (score, logit))| {
                let maximum = logit.max(f32::MIN);
                join(best, [score, column + i, logit, maximum, softmax::weight(logit, maximum)])
            });
            (0..5).for_each(|i| best[i].set(live.select(after[i], before[i])));
        });
        let scratch = f.scratch(scratch_len, Usage::WRITE);
        for (i, value) in (0u32..).zip(k.all_reduce(THREADS, best.map(|variable| variable.get()), join)) {
            scratch.store(k.block() * 5 + i, &[value], Some(k.thread().equals(0)));
        }
        rows * parts as usize
    })?;

    let winner = site.kernel("pick_winner", site.block_of(parts as usize), Sizes::Variable, |f| {
        let (k, scratch, out) = (f.k, f.scratch(scratch_len, Usage::READ), f.output(0, DType::U32));
        k.wait();
        let first = (k.block() * parts + k.thread() % parts) * 5;
        let mine = std::array::from_fn(|i| scratch.get(first + i as u32).bitcast(nothing(k)[i].dtype()));
        let [_, index, logit, maximum, sum] = k.all_reduce(parts, mine, join);
        let log_probability = logit - maximum - sum.unary(UnaryOp::Log);
        out.store(k.block() * 2, &[index, log_probability], Some(k.thread().equals(0)));
        rows
    })?;
    Ok(vec![candidates, winner])
}

fn nothing(k: &Builder) -> Candidate<'_> {
    [k.float(f32::NEG_INFINITY), k.uint(u32::MAX), k.float(0.0), k.float(f32::MIN), k.float(0.0)]
}

fn join<'k>(a: Candidate<'k>, b: Candidate<'k>) -> Candidate<'k> {
    let (a_nan, b_nan) = (!a[0].equals(a[0]), !b[0].equals(b[0]));
    let tie = a[0].equals(b[0]) | (a_nan & b_nan);
    let a_wins = tie.select(a[1].lt(b[1]), a_nan | b[0].lt(a[0]));
    let sums = softmax::join(&a[3..], &b[3..]);
    [a_wins.select(a[0], b[0]), a_wins.select(a[1], b[1]), a_wins.select(a[2], b[2]), sums[0], sums[1]]
}
