//! Has attention store its heads side by side, where a copy would put them so.

use super::Fuser;
use crate::{Map, View, Work};

impl Fuser<'_> {
    pub(super) fn join_heads(&mut self) {
        for at in 0..self.steps.len() {
            let Some(host) = self.transposed_attention(at) else { continue };
            let (copy, mut draft) = (self.take(at), self.take(host));
            if let Work::Attention(attention) = &mut draft.work {
                attention.joins_heads = true;
            }
            draft.outputs = copy.outputs;
            self.put(host, draft);
        }
    }

    /// The attention whose output only the step at `at` reads, to exchange its heads and queries.
    fn transposed_attention(&self, at: usize) -> Option<usize> {
        let Work::Map(Map { expr, per_row: false }) = self.work(at)? else { return None };
        let (value, view) = expr.as_load()?;
        let host = self.writer[value].filter(|_| self.is_internal(value) && self.readers[value].len() == 1)?;
        let Work::Attention(attention) = self.work(host)? else { return None };
        let mut dims = attention.q.dims.clone();
        dims[3] = attention.v.width();
        let mut wanted = View::dense(&dims);
        dims.swap(1, 2);
        wanted.strides.swap(1, 2);
        (!attention.joins_heads && dims[2] > 1 && dims[1] > 1 && expr.dims == dims && *view == wanted).then_some(host)
    }
}
