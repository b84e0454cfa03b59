//! Joins matmuls that share their left operand, and gives them the elementwise work that follows.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Fuser;
use super::inline::{seen_through, substitute};
use crate::lower::Draft;
use crate::{Branch, Map, Matmul, Sizes, TermOp, View, Work};

/// The most matrices that one step multiplies by.
const MAX_MATRICES: usize = 4;

impl Fuser<'_> {
    /// Moves a matmul into an earlier one with the same left operand, if its right operand is ready by then.
    pub(super) fn join_sibling_matmuls(&mut self) {
        let mut hosts: FxHashMap<_, usize> = FxHashMap::default();
        for at in 0..self.steps.len() {
            let Some(Work::Matmul(Matmul { a, branches, tiling, whole })) = self.work(at) else { continue };
            let key = (a.clone(), *tiling, *whole, branches[0].layouts.is_empty());
            let mut added = Sizes::from_iter(branches.iter().flat_map(|branch| branch.matrices[0].inputs()));
            let ready = added.iter().filter_map(|&value| self.writer[value]).max();
            added.extend(self.steps[at].iter().flat_map(|guest| &guest.outputs));
            let host = hosts.get(&key).copied().filter(|&host| {
                let Some(Draft { work: work @ Work::Matmul(m), outputs }) = &self.steps[host] else { return false };
                m.branches.len() + branches.len() <= MAX_MATRICES
                    && ready < Some(host)
                    && self.fits(work, &[&added[..], outputs].concat())
            });
            let Some(host) = host else {
                hosts.insert(key, at);
                continue;
            };
            let (guest, mut joined) = (self.take(at), self.take(host));
            if let (Work::Matmul(joined), Work::Matmul(guest)) = (&mut joined.work, guest.work) {
                joined.branches.extend(guest.branches);
            }
            joined.outputs.extend(guest.outputs);
            self.put(host, joined);
        }
    }

    /// Moves an elementwise map into the matmul whose outputs it alone reads.
    pub(super) fn attach_epilogues(&mut self) {
        for at in 0..self.steps.len() {
            if let Some((host, position, draft)) = self.with_epilogue(at)
                && self.fits(&draft.work, &draft.outputs)
            {
                self.take(at);
                self.take(host);
                self.put(position, draft);
            }
        }
    }

    /// The matmul that can take the map at `at`, where the joined step must run, and that step.
    fn with_epilogue(&self, at: usize) -> Option<(usize, usize, Draft)> {
        let Draft { work: Work::Map(map), outputs: results } = self.steps[at].as_ref()? else { return None };
        let writers = map.expr.inputs().filter_map(|value| self.writer[value]);
        let host = writers.clone().filter(|&step| matches!(self.work(step), Some(Work::Matmul(_)))).max()?;
        let Draft { work: Work::Matmul(matmul), outputs } = self.steps[host].as_ref()? else { return None };

        let (taken, kept): (SmallVec<_, MAX_MATRICES>, SmallVec<_, MAX_MATRICES>) = outputs
            .iter()
            .copied()
            .zip(&matmul.branches)
            .partition(|(value, _)| map.expr.inputs().any(|read| read == *value));
        let private = taken.iter().all(|&(value, _)| self.is_internal(value) && self.readers[value].len() == 1);
        // If the map needs a later value, the matmul waits for it, which its other outputs' readers cannot.
        let position = if writers.max() == Some(host) { host } else { at };
        if !private || map.expr.is_row_wise() || position == at && !kept.is_empty() {
            return None;
        }
        let joined = join(&taken, map)?;
        let (outputs, branches): (Sizes, _) =
            kept.into_iter().map(|(v, branch)| (v, branch.clone())).chain([(results[0], joined)]).unzip();
        Some((
            host,
            position,
            Draft { work: Work::Matmul(Matmul { a: matmul.a.clone(), branches, ..*matmul }), outputs },
        ))
    }
}

/// One branch that computes `map` from the products of the `taken` branches.
fn join(taken: &[(usize, &Branch)], map: &Map) -> Option<Branch> {
    let dims = &taken[0].1.epilogue.dims;
    let count = |dims: &[usize]| dims.iter().product::<usize>();
    if count(&map.expr.dims) != count(dims) || taken.iter().any(|(_, branch)| branch.epilogue.dims != *dims) {
        return None;
    }
    let dense = View::dense(dims);
    let mut epilogue = seen_through(map, dims, &dense)?;
    let mut matrices = Vec::with_capacity(taken.len());
    for &(value, branch) in taken {
        let elsewhere = |op: &TermOp| matches!(op, TermOp::Load { input, view } if *input == value && *view != dense);
        if epilogue.terms.iter().any(|term| elsewhere(&term.op)) {
            return None;
        }
        let mut expr = branch.epilogue.clone();
        for term in &mut expr.terms {
            if let TermOp::Product(index) = &mut term.op {
                *index += matrices.len();
            }
        }
        epilogue = substitute(&epilogue, value, &Map { expr, per_row: false })?;
        matrices.extend(branch.matrices.iter().cloned());
    }
    let layouts = taken.iter().flat_map(|(_, branch)| &branch.layouts).copied().collect();
    Some(Branch { matrices, layouts, epilogue })
}
