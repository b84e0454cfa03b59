//! Files as they come: in pieces, out of order, with functions, unsupported, damaged or hostile.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tilewright_onnx::{Model, Options, Summary};
use tilewright_tensor::{DType, Device, Result, Tensor};

use crate::build::{Message, control, graph, header, model, new, node, save, stored};
use crate::cases::Cases;
use crate::{assert_says, first, on_cpu, open};

fn try_open(file: &Message) -> Result<Model> {
    open(file, &Device::cpu().unwrap(), Options::default())
}

fn sum_at(path: &Path) -> Result<Vec<f32>> {
    Model::open(path, &Device::cpu()?, Options::default())?.run(&[[10f32, 20.0].into()])?[0].to_vec()
}

/// Adds a weight that starts at the fourth byte of another file.
fn with_data_in(location: &str) -> Message {
    let entries = [("location", location), ("offset", "3")].map(|(key, value)| new().part(1, key).part(2, value));
    model(&graph("x -> y", "y = Add(x,w)").part(5, header("w", DType::F32, &[2]).parts(13, entries).int(14, 1)), 13)
}

#[test]
#[cfg(unix)]
fn external_data_stays_in_the_folder_or_the_hubs_cache() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot, plain] = ["blobs", "snapshots/main", "plain"].map(|name| root.path().join(name));
    [&blobs, &snapshot, &plain.join("sub")].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let data = [&[0; 3][..], &1f32.to_le_bytes(), &2f32.to_le_bytes()].concat();
    [blobs.join("b"), plain.join("sub/w.bin")].iter().for_each(|file| fs::write(file, &data).unwrap());

    fs::write(blobs.join("a"), with_data_in("w.bin")).unwrap();
    symlink("../../blobs/a", snapshot.join("model.onnx")).unwrap();
    symlink("../../blobs/b", snapshot.join("w.bin")).unwrap();
    assert_eq!(sum_at(&snapshot.join("model.onnx")).unwrap(), [11.0, 22.0]);
    assert_eq!(sum_at(&save(&plain, &with_data_in("./sub/w.bin"))).unwrap(), [11.0, 22.0]);

    symlink("../blobs/b", plain.join("link")).unwrap();
    symlink("../blobs", plain.join("folder")).unwrap();
    for location in ["../blobs/b", "sub/../../blobs/b", blobs.join("b").to_str().unwrap(), "link", "folder/b"] {
        assert_says(sum_at(&save(&plain, &with_data_in(location))), &["`w`", "outside the model's folder"]);
    }
    fs::write(plain.join("short"), &data[..9]).unwrap();
    for (location, cause) in [("short", "cut off"), ("gone", "cannot be read"), ("sub", "not a file")] {
        assert_says(sum_at(&save(&plain, &with_data_in(location))), &[location, cause]);
    }
}

#[test]
fn all_that_is_unsupported_is_listed_at_once() {
    let branch = graph("-> z", "z = my.Hidden(x)");
    let main = graph("x c s:string -> y", "a = Unheard(x); b = Unheard(a); d = Cast(b) to=17");
    let file =
        model(&main.part(1, control("y = If(c)", &[("then_branch", branch.clone()), ("else_branch", branch)])), 13);
    assert_says(try_open(&file), &["Unheard; my.Hidden; the type float8e4m3fn; the type string"]);
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Summary::read(save(folder.path(), &file)).unwrap().unsupported["Unheard"], 2);
    assert_says(try_open(&model(&graph("x -> y", "y = Relu(x)"), 99)), &["opset 99"]);
    assert_says(try_open(&model(&graph("x -> y", "y = tilewright.Count(x)"), 13)), &["tilewright.Count"]);
}

fn function(name: &str, nodes: &str) -> Message {
    new().part(1, name).part(10, "my").parts(4, ["a", "b"]).part(5, "r").parts(7, nodes.split(';').map(node))
}

#[test]
fn functions_take_attributes_defaults_and_absent_inputs() {
    let default = new().part(1, "along").int(20, 2).int(3, 1);
    let functions = [
        function("Inner", "t = Clip(a,b); r = Concat(t,t) axis=@axis"),
        function("Outer", "r = my.Inner(a,b) axis=@along").part(11, default),
    ];
    let main = graph("x low -> y z", "y = my.Outer(x); z = my.Outer(x,low) along=0");
    let inputs = [Tensor::from([[-1f32, 2.0]]), Tensor::scalar(0f32)];
    let outputs = try_open(&model(&main, 13).parts(25, functions)).unwrap().run(&inputs).unwrap();
    assert_eq!((outputs[0].shape(), outputs[0].to_vec().unwrap()), (&[1, 4][..], vec![-1f32, 2.0, -1.0, 2.0]));
    assert_eq!((outputs[1].shape(), outputs[1].to_vec().unwrap()), (&[2, 2][..], vec![0f32, 2.0, 0.0, 2.0]));
}

