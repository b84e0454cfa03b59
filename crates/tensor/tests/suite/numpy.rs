//! Every op and file format against NumPy and PyTorch, through `checks/op_parity.py`.

use std::path::Path;
use std::process::Command;

use tilewright_tensor::{DType, load_npy, load_npz, load_safetensors, save_npy, save_npz, save_safetensors};

use crate::catalogue::Inputs;
use crate::compare::values;

#[test]
#[ignore = "needs Python with NumPy, PyTorch and safetensors"]
fn ops_and_files_match_numpy_and_pytorch() {
    let folder = tempfile::tempdir().unwrap();
    let path = |dtype: DType, ending: &str| folder.path().join(format!("{dtype}.{ending}"));
    for dtype in DType::ALL {
        let inputs = Inputs::new(dtype);
        save_safetensors(path(dtype, "inputs.safetensors"), inputs.named()).unwrap();
        save_safetensors(path(dtype, "results.safetensors"), inputs.cases()).unwrap();
        if dtype != DType::BF16 {
            save_npz(path(dtype, "inputs.npz"), inputs.named()).unwrap();
            save_npy(path(dtype, "a.npy"), &inputs.named()[0].1).unwrap();
        }
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/op_parity.py");
    assert!(Command::new("python3").arg(script).arg(folder.path()).status().unwrap().success());

    // The script has written the inputs back, in every layout that it can.
    for dtype in DType::ALL {
        let mut copies = vec![load_safetensors(path(dtype, "back.safetensors")).unwrap()];
        if dtype != DType::BF16 {
            copies.extend(["plain.npz", "fortran.npz", "swapped.npz"].map(|end| load_npz(path(dtype, end)).unwrap()));
            for version in 1..=3 {
                let mut copy = copies[0].clone();
                copy.insert("p".into(), load_npy(path(dtype, &format!("p{version}.npy"))).unwrap());
                copies.push(copy);
            }
        }
        for (name, want) in Inputs::new(dtype).named() {
            for got in copies.iter().map(|copy| &copy[name]) {
                assert_eq!(format!("{got:?} {:?}", values(got)), format!("{want:?} {:?}", values(&want)));
            }
        }
    }
}
