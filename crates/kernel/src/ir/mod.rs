//! The kernel IR: typed SSA values, mutable variables and structured control flow, as one thread sees them.
//!
//! Values are bool, i32, u32 or f32. There are no pointers: memory is an array and an index.

mod cooperative;
mod matrix;

use std::fmt;

use tilewright_graph::{BinaryOp, DType};

pub use self::cooperative::{Cooperative, Square, Squares};
pub use self::matrix::{Extent, Left, Matrix, Place, Tile, TileMap};

/// An SSA value, visible from its definition to the end of the enclosing body. Operands have lower numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// How a kernel uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Usage {
    /// The kernel stores to it.
    pub written: bool,
    /// No launch that may still be running writes it, so loads need not follow [`Statement::Wait`].
    pub settled: bool,
    /// Each element is read once, so it should not displace other data from caches.
    pub streamed: bool,
}

impl Usage {
    /// Only loaded, after the wait.
    pub const READ: Usage = Usage { written: false, settled: false, streamed: false };
    /// Stored to.
    pub const WRITE: Usage = Usage { written: true, ..Usage::READ };
}

/// An array that a kernel can address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// The nth buffer of the launch.
    Buffer(usize),
    /// The nth array of words that a block's threads share.
    Shared(usize),
}

/// A function of one value; the result's type is the new value's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// The square root, correctly rounded.
    Sqrt,
    /// The largest integer that is not above it.
    Floor,
    /// The nearest integer, ties to even.
    Round,
    /// Two to the power, to two units in the last place; results that would be denormal may be zero.
    Exp2,
    /// One over it, to two units in the last place; arguments and results that would be denormal may be zero.
    Reciprocal,
    /// Between f32 and an integer type, as [`tilewright_graph::cast`] does it.
    Convert,
    /// The same bits.
    Bitcast,
    /// The f16 in a word's low half, as f32.
    FromHalf,
    /// The nearest f16, in a word's low half.
    ToHalf,
}

/// A computation with no effect on memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A word.
    Const(u32),
    /// The launch's nth scalar.
    Argument(usize),
    /// The thread's index in its block.
    Thread,
    /// The block's index in the launch.
    Block,
    /// The present value of the nth variable.
    Get(usize),
    /// A function of one value.
    Unary(Unary, Value),
    /// A function of two values of one type.
    Binary(BinaryOp, Value, Value),
    /// `a * b + c`, rounded once.
    Fma(Value, Value, Value),
    /// Two floats rounded to f16 or bf16, the first in a word's low half. It needs a matrix unit for that
    /// type. Through wgpu, the rounding may be toward zero.
    Pack(DType, Value, Value),
    /// The third value, an i32, plus the products of the first word's unsigned bytes and the second's signed ones.
    Dot(Value, Value, Value),
    /// Four of the eight bytes of two words, which the third's lowest four nibbles name. Each of those is below 8.
    Bytes(Value, Value, Value),
    /// The second value where the first holds, else the third.
    Select(Value, Value, Value),
    /// The value in the thread whose index differs by this xor mask. The whole subgroup must take part.
    Shuffle(Value, u32),
}

impl Operation {
    /// The values it reads.
    pub fn operands(self) -> impl Iterator<Item = Value> {
        let values = match self {
            Operation::Unary(_, a) | Operation::Shuffle(a, _) => [Some(a), None, None],
            Operation::Binary(_, a, b) | Operation::Pack(_, a, b) => [Some(a), Some(b), None],
            Operation::Fma(a, b, c)
            | Operation::Dot(a, b, c)
            | Operation::Bytes(a, b, c)
            | Operation::Select(a, b, c) => [Some(a), Some(b), Some(c)],
            _ => [None; 3],
        };
        values.into_iter().flatten()
    }

    /// Whether it gives the same result wherever it stands.
    pub fn is_movable(self) -> bool {
        !matches!(self, Operation::Get(_) | Operation::Shuffle(..))
    }
}

/// One load or store of 1, 2, 4, 8 or 16 bytes, aligned to its size, as u32 words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The array.
    pub memory: Memory,
    /// The first element is `index + offset`, which does not wrap.
    pub index: Value,
    /// See `index`.
    pub offset: u32,
    /// The size.
    pub bytes: u32,
    /// Where this is false, memory is not touched and a load gives zeros.
    pub guard: Option<Value>,
}

/// One step of a thread.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Statement {
    /// Defines a value.
    Let(Value, Operation),
    /// Defines one value per word.
    Load(Vec<Value>, Access),
    /// Stores one value per word.
    Store(Vec<Value>, Access),
    /// Assigns the nth variable.
    Set(usize, Value),
    /// Runs the body where the value holds.
    If(Value, Vec<Statement>),
    /// Runs the body for `counter` from `start` while it is below `end`.
    #[allow(missing_docs)]
    Loop { counter: Value, start: Value, end: Value, step: Value, body: Vec<Statement> },
    /// The warps where the value holds run the body beside the others, and then end. It is in the outermost body.
    Fork(Value, Vec<Statement>),
    /// An instruction of the tensor cores or the copy engine.
    Matrix(Matrix),
    /// A matrix instruction of Metal or Vulkan.
    Cooperative(Cooperative),
    /// Waits for the whole block, and orders its use of shared memory.
    Barrier,
    /// Lets the next launch start, as far as its own wait.
    Release,
    /// Waits until earlier launches have finished. Every thread passes one, before any store to a buffer.
    Wait,
}

