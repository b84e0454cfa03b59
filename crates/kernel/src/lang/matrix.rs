//! Tensor cores and the copy engine; [`crate::ir::Matrix`] says what each instruction does.

use tilewright_graph::DType;

use super::{Array, Builder, Val, Variable};
use crate::ir::{Access, Extent, Left, Matrix, Memory, Operation, Place, Statement, Tile, TileMap};

impl<'k> Val<'k> {
    /// This float and `high`, rounded to f16 or bf16, in one word.
    pub fn pack(self, dtype: DType, high: Val<'k>) -> Val<'k> {
        self.k.compute(Operation::Pack(dtype, self.id, high.id), DType::U32)
    }
}

impl<'k> Array<'k> {
    /// The words that hold `count` elements, 16 bytes at most, from an `index` that `count` divides; or zeros where
    /// the guard is false.
    pub fn words(self, index: Val<'k>, count: u32, guard: Val<'k>) -> Vec<Val<'k>> {
        let ((index, offset), bytes) = (index.split_offset(), count * self.dtype.size() as u32);
        self.k.load(Access { memory: self.memory, index: index.id, offset, bytes, guard: Some(guard.id) })
    }

    /// A word of this shared array.
    pub fn place(self, index: Val<'k>) -> Place {
        let (Memory::Shared(array) | Memory::Buffer(array), (index, offset)) = (self.memory, index.split_offset());
        Place { array, index: index.id, offset }
    }

    /// See [`Matrix::LoadFragment`].
    pub fn load_fragment(self, index: Val<'k>, transposed: bool) -> [Val<'k>; 4] {
        let words = [(); 4].map(|()| self.k.state.borrow_mut().value(DType::U32, None));
        self.k.matrix(Matrix::LoadFragment { words, at: self.place(index), transposed });
        words.map(|id| Val { k: self.k, id })
    }

    /// Starts a copy from this buffer; see [`Matrix::Fetch`].
    pub fn fetch(self, index: Val<'k>, bytes: Val<'k>, to: Place, is_kept: bool) {
        let (Memory::Buffer(buffer) | Memory::Shared(buffer)) = self.memory;
        self.k.matrix(Matrix::Fetch { buffer, index: index.id, bytes: bytes.id, to, is_kept });
    }

    /// Lets the copy engine read this buffer, `lines` lines at a time, and returns the map's number.
    pub fn tile_map(self, lines: u32, extent: Extent) -> usize {
        let (Memory::Buffer(buffer) | Memory::Shared(buffer), state) = (self.memory, &mut *self.k.state.borrow_mut());
        state.kernel.maps.push(TileMap { buffer, lines, argument: state.arguments.len() });
        state.arguments.extend(bytemuck::cast_slice::<_, u32>(&[extent]));
        state.kernel.maps.len() - 1
    }
}

impl Left {
    /// A fragment of these words.
    pub fn fragment(words: [Val; 4]) -> Left {
        Left::Fragment(words.map(|word| word.id))
    }
}

impl Builder {
    /// Records an instruction that names no value.
    pub fn matrix(&self, instruction: Matrix) {
        self.push(Statement::Matrix(instruction));
    }

    /// The warps in which the condition holds run `body` beside the others, and then end.
    pub fn fork(&self, condition: Val, body: impl FnOnce()) {
        self.push(Statement::Fork(condition.id, self.nested(false, body)));
    }

    /// See [`Matrix::Multiply`]; there are four sums.
    pub fn multiply(&self, dtype: DType, sums: &[Variable], a: [Val; 4], b: [Val; 2]) {
        let sums = std::array::from_fn(|i| sums[i].index);
        self.matrix(Matrix::Multiply { dtype, sums, a: a.map(|word| word.id), b: b.map(|word| word.id) });
    }

    /// See [`Matrix::GroupMultiply`].
    pub fn group_multiply(&self, dtype: DType, sums: &[Variable], a: Left, b: Tile, accumulate: Val) {
        let sums = sums.iter().map(|sum| sum.index).collect();
        self.matrix(Matrix::GroupMultiply { dtype, sums, a, b, accumulate: accumulate.id });
    }

    /// See [`Matrix::Await`].
    pub fn await_signal(&self, signal: Place, parity: Val) {
        self.matrix(Matrix::Await { signal, parity: parity.id });
    }

    /// See [`Matrix::Copy`].
    pub fn copy_tile(&self, map: usize, coordinates: [Val; 4], to: Place, signal: Place) {
        self.matrix(Matrix::Copy { map, coordinates: coordinates.map(|value| value.id), to, signal });
    }
}
