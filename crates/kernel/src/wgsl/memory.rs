//! Arrays, loads and stores. A WGSL array has one type of element, so each gets the widest that its uses allow.

use std::fmt;

use tilewright_graph::DType;

use super::{Emitter, is_read_only};
use crate::ir::{Access, Kernel, Memory, Statement, Value};

/// An array's element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// A vector of this many words. Threads may read a part of one, but writing a part could undo another's write.
    Words(u32),
    /// A word of which threads write parts.
    Atomic,
    /// A vector of this many f16, which is only written, or read as a square.
    Halves(u32),
    /// An f32 of a square.
    Float,
}

impl Unit {
    pub fn of(memory: Memory, kernel: &Kernel, statements: &[&Statement], has_f16: bool) -> Unit {
        let (mut widest, mut narrowest_store, mut is_loaded) = (4, 16, false);
        for statement in statements {
            match statement {
                Statement::Load(_, access) if access.memory == memory => {
                    (widest, is_loaded) = (access.bytes.max(widest), true);
                }
                Statement::Store(_, access) if access.memory == memory => {
                    (widest, narrowest_store) = (access.bytes.max(widest), access.bytes.min(narrowest_store));
                }
                Statement::Cooperative(instruction) => {
                    let (dtype, squares) = instruction.squares();
                    if squares.iter().any(|square| Memory::Shared(square.at.array) == memory) {
                        // Metal, which has only the smaller squares, reads them from plain numbers.
                        let lanes = if kernel.squares.side > 8 { 4 } else { 1 };
                        return if dtype == DType::F16 { Unit::Halves(lanes) } else { Unit::Float };
                    }
                }
                _ => {}
            }
        }
        match narrowest_store {
            2 if has_f16 && !is_loaded => Unit::Halves(1),
            ..4 => Unit::Atomic,
            bytes => Unit::Words(bytes.min(widest) / 4),
        }
    }

    pub fn is_f16(self) -> bool {
        matches!(self, Unit::Halves(_))
    }

    pub fn bytes(self) -> u32 {
        match self {
            Unit::Words(lanes) => 4 * lanes,
            Unit::Halves(lanes) => 2 * lanes,
            Unit::Atomic | Unit::Float => 4,
        }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Unit::Words(1) => f.write_str("u32"),
            Unit::Words(lanes) => write!(f, "vec{lanes}<u32>"),
            Unit::Halves(1) => f.write_str("f16"),
            Unit::Halves(lanes) => write!(f, "vec{lanes}<f16>"),
            Unit::Atomic => f.write_str("atomic<u32>"),
            Unit::Float => f.write_str("f32"),
        }
    }
}

/// Words, or vectors of them, as one value of `words` words.
fn joined(words: usize, parts: impl Iterator<Item = impl ToString>) -> String {
    format!("{}({})", Unit::Words(words as u32), Vec::from_iter(parts.map(|part| part.to_string())).join(", "))
}

