//! Which elements of a tile each thread has.
//!
//! Sizes are powers of two, so each bit of an element's row-major index comes from one bit of the thread's index or of
//! the register's. Views only move such bits about, which is why they cost nothing.

use tilewright_graph::View;
use tilewright_kernel::{Builder, Val};

/// Register `r` of thread `t` has the element `offset`, plus a step for each bit that is set in `t` and in `r`.
/// Threads whose step is zero have the same elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub threads: Vec<u32>,
    pub registers: Vec<u32>,
    pub offset: u32,
}

/// The powers of two from `first` that are below `end`.
pub fn steps(first: u32, end: u32) -> impl DoubleEndedIterator<Item = u32> + Clone {
    (first.ilog2()..end.ilog2()).map(|bit| 1 << bit)
}

impl Layout {
    /// All of a tile of `count` elements, in a block of `block` threads whose lowest bits take these steps.
    pub fn new(count: u32, block: u32, threads: impl IntoIterator<Item = u32>) -> Layout {
        let threads: Vec<_> = threads.into_iter().chain(std::iter::repeat(0)).take(block.ilog2() as usize).collect();
        Layout { registers: steps(1, count).filter(|step| !threads.contains(step)).collect(), threads, offset: 0 }
    }

    /// Each thread has runs of up to `run` elements that are `unit` apart, in lines of `len`, and its neighbour the next.
    pub fn in_runs(count: u32, block: u32, [unit, len, run]: [u32; 3]) -> Layout {
        Layout::in_whole_runs(count, block, [unit, len, run.min(len).min(count / block).max(1)])
    }

    /// The same with runs of just that length, even if that leaves some threads without their own.
    pub fn in_whole_runs(count: u32, block: u32, [unit, len, run]: [u32; 3]) -> Layout {
        let line = unit..unit * len;
        let others = steps(1, count).filter(|step| !line.contains(step));
        Layout::new(count, block, steps(unit * run, line.end).chain(others))
    }

    /// Where these elements of a space are in a view of it.
    pub fn through(&self, dims: &[usize], view: &View) -> Layout {
        let moved = |index: u32| (view.position(dims, index as usize) - view.offset) as u32;
        let all = |steps: &[u32]| steps.iter().map(|&step| moved(step)).collect();
        let offset = view.offset as u32 + moved(self.offset);
        Layout { threads: all(&self.threads), registers: all(&self.registers), offset }
    }

    /// The same, for a view with these strides.
    pub fn strided(&self, dims: &[usize], strides: &[usize]) -> Layout {
        self.through(dims, &View { offset: 0, strides: strides.into() })
    }

    /// The elements' coordinates along one axis.
    pub fn along(&self, dims: &[usize], axis: usize) -> Layout {
        self.strided(dims, &Vec::from_iter((0..dims.len()).map(|other| usize::from(other == axis))))
    }

    /// Whether its steps and offset are different bits, as [`Layout::through`] needs.
    pub fn is_bitwise(&self) -> bool {
        let mut steps = self.threads.iter().chain(&self.registers).filter(|&&step| step > 0);
        steps
            .try_fold(self.offset, |used, &step| (step.is_power_of_two() && used & step == 0).then_some(used | step))
            .is_some()
    }

    /// The same elements in rising order, each once.
    pub fn sorted(&self) -> Layout {
        let mut registers: Vec<_> = self.registers.iter().copied().filter(|&step| step > 0).collect();
        registers.sort();
        Layout { registers, threads: self.threads.clone(), offset: self.offset }
    }

    /// Each register's element in thread 0.
    pub fn elements(&self) -> Vec<u32> {
        self.registers.iter().fold(vec![self.offset], |mut elements, step| {
            elements.extend_from_within(..);
            let half = elements.len() / 2;
            elements[half..].iter_mut().for_each(|element| *element += step);
            elements
        })
    }

    /// The values of `wanted` among those of this sorted layout, whose threads are the same.
    pub fn pick<T: Copy>(&self, values: &[T], wanted: &Layout) -> Vec<T> {
        let register =
            |element: u32| self.registers.iter().rfold(0, |at, step| 2 * at + usize::from(element & step != 0));
        wanted.elements().into_iter().map(|element| values[register(element)]).collect()
    }

    /// What a thread adds to each of [`Layout::elements`].
    pub fn start<'k>(&self, k: &'k Builder) -> Val<'k> {
        let (mut start, mut bit) = (k.uint(0), 0);
        for run in self.threads.chunk_by(|&low, &high| high == 2 * low) {
            start = start + (k.thread() >> bit) % (1 << run.len()) * run[0];
            bit += run.len() as u32;
        }
        start
    }

    /// Each register's element.
    pub fn positions<'k>(&self, k: &'k Builder) -> Vec<Val<'k>> {
        let start = self.start(k);
        self.elements().into_iter().map(|element| start + element).collect()
    }

    /// Whether this thread is the first of those that have its elements.
    pub fn is_owner<'k>(&self, k: &'k Builder) -> Val<'k> {
        (k.thread() & self.threads.iter().rfold(0, |mask, &step| 2 * mask + u32::from(step == 0))).equals(0)
    }

    /// The same elements, ordered as runs of at most `most` that are `unit` apart, and the runs' length.
    pub fn as_runs(&self, unit: u32, most: u32) -> (Layout, u32) {
        let run: Vec<_> = steps(unit, unit * most).take_while(|step| self.registers.contains(step)).collect();
        let registers = run.iter().chain(self.registers.iter().filter(|step| !run.contains(step))).copied().collect();
        (Layout { registers, threads: self.threads.clone(), offset: self.offset }, 1 << run.len())
    }
}
