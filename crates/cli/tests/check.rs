//! `tilewright check`.

use std::process::{Command, Output};

use serde_json::Value;

fn check(arguments: &[&str], environment: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilewright"));
    command.arg("check").args(arguments).envs(environment.iter().copied()).output().unwrap()
}

/// The report of a run that passes.
fn report(arguments: &[&str], environment: &[(&str, &str)]) -> Value {
    let output = check(&[arguments, &["--json"]].concat(), environment);
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

fn all_pass(report: &Value) {
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.len() > 50 && checks.iter().all(|check| check["passed"] == true), "{report}");
}

#[test]
fn the_cpu_passes() {
    all_pass(&report(&["--device=cpu", "--no-speed"], &[]));
}

#[test]
fn a_setting_forces_each_instruction_set() {
    for isa in tilewright::Isa::available().iter().map(ToString::to_string) {
        let report = report(
            &["--device=cpu", "--no-speed", "--only=by q4"],
            &[("TILEWRIGHT_ISA", &isa.replace('-', "").to_lowercase())],
        );
        assert!(report["description"].as_str().unwrap().ends_with(&isa), "{report}");
    }
}

#[test]
fn what_cannot_be_checked_is_an_error() {
    for (argument, setting, want) in [
        ("--only=no such check", ("TILEWRIGHT_LOG", ""), "no check's name"),
        ("--device=cpu", ("TILEWRIGHT_ISA", "mmx"), "no instruction set `mmx`"),
        ("--device=wgpu:99", ("TILEWRIGHT_LOG", ""), "adapter"),
        ("--device=wgpu", ("TILEWRIGHT_WGPU_WITHOUT", "f16, warps"), "names `warps`"),
    ] {
        let output = check(&[argument], &[setting]);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && errors.contains(want), "{errors}");
    }
}

#[test]
#[ignore = "needs a Metal, Vulkan or DX12 adapter"]
fn wgpu_passes_without_its_extras_and_is_timed() {
    let report = report(&["--device=wgpu"], &[("TILEWRIGHT_WGPU_WITHOUT", "subgroups,f16,matrix,limits")]);
    all_pass(&report);
    assert!(!report["description"].as_str().unwrap().contains("subgroups"), "{report}");
    let rows = report["speed"].as_array().unwrap();
    assert!(rows.len() > 5 && rows.iter().all(|row| row["median_us"].as_f64() > Some(0.0)), "{report}");
}
