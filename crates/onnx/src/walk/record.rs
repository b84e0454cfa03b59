//! Remembers the plans of a walk, so that a later run with the same shapes only replays them.
//!
//! The steps form a tree. The inputs' types choose its root, and the values that the host reads after a step choose the
//! next. A run that finds no next step walks the graph from its start, passing over the cuts that have already run.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tilewright_tensor::select::Choice;
use tilewright_tensor::{Device, Memory, Plan, Result, Segment, Tape, Tensor, plan};

use super::Walk;
use crate::array::{Array, Item, Origin, integers};
use crate::{Model, invalid};

/// The steps that a model keeps, besides those that running op by op takes.
const MAX_STEPS: usize = 1024;
/// More bytes than this are unlikely to be read twice, so what follows them is not kept.
const MAX_KEY: usize = 4096;

/// One plan of a run.
#[non_exhaustive]
pub struct Planned {
    /// Where it runs.
    pub device: Device,
    /// The predicted costs behind that, if `auto` chose.
    pub choice: Option<Choice>,
    /// Its fused steps.
    pub plan: Plan,
    /// Why it ends where it does.
    pub reason: String,
}

/// The step before, or 0, and the bytes that choose this one.
type Key = (u64, Vec<u8>);

pub struct Recordings {
    steps: Mutex<LruCache<Key, Arc<Step>, FxBuildHasher>>,
    last_id: AtomicU64,
    /// The most steps of one run that are kept.
    max_run: usize,
}

struct Step {
    id: u64,
    /// Inputs that index a table, and the table's length.
    bounds: Vec<(usize, usize)>,
    segment: Segment,
    /// The values that the host reads next, or that are the model's outputs.
    numbers: Vec<usize>,
    /// After the last step, the outputs, with placeholders for those among the numbers.
    outputs: Option<Vec<Item>>,
}

/// One run.
pub struct Recorder<'a> {
    model: &'a Model,
    inputs: &'a [Item],
    tape: Tape,
    memory: Memory,
    /// What the host read after each step so far, and how many of those steps the walk has passed.
    history: Vec<Vec<Tensor>>,
    passed: usize,
    /// Where the next step belongs, if it is to be kept.
    key: Option<Key>,
    bounds: Vec<(usize, usize)>,
    log: Option<&'a mut Vec<Planned>>,
}

impl Recordings {
    pub fn new(extra_steps: usize) -> Recordings {
        let room = NonZeroUsize::MIN.saturating_add(MAX_STEPS + 4 * extra_steps);
        let steps = Mutex::new(LruCache::with_hasher(room, FxBuildHasher));
        Recordings { steps, last_id: AtomicU64::new(0), max_run: room.get() / 2 }
    }
}

/// All that the first step depends on.
fn signature(inputs: &[Item]) -> Vec<u8> {
    let mut words = Vec::with_capacity(8 * inputs.len());
    for item in inputs {
        words.push(if let Item::Sequence(arrays) = item { arrays.len() + 2 } else { item.arrays().len() });
        for Array { tensor, .. } in item.arrays() {
            words.extend([tensor.dtype() as usize, tensor.rank()].iter().chain(tensor.shape()));
        }
    }
    bytemuck::cast_slice(&words).to_vec()
}

impl<'a> Recorder<'a> {
    /// Starts a model on its inputs. With a log, every plan is made anew and is added to it.
    pub fn run(
        model: &'a Model,
        inputs: &'a [Item],
        random_key: Option<Tensor>,
        log: Option<&'a mut Vec<Planned>>,
    ) -> Result<Vec<Item>> {
        let tensors = inputs.iter().flat_map(Item::arrays).map(|array| array.tensor.clone());
        let (tape, memory) = (Tape::default(), Memory::new(tensors.chain(random_key.clone())));
        let key = log.is_none().then(|| (0, signature(inputs)));
        let mut run = Recorder { model, inputs, tape, memory, history: vec![], passed: 0, key, bounds: vec![], log };
        while let Some(step) = run.key.as_ref().and_then(|key| model.recordings.steps.lock().get(key).cloned()) {
            if let Some(outputs) = run.play(&step)? {
                return Ok(outputs);
            }
        }
        let mut stand_ins = inputs.to_vec();
        stand_ins
            .iter_mut()
            .flat_map(Item::arrays_mut)
            .for_each(|array| array.tensor = run.tape.stand_in(&array.tensor));
        let random_key = random_key.map(|key| run.tape.stand_in(&key));
        Walk::new(model, Some(run), random_key).run(stand_ins)
    }