impl Statement {
    /// The values it reads, not counting those in its body.
    pub fn operands(&self) -> Vec<Value> {
        let address = |access: &Access| [access.index].into_iter().chain(access.guard);
        match self {
            Statement::Let(_, operation) => operation.operands().collect(),
            Statement::Load(_, access) => address(access).collect(),
            Statement::Store(values, access) => address(access).chain(values.iter().copied()).collect(),
            Statement::Set(_, value) | Statement::If(value, _) | Statement::Fork(value, _) => vec![*value],
            Statement::Matrix(instruction) => instruction.operands(),
            Statement::Cooperative(instruction) => instruction.operands(),
            Statement::Loop { start, end, step, .. } => vec![*start, *end, *step],
            Statement::Barrier | Statement::Release | Statement::Wait => vec![],
        }
    }

    /// The values it defines for the statements that follow it.
    pub fn results(&self) -> &[Value] {
        match self {
            Statement::Let(value, _) => std::slice::from_ref(value),
            Statement::Load(values, _) => values,
            Statement::Matrix(Matrix::LoadFragment { words, .. }) => words,
            _ => &[],
        }
    }

    /// The statements inside it.
    pub fn body(&self) -> &[Statement] {
        match self {
            Statement::If(_, body) | Statement::Fork(_, body) | Statement::Loop { body, .. } => body,
            _ => &[],
        }
    }
}

/// A whole kernel. Equal kernels compile to the same code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// An identifier, shown by profilers.
    pub name: &'static str,
    /// Threads per block.
    pub threads: u32,
    /// Each buffer's element size in bytes, and its usage.
    pub buffers: Vec<(u32, Usage)>,
    /// The copy engine's views of buffers.
    pub maps: Vec<TileMap>,
    /// The number of scalar arguments.
    pub arguments: usize,
    /// The words in each shared array.
    pub shared: Vec<u32>,
    /// Each variable's type.
    pub variables: Vec<DType>,
    /// Each subgroup's sums.
    pub squares: Squares,
    /// Each value's type.
    pub types: Vec<DType>,
    /// What each thread does.
    pub body: Vec<Statement>,
}

impl Kernel {
    /// The byte at which each shared array starts, and last the size of all. Large ones are aligned for the copy engine.
    pub fn shared_offsets(&self) -> Vec<u32> {
        let mut offsets = vec![0u32];
        for words in &self.shared {
            let start = offsets.pop().unwrap_or(0).next_multiple_of(if *words >= 256 && !self.maps.is_empty() {
                1024
            } else {
                16
            });
            offsets.extend([start, start + 4 * words]);
        }
        offsets
    }

    /// Whether it has instructions that only Hopper has.
    pub fn needs_hopper(&self) -> bool {
        fn multiplies(body: &[Statement]) -> bool {
            body.iter().any(|it| matches!(it, Statement::Matrix(Matrix::GroupCommit)) || multiplies(it.body()))
        }
        !self.maps.is_empty() || multiplies(&self.body)
    }

    /// The shared memory that a block needs.
    pub fn shared_bytes(&self) -> u32 {
        self.shared_offsets()[self.shared.len()]
    }

    /// The bytes in one element of an array.
    pub fn element_bytes(&self, memory: Memory) -> u32 {
        match memory {
            Memory::Buffer(index) => self.buffers[index].0,
            Memory::Shared(_) => 4,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Memory::Buffer(index) => write!(f, "buffer{index}"),
            Memory::Shared(index) => write!(f, "shared{index}"),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}[{} + {}; {} bytes]", self.memory, self.index, self.offset, self.bytes)?;
        self.guard.map_or(Ok(()), |guard| write!(f, " if {guard}"))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fn list(f: &mut fmt::Formatter, kernel: &Kernel, body: &[Statement], indent: usize) -> fmt::Result {
            let names = |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
            for statement in body {
                write!(f, "{:indent$}", "")?;
                match statement {
                    Statement::Let(value, operation) => {
                        let operation = format!("{operation:?}");
                        writeln!(f, "{value}: {} = {operation}", kernel.types[value.0])?;
                    }
                    Statement::Load(values, access) => writeln!(f, "{} = {access}", names(values))?,
                    Statement::Store(values, access) => writeln!(f, "{access} = {}", names(values))?,
                    Statement::Set(variable, value) => writeln!(f, "var{variable} = {value}")?,
                    Statement::If(condition, _) => writeln!(f, "if {condition}")?,
                    Statement::Fork(condition, _) => writeln!(f, "fork {condition}")?,
                    Statement::Loop { counter, start, end, step, .. } => {
                        writeln!(f, "for {counter} in {start}..{end} by {step}")?;
                    }
                    other => writeln!(f, "{other:?}")?,
                }
                list(f, kernel, statement.body(), indent + 2)?;
            }
            Ok(())
        }
        writeln!(f, "kernel {} ({} threads)", self.name, self.threads)?;
        list(f, self, &self.body, 2)
    }
}
