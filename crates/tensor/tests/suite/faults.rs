//! Kinds of fault that runtimes are known for, on every device.

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_tensor::{DType, Device, Draw, Error, Program, Tensor, random_key};

use crate::compare::{assert_close, floats, random, values, words};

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
    (1..=100).for_each(run);
    let (plans, kernels) = (device.plans_cached(), device.kernels_compiled());
    (1..=100).for_each(run);
    assert_eq!(device.plans_cached(), plans);
    (101..=200).for_each(run);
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

fn draws_follow_the_softmax(device: &Device) {
    let (rows, logits, temperature) =
        (if device.name() == "sim" { 300 } else { 20_000 }, [0.0, 1.0, -1.0, 2.0, 0.5f32], 0.8);
    let keys: Vec<u32> = (0..rows as u64).flat_map(|row| random_key(11, row)).collect();
    let drawn =
        floats(&logits).broadcast([rows, 5]).sample(&floats(&vec![temperature; rows]), &words(&keys, &[rows, 2]));
    let drawn = drawn.to(device).unwrap().to_vec::<u32>().unwrap();
    let weights = logits.map(|logit| f64::from(logit / temperature).exp());
    let chi_square: f64 = (0..5)
        .map(|token| {
            let seen = cast_slice::<_, Draw>(&drawn).iter().filter(|draw| draw.token as usize == token).count() as f64;
            let expected = rows as f64 * weights[token] / weights.iter().sum::<f64>();
            (seen - expected).powi(2) / expected
        })
        .sum();
    // With four degrees of freedom, one in a thousand fair samples is above this.
    assert!(chi_square < 18.47, "{chi_square}");
}

crate::on_every_device!(
    half_precision_sums_do_not_overflow,
    constants_keep_their_bits,
    a_program_gives_each_run_its_own_answer,
    plans_and_kernels_are_reused,
    a_packed_weight_can_still_be_read,
    too_much_memory_is_an_error_and_the_device_goes_on,
    threads_share_a_device_and_its_weights,
    draws_follow_the_softmax,
);