#[test]
fn nodes_may_come_in_any_order() {
    assert_eq!(first(&on_cpu(&graph("x -> y", "y = Neg(b); b = Add(a,a); a = Abs(x)")), &[[-3f32].into()]), [-6.0]);
}

#[test]
fn cycles_nesting_and_sizes_are_refused() {
    assert_says(try_open(&model(&graph("x -> y", "y = Add(x,a); a = Neg(y)"), 13)), &["depends on itself"]);
    let caller = model(&graph("x -> y", "y = my.F0(x)"), 13);
    assert_says(try_open(&caller.clone().part(25, function("F0", "r = my.F0(a)"))), &["call themselves"]);
    let doubling = (0..40).map(|n| function(&format!("F{n}"), &format!("t = my.F{0}(a); r = my.F{0}(t)", n + 1)));
    assert_says(try_open(&caller.parts(25, doubling)), &["more than 500000 nodes"]);

    let wrap = |inner: Message, _| graph("-> y", "").part(1, control("y = If(c)", &[("then_branch", inner)]));
    assert_says(try_open(&model(&(0..200).fold(graph("-> c", ""), wrap), 13)), &["nested"]);
    for shape in [&[1 << 40, 1 << 40][..], &[1 << 33], &[1; 65]] {
        assert_says(try_open(&model(&graph("-> w", "").part(5, header("w", DType::F32, shape)), 13)), &["tensor `w`"]);
    }
    let huge = on_cpu(&graph("n -> y", "y = ConstantOfShape(n)"));
    assert_says(huge.run(&[[1i64 << 45].into()]), &["out of memory"]);
}

#[test]
fn what_is_not_a_model_is_named() {
    let whole = model(&graph("x -> y", "y = Add(x,w)").part(5, stored("w", [1f32; 40])), 13);
    assert_says(try_open(&Message(whole.0[..99].into())), &["model.onnx", "cut off"]);
    assert_says(try_open(&new()), &["model.onnx", "no graph"]);
    assert_says(try_open(&Message(b"version https://git-lfs.github.com/spec/v1\n".into())), &["git lfs pull"]);
    assert_says(try_open(&model(&graph("x -> y", "y = Add(x)"), 13)), &["Add `y`", "input 1 is missing"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(5), ..Default::default() })]
    #[test]
    fn a_damaged_file_gives_a_result_or_an_error(changes in prop::collection::vec(any::<(usize, u8)>(), 1..4)) {
        let nodes = "s = Shape(x); a = Gather(s,i); r = Reshape(x,a); t = Transpose(r) perm=[1,0]; y = Softmax(t) axis=0";
        let mut file = model(&graph("x:f32[n,3] -> y", nodes).part(5, stored("i", [1i64, 0])), 13);
        let len = file.0.len();
        changes.into_iter().for_each(|(at, byte)| file.0[at % len] = byte);
        if let Ok(outputs) = try_open(&file).and_then(|model| model.run(&[Tensor::uniform([2, 3], 0)])) {
            prop_assert!(outputs.iter().all(|output| output.to_bytes().is_ok()));
        }
    }
}

/// Each operator meets inputs of other shapes and types than its case has, which it may refuse but not panic on.
#[test]
#[ignore = "needs Python with onnx and onnxruntime"]
fn no_input_makes_an_operator_panic() {
    use tilewright_onnx::Value;
    let (device, mut draws, mut panics) = (Device::cpu().unwrap(), 0, Vec::new());
    let mut draw = |below: usize| (tilewright_tensor::random_key(1, (draws += 1, draws).1)[0] as usize) % below;
    for cases in [Cases::load("node"), Cases::load("runtime")] {
        for case in cases.list.iter().filter(|case| case["operators"].as_array().unwrap().len() == 1) {
            let Ok(model) = Model::open(cases.untyped(case), &device, Options::default()) else { continue };
            for _ in 0..24 {
                let mut inputs = cases.values(&case["inputs"]);
                let at = draw(inputs.len().max(1));
                let Some(Value::Tensor(x)) = inputs.get_mut(at) else { continue };
                let axis = draw(x.rank().max(1)) as isize;
                *x = match draw(8) {
                    0 => x.slice(axis, ..0),
                    1 => x.slice(axis, 1..),
                    2 => x.slice(axis, 0),
                    3 => x.unsqueeze(axis),
                    4 => Tensor::ones(x.dtype(), vec![1; draw(3)]),
                    5 => x.cast(DType::ALL[draw(13)]),
                    _ => x.full_like([0.0, -1.0, 7.0, 1e30, -1e30, f64::NAN][draw(6)]),
                };
                let run = std::panic::AssertUnwindSafe(|| model.run_values(&inputs).map(drop));
                if std::panic::catch_unwind(run).is_err() {
                    panics.push(format!("{}: {inputs:?}", case["name"]));
                    break;
                }
            }
        }
    }
    assert!(panics.is_empty(), "{}", panics.join("\n"));
}
