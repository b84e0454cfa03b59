//! The thread level of the kernel language.

mod array;
mod collective;
mod cooperative;
mod matrix;
mod value;

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use tilewright_graph::{DType, Result};

pub use self::array::Array;
pub use self::value::{Operand, Val};
use crate::Capabilities;
use crate::ir::{Access, Kernel, Memory, Operation, Statement, Usage, Value};

/// Records a kernel. Constants fold, and a computation or read-only load that is repeated is recorded once.
pub struct Builder {
    capabilities: Capabilities,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    kernel: Kernel,
    arguments: Vec<u32>,
    /// How each value was computed, unless by a load or a loop.
    origins: Vec<Option<Operation>>,
    /// The open bodies, outermost first.
    scopes: Vec<Scope>,
}

#[derive(Default)]
struct Scope {
    body: Vec<Statement>,
    is_loop: bool,
    computed: FxHashMap<(Operation, DType), Value>,
    loaded: FxHashMap<Access, Vec<Value>>,
}

impl State {
    fn value(&mut self, dtype: DType, origin: Option<Operation>) -> Value {
        self.kernel.types.push(dtype);
        self.origins.push(origin);
        Value(self.origins.len() - 1)
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the kernel's own body is always open")
    }
}

impl Builder {
    /// Starts a kernel whose blocks have `threads` threads, a multiple of the subgroup.
    pub fn new(name: &'static str, threads: u32, capabilities: Capabilities) -> Self {
        let kernel = Kernel { name, threads, ..Kernel::default() };
        Builder {
            capabilities,
            state: RefCell::new(State { kernel, scopes: vec![Scope::default()], ..State::default() }),
        }
    }

    /// The verified kernel, and the words given to [`Builder::argument`].
    pub fn finish(&self) -> Result<(Kernel, Vec<u32>)> {
        let mut state = self.state.take();
        state.kernel.body = std::mem::take(&mut state.scope().body);
        state.kernel.arguments = state.arguments.len();
        crate::passes::optimise(&mut state.kernel);
        state.kernel.verify()?;
        Ok((state.kernel, state.arguments))
    }

    /// What the kernel may assume of its device.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Threads per block.
    pub fn threads(&self) -> u32 {
        self.state.borrow().kernel.threads
    }

