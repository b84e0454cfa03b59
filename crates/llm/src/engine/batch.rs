//! A step's inputs: their layout on the host, and the graph that reads them.

use tilewright_tensor::{DType, Pages, Tensor};

use super::Request;
use super::pages::Sequence;
use crate::{Decoder, Result};

/// The table row of a token that only pads a step.
const PADDING: u32 = u32::MAX;

/// Rounds a count up by at most a quarter, to one of four values in each doubling.
pub fn bucket(count: usize) -> usize {
    count.next_multiple_of((1 << count.ilog2() >> 2).max(1))
}

/// The length of a page table with room for this many pages: 8, 32, 128 and so on. Devices choose how to split a
/// sequence by it, so it has few values.
pub fn table_pages(pages: usize) -> usize {
    2 << (pages.div_ceil(2).max(4).next_power_of_two().ilog2().next_multiple_of(2))
}

/// The sizes that a program is made for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    /// Page tables, and the pages in each.
    pub tables: [usize; 2],
    /// Tokens whose logits are wanted.
    pub wanted: usize,
}

/// Kept between steps, so that they allocate nothing.
#[derive(Default)]
pub struct Batch {
    tokens: Vec<u32>,
    rows: Vec<u32>,
    positions: Vec<u32>,
    tables: Vec<u32>,
    wanted: Vec<u32>,
    is_long: Vec<u32>,
}

pub fn reset<T: Clone>(values: &mut Vec<T>, len: usize, value: T) {
    values.clear();
    values.resize(len, value);
}

impl Shape {
    /// The placeholders, in the order of [`Batch::bytes`], and the logits that follow from them.
    pub fn graph(&self, decoder: &Decoder, pools: &[Tensor]) -> Result<([Tensor; 6], Tensor)> {
        let words = |shape: &[usize]| Tensor::placeholder(DType::U32, shape);
        let (each, wanted) = (|| words(&[self.tokens]), words(&[self.wanted]));
        let (tokens, is_long) = (each(), each());
        let pages = Pages { tables: words(&self.tables), sequences: each(), positions: each() };
        let logits = decoder.forward(&tokens, &pages, pools, &wanted, &is_long.not_equals(0))?;
        Ok(([tokens, pages.sequences, pages.positions, pages.tables, wanted, is_long], logits))
    }
}

impl Batch {
    /// Lays out requests whose tokens have been appended to their sequences. The logits wanted are those after every
    /// token if `wants_all`, and else those after each request's last.
    pub fn fill(&mut self, requests: &[Request], sequences: &[Sequence], shape: Shape, wants_all: bool) {
        for words in [&mut self.tokens, &mut self.positions, &mut self.is_long] {
            reset(words, shape.tokens, 0);
        }
        reset(&mut self.rows, shape.tokens, PADDING);
        reset(&mut self.wanted, shape.wanted, 0);
        self.tables.resize(shape.tables[0] * shape.tables[1], 0);
        let mut at = 0;
        for (row, request) in requests.iter().enumerate() {
            let sequence = &sequences[request.sequence];
            self.tables[row * shape.tables[1]..][..sequence.pages.len()].copy_from_slice(&sequence.pages);
            for (position, &token) in (sequence.tokens.len() - request.tokens.len()..).zip(request.tokens) {
                (self.tokens[at], self.rows[at], self.positions[at]) = (token, row as u32, position as u32);
                self.is_long[at] = sequence.is_long.into();
                self.wanted[if wants_all { at } else { row }] = at as u32;
                at += 1;
            }
        }
    }

    /// The program's inputs, with two more at the end.
    pub fn bytes<'a>(&'a self, last: [&'a [u8]; 2]) -> [&'a [u8]; 8] {
        let all = [&self.tokens, &self.rows, &self.positions, &self.tables, &self.wanted, &self.is_long];
        std::array::from_fn(|index| {
            all.get(index).map_or_else(|| last[index - all.len()], |words| bytemuck::cast_slice(words))
        })
    }
}
