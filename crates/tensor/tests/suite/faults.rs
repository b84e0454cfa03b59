//! Kinds of fault that runtimes are known for, on every device.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_tensor::{DType, Device, Error, Program, Tensor, compile};

use crate::compare::{assert_close, floats, random, values};

fn on(device: &Device, tensor: Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).to(device).unwrap().to_vec().unwrap()
}

fn half_precision_sums_do_not_overflow(device: &Device) {
    let hundreds = Tensor::full(DType::F16, [4096], 100.0).to(device).unwrap();
    assert_eq!(on(device, hundreds.mean(0)), [100.0]);
    let ones = Tensor::full(DType::F16, [64], 1.0);
    assert_eq!(on(device, (hundreds.slice(0, 0..64) * 3.0).rms_norm(&ones, 1e-6)), [1.0; 64]);
}

fn constants_keep_their_bits(device: &Device) {
    for value in [1.0 / 3.0, f32::INFINITY, f32::NAN, -0.0, 1e-42] {
        assert_eq!(on(device, Tensor::full(DType::F32, [1], value))[0].to_bits(), value.to_bits());
    }
}

fn a_program_gives_each_run_its_own_answer(device: &Device) {
    let (x, unused) = (Tensor::placeholder(DType::F32, [2000]), Tensor::placeholder(DType::Bool, [3]));
    let doubled = &x * 2.0;
    let mut program = Program::new(device, &[&unused, &x], &[&doubled, &doubled.sum(0), &x]).unwrap();
    let (mut input, mut output, mut echo, mut sum) = (vec![1f32; 2000], vec![0f32; 2000], vec![0f32; 2000], [0f32]);
    for want in [2.0, 4.0, 8.0] {
        let outputs = &mut [cast_slice_mut(&mut output), cast_slice_mut(&mut sum), cast_slice_mut(&mut echo)];
        program.run(&[&[0; 3], cast_slice(&input)], outputs).unwrap();
        assert_eq!((output[1999], sum[0], &echo), (want, want * 2000.0, &input));
        input.clone_from(&output);
    }
    let error = program.run(&[&[0; 3], &[0; 4]], &mut []).unwrap_err();
    assert_eq!(error.to_string(), "input 1 is f32[2000], which takes 8000 bytes, not 4");
}

fn plans_and_kernels_are_reused(device: &Device) {
    let weight = random(DType::BF16, &[24, 32], 1).into_weight();
    let run = |rows| device.eval(&[&random(DType::F32, &[rows, 32], rows as u64).linear(&weight).silu()]).unwrap();
    // Tiles change with the size, so the first pass covers the range, and the last takes the sizes between.
    let (first, between): (Vec<usize>, Vec<_>) = (1..=200).partition(|&rows| rows <= 16 || rows % 8 < 3);
    first.iter().copied().for_each(run);
    let (plans, kernels) = (device.plans_cached(), device.kernels_compiled());
    first.iter().copied().step_by(5).for_each(run);
    assert_eq!(device.plans_cached(), plans);
    between.into_iter().for_each(run);
    assert_eq!(device.kernels_compiled(), kernels);
}

fn a_packed_weight_can_still_be_read(device: &Device) {
    let weight = (Tensor::uniform([37, 19], 1) - 0.5).cast(DType::BF16).into_weight();
    let (x, want) = (random(DType::F32, &[2, 19], 2), values(&(Tensor::uniform([37, 19], 1) - 0.5).cast(DType::BF16)));
    device.eval(&[&x.linear(&weight)]).unwrap();
    assert_eq!(values(&weight), want);
    let product = random(DType::F32, &[1, 37], 3).matmul(&weight);
    let want = values(&product);
    assert_close("transposed", &values(&product.to(device).unwrap()), &want, 1e-6);
}

fn too_much_memory_is_an_error_and_the_device_goes_on(device: &Device) {
    let error = device.state(DType::F32, [1 << 47]).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 1 << 49), "{error}");
    assert_eq!(on(device, floats(&[1.0]) + 1.0), [2.0]);
}