    /// Declares the launch's next buffer.
    pub fn buffer(&self, dtype: DType, usage: Usage) -> Array<'_> {
        let buffers = &mut self.state.borrow_mut().kernel.buffers;
        buffers.push((dtype.size() as u32, usage));
        Array { k: self, memory: Memory::Buffer(buffers.len() - 1), dtype }
    }

    /// Declares an array of 32-bit elements that the block shares. It starts unwritten.
    pub fn shared(&self, dtype: DType, len: u32) -> Array<'_> {
        let shared = &mut self.state.borrow_mut().kernel.shared;
        shared.push(len);
        Array { k: self, memory: Memory::Shared(shared.len() - 1), dtype }
    }

    /// Declares the launch's next scalar. Its word is kept beside the kernel and is no part of it.
    pub fn argument(&self, dtype: DType, word: u32) -> Val<'_> {
        let index = {
            let arguments = &mut self.state.borrow_mut().arguments;
            arguments.push(word);
            arguments.len() - 1
        };
        self.compute(Operation::Argument(index), dtype)
    }

    /// A constant, from its word.
    pub fn constant(&self, dtype: DType, word: u32) -> Val<'_> {
        self.compute(Operation::Const(word), dtype.computed())
    }

    /// A u32 constant.
    pub fn uint(&self, value: u32) -> Val<'_> {
        self.constant(DType::U32, value)
    }

    /// An f32 constant.
    pub fn float(&self, value: f32) -> Val<'_> {
        self.constant(DType::F32, value.to_bits())
    }

    /// The thread's index in its block.
    pub fn thread(&self) -> Val<'_> {
        self.compute(Operation::Thread, DType::U32)
    }

    /// The block's index in the launch.
    pub fn block(&self) -> Val<'_> {
        self.compute(Operation::Block, DType::U32)
    }

    /// A variable of each thread's own.
    pub fn variable<'k>(&'k self, initial: Val<'k>) -> Variable<'k> {
        let dtype = initial.dtype();
        let index = {
            let variables = &mut self.state.borrow_mut().kernel.variables;
            variables.push(dtype);
            variables.len() - 1
        };
        let variable = Variable { k: self, index, dtype };
        variable.set(initial);
        variable
    }

    /// Runs `body` in the threads where the condition holds.
    pub fn when(&self, condition: Val, body: impl FnOnce()) {
        match condition.as_constant() {
            Some(0) => {}
            Some(_) => body(),
            None => self.push(Statement::If(condition.id, self.nested(false, body))),
        }
    }

    /// Runs `body` for `start`, `start + step` and so on, below `end`.
    pub fn repeat<'k>(
        &'k self,
        start: impl Operand<'k>,
        end: impl Operand<'k>,
        step: impl Operand<'k>,
        body: impl FnOnce(Val<'k>),
    ) {
        let (start, end, step) = (start.within(self).id, end.within(self).id, step.within(self).id);
        let counter = self.state.borrow_mut().value(DType::U32, None);
        let body = self.nested(true, || body(Val { k: self, id: counter }));
        self.push(Statement::Loop { counter, start, end, step, body });
    }

    /// Waits for the whole block, every thread of which must get here.
    pub fn barrier(&self) {
        self.push(Statement::Barrier);
    }

    /// Lets the next launch start, and waits for earlier ones. Call it first: loads of settled buffers that follow
    /// in the same body are moved above it.
    pub fn wait(&self) {
        if self.capabilities.overlap {
            self.push(Statement::Release);
            self.push(Statement::Wait);
        }
    }

    fn nested(&self, is_loop: bool, body: impl FnOnce()) -> Vec<Statement> {
        self.state.borrow_mut().scopes.push(Scope { is_loop, ..Scope::default() });
        body();
        self.state.borrow_mut().scopes.pop().map_or(Vec::new(), |scope| scope.body)
    }

    fn push(&self, statement: Statement) {
        self.state.borrow_mut().scope().body.push(statement);
    }

    fn compute(&self, operation: Operation, dtype: DType) -> Val<'_> {
        let mut state = self.state.borrow_mut();
        let known = state.scopes.iter().find_map(|scope| scope.computed.get(&(operation, dtype)).copied());
        let id = known.unwrap_or_else(|| {
            let id = state.value(dtype, Some(operation));
            state.scope().body.push(Statement::Let(id, operation));
            if !matches!(operation, Operation::Get(_)) {
                state.scope().computed.insert((operation, dtype), id);
            }
            id
        });
        Val { k: self, id }
    }

    fn load(&self, access: Access) -> Vec<Val<'_>> {
        let mut state = self.state.borrow_mut();
        let known = state.scopes.iter().find_map(|scope| scope.loaded.get(&access).cloned());
        let words = known.unwrap_or_else(|| {
            let words: Vec<_> = (0..access.bytes.div_ceil(4)).map(|_| state.value(DType::U32, None)).collect();
            state.scope().body.push(Statement::Load(words.clone(), access));
            if matches!(access.memory, Memory::Buffer(index) if !state.kernel.buffers[index].1.written) {
                state.scope().loaded.insert(access, words.clone());
            }
            words
        });
        words.into_iter().map(|id| Val { k: self, id }).collect()
    }
}

/// A mutable value, for carrying results out of loops and branches.
#[derive(Clone, Copy)]
pub struct Variable<'k> {
    k: &'k Builder,
    index: usize,
    dtype: DType,
}

impl<'k> Variable<'k> {
    /// Its value now.
    pub fn get(self) -> Val<'k> {
        self.k.compute(Operation::Get(self.index), self.dtype)
    }

    /// Assigns it.
    pub fn set(self, value: Val<'k>) {
        self.k.push(Statement::Set(self.index, value.id));
    }
}
