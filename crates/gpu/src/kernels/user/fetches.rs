//! Operands of warps' products that threads copy to shared memory some rounds ahead, without waiting for them.

use tilewright_kernel::Val;
use tilewright_kernel::ir::Matrix;

use super::Lowering;
use super::choices::Plain;
use super::flat::{Id, Item, Kind, Loop};
use super::layout::Layout;
use super::product::Prepared;
use crate::kernels::tiles::staged::Padded;

pub struct Fetch<'k> {
    /// The product, and which of its operands.
    serves: (Id, usize),
    plain: Plain,
    /// With a plane for each stage.
    pub padded: Padded<'k>,
}

impl<'k> Lowering<'_, 'k> {
    /// Sets up the stages of each such operand.
    pub fn open_fetches(&mut self) {
        for (id, it) in self.flat.products().filter(|_| self.stages > 1) {
            for (which, plain) in self.choices.fetched(id).into_iter().enumerate() {
                let Some(plain) = plain else { continue };
                let padded = Padded::new(self.f.k, [plain.rows, it.k], plain.is_transposed, self.stages);
                self.fetches.push(Fetch { serves: (id, which), plain, padded });
            }
        }
    }

    /// Before a loop, starts the copies for its first rounds. In a round, waits for its own and starts one more.
    pub fn fetch_ahead(&mut self, it: &Loop, count: Val<'k>, round: Option<Val<'k>>) {
        let own = self.fetches_in(it);
        let (k, lead) = (self.f.k, self.stages - 1);
        if own.is_empty() {
            return;
        }
        if round.is_some() {
            k.matrix(Matrix::FetchWait(lead - 1));
        }
        if self.depth > 0 {
            k.barrier();
        }
        for later in round.map_or_else(|| (0..lead).map(|round| k.uint(round)).collect(), |round| vec![round + lead]) {
            self.in_round(it, later, |this| own.iter().for_each(|&at| this.fetch(at, later, later.lt(count))));
            k.matrix(Matrix::FetchCommit);
        }
        for (Fetch { serves, padded, .. }, round) in own.iter().filter_map(|&at| Some((&self.fetches[at], round?))) {
            self.prepared.insert(*serves, Prepared::Padded(padded.plane(round % self.stages)));
        }
    }

    /// After a loop, waits for the copies that were started for rounds past its end.
    pub fn end_fetches(&self, it: &Loop) {
        if !self.fetches_in(it).is_empty() {
            self.f.k.matrix(Matrix::FetchWait(0));
        }
    }

    fn fetches_in(&self, it: &Loop) -> Vec<usize> {
        (0..self.fetches.len()).filter(|&at| Item::has(&it.body, self.fetches[at].plain.read)).collect()
    }

    fn fetch(&mut self, at: usize, round: Val<'k>, is_wanted: Val<'k>) {
        let (k, read) = (self.f.k, &self.flat.tiles[self.fetches[at].plain.read]);
        let indices: Vec<_> = read.operands.iter().map(|&index| self.scalar(index)).collect();
        let (Kind::Read(_, shape), Fetch { plain, padded, .. }) = (&read.kind, &self.fetches[at]) else {
            unreachable!("a read is fetched")
        };
        let array = &self.inputs[plain.input];
        let layout = Layout::in_whole_runs(read.count, self.choices.block, array.class.runs(shape));
        let (ordered, run, places) = array.runs(shape, &indices, &layout);
        let [along, lines] = [0, 1].map(|axis| ordered.along(shape, plain.order[axis]).positions(k));
        k.when(layout.is_owner(k), || {
            for (first, (position, is_inside)) in (0..).step_by(run as usize).zip(places) {
                let (to, is_read) =
                    (padded.plane(round % self.stages).place([lines[first], along[first]]), is_inside & is_wanted);
                array.elements.array.fetch(is_read.select(position, 0), is_read.select(16, 0), to, false);
            }
        });
    }
}
