//! What a block's threads do together: exchange a tile through shared memory, reduce it and scan it.

use tilewright_graph::{DType, ReduceOp};
use tilewright_kernel::{Array, Builder, Val};

use super::Lowering;
use super::flat::Id;
use super::layout::Layout;
use crate::kernels::number::Number;

/// A tile in shared memory, until the next one is put there.
pub struct Shared<'k> {
    array: Array<'k>,
    dtype: DType,
    /// From an element's first word to its second.
    plane: u32,
}

/// A gap after every 32 words keeps the elements of a column in different banks.
fn padded(position: Val) -> Val {
    position + position / 32
}

impl<'k> Shared<'k> {
    /// The words that a tile takes.
    pub fn words(count: u32, dtype: DType) -> u32 {
        (count + count / 32) * dtype.words() as u32
    }

    pub fn read(&self, position: Val<'k>) -> Number<'k> {
        let words = (0..self.dtype.words() as u32).map(|word| self.array.get(padded(position) + word * self.plane));
        match Vec::from_iter(words)[..] {
            [word] if self.dtype == DType::Bool => Number::Word(word.cast(DType::Bool)),
            ref words => Number::of(self.dtype, words),
        }
    }

    pub fn read_all(&self, layout: &Layout) -> Vec<Number<'k>> {
        layout.positions(self.array.builder()).into_iter().map(|position| self.read(position)).collect()
    }
}

/// For each of `values`, the folds over the earlier members of its team and over all: see [`Builder::scan`].
fn across<'k>(k: &'k Builder, op: ReduceOp, [team, spacing]: [u32; 2], values: &[Number<'k>]) -> [Vec<Number<'k>>; 2] {
    let dtype = values[0].dtype();
    let numbers = |words: &[Val<'k>]| Vec::from_iter(words.chunks(dtype.words()).map(|words| Number::of(dtype, words)));
    let join = |a: &[Val<'k>], b: &[Val<'k>]| {
        numbers(a).into_iter().zip(numbers(b)).flat_map(|(a, b)| a.binary(op.join(), b).words()).collect()
    };
    let (words, identity) = (values.iter().flat_map(|value| value.words()), Number::identity(k, op, dtype).words());
    k.scan(team, spacing, words.collect(), &identity.repeat(values.len()), join).map(|words| numbers(&words))
}

/// The runs of the threads' bits whose steps are in a range, each as a team's size and spacing.
fn teams(layout: &Layout, range: std::ops::Range<u32>) -> Vec<[u32; 2]> {
    let (mut teams, mut spacing) = (Vec::new(), 1);
    for run in layout.threads.chunk_by(|a, b| range.contains(a) == range.contains(b)) {
        teams.extend(range.contains(&run[0]).then_some([1 << run.len(), spacing]));
        spacing <<= run.len();
    }
    teams
}

impl<'k> Lowering<'_, 'k> {
    /// Puts a tile in shared memory, from parts that each come with their positions.
    pub fn share(&mut self, id: Id, parts: &[(Layout, &[Number<'k>])]) -> Shared<'k> {
        let (k, tile) = (self.f.k, &self.flat.tiles[id]);
        if self.exchange.is_some() || self.depth > 0 {
            k.barrier();
        }
        let array = *self.exchange.get_or_insert_with(|| k.shared(DType::U32, 0));
        array.reserve(Shared::words(tile.count, tile.dtype));
        let shared = Shared { array, dtype: tile.dtype, plane: Shared::words(tile.count, DType::U32) };
        for (layout, values) in parts {
            for (position, value) in layout.positions(k).into_iter().zip(*values) {
                let words = if tile.dtype == DType::Bool { value.cast(DType::U32) } else { *value }.words();
                for (i, word) in (0u32..).zip(words) {
                    array.store(padded(position) + i * shared.plane, &[word], Some(layout.is_owner(k)));
                }
            }
        }
        k.barrier();
        shared
    }

    /// The fold of each row of `width` elements.
    pub fn reduce(&mut self, op: ReduceOp, width: u32, operand: Id) -> Vec<Number<'k>> {
        let layout = self.choices.home(operand);
        let own = 1 << layout.registers.iter().filter(|&&step| step < width).count();
        let partial = self.get(operand, &layout).chunks(own).map(|row| Number::fold(op, row)).collect::<Vec<_>>();
        teams(&layout, 1..width)
            .into_iter()
            .fold(partial, |partial, team| across(self.f.k, op, team, &partial)[1].clone())
    }

    /// Running folds along an axis of `n` elements that are `inner` apart, in the result's layout.
    pub fn scan(&mut self, id: Id, op: ReduceOp, [n, inner]: [u32; 2]) -> Vec<Number<'k>> {
        let (tile, layout) = (&self.flat.tiles[id], self.choices.home(id));
        let (ordered, own) = layout.as_runs(inner, n);
        let mut values = self.get(tile.operands[0], &ordered);
        for line in values.chunks_mut(own as usize) {
            (1..line.len()).for_each(|i| line[i] = line[i - 1].binary(op.join(), line[i]));
        }
        for team in teams(&layout, inner..inner * n) {
            let totals: Vec<_> = values.chunks(own as usize).map(|line| line[line.len() - 1]).collect();
            for (line, before) in values.chunks_mut(own as usize).zip(&across(self.f.k, op, team, &totals)[0]) {
                line.iter_mut().for_each(|value| *value = before.binary(op.join(), *value));
            }
        }
        ordered.pick(&values, &layout).into_iter().map(|value| value.cast(tile.dtype)).collect()
    }
}
