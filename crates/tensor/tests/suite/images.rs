//! Convolution, pooling and resizing, on every device.

use DType::{BF16, F16, F32, I32, U8};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use tilewright_tensor::{
    Capabilities, DType, Device, Filter, Fusion, Padding, Resize, Rounding, Tensor, Window, plan, reference,
};

use crate::compare::{Group, assert_close, check, close, error, floats, random, tolerance, values};

pub const GROUPS: &[Group] = &[convolutions, channelwise, blocks];

/// An image that is stored channels last, as a convolution leaves it.
fn image(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    random(dtype, &[&shape[..1], &shape[2..], &shape[1..2]].concat(), seed).move_axis(-1, 1)
}

/// A convolution to `outputs` channels with a square window, a bias, and padding that keeps the size.
fn layer(x: &Tensor, outputs: usize, taps: usize, stride: usize) -> Tensor {
    let shape = [vec![outputs, x.shape()[1]], vec![taps; x.rank() - 2]].concat();
    let scale = (3.0 / shape[1..].iter().product::<usize>() as f64).sqrt();
    let weight = (random(x.dtype(), &shape, 2) * scale).to(&Device::cpu().unwrap()).unwrap().into_weight();
    x.conv(&weight, Some(&random(x.dtype(), &[outputs], 3).into_weight()), 1, &Window::new(stride, taps / 2))
}

fn convolutions(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for dtype in [F32, F16] {
        cases.extend([
            // A stem, from planes; wide, narrow and ragged channels; single pixels; a depth that is split.
            layer(&random(dtype, &[1, 3, 18, 21], 1), 16, 3, 2).relu(),
            layer(&image(dtype, &[2, 16, 9, 10], 1), 40, 3, 1).silu(),
            layer(&image(dtype, &[1, 9, 14, 19], 1), 13, 3, 1),
            layer(&image(dtype, &[1, 24, 7, 6], 1), 144, 1, 1),
            layer(&image(dtype, &[2, 32, 5, 6], 1), 8, 1, 2),
            layer(&image(dtype, &[1, 192, 3, 3], 1), 32, 3, 1),
        ]);
    }
    cases
}

fn channelwise(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, channels) in [(F32, 20), (F16, 24), (BF16, 3)] {
        let (x, weight) = (image(dtype, &[2, channels, 9, 8], 1), |taps| random(dtype, &[channels, 1, taps, taps], 2));
        cases.extend([
            x.conv(&weight(3).into_weight(), Some(&random(dtype, &[channels], 3)), channels, &Window::new(1, 1)).silu(),
            x.conv(&weight(7), None, channels, &Window::new(2, 3)),
            x.max_pool(&[3, 3], &Window::new(2, 1)),
            x.avg_pool(&[2, 3], &Window::new(2, 1), false),
        ]);
    }
    cases
}

/// Half of the channels go through residual layers, and every stage is joined.
fn split_block(x: &Tensor) -> Tensor {
    let mut parts = Vec::from(layer(x, 32, 1, 1).silu().chunk::<2>(1));
    parts.push(layer(&layer(&parts[1], 16, 3, 1).silu(), 16, 3, 1).silu() + &parts[1]);
    layer(&Tensor::concat(&parts, 1), 16, 1, 1).silu()
}

fn bottleneck(x: &Tensor) -> Tensor {
    let narrow = layer(&layer(x, 8, 1, 1).relu(), 8, 3, 2).relu();
    (layer(&narrow, 32, 1, 1) + layer(x, 32, 1, 2)).relu()
}

/// Pools of pools, widened again beside a skipped image.
fn pyramid(x: &Tensor) -> Tensor {
    let (skipped, pooled) = (layer(x, 8, 1, 1), |x: &Tensor| x.max_pool(&[3, 3], &Window::new(1, 1)));
    let small = layer(&skipped, 8, 3, 2);
    let joined = Tensor::concat(&[&small, &pooled(&small)], 1);
    let large = layer(&joined, 8, 1, 1).resize(&x.shape()[2..], &Resize::default());
    layer(&Tensor::concat(&[large, skipped], 1), 8, 1, 1)
}

/// The heads of two levels, joined along the channels and then along the pixels.
fn heads(x: &Tensor) -> Tensor {
    let level = |x: &Tensor| Tensor::concat(&[layer(x, 8, 1, 1), layer(x, 16, 3, 1)], 1).flatten(2, 3);
    Tensor::concat(&[level(x), level(&layer(x, 8, 3, 2))], 2).sigmoid()
}

fn blocks(_: &Device) -> Vec<Tensor> {
    let x = image(F32, &[2, 8, 4, 6], 1);
    vec![split_block(&x), bottleneck(&x), pyramid(&x), heads(&x)]
}

