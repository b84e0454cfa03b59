//! Replay, control flow, threads, rewrites and half precision.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilewright_onnx::{Model, Options, Value};
use tilewright_tensor::{DType, Device, Tensor, compile};

use crate::build::{Message, control, graph, model, stored};
use crate::{assert_says, devices, first, on_cpu, open};

fn floats(values: &[i32]) -> Tensor {
    Tensor::from(values.to_vec()).cast(DType::F32)
}

/// Keeps the positive values, and then squares them or, if they add up to more than 9, takes their running sums.
fn branching() -> Message {
    let nodes = "p = Greater(x,zero); k = Compress(x,p); t = ReduceSum(k) keepdims=0; c = Greater(t,nine)";
    let branches =
        [("then_branch", graph("-> a", "a = CumSum(k,axis)")), ("else_branch", graph("-> b", "b = Mul(k,k)"))];
    let constants = [stored("zero", [0f32]), stored("nine", [9f32]), stored("axis", Tensor::scalar(0i64))];
    model(&graph("x:f32[n] -> y", nodes).part(1, control("y = If(c)", &branches)).parts(5, constants), 21)
}

fn by_hand(values: &[i32]) -> Vec<f64> {
    let kept = Vec::from_iter(values.iter().filter(|&&value| value > 0).map(|&value| f64::from(value)));
    let sums = (1..=kept.len()).map(|count| kept[..count].iter().sum());
    if kept.iter().sum::<f64>() > 9.0 { sums.collect() } else { kept.iter().map(|value| value * value).collect() }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(3), ..Default::default() })]
    #[test]
    fn every_run_takes_its_own_path(runs in prop::collection::vec(prop::collection::vec(-9..9, 0..4), 25), op_by_op: bool) {
        for device in devices() {
            let model = open(&branching(), &device, Options { op_by_op, ..Options::default() }).unwrap();
            // Results are read last, so none may share memory with a later run.
            let outputs = Vec::from_iter(runs.iter().map(|values| model.run(&[floats(values)]).unwrap()));
            for (output, values) in outputs.iter().zip(&runs) {
                prop_assert_eq!(output[0].to_f64().unwrap(), by_hand(values));
            }
        }
    }
}

fn serves_threads(device: &Device) {
    let model = &open(&branching(), device, Options::default()).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let inputs =
                (0..20).map(move |run| Vec::from_iter((0..1 + run % 3).map(|at| (thread + run * at) % 11 - 3)));
            scope.spawn(|| inputs.for_each(|values| assert_eq!(first(model, &[floats(&values)]), by_hand(&values))));
        }
    });
}

