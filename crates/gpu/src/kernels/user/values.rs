//! A tile's values in whatever layout they are wanted.
//!
//! A request passes through views and arithmetic to the reads, which load just those elements. Only where it meets a
//! tile that is held in another layout do values go through shared memory.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tilewright_graph::DType;
use tilewright_kernel::Val;
use tilewright_kernel::tile;

use super::Lowering;
use super::flat::{Id, Kind, Space};
use super::layout::Layout;
use crate::kernels::number::Number;

/// Values by tile and sorted layout.
pub type Known<'k> = FxHashMap<(Id, Layout), Rc<[Number<'k>]>>;

impl<'k> Lowering<'_, 'k> {
    /// A tile's values in a bitwise layout.
    pub fn get(&mut self, id: Id, layout: &Layout) -> Vec<Number<'k>> {
        let mut waiting = vec![(id, layout.sorted())];
        while let Some(top) = waiting.last().cloned() {
            if self.find(&top).is_some() {
                waiting.pop();
                continue;
            }
            let needs = self.needs(top.0, &top.1);
            let found = needs.iter().map(|(id, layout)| {
                let key = (*id, layout.sorted());
                self.find(&key).map(|values| key.1.pick(values, layout)).ok_or(key)
            });
            match found.collect::<Result<Vec<_>, _>>() {
                Err(missing) => waiting.push(missing),
                Ok(operands) => {
                    let values = self.compute(top.0, &top.1, &needs, &operands);
                    self.remember(top.0, top.1, values);
                }
            }
        }
        let key = (id, layout.sorted());
        self.find(&key).map_or(Vec::new(), |values| key.1.pick(values, layout))
    }

    /// The same for a tile of at most 32 bits.
    pub fn words(&mut self, id: Id, layout: &Layout) -> Vec<Val<'k>> {
        self.get(id, layout).into_iter().map(Number::word).collect()
    }

    pub fn scalar(&mut self, id: Id) -> Val<'k> {
        self.words(id, &self.everywhere())[0]
    }

    /// The layout of a scalar.
    pub fn everywhere(&self) -> Layout {
        Layout::new(1, self.choices.block, [])
    }

    /// Keeps values until the end of the innermost scope.
    pub fn remember(&mut self, id: Id, layout: Layout, values: Vec<Number<'k>>) {
        self.known.last_mut().map(|known| known.insert((id, layout), values.into()));
    }

    fn find(&self, key: &(Id, Layout)) -> Option<&[Number<'k>]> {
        self.known.iter().rev().find_map(|known| known.get(key)).map(|values| &values[..])
    }

    /// What a tile is computed from in a layout.
    fn needs(&self, id: Id, layout: &Layout) -> Vec<(Id, Layout)> {
        let tile = &self.flat.tiles[id];
        let (home, all) = (
            |id| (id, self.choices.home(id)),
            |layout: &Layout| tile.operands.iter().map(|&id| (id, layout.clone())).collect(),
        );
        match &tile.kind {
            kind if kind.is_held() => vec![home(id)],
            Kind::View(Space { dims, view }) => match layout.through(dims, view) {
                moved if moved.is_bitwise() => all(&moved),
                _ => vec![home(tile.operands[0])],
            },
            Kind::Gather(..) => vec![home(tile.operands[0]), (tile.operands[1], layout.clone())],
            Kind::Read(read, _) if !read.is_indexed => all(&self.everywhere()),
            _ => all(layout),
        }
    }

    fn compute(&mut self, id: Id, layout: &Layout, needs: &[(Id, Layout)], x: &[Vec<Number<'k>>]) -> Vec<Number<'k>> {
        let (tile, k) = (&self.flat.tiles[id], self.f.k);
        let each = |value: &dyn Fn(usize) -> Number<'k>| (0..1 << layout.registers.len()).map(value).collect();
        let constant = |word| Number::constant(tile.dtype, word, |dtype, word| k.constant(dtype, word));
        match &tile.kind {
            Kind::Const(word) => each(&|_| constant(*word)),
            Kind::Number(number) => vec![Number::Word(self.number(*number))],
            Kind::Index(Space { dims, view }) => {
                layout.through(dims, view).positions(k).into_iter().map(Number::Word).collect()
            }
            Kind::Unary(op) => each(&|i| Number::Word(x[0][i].word().unary(*op))),
            Kind::Binary(op) => each(&|i| x[0][i].binary(*op, x[1][i])),
            Kind::Select => each(&|i| x[1][i].or_else(x[0][i].word(), x[2][i])),
            Kind::Cast => each(&|i| x[0][i].cast(tile.dtype)),
            Kind::Bitcast => each(&|i| Number::of(tile.dtype, &x[0][i].words())),
            Kind::Read(read, _) if read.is_indexed => {
                each(&|i| self.inputs[read.input].element(*read, x.iter().map(|along| along[i].word())))
            }
            Kind::Read(read, shape) => {
                let indices: Vec<_> = x.iter().map(|index| index[0].word()).collect();
                self.inputs[read.input].load(*read, shape, &indices, layout)
            }
            Kind::View(Space { dims, view }) => match layout.through(dims, view) {
                moved if moved.is_bitwise() => x[0].clone(),
                moved => self.share(needs[0].0, &[(needs[0].1.clone(), &x[0])]).read_all(&moved),
            },
            Kind::Gather(Space { dims, view }, [rows, stride]) => {
                let (table, starts) =
                    (self.share(needs[0].0, &[(needs[0].1.clone(), &x[0])]), layout.through(dims, view).positions(k));
                each(&|i| {
                    let index = x[1][i].word().bitcast(DType::U32);
                    table.read(starts[i] + index.min(rows - 1) * *stride).or_else(index.lt(*rows), constant(0))
                })
            }
            _ if needs[0].1.threads == layout.threads => needs[0].1.pick(&x[0], layout),
            _ => self.share(id, &[(needs[0].1.clone(), &x[0])]).read_all(layout),
        }
    }

    pub fn number(&self, number: tile::Number) -> Val<'k> {
        match number {
            tile::Number::Position(axis) => self.position[axis],
            tile::Number::InputSize(input, axis) => self.inputs[input].sizes[axis],
            tile::Number::OutputSize(output, axis) => self.outputs[output].sizes[axis],
            tile::Number::Scalar(index) => self.scalars[index],
        }
    }
}
