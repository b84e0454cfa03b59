//! Computes a map where it is read, so that it is never stored.

use super::Fuser;
use crate::expr::ExprBuilder;
use crate::{BinaryOp, Expr, Map, Matmul, TermId, TermOp, Tiling, UnaryOp, View, Work};

/// Each term's place in a fused expression.
type Ids = smallvec::SmallVec<TermId, { Expr::MAX_TERMS }>;

impl Fuser<'_> {
    /// Inlines each map that one step reads, or that is free to repeat. Going backwards, a value that is used
    /// twice finds both uses already in one step.
    pub(super) fn inline_maps(&mut self, accepts: impl Fn(&Map, &Work) -> bool) {
        for at in (0..self.steps.len()).rev() {
            let Some(draft) = &self.steps[at] else { continue };
            let (Work::Map(map), value) = (&draft.work, draft.outputs[0]) else { continue };
            let is_free = map.expr.terms.len() == 1 && map.expr.as_load().is_none();
            if !self.is_internal(value) || self.readers[value].len() > 1 && !is_free {
                continue;
            }
            let absorbed = |&reader: &usize| {
                let draft = self.steps[reader].as_ref().filter(|draft| accepts(map, &draft.work))?;
                Some((reader, absorb(&draft.work, value, map).filter(|work| self.fits(work, &draft.outputs))?))
            };
            for (reader, work) in smallvec::SmallVec::<_, 1>::from_iter(self.readers[value].iter().filter_map(absorbed))
            {
                let mut draft = self.take(reader);
                draft.work = work;
                self.put(reader, draft);
            }
            if self.readers[value].is_empty() {
                self.take(at);
            }
        }
    }
}

/// `reader` computing `map` itself in place of every load of `value`, if its kind of step can.
fn absorb(reader: &Work, value: usize, map: &Map) -> Option<Work> {
    if let Work::Map(Map { expr, per_row }) = reader
        && !map.per_row
    {
        return Some(Work::Map(Map { expr: substitute(expr, value, map)?, per_row: *per_row }));
    }
    if matches!(reader, Work::Matmul(Matmul { a, .. }) if a.rows() > Matmul::MAX_FUSED_ROWS && a.inputs().any(|read| read == value))
    {
        return None;
    }
    let mut work = reader.clone();
    let into = |expr: &mut Expr| substitute(expr, value, map).map(|fused| *expr = fused);
    match &mut work {
        Work::Map(reader) => into(&mut reader.expr).or_else(|| {
            // A function of a reduction's results joins the reduction.
            if !map.per_row || reader.expr.is_row_wise() {
                return None;
            }
            reader.per_row = true;
            reader.expr.dims.push(map.expr.width());
            reader.expr.terms.iter_mut().filter_map(|term| term.op.view_mut()).for_each(|view| view.strides.push(0));
            into(&mut reader.expr)
        })?,
        Work::Matmul(Matmul { a, branches, tiling, .. }) => {
            // An engine that the caller requires may need a plain load.
            if *tiling == Tiling::default() && a.rows() <= Matmul::MAX_FUSED_ROWS && is_cheap(&map.expr) {
                into(a)?;
            }
            if !map.expr.is_row_wise() {
                branches.iter_mut().try_for_each(|branch| into(&mut branch.epilogue))?;
            }
        }
        Work::PagedAttention(_) | Work::Assemble(_) => work.exprs_mut().into_iter().try_for_each(into)?,
        _ if map.expr.is_row_wise() => return None,
        Work::Sliding(sliding) => into(&mut sliding.epilogue)?,
        Work::Attention(attention) => attention.mask.iter_mut().try_for_each(into)?,
        _ => work.exprs_mut().into_iter().try_for_each(into)?,
    }
    let mut still_read = false;
    work.for_each_input(|input| still_read |= *input == value);
    (!still_read).then_some(work)
}

/// Whether `reader` would compute rows of an elementwise `map` more than once.
pub(super) fn is_repeated(map: &Map, reader: &Map) -> bool {
    let (source, target) = (&map.expr, &reader.expr);
    let is_elementwise = source.terms.len() > 1 && source.width() > 1 && !source.is_row_wise();
    is_elementwise && target.rows() * target.width() > source.rows() * source.width()
}

/// Whether the expression has no costly function of each element.
fn is_cheap(expr: &Expr) -> bool {
    expr.terms.iter().zip(expr.uniform_terms()).all(|(term, uniform)| match term.op {
        TermOp::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Floor | UnaryOp::Round, _) => true,
        TermOp::Unary(..) | TermOp::Binary(BinaryOp::Div, ..) => uniform,
        _ => true,
    })
}

/// `expr` with `map`'s terms in place of each load of `value`.
pub(super) fn substitute(expr: &Expr, value: usize, map: &Map) -> Option<Expr> {
    let mut fused = ExprBuilder::new(&expr.dims);
    fused.expr.terms.reserve_exact(expr.terms.len() + map.expr.terms.len() - 1);
    let mut ids = Ids::new();
    for term in &expr.terms {
        let id = match &term.op {
            TermOp::Load { input, view } if *input == value => splice(&mut fused, map, view)?,
            TermOp::Gather { input, .. } if *input == value => return None,
            op => fused.push(op.renumbered(&ids), term.dtype),
        };
        ids.push(id);
    }
    (fused.expr.terms.len() <= Expr::MAX_TERMS).then_some(fused.expr)
}

/// `map` over another space, from which `view` addresses its output.
pub(super) fn seen_through(map: &Map, dims: &[usize], view: &View) -> Option<Expr> {
    let mut moved = ExprBuilder::new(dims);
    moved.expr.terms.reserve_exact(map.expr.terms.len());
    splice(&mut moved, map, view).map(|_| moved.expr)
}

/// Adds `map`'s terms, as seen through `view`, and returns its result.
fn splice(fused: &mut ExprBuilder, map: &Map, view: &View) -> Option<TermId> {
    let (source, width) = (&map.expr, map.expr.width());
    let mut view = view.clone();
    if map.per_row {
        if view.column_stride() != 0 {
            return None;
        }
        view.offset *= width;
        view.strides.iter_mut().for_each(|stride| *stride *= width);
        *view.strides.last_mut()? = usize::from(width > 1);
    }
    let fits = if source.is_row_wise() {
        let same_rows = fused.expr.width() == width && view.column_stride() == usize::from(width > 1);
        same_rows && view.rows_align_to(width) && fused.expr.rows() <= source.rows()
    } else {
        let repeats = fused.expr.rows() * fused.expr.width() > source.rows() * width;
        !repeats || view.column_stride() == 0 || is_cheap(source)
    };
    if !fits {
        return None;
    }
    let mut ids = Ids::new();
    for term in &source.terms {
        let mut op = term.op.renumbered(&ids);
        if let Some(inner) = op.view_mut() {
            *inner = inner.compose(&source.dims, &view, &fused.expr.dims)?;
        }
        ids.push(fused.push(op, term.dtype));
    }
    ids.pop()
}
