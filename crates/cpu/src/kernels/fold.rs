//! Reductions and scans of words, in every computed type.
//!
//! What outlives a tile is a *total*: a 64-bit value of the same kind, so a sum's error does not grow with its length.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use tilewright_graph::{DType, ReduceOp};

use crate::isa::{Isa, dispatch};

const LANES: usize = 64;
/// The values that are folded in their own type before they join a total.
const BLOCK: usize = 4096;

pub trait Number: Pod {
    type Total: Number;
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
    fn join(self, op: ReduceOp, other: Self) -> Self;
}

macro_rules! numbers {
    ($($t:ty => $total:ty, $add:path, $mul:path, $is_nan:expr;)*) => {$(
        impl Number for $t {
            type Total = $total;
            #[inline(always)]
            fn widen(self) -> $total {
                self as $total
            }
            #[inline(always)]
            fn narrow(total: $total) -> $t {
                total as $t
            }
            #[inline(always)]
            fn join(self, op: ReduceOp, other: $t) -> $t {
                match op {
                    ReduceOp::Sum => $add(self, other),
                    ReduceOp::Product => $mul(self, other),
                    ReduceOp::Max => if self > other || $is_nan(self) { self } else { other },
                    ReduceOp::Min => if self < other || $is_nan(self) { self } else { other },
                }
            }
        }
    )*};
}

numbers! {
    f32 => f64, std::ops::Add::add, std::ops::Mul::mul, f32::is_nan;
    f64 => f64, std::ops::Add::add, std::ops::Mul::mul, f64::is_nan;
    i32 => i64, i32::wrapping_add, i32::wrapping_mul, |_| false;
    i64 => i64, i64::wrapping_add, i64::wrapping_mul, |_| false;
    u32 => u64, u32::wrapping_add, u32::wrapping_mul, |_| false;
    u64 => u64, u64::wrapping_add, u64::wrapping_mul, |_| false;
}

/// Calls `function::<T>(op, arguments)` with the computed type of `dtype`, and with `op` as a constant.
macro_rules! specialised {
    ($dtype:expr, $function:ident($op:expr, $($argument:expr),*)) => {
        match $dtype.computed() {
            DType::F32 => specialised!(@ f32, $function($op, $($argument),*)),
            DType::F64 => specialised!(@ f64, $function($op, $($argument),*)),
            DType::I32 => specialised!(@ i32, $function($op, $($argument),*)),
            DType::I64 => specialised!(@ i64, $function($op, $($argument),*)),
            DType::U64 => specialised!(@ u64, $function($op, $($argument),*)),
            _ => specialised!(@ u32, $function($op, $($argument),*)),
        }
    };
    (@ $t:ty, $function:ident($op:expr, $($argument:expr),*)) => {
        match $op {
            ReduceOp::Sum => $function::<$t>(ReduceOp::Sum, $($argument),*),
            ReduceOp::Product => $function::<$t>(ReduceOp::Product, $($argument),*),
            ReduceOp::Max => $function::<$t>(ReduceOp::Max, $($argument),*),
            ReduceOp::Min => $function::<$t>(ReduceOp::Min, $($argument),*),
        }
    };
}
pub(super) use specialised;

/// The type of the totals of `dtype`.
pub fn total_type(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() => DType::F64,
        _ if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    }
}

/// Folds at least one value, in the caller's instruction set.
#[inline(always)]
pub fn line<T: Number>(op: ReduceOp, values: &[T]) -> T::Total {
    let mut total = None;
    for values in values.chunks(BLOCK) {
        let folded = match values.len() {
            LANES.. if const { size_of::<T>() == 4 } => lanes::<T, LANES>(op, values),
            16.. => lanes::<T, 16>(op, values),
            _ => lanes::<T, 1>(op, values),
        };
        total = Some(total.map_or(folded.widen(), |total: T::Total| total.join(op, folded.widen())));
    }
    total.expect("rows are not empty")
}

/// Folds at least `N` values, `N` at a time.
#[inline(always)]
fn lanes<T: Number, const N: usize>(op: ReduceOp, values: &[T]) -> T {
    let (chunks, rest) = values.as_chunks::<N>();
    let mut lanes = chunks[0];
    for chunk in &chunks[1..] {
        for i in 0..N {
            lanes[i] = lanes[i].join(op, chunk[i]);
        }
    }
    // The last `N` values, of which the lanes that were not yet seen count.
    if !rest.is_empty() {
        let last = &values[values.len() - N..];
        for i in 0..N {
            lanes[i] = if i as u32 >= (N - rest.len()) as u32 { lanes[i].join(op, last[i]) } else { lanes[i] };
        }
    }
    macro_rules! halve {
        ($($half:literal)*) => {$(
            for i in 0..if $half < N { $half } else { 0 } {
                lanes[i] = lanes[i].join(op, lanes[i + $half]);
            }
        )*};
    }
    halve!(32 16 8 4 2 1);
    lanes[0]
}

