//! Prints a kernel as WGSL.
//!
//! Binding 0 of group 0 is a uniform that holds [`HEADER`] words, the number of blocks and a zero, and then the
//! arguments. Buffers follow it. Blocks may be spread over a grid's x and y, to pass the limit on one axis.

mod arithmetic;
mod cooperative;
mod memory;

use std::fmt::Write;

use self::memory::Unit;
use crate::ir::{Kernel, Memory, Operation, Statement, Usage};

/// The words of the uniform that come before the arguments.
pub const HEADER: usize = 2;

/// Stands for what only PTX can say, and makes the shader fail to compile by that name.
const UNPORTABLE: &str = "needs_nvidia_tensor_cores()";

/// What a shader depends on, other than its kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dialect {
    /// The adapter has the type f16, so two bytes are stored without atomics.
    pub has_f16: bool,
    /// Multiply-adds go through f64, for software adapters, which round their products.
    pub widens_fma: bool,
    /// For a buffer that is larger than one binding, the bytes at which each further binding takes over.
    pub splits: Vec<Vec<usize>>,
}

/// Whether a buffer is bound for reading only. WebGPU forbids that of any part of an allocation that the launch writes.
pub fn is_read_only(usage: Usage) -> bool {
    usage.settled && !usage.written
}

/// The WGSL of a kernel for any adapter, with the entry point `main`.
pub fn emit(kernel: &Kernel) -> String {
    Dialect::default().emit(kernel)
}

impl Dialect {
    /// The same in this dialect.
    pub fn emit(&self, kernel: &Kernel) -> String {
        let statements = flattened(&kernel.body);
        let mut origins = vec![None; kernel.types.len()];
        for statement in &statements {
            if let Statement::Let(value, operation) = statement {
                origins[value.0] = Some(*operation);
            }
        }
        let memories =
            (0..kernel.buffers.len()).map(Memory::Buffer).chain((0..kernel.shared.len()).map(Memory::Shared));
        let units = memories.map(|memory| (memory, Unit::of(memory, kernel, &statements, self.has_f16))).collect();
        let mut e = Emitter { kernel, dialect: self, origins, units, text: String::new() };
        e.declarations();
        e.line(format_args!("@compute @workgroup_size({})", kernel.threads));
        e.line(format_args!("fn main(@builtin(local_invocation_index) thread: u32,"));
        e.line(format_args!("@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {{"));
        e.line(format_args!("let block = id.y * grid.x + id.x;\nif block >= arguments[0][0] {{ return; }}"));
        for (i, dtype) in kernel.variables.iter().enumerate() {
            e.line(format_args!("var var{i}: {dtype};"));
        }
        e.declare_sums();
        e.body(&kernel.body);
        let helpers = arithmetic::helpers(&e.text, self.widens_fma);
        e.text + "}\n" + &helpers
    }
}

fn flattened(body: &[Statement]) -> Vec<&Statement> {
    body.iter().flat_map(|statement| [statement].into_iter().chain(flattened(statement.body()))).collect()
}

struct Emitter<'a> {
    kernel: &'a Kernel,
    dialect: &'a Dialect,
    /// How each value is computed, unless by a load or a loop.
    origins: Vec<Option<Operation>>,
    units: Vec<(Memory, Unit)>,
    text: String,
}

impl Emitter<'_> {
    fn line(&mut self, line: std::fmt::Arguments) {
        _ = writeln!(self.text, "{line}");
    }

    fn declarations(&mut self) {
        if self.units.iter().any(|(_, unit)| unit.is_f16()) {
            self.line(format_args!("enable f16;"));
        }
        if self.dialect.widens_fma {
            self.line(format_args!("enable wgpu_f64;"));
        }
        if self.kernel.squares.sums > 0 {
            self.line(format_args!("enable wgpu_cooperative_matrix;"));
        }
        let quads = (HEADER + self.kernel.arguments).div_ceil(4);
        self.line(format_args!("@group(0) @binding(0) var<uniform> arguments: array<vec4<u32>, {quads}>;"));
        self.declare_arrays();
    }

    fn body(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Let(value, operation) => {
                    let text = self.operation(self.kernel.types[value.0], *operation);
                    self.line(format_args!("let {value} = {text};"));
                }
                Statement::Load(words, access) => self.load(words, access),
                Statement::Store(words, access) => self.store(words, access),
                Statement::Set(variable, value) => self.line(format_args!("var{variable} = {value};")),
                Statement::If(condition, _) => self.line(format_args!("if {condition} {{")),
                Statement::Loop { counter: i, start, end, step, .. } => {
                    self.line(format_args!(
                        "for (var {i}_ = {start}; {i}_ < {end}; {i}_ += {step}) {{ let {i} = {i}_;"
                    ));
                }
                Statement::Cooperative(instruction) => self.cooperative(instruction),
                Statement::Barrier => self.line(format_args!("workgroupBarrier();")),
                Statement::Release | Statement::Wait => {}
                Statement::Fork(..) | Statement::Matrix(_) => self.line(format_args!("{UNPORTABLE};")),
            }
            if let Statement::If(_, body) | Statement::Loop { body, .. } = statement {
                self.body(body);
                self.line(format_args!("}}"));
            }
        }
    }
}