fn kernels_match_the_reference(device: &Device) {
    GROUPS.iter().for_each(|&group| check(device, group, close));
}

#[test]
fn blocks_have_no_steps_but_their_windows() {
    let x = Tensor::placeholder(F16, [2, 8, 12, 8]).move_axis(-1, 1);
    // The last step of each puts the channels first again.
    let steps = |y: Tensor| plan(&[&y]).unwrap().to_string().trim_end().replace("+epilogue", "").replace('\n', "; ");
    let kinds = |y: Tensor| Vec::from_iter(steps(y).split("; ").flat_map(|step| step.split(' ').next())).join(" ");
    assert_eq!(
        steps(bottleneck(&x)),
        "conv [2, 8, 12, 8] by 1x1 to 8; conv [2, 8, 12, 8] by 3x3 to 8; conv [2, 4, 6, 8] by 1x1 to 32; \
         conv [2, 8, 12, 8] by 1x1 to 32; map [2, 32, 24]"
    );
    assert_eq!(kinds(split_block(&x)), "conv conv conv conv map");
    assert_eq!(kinds(pyramid(&x)), "conv conv pool conv assemble conv map");
    assert_eq!(kinds(heads(&x)), "conv conv conv conv conv map");
}

/// An image's size, and a window's taps, stride, dilation and padding along it.
type Axis = (usize, usize, usize, usize, [usize; 2]);

fn axes() -> impl Strategy<Value = Vec<Axis>> {
    let axis = |most| (1..most, 1..4usize, 1..4usize, select(vec![1, 1, 2]), [0..3usize, 0..3usize]);
    prop_oneof![prop::collection::vec(axis(14usize), 1..3), prop::collection::vec(axis(5), 3)]
}

/// The image's shape, the taps, and the window.
fn settings(batch: usize, channels: usize, axes: &[Axis], ceil: bool) -> (Vec<usize>, Vec<usize>, Window) {
    let each = |field: fn(&Axis) -> usize| Vec::from_iter(axes.iter().map(field));
    // The window fits, and a transposed one leaves something.
    let sizes = each(|&(size, taps, _, dilation, pads)| size.max((taps - 1) * dilation + 1).max(pads[0] + pads[1] + 1));
    let padding = Padding::Explicit(axes.iter().map(|axis| axis.4).collect());
    let window = Window { stride: each(|axis| axis.2), dilation: each(|axis| axis.3), padding, ceil };
    ([vec![batch, channels], sizes].concat(), each(|axis| axis.1), window)
}

fn run<S: Strategy>(device: &Device, cases: u32, inputs: S, build: impl Fn(S::Value) -> Tensor) {
    let rng_seed = RngSeed::Fixed(5);
    let cases = if device.name() == "sim" { cases / 4 } else { cases };
    let config =
        ProptestConfig { cases, rng_seed, failure_persistence: None, max_shrink_iters: 0, ..Default::default() };
    let outcome = TestRunner::new(config).run(&(inputs, prop::bool::weighted(0.8)), |(input, is_fused)| {
        let result = build(input);
        let want = reference(&[&result]).unwrap().remove(0);
        device.eval_with(&[&result], if is_fused { Fusion::On } else { Fusion::Off }).unwrap();
        assert_close(&format!("{device:?}"), &values(&result), &want, tolerance(result.dtype()));
        Ok(())
    });
    outcome.unwrap();
}

fn random_convolutions_match_the_reference(device: &Device) {
    let widths = || select(vec![1usize, 1, 2, 3, 8, 16, 17]);
    let kinds = (select(vec![F32, F16, BF16]), any::<[bool; 3]>());
    let inputs = (1..3usize, select(vec![1usize, 1, 2, 5]), widths(), widths(), axes(), kinds);
    run(device, 48, inputs, |(batch, groups, each, n, axes, (dtype, [is_last, is_weight, is_transposed]))| {
        let (shape, taps, window) = settings(batch, groups * each, &axes, false);
        let x = if is_last { image(dtype, &shape, 1) } else { random(dtype, &shape, 1) };
        let sides = if is_transposed && axes.len() < 3 { vec![groups * each, n] } else { vec![groups * n, each] };
        let (weight, bias) = (random(dtype, &[sides, taps].concat(), 2), random(dtype, &[groups * n], 3) + 3);
        let weight = if is_weight { weight.into_weight() } else { weight };
        match is_transposed && axes.len() < 3 {
            true => x.conv_transpose(&weight, Some(&bias), groups, &window, &[batch - 1]),
            false => x.conv(&weight, Some(&bias), groups, &window),
        }
    });
}