/// Folds equal shares of `words` into each value of `out`.
pub fn rows(isa: Isa, op: ReduceOp, dtype: DType, words: &[u32], out: &mut [u32]) {
    #[inline(always)]
    fn typed<T: Number>(op: ReduceOp, words: &[u32], out: &mut [u32]) {
        let (values, out): (&[T], &mut [T]) = (cast_slice(words), cast_slice_mut(out));
        let rows = values.chunks_exact(values.len() / out.len());
        if values.len() < 16 * out.len() {
            return out.iter_mut().zip(rows).for_each(|(out, row)| *out = lanes::<T, 1>(op, row));
        }
        for (out, row) in out.iter_mut().zip(rows) {
            *out = T::narrow(line(op, row));
        }
    }
    match (op, dtype.computed(), words.len() >= isa.lanes() * out.len()) {
        (ReduceOp::Sum, DType::F32, true) => dispatch!(isa, simd => float_rows(simd, ReduceOp::Sum, words, out)),
        (ReduceOp::Max, DType::F32, true) => dispatch!(isa, simd => float_rows(simd, ReduceOp::Max, words, out)),
        _ => dispatch!(isa, _simd => specialised!(dtype, typed(op, words, out))),
    }
}

/// The same for f32 sums and maxima of rows of at least one vector, which norms and softmax wait for.
#[inline(always)]
fn float_rows<S: Simd>(simd: S, op: ReduceOp, words: &[u32], out: &mut [u32]) {
    let (lanes, len) = (S::f32s::LEN, words.len() / out.len());
    let idle = S::f32s::splat(simd, if op == ReduceOp::Max { f32::NEG_INFINITY } else { 0.0 });
    let is_new = S::u32s::from_fn(simd, |lane| lane as u32).simd_ge((lanes - len % lanes) as u32);
    macro_rules! join {
        ($a:expr, $b:expr) => {
            if op == ReduceOp::Max { max::<S>($a, $b) } else { $a + $b }
        };
    }
    for (out, row) in out.iter_mut().zip(cast_slice::<u32, f32>(words).chunks_exact(len)) {
        let mut total = is_new.select(S::f32s::from_slice(simd, &row[len - lanes..]), idle);
        for block in row.chunks(BLOCK) {
            let (mut ways, mut groups) = ([idle; 4], block.chunks_exact(4 * lanes));
            for group in groups.by_ref() {
                for (i, way) in ways.iter_mut().enumerate() {
                    *way = join!(*way, S::f32s::from_slice(simd, &group[i * lanes..][..lanes]));
                }
            }
            for values in groups.remainder().chunks_exact(lanes) {
                total = join!(total, S::f32s::from_slice(simd, values));
            }
            total = join!(total, join!(join!(ways[0], ways[1]), join!(ways[2], ways[3])));
        }
        *out = across::<S>(op, total).to_bits();
    }
}

/// The larger of each pair, or NaN if either is.
#[inline(always)]
pub fn max<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    (b.simd_gt(a) | b.is_nan()).select(b, a)
}

/// The sum or the maximum of a vector's lanes.
#[inline(always)]
pub fn across<S: Simd>(op: ReduceOp, lanes: S::f32s) -> f32 {
    if op == ReduceOp::Max && !lanes.is_nan().any_true() { lanes.reduce_max() } else { lanes.reduce_sum() }
}

/// Joins each line of `words` to `totals`, column by column. The last line may be short.
pub fn columns(isa: Isa, op: ReduceOp, dtype: DType, words: &[u32], totals: &mut [u64]) {
    #[inline(always)]
    fn typed<T: Number>(op: ReduceOp, words: &[u32], totals: &mut [u64]) {
        let totals: &mut [T::Total] = cast_slice_mut(totals);
        for line in cast_slice::<u32, T>(words).chunks(totals.len()) {
            for (total, value) in totals.iter_mut().zip(line) {
                *total = total.join(op, value.widen());
            }
        }
    }
    dispatch!(isa, _simd => specialised!(dtype, typed(op, words, totals)));
}

/// The same, writing every total on the way to `out`.
pub fn scan(isa: Isa, op: ReduceOp, dtype: DType, words: &[u32], totals: &mut [u64], out: &mut [u32]) {
    #[inline(always)]
    fn typed<T: Number>(op: ReduceOp, words: &[u32], totals: &mut [u64], out: &mut [u32]) {
        let (values, out): (&[T], &mut [T]) = (cast_slice(words), cast_slice_mut(out));
        let totals: &mut [T::Total] = cast_slice_mut(totals);
        if let [total] = totals {
            let mut running = *total;
            for (out, value) in out.iter_mut().zip(values) {
                running = running.join(op, value.widen());
                *out = T::narrow(running);
            }
            return *total = running;
        }
        for (out, line) in out.chunks_exact_mut(totals.len()).zip(values.chunks_exact(totals.len())) {
            for ((total, value), out) in totals.iter_mut().zip(line).zip(out) {
                *total = total.join(op, value.widen());
                *out = T::narrow(*total);
            }
        }
    }
    dispatch!(isa, _simd => specialised!(dtype, typed(op, words, totals, out)));
}
