//! Sorts each row's keys, paired with their indices, which makes the order stable.
//!
//! A team sorts a tile with a bitonic network: in registers, by shuffles, then through shared memory. Longer rows merge
//! runs two by two, a launch a round, each thread finding its own place in both by bisection. No run is kept longer
//! than the caller wants, and while runs are short they are sorted again as tiles, which selects in a few launches.

use tilewright_graph::{DType, Expr, Result, Sort};
use tilewright_kernel::{Array, Builder, Usage, Val};

use super::index::Divisor;
use super::loader::Loader;
use super::{Frame, Recipe, Site, Sizes};

/// The entries that a thread holds.
const EACH: u32 = 4;
/// The tile of rows that need several. A network's cost per entry grows with its size.
const TILE: usize = 1024;
const MIN_THREADS: u32 = 128;
/// In a merge, this many threads first look for one place together, so that they read the same keys.
const NEIGHBOURS: u32 = 32;

/// A key and its index.
type Entry<'k> = [Val<'k>; 2];

/// One launch: each `span` entries of a row of `len` become a sorted run, of which the first `kept` are stored.
#[derive(Clone, Copy)]
struct Pass {
    rows: usize,
    len: usize,
    span: usize,
    kept: usize,
    /// Words of scratch. Without them, the entries come from the expression, and the indices go to the output.
    from: Option<usize>,
    to: Option<usize>,
    scratch_len: usize,
}

/// Whole rows of entries, sorted, in scratch.
pub struct Sorted {
    pub recipes: Vec<Recipe>,
    /// The word at which they start, and the words of scratch that sorting uses.
    pub start: usize,
    pub scratch_len: usize,
}

pub fn build(site: &Site, sort: &Sort) -> Result<Vec<Recipe>> {
    Ok(passes(site, &sort.keys, sort.keep, true)?.recipes)
}

pub fn into_scratch(site: &Site, keys: &Expr) -> Result<Sorted> {
    passes(site, keys, keys.width(), false)
}

fn passes(site: &Site, keys: &Expr, keep: usize, to_output: bool) -> Result<Sorted> {
    let largest = (site.capabilities.max_threads.min(512) * EACH) as usize;
    let mut pass =
        Pass { rows: keys.rows(), len: keys.width(), span: 0, kept: 0, from: None, to: None, scratch_len: 0 };
    let mut recipes = Vec::new();
    loop {
        let is_first = recipes.is_empty();
        let merges = !is_first && 4 * pass.kept > TILE;
        pass.span = match pass.len {
            _ if merges => 2 * pass.kept,
            len if len <= largest => len.next_power_of_two().max(EACH as usize),
            _ => TILE,
        };
        pass.kept = keep.min(pass.span);
        let is_last = pass.runs() == 1;
        if is_first {
            // Passes go back and forth between two halves.
            pass.scratch_len = 2 * pass.rows * pass.stored() * if is_last { 1 } else { 2 };
        }
        pass.to = (!is_last || !to_output).then_some(if pass.from == Some(0) { pass.scratch_len / 2 } else { 0 });
        recipes.push(if merges {
            site.kernel("sort_merge", MIN_THREADS, Sizes::Variable, |f| pass.merge(f))?
        } else {
            let threads = (pass.span as u32 / EACH).max(MIN_THREADS);
            site.kernel("sort_tiles", threads, Sizes::Variable, |f| pass.sort_tiles(f, keys))?
        });
        if is_last {
            return Ok(Sorted { recipes, start: pass.to.unwrap_or(0), scratch_len: pass.scratch_len });
        }
        (pass.len, pass.from) = (pass.stored(), pass.to);
    }
}

impl Pass {
    fn runs(&self) -> usize {
        self.len.div_ceil(self.span)
    }

    /// The entries that it leaves of each row.
    fn stored(&self) -> usize {
        (self.runs() - 1) * self.kept + self.kept.min(self.len - (self.runs() - 1) * self.span)
    }

