//! The two rewrites that every kernel gets. All else is left to the driver's compiler.

use crate::ir::{Kernel, Memory, Statement, Usage};

pub(crate) fn optimise(kernel: &mut Kernel) {
    remove_unused(&mut kernel.body, &mut vec![false; kernel.types.len()]);
    load_before_waiting(&mut kernel.body, &kernel.buffers, kernel.types.len());
}

fn body_mut(statement: &mut Statement) -> Option<&mut Vec<Statement>> {
    match statement {
        Statement::If(_, body) | Statement::Fork(_, body) | Statement::Loop { body, .. } => Some(body),
        _ => None,
    }
}

fn remove_unused(body: &mut Vec<Statement>, used: &mut [bool]) {
    body.reverse();
    body.retain_mut(|statement| {
        if let Some(inner) = body_mut(statement) {
            remove_unused(inner, used);
        }
        let results = statement.results();
        let keep = results.is_empty() || results.iter().any(|value| used[value.0]);
        if keep {
            statement.operands().iter().for_each(|value| used[value.0] = true);
        }
        keep
    });
    body.reverse();
}

/// Moves loads of settled buffers, and their address arithmetic, above the wait in the same body. They then run
/// while the launches before this one finish, which is the whole gain of overlapping launches.
fn load_before_waiting(body: &mut Vec<Statement>, buffers: &[(u32, Usage)], values: usize) {
    body.iter_mut().filter_map(body_mut).for_each(|inner| load_before_waiting(inner, buffers, values));
    let Some(wait) = body.iter().position(|statement| *statement == Statement::Wait) else { return };
    let tail = body.split_off(wait);

    let mut late = vec![false; values];
    for statement in &tail {
        let movable = match statement {
            Statement::Let(_, operation) => operation.is_movable(),
            Statement::Load(_, access) => matches!(access.memory, Memory::Buffer(index) if buffers[index].1.settled),
            _ => false,
        };
        let is_late = !movable || statement.operands().iter().any(|value| late[value.0]);
        statement.results().iter().for_each(|value| late[value.0] = is_late);
    }
    let mut wanted = vec![false; values];
    for statement in tail.iter().rev() {
        let is_load = matches!(statement, Statement::Load(..));
        if statement.results().iter().any(|value| wanted[value.0] || is_load && !late[value.0]) {
            statement.operands().iter().chain(statement.results()).for_each(|value| wanted[value.0] = true);
        }
    }
    let (early, rest): (Vec<_>, Vec<_>) =
        tail.into_iter().partition(|s| s.results().iter().any(|value| wanted[value.0]));
    body.extend(early.into_iter().chain(rest));
}
