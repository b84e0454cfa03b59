//! Tasks on tiny models whose answers are known.

mod embedding;
mod fixture;
mod photos;
mod vision;

use tilewright_tensor::{Capabilities, DType, Device, Tensor};

fn devices() -> [Device; 2] {
    [Device::cpu().unwrap(), Device::simulator(Capabilities::cuda(90, 4))]
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_does_every_task() {
    does_every_task(&Device::cuda(0).unwrap());
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn wgpu_does_every_task() {
    does_every_task(&Device::wgpu(0).unwrap());
}

fn does_every_task(device: &Device) {
    embedding::pools_in_every_way(device);
    vision::detects(device);
    vision::classifies(device);
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    let is_close = got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance);
    assert!(is_close, "{got:?} is not {want:?}");
}

#[track_caller]
fn assert_refused<T>(result: tilewright_tasks::Result<T>, want: &str) {
    let message = result.map(drop).unwrap_err().to_string();
    assert!(message.contains(want), "{message}");
}