    fn scratch<'k>(&self, f: &Frame<'k>) -> Array<'k> {
        f.scratch(self.scratch_len, if self.to.is_some() { Usage::WRITE } else { Usage::READ })
    }

    /// The entry that is `at`th in the source, or where it is not live one that sorts last.
    fn read<'k>(&self, f: &Frame<'k>, from: Val<'k>, at: Val<'k>, live: Val<'k>) -> Entry<'k> {
        let words = self.scratch(f).load(from + at * 2, 2, Some(live));
        [0, 1].map(|i| live.select(words[i].bitcast(DType::U32), u32::MAX))
    }

    /// Stores entries from the `first`th of a run.
    fn write<'k>(&self, f: &Frame<'k>, [row, run, first]: [Val<'k>; 3], entries: &[Entry<'k>], live: Val<'k>) {
        let [kept, stored] = [self.kept, self.stored()].map(|size| f.variable_size(size));
        let (start, to) = (row * stored + run * kept, self.to.map(|to| f.variable_size(to)));
        for (i, entry) in (0u32..).zip(entries) {
            let live = Some(live & (first + i).lt(kept.min(stored - run * kept)));
            match to {
                Some(to) => self.scratch(f).store(to + (start + first + i) * 2, entry, live),
                None => f.output(0, DType::U32).store(start + first + i, &entry[1..], live),
            }
        }
    }

    fn sort_tiles(&self, f: &Frame, keys: &Expr) -> usize {
        let (k, team, tiles) = (f.k, self.span as u32 / EACH, self.rows * self.runs());
        let (teams, member, len) = (k.threads() / team, k.thread() % team, f.variable_size(self.len));
        let (tile, all) = (k.block() * teams + k.thread() / team, f.variable_size(tiles));
        let (row, run) = Divisor::new(f, self.runs()).split(tile.min(all - 1));
        let columns = (0..EACH).map(|i| run * self.span as u32 + member + i * team);
        k.wait();
        let entries = match self.from.map(|from| f.variable_size(from)) {
            Some(from) => columns.map(|column| self.read(f, from, row * len + column, column.lt(len))).collect(),
            None => {
                let keys = Loader::new(f, keys);
                let entries = columns.map(|column| (column, keys.row(row).at(column.min(len - 1), 1)[0]));
                entries.map(|(column, key)| [column.lt(len).select(key, u32::MAX), column]).collect()
            }
        };
        self.write(f, [row, run, member * EACH], &network(k, team, entries), tile.lt(all));
        tiles.div_ceil(teams as usize)
    }

    fn merge<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, per_run) = (f.k, self.kept.min(self.len).div_ceil(EACH as usize));
        let threads = self.rows * self.runs() * per_run;
        let [all, len, half, from] =
            [threads, self.len, self.span / 2, self.from.unwrap_or(0)].map(|size| f.variable_size(size));
        let thread = k.block() * k.threads() + k.thread();
        let (run, place) = Divisor::new(f, per_run).split(thread.min(all - 1));
        let (row, run) = Divisor::new(f, self.runs()).split(run);
        let (left, rest) = (row * len + run * half * 2, len - run * half * 2);
        let (left_len, right) = (rest.min(half), left + half);
        let right_len = (rest - left_len).min(half);
        let [rough, before] = [place & !(NEIGHBOURS - 1), place].map(|place| (place * EACH).min(left_len + right_len));
        k.wait();
        // How many of the first `count` entries come from the left run.
        let from_left = |count: Val<'k>, [least, most]: [Val<'k>; 2], longest| {
            let range = [least.max(count - count.min(right_len)), most.min(left_len)];
            bisect(f, range, longest, |at, live| {
                let key = |at| self.read(f, from, at, live)[0];
                !key(right + (count - at - 1)).lt(key(left + at))
            })
        };
        let least = from_left(rough, [k.uint(0), rough], self.span / 2);
        let taken = from_left(before, [least, least + (before - rough)], (NEIGHBOURS * EACH) as usize - 1);
        let next =
            |start, len, first, i: u32| self.read(f, from, left + start + first + i, (k.uint(i) + first).lt(len));
        let lowest = (0..EACH).map(|i| {
            let (a, b) = (next(k.uint(0), left_len, taken, i), next(half, right_len, before - taken, EACH - 1 - i));
            choose(precedes(a, b), a, b)
        });
        let mut entries: Vec<_> = lowest.collect();
        (0..EACH.ilog2()).rev().for_each(|bit| order_own(&mut entries, 1 << bit, |_| !f.always()));
        self.write(f, [row, run, place * EACH], &entries, thread.lt(all));
        threads.div_ceil(k.threads() as usize)
    }
}

