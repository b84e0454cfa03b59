//! Operands that Hopper's copy engine brings. In a loop it runs some rounds ahead of the products.

use tilewright_graph::{DType, Strided};
use tilewright_kernel::{Val, Variable};

use super::Lowering;
use super::arrays::extent;
use super::choices::Plain;
use super::flat::{Id, Item, Kind, Loop};
use crate::kernels::tiles::ring::{Panels, Ring, Stage};

pub struct Stream<'f, 'k> {
    /// The product, and which of its operands.
    pub serves: (Id, usize),
    pub plain: Plain,
    pub panels: Panels,
    pub ring: Ring<'f, 'k>,
    /// The rounds by which copies lead.
    lead: u32,
    /// The tiles that have been read, and the one that is being read.
    used: Variable<'k>,
    pub stage: Option<Stage<'k>>,
}

impl Stream<'_, '_> {
    /// The shared memory that one stage fewer would save.
    pub fn stage_bytes(&self) -> u32 {
        if self.lead > 0 { 4 * self.panels.words() } else { 0 }
    }
}

impl<'k> Lowering<'_, 'k> {
    /// Sets up a ring for each such operand.
    pub fn open_streams(&mut self, inputs: &[Strided]) {
        let (f, k) = (self.f, self.f.k);
        for (id, it) in self.flat.products() {
            for (which, plain) in self.choices.mapped(id).into_iter().enumerate() {
                let Some(plain) = plain else { continue };
                let (read, array) = (&self.flat.tiles[plain.read], self.inputs[plain.input].elements.array);
                let extent = extent(&inputs[plain.input], &plain.order);
                let panels = Panels::new(array, extent, [plain.rows, it.k], plain.is_transposed);
                let stages = if read.depth > 0 && read.is_foreseen { self.stages } else { 1 };
                // With a stage to spare, the thread that starts a copy seldom waits for other warps.
                let (ring, lead) = (
                    Ring::new(f, k.shared(DType::U32, stages * panels.words()), stages, panels.words()),
                    stages - 1 - u32::from(stages > 2),
                );
                let used = k.variable(k.uint(0));
                self.streams.push(Stream { serves: (id, which), plain, panels, ring, lead, used, stage: None });
            }
        }
        if !self.streams.is_empty() {
            Ring::start(f, self.streams.iter().map(|stream| &stream.ring), k.threads());
        }
    }

    /// The streams whose reads are in this body.
    fn streams_in(&self, body: &[Item]) -> Vec<usize> {
        (0..self.streams.len()).filter(|&at| Item::has(body, self.streams[at].plain.read)).collect()
    }

    /// If `when` holds, starts the copy of the tile that is `ahead` after the next to be read.
    fn fill(&mut self, at: usize, ahead: u32, when: Val<'k>) {
        let (k, read) = (self.f.k, &self.flat.tiles[self.streams[at].plain.read]);
        let indices: Vec<_> = read.operands.iter().map(|&index| self.scalar(index)).collect();
        let (Kind::Read(_, shape), stream) = (&read.kind, &self.streams[at]) else {
            unreachable!("a stream is a read")
        };
        let origin = self.inputs[stream.plain.input].origin(shape, &indices);
        let coordinates = [0, 1, 2, 3].map(|i| stream.plain.order.get(i).map_or(k.uint(0), |&axis| origin[axis]));
        k.when(when & k.thread().equals(0), || {
            stream.panels.copy(&stream.ring.to_fill(stream.used.get() + ahead), 0, coordinates);
        });
    }

    /// Starts copies for a loop's later rounds: all that lead before the loop, and then one more in each `round`.
    pub fn fill_ahead(&mut self, it: &Loop, count: Val<'k>, round: Option<Val<'k>>) {
        let (streams, first) = (self.streams_in(&it.body), round.unwrap_or(self.f.k.uint(0)));
        for ahead in 0..=streams.iter().map(|&at| self.streams[at].lead).max().unwrap_or(0) {
            for &at in &streams {
                let lead = self.streams[at].lead;
                if if round.is_some() { ahead == lead && lead > 0 } else { ahead < lead } {
                    self.in_round(it, first + ahead, |this| {
                        this.fill(at, ahead, this.f.k.uint(ahead).lt(count - first))
                    });
                }
            }
        }
    }

    /// Starts the copies of a read that nothing has started ahead of time.
    pub fn fill_now(&mut self, read: Id) {
        for at in 0..self.streams.len() {
            if self.streams[at].plain.read == read && self.streams[at].lead == 0 {
                self.fill(at, 0, self.f.always());
            }
        }
    }

    /// Waits for the tile of a product's operand, if that is a stream's.
    pub fn await_stream(&mut self, serves: (Id, usize)) -> Option<usize> {
        let at = self.streams.iter().position(|stream| stream.serves == serves)?;
        let stream = &mut self.streams[at];
        stream.stage = Some(stream.ring.to_read(stream.used.get()));
        Some(at)
    }

    /// Frees the stages that a body has read.
    pub fn release_streams(&mut self, body: &[Item]) {
        for at in self.streams_in(body) {
            let Stream { ring, used, .. } = &self.streams[at];
            ring.release(used.get(), self.f.always());
            used.set(used.get() + 1);
        }
    }
}
