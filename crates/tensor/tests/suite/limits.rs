//! Work that is past what one launch through wgpu can reach.

use DType::{F32, U8, U32};
use tilewright_tensor::{Capabilities, DType, Device, Extra, Limits, Tensor};

use crate::compare::{check, close, random, words};

/// An adapter with only what WebGPU promises.
fn plainest() -> Device {
    let device = Device::wgpu_without(0, &Extra::ALL).unwrap();
    let capabilities = device.capabilities().unwrap();
    assert_eq!((capabilities.limits, capabilities.subgroup, capabilities.squares), (Limits::PORTABLE, 1, None));
    device
}

fn many_inputs(_: &Device) -> Vec<Tensor> {
    let inputs = |shape: &[usize]| Vec::from_iter((0..40).map(|seed| random(F32, shape, seed)));
    let sum = |first: Tensor| inputs(first.shape()).iter().fold(first, |sum, input| sum + input);
    let (x, weights) = (random(F32, &[2, 48], 50), inputs(&[48, 48]));
    let gated = weights[..4].iter().fold(x.clone(), |product, weight| product * x.linear(weight) + &x);
    vec![sum(x.clone()), sum(x.linear(&weights[0])), sum(x.clone()).linear(&weights[1]), sum(x).sum(1), sum(gated)]
}

fn a_fused_sum_of_forty_inputs_is_split_to_fit(device: &Device) {
    check(device, many_inputs, close);
}

/// A table of 200 MiB is written, read by rows, folded and copied back, and a second lives in the arena.
fn a_large_table_is_split_to_fit(device: &Device) {
    let (rows, width) = (51_200u32, 1024);
    let table = Tensor::from_vec(Vec::from_iter(0..rows * width), [rows as usize, width as usize]).to(device).unwrap();
    let chosen = [0, 32_767, 32_768, rows - 1];
    let taken = table.take(&words(&chosen, &[4])).to(device).unwrap();
    assert_eq!(
        taken.to_vec::<u32>().unwrap(),
        Vec::from_iter(chosen.iter().flat_map(|row| row * width..(row + 1) * width))
    );

    let next = &table + 1;
    let spread = (next.max(1) - next.min(1)).to(device).unwrap();
    assert_eq!(spread.to_vec::<u32>().unwrap(), vec![width - 1; rows as usize]);
    assert!(next.to(device).unwrap().to_vec::<u32>().unwrap().into_iter().eq(1..=rows * width));
}

#[test]
fn plans_keep_within_small_bindings() {
    let limits = Limits { bindings: 12, binding_bytes: 4096 };
    let device = Device::simulator(Capabilities { limits, ..Capabilities::PORTABLE });
    a_fused_sum_of_forty_inputs_is_split_to_fit(&device);
    let chain = |_: &Device| {
        let layer = |x: Tensor, seed| (x.linear(&random(F32, &[40, 40], seed)) * 0.2).softmax(-1) + x;
        vec![(1..5).fold(random(F32, &[30, 40], 0), layer)]
    };
    check(&device, chain, close);
    let error = device.eval(&[&random(F32, &[100, 100], 1).exp()]).unwrap_err().to_string();
    assert!(error.contains("needs 20 buffers") && error.contains("gives a kernel 12"), "{error}");
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn fusion_and_buffers_fit_the_default_limits_of_wgpu() {
    let device = plainest();
    a_fused_sum_of_forty_inputs_is_split_to_fit(&device);
    a_large_table_is_split_to_fit(&device);
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn kernels_need_no_extras_of_wgpu() {
    let device = plainest();
    let groups = [&crate::cases::GROUPS[2..3], &crate::matmul::GROUPS[..1]].concat();
    groups.into_iter().for_each(|group| check(&device, group, close));
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn grids_pass_the_limit_on_groups_of_wgpu() {
    let (device, count) = (plainest(), (1usize << 24) + 1);
    let ones = Tensor::from_vec(vec![1u8; count], [count]);
    let sum = (Tensor::arange(count) + ones.cast(U32)).to(&device).unwrap();
    assert!(sum.to_vec::<u32>().unwrap().into_iter().eq(1..=count as u32));

    let rows = (Tensor::arange(65_536) % 7 + 1).cast(U8).reshape([65_536, 1]).broadcast([65_536, 256]);
    let normed = rows.to(&device).unwrap().cast(F32).rms_norm(1.0, 0.0).cast(DType::BF16).to(&device).unwrap();
    assert_eq!(normed.equals(1.0).all(1).to(&device).unwrap().to_vec::<bool>().unwrap(), vec![true; 65_536]);
}
