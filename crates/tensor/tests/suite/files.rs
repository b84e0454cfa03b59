//! Tensor files: round trips, damage, and writes that fail. `numpy` exchanges files with other programs.

use std::fs;

use tilewright_tensor::{DType, Tensor, load_npy, load_npz, load_safetensors, save_npy, save_npz, save_safetensors};

use crate::catalogue::Inputs;
use crate::compare::{error, values};

#[test]
fn every_type_comes_back_from_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let (path, other) = (folder.path().join("first"), folder.path().join("second"));
    for dtype in DType::ALL {
        let mut tensors = Inputs::new(dtype).named();
        tensors.push(("a/scalar é", Tensor::ones(dtype, [])));
        save_safetensors(&path, tensors.clone()).unwrap();
        let mapped = load_safetensors(&path).unwrap();
        // Saving over a file leaves what is mapped from it intact.
        save_safetensors(&path, [("other", Tensor::arange(9))]).unwrap();
        for (name, want) in &tensors {
            let mut copies = vec![mapped[*name].clone()];
            if dtype != DType::BF16 {
                save_npy(&path, want).and(save_npz(&other, [(name, want)])).unwrap();
                copies.extend([load_npy(&path).unwrap(), load_npz(&other).unwrap()[*name].clone()]);
            }
            for got in copies {
                assert_eq!(format!("{got:?} {:?}", values(&got)), format!("{want:?} {:?}", values(want)));
            }
        }
    }
}

#[test]
fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (path, x) = (folder.path().join("file"), Tensor::arange(3));
    fs::write(&path, "old").unwrap();
    let (brain, unknown) = (x.cast(DType::BF16), Tensor::placeholder(DType::U8, [1]));
    for (result, want) in [
        (save_npy(&path, &brain), "NumPy has no bf16"),
        (save_npy(&path, &x.reshape([2])), "cannot reshape"),
        (save_npz(&path, [("a", &x), ("b", &brain)]), "b: NumPy has no bf16"),
        (save_npz(&path, [("a", &x), ("a", &x)]), "two tensors are named a"),
        (save_npz(&path, [("a".repeat(70_000), &x)]), "too long"),
        (save_safetensors(&path, [("a", &x), ("b", &unknown)]), "has no value"),
        (save_safetensors(&path, [("__metadata__", &x)]), "reserves the name"),
        (save_npy(folder.path().join("missing/x.npy"), &x), "missing/x.npy"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(want), "{message}");
    }
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));
}

#[test]
fn numpy_layouts_load_and_damage_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let load = |bytes: &[u8]| fs::write(&path, bytes).map(|()| load_npy(&path)).unwrap();
    let file = |descr: &str, order: &str, shape: &str| {
        let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
        let data = [0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6];
        [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), &data].concat()
    };
    let sound = file("'>i2'", "True", "(2, 3)");
    assert_eq!(load(&sound).unwrap().to_string(), "i16[2, 3]\n[[1, 3, 5],\n [2, 4, 6]]");
    assert!((0..sound.len()).all(|len| load(&sound[..len]).unwrap_err().to_string().contains("cut off")));
    for (bytes, want) in [
        (file("'<f4'", "False", "(1000000000000,)"), "cut off"),
        (file("'<f4'", "False", "(4294967296, 4294967296)"), "too many elements"),
        (file("'<f4'", "False", "(-1,)"), "bad shape"),
        (file("'<f4'", "Maybe", "(1,)"), "header is damaged"),
        (file(&"[".repeat(5000), "False", "(1,)"), "header is damaged"),
        (file("'<c8'", "False", "(1,)"), "stored as '<c8'"),
        (file("'|O'", "False", "(1,)"), "stored as '|O'"),
        (file("[('a', '<f4')]", "False", "(1,)"), "holds records"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".into(), "claims 4294967295 bytes"),
        (b"<!DOCTYPE html>".into(), "not a .npy file"),
    ] {
        let message = load(&bytes).unwrap_err().to_string();
        assert!(message.contains(want) && message.contains("x.npy"), "{message}");
    }
}

#[test]
fn a_damaged_archive_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npz");
    save_npz(&path, [("ids", Tensor::arange(1000))]).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let refusal = |bytes: &[u8]| fs::write(&path, bytes).map(|()| load_npz(&path)).unwrap().unwrap_err().to_string();
    assert!(refusal(&bytes[..3000]).contains("cut off"));
    bytes[3000] ^= 1;
    assert!(refusal(&bytes).contains("ids: Invalid checksum"));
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
