//! The selector with given rates, and `auto` running what it chooses. The simulator stands in for the GPU.

use proptest::prelude::*;
use tilewright_tensor::select::Target::{Gpu, Scalar, Simd, Threads};
use tilewright_tensor::select::{Bytes, Candidate, Complexity, Link, Policy, Rates, Selector, Target, Workload};
use tilewright_tensor::{
    DType, Device, DeviceName, DiskCache, Memory, Program, Tape, Tensor, compile, plan, reference,
};

const GPU: Target = Gpu(DeviceName::Sim);

/// 20 TFLOP/s and 1 TB/s, behind 32 GB/s.
fn discrete() -> Candidate {
    Candidate::new(GPU, Rates { launch: 1e-5, link: Some(Link::new(32e9)), ..Rates::new(20e12, 1e12) })
}

fn changed(change: impl FnOnce(&mut Rates)) -> Candidate {
    let mut gpu = discrete();
    change(&mut gpu.rates);
    gpu
}

fn selector(gpu: Candidate, policy: Policy) -> Selector {
    let tier =
        |target, arithmetic, memory, launch| Candidate::new(target, Rates { launch, ..Rates::new(arithmetic, memory) });
    let tiers = [tier(Scalar, 4e9, 8e9, 1e-7), tier(Simd, 50e9, 15e9, 2e-7), tier(Threads, 400e9, 60e9, 3e-6), gpu];
    Selector::new(tiers, policy).unwrap()
}

fn choice(gpu: Candidate, work: Workload) -> Target {
    selector(gpu, Policy::Fastest).choose(&work)
}

fn square(side: u64) -> Workload {
    Workload::matmul(side, side, side)
}

#[test]
fn larger_and_denser_work_climbs_the_tiers() {
    let sizes = [10, 2000, 1_000_000, 1_000_000_000];
    assert_eq!(sizes.map(|size| choice(discrete(), Workload::elementwise(size, 2))), [Scalar, Simd, Threads, Threads]);
    assert_eq!([2, 32, 128, 2048].map(|side| choice(discrete(), square(side))), [Scalar, Simd, Threads, GPU]);
    let classes = [Complexity::Low, Complexity::Medium, Complexity::High];
    assert_eq!(classes.map(|class| choice(discrete(), Workload::of_class(class, 4000))), [Simd, Simd, Threads]);
    assert_eq!(classes.map(|class| choice(discrete(), Workload::of_class(class, 1 << 24))), [Threads, Threads, GPU]);
}

#[test]
fn work_follows_its_data() {
    let sum = Workload::reduction(10_000_000);
    assert_eq!([sum, sum.on(DeviceName::Sim)].map(|work| choice(discrete(), work)), [Threads, GPU]);
    let estimates = selector(discrete(), Policy::Fastest).estimates(&sum.on(DeviceName::Sim));
    assert_eq!((estimates[2].transfer, estimates[3].transfer), (4.0 / 32e9 + 4e7 / 32e9, 0.0));
}

#[test]
fn a_slow_bus_or_a_weak_gpu_keeps_work_on_the_cpu() {
    let slow_bus = changed(|rates| rates.link = Some(Link::new(0.25e9)));
    assert_eq!([2048, 65_536].map(|side| choice(slow_bus, square(side))), [Threads, GPU]);
    let weak = changed(|rates| rates.matmul = 200e9);
    assert_eq!([2048, 65_536].map(|side| choice(weak, square(side))), [Threads, Threads]);
}

#[test]
fn unified_memory_costs_no_bus_but_holds_the_hosts_copy_too() {
    let unified = Candidate { is_unified: true, ..changed(|rates| (rates.link, rates.memory) = (None, 200e9)) };
    let add = Workload::elementwise(100_000_000, 2);
    assert_eq!([discrete(), unified].map(|gpu| choice(gpu, add)), [Threads, GPU]);
    let small = Candidate { free_bytes: 1.5 * add.footprint, ..unified };
    assert_eq!([small, Candidate { is_unified: false, ..small }].map(|gpu| choice(gpu, add)), [Threads, GPU]);
}

#[test]
fn a_one_off_does_not_pay_for_the_driver_the_compiler_or_the_weights() {
    let weights = Workload { weights: Bytes { on_host: 4e9, on_gpu: 0.0 }, ..square(2048) };
    let starting = changed(|rates| rates.start = 0.25);
    for (gpu, work) in
        [(starting, square(2048)), (changed(|rates| rates.compile = 0.1), square(2048)), (discrete(), weights)]
    {
        assert_eq!([1.0, 100.0].map(|runs| choice(gpu, Workload { runs, ..work })), [Threads, GPU]);
    }
    assert_eq!(choice(Candidate { is_started: true, ..starting }, square(2048)), GPU);
}

