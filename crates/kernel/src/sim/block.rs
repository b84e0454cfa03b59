//! A block's state, and the plain statements. Each is done for every active thread before the next.

use std::sync::Arc;

use half::{bf16, f16};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tilewright_graph::{BinaryOp, DType, UnaryOp, cast};

use super::Simulator;
use super::matrix::InFlight;
use super::memory::{Cells, Races};
use crate::ir::{Access, Kernel, Memory, Operation, Statement, Unary, Value};
use crate::{Binding, Launch};

pub(super) type Outcome = Result<(), String>;

pub(super) struct Machine<'a> {
    pub launch: &'a Launch<Simulator>,
    pub kernel: &'a Kernel,
    pub threads: usize,
    pub subgroup: usize,
    block: u32,
    pub waited: bool,
    /// For each buffer, whether a launch that may still be running writes it.
    pub contested: Vec<bool>,
    /// One word per thread for each value, and for each variable.
    pub values: Vec<u32>,
    pub variables: Vec<u32>,
    pub shared: Vec<(Binding<Simulator>, Races)>,
    buffer_races: Vec<Races>,
    pub in_flight: InFlight,
    /// Square sums, by their subgroup's first thread and their number.
    pub squares: FxHashMap<(usize, usize), Vec<f32>>,
}

impl<'a> Machine<'a> {
    pub fn new(launch: &'a Launch<Simulator>, subgroup: u32, in_flight: &[&Binding<Simulator>]) -> Self {
        let (kernel, threads) = (&**launch.module, launch.module.threads as usize);
        let overlap = |a: &Binding<Simulator>, b: &Binding<Simulator>| {
            Arc::ptr_eq(&a.memory, &b.memory) && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes
        };
        let shared = kernel.shared.iter().map(|&words| {
            let bytes = words as usize * 4;
            let memory = Arc::new(Mutex::new(Cells::new(bytes).expect("shared memory is small")));
            (Binding { memory, offset: 0, bytes }, Races::default())
        });
        Machine {
            launch,
            kernel,
            threads,
            subgroup: subgroup as usize,
            block: 0,
            waited: false,
            contested: launch.buffers.iter().map(|a| in_flight.iter().any(|b| overlap(a, b))).collect(),
            values: vec![0; kernel.types.len() * threads],
            variables: vec![0; kernel.variables.len() * threads],
            shared: shared.collect(),
            in_flight: InFlight::default(),
            squares: FxHashMap::default(),
            buffer_races: launch.buffers.iter().map(|_| Races::default()).collect(),
        }
    }

    pub fn run(&mut self, block: u32) -> Outcome {
        (self.block, self.waited) = (block, !self.launch.overlap);
        for (binding, races) in &mut self.shared {
            binding.memory.lock().forget(0..binding.bytes);
            races.clear();
        }
        self.in_flight = InFlight::default();
        self.squares.clear();
        self.run_strands()?;
        if self.waited { Ok(()) } else { Err("it ends without waiting for earlier launches".into()) }
    }

    pub fn words(&self, value: Value) -> &[u32] {
        &self.values[value.0 * self.threads..][..self.threads]
    }

    /// Does a statement that has no body.
    pub fn statement(&mut self, statement: &Statement, active: &[bool]) -> Outcome {
        match statement {
            Statement::Let(_, Operation::Get(variable)) | Statement::Set(variable, _)
                if self.in_flight.writes(*variable) =>
            {
                return Err(format!("var{variable} is used before its product has been waited for"));
            }
            Statement::Let(value, operation) => self.operation(*value, *operation, active)?,
            Statement::Load(words, access) => self.access(words, access, false, active)?,
            Statement::Store(words, access) => self.access(words, access, true, active)?,
            Statement::Set(variable, value) => {
                for thread in (0..self.threads).filter(|&thread| active[thread]) {
                    self.variables[variable * self.threads + thread] = self.words(*value)[thread];
                }
            }
            Statement::Matrix(instruction) => self.matrix(instruction, active)?,
            Statement::Cooperative(instruction) => self.cooperative(instruction, active)?,
            Statement::Barrier | Statement::Wait if active.contains(&false) => {
                return Err(format!("only some threads reach a {statement:?}"));
            }
            Statement::Barrier => self.shared.iter_mut().for_each(|(_, races)| races.clear()),
            Statement::Wait => self.waited = true,
            Statement::Release | Statement::If(..) | Statement::Fork(..) | Statement::Loop { .. } => {}
        }
        Ok(())
    }

