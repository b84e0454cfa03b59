//! Convolution and pooling.
//!
//! A convolution is a matmul whose left operand is read through [`Windows`]. Where each channel is folded on its own, a
//! thread takes up to 16 bytes of one window's channels, and neighbouring windows find each other's pixels in L1.

use tilewright_graph::{Branch, Expr, Fold, Matmul, ReduceOp, Result, Sliding, Term, TermOp, Tiling, View};

use super::index::Divisor;
use super::loader::Loader;
use super::map::store_width;
use super::matmul::{self, Output, Sums};
use super::tiles::windows::Windows;
use super::{Recipe, Site, Sizes};

/// Windows of at most this many taps are unrolled.
const MAX_UNROLLED: usize = 25;

pub fn build(site: &Site, sliding: &Sliding) -> Result<Vec<Recipe>> {
    let Fold::Matrix(weights) = &sliding.fold else { return Ok(vec![channelwise(site, sliding)?]) };
    // Only the sizes of this count, unless the windows are single pixels.
    let dims = vec![sliding.groups(), sliding.windows(), weights.width()];
    let (input, view) = (sliding.source().0, sliding.as_rows().unwrap_or_else(|| View::dense(&dims)));
    let a = Expr {
        dims: dims.into(),
        terms: vec![Term { op: TermOp::Load { input, view }, dtype: sliding.image.dtype() }],
    };
    let branch = Branch { matrices: vec![weights.clone()], layouts: Vec::new(), epilogue: sliding.epilogue.clone() };
    matmul::tiled(site, &Matmul { a, branches: vec![branch], tiling: Tiling::default(), whole: None })
}

fn channelwise(site: &Site, sliding: &Sliding) -> Result<Recipe> {
    let (windows, (input, view), taps) = (Windows::new(sliding), sliding.source(), sliding.taps());
    let fits = |&vector: &u32| windows.align_to(vector as usize) && view.offset.is_multiple_of(vector as usize);
    let widths = std::iter::successors(Some(store_width(&sliding.epilogue, Some(&sliding.target))), |n| Some(n / 2));
    let vector = widths.take_while(|&vector| vector > 1).find(fits).unwrap_or(1);
    let (across, is_max) = (sliding.channels() / vector as usize, sliding.fold == Fold::Plain(ReduceOp::Max));
    site.kernel("channelwise", site.block_of(128), Sizes::Variable, |f| {
        let (k, gather, image) = (f.k, windows.gather(f), f.input(input));
        let weights = if let Fold::Weighted(weights) = &sliding.fold { Some(Loader::new(f, weights)) } else { None };
        let (output, all) = (Output::of(f, 0, &sliding.epilogue), f.variable_size(sliding.windows() * across));
        let (piece, start) = (k.block() * k.threads() + k.thread(), f.size(view.offset));
        let (row, column) = Divisor::new(f, across).split(piece.min(all - 1));
        let (window, column) = (gather.window(row), column * vector);
        let empty = k.float(if is_max { f32::NEG_INFINITY } else { 0.0 });
        let folded = Vec::from_iter((0..vector).map(|_| k.variable(empty)));
        k.wait();
        // Larger windows go a line at a time, or else a tap.
        let line = sliding.slides[sliding.slides.len() - 1].taps;
        let step = [taps, line].into_iter().find(|&count| count <= MAX_UNROLLED).unwrap_or(1) as u32;
        let fold = |first| {
            for tap in (0..step).map(|tap| k.uint(tap) + first) {
                let (index, is_inside) = gather.locate(start, &window, &gather.tap(tap, column));
                let factors = weights.as_ref().map(|weights| weights.row(tap).at(column, vector));
                for (i, (x, folded)) in image.load(index, vector, Some(is_inside)).into_iter().zip(&folded).enumerate()
                {
                    folded.set(match &factors {
                        Some(factors) => x.mul_add(factors[i], folded.get()),
                        None if is_max => folded.get().max(is_inside.select(x, empty)),
                        None => folded.get() + x,
                    });
                }
            }
        };
        if step as usize == taps {
            fold(k.uint(0))
        } else {
            k.repeat(0, taps as u32, step, fold)
        }
        let products = vec![folded.iter().map(|folded| folded.get()).collect()];
        output.finish(&[(Sums { row, column, products }, piece.lt(all))]);
        (sliding.windows() * across).div_ceil(k.threads() as usize)
    })
}
