//! The simulator and the verifier catch what they claim to, and the collectives work at every subgroup size.

use std::sync::Arc;

use tilewright_graph::{DType, Result};
use tilewright_kernel::{Array, Binding, Builder, Capabilities, Driver, Launch, Residence, Simulator, Usage};

const THREADS: u32 = 64;
const CUDA: Capabilities = Capabilities::cuda(90, 1);

/// Runs one block over `x`, which holds 0, 1, 2 and so on, and an unwritten `y`; then again with the two swapped.
fn run(
    capabilities: Capabilities,
    twice: bool,
    body: impl for<'k> Fn(&'k Builder, Array<'k>, Array<'k>),
) -> Result<Vec<f32>> {
    let (k, sim) = (Builder::new("test", THREADS, capabilities), Simulator::new(capabilities));
    body(&k, k.buffer(DType::F32, Usage::READ), k.buffer(DType::F32, Usage::WRITE));
    let module = Arc::new(sim.compile(&Arc::new(k.finish()?.0))?.0);
    let mut values: Vec<f32> = (0..THREADS).map(|i| i as f32).collect();
    let bytes = THREADS as usize * 4;
    let [x, y] = [0, 1].map(|_| Binding::<Simulator> {
        memory: Arc::new(sim.allocate(bytes, Residence::Device).unwrap()),
        offset: 0,
        bytes,
    });
    sim.write(&x.memory, 0, bytemuck::cast_slice(&values))?;
    let launch = |buffers, overlap| Launch { module: module.clone(), blocks: 1, buffers, arguments: vec![], overlap };
    sim.launch(
        &[launch(vec![x.clone(), y.clone()], false), launch(vec![y.clone(), x], true)][..1 + usize::from(twice)],
    )?;
    sim.read(&y.memory, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

#[track_caller]
fn assert_fault(want: &str, body: impl for<'k> Fn(&'k Builder, Array<'k>, Array<'k>)) {
    let message = run(CUDA, true, body).unwrap_err().to_string();
    assert!(message.contains(want), "{message}");
}

#[test]
fn faults_in_memory_are_reported() {
    assert_fault("thread 63's load from buffer0[64] is out of bounds", |k, x, y| {
        y.set(k.thread(), x.get(k.thread() + 1))
    });
    assert_fault("is misaligned", |k, x, y| y.set(k.thread(), x.load(k.thread() / 2, 2, None)[0]));
    assert_fault("reads unwritten memory", |k, _, y| y.set(k.thread(), y.get(k.thread())));
    assert_fault("reads unwritten memory", |k, _, y| y.set(k.thread(), k.shared(DType::F32, 1).get(0)));
    assert_fault("store to buffer1[0] races", |k, x, y| y.set(0, x.get(k.thread())));
}

#[test]
fn faults_in_synchronisation_are_reported() {
    fn reverse<'k>(k: &'k Builder, x: Array<'k>, y: Array<'k>, has_barrier: bool) {
        let shared = k.shared(DType::F32, THREADS);
        shared.set(k.thread(), x.get(k.thread()));
        if has_barrier {
            k.barrier();
        }
        y.set(k.thread(), shared.get(k.thread() ^ (THREADS - 1)));
    }
    assert_eq!(run(CUDA, false, |k, x, y| reverse(k, x, y, true)).unwrap()[1], 62.0);
    assert_fault("load from shared0[63] races", |k, x, y| reverse(k, x, y, false));
    assert_fault("load from buffer0[0] comes before the wait", |k, x, y| reverse(k, x, y, true));
    assert_fault("only some threads reach a Barrier", |k, _, _| k.when(k.thread().lt(5), || k.barrier()));
    assert_fault("lacks a whole subgroup", |k, x, y| y.set(k.thread(), x.get(k.thread()).shuffle(32)));
    assert_fault("without waiting", |_, _, _| ());
}

#[test]
fn ill_formed_kernels_are_refused() {
    assert_fault("wrong types", |k, x, y| y.set(0, x.get(0) + k.thread()));
    assert_fault("wrong types", |k, x, _| x.set(0, k.float(1.0)));
    assert_fault("outside its scope", |k, x, y| {
        let mut inner = None;
        k.when(k.thread().lt(1), || inner = Some(x.get(0)));
        y.set(0, inner.unwrap());
    });
}

#[test]
fn collectives_work_at_every_subgroup_size() {
    for subgroup in [1, 16, 32, 64] {
        let capabilities = Capabilities { subgroup, ..CUDA };
        for team in [1, 4, 32, 64] {
            let sums = run(capabilities, false, |k, x, y| {
                y.set(k.thread(), k.all_reduce(team, [x.get(k.thread())], |a, b| [a[0] + b[0]])[0])
            });
            let want = (0..THREADS).map(|i| (0..team).map(|member| i / team * team + member).sum::<u32>() as f32);
            assert_eq!(sums.unwrap(), Vec::from_iter(want), "teams of {team} in subgroups of {subgroup}");
        }
        let sums = run(capabilities, false, |k, x, y| {
            let multiples = (0..32).map(|i| x.get(k.thread()) * i as f32).collect();
            y.set(k.thread(), k.sum_each(multiples, 2)()[1]);
        });
        assert_eq!(sums.unwrap()[..16], Vec::from_iter((0..16).map(|i| (2016 * (2 * i + 1)) as f32)));
    }
}

#[test]
fn only_loads_of_settled_buffers_move_above_the_wait() {
    let k = Builder::new("scale", THREADS, CUDA);
    let weights = k.buffer(DType::F32, Usage { settled: true, ..Usage::READ });
    let (x, y) = (k.buffer(DType::F32, Usage::READ), k.buffer(DType::F32, Usage::WRITE));
    k.wait();
    y.set(k.thread(), x.get(k.thread()) * weights.get(k.thread() + 8));
    let text = k.finish().unwrap().0.to_string();
    let at = |what| text.find(what).unwrap_or_else(|| panic!("{text}"));
    assert!(at("buffer0[v0 + 8;") < at("Wait") && at("Wait") < at("buffer1["), "{text}");
}
