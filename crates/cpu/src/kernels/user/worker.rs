//! One task of a user's kernel. A tile that it has to itself, and that is one run of memory, is used where it lies.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tilewright_graph::Strided;
use tilewright_kernel::tile::{Loop, Read, Variable, Window};

use super::{Action, Location, Step, UserKernel};
use crate::kernels::{Io, by_size, part};
use crate::memory::Region;
use crate::pool::Scratch;

pub struct Worker<'a> {
    kernel: &'a UserKernel,
    io: &'a Io,
    /// The memory of the step that runs.
    inner: Io,
    scratch: &'a mut Scratch,
    /// The variables' homes. Only tasks that share an action share them.
    memory: Region,
    /// Where each variable is: at its home, in an input or in an output.
    variables: Vec<Region>,
}

impl<'a> Worker<'a> {
    pub fn new(kernel: &'a UserKernel, io: &'a Io, memory: Region, scratch: &'a mut Scratch) -> Self {
        let within = |range: &Range<usize>| memory.part(range.start, range.len());
        let inner = Io { inputs: Vec::new(), outputs: Vec::new(), weights: Vec::new(), shared: within(&kernel.shared) };
        Worker { kernel, io, inner, scratch, memory, variables: kernel.homes.iter().map(within).collect() }
    }

    /// Does all of a tile.
    pub fn tile(&mut self, tile: usize) {
        let program = &self.kernel.call.program;
        for (output, &stored) in program.stored.iter().enumerate() {
            self.place(stored, self.io.outputs[output], self.output(output, tile).as_run());
        }
        self.actions(&self.kernel.body, tile);
    }

    /// Does one task's share of one phase of an action.
    pub fn share(&mut self, action: &Action, tile: usize, phase: usize, [task, tasks]: [usize; 2]) {
        let UserKernel { call, inputs, .. } = self.kernel;
        let elements = |variable: Variable| part(call.program.variables[variable].count(), tasks, task);
        match action {
            &Action::Number(to, number) => self.write(to, 0..1, |word| word[0] = call.word(number, tile, inputs)),
            Action::Read(to, read, indices) => {
                by_size!(call.program.variables[*to].dtype().size(), T => self.read::<T>(*to, read, indices, elements(*to)));
            }
            Action::Step(step) => {
                self.bind(step);
                step.kernel.run(phase, task, &self.inner, self.scratch);
            }
            Action::Loop(Loop { count, counter, carried, .. }, body) => {
                carried.iter().for_each(|tile| self.copy(tile.first, tile.variable));
                for round in 0..self.variables[*count].get::<u32>(0, 1)[0] {
                    self.write(*counter, 0..1, |word| word[0] = round);
                    self.actions(body, tile);
                    carried.iter().for_each(|tile| self.copy(tile.next, tile.variable));
                }
            }
            &Action::Store(output) => self.store(output, tile, elements(call.program.stored[output])),
        }
    }

    fn actions(&mut self, body: &[Action], tile: usize) {
        for action in body {
            match action {
                Action::Step(step) => {
                    self.bind(step);
                    for (phase, &tasks) in step.phases.iter().enumerate() {
                        self.scratch.holds = None;
                        (0..tasks).for_each(|task| step.kernel.run(phase, task, &self.inner, self.scratch));
                    }
                }
                Action::Read(to, read, indices) if !read.is_indexed => {
                    let run = self.input(*to, read, indices).as_run();
                    self.place(*to, self.io.inputs[self.kernel.inputs[read.input].input], run);
                    if run.is_none() {
                        self.share(action, tile, 0, [0, 1]);
                    }
                }
                &Action::Store(output) if self.output(output, tile).as_run().is_some() => {}
                _ => self.share(action, tile, 0, [0, 1]),
            }
        }
    }

    /// Puts a variable at an element of an array, or else at its home.
    fn place(&mut self, variable: Variable, array: Region, start: Option<usize>) {
        let (home, size) = (&self.kernel.homes[variable], self.kernel.call.program.variables[variable].dtype().size());
        let (region, offset) = start.map_or((self.memory, home.start), |start| (array, start * size));
        self.variables[variable] = region.part(offset, home.len());
    }

