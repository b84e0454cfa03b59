//! Every kernel of the suite, through compilers that we did not write.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Arc;

use naga::Module;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities as Features, ModuleInfo, ValidationFlags, Validator};
use tilewright_kernel::wgsl::Dialect;
use tilewright_kernel::{Kernel, ptx};
use tilewright_tensor::{Capabilities, Device, plan};

fn kernels(capabilities: &[Capabilities]) -> HashSet<Arc<Kernel>> {
    let groups = [crate::cases::GROUPS, crate::variants::GROUPS, crate::matmul::GROUPS, crate::attention::GROUPS];
    let groups = [&groups.concat(), crate::images::GROUPS, crate::packed::GROUPS, crate::tiles::GROUPS].concat();
    let cases = groups.into_iter().flat_map(|group| group(&Device::cpu().unwrap()));
    let mut kernels = HashSet::new();
    for case in cases.chain(crate::engines::required().into_iter().map(|(_, case)| case)) {
        let plan = plan(&[&case]).unwrap();
        for &capabilities in capabilities {
            match tilewright_gpu::kernels_of(&plan, capabilities) {
                Ok(found) => kernels.extend(found),
                Err(error) => {
                    assert!(
                        ["it offers", "f64", "the GPU has 16384", "the GPU has 32768"]
                            .iter()
                            .any(|why| error.to_string().contains(why)),
                        "{error}"
                    )
                }
            }
        }
    }
    kernels
}

#[test]
fn the_suite_reaches_every_kernel() {
    let names: HashSet<_> = kernels(&[Capabilities::cuda(90, 132), crate::with_squares(16)])
        .iter()
        .map(|kernel| kernel.name)
        .filter(|name| !name.starts_with("tile_"))
        .collect();
    assert_eq!(names, HashSet::from_iter(tilewright_gpu::kernel_names()));
}

/// Every kernel for these capabilities as a valid module, from WGSL that needs no more than these features.
fn modules(capabilities: Capabilities, features: Features) -> impl Iterator<Item = (Module, ModuleInfo)> {
    let dialect = Dialect { has_f16: features.contains(Features::SHADER_FLOAT16), ..Dialect::default() };
    kernels(&[capabilities]).into_iter().map(move |kernel| {
        let source = dialect.emit(&kernel);
        let module =
            naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let validated = Validator::new(ValidationFlags::all(), features).validate(&module);
        (module, validated.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source))))
    })
}

const EXTRAS: Features = Features::SUBGROUP.union(Features::SHADER_FLOAT16).union(Features::COOPERATIVE_MATRIX);

#[test]
fn naga_translates_every_kernel_for_dx12() {
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    let with_subgroups = Capabilities { subgroup: 16, ..Capabilities::PORTABLE };
    for (module, info) in modules(Capabilities::PORTABLE, Features::empty()).chain(modules(with_subgroups, EXTRAS)) {
        let mut text = String::new();
        hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None).unwrap();
        assert!(text.contains("[numthreads("), "{text}");
    }
}

#[test]
fn naga_translates_every_kernel_for_metal() {
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    let texts = modules(crate::with_squares(8), EXTRAS).map(|(module, info)| {
        let (text, translated) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(translated.entry_point_names.iter().all(Result::is_ok) && text.contains("kernel void"), "{text}");
        text
    });
    assert!(texts.filter(|text| text.contains("simdgroup_multiply_accumulate")).count() > 10);
}

#[test]
fn naga_translates_every_kernel_for_vulkan() {
    let options = spv::Options { lang_version: (1, 6), ..Default::default() };
    for (module, info) in modules(crate::with_squares(16), EXTRAS) {
        assert!(spv::write_vec(&module, &info, &options, None).unwrap().len() > 5);
    }
}

#[test]
#[ignore = "needs ptxas on the PATH"]
fn ptxas_assembles_every_kernel() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for (sm, target) in [(75, "sm_75"), (80, "sm_80"), (90, "sm_90a"), (120, "sm_120")] {
            let path = folder.path().join(format!("{target}.ptx"));
            scope.spawn(move || {
                for kernel in kernels(&[Capabilities::cuda(sm, 132), Capabilities::cuda(sm, 1)]) {
                    std::fs::write(&path, ptx::emit(&kernel, sm)).unwrap();
                    let mut ptxas = Command::new("ptxas");
                    ptxas
                        .args(["--warning-as-error", "-arch", target, "-o"])
                        .arg(path.with_extension("cubin"))
                        .arg(&path);
                    let output = ptxas.output().expect("ptxas must be on the PATH");
                    assert!(
                        output.status.success(),
                        "{} for {target}: {}",
                        kernel.name,
                        String::from_utf8_lossy(&output.stderr)
                    );
                }
            });
        }
    });
}
