//! The thread pool, entered once per plan.
//!
//! All tasks of a run draw tickets from one counter, and a task starts once every task of the phases before its own is
//! done. There are no barriers: a thread that the system has put aside holds nobody up unless it holds a task.
//!
//! A ticket is for any task of its phase. Each thread has an equal run of them as its *home*, and takes others' only when
//! those are gone. It then finds in its cache what it left there in earlier phases and runs, which matters most where
//! cores share no cache.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tilewright_graph::{Error, Result};

use crate::kernels::part;
use crate::memory::Block;

/// How long an idle worker spins before it parks: longer than the gap between two decoding steps.
const SPIN: Duration = Duration::from_micros(500);

/// More scratch than this for each thread is freed after the run that needed it.
const MAX_KEPT_SCRATCH: usize = 32 << 20;

/// A thread's own memory.
pub struct Scratch {
    pub block: Block,
    /// Says what the block holds, for a later task of the same phase. It is `None` when a phase starts.
    pub holds: Option<usize>,
}

/// Does one task: `(phase, task, scratch)`.
type Work<'a> = &'a (dyn Fn(usize, usize, &mut Scratch) + Sync);

#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicUsize);

#[repr(align(128))]
#[derive(Default)]
struct Home(AtomicU64);

struct Job<'a> {
    phases: &'a [usize],
    work: Work<'a>,
    next: Counter,
    done: Counter,
    /// For each home, the number of the last phase that had a task from it, and in the low half how many it had.
    taken: &'a [Home],
    /// The number of the first phase. Phases are numbered through all runs.
    first_number: usize,
    failed: AtomicBool,
}

