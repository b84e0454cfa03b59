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

/// Runs of `len` (1, 2 or 4) from the sums of 16 rows by a multiple of 16 columns.
pub fn runs<'k>(k: &'k Builder, sums: &[Val<'k>], len: u32) -> Vec<Run<'k>> {
    let ((row, column), is_even) = (origin(k), (k.thread() & 1).equals(0));
    let mut runs = Vec::new();
    for (first, sums) in (0u32..).step_by(16).zip(sums.chunks(8)) {
        for half in 0..2 {
            let (row, left, right) = (row + 8 * half as u32, &sums[2 * half..][..2], &sums[4 + 2 * half..][..2]);
            if len == 4 {
                // Neighbours trade a pair, which halves the stores and fills whole sectors of 16-bit results.
                let traded = [0, 1].map(|i| is_even.select(right[i], left[i]).shuffle(1));
                let values = [0, 1]
                    .map(|i| is_even.select(left[i], traded[i]))
                    .into_iter()
                    .chain([0, 1].map(|i| is_even.select(traded[i], right[i])));
                runs.push(Run { row, column: is_even.select(column, column + 6) + first, values: values.collect() });
                continue;
            }
            for (start, pair) in [(first, left), (first + 8, right)] {
                runs.extend((start..).zip(pair.chunks(len as usize)).map(|(at, values)| Run {
                    row,
                    column: column + at,
                    values: values.to_vec(),
                }));
            }
        }
    }
    runs
}
