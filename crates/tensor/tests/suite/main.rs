//! One suite for every device, against the f64 reference evaluator.

mod api;
mod attention;
mod cases;
mod catalogue;
mod compare;
mod emitters;
mod engines;
mod evaluation;
mod faults;
mod files;
mod fusion;
mod images;
mod limits;
mod matmul;
mod nn;
mod numpy;
mod packed;
mod random_graphs;
mod random_products;
mod sampling;
mod selector;
mod tiles;
mod torch_images;
mod variants;

use tilewright_tensor::{Capabilities, Device, Isa, Limits, SquareUnit};

/// Makes a module of tests for each kind of device from functions of `&Device`.
macro_rules! on_every_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { crate::cpus().iter().for_each(super::$test) })*
        }
        mod sim {
            $(#[test] fn $test() { crate::simulators().iter().for_each(super::$test) })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs an NVIDIA GPU"] fn $test() { super::$test(&tilewright_tensor::Device::cuda(0).unwrap()) })*
        }
        mod wgpu {
            $(#[test] #[ignore = "needs a Metal, Vulkan or DX12 adapter"] fn $test() { super::$test(&tilewright_tensor::Device::wgpu(0).unwrap()) })*
        }
    };
}
use on_every_device;

/// Every instruction set that this machine has, on different numbers of threads.
fn cpus() -> Vec<Device> {
    let threads = [3, 1, 2].into_iter().cycle();
    Isa::available().into_iter().zip(threads).map(|(isa, threads)| Device::cpu_with(threads, isa).unwrap()).collect()
}

/// Each subgroup size, with few and many multiprocessors so that both small and large tiles are chosen.
fn capabilities() -> [Capabilities; 8] {
    let portable = Capabilities::PORTABLE;
    [
        Capabilities::cuda(90, 132),
        Capabilities::cuda(90, 2),
        Capabilities::cuda(80, 8),
        Capabilities { subgroup: 64, matrix: portable.matrix, ..Capabilities::cuda(90, 1) },
        Capabilities { subgroup: 16, ..portable },
        portable,
        with_squares(8),
        with_squares(16),
    ]
}

/// A GPU with cooperative matrices: Apple's of 8, which take f32 too, or the others' of 16.
fn with_squares(side: u32) -> Capabilities {
    let (squares, limits) =
        (Some(SquareUnit { side, has_f32: side == 8 }), Limits { bindings: 30, binding_bytes: 1 << 30 });
    Capabilities {
        subgroup: 32,
        shared_bytes: 32 << 10,
        matrix_rate: 2 * side * side,
        squares,
        limits,
        ..Capabilities::PORTABLE
    }
}

fn simulators() -> Vec<Device> {
    capabilities().map(Device::simulator).into()
}