#[test]
fn threads_share_a_model() {
    devices().iter().for_each(serves_threads);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn threads_share_a_model_on_cuda() {
    serves_threads(&Device::cuda(0).unwrap());
}

#[test]
fn a_repeated_shape_is_replayed_without_a_walk() {
    let device = Device::cpu_with(1, tilewright_tensor::Isa::best()).unwrap();
    let model = open(&branching(), &device, Options::default()).unwrap();
    assert_eq!(first(&model, &[floats(&[1, -1, 2])]), [1.0, 4.0]);
    // A walk would now put its plans back into the device's cache, and push others out.
    let probe = |count: usize| device.eval(&[&Tensor::arange(count)]).unwrap();
    let large = (0..600_000).fold(Tensor::scalar(0f32), |x, _| x.reshape([1]).reshape([]));
    device.eval(&[&(large + 1.0)]).unwrap();
    probe(1);
    assert_eq!(device.plans_cached(), 1);
    assert_eq!(first(&model, &[Tensor::from([-5f32, 3.0, 1.0])]), [9.0, 1.0]);
    assert_eq!(device.plans_cached(), 1);
}

#[test]
fn a_loop_ends_when_its_values_say_so() {
    let body = graph("i go v -> more next v:f32[1]", "next = Add(v,v); more = Less(next,limit)");
    let main =
        graph("x limit -> all last", "c = Less(x,limit)").part(1, control("last,all = Loop(,c,x)", &[("body", body)]));
    for device in devices() {
        let model = open(&model(&main, 21), &device, Options::default()).unwrap();
        for (limit, want) in [(9, &[1.0, 2.0, 4.0, 8.0][..]), (3, &[1.0, 2.0]), (0, &[]), (9, &[1.0, 2.0, 4.0, 8.0])] {
            assert_eq!(first(&model, &[floats(&[1]), floats(&[limit])]), want);
        }
    }
}

#[test]
fn half_precision_keeps_a_large_padding_value() {
    let constants =
        [stored("w", Tensor::ones(DType::F32, [4, 4])), stored("p", [0i64, 1, 0, 0]), stored("v", [1e9f32])];
    let file = model(&graph("x -> y", "m = MatMul(x,w); y = Pad(m,p,v)").parts(5, constants), 13);
    let model = open(&file, &Device::cpu().unwrap(), Options { precision: Some(DType::F16), op_by_op: false }).unwrap();
    assert_eq!(first(&model, &[Tensor::ones(DType::F32, [1, 4])]), [1e9, 4.0, 4.0, 4.0, 4.0]);
}

#[test]
fn f64_runs_on_the_cpu_between_plans_on_a_gpu() {
    let nodes = "a = Neg(x); b = Cast(a) to=11; c = Mul(b,b); d = Cast(c) to=1; y = Add(d,a)";
    let model = open(&model(&graph("x -> y", nodes), 21), &devices()[1], Options::default()).unwrap();
    let plans = model.plans(&[Value::Tensor([3f32].into())]).unwrap();
    assert_eq!(Vec::from_iter(plans.iter().map(|planned| planned.device.name())), ["sim", "cpu", "sim"]);
    assert_eq!(first(&model, &[[3f32].into()]), [6.0]);
}

#[test]
fn a_wrong_input_says_what_the_model_takes() {
    let model = on_cpu(&graph("ids:i64[batch,2] -> y", "y = Gather(table,ids)").part(5, stored("table", [5f32, 6.0])));
    let (takes, good) = ("ids: i64[batch, 2]", Tensor::from([[1i64, -2]]));
    assert_eq!(model.run_named([("ids", good.clone())]).unwrap()[0].to_f64().unwrap(), [6.0, 5.0]);
    assert_says(model.run_named([("id", good.clone())]), &["no input `id`", takes]);
    assert_says(model.run_named([("ids", good.clone()), ("ids", good.clone())]), &["twice"]);
    assert_says(model.run(&[]), &[takes]);
    assert_says(model.run(&[good.cast(DType::I32)]), &[takes, "not i32[1, 2]"]);
    assert_says(model.run(&[good.transpose(0, 1)]), &[takes, "not i64[2, 1]"]);
    assert_says(model.run(&[[[0i64, 2]].into()]), &["`ids` holds 2", "2 entries"]);
    assert_says(
        on_cpu(&graph("a b -> sum", "sum = Add(a,b)")).run(&[[1f32; 2].into(), [1f32; 3].into()]),
        &["Add `sum`"],
    );
}

#[test]
fn draws_differ_between_nodes_and_runs_unless_they_have_a_seed() {
    let model = on_cpu(&graph(
        "x -> a b c",
        "a = RandomNormalLike(x); b = RandomNormalLike(x); c = RandomNormalLike(x) seed=1.0",
    ));
    let run = || Vec::from_iter(model.run(&[[0f32; 4000].into()]).unwrap().iter().map(|x| x.to_f64().unwrap()));
    let (one, two) = (run(), run());
    assert!(one[0] != one[1] && one[0] != two[0] && one[2] == two[2]);
    let moment = |power| one[2].iter().map(|x| x.powi(power)).sum::<f64>() / 4000.0;
    assert!(moment(1).abs() < 0.06 && (moment(2) - 1.0).abs() < 0.1);
}

/// A transformer layer as PyTorch's older exporter writes it, with a mask of the lowest f32.
fn layer() -> Message {
    let nodes = "m = ReduceMean(x) axes=[-1]; d = Sub(x,m); p = Pow(d,two); v = ReduceMean(p) axes=[-1]; e = Add(v,eps);
        r = Sqrt(e); n = Div(d,r); g = Mul(n,gain); h = Add(g,gain); s = Shape(h); b = Gather(s,front);
        shape = Concat(b,heads) axis=0; w1 = MatMul(h,w); split = Reshape(w1,shape); q = Transpose(split) perm=[0,2,1,3];
        k = Transpose(split) perm=[0,2,3,1]; qk = MatMul(q,k); scaled = Div(qk,two); hidden = Mul(pad,lowest);
        masked = Add(scaled,hidden); shares = Softmax(masked) axis=3; mixed = MatMul(shares,q);
        back = Transpose(mixed) perm=[0,2,1,3]; joined = Reshape(back,s); u = MatMul(joined,w); z = Div(u,root);
        erf = Erf(z); more = Add(erf,one); t = Mul(u,more); gelu = Mul(t,half); y = Mul(gelu,large)";
    let numbers =
        [("two", 2f32), ("eps", 1e-5), ("lowest", f32::MIN), ("root", 2f32.sqrt()), ("one", 1.0), ("half", 0.5)];
    let numbers = numbers.into_iter().chain([("large", 1e6)]).map(|(name, value)| stored(name, Tensor::scalar(value)));
    let weights = [stored("gain", Tensor::uniform([32], 1)), stored("w", Tensor::normal([32, 32], 2) / 6.0)];
    let shapes = [stored("front", [0i64, 1]), stored("heads", [2i64, 16])];
    model(&graph("x pad -> y:f32", nodes).parts(5, numbers.chain(weights).chain(shapes)), 11)
}

fn layer_inputs() -> [Tensor; 2] {
    [Tensor::normal([2, 9, 32], 3) * 1e5, Tensor::arange(9).gt(6).cast(DType::F32)]
}

fn steps(model: &Model, inputs: &[Tensor]) -> Vec<String> {
    let plans = model.plans(&Vec::from_iter(inputs.iter().cloned().map(Value::Tensor))).unwrap();
    let steps = plans.iter().flat_map(|planned| &planned.plan.steps);
    steps.map(|step| step.work.to_string().split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn a_decomposed_layer_is_four_steps_and_fuses_with_its_caller() {
    let model = open(&layer(), &Device::cpu().unwrap(), Options::default()).unwrap();
    assert_eq!(steps(&model, &layer_inputs()), ["reduce", "matmul", "attention", "matmul"]);
    let left = &model.summary().rewritten;
    assert!(left.contains_key("Gelu") && left.contains_key("tilewright.Normalize") && !left.contains_key("Add"));
    let halved = compile(|inputs: &[Tensor; 2]| &model.forward(inputs).unwrap()[0] * 0.5);
    let doubled = halved.call(&layer_inputs()).unwrap() * 2.0;
    assert_eq!(doubled.to_f64().unwrap(), first(&model, &layer_inputs()));
}

fn relative_error(got: &[f64], want: &[f64]) -> f64 {
    let squares = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
    (squares / want.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

#[test]
fn half_precision_keeps_large_values_sums_and_indices() {
    let half = Options { precision: Some(DType::F16), ..Options::default() };
    let nodes = "p = MatMul(x,w); s = ReduceSum(p) keepdims=0; f = Cast(i) to=1; angles = MatMul(f,rates); big = MatMul(x,huge)";
    let weights = [("w", [4, 4], 25.0), ("rates", [1, 4], 1.0), ("huge", [4, 4], 1e6)];
    let weights = weights.map(|(name, shape, value)| stored(name, Tensor::full(DType::F32, shape, value)));
    let sums = model(&graph("x i -> s angles big", nodes).parts(5, weights), 13);
    for device in devices() {
        let [exact, rough] = [Options::default(), half]
            .map(|options| first(&open(&layer(), &device, options).unwrap(), &layer_inputs()));
        assert!((1e-5..3e-3).contains(&relative_error(&rough, &exact)));
        let inputs = [Tensor::ones(DType::F32, [1024, 4]), [[16001i64]].into()];
        let outputs = open(&sums, &device, half).unwrap().run(&inputs).unwrap();
        assert_eq!(Vec::from_iter(outputs.iter().map(|x| x.to_vec::<f32>().unwrap()[0])), [409600.0, 16001.0, 4e6]);
    }
}

#[test]
fn a_half_precision_file_runs_in_f32_on_request() {
    let file = model(&graph("x:f16 -> y:f16", "s = Mul(x,x); y = Div(s,x)"), 13);
    let run = |precision| {
        let model = open(&file, &Device::cpu().unwrap(), Options { precision, ..Options::default() }).unwrap();
        model.run(&[Tensor::full(DType::F16, [1], 300)]).unwrap()[0].to_vec::<tilewright_tensor::f16>().unwrap()[0]
            .to_f32()
    };
    assert_eq!([None, Some(DType::F32)].map(run), [f32::INFINITY, 300.0]);
}

#[test]
fn batch_norm_and_silu_join_their_convolution() {
    let nodes =
        "c = Conv(x,w,b) pads=[1,1,1,1]; n = BatchNormalization(c,scale,b,mean,scale); s = Sigmoid(n); y = Mul(n,s)";
    let vectors = [("b", 1), ("scale", 2), ("mean", 3)].map(|(name, seed)| stored(name, Tensor::uniform([8], seed)));
    // A convolution that is also an output cannot take the norm in.
    let [folded, plain] = ["x -> y", "x -> y c"].map(|ports| {
        on_cpu(&graph(ports, nodes).parts(5, &vectors).part(5, stored("w", Tensor::normal([8, 3, 3, 3], 4))))
    });
    assert_eq!(Vec::from_iter(folded.summary().rewritten.keys()), ["Conv", "Swish"]);
    assert!(plain.summary().rewritten.contains_key("BatchNormalization"));
    let x = [Tensor::normal([2, 3, 5, 5], 5)];
    assert!(relative_error(&first(&folded, &x), &first(&plain, &x)) < 1e-6);
}