    /// Fills some elements of a variable that is at its home.
    fn write<T: Pod>(&self, variable: Variable, elements: Range<usize>, fill: impl FnOnce(&mut [T])) {
        let home = self.memory.part(self.kernel.homes[variable].start, self.kernel.homes[variable].len());
        // SAFETY: tasks that share memory write different elements, and no action reads the variable that it defines.
        fill(unsafe { home.get_mut(elements.start, elements.len()) });
    }

    fn copy(&self, from: Variable, to: Variable) {
        let bytes = self.variables[from].get::<u8>(0, self.variables[from].len());
        self.write(to, 0..bytes.len(), |out| out.copy_from_slice(bytes));
    }

    fn bind(&mut self, step: &Step) {
        let locate = |location: &Location| match *location {
            Location::Variable(variable) => self.variables[variable],
            Location::Arena(offset, bytes) => self.memory.part(self.kernel.arena.start + offset, bytes),
        };
        self.inner.inputs.clear();
        self.inner.inputs.extend(step.inputs.iter().map(locate).chain([self.inner.shared]));
        self.inner.outputs.clear();
        self.inner.outputs.extend(step.outputs.iter().map(locate));
    }

    fn input(&self, to: Variable, read: &Read, indices: &[Variable]) -> Window<'a> {
        let Strided { ty, view, .. } = &self.kernel.inputs[read.input];
        let index = |axis: usize| self.variables[indices[axis]].get::<u32>(0, 1)[0] as usize;
        Window::new(ty.shape(), view, self.kernel.call.program.variables[to].shape(), index)
    }

    fn output(&self, output: usize, tile: usize) -> Window<'a> {
        let UserKernel { call, output_views, .. } = self.kernel;
        let shape = call.program.parameters.outputs[output].shape();
        Window::new(call.outputs[output].shape(), &output_views[output], shape, |axis| call.position(tile, axis))
    }

    fn read<T: Pod>(&self, to: Variable, read: &Read, indices: &[Variable], elements: Range<usize>) {
        let Strided { input, ty, view } = &self.kernel.inputs[read.input];
        let (from, mut fill) = (self.io.inputs[*input], [T::zeroed()]);
        let array: &[T] = from.get(0, from.len() / size_of::<T>());
        ty.dtype().encode(&cast_slice(&[read.fill])[..ty.dtype().words()], cast_slice_mut(&mut fill));
        if read.is_indexed {
            let position = |i: usize| {
                let mut axes = indices.iter().zip(ty.shape()).zip(&view.strides);
                axes.try_fold(view.offset, |position, ((&index, &size), stride)| {
                    let coordinate = self.variables[index].get::<u32>(i, 1)[0] as usize;
                    (coordinate < size).then(|| position + coordinate * stride)
                })
            };
            let each = |(out, i): (&mut T, usize)| *out = position(i).map_or(fill[0], |position| array[position]);
            return self.write(to, elements.clone(), |out| out.iter_mut().zip(elements).for_each(each));
        }
        let window = self.input(to, read, indices);
        for (line, position, len) in window.lines(elements) {
            self.write(to, line, |line: &mut [T]| {
                let ((inside, outside), step) = (line.split_at_mut(len), window.step());
                if step == 1 && len > 0 {
                    inside.copy_from_slice(&array[position..][..len]);
                } else {
                    inside.iter_mut().enumerate().for_each(|(i, out)| *out = array[position + i * step]);
                }
                outside.fill(fill[0]);
            });
        }
    }

    fn store(&self, output: usize, tile: usize, elements: Range<usize>) {
        let (call, to) = (&self.kernel.call, self.io.outputs[output]);
        let (from, size) = (self.variables[call.program.stored[output]], call.outputs[output].dtype().size());
        for (line, position, len) in self.output(output, tile).lines(elements).filter(|&(.., len)| len > 0) {
            // SAFETY: tiles do not overlap, and each element of one belongs to one task.
            unsafe { to.get_mut::<u8>(position * size, len * size) }
                .copy_from_slice(from.get(line.start * size, len * size));
        }
    }
}
