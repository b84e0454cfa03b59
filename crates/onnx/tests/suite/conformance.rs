//! The `onnx` package's node cases, and ours against ONNX Runtime.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use tilewright_onnx::{Options, operators};
use tilewright_tensor::{Device, DeviceName};

use crate::cases::{Cases, Outcome, name};

/// The operators that the host computes on every device.
const ON_HOST: [&str; 2] = ["NonMaxSuppression", "Unique"];

/// Cases whose expected values hold more of their reference's own rounding than their tolerance allows: an exact zero
/// that it gives as 1.9e-7, and a softmax that it rounds to f16 at each step. They do not count as passed, and are
/// wrong if twice the tolerance does not cover them.
const ROUNDED: [&str; 3] = ["test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"];

/// Its expected values count taps that lie past the padding, as ONNX Runtime and PyTorch do not. It does not count as
/// passed, and the same node is among the cases from ONNX Runtime.
const DISPUTED: &str = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True";

/// Every case passes or is refused by name, and at least 98% of the core set pass.
fn conforms(device: &Device) -> (Cases, Vec<Outcome>) {
    let (cases, mut faults) = (Cases::load("node"), Vec::new());
    let outcomes = Vec::from_iter(cases.list.iter().map(|case| cases.run(case, device, Options::default())));
    for (case, outcome) in cases.list.iter().zip(&outcomes) {
        let is_draw = case["excuse"] == "random draws";
        match outcome {
            Outcome::Passed | Outcome::Refused(_) => {}
            // Another generator's draws are not ours; the shapes and types are checked all the same.
            Outcome::Wrong(how) if is_draw && how.contains("element") => {}
            Outcome::Failed(why) if is_draw && why.contains("not supported") => {}
            Outcome::Wrong(_) if name(case) == DISPUTED => {}
            Outcome::Wrong(_) if ROUNDED.contains(&name(case)) => {
                let mut looser = case.clone();
                ["rtol", "atol"].iter().for_each(|key| looser[key] = (2.0 * case[key].as_f64().unwrap()).into());
                assert_eq!(cases.run(&looser, device, Options::default()), Outcome::Passed, "{}", name(case));
            }
            fault => faults.push(format!("{}: {fault:?}", name(case))),
        }
    }
    let core = Vec::from_iter(cases.list.iter().zip(&outcomes).filter(|(case, _)| case["excuse"].is_null()));
    let passed = core.iter().filter(|(_, outcome)| **outcome == Outcome::Passed).count();
    println!("{}: {passed} of {} core cases pass", device.name(), core.len());
    assert!(faults.is_empty(), "{} cases:\n{}", faults.len(), faults.join("\n"));
    assert!(!cases.is_whole || passed * 100 >= core.len() * 98);
    (cases, outcomes)
}

fn agrees(device: &Device) {
    let (cases, mut faults) = (Cases::load("runtime"), Vec::new());
    for case in &cases.list {
        for op_by_op in [false, true] {
            match cases.run(case, device, Options { op_by_op, ..Options::default() }) {
                Outcome::Passed => {}
                fault => faults.push(format!("{} (op by op: {op_by_op}): {fault:?}", name(case))),
            }
        }
    }
    println!("{}: {} cases", device.name(), cases.list.len());
    assert!(faults.is_empty(), "{} cases:\n{}", faults.len(), faults.join("\n"));
}

fn table(cases: &Cases, outcomes: &[Outcome]) -> String {
    #[derive(Default)]
    struct Row<'a> {
        cases: usize,
        passed: usize,
        refused: BTreeSet<&'a str>,
    }
    let mut rows: BTreeMap<&str, Row> = operators().map(|name| (name, Row::default())).collect();
    let mut totals = BTreeMap::<&str, [usize; 2]>::new();
    for (case, outcome) in cases.list.iter().zip(outcomes) {
        let is_passed = usize::from(*outcome == Outcome::Passed);
        let total = totals.entry(case["excuse"].as_str().unwrap_or("core")).or_default();
        *total = [total[0] + is_passed, total[1] + 1];
        let [only] = &case["operators"].as_array().unwrap()[..] else { continue };
        let row = rows.entry(only.as_str().unwrap()).or_default();
        (row.cases, row.passed) = (row.cases + 1, row.passed + is_passed);
        match outcome {
            Outcome::Refused(what) => {
                row.refused.extend(what.split("; ").map(|what| what.trim_start_matches("the type ")))
            }
            Outcome::Failed(_) => _ = row.refused.insert("training mode"),
            _ => {}
        }
    }
    let mut page = String::from(include_str!("operators.md"));
    totals.iter().for_each(|(set, [passed, all])| _ = writeln!(page, "| {set} | {passed} | {all} |"));
    page += "\n| operator | cases passed | refused | on a GPU |\n|---|---|---|---|\n";
    for (operator, Row { cases, passed, refused }) in rows {
        let is_supported = operators().any(|name| name == operator);
        let refused = if is_supported { Vec::from_iter(refused).join(", ") } else { "the operator".into() };
        let count = if cases > 0 { format!("{passed} of {cases}") } else { String::new() };
        let place = if ON_HOST.contains(&operator) {
            "CPU"
        } else if is_supported {
            "GPU"
        } else {
            ""
        };
        _ = writeln!(page, "| {operator} | {count} | {refused} | {place} |");
    }
    page
}

#[test]
#[ignore = "needs Python with onnx"]
fn node_cases_on_the_cpu() {
    let (cases, outcomes) = conforms(&Device::cpu().unwrap());
    let (page, path) =
        (table(&cases, &outcomes), Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/onnx-operators.md"));
    if cases.is_whole && std::fs::read_to_string(&path).ok().as_ref() != Some(&page) {
        std::fs::write(&path, page).unwrap();
        panic!("docs/onnx-operators.md was out of date, and has been rewritten");
    }
}

#[test]
#[ignore = "needs Python with onnx"]
fn node_cases_in_the_simulator() {
    conforms(&Device::open(DeviceName::Sim, None).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Python with onnx"]
fn node_cases_on_cuda() {
    conforms(&Device::cuda(0).unwrap());
}

#[test]
#[ignore = "needs Python with onnx and onnxruntime"]
fn runtime_cases_on_the_cpu_and_in_the_simulator() {
    agrees(&Device::cpu().unwrap());
    agrees(&Device::open(DeviceName::Sim, None).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Python with onnx and onnxruntime"]
fn runtime_cases_on_cuda() {
    agrees(&Device::cuda(0).unwrap());
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter, and Python with onnx and onnxruntime"]
fn runtime_cases_on_wgpu() {
    agrees(&Device::wgpu(0).unwrap());
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter, and Python with onnx"]
fn node_cases_on_wgpu() {
    conforms(&Device::wgpu(0).unwrap());
}