impl Emitter<'_> {
    pub fn unit(&self, memory: Memory) -> Unit {
        self.units.iter().find(|(known, _)| *known == memory).map_or(Unit::Words(1), |(_, unit)| *unit)
    }

    fn splits(&self, memory: Memory) -> &[usize] {
        match memory {
            Memory::Buffer(index) => self.dialect.splits.get(index).map_or(&[], Vec::as_slice),
            Memory::Shared(_) => &[],
        }
    }

    pub fn declare_arrays(&mut self) {
        let mut binding = 0;
        for (memory, unit) in self.units.clone() {
            match memory {
                Memory::Buffer(index) => {
                    let mode = if is_read_only(self.kernel.buffers[index].1) { "read" } else { "read_write" };
                    for piece in 0..=self.splits(memory).len() {
                        let name = name(memory, piece);
                        binding += 1;
                        self.line(format_args!(
                            "@group(0) @binding({binding}) var<storage, {mode}> {name}: array<{unit}>;"
                        ));
                    }
                }
                Memory::Shared(index) => {
                    let len = (4 * self.kernel.shared[index]).div_ceil(unit.bytes()).max(1);
                    self.line(format_args!("var<workgroup> {memory}: array<{unit}, {len}>;"));
                }
            }
        }
    }

    /// The unit that holds the element `index + offset` of this size. A constant stays apart where it can.
    pub fn unit_index(&self, memory: Memory, index: Value, offset: u32) -> String {
        let (size, unit) = (self.kernel.element_bytes(memory), self.unit(memory).bytes());
        match unit / size {
            0 => format!("{index} * 2u + {}u", 2 * offset),
            1 => format!("{index} + {offset}u"),
            each if offset.is_multiple_of(each) => format!("{index} / {each}u + {}u", offset / each),
            each => format!("({index} + {offset}u) / {each}u"),
        }
    }

    /// The byte of its unit at which an access starts.
    fn byte_in_unit(&self, Access { memory, index, offset, .. }: &Access) -> String {
        let size = self.kernel.element_bytes(*memory);
        format!("({index} + {offset}u) % {}u * {size}u", (self.unit(*memory).bytes() / size).max(1))
    }

    /// Does `action(unit)` where the access's guard holds, in whichever binding it falls. `unit(i)` names its ith unit.
    fn reach(&mut self, access: &Access, action: impl Fn(&dyn Fn(u32) -> String) -> String) {
        let (memory, at) = (access.memory, self.unit_index(access.memory, access.index, access.offset));
        let starts = self.splits(memory).iter().map(|byte| byte / self.unit(memory).bytes() as usize);
        let mut text = format!("{{ {} }}", action(&|i| format!("{memory}[{at} + {i}u]").replace(" + 0u", "")));
        for (piece, start) in (1..).zip(starts) {
            let further = action(&|i| format!("{}[{at} - {start}u + {i}u]", name(memory, piece)));
            text = format!("{{ if {at} >= {start}u {{ {further} }} else {text} }}");
        }
        let guard = access.guard.map_or(String::new(), |guard| format!("if {guard} "));
        self.line(format_args!("{guard}{text}"));
    }

    pub fn load(&mut self, words: &[Value], access: &Access) {
        let (unit, byte, first) = (self.unit(access.memory), self.byte_in_unit(access), words[0]);
        self.line(format_args!("var {first}_ = {}();", Unit::Words(words.len() as u32)));
        self.reach(access, |place| {
            let count = words.len() as u32;
            let parts: Vec<_> = match unit {
                Unit::Words(lanes) if lanes > count => {
                    (0..count).map(|i| format!("{}[{byte} / 4u + {i}u]", place(0))).collect()
                }
                Unit::Words(lanes) => (0..count / lanes).map(place).collect(),
                Unit::Atomic => (0..count).map(|i| format!("atomicLoad(&{})", place(i))).collect(),
                Unit::Float | Unit::Halves(_) => (0..count).map(|i| format!("bitcast<u32>({})", place(i))).collect(),
            };
            format!("{first}_ = {};", joined(words.len(), parts.iter()))
        });
        match words {
            [value] if access.bytes < 4 => {
                let mask = (1u32 << (8 * access.bytes)) - 1;
                self.line(format_args!("let {value} = ({value}_ >> ({byte} % 4u * 8u)) & {mask}u;"));
            }
            [value] => self.line(format_args!("let {value} = {value}_;")),
            _ => (0..).zip(words).for_each(|(i, value)| self.line(format_args!("let {value} = {first}_[{i}];"))),
        }
    }

    pub fn store(&mut self, words: &[Value], access: &Access) {
        let (unit, byte) = (self.unit(access.memory), self.byte_in_unit(access));
        self.reach(access, |place| {
            let store = |i: u32| {
                let (place, first) = (place(i), (i * unit.bytes() / 4) as usize);
                let own = &words[first..][..unit.bytes().div_ceil(4) as usize];
                let value = joined(own.len(), own.iter());
                match unit {
                    Unit::Atomic if access.bytes < 4 => {
                        let (mask, bit) = ((1u32 << (8 * access.bytes)) - 1, format!("({byte} * 8u)"));
                        format!("atomicAnd(&{place}, ~({mask}u << {bit})); atomicOr(&{place}, {value} << {bit});")
                    }
                    Unit::Atomic => format!("atomicStore(&{place}, {value});"),
                    Unit::Words(_) => format!("{place} = {value};"),
                    Unit::Halves(1) => format!("{place} = bitcast<vec2<f16>>({value})[{}];", i % 2),
                    Unit::Halves(_) | Unit::Float => format!("{place} = bitcast<{unit}>({value});"),
                }
            };
            Vec::from_iter((0..access.bytes.div_ceil(unit.bytes())).map(store)).join(" ")
        });
    }
}

fn name(memory: Memory, piece: usize) -> String {
    if piece == 0 { memory.to_string() } else { format!("{memory}_{piece}") }
}
