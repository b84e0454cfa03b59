//! Products of squares, in wgpu's extension for cooperative matrices.

use tilewright_graph::DType;

use super::Emitter;
use crate::ir::{Cooperative, Memory, Square};

impl Emitter<'_> {
    fn square_type(&self, dtype: DType, role: char) -> String {
        format!("coop_mat{0}x{0}<{dtype}, {role}>", self.kernel.squares.side)
    }

    pub fn declare_sums(&mut self) {
        let ty = self.square_type(DType::F32, 'C');
        (0..self.kernel.squares.sums).for_each(|i| self.line(format_args!("var sum{i}: {ty};")));
    }

    /// Its first unit, and the units between its lines.
    fn pointer(&self, Square { at, pitch, .. }: &Square) -> String {
        let memory = Memory::Shared(at.array);
        format!(
            "&{memory}[{}], {}u",
            self.unit_index(memory, at.index, at.offset),
            4 * pitch / self.unit(memory).bytes()
        )
    }

    pub fn cooperative(&mut self, instruction: &Cooperative) {
        match instruction {
            Cooperative::Clear(sum) => {
                let ty = self.square_type(DType::F32, 'C');
                self.line(format_args!("sum{sum} = {ty}();"));
            }
            Cooperative::Multiply { dtype, sums, a, b } => {
                self.line(format_args!("{{"));
                for (role, squares) in [('A', a), ('B', b)] {
                    for (i, square) in squares.iter().enumerate() {
                        // The suffix says that a line is a row, and the right operand's rows are depths.
                        let suffix = if square.transposed == (role == 'B') { "T" } else { "" };
                        let (ty, pointer) = (self.square_type(*dtype, role), self.pointer(square));
                        self.line(format_args!("let square{role}{i} = coopLoad{suffix}<{ty}>({pointer});"));
                    }
                }
                for (index, sum) in sums.iter().enumerate() {
                    let (i, j) = (index / b.len(), index % b.len());
                    self.line(format_args!("sum{sum} = coopMultiplyAdd(squareA{i}, squareB{j}, sum{sum});"));
                }
                self.line(format_args!("}}"));
            }
            Cooperative::Add { to, from, factor } => {
                self.line(format_args!("sum{to} = sum{to} + sum{from} * {factor};"));
            }
            Cooperative::Store { sum, to } => {
                let (suffix, pointer) = (if to.transposed { "" } else { "T" }, self.pointer(to));
                self.line(format_args!("coopStore{suffix}(sum{sum}, {pointer});"));
            }
        }
    }
}