fn threads_share_a_device_and_its_weights(device: &Device) {
    let weight = random(DType::BF16, &[40, 48], 1).into_weight();
    let work = |seed| {
        let x = random(DType::F32, &[2, 48], seed);
        let (input, mut replayed) = (Tensor::placeholder(DType::F32, [2, 48]), vec![0f32; 80]);
        let mut program = Program::new(device, &[&input], &[&input.linear(&weight).silu()]).unwrap();
        program.run(&[cast_slice(&x.to_vec::<f32>().unwrap())], &mut [cast_slice_mut(&mut replayed)]).unwrap();
        (on(device, x.linear(&weight).silu()), replayed)
    };
    let together: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || work(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(together, (0..8).map(work).collect::<Vec<_>>());
    assert!(together.iter().all(|(evaluated, replayed)| evaluated == replayed));
}

fn threads_share_a_compiled_function(device: &Device) {
    let (weight, traces) = (random(DType::BF16, &[40, 48], 1).into_weight(), AtomicUsize::new(0));
    let layer = compile(|x: &Tensor| {
        traces.fetch_add(1, Ordering::Relaxed);
        x.linear(&weight).silu()
    });
    let work = |seed| layer.call_on(device, &random(DType::F32, &[2, 48], seed)).unwrap();
    let together: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || work(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().to_vec::<f32>().unwrap()).collect()
    });
    let plain = (0..8).map(|seed| on(device, random(DType::F32, &[2, 48], seed).linear(&weight).silu()));
    assert_eq!((together, traces.load(Ordering::Relaxed)), (plain.collect(), 1));
}

fn a_compiled_function_gives_fresh_outputs(device: &Device) {
    let step = compile(|x: &Tensor| [x * 2.0 + 1.0, x.clone()]);
    let [first, echo] = step.call_on(device, &floats(&[1.0; 100])).unwrap();
    let [second, _] = step.call(&first).unwrap();
    let [third, _] = step.call(&second).unwrap();
    let read = [echo, first, second, third].map(|result| result.to_vec::<f32>().unwrap());
    assert_eq!(read, [1.0, 3.0, 7.0, 15.0].map(|value| vec![value; 100]));
}

fn too_large_a_result_is_an_error_and_the_device_goes_on(device: &Device) {
    let error = device.eval(&[&(floats(&[1.0]).broadcast([1 << 24, 1 << 22]) + 1.0)]).unwrap_err().to_string();
    // A GPU may refuse the number of elements before it asks for their bytes.
    let sizes = [1u64 << 48, 1 << 46, 1 << 24];
    assert!(sizes.iter().any(|size| error.contains(&size.to_string())), "{error}");
    assert_eq!(on(device, floats(&[1.0]) + 1.0), [2.0]);
}

fn a_tensor_outlives_its_device_handle(open: fn() -> Device) {
    let x = (floats(&[1.0, 2.0]) * 2.0).to(&open()).unwrap();
    let later = std::thread::spawn(move || (&x + &x).to_vec::<f32>().unwrap());
    assert_eq!(later.join().unwrap(), [4.0, 8.0]);
}

#[test]
fn a_tensor_outlives_the_handle_of_a_cpu_or_a_simulator() {
    a_tensor_outlives_its_device_handle(|| crate::cpus().remove(0));
    a_tensor_outlives_its_device_handle(|| crate::simulators().remove(0));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_tensor_outlives_its_cuda_handle() {
    a_tensor_outlives_its_device_handle(|| Device::cuda(0).unwrap());
}

#[test]
fn long_chains_are_evaluated_and_dropped_on_a_small_stack() {
    type Link = fn(Tensor) -> Tensor;
    let chain = |len, link: Link| (0..len).fold(floats(&[3.0]), |x, _| link(x));
    let links: [(usize, Link); 4] = [
        (300_000, |x| -x),
        (300_000, |x| x.reshape(if x.rank() == 1 { &[1, 1][..] } else { &[1] })),
        (30_000, |x| (-x).into_weight()),
        // Each link is read twice.
        (3_000, |x| x.maximum(&x)),
    ];
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(move || {
        links.map(|(len, link)| {
            drop(chain(len, link));
            chain(len, link).item::<f32>().unwrap()
        })
    });
    assert_eq!(thread.unwrap().join().unwrap(), [3.0; 4]);
}

crate::on_every_device!(
    half_precision_sums_do_not_overflow,
    constants_keep_their_bits,
    a_program_gives_each_run_its_own_answer,
    plans_and_kernels_are_reused,
    a_packed_weight_can_still_be_read,
    too_much_memory_is_an_error_and_the_device_goes_on,
    threads_share_a_device_and_its_weights,
    threads_share_a_compiled_function,
    a_compiled_function_gives_fresh_outputs,
    too_large_a_result_is_an_error_and_the_device_goes_on,
);
