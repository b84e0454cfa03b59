//! Runs a call element by element in f64, with no compiler involved: the oracle for users' kernels.

use tilewright_graph::{Result, Strided, Type, View, reference};

use super::{Call, Loop, Statement};

struct Interpreter<'a> {
    call: &'a Call,
    inputs: &'a [Strided],
    elements: &'a [Vec<f64>],
    tile: usize,
    variables: Vec<Vec<f64>>,
}

pub(super) fn evaluate(call: &Call, elements: &[Vec<f64>], types: &[&Type]) -> Result<Vec<Vec<f64>>> {
    let strided = |(input, &ty): (usize, &&Type)| Strided { input, ty: ty.clone(), view: View::dense(ty.shape()) };
    let (inputs, program) = (Vec::from_iter(types.iter().enumerate().map(strided)), &call.program);
    let mut outputs: Vec<_> = call.outputs.iter().map(|ty| vec![f64::NAN; ty.count()]).collect();
    for tile in 0..call.tiles() {
        let variables = vec![Vec::new(); program.variables.len()];
        let mut interpreter = Interpreter { call, inputs: &inputs, elements, tile, variables };
        interpreter.run(&program.body)?;
        for ((output, whole), &stored) in outputs.iter_mut().zip(&call.outputs).zip(&program.stored) {
            let shape = program.variables[stored].shape();
            for (i, &value) in interpreter.variables[stored].iter().enumerate() {
                let at = position(whole.shape(), |axis| coordinate(shape, call.position(tile, axis), i, axis));
                at.into_iter().for_each(|at| output[at] = value);
            }
        }
    }
    Ok(outputs)
}

/// The coordinate along an axis of the `i`th element of the tile that is the `index`th along it.
fn coordinate(tile: &[usize], index: usize, i: usize, axis: usize) -> usize {
    index * tile[axis] + i / tile[axis + 1..].iter().product::<usize>() % tile[axis]
}

/// Where an element is in a dense array, unless it is outside.
fn position(shape: &[usize], coordinate: impl Fn(usize) -> usize) -> Option<usize> {
    (0..shape.len())
        .try_fold(0, |at, axis| (coordinate(axis) < shape[axis]).then(|| at * shape[axis] + coordinate(axis)))
}

impl Interpreter<'_> {
    fn run(&mut self, body: &[Statement]) -> Result<()> {
        let types = &self.call.program.variables;
        for statement in body {
            match statement {
                &Statement::Number(to, number) => {
                    let word = self.call.word(number, self.tile, self.inputs);
                    self.variables[to] = vec![types[to].dtype().value(word.into())];
                }
                Statement::Read(to, read, indices) => {
                    let element = |i: usize| {
                        let at =
                            position(self.inputs[read.input].ty.shape(), |axis| match &self.variables[indices[axis]] {
                                coordinates if read.is_indexed => coordinates[i] as usize,
                                index => coordinate(types[*to].shape(), index[0] as usize, i, axis),
                            });
                        at.map_or(types[*to].dtype().value(read.fill), |at| self.elements[read.input][at])
                    };
                    self.variables[*to] = (0..types[*to].count()).map(element).collect();
                }
                Statement::Compute { results, graph, arguments } => {
                    let mut arguments: Vec<_> = arguments.iter().map(|&from| self.variables[from].clone()).collect();
                    for (&to, values) in results.iter().zip(reference::evaluate(graph, &mut arguments)?) {
                        self.variables[to] = values;
                    }
                }
                Statement::Loop(Loop { count, counter, carried, body }) => {
                    carried.iter().for_each(|tile| self.variables[tile.variable] = self.variables[tile.first].clone());
                    for round in 0..self.variables[*count][0] as u32 {
                        self.variables[*counter] = vec![round.into()];
                        self.run(body)?;
                        carried.iter().for_each(|tile| self.variables.swap(tile.variable, tile.next));
                    }
                }
            }
        }
        Ok(())
    }
}