fn random_pools_match_the_reference(device: &Device) {
    let inputs = (1..3usize, select(vec![1usize, 3, 8, 20]), axes(), select(vec![F32, F16]), any::<[bool; 2]>(), 0..4);
    run(device, 40, inputs, |(batch, channels, axes, dtype, [is_last, ceil], kind)| {
        let (shape, taps, window) = settings(batch, channels, &axes, ceil);
        let x = if is_last { image(dtype, &shape, 1) } else { random(dtype, &shape, 1) };
        match kind {
            0 => x.max_pool(&taps, &window),
            1 => x.lp_pool(&taps, &window, 2.0),
            _ => x.avg_pool(&taps, &window, kind == 2),
        }
    });
}

/// Whatever follows a convolution keeps its order in memory, and joins are written in place.
fn random_networks_match_the_reference(device: &Device) {
    let steps = prop::collection::vec((0..10, any::<[prop::sample::Index; 2]>()), 2..8);
    run(device, 32, (1..3usize, select(vec![1usize, 4]), steps), |(batch, height, steps)| {
        let mut known = vec![layer(&random(F32, &[batch, 3, height, 4], 1), 8, 3, 1)];
        for (kind, picks) in steps {
            let (x, y) = (&known[known.len() - 1 - picks[0].index(known.len().min(2))], picks[1].get(&known));
            let (channels, last) = (x.shape()[1], |y: &Tensor| y.slice(1, -1..));
            known.push(match kind {
                0 => layer(x, 8, 3, 1),
                1 => layer(x, 5, 1, 1).relu(),
                2 => Tensor::concat(&[x, y], 1),
                3 => Tensor::concat(&[&x.slice(1, channels / 2..), y, &x.slice(1, ..channels / 2)], 1),
                4 => x * last(y).sigmoid() + 1,
                5 => x.max_pool(&[3, 3], &Window::new(1, 1)) + x,
                6 => Tensor::concat(&[x, &x.abs()], 3).avg_pool(
                    &[1, 2],
                    &Window { stride: vec![1, 2], ..Window::default() },
                    true,
                ),
                7 => x
                    .resize(&[height, 7], &Resize::default())
                    .resize(&[height, 4], &Resize { filter: Filter::Linear, ..Resize::default() }),
                8 => x.softmax(1) + x.mean(tilewright_tensor::Keep([2, 3])),
                _ => x.repeat(2, 2).slice(2, ..height) - last(y),
            });
        }
        Tensor::concat(&known[known.len() - 2..], 1)
    });
}

fn on(device: &Device, tensor: Tensor) -> Vec<f64> {
    values(&tensor.to(device).unwrap())
}

fn edge_cases_are_as_onnx_specifies(device: &Device) {
    let nearest = Resize { filter: Filter::Nearest(Rounding::HalfUp), ..Resize::default() };
    assert_eq!(on(device, Tensor::arange(20).cast(F32).resize(&[6], &nearest)), [1.0, 5.0, 8.0, 11.0, 15.0, 18.0]);
    let (x, ceiled) = (floats(&[1.0, 2.0, 3.0, 4.0, 5.0]).reshape([1, 1, 5]), |padding| Window {
        ceil: true,
        ..Window::new(2, padding)
    });
    assert_eq!(on(device, x.avg_pool(&[2], &ceiled(0), true)), [1.5, 3.5, 5.0]);
    for dtype in [F32, U8, I32] {
        assert_eq!(on(device, x.cast(dtype).max_pool(&[2], &ceiled(1))), [1.0, 3.0, 5.0]);
        assert_eq!(on(device, x.cast(dtype).max_pool_indices(&[2], &ceiled(1))), [0.0, 2.0, 4.0]);
    }
    // A sum that f16 cannot hold.
    assert_eq!(
        on(device, Tensor::full(F16, [1, 1, 32, 32], 100).avg_pool(&[32, 32], &Window::default(), true)),
        [100.0]
    );
    let none = layer(&Tensor::zeros(F32, [0, 3, 5, 5]), 4, 3, 1).max_pool(&[2, 2], &Window::default());
    assert_eq!(none.to(device).unwrap().shape(), [0, 4, 4, 4]);
}

fn an_infinity_reaches_only_its_own_windows(device: &Device) {
    let place = Tensor::arange(400).reshape([20, 20]);
    let x = place.equals(47).select(f32::INFINITY, place.equals(333).select(f32::NAN, image(F32, &[1, 16, 20, 20], 1)));
    let weight = (random(F32, &[16, 16, 3, 3], 2).abs() + 0.1).into_weight();
    for y in [x.conv(&weight, None, 1, &Window::new(1, 1)), x.max_pool(&[3, 3], &Window::new(1, 1))] {
        let want = reference(&[&y]).unwrap().remove(0);
        assert_eq!(want.iter().filter(|value| !value.is_finite()).count(), 2 * 9 * 16);
        assert_close(&format!("{device:?}"), &on(device, y), &want, tolerance(F32));
    }
}

