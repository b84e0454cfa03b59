use tilewright_graph::DType;

use super::{Builder, Operand, Val};
use crate::ir::{Access, Memory, Statement, Unary};

/// A buffer or a shared array of elements of at most 32 bits. Elements are widened to their computed type on load, and narrowed on store.
#[derive(Clone, Copy)]
pub struct Array<'k> {
    pub(super) k: &'k Builder,
    pub(super) memory: Memory,
    pub(super) dtype: DType,
}

impl<'k> Array<'k> {
    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The kernel that it belongs to.
    pub fn builder(self) -> &'k Builder {
        self.k
    }

    /// Lengthens a shared array to at least `len` elements.
    pub fn reserve(self, len: u32) {
        if let Memory::Shared(index) = self.memory {
            let words = &mut self.k.state.borrow_mut().kernel.shared[index];
            *words = len.max(*words);
        }
    }

    /// One element.
    pub fn get(self, index: impl Operand<'k>) -> Val<'k> {
        self.load(index.within(self.k), 1, None)[0]
    }

    /// Stores one element.
    pub fn set(self, index: impl Operand<'k>, value: Val<'k>) {
        self.store(index.within(self.k), &[value], None);
    }

    /// `count` elements, a power of two that divides `index`, or zeros where the guard is false.
    pub fn load(self, index: Val<'k>, count: u32, guard: Option<Val<'k>>) -> Vec<Val<'k>> {
        let words: Vec<_> = self.accesses(index, count, guard).flat_map(|access| self.k.load(access)).collect();
        let per_word = 4 / self.dtype.size() as u32;
        (0..count).map(|i| words[(i / per_word) as usize].element(self.dtype, i % per_word)).collect()
    }

    /// Stores values of the array's type where the guard holds. Their count is a power of two that divides `index`.
    pub fn store(self, index: Val<'k>, values: &[Val<'k>], guard: Option<Val<'k>>) {
        let pack = |values: &[Val<'k>]| {
            let shifted =
                values.iter().zip(0u32..).map(|(&value, i)| self.bits(value) << (i * 8 * self.dtype.size() as u32));
            shifted.fold(self.k.uint(0), |word, bits| word | bits).id
        };
        let words: Vec<_> = values.chunks(4 / self.dtype.size()).map(pack).collect();
        for (access, words) in self.accesses(index, values.len() as u32, guard).zip(words.chunks(4)) {
            self.k.push(Statement::Store(words.to_vec(), access));
        }
    }

    fn accesses(self, index: Val, count: u32, guard: Option<Val>) -> impl Iterator<Item = Access> + use<> {
        let size = self.dtype.size() as u32;
        let (bytes, (index, offset)) = ((count * size).min(16), index.split_offset());
        let guard = guard.filter(|guard| guard.as_constant() != Some(1)).map(|guard| guard.id);
        let first = Access { memory: self.memory, index: index.id, offset, bytes, guard };
        (0..count).step_by((bytes / size) as usize).map(move |more| Access { offset: offset + more, ..first })
    }

    /// A value as it is stored, in a word's low bits.
    fn bits(self, value: Val<'k>) -> Val<'k> {
        match self.dtype {
            DType::Bool => value.cast(DType::U32),
            DType::F16 => value.primitive(Unary::ToHalf, DType::U32),
            DType::BF16 => value.bitcast(DType::U32) >> 16,
            dtype if dtype.size() < 4 => value.bitcast(DType::U32) & ((1 << (8 * dtype.size())) - 1),
            _ => value.bitcast(DType::U32),
        }
    }
}

impl<'k> Val<'k> {
    /// The `lane`th element of this word, in its computed type.
    pub fn element(self, dtype: DType, lane: u32) -> Val<'k> {
        match dtype {
            DType::Bool => (self & (0xff << (8 * lane))).cast(DType::Bool),
            DType::F16 => (self >> (16 * lane)).primitive(Unary::FromHalf, DType::F32),
            DType::BF16 => if lane == 0 { self << 16 } else { self & 0xffff_0000 }.bitcast(DType::F32),
            dtype if dtype.size() < 4 => (self >> (8 * dtype.size() as u32 * lane)).cast(dtype),
            dtype => self.bitcast(dtype),
        }
    }
}
