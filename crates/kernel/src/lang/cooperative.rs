//! A subgroup's square sums; [`Cooperative`] says what each instruction does.

use super::{Builder, Val};
use crate::ir::{Cooperative, Squares, Statement};

impl Builder {
    /// Declares sums with this many rows and columns, as all of a kernel's have. They start unset.
    pub fn square_sums(&self, side: u32, count: u32) -> Vec<usize> {
        let squares = &mut self.state.borrow_mut().kernel.squares;
        *squares = Squares { side, sums: squares.sums + count as usize };
        (squares.sums - count as usize..squares.sums).collect()
    }

    /// Records an instruction.
    pub fn cooperate(&self, instruction: Cooperative) {
        self.push(Statement::Cooperative(instruction));
    }

    /// See [`Cooperative::Add`].
    pub fn add_square(&self, to: usize, from: usize, factor: Val) {
        self.cooperate(Cooperative::Add { to, from, factor: factor.id });
    }
}
