//! The front end: values worked out by hand, and errors.

use tilewright_tensor::{DType, Device, DeviceName, Pages, Program, Rotation, Tensor, load_safetensors};

use crate::compare::{floats, words};

fn error(tensor: Tensor) -> String {
    Device::cpu().unwrap().eval(&[&tensor]).unwrap_err().to_string()
}

#[test]
fn a_mistake_is_reported_at_its_line_by_all_that_follows() {
    let (wrong, line) = (floats(&[1.0; 3]) + floats(&[1.0; 4]), line!());
    let message = error(wrong.exp().sum(0).reshape([1, 1]).matmul(&floats(&[1.0]).reshape([1, 1])));
    assert!(message.starts_with("cannot broadcast [Tensor(f32[3]), Tensor(f32[4])] to one shape"), "{message}");
    assert!(message.contains(&format!("api.rs:{line}:")), "{message}");
}

#[test]
fn bad_arguments_are_errors_that_name_the_cause() {
    let x = floats(&[1.0; 6]).reshape([2, 3]);
    #[allow(clippy::reversed_empty_ranges)]
    let cases = [
        (x.reshape([4]), "cannot reshape f32[2, 3] to [4]"),
        (x.reshape([usize::MAX, 2]), "too many elements"),
        (x.permute([0, 0]), "not an order"),
        (x.sum(-3), "no axis -3"),
        (x.slice(1, 2..usize::MAX), "cannot take"),
        (x.slice(1, 2..1), "cannot take 2..1"),
        (x.broadcast([3]), "cannot broadcast"),
        (x.matmul(&x), "cannot multiply f32[2, 3] by f32[2, 3]"),
        (x.take(&x), "cannot take elements"),
        (&x << 1, "Shl does not take"),
        (words(&[1], &[1]) + -1, "-1 does not fit"),
        (x.sample(&x, &x), "takes u32 keys"),
        (Tensor::from_vec(vec![1.0f32], [2]), "has 2 elements, not 1"),
        (Tensor::placeholder(DType::F32, [2]) + 1.0, "has no value"),
    ];
    for (tensor, want) in cases {
        let message = error(tensor);
        assert!(message.contains(want), "{message}");
    }
    assert!(x.to_vec::<u32>().unwrap_err().to_string().contains("cast it first"));
    assert!(Program::new(&Device::cpu().unwrap(), &[&x], &[&x]).is_err());
}

#[test]
fn rope_turns_pairs_half_a_head_apart() {
    let rotation = Rotation::new(&words(&[1], &[1]), &[std::f32::consts::FRAC_PI_2, 0.0]);
    let turned = floats(&[1.0, 2.0, 3.0, 4.0]).reshape([1, 1, 4]).rope(&rotation).to_vec::<f32>().unwrap();
    assert!(turned.iter().zip([-3.0, 2.0, 1.0, 4.0]).all(|(got, want)| (got - want).abs() < 1e-6), "{turned:?}");
}

#[test]
fn attention_remembers_earlier_tokens_and_guards_its_pool() {
    let device = Device::cpu().unwrap();
    let pool = device.state(DType::F32, [1, 2, 1, 4, 2]).unwrap();
    let attend = |position, value: f32| {
        let pages =
            Pages { tables: words(&[0], &[1, 1]), sequences: words(&[0], &[1]), positions: words(&[position], &[1]) };
        let (zeros, value) = (Tensor::full(DType::F32, [1, 1, 2], 0.0), Tensor::full(DType::F32, [1, 1, 2], value));
        zeros.paged_attention(&zeros, &value, &pool, &pages, 1.0)
    };
    assert_eq!(attend(0, 2.0).to_vec::<f32>().unwrap(), [2.0; 2]);
    assert_eq!(attend(1, 6.0).to_vec::<f32>().unwrap(), [4.0; 2]);
    assert!(error(attend(2, 1.0) + attend(3, 1.0)).contains("cannot be used again"));
}

#[test]
fn a_long_chain_is_evaluated_and_dropped_on_a_small_stack() {
    let chain = || (0..300_000).fold(floats(&[3.0]), |x, _| -x);
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(move || {
        drop(chain());
        chain().to_vec::<f32>().unwrap()
    });
    assert_eq!(thread.unwrap().join().unwrap(), [3.0]);
}

#[test]
fn device_names_parse() {
    assert_eq!(
        ["cuda", "cuda:3", "cpu"].map(|name| name.parse().ok()),
        [DeviceName::Cuda(0), DeviceName::Cuda(3), DeviceName::Cpu].map(Some)
    );
    assert!(["gpu", "cuda:", "cuda:-1", "cpu:0"].iter().all(|name| name.parse::<DeviceName>().is_err()));
}

#[test]
fn safetensors_load_at_any_alignment_and_damage_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let load = |bytes: &[u8]| {
        let path = folder.path().join(format!("{}.safetensors", bytes.len()));
        std::fs::write(&path, bytes).unwrap();
        load_safetensors(path)
    };
    let json = r#"{"x":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"wide":{"dtype":"C64","shape":[1],"data_offsets":[8,16]}}"#;
    for padding in 0..4 {
        let header = json.to_owned() + &" ".repeat(padding);
        let file = [
            &(header.len() as u64).to_le_bytes()[..],
            header.as_bytes(),
            bytemuck::cast_slice(&[1.5f32, -2.0, 0.0, 0.0]),
        ]
        .concat();
        let tensors = load(&file).unwrap();
        assert_eq!((&tensors["x"] * 2.0).to_vec::<f32>().unwrap(), [3.0, -4.0]);
        assert!(error(tensors["wide"].clone()).contains("wide is stored as C64"));
        assert!(load(&file[..file.len() - 9]).unwrap_err().to_string().contains("cut off"));
    }
    assert!(load(b"").unwrap_err().to_string().contains("cut off"));
    assert!(load(b"version https://git-lfs.github.com/spec/v1\n").unwrap_err().to_string().contains("Git LFS"));
    assert!(load(b"<!DOCTYPE html><html></html>").unwrap_err().to_string().contains("not a safetensors file"));
}
