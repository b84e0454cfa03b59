//! Tensor cores and the copy engine.
//!
//! What is asynchronous happens as late as it may: a copy's destination is unwritten from its start until someone has
//! waited for it, and a warpgroup's product reads its operands only when it is waited for.

use std::collections::VecDeque;

use half::{bf16, f16};
use rustc_hash::FxHashMap;
use tilewright_graph::DType;

use super::block::{Machine, Outcome};
use crate::ir::{Left, Matrix, Place, Tile, TileMap, Value};

const WARP: usize = 32;
const GROUP: usize = 128;

/// A shared array and a byte in it.
type Address = (usize, usize);
/// Rows of 16 depths.
type Rows = Vec<[f32; 16]>;

/// A block's work in flight.
#[derive(Default)]
pub(super) struct InFlight {
    signals: FxHashMap<Address, Signal>,
    open: Vec<Product>,
    batches: VecDeque<Vec<Product>>,
    /// Threads' own copies. All threads close and wait for their batches together.
    fetching: Vec<(Address, [u8; 16])>,
    fetches: VecDeque<Vec<(Address, [u8; 16])>>,
}

#[derive(Default)]
struct Signal {
    count: u32,
    arrived: u32,
    /// Bytes announced less bytes copied.
    owed: i64,
    phase: u32,
    copied: Vec<(Address, Vec<u8>)>,
    landed: Vec<(Address, Vec<u8>)>,
}

struct Product {
    dtype: DType,
    first_thread: usize,
    sums: Vec<usize>,
    a: Result<Rows, (Address, Tile)>,
    b: (Address, Tile),
    accumulate: bool,
}

impl InFlight {
    /// Whether a product that has not been waited for writes this variable.
    pub fn writes(&self, variable: usize) -> bool {
        self.batches.iter().flatten().chain(&self.open).any(|product| product.sums.contains(&variable))
    }

    fn signal(&mut self, address: Address) -> Result<&mut Signal, String> {
        self.signals.get_mut(&address).ok_or("a signal is used before it is set up".into())
    }
}

impl Signal {
    fn settle(&mut self) -> Outcome {
        if (self.arrived, self.owed) == (self.count, 0) {
            (self.arrived, self.phase) = (0, self.phase ^ 1);
            self.landed.append(&mut self.copied);
        }
        if self.arrived > self.count { Err("a signal gets too many arrivals".into()) } else { Ok(()) }
    }
}

fn widen(dtype: DType, bits: u16) -> f32 {
    if dtype == DType::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() }
}

/// `sum` plus the products, rounded once, toward zero.
pub(super) fn add_toward_zero(sum: f32, a: &[f32], b: &[f32]) -> f32 {
    let exact = a.iter().zip(b).fold(f64::from(sum), |sum, (&a, &b)| sum + f64::from(a) * f64::from(b));
    f64::from_bits(exact.to_bits() >> 29 << 29) as f32
}

/// Where the 128-byte permutation puts a byte.
fn permuted(byte: usize) -> usize {
    byte ^ ((byte >> 7 & 7) << 4)
}

/// The first thread of each run of `size` that is active, as all of it must then be.
pub(super) fn teams(active: &[bool], size: usize) -> Result<Vec<usize>, String> {
    if active.chunks(size).any(|team| team.contains(&true) && (team.contains(&false) || team.len() < size)) {
        return Err(format!("a matrix instruction lacks some of its {size} threads"));
    }
    Ok((0..active.len()).step_by(size).filter(|&first| active[first]).collect())
}