#[test]
fn the_five_times_rule_crosses_at_18750_and_takes_a_factor() {
    let rule = |policy, side| selector(discrete(), policy).choose(&square(side));
    assert_eq!([18_700, 18_800].map(|side| rule(Policy::GREGG_HAZELWOOD, side)), [Threads, GPU]);
    assert_eq!([3700, 3800].map(|side| rule(Policy::TransferRatio(1.0), side)), [Threads, GPU]);
}

#[test]
fn a_vast_matmul_does_not_overflow() {
    let vast = square(10_000_000);
    let estimate = selector(discrete(), Policy::Fastest).estimates(&vast)[3];
    assert!((estimate.compute / 1e8 - 1.0).abs() < 1e-9, "{estimate:?}");
    assert_eq!(choice(discrete(), vast), GPU);
    assert_eq!(choice(Candidate { free_bytes: 80e9, ..discrete() }, vast), Threads);
    assert!(selector(discrete(), Policy::Fastest).estimates(&square(u64::MAX))[0].run().is_finite());
}

#[test]
fn bad_selectors_are_refused() {
    let cpu = |rates| Candidate::new(Simd, rates);
    let good = cpu(Rates::new(1.0, 1.0));
    let lists = [
        vec![],
        vec![discrete()],
        vec![good, good],
        vec![cpu(Rates::new(0.0, 1.0))],
        vec![cpu(Rates::new(1.0, f64::NAN))],
    ];
    assert!(lists.into_iter().all(|list| Selector::new(list, Policy::Fastest).is_err()));
    assert!(Selector::new([good], Policy::TransferRatio(-1.0)).is_err());
    assert!(Device::cpu().unwrap().selector().unwrap_err().to_string().contains("by name"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_least_estimate_wins_and_software_never_does(sizes in [0..24u32, 0..24, 0..24], runs in 1.0..1e3, is_there: bool) {
        let [m, n, k] = sizes.map(|bits| 1 << bits);
        let work = Workload { runs, ..Workload::matmul(m, n, k) };
        let work = if is_there { work.on(DeviceName::Sim) } else { work };
        let real = selector(changed(|rates| rates.start = 0.2), Policy::Fastest);
        let estimates = real.estimates(&work);
        let chosen = estimates.iter().find(|estimate| estimate.target == real.choose(&work)).unwrap();
        prop_assert!(estimates.iter().all(|other| chosen.per_run(runs) <= other.per_run(runs)));
        for policy in [Policy::Fastest, Policy::GREGG_HAZELWOOD] {
            prop_assert_ne!(selector(Candidate { is_software: true, ..discrete() }, policy).choose(&work), GPU);
        }
    }
}

#[test]
fn a_graph_counts_its_fused_steps() {
    let (x, table) = (Tensor::placeholder(DType::F32, [8, 64]), Tensor::zeros(DType::F32, [1000, 64]).into_weight());
    let product = Workload::of_plan(&plan(&[&x.linear(&table).relu()]).unwrap());
    assert_eq!((product.steps, product.matmul), (1.0, 2.0 * 8.0 * 64.0 * 1000.0));
    assert_eq!([product.inputs.on_host, product.weights.on_host, product.results], [2048.0, 256_000.0, 32_000.0]);
    let rows = Workload::of_plan(&plan(&[&table.take(&Tensor::placeholder(DType::U32, [2]))]).unwrap());
    assert!(rows.read < 2000.0, "a gather reads only its rows: {rows:?}");
}

/// A CPU so slow that a product of 32 × 32 matrices, which takes it 65 ms, belongs on the GPU, and one of 2 × 2 does not.
fn slow_machine(start: f64) -> Device {
    let gpu = Rates { launch: 1e-3, start, link: Some(Link::new(1e6)), ..Rates::new(1e12, 1e12) };
    let candidates = [Candidate::new(Simd, Rates::new(1e6, 1e9)), Candidate::new(GPU, gpu)];
    Device::choosing(&Selector::new(candidates, Policy::Fastest).unwrap(), Some(2)).unwrap()
}

fn matrix(side: usize) -> Tensor {
    Tensor::from_vec((0..side * side).map(|index| (index % 7) as f32).collect(), [side, side])
}

/// Evaluates it, checks it, and names the device that did so.
fn ran_on(tensor: Tensor, device: &Device) -> String {
    let want = reference(&[&tensor]).unwrap().remove(0);
    let name = tensor.to(device).unwrap().device().unwrap().name().into();
    assert_eq!(tensor.to_f64().unwrap(), want);
    name
}

fn squared(side: usize) -> Tensor {
    matrix(side).matmul(&matrix(side))
}

#[test]
fn what_is_chosen_runs() {
    let auto = slow_machine(0.0);
    assert_eq!([2, 32].map(|side| auto.choose(&[&squared(side)]).unwrap().target), [Simd, GPU]);
    assert_eq!([2, 32].map(|side| ran_on(squared(side), &auto)), ["cpu", "sim"]);
    let there = squared(32).to(&auto).unwrap();
    assert_eq!([there, matrix(32)].map(|x| ran_on(x + 1.0, &auto)), ["sim", "cpu"]);
    assert_eq!(ran_on(squared(32) + matrix(32).cast(DType::F64), &auto), "cpu");
    assert_eq!(ran_on(squared(32), &auto.with_policy(Policy::GREGG_HAZELWOOD).unwrap()), "cpu");

    for tier in [Scalar, Simd, Threads] {
        let selector = Selector::new([Candidate::new(tier, Rates::new(1e9, 1e9))], Policy::Fastest).unwrap();
        let auto = Device::choosing(&selector, Some(2)).unwrap();
        assert_eq!(ran_on(matrix(40).linear(&matrix(40).into_weight()), &auto), "cpu");
        let plans = [Scalar, Simd, Threads].map(|other| auto.device_of(other).unwrap().plans_cached());
        assert_eq!(plans, [Scalar, Simd, Threads].map(|other| usize::from(other == tier)));
    }
}

#[test]
fn a_setup_is_paid_once_waiting_has_cost_as_much() {
    // Each run on the CPU loses 52 ms.
    let auto = slow_machine(0.13);
    assert_eq!([(); 4].map(|()| ran_on(squared(32), &auto)), ["cpu", "cpu", "sim", "sim"]);
    assert_eq!([2, 3].map(|runs| ran_on(squared(32), &slow_machine(0.13).expecting(runs))), ["cpu", "sim"]);
}

#[test]
fn data_that_is_read_again_and_again_moves_as_a_weight_does() {
    let (auto, large) = (slow_machine(0.0), matrix(64));
    let times = || ran_on(Tensor::from_vec(vec![1f32; 64], [1, 64]).matmul(&large), &auto);
    assert_eq!([(); 6].map(|()| times()), ["cpu", "cpu", "cpu", "cpu", "sim", "sim"]);
}

#[test]
fn replayed_plans_are_placed_for_many_runs_unless_told_otherwise() {
    let want = squared(32).to_vec::<f32>().unwrap();
    for (auto, name) in [(slow_machine(10.0), "sim"), (slow_machine(10.0).expecting(1), "cpu")] {
        let function = compile(|x: &Tensor| x.matmul(x));
        for _ in 0..2 {
            let result = function.call_on(&auto, &matrix(32)).unwrap();
            assert_eq!((result.device().unwrap().name(), &result.to_vec::<f32>().unwrap()), (name, &want));
        }
        let (mut tape, mut memory) = (Tape::default(), Memory::new([matrix(32)]));
        let x = tape.stand_in(&matrix(32));
        let segment = tape.compile(&auto, &[x.matmul(&x)]).unwrap();
        segment.run(&mut memory).unwrap();
        assert_eq!((segment.device().name(), &memory.get(1).unwrap().to_vec::<f32>().unwrap()), (name, &want));

        let (mut program, mut got) = (Program::new(&auto, &[&x], &[&x.matmul(&x)]).unwrap(), vec![0f32; 1024]);
        program.run(&[&matrix(32).to_bytes().unwrap()], &mut [bytemuck::cast_slice_mut(&mut got)]).unwrap();
        assert_eq!(got, want);
    }
}

#[test]
fn state_stays_where_it_is() {
    let auto = slow_machine(0.0);
    let state = auto.state(DType::F32, [2]).unwrap();
    auto.eval_into(&(Tensor::from([1f32, 2.0]) * 2.0), &state).unwrap();
    assert_eq!(ran_on(&state + 1.0, &auto), "sim");
    assert_eq!(ran_on(Device::cpu().unwrap().state(DType::F32, [32, 32]).unwrap().matmul(&matrix(32)), &auto), "cpu");
}

#[test]
fn rates_are_measured_once_and_can_be_set() {
    let folder = tempfile::tempdir().unwrap();
    let open =
        |name| Device::open_with_cache(name, Some(2), Some(DiskCache::new(folder.path().join("cache")))).unwrap();
    let tiers = || open(DeviceName::Auto).selector().unwrap().candidates()[..3].to_vec();
    let first = tiers();
    assert_eq!(Vec::from_iter(first.iter().map(|tier| tier.target)), [Scalar, Simd, Threads]);
    assert!(first.iter().zip(tiers()).all(|(a, b)| (a.rates.matmul / b.rates.matmul - 1.0).abs() < 1e-12));
    open(DeviceName::Cpu).set_rates(&Rates::new(1e15, 1e15)).unwrap();
    assert_eq!(tiers()[2].rates.matmul, 1e15);
    assert!(open(DeviceName::Cpu).set_rates(&Rates::new(f64::NAN, 1.0)).is_err());
}