    fn operation(&mut self, value: Value, operation: Operation, active: &[bool]) -> Outcome {
        let (threads, types) = (self.threads, &self.kernel.types);
        let (earlier, rest) = self.values.split_at_mut(value.0 * threads);
        let (out, words) = (&mut rest[..threads], |value: Value| &earlier[value.0 * threads..][..threads]);
        let float = |value, thread: usize| f32::from_bits(words(value)[thread]);
        fn each(out: &mut [u32], word: impl Fn(usize) -> u32) {
            out.iter_mut().enumerate().for_each(|(thread, out)| *out = word(thread));
        }
        match operation {
            Operation::Const(word) => out.fill(word),
            Operation::Argument(index) => out.fill(self.launch.arguments[index]),
            Operation::Thread => each(out, |thread| thread as u32),
            Operation::Block => out.fill(self.block),
            Operation::Get(variable) => out.copy_from_slice(&self.variables[variable * threads..][..threads]),
            Operation::Unary(op, a) => match op {
                Unary::Sqrt => UnaryOp::Sqrt.apply(DType::F32, out, words(a)),
                Unary::Floor => UnaryOp::Floor.apply(DType::F32, out, words(a)),
                Unary::Round => UnaryOp::Round.apply(DType::F32, out, words(a)),
                Unary::Exp2 => each(out, |t| float(a, t).exp2().to_bits()),
                Unary::Reciprocal => each(out, |t| float(a, t).recip().to_bits()),
                Unary::Convert => cast(types[a.0], types[value.0], out, words(a)),
                Unary::Bitcast => out.copy_from_slice(words(a)),
                Unary::FromHalf => each(out, |t| f16::from_bits(words(a)[t] as u16).to_f32().to_bits()),
                Unary::ToHalf => each(out, |t| f16::from_f32(float(a, t)).to_bits().into()),
            },
            Operation::Binary(op, a, b) => BinaryOp::apply(op, types[a.0], out, words(a), words(b)),
            Operation::Fma(a, b, c) => each(out, |t| float(a, t).mul_add(float(b, t), float(c, t)).to_bits()),
            Operation::Dot(a, b, c) => each(out, |t| {
                let pairs = words(a)[t].to_le_bytes().into_iter().zip(words(b)[t].to_le_bytes());
                pairs.fold(words(c)[t], |sum, (a, b)| sum.wrapping_add_signed(i32::from(a) * i32::from(b as i8)))
            }),
            Operation::Bytes(a, b, c) => each(out, |t| {
                let bytes = [a, b].map(|value| words(value)[t].to_le_bytes());
                u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes.as_flattened()[(words(c)[t] >> shift & 7) as usize]))
            }),
            Operation::Pack(dtype, a, b) => {
                let narrow = |x| {
                    u32::from(if dtype == DType::F16 {
                        f16::from_f32(x).to_bits()
                    } else {
                        bf16::from_f32(x).to_bits()
                    })
                };
                each(out, |t| narrow(float(a, t)) | narrow(float(b, t)) << 16);
            }
            Operation::Select(condition, a, b) => each(out, |t| words(if words(condition)[t] != 0 { a } else { b })[t]),
            Operation::Shuffle(a, mask) => {
                let is_split = |subgroup: &[bool]| subgroup.contains(&true) && subgroup.contains(&false);
                if mask as usize >= self.subgroup || active.chunks(self.subgroup).any(is_split) {
                    return Err(format!("the shuffle by {mask} lacks a whole subgroup"));
                }
                each(out, |thread| words(a)[thread ^ mask as usize]);
            }
        }
        Ok(())
    }

    fn access(&mut self, words: &[Value], access: &Access, is_store: bool, active: &[bool]) -> Outcome {
        let (size, len) = (self.kernel.element_bytes(access.memory) as usize, access.bytes as usize);
        let (binding, mut races, too_early) = match access.memory {
            Memory::Buffer(i) => {
                let races = self.kernel.buffers[i].1.written.then(|| &mut self.buffer_races[i]);
                (&self.launch.buffers[i], races, !self.waited && (is_store || self.contested[i]))
            }
            Memory::Shared(i) => {
                let (binding, races) = &mut self.shared[i];
                (&*binding, Some(races), false)
            }
        };
        let mut cells = binding.memory.lock();
        for thread in (0..self.threads).filter(|&thread| active[thread]) {
            let at = |value: &Value| value.0 * self.threads + thread;
            let mut data = [0u32; 4];
            if access.guard.is_none_or(|guard| self.values[at(&guard)] != 0) {
                let element = self.values[at(&access.index)] as usize + access.offset as usize;
                let verb = if is_store { "store to" } else { "load from" };
                let fault = |what| format!("thread {thread}'s {verb} {}[{element}] {what}", access.memory);
                let who = u64::from(self.block) << 32 | thread as u64;
                if too_early {
                    return Err(fault("comes before the wait"));
                } else if element * size + len > binding.bytes {
                    return Err(fault("is out of bounds"));
                } else if !(element * size).is_multiple_of(len) {
                    return Err(fault("is misaligned"));
                } else if races
                    .as_mut()
                    .is_some_and(|races| (0..len / size).any(|i| races.touch(element + i, who, is_store)))
                {
                    return Err(fault("races with another thread"));
                }
                let byte = binding.offset + element * size;
                if is_store {
                    data.iter_mut().zip(words).for_each(|(data, word)| *data = self.values[at(word)]);
                    cells.write(byte, &bytemuck::bytes_of(&data)[..len]);
                } else {
                    let bytes = cells.read(byte, len).ok_or_else(|| fault("reads unwritten memory"))?;
                    bytemuck::bytes_of_mut(&mut data)[..len].copy_from_slice(bytes);
                }
            }
            if !is_store {
                words.iter().zip(data).for_each(|(word, data)| self.values[at(word)] = data);
            }
        }
        Ok(())
    }
}
