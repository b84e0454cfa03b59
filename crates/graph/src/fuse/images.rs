//! Gives convolutions and pools the elementwise work that follows, and has steps write straight into joins.

use super::Fuser;
use super::inline::{seen_through, substitute};
use crate::lower::Draft;
use crate::{Expr, Map, Part, Sizes, Sliding, Term, TermOp, View, Work};

impl Fuser<'_> {
    /// Moves an elementwise map into the last of the windows whose results it alone reads.
    pub(super) fn attach_to_windows(&mut self) {
        for at in 0..self.steps.len() {
            let Some(Draft { work: Work::Map(map), outputs }) = &self.steps[at] else { continue };
            let mut read = Sizes::from_iter(map.expr.inputs());
            read.sort_by_key(|&value| std::cmp::Reverse(self.writer[value]));
            let joined = read.iter().find_map(|&value| {
                let host = self.writer[value].filter(|_| self.is_internal(value) && self.readers[value].len() == 1)?;
                let Work::Sliding(sliding) = self.work(host)? else { return None };
                let work = Work::Sliding(Box::new(with_epilogue(sliding, value, map)?));
                // If the map needs a later value, the window waits for it.
                let position = if value == read[0] { host } else { at };
                self.fits(&work, outputs).then(|| (host, position, Draft { work, outputs: outputs.clone() }))
            });
            if let Some((host, position, draft)) = joined {
                self.take(at);
                self.take(host);
                self.put(position, draft);
            }
        }
    }

    /// Where a part of a join is a copy of a whole value, has that value's step write the part, and its other readers
    /// read it there. Outer joins go first, so that nested ones end up in them. Values then have several writers, so
    /// this is the last rule.
    pub(super) fn join_in_place(&mut self) {
        for at in (0..self.steps.len()).rev() {
            if !matches!(self.work(at), Some(Work::Assemble(_))) {
                continue;
            }
            let mut position = 0;
            while let Some(Draft { work: Work::Assemble(parts), outputs }) = &self.steps[at]
                && let Some(part) = parts.get(position)
            {
                let Some(changed) = self.rehoused(part, outputs[0]) else {
                    position += 1;
                    continue;
                };
                for (step, draft) in changed {
                    self.take(step);
                    self.put(step, draft);
                }
                let mut draft = self.take(at);
                if let Work::Assemble(parts) = &mut draft.work {
                    parts.remove(position);
                    if !parts.is_empty() {
                        self.put(at, draft);
                    }
                }
            }
        }
    }

    /// The steps that change if the value that a part copies lives in `home` instead.
    fn rehoused(&self, Part { expr, target }: &Part, home: usize) -> Option<Vec<(usize, Draft)>> {
        let (value, view) = expr.as_load()?;
        let is_whole = *view == View::dense(&expr.dims) && expr.rows() * expr.width() == self.values[value].ty.count();
        let writer = self.writer[value].filter(|_| is_whole && self.is_internal(value))?;
        // A join that takes several bindings would take them from every step that it housed.
        if self.values[home].ty.bytes() > self.limits.binding_bytes {
            return None;
        }
        // A copy costs less than what readers would lose with their wide loads.
        if self.readers[value].len() > 1 && view.rows_align_to(8) && !target.rows_align_to(8) {
            return None;
        }
        let moved = |view: &View, dims: &[usize]| {
            let moved = target.compose(&expr.dims, view, dims)?;
            // Whatever was a run of neighbours stays one.
            (view.column_stride() != 1 || moved.column_stride() == 1).then_some(moved)
        };

        let mut work = match self.work(writer)?.clone() {
            Work::Map(Map { expr, per_row: false }) => {
                Work::Assemble(vec![Part { target: View::dense(&expr.dims), expr }])
            }
            work => work,
        };
        match &mut work {
            Work::Sliding(sliding) => sliding.target = moved(&sliding.target, &sliding.epilogue.dims)?,
            Work::Assemble(parts) => {
                parts.iter_mut().try_for_each(|part| moved(&part.target, &part.expr.dims).map(|to| part.target = to))?
            }
            _ => return None,
        }
        let mut changed = vec![(writer, Draft { work, outputs: [home].into() })];
        for &reader in self.readers[value].iter() {
            let Draft { work, outputs } = self.steps[reader].as_ref()?;
            let mut work = work.clone();
            for Expr { dims, terms } in work.exprs_mut() {
                for Term { op, .. } in terms {
                    match op {
                        TermOp::Load { input, view } if *input == value => (*input, *view) = (home, moved(view, dims)?),
                        _ => {}
                    }
                }
            }
            let mut is_still_read = false;
            work.for_each_input(|input| is_still_read |= *input == value);
            changed.push((reader, (!is_still_read).then(|| Draft { work, outputs: outputs.clone() })?));
        }
        Some(changed)
    }
}

/// The window that writes `value`, computing a map of it.
fn with_epilogue(sliding: &Sliding, value: usize, map: &Map) -> Option<Sliding> {
    let (Sliding { epilogue, target, .. }, count) = (sliding, |expr: &Expr| expr.rows() * expr.width());
    if map.expr.is_row_wise() || count(&map.expr) != count(epilogue) {
        return None;
    }
    let mut outer = seen_through(map, &epilogue.dims, target)?;
    for term in &mut outer.terms {
        match &mut term.op {
            TermOp::Load { input, view } if *input == value && view == target => *view = View::dense(&epilogue.dims),
            TermOp::Load { input, .. } if *input == value => return None,
            _ => {}
        }
    }
    let epilogue = substitute(&outer, value, &Map { expr: epilogue.clone(), per_row: false })?;
    Some(Sliding { epilogue, ..sliding.clone() })
}
