//! From a warp's fragments of sums to runs of neighbouring columns.

use tilewright_kernel::{Builder, Val, Variable};

/// Some neighbouring columns of one row, counted from the warp's first.
pub struct Run<'k> {
    pub row: Val<'k>,
    pub column: Val<'k>,
    pub values: Vec<Val<'k>>,
}

pub fn values<'k>(variables: &[Variable<'k>]) -> Vec<Val<'k>> {
    variables.iter().map(|variable| variable.get()).collect()
}

/// The row and column of this thread's first sum.
pub fn origin(k: &Builder) -> (Val<'_>, Val<'_>) {
    (k.thread() % 32 / 4, k.thread() % 4 * 2)
}

/// Runs of up to `len` (1, 2, 4 or 8) from the sums of 16 rows by a multiple of 16 columns.
///
/// A thread starts with pairs. Trading with its neighbours makes them longer, so that stores are fewer and fill whole
/// sectors.
pub fn runs<'k>(k: &'k Builder, sums: &[Val<'k>], len: u32) -> Vec<Run<'k>> {
    let ((row, column), short) = (origin(k), len.min(2));
    let of_row = |half: u32| {
        let places =
            (0..sums.len() as u32 / 4).flat_map(|eight| (0..2).step_by(short as usize).map(move |i| (eight, i)));
        let run = |(eight, i): (u32, u32)| {
            let values = sums[(4 * eight + 2 * half + i) as usize..][..short as usize].to_vec();
            Run { row: row + 8 * half, column: column + (8 * eight + i), values }
        };
        let mut runs: Vec<_> = places.map(run).collect();
        while (runs[0].values.len() as u32) < len && runs.len() % 2 == 0 {
            runs = runs.chunks(2).map(|pair| traded(k, &pair[0], &pair[1])).collect();
        }
        runs
    };
    (0..2).flat_map(of_row).collect()
}

/// Of two threads that hold neighbouring runs, one takes all of the first and the other all of the second.
fn traded<'k>(k: &'k Builder, first: &Run<'k>, second: &Run<'k>) -> Run<'k> {
    let len = first.values.len() as u32;
    let (is_lower, own) = ((k.thread() & (len / 2)).equals(0), || first.values.iter().zip(&second.values));
    let got: Vec<_> = own().map(|(&a, &b)| is_lower.select(b, a).shuffle(len / 2)).collect();
    let lower = first.values.iter().zip(&got).map(|(&a, &got)| is_lower.select(a, got));
    let upper = second.values.iter().zip(&got).map(|(&b, &got)| is_lower.select(got, b));
    Run {
        row: first.row,
        column: is_lower.select(first.column, second.column - len),
        values: lower.chain(upper).collect(),
    }
}