/// The first index, in a range of at most `longest`, that is not `below(index, live)`; or else the range's end.
pub fn bisect<'k>(
    f: &Frame<'k>,
    range: [Val<'k>; 2],
    longest: usize,
    below: impl FnOnce(Val<'k>, Val<'k>) -> Val<'k>,
) -> Val<'k> {
    let [low, high] = range.map(|end| f.k.variable(end));
    f.k.repeat(0, f.variable_size(longest.ilog2() as usize + 1), 1, |_| {
        let (start, end) = (low.get(), high.get());
        let (middle, live) = (start + ((end - start) >> 1), start.lt(end));
        let is_below = live & below(middle, live);
        low.set(is_below.select(middle + 1, start));
        high.set(is_below.select(end, middle));
    });
    low.get()
}

fn precedes<'k>(a: Entry<'k>, b: Entry<'k>) -> Val<'k> {
    a[0].lt(b[0]) | a[0].equals(b[0]) & a[1].lt(b[1])
}

fn choose<'k>(condition: Val<'k>, a: Entry<'k>, b: Entry<'k>) -> Entry<'k> {
    [0, 1].map(|i| condition.select(a[i], b[i]))
}

/// Orders the pairs of a thread's own entries that are `distance` apart.
fn order_own<'k>(entries: &mut [Entry<'k>], distance: usize, descends: impl Fn(u32) -> Val<'k>) {
    for i in (0..entries.len()).filter(|i| i & distance == 0) {
        let (a, b) = (entries[i], entries[i + distance]);
        let swaps = precedes(b, a) ^ descends(i as u32);
        (entries[i], entries[i + distance]) = (choose(swaps, b, a), choose(swaps, a, b));
    }
}

/// Sorts a team's entries, so that each member has neighbours. The whole block must get here.
fn network<'k>(k: &'k Builder, team: u32, mut entries: Vec<Entry<'k>>) -> Vec<Entry<'k>> {
    let (thread, subgroup) = (k.thread(), k.capabilities().subgroup);
    let table = (team > subgroup).then(|| k.shared(DType::U32, 2 * EACH * k.threads()));
    let place = |thread: Val<'k>, i: u32| (thread + i * k.threads()) * 2;
    let has = |value: Val<'k>, bit: u32| !(value & bit).equals(0);
    for size in (1..=(team * EACH).ilog2()).map(|bit| 1 << bit) {
        let descends = |i: u32| if size < EACH { has(k.uint(i), size) } else { has(thread % team, size / EACH) };
        for distance in (0..size.ilog2()).rev().map(|bit| 1 << bit) {
            let mask = distance / EACH;
            if mask == 0 {
                order_own(&mut entries, distance as usize, descends);
                continue;
            }
            let others: Vec<Entry> = match table.filter(|_| mask >= subgroup) {
                None => entries.iter().map(|entry| entry.map(|word| word.shuffle(mask))).collect(),
                Some(table) => {
                    k.barrier();
                    (0..).zip(&entries).for_each(|(i, entry)| table.store(place(thread, i), entry, None));
                    k.barrier();
                    (0..EACH).map(|i| table.load(place(thread ^ mask, i), 2, None)).map(|w| [w[0], w[1]]).collect()
                }
            };
            let wants_higher = has(thread, mask) ^ descends(0);
            for (own, other) in entries.iter_mut().zip(others) {
                *own = choose(precedes(other, *own) ^ wants_higher, other, *own);
            }
        }
    }
    entries
}
