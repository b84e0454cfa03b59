use tilewright_tensor::{DType, Device, Rotation, Tensor, reference};

/// Values from -1 to 1, already in memory.
pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    (Tensor::uniform(shape, seed) * 2.0 - 1.0).cast(dtype).to(&Device::cpu().unwrap()).unwrap()
}

pub fn floats(values: &[f32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()])
}

pub fn words(values: &[u32], shape: &[usize]) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape)
}

/// Why a tensor cannot be evaluated.
pub fn error(tensor: Tensor) -> String {
    Device::cpu().unwrap().eval(&[&tensor]).unwrap_err().to_string()
}

/// The elements of a tensor that has been computed.
pub fn values(tensor: &Tensor) -> Vec<f64> {
    reference(&[tensor]).unwrap().remove(0)
}

pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-13,
        DType::F32 => 2e-6,
        // One rounding that falls the other way.
        DType::F16 => 5e-4,
        DType::BF16 => 4e-3,
        _ => 0.0,
    }
}

/// Infinities and NaN must match exactly, and the rest to a relative error.
#[track_caller]
pub fn assert_close(what: &str, got: &[f64], want: &[f64], tolerance: f64) {
    assert_eq!(got.len(), want.len(), "{what}");
    let (mut error, mut size) = (0.0, 0.0);
    for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
        // What f32 cannot hold overflows or underflows.
        let want = if (want as f32).is_normal() { want } else { f64::from(want as f32) };
        if got.is_finite() && want.is_finite() {
            (error, size) = (error + (got - want).powi(2), size + want * want);
        } else {
            assert!(got == want || got.is_nan() && want.is_nan(), "{what}: element {i} is {got}, not {want}");
        }
    }
    assert!(error.sqrt() <= tolerance * size.sqrt(), "{what}: the relative error is {:e}", (error / size).sqrt());
}

/// Holds each element to its own size, and with `has_floor` also to the typical element's, since sums may cancel.
#[track_caller]
pub fn assert_each_close(what: &str, dtype: DType, got: &[f64], want: &[f64], has_floor: bool) {
    assert_eq!(got.len(), want.len(), "{what}");
    // For the half types, one unit in the last place.
    let (relative, least) = match dtype {
        DType::F16 => (0.5f64.powi(10), 0.5f64.powi(24)),
        DType::BF16 => (0.5f64.powi(7), 0.0),
        _ => (tolerance(dtype), 0.0),
    };
    let finite: Vec<f64> = want.iter().filter(|want| has_floor && want.is_finite()).map(|want| want * want).collect();
    let typical = (finite.iter().sum::<f64>() / finite.len().max(1) as f64).sqrt();
    for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
        let want = if dtype == DType::F32 { f64::from(want as f32) } else { want };
        let is_close = want.is_finite() && (got - want).abs() <= relative * (want.abs() + typical) + least;
        assert!(is_close || got == want || got.is_nan() && want.is_nan(), "{what}: element {i} is {got}, not {want}");
    }
}

/// Tensors that are evaluated one after the other.
pub type Group = fn(&Device) -> Vec<Tensor>;

pub fn check(device: &Device, group: Group, compare: fn(&str, DType, &[f64], &[f64])) {
    let cases = group(device);
    for (index, case) in cases.iter().enumerate() {
        let what = format!("case {index}, {case:?} on {device:?}");
        let want = reference(&[case]).unwrap_or_else(|error| panic!("{what}: {error}")).remove(0);
        device.eval(&[case]).unwrap_or_else(|error| panic!("{what}: {error}"));
        compare(&what, case.dtype(), &values(case), &want);
    }
}

pub fn close(what: &str, dtype: DType, got: &[f64], want: &[f64]) {
    assert_close(what, got, want, tolerance(dtype));
}

pub fn rotation(positions: &Tensor, dim: usize) -> Rotation {
    Rotation::new(positions, &(0..dim / 2).map(|i| 0.5f32.powi(i as i32 % 12)).collect::<Vec<_>>())
}

/// Metal, Vulkan and DX12 may take denormal floats for zero.
pub fn keeps_denormals(device: &Device) -> bool {
    !device.name().starts_with("wgpu")
}
