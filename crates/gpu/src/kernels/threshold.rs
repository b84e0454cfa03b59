//! Finds the key at which the weights from the top reach a target, from its highest bits down.
//!
//! A team holds a short row in registers and settles a bit with each sum. A long row is shared by many blocks, and a
//! launch settles eight bits: each block weighs the 256 values that they can take, and the next launch's blocks all
//! add up those histograms. Histograms need no atomics, because threads take turns at a few copies.

use tilewright_graph::{DType, ReduceOp, Result, Threshold};
use tilewright_kernel::{Array, Usage, Val};

use super::index::Divisor;
use super::loader::{Loader, vector_width};
use super::number::Number;
use super::{Frame, Recipe, Site, Sizes};

/// The threads of a block, and the values of a digit.
const THREADS: u32 = 256;
const DIGITS: u32 = 4;
/// The most keys that a thread holds, and those that it adds to a histogram at once.
const MAX_HELD: usize = 16;
const EACH: u32 = 4;
/// The histograms that a thread reads at once.
const DEPTH: u32 = 8;
/// Every block reads every histogram, so more blocks than this are slower.
const MAX_PARTS: usize = 64;

pub fn build(site: &Site, search: &Threshold) -> Result<Vec<Recipe>> {
    let (rows, width) = (search.keys.rows(), search.keys.width());
    if width <= MAX_HELD * THREADS as usize {
        return Ok(vec![site.kernel("threshold", THREADS, Sizes::Variable, |f| short_rows(f, search))?]);
    }
    let most = (2 * site.capabilities.processors as usize).div_ceil(rows).min(MAX_PARTS);
    let held = width.div_ceil(most * THREADS as usize).next_multiple_of(EACH as usize).min(MAX_HELD);
    let tiles = width.div_ceil(THREADS as usize * held);
    let radix = Radix { search, parts: tiles.div_ceil(tiles.div_ceil(most)), held: held as u32 };
    let launch = |digit| {
        let name = if digit == DIGITS { "threshold_join" } else { "threshold_digit" };
        site.kernel(name, THREADS, Sizes::Variable, |f| radix.launch(f, digit))
    };
    (0..=DIGITS).map(launch).collect()
}

/// The keys and weights at runs of `vector` columns. Past the end of the row, weights are zero.
fn fetch<'k>(loaders: &[Loader<'_, 'k>; 2], row: Val<'k>, columns: &[Val<'k>], vector: u32) -> Vec<[Val<'k>; 2]> {
    let (width, rows) = (loaders[0].width(), loaders.each_ref().map(|loader| loader.row(row)));
    let runs = columns.iter().map(|&column| {
        let [keys, weights] = rows.each_ref().map(|row| row.at(column.min(width - vector), vector));
        keys.into_iter().zip(weights).map(move |(key, weight)| [key, column.lt(width).select(weight, 0)])
    });
    runs.flatten().collect()
}

fn sums(value: Val, team: u32) -> [Val; 2] {
    Number::Word(value).scan(ReduceOp::Sum, team, 1).map(Number::word)
}

fn short_rows(f: &Frame, search: &Threshold) -> usize {
    let (k, rows, width) = (f.k, search.keys.rows(), search.keys.width());
    let team = width.div_ceil(MAX_HELD).next_power_of_two() as u32;
    let (member, teams, all) = (k.thread() % team, THREADS / team, f.variable_size(rows));
    let index = k.block() * teams + k.thread() / team;
    let (loaders, row) = ([&search.keys, &search.weights].map(|expr| Loader::new(f, expr)), index.min(all - 1));
    k.wait();
    let columns: Vec<_> = (0..MAX_HELD as u32).map(|i| member + i * team).collect();
    let (held, target) = (fetch(&loaders, row, &columns, 1), Loader::new(f, &search.targets).row(row).at(k.uint(0), 1));
    let found = k.variable(k.uint(0));
    k.repeat(0, 32, 1, |bit| {
        let trial = found.get() | (k.uint(1 << 31) >> bit);
        let own = held.iter().fold(k.uint(0), |sum, &[key, weight]| sum + key.lt(trial).select(0, weight));
        found.set(sums(own, team)[1].lt(target[0]).select(found.get(), trial));
    });
    f.output(0, DType::U32).store(row, &[found.get()], Some(index.lt(all) & member.equals(0)));
    rows.div_ceil(teams as usize)
}

/// Each launch leaves a record for each row: the parts' histograms, then the digits so far and the weight that is
/// still wanted below them. Launches go back and forth between two sets of records.
struct Radix<'a> {
    search: &'a Threshold,
    parts: usize,
    /// The keys that a thread fetches at once.
    held: u32,
}

