//! Every kernel of the suite, through compilers that we did not write.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Arc;

use naga::valid::{ValidationFlags, Validator};
use tilewright_kernel::{Kernel, ptx, wgsl};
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
                        ["it offers", "f64", "the GPU has 16384"].iter().any(|why| error.to_string().contains(why)),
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
    let names: HashSet<_> = kernels(&[Capabilities::cuda(90, 132)])
        .iter()
        .map(|kernel| kernel.name)
        .filter(|name| !name.starts_with("tile_"))
        .collect();
    assert_eq!(names, HashSet::from_iter(tilewright_gpu::kernel_names()));
}

#[test]
fn naga_validates_every_portable_kernel() {
    use naga::valid::Capabilities as Features;
    for (subgroup, features) in [(1, Features::empty()), (16, Features::SUBGROUP)] {
        for kernel in kernels(&[Capabilities { subgroup, ..Capabilities::PORTABLE }]) {
            let source = wgsl::emit(&kernel);
            let module = naga::front::wgsl::parse_str(&source)
                .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
            let validated = Validator::new(ValidationFlags::all(), features).validate(&module);
            validated.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        }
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