#[test]
fn large_images_match_the_reference_on_the_cpu() {
    let cases = || {
        [
            ([1, 16, 37, 50], 16),
            ([2, 3, 5, 141], 20),
            ([1, 5, 3, 130], 33),
            ([3, 40, 13, 14], 150),
            ([1, 130, 17, 18], 70),
        ]
        .map(|(shape, outputs)| {
            let x = if shape[1] == 3 { random(F32, &shape, 1) } else { image(F32, &shape, 1) };
            Tensor::concat(&[layer(&x, outputs, 3, 1), layer(&x, 2 * outputs, 1, 1)], 1)
        })
    };
    let wanted = cases().map(|case| reference(&[&case]).unwrap().remove(0));
    for device in crate::cpus() {
        for (case, want) in cases().into_iter().zip(&wanted) {
            assert_close(&format!("{case:?} on {device:?}"), &on(&device, case), want, tolerance(F32));
        }
    }
}

#[test]
fn the_kernels_for_200_sizes_level_off() {
    let (mut kernels, mut counts) = (std::collections::HashSet::new(), Vec::new());
    let weight = Tensor::placeholder(F16, [64, 3, 3, 64]).move_axis(-1, 1);
    for i in 0..200 {
        let x = Tensor::placeholder(F16, [1 + i % 3, 8 + i * 37 % 200, 8 + i * 61 % 170, 64]).move_axis(-1, 1);
        let y = x.conv(&weight, None, 1, &Window::new(1, 1)).relu().max_pool(&[2, 2], &Window::new(2, 0));
        let plan = plan(&[&y.move_axis(1, -1)]).unwrap();
        kernels.extend(tilewright_gpu::kernels_of(&plan, Capabilities::cuda(90, 132)).unwrap());
        counts.push(kernels.len());
    }
    assert!(counts[199] <= 30 && counts[199] - counts[99] <= 4, "{counts:?}");
}

#[test]
fn a_weight_is_rearranged_once() {
    let (device, weight) =
        (Device::cpu_with(1, tilewright_tensor::Isa::best()).unwrap(), random(F32, &[4, 3, 3], 1).into_weight());
    let convolved = |len| random(F32, &[1, 3, len], 2).conv(&weight, None, 1, &Window::default());
    on(&device, convolved(5));
    let plans = device.plans_cached();
    assert_eq!(plan(&[&convolved(6)]).unwrap().steps.len(), 2);
    on(&device, convolved(6));
    assert_eq!(device.plans_cached(), plans + 1);
}

#[test]
fn mistakes_are_named() {
    let (x, weight, plain) = (random(F32, &[1, 4, 5, 5], 1), random(F32, &[6, 2, 3, 3], 2), Window::default());
    let with = |window: Window| x.conv(&weight, None, 2, &window);
    for (tensor, why) in [
        (x.conv(&weight, None, 1, &plain), "does not fit the 4 channels"),
        (x.conv(&weight, None, 0, &plain), "at least one group"),
        (x.conv(&weight.at(0), None, 2, &plain), "as many axes"),
        (x.conv(&weight, Some(&x), 2, &plain), "the bias of a convolution to 6 channels"),
        (with(Window::new(0, 0)), "cannot be 0"),
        (with(Window::new(1, usize::MAX)), "cannot reach further"),
        (with(Window { dilation: vec![3], ..plain.clone() }), "spans 7 does not fit"),
        (with(Window { stride: vec![1, 2, 3], ..plain.clone() }), "3 entries, for 2 axes"),
        (x.conv_transpose(&weight, None, 2, &plain, &[]), "does not fit the 4 channels"),
        (x.conv_transpose(&weight.slice(0, ..4), None, 2, &Window::new(1, 4), &[]), "leaves nothing"),
        (x.conv_transpose(&weight.slice(0, ..4), None, 2, &plain, &[usize::MAX]), "reaches further"),
        (x.max_pool(&[2], &plain), "1 more axes"),
        (x.max_pool(&[1 << 20, 1 << 20], &Window::new(1, 1 << 19)), "taps"),
        (x.lp_pool(&[2, 2], &plain, 0.0), "positive number"),
        (x.resize(&[1; 5], &Resize::default()), "too few axes"),
        (x.resize(&[1 << 30], &Resize::default()), "longer than"),
        (x.resize(&[3], &Resize { scales: vec![f64::NAN], ..Resize::default() }), "a scale of NaN"),
    ] {
        let message = error(tensor);
        assert!(message.contains(why), "{message}");
    }
}

crate::on_every_device!(
    kernels_match_the_reference,
    random_convolutions_match_the_reference,
    random_pools_match_the_reference,
    random_networks_match_the_reference,
    edge_cases_are_as_onnx_specifies,
    an_infinity_reaches_only_its_own_windows,
);