    /// Runs a step, and returns the outputs if it is the last.
    fn play(&mut self, step: &Step) -> Result<Option<Vec<Item>>> {
        step.bounds.iter().try_for_each(|&(input, length)| self.check_indices(input, length))?;
        step.segment.run(&mut self.memory)?;
        let mut values = step.numbers.iter().map(|&number| self.memory.get(number));
        if let Some(mut outputs) = step.outputs.clone() {
            for (array, value) in computed(&mut outputs).zip(&mut values) {
                array.tensor = value?.clone();
            }
            return Ok(Some(outputs));
        }
        let (mut all_bytes, mut copies) = (Vec::new(), Vec::new());
        for value in values {
            let (value, bytes) = value.and_then(|value| Ok((value, value.to_bytes()?)))?;
            all_bytes.extend(&bytes);
            copies.push(Tensor::from_bytes(value.dtype(), value.shape(), bytes));
        }
        self.history.push(copies);
        let is_kept = all_bytes.len() <= MAX_KEY && self.history.len() < self.model.recordings.max_run;
        self.key = self.key.take().filter(|_| is_kept).map(|_| (step.id, all_bytes));
        Ok(None)
    }

    /// Refuses an input with an index outside its table, unless looking would mean waiting for a GPU.
    fn check_indices(&self, input: usize, length: usize) -> Result<()> {
        let (tensor, length) = (&self.inputs[input].array()?.tensor, length as i64);
        if tensor.device().is_some_and(|device| device.is_gpu()) {
            return Ok(());
        }
        let Some(index) = integers(tensor)?.into_iter().find(|index| !(-length..length).contains(index)) else {
            return Ok(());
        };
        let name = &self.model.inputs()[input].name;
        Err(invalid!("the input `{name}` holds {index}, and indexes a table of {length} entries"))
    }

    pub fn bound(&mut self, input: usize, length: usize) {
        if !self.bounds.contains(&(input, length)) {
            self.bounds.push((input, length));
        }
    }

    /// Puts placeholders in the place of these tensors, and returns the segment that computes them unless it has run.
    pub fn compute(
        &mut self,
        device: &Device,
        tensors: &mut Vec<&mut Tensor>,
        why: &dyn Fn() -> String,
    ) -> Result<Option<Segment>> {
        tensors.retain(|tensor| self.tape.number(tensor).is_none());
        let pending = Vec::from_iter(tensors.iter().map(|tensor| Tensor::clone(tensor)));
        let segment = (self.passed == self.history.len()).then(|| self.tape.compile(device, &pending)).transpose()?;
        if let (Some(log), Some(segment), false) = (&mut self.log, &segment, pending.is_empty()) {
            let (device, choice) = (segment.device().clone(), segment.choice().cloned());
            log.push(Planned { device, choice, plan: plan(&Vec::from_iter(&pending))?, reason: why() });
        }
        tensors.iter_mut().for_each(|tensor| **tensor = self.tape.stand_in(tensor));
        Ok(segment)
    }

    /// Runs the segment from [`Recorder::compute`], and returns the values of these placeholders.
    pub fn read(&mut self, segment: Option<Segment>, wanted: &[Tensor]) -> Result<Vec<Tensor>> {
        if let Some(segment) = segment {
            self.add(segment, wanted, None)?;
        }
        self.bounds.clear();
        self.passed += 1;
        Ok(std::mem::take(&mut self.history[self.passed - 1]))
    }

    pub fn finish(mut self, device: &Device, mut outputs: Vec<Item>) -> Result<Vec<Item>> {
        let mut tensors = computed(&mut outputs).map(|array| &mut array.tensor).collect();
        let segment = self.compute(device, &mut tensors, &|| "the outputs are ready".into())?;
        let results = Vec::from_iter(computed(&mut outputs).map(|array| array.tensor.clone()));
        let outputs = segment.map(|segment| self.add(segment, &results, Some(outputs))).transpose()?;
        outputs.flatten().ok_or_else(|| invalid!("a walk took fewer steps than its recording"))
    }

    fn add(&mut self, segment: Segment, wanted: &[Tensor], outputs: Option<Vec<Item>>) -> Result<Option<Vec<Item>>> {
        let Recordings { steps, last_id, .. } = &self.model.recordings;
        let numbers = wanted.iter().filter_map(|tensor| self.tape.number(tensor)).collect();
        let (id, bounds) = (last_id.fetch_add(1, Ordering::Relaxed) + 1, std::mem::take(&mut self.bounds));
        let step = Arc::new(Step { id, bounds, segment, numbers, outputs });
        // What makes room is dropped outside the lock.
        let _evicted = self.key.clone().map(|key| steps.lock().push(key, step.clone()));
        self.play(&step)
    }
}

fn computed(items: &mut [Item]) -> impl Iterator<Item = &mut Array> {
    items.iter_mut().flat_map(Item::arrays_mut).filter(|array| array.origin == Origin::Data)
}
