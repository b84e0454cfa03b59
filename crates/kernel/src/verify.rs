//! Checks that a kernel is well typed and uses each value where it is visible.

use tilewright_graph::{DType, Error, Result};

use crate::ir::{Access, Cooperative, Kernel, Matrix, Memory, Operation, Statement, Unary, Value};

impl Kernel {
    /// Fails with the first ill-formed statement.
    pub fn verify(&self) -> Result<()> {
        self.verify_body(&self.body, &mut vec![false; self.types.len()])
    }

    fn verify_body(&self, body: &[Statement], visible: &mut [bool]) -> Result<()> {
        for statement in body {
            let fault = |what| Err(Error::Invalid(format!("kernel {}: {what} in {statement:?}", self.name)));
            if !statement.operands().iter().all(|value| visible[value.0]) {
                return fault("a value is used outside its scope");
            }
            if !self.is_well_typed(statement) {
                return fault("wrong types");
            }
            let counter = if let Statement::Loop { counter, .. } = statement { Some(counter) } else { None };
            counter.iter().for_each(|counter| visible[counter.0] = true);
            self.verify_body(statement.body(), visible)?;
            counter.iter().for_each(|counter| visible[counter.0] = false);
            statement.results().iter().for_each(|value| visible[value.0] = true);
        }
        body.iter().flat_map(Statement::results).for_each(|value| visible[value.0] = false);
        Ok(())
    }

    fn is_well_typed(&self, statement: &Statement) -> bool {
        use DType::{Bool, F32, U32};
        let ty = |value: &Value| self.types[value.0];
        let moves = |words: &[Value], access: &Access| {
            let sized =
                access.bytes.is_power_of_two() && (self.element_bytes(access.memory)..=16).contains(&access.bytes);
            let typed = words.iter().chain([&access.index]).all(|value| ty(value) == U32);
            sized
                && typed
                && words.len() == access.bytes.div_ceil(4) as usize
                && access.guard.is_none_or(|g| ty(&g) == Bool)
        };
        match statement {
            Statement::Let(result, operation) => match (ty(result), operation) {
                (to, Operation::Const(_)) => to == to.computed() && to.words() == 1,
                (to, Operation::Argument(index)) => to.size() == 4 && *index < self.arguments,
                (to, Operation::Thread | Operation::Block) => to == U32,
                (to, Operation::Get(variable)) => self.variables.get(*variable) == Some(&to),
                (to, Operation::Unary(op, a)) => match op {
                    Unary::Sqrt | Unary::Floor | Unary::Round | Unary::Exp2 | Unary::Reciprocal => {
                        (ty(a), to) == (F32, F32)
                    }
                    Unary::Convert => ty(a) == F32 && to.is_integer() || ty(a).is_integer() && to == F32,
                    Unary::Bitcast => ty(a).size() == 4 && to.size() == 4,
                    Unary::FromHalf => (ty(a), to) == (U32, F32),
                    Unary::ToHalf => (ty(a), to) == (F32, U32),
                },
                (to, Operation::Binary(op, a, b)) => ty(a) == ty(b) && op.result(ty(a)) == Some(to),
                (to, Operation::Fma(a, b, c)) => [ty(a), ty(b), ty(c), to] == [F32; 4],
                (to, Operation::Dot(a, b, c)) => [ty(a), ty(b), ty(c), to] == [U32, U32, DType::I32, DType::I32],
                (to, Operation::Bytes(a, b, c)) => [ty(a), ty(b), ty(c), to] == [U32; 4],
                (to, Operation::Pack(dtype, a, b)) => {
                    matches!((dtype, ty(a), ty(b), to), (DType::F16 | DType::BF16, F32, F32, U32))
                }
                (to, Operation::Select(condition, a, b)) => [ty(condition), ty(a), ty(b)] == [Bool, to, to],
                (to, Operation::Shuffle(a, mask)) => ty(a) == to && to != Bool && *mask < self.threads,
            },
            Statement::Load(words, access) => moves(words, access),
            Statement::Store(words, access) => {
                moves(words, access)
                    && !matches!(access.memory, Memory::Buffer(index) if !self.buffers[index].1.written)
            }
            Statement::Set(variable, value) => self.variables.get(*variable) == Some(&ty(value)),
            Statement::If(condition, _) | Statement::Fork(condition, _) => ty(condition) == Bool,
            Statement::Matrix(instruction) => {
                let mut operands = instruction.operands();
                let (dtype, sums) = match instruction {
                    Matrix::Multiply { dtype, sums, .. } => (*dtype, &sums[..]),
                    Matrix::GroupMultiply { dtype, sums, .. }
                        if operands.pop().is_some_and(|flag| ty(&flag) == Bool) =>
                    {
                        (*dtype, &sums[..])
                    }
                    Matrix::GroupMultiply { .. } => return false,
                    _ => (DType::F16, &[][..]),
                };
                let summed = sums.len() % 4 == 0
                    && sums.len() <= 128
                    && sums.iter().all(|&sum| self.variables.get(sum) == Some(&F32));
                summed && matches!(dtype, DType::F16 | DType::BF16) && operands.iter().all(|value| ty(value) == U32)
            }
            Statement::Cooperative(Cooperative::Add { factor, .. }) => ty(factor) == F32,
            Statement::Cooperative(Cooperative::Multiply { sums, a, b, .. }) if sums.len() != a.len() * b.len() => {
                false
            }
            Statement::Cooperative(instruction) => {
                matches!(instruction.squares().0, DType::F16 | F32)
                    && instruction.operands().iter().all(|at| ty(at) == U32)
            }
            Statement::Loop { counter, start, end, step, .. } => [counter, start, end, step].map(ty) == [U32; 4],
            Statement::Barrier | Statement::Release | Statement::Wait => true,
        }
    }
}