struct Shared {
    /// Workers hold the read lock while they use the job, so taking it back waits for them. Those waits are
    /// brief, so they spin: parking would be slower, and allocates.
    job: RwLock<Option<&'static Job<'static>>>,
    round: Counter,
    closing: AtomicBool,
    scratch: Vec<Mutex<Scratch>>,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch_bytes: usize,
    taken: Vec<Home>,
    phases_run: usize,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Pool> {
        let scratch = (0..threads).map(|_| Mutex::new(Scratch { block: Block::EMPTY, holds: None })).collect();
        let shared =
            Arc::new(Shared { job: RwLock::new(None), round: Counter::default(), closing: false.into(), scratch });
        let taken = (0..threads).map(|_| Home::default()).collect();
        let mut pool = Pool { shared, workers: Vec::new(), scratch_bytes: 0, taken, phases_run: 0 };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let worker = thread::Builder::new().name(format!("tilewright-{index}")).spawn(move || shared.serve(index));
            pool.workers.push(worker.map_err(|error| Error::Device(format!("cannot start thread {index}: {error}")))?);
        }
        Ok(pool)
    }

    /// Runs `phases[p]` tasks of each phase `p`, phase after phase, with this much scratch for every thread.
    pub fn run(&mut self, phases: &[usize], scratch_bytes: usize, work: Work) -> Result<()> {
        if scratch_bytes > self.scratch_bytes {
            // Room to grow costs nothing until it is used, and saves the faults of a new block for each larger shape.
            let scratch_bytes = scratch_bytes.max((4 * scratch_bytes).min(MAX_KEPT_SCRATCH));
            for scratch in &self.shared.scratch {
                scratch.lock().block = Block::zeroed(scratch_bytes)?;
            }
            self.scratch_bytes = scratch_bytes;
        }
        let (next, done, first_number) = (Counter::default(), Counter::default(), self.phases_run + 1);
        self.phases_run += phases.len();
        if self.phases_run > u32::MAX as usize / 2 {
            // Numbers start again with the next run, so none may be left over.
            self.phases_run = 0;
        }
        if first_number == 1 {
            self.taken.iter().for_each(|home| home.0.store(0, Relaxed));
        }
        let job = Job { phases, work, next, done, taken: &self.taken, first_number, failed: false.into() };
        let is_shared = phases.iter().any(|&tasks| tasks > 1) && !self.workers.is_empty();
        if is_shared {
            // SAFETY: the job is taken back below, before it is dropped, and nothing in between unwinds.
            *spin_for(|| self.shared.job.try_write()) =
                Some(unsafe { std::mem::transmute::<&Job<'_>, &'static Job<'static>>(&job) });
            self.wake();
        }
        job.work_through(0, &mut self.shared.scratch[0].lock());
        if is_shared {
            job.wait_for(phases.iter().sum());
            *spin_for(|| self.shared.job.try_write()) = None;
        }
        if self.scratch_bytes > MAX_KEPT_SCRATCH {
            self.shared.scratch.iter().for_each(|scratch| scratch.lock().block = Block::EMPTY);
            self.scratch_bytes = 0;
        }
        if job.failed.into_inner() { Err(Error::Device("a CPU kernel panicked".into())) } else { Ok(()) }
    }

    pub fn wake(&self) {
        self.shared.round.0.fetch_add(1, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        self.wake();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.closing.load(Acquire) {
            let idle_since = Instant::now();
            spin_for(|| {
                let is_new = self.round.0.load(Acquire) != seen;
                if !is_new && idle_since.elapsed() > SPIN {
                    thread::park();
                }
                is_new.then_some(())
            });
            seen = self.round.0.load(Acquire);
            if let Some(job) = *spin_for(|| self.job.try_read()) {
                job.work_through(index, &mut self.scratch[index].lock());
            }
        }
    }
}

impl Job<'_> {
    fn work_through(&self, thread: usize, scratch: &mut Scratch) {
        let (mut ticket, mut first) = (self.next.0.fetch_add(1, Relaxed), 0);
        for (phase, &tasks) in self.phases.iter().enumerate() {
            scratch.holds = None;
            if ticket < first + tasks {
                self.wait_for(first);
            }
            while ticket < first + tasks {
                let task = if tasks == 1 { 0 } else { self.take(thread, phase) };
                if catch_unwind(AssertUnwindSafe(|| (self.work)(phase, task, scratch))).is_err() {
                    self.failed.store(true, Relaxed);
                }
                self.done.0.fetch_add(1, Release);
                ticket = self.next.0.fetch_add(1, Relaxed);
            }
            first += tasks;
        }
    }

    /// The next task of the thread's home, or of the next home that has one.
    fn take(&self, thread: usize, phase: usize) -> usize {
        let (number, homes) = ((self.first_number + phase) as u32, self.taken.len());
        let from = |home: usize| {
            let tasks = part(self.phases[phase], homes, home);
            let had = |state: u64| if (state >> 32) as u32 == number { state as u32 } else { 0 };
            let next = |state| {
                ((had(state) as usize) < tasks.len()).then(|| u64::from(number) << 32 | u64::from(had(state) + 1))
            };
            Some(tasks.start + had(self.taken[home].0.try_update(Relaxed, Relaxed, next).ok()?) as usize)
        };
        (thread..homes).chain(0..thread).find_map(from).expect("each ticket has a task")
    }

    fn wait_for(&self, tasks: usize) {
        spin_for(|| (self.done.0.load(Acquire) >= tasks).then_some(()));
    }
}

/// Spins, and after a while yields too, in case the thread being waited for needs this core.
fn spin_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut spins = 0u32;
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        spins = spins.saturating_add(1);
        if spins < 1000 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_after_the_phases_before_it() {
        let phases = [3, 0, 1, 17, 2, 5];
        let mut pool = Pool::new(5).unwrap();
        for _ in 0..200 {
            let finished: Vec<_> = phases.iter().map(|_| AtomicUsize::new(0)).collect();
            let all_ran =
                |upto: usize| (0..upto).all(|phase| finished[phase].load(Relaxed) == (1 << phases[phase]) - 1);
            let work = |phase: usize, task: usize, _: &mut Scratch| {
                assert!(all_ran(phase));
                finished[phase].fetch_add(1 << task, Relaxed);
            };
            pool.run(&phases, 0, &work).unwrap();
            assert!(all_ran(phases.len()));
        }
    }

    #[test]
    fn a_panic_is_an_error_and_the_pool_goes_on() {
        let mut pool = Pool::new(2).unwrap();
        assert!(pool.run(&[4, 4], 0, &|phase, task, _| assert!((phase, task) != (0, 2))).is_err());
        assert!(pool.run(&[4], 0, &|_, _, _| ()).is_ok());
    }
}