impl Machine<'_> {
    pub fn address(&self, place: Place, thread: usize) -> Address {
        (place.array, (self.words(place.index)[thread] as usize + place.offset as usize) * 4)
    }

    /// Eight 16-bit elements of shared memory.
    fn piece(&self, (array, byte): Address) -> Result<[u16; 8], String> {
        let binding = &self.shared[array].0;
        if byte + 16 > binding.bytes || !byte.is_multiple_of(16) {
            return Err(format!("a matrix operand at byte {byte} of shared{array} is out of bounds or misaligned"));
        }
        let piece = binding.memory.lock().read(byte, 16).map(bytemuck::pod_read_unaligned);
        piece.ok_or_else(|| format!("a matrix operand at byte {byte} of shared{array} reads unwritten memory"))
    }

    fn tile(&self, dtype: DType, ((array, start), tile): (Address, Tile), rows: usize) -> Result<Rows, String> {
        let mut out = vec![[0.0; 16]; rows];
        for piece in 0..2 * rows {
            let (row, depth, byte) = match tile.transposed {
                None => (piece / 2, piece % 2 * 8, piece / 2 * 128 + piece % 2 * 16),
                Some(words) => (
                    piece / 16 * 8,
                    piece % 16,
                    piece / 128 * words as usize * 4 + piece % 16 * 128 + piece / 16 % 8 * 16,
                ),
            };
            for (i, bits) in self.piece((array, permuted(start + byte)))?.into_iter().enumerate() {
                let (row, depth) = if tile.transposed.is_some() { (row + i, depth) } else { (row, depth + i) };
                out[row][depth] = widen(dtype, bits);
            }
        }
        Ok(out)
    }

    /// The rows in a warp's words, which go down the rows in eights and then along the depth.
    fn fragment(&self, dtype: DType, words: &[Value], warp: usize) -> Rows {
        let eights = words.len() / 2;
        let element = |row: usize, depth: usize| {
            let word = self.words(words[row / 8 + depth / 8 * eights])[warp + row % 8 * 4 + depth % 8 / 2];
            widen(dtype, (word >> (depth % 2 * 16)) as u16)
        };
        (0..8 * eights).map(|row| std::array::from_fn(|depth| element(row, depth))).collect()
    }

    /// Adds the products to the sums of the warps from `first`, rounding toward zero as tensor cores do.
    fn multiply(&mut self, first: usize, sums: &[usize], a: &Rows, b: &Rows, accumulate: bool) {
        for thread in 0..2 * a.len() {
            for (i, variable) in sums.iter().enumerate() {
                let (row, column) =
                    (thread / WARP * 16 + thread % WARP / 4 + i % 4 / 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2);
                let sum = &mut self.variables[variable * self.threads + first + thread];
                let start = if accumulate { f32::from_bits(*sum) } else { 0.0 };
                *sum = add_toward_zero(start, &a[row], &b[column]).to_bits();
            }
        }
    }

    /// Whether every active thread is past its wait. If so, what the signal's copies brought is now there.
    pub fn has_passed(&mut self, signal: Place, parity: Value, active: &[bool]) -> Result<bool, String> {
        for thread in (0..self.threads).filter(|&thread| active[thread]) {
            let (address, parity) = (self.address(signal, thread), self.words(parity)[thread]);
            let signal = self.in_flight.signal(address)?;
            if signal.phase == parity {
                return Ok(false);
            }
            signal
                .landed
                .drain(..)
                .for_each(|((array, byte), bytes)| self.shared[array].0.memory.lock().write(byte, &bytes));
        }
        Ok(true)
    }

    pub fn matrix(&mut self, instruction: &Matrix, active: &[bool]) -> Outcome {
        let mut threads = (0..active.len()).filter(|&thread| active[thread]);
        match instruction {
            Matrix::LoadFragment { words, at, transposed } => {
                teams(active, WARP)?.into_iter().try_for_each(|warp| self.load_fragment(words, *at, *transposed, warp))
            }
            Matrix::Multiply { dtype, sums, a, b } => teams(active, WARP).map(|warps| {
                for warp in warps {
                    self.multiply(warp, sums, &self.fragment(*dtype, a, warp), &self.fragment(*dtype, b, warp), true);
                }
            }),
            &Matrix::GroupMultiply { dtype, ref sums, a, b, accumulate } => teams(active, GROUP).map(|groups| {
                for first_thread in groups {
                    let located = |tile: Tile| (self.address(tile.at, first_thread), tile);
                    let a = match a {
                        Left::Tile(tile) => Err(located(tile)),
                        Left::Fragment(words) => Ok((0..4)
                            .flat_map(|warp| self.fragment(dtype, &words, first_thread + warp * WARP))
                            .collect()),
                    };
                    let (b, accumulate) = (located(b), self.words(accumulate)[first_thread] != 0);
                    self.in_flight.open.push(Product { dtype, first_thread, sums: sums.clone(), a, b, accumulate });
                }
            }),
            Matrix::GroupCommit => {
                teams(active, GROUP).map(|_| self.in_flight.batches.push_back(std::mem::take(&mut self.in_flight.open)))
            }
            Matrix::GroupWait(unfinished) => {
                let due = self.in_flight.batches.len().saturating_sub(*unfinished as usize);
                for Product { dtype, first_thread, sums, a, b, accumulate } in
                    Vec::from_iter(self.in_flight.batches.drain(..due).flatten())
                {
                    let (a, b) = (a.or_else(|tile| self.tile(dtype, tile, 64))?, self.tile(dtype, b, 2 * sums.len())?);
                    self.multiply(first_thread, &sums, &a, &b, accumulate);
                }
                Ok(())
            }
            Matrix::InitSignal { signal, count } => {
                threads.for_each(|thread| {
                    _ = self
                        .in_flight
                        .signals
                        .insert(self.address(*signal, thread), Signal { count: *count, ..Signal::default() })
                });
                Ok(())
            }
            Matrix::Arrive { signal, bytes } => threads.try_for_each(|thread| {
                let signal = self.in_flight.signal(self.address(*signal, thread))?;
                (signal.arrived, signal.owed) = (signal.arrived + 1, signal.owed + i64::from(*bytes));
                signal.settle()
            }),
            Matrix::Copy { map, coordinates, to, signal } => threads.try_for_each(|thread| {
                let (to, coordinates) =
                    (self.address(*to, thread), coordinates.map(|value| self.words(value)[thread] as usize));
                let bytes = self.gather(self.kernel.maps[*map], coordinates)?;
                let destination = &self.shared[to.0].0;
                if !to.1.is_multiple_of(1024) || to.1 + bytes.len() > destination.bytes {
                    return Err(format!("a copy to byte {} of shared{} is out of bounds or misaligned", to.1, to.0));
                }
                destination.memory.lock().forget(to.1..to.1 + bytes.len());
                let signal = self.in_flight.signal(self.address(*signal, thread))?;
                signal.owed -= bytes.len() as i64;
                signal.copied.push((to, bytes));
                signal.settle()
            }),
            &Matrix::Fetch { buffer, index, bytes, to, .. } => threads.try_for_each(|thread| {
                let [index, bytes] = [index, bytes].map(|value| self.words(value)[thread] as usize);
                self.fetch(buffer, index, bytes, self.address(to, thread))
            }),
            Matrix::FetchCommit | Matrix::FetchWait(_) if active.contains(&false) => {
                Err(format!("only some threads reach a {instruction:?}"))
            }
            Matrix::FetchCommit => {
                self.in_flight.fetches.push_back(std::mem::take(&mut self.in_flight.fetching));
                Ok(())
            }
            Matrix::FetchWait(unfinished) => {
                let due = self.in_flight.fetches.len().saturating_sub(*unfinished as usize);
                for ((array, byte), bytes) in self.in_flight.fetches.drain(..due).flatten() {
                    self.shared[array].0.memory.lock().write(byte, &bytes);
                }
                Ok(())
            }
            Matrix::GroupFence | Matrix::Registers(_) => teams(active, GROUP).map(drop),
            Matrix::Await { .. } => Ok(()),
        }
    }

    fn load_fragment(&mut self, words: &[Value; 4], at: Place, transposed: bool, warp: usize) -> Outcome {
        let mut rows = [[0; 8]; WARP];
        for (lane, row) in rows.iter_mut().enumerate() {
            let (array, byte) = self.address(at, warp + lane);
            *row = self.piece((array, byte))?;
            // No thread has this number, since the whole warp reads the row.
            if (0..4).any(|word| self.shared[array].1.touch(byte / 4 + word, u64::MAX, false)) {
                return Err(format!("a fragment at byte {byte} of shared{array} races with another thread"));
            }
        }
        for (word, matrix) in words.iter().zip(rows.chunks(8)) {
            for lane in 0..WARP {
                let element = |along: usize| {
                    u32::from(if transposed { matrix[along][lane / 4] } else { matrix[lane / 4][along] })
                };
                self.values[word.0 * self.threads + warp + lane] =
                    element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
            }
        }
        Ok(())
    }

    fn fetch(&mut self, buffer: usize, index: usize, len: usize, to: Address) -> Outcome {
        let (from, destination) = (&self.launch.buffers[buffer], &self.shared[to.0].0);
        let (byte, mut bytes) = (index * self.kernel.buffers[buffer].0 as usize, [0; 16]);
        let fault = |what| format!("a fetch from buffer{buffer}[{index}] {what}");
        if len > 16 || !to.1.is_multiple_of(16) || to.1 + 16 > destination.bytes {
            return Err(fault("does not fit its place"));
        } else if len > 0 {
            if !self.waited && self.contested[buffer] || !byte.is_multiple_of(16) || byte + len > from.bytes {
                return Err(fault("comes before the wait, or is misaligned or out of bounds"));
            }
            let cells = from.memory.lock();
            bytes[..len]
                .copy_from_slice(cells.read(from.offset + byte, len).ok_or_else(|| fault("reads unwritten memory"))?);
        }
        destination.memory.lock().forget(to.1..to.1 + 16);
        self.in_flight.fetching.push((to, bytes));
        Ok(())
    }

    /// The bytes that a copy leaves in shared memory.
    fn gather(&self, map: TileMap, start: [usize; 4]) -> Result<Vec<u8>, String> {
        let (extent, binding) = (map.extent(&self.launch.arguments), &self.launch.buffers[map.buffer]);
        if !self.waited && self.contested[map.buffer]
            || extent.strides.iter().chain([&extent.offset]).any(|step| step % 8 != 0)
        {
            return Err(format!("a copy from buffer{} comes before the wait, or is misaligned", map.buffer));
        }
        let (cells, mut bytes) = (binding.memory.lock(), vec![0; map.lines as usize * 128]);
        for piece in 0..map.lines as usize * 8 {
            let at = [start[0] + piece % 8 * 8, start[1] + piece / 8, start[2], start[3]];
            if at.iter().zip(extent.sizes).all(|(&at, size)| at < size as usize) {
                let element = at[1..]
                    .iter()
                    .zip(extent.strides)
                    .fold(extent.offset as usize + at[0], |sum, (at, stride)| sum + at * stride as usize);
                let len = 2 * (extent.sizes[0] as usize - at[0]).min(8);
                let source = (2 * element + len <= binding.bytes)
                    .then(|| cells.read(binding.offset + 2 * element, len))
                    .flatten();
                let source = source.ok_or_else(|| {
                    format!("a copy from buffer{}[{element}] is out of bounds or reads unwritten memory", map.buffer)
                })?;
                bytes[permuted(piece * 16)..][..len].copy_from_slice(source);
            }
        }
        Ok(bytes)
    }
}
