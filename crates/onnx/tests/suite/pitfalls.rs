//! Results that other runtimes have got wrong, on every device.

use tilewright_onnx::Options;
use tilewright_tensor::{DType, Device, Isa, Tensor};

use crate::build::{graph, model};
use crate::{devices, first, open};

/// One node at an opset, on inputs named `a`, `b` and so on.
fn run(device: &Device, opset: i64, node: &str, inputs: &[Tensor]) -> Vec<f64> {
    let names = Vec::from_iter(('a'..).take(inputs.len()).map(String::from)).join(" ");
    let file = model(&graph(&format!("{names} -> y"), &format!("y = {node}")), opset);
    first(&open(&file, device, Options::default()).unwrap(), inputs)
}

fn counting(from: u8, shape: &[usize]) -> Tensor {
    (Tensor::arange(shape.iter().product()) + from).cast(DType::F32).reshape(shape)
}

fn all_hold(device: &Device) {
    let resize = "Resize(a,,,b) coordinate_transformation_mode=half_pixel nearest_mode=round_prefer_ceil";
    assert_eq!(run(device, 19, resize, &[counting(0, &[20]), [6i64].into()]), [1., 5., 8., 11., 15., 18.]);

    let (line, window) = ([counting(1, &[1, 1, 5])], "(a) kernel_shape=[2] strides=[2] ceil_mode=1");
    assert_eq!(run(device, 19, &format!("AveragePool{window} count_include_pad=1"), &line), [1.5, 3.5, 5.]);
    assert_eq!(run(device, 19, &format!("MaxPool{window} pads=[1,1]"), &line), [1., 3., 5.]);

    for (start, end, want) in [(-1, i64::MIN, &[4., 3., 2., 1., 0.][..]), (3, 0, &[3., 2., 1.]), (0, 5, &[])] {
        let inputs = [counting(0, &[5]), [start].into(), [end].into(), [-1i64].into()];
        assert_eq!(run(device, 13, "Slice(a,b,c,,d)", &inputs), want);
    }

    assert_eq!(run(device, 13, "MatMul(a,b)", &[counting(1, &[2, 1]), counting(1, &[1, 3])]), [1., 2., 3., 2., 4., 6.]);
    assert_eq!(run(device, 13, "MatMul(a,b)", &[counting(1, &[2, 0]), counting(1, &[0, 3])]), [0.; 6]);
    for cache in [&[1, 0, 2][..], &[0]] {
        assert_eq!(run(device, 13, "Concat(a,b) axis=1", &[counting(0, cache), counting(1, &[1, 1, 2])]), [1., 2.]);
    }

    // The same node means something else at another opset.
    let zeros = [Tensor::zeros(DType::F32, [1, 2, 2])];
    assert_eq!([11, 13].map(|opset| run(device, opset, "Softmax(a)", &zeros)[0]), [0.25, 0.5]);
    let classes = [Tensor::from([-1i64]), Tensor::scalar(2i64), [0f32, 1.0].into()];
    assert_eq!([9, 11].map(|opset| run(device, opset, "OneHot(a,b,c)", &classes)), [[0., 0.], [0., 1.]]);
    let groups = [Tensor::zeros(DType::F32, [1, 4, 1]), [1f32, 1.0].into(), [5f32, 7.0].into()];
    assert_eq!(run(device, 18, "GroupNormalization(a,b,c) num_groups=2", &groups), [5., 5., 7., 7.]);

    for depth in [2, 64, 4099] {
        let factors = [Tensor::full(DType::U8, [1, depth], 255), Tensor::full(DType::I8, [depth, 1], 127)];
        assert_eq!(run(device, 10, "MatMulInteger(a,b)", &factors), [255. * 127. * depth as f64]);
    }
}

#[test]
fn on_the_cpu_and_in_the_simulator() {
    devices().iter().for_each(all_hold);
    Isa::available().into_iter().for_each(|isa| all_hold(&Device::cpu_with(1, isa).unwrap()));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda() {
    all_hold(&Device::cuda(0).unwrap());
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn on_wgpu() {
    all_hold(&Device::wgpu(0).unwrap());
}