impl Radix<'_> {
    fn launch<'k>(&self, f: &Frame<'k>, digit: u32) -> usize {
        let (k, thread, search, is_last) = (f.k, f.k.thread(), self.search, digit == DIGITS);
        let (rows, record_len) = (search.keys.rows(), self.parts * THREADS as usize + 4);
        let records = f.scratch(2 * rows * record_len, if is_last { Usage::READ } else { Usage::WRITE });
        let blocks_per_row = if is_last { 1 } else { self.parts };
        let (parts, (row, part)) = (f.size(self.parts), Divisor::new(f, blocks_per_row).split(k.block()));
        let [new, old] = [digit, digit + 1]
            .map(|launch| f.variable_size(launch as usize % 2 * rows * record_len) + row * f.variable_size(record_len));
        let copies = if k.capabilities().shared_bytes >= 48 << 10 { 32 } else { 8 };
        let bins = (!is_last).then(|| k.shared(DType::U32, THREADS * copies));
        for (bins, i) in bins.iter().cycle().zip(0..copies / 4) {
            bins.store((thread + i * THREADS) * 4, &[k.uint(0); 4], None);
        }
        let (loaders, vector) =
            ([&search.keys, &search.weights].map(|e| Loader::new(f, e)), vector_width(&search.keys, 4));
        let tile = |start: Val<'k>| {
            let columns: Vec<_> = (0..self.held / vector).map(|i| start + (thread + i * THREADS) * vector).collect();
            fetch(&loaders, row, &columns, vector)
        };
        k.wait();
        let first_tile = tile(part * (THREADS * self.held));
        let [found, wanted] = match digit {
            0 => [k.uint(0), Loader::new(f, &search.targets).row(row).at(k.uint(0), 1)[0]],
            _ => self.choose(f, records, old),
        };
        let Some(bins) = bins else {
            f.output(0, DType::U32).store(row, &[found], Some(thread.equals(0)));
            return rows;
        };
        let shift = f.variable_size(8 * (DIGITS - 1 - digit) as usize);
        let weigh = |held: Vec<[Val<'k>; 2]>| {
            let slots = held.iter().map(|&[key, weight]| {
                let weight = (key >> shift >> 8).equals(found).select(weight, 0);
                [((key >> shift) % THREADS) * copies + thread % copies, weight]
            });
            // A group's loads come before its stores, so a key also adds the weights of the earlier ones in its bin.
            let slots: Vec<_> = slots.collect();
            let merged = |group: &[[Val<'k>; 2]], i: usize| {
                let [slot, weight] = group[i];
                let sum = group[..i].iter().fold(weight, |sum, &[at, more]| sum + at.equals(slot).select(more, 0));
                (slot, sum, Some(!weight.equals(0)))
            };
            let groups = slots.chunks(EACH as usize).map(|group| (0..group.len()).map(|i| merged(group, i)).collect());
            let groups: Vec<Vec<_>> = groups.collect();
            k.repeat(0, THREADS / copies, 1, |turn| {
                k.barrier();
                k.when(turn.equals(thread / copies), || {
                    for group in &groups {
                        let sums: Vec<_> =
                            group.iter().map(|&(slot, sum, on)| bins.load(slot, 1, on)[0] + sum).collect();
                        group.iter().zip(sums).for_each(|(&(slot, _, on), sum)| bins.store(slot, &[sum], on));
                    }
                });
            });
        };
        weigh(first_tile);
        let step = parts * (THREADS * self.held);
        k.repeat(part * (THREADS * self.held) + step, loaders[0].width(), step, |start| weigh(tile(start)));
        k.barrier();
        // Each thread starts at another copy, to spread over the banks. The highest digit is stored first.
        let own = (k.uint(THREADS - 1) - thread) * copies;
        let quads = (0..copies / 4).flat_map(|i| bins.load(own + (thread + i) * 4 % copies, 4, None));
        records.set(new + part * THREADS + thread, quads.fold(k.uint(0), |sum, weight| sum + weight));
        records.store(new + parts * THREADS, &[found, wanted], Some(part.equals(0) & thread.equals(0)));
        rows * self.parts
    }

    /// Adds up a record's histograms, and takes the digit at which the wanted weight is reached.
    fn choose<'k>(&self, f: &Frame<'k>, records: Array<'k>, record: Val<'k>) -> [Val<'k>; 2] {
        let (k, thread, end) = (f.k, f.k.thread(), f.size(self.parts) * THREADS);
        let state = records.load(record + end, 2, None);
        let [found, wanted] = [0, 1].map(|i| state[i].bitcast(DType::U32));
        // A thread adds four bins of every fourth histogram.
        let quad = [(); 4].map(|()| k.variable(k.uint(0)));
        k.repeat(thread * 4, end, DEPTH * 4 * THREADS, |start| {
            for at in (0..DEPTH).map(|i| start + i * 4 * THREADS) {
                let weights = records.load(record + at, 4, Some(at.lt(end)));
                quad.iter().zip(weights).for_each(|(sum, weight)| sum.set(sum.get() + weight.bitcast(DType::U32)));
            }
        });
        let (table, chosen) = (k.shared(DType::U32, 4 * THREADS), k.shared(DType::U32, 2));
        table.store(thread * 4, &quad.map(|sum| sum.get()), None);
        k.barrier();
        let own = (0..4).fold(k.uint(0), |sum, i| sum + table.get(thread + i * THREADS));
        let (above, digit) = (sums(own, THREADS)[0], k.uint(THREADS - 1) - thread);
        // Wanting nothing takes the highest digit, and wanting too much the lowest.
        let is_chosen = (thread.equals(0) | above.lt(wanted)) & (digit.equals(0) | !(above + own).lt(wanted));
        chosen.store(k.uint(0), &[found * THREADS + digit, wanted - above], Some(is_chosen));
        k.barrier();
        [chosen.get(0), chosen.get(1)]
    }
}
