//! Nothing compiles twice, shown by counters.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;

use tempfile::tempdir;
use tilewright_tensor::{
    Counters, DType, Device, DeviceName, DiskCache, EntryKind, Format, Program, Tensor, Window, compile, reference,
};

/// Makes a test on the simulator and one on a GPU from functions of a device's name.
macro_rules! on_every_gpu {
    ($($test:ident),* $(,)?) => {
        mod sim {
            $(#[test] fn $test() { super::$test("sim") })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs an NVIDIA GPU"] fn $test() { super::$test("cuda") })*
        }
    };
}

on_every_gpu!(
    a_cold_call_compiles_once_and_later_calls_never,
    a_warm_up_leaves_nothing_to_compile,
    functions_and_programs_warm_up_with_their_weights,
    meta_weights_stand_for_real_ones,
    threads_that_miss_together_compile_once,
    a_new_process_compiles_nothing,
    an_old_cache_never_serves_a_changed_kernel,
    a_bad_entry_is_a_miss_and_is_replaced,
    choices_outlive_their_device,
);

fn open(name: &str, folder: Option<&Path>) -> Device {
    Device::open_with_cache(name.parse().unwrap(), None, folder.map(DiskCache::new)).unwrap()
}

fn input(count: usize) -> Tensor {
    Tensor::from_vec((0..count).map(|i| i as f32 / 8.0).collect(), [count])
}

fn chain(x: &Tensor) -> Tensor {
    (x * 3.0 + 1.0).sqrt()
}

/// Evaluates the tensors and checks them against the reference.
fn check(device: &Device, tensors: &[&Tensor]) {
    let want = reference(tensors).unwrap();
    device.eval(tensors).unwrap();
    for (tensor, want) in tensors.iter().zip(want) {
        let got = tensor.to_f64().unwrap();
        assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-3 * want.abs()), "{got:?} {want:?}");
    }
}

fn counters(compiles: usize, memory_hits: usize, disk_hits: usize) -> Counters {
    Counters { compiles, memory_hits, disk_hits }
}

fn a_cold_call_compiles_once_and_later_calls_never(name: &str) {
    let device = open(name, None);
    check(&device, &[&chain(&input(32))]);
    assert_eq!(device.counters(), counters(1, 0, 0));
    (0..500).for_each(|_| check(&device, &[&chain(&input(32))]));
    assert_eq!(device.counters(), counters(1, 500, 0));
    // A size is an argument, so a new plan finds the same kernel.
    check(&device, &[&chain(&input(48))]);
    assert_eq!(device.counters(), counters(1, 501, 0));
}

fn a_warm_up_leaves_nothing_to_compile(name: &str) {
    let (device, real) = (open(name, None), input(32));
    let meta = chain(&real.to_meta());
    assert!(!device.is_cached(&[&meta]).unwrap());
    assert_eq!(device.counters(), counters(0, 0, 0));
    device.warm_up(&[&meta]).unwrap();
    assert!(device.is_cached(&[&chain(&real)]).unwrap() && !device.is_cached(&[&real.exp()]).unwrap());
    let message = device.eval(&[&meta]).unwrap_err().to_string();
    assert!(message.contains("f32[32] has no value") && message.contains("meta tensor"), "{message}");
    check(&device, &[&chain(&real)]);
    assert_eq!((device.counters(), device.plans_cached()), (counters(1, 1, 0), 1));
    // Four gigabytes that never exist.
    device.warm_up(&[&chain(&Tensor::placeholder(DType::F32, [1 << 30]))]).unwrap();
}

fn functions_and_programs_warm_up_with_their_weights(name: &str) {
    let (device, x) = (open(name, None), input(16).reshape([1, 16]));
    let new_weight = || (input(64).reshape([4, 16]).into_weight() * 0.5).into_weight().cast(DType::BF16).into_weight();
    let weight = new_weight();
    let layer = compile(|x: &Tensor| x.linear(&weight).relu());
    layer.warm_up(&device, &x.to_meta()).unwrap();
    assert!(weight.device().is_none());
    assert!(layer.call_on(&device, &x.to_meta()).unwrap().to(&device).is_err());
    let warmed = device.kernels_compiled();
    let want = reference(&[&x.linear(&new_weight()).relu()]).unwrap().remove(0);
    (0..500).for_each(|_| assert_eq!(layer.call_on(&device, &x).unwrap().to_f64().unwrap(), want));
    assert_eq!(device.kernels_compiled(), warmed);

    let (device, feed, weight) = (open(name, None), x.to_meta(), new_weight());
    let y = feed.linear(&weight).relu();
    Program::warm_up(&device, &[&feed], &[&y]).unwrap();
    assert!(weight.device().is_none());
    let (warmed, mut got) = (device.kernels_compiled(), [0f32; 4]);
    let mut program = Program::new(&device, &[&feed], &[&y]).unwrap();
    program.run(&[&x.to_bytes().unwrap()], &mut [bytemuck::cast_slice_mut(&mut got)]).unwrap();
    assert_eq!((device.kernels_compiled(), got.map(f64::from).to_vec()), (warmed, want));
}

fn meta_weights_stand_for_real_ones(name: &str) {
    let (device, x) = (open(name, None), input(128).reshape([1, 8, 16]));
    let weights = [input(96).reshape([4, 8, 3]).into_weight(), input(256).reshape([4, 64]).quantize(Format::Q8_0)];
    let model =
        |[filter, matrix]: &[Tensor; 2]| x.conv(filter, None, 1, &Window::new(1, 1)).reshape([1, 64]).linear(matrix);
    let meta = model(&weights.each_ref().map(Tensor::to_meta));
    device.warm_up(&[&meta]).unwrap();
    let warmed = device.kernels_compiled();
    assert!(device.eval(&[&meta]).unwrap_err().to_string().contains("meta tensor"));
    device.eval(&[&model(&weights)]).unwrap();
    assert_eq!(device.kernels_compiled(), warmed);
}

#[test]
fn compiles_level_off_and_plans_stay_bounded_over_many_sizes() {
    let weight = |shape: &[usize]| Tensor::placeholder(DType::F16, shape).into_weight().to_meta();
    let (matrix, filter) = (weight(&[512, 256]), weight(&[64, 32, 3, 3]));
    let matmul = |size: usize| Tensor::placeholder(DType::F16, [size, 256]).linear(&matrix);
    let convolution = |size: usize| {
        Tensor::placeholder(DType::F16, [1, 32, 4 + size, 4 + size * 7 % 90]).conv(&filter, None, 1, &Window::new(1, 1))
    };
    for build in [&matmul as &dyn Fn(usize) -> Tensor, &convolution] {
        let device = open("sim", None);
        let [early, late] = [0..200, 200..400].map(|turns| {
            turns.for_each(|turn| device.warm_up(&[&build(1 + turn * 37 % 401)]).unwrap());
            device.kernels_compiled()
        });
        assert!(early <= 40 && late - early <= 8, "{early} kernels for 200 sizes, and {late} for 400");
        assert_eq!(device.plans_cached(), 256);
    }
}

fn threads_that_miss_together_compile_once(name: &str) {
    let (device, barrier) = (&open(name, None), &Barrier::new(8));
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                let x = input(32 + 16 * thread);
                let y = if thread % 2 == 0 { chain(&x) } else { x.exp() };
                barrier.wait();
                check(device, &[&y]);
            });
        }
    });
    assert_eq!(device.counters(), counters(2, 6, 0));
}

/// As a child of another test, this prints its counters. By itself it checks that the same work is right.
#[test]
fn worker() {
    let device = match std::env::var("WORKER_DEVICE") {
        Ok(name) => Device::open(name.parse().unwrap(), None).unwrap(),
        Err(_) => open("sim", None),
    };
    let x = input(64).reshape([4, 16]);
    check(&device, &[&chain(&x), &x.softmax(1).matmul(&x.transpose(0, 1)), &x.cumsum(1)]);
    println!("\ncounters {} {}", device.counters().compiles, device.counters().disk_hits);
}

/// Starts the worker after a line of shell.
fn spawn(name: &str, folder: &Path, shell: &str) -> Child {
    let program = std::env::current_exe().unwrap();
    let mut command = Command::new(if shell.is_empty() { &program } else { Path::new("sh") });
    if !shell.is_empty() {
        command.args(["-c", &format!("{shell}; exec \"$0\" \"$@\"")]).arg(&program);
    }
    command.args(["--exact", "worker", "--nocapture"]).env("WORKER_DEVICE", name).env_remove("TILEWRIGHT_CACHE_MIB");
    command.env("TILEWRIGHT_CACHE_DIR", folder).stdout(Stdio::piped()).spawn().unwrap()
}

/// The worker's compiles and disk hits.
fn finish(worker: Child) -> (usize, usize) {
    let output = worker.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}");
    let counts = text.lines().find_map(|line| line.strip_prefix("counters ")?.split_once(' ')).unwrap();
    (counts.0.parse().unwrap(), counts.1.parse().unwrap())
}

fn a_new_process_compiles_nothing(name: &str) {
    let folder = tempdir().unwrap();
    let workers: Vec<_> = (0..8).map(|_| spawn(name, folder.path(), "")).collect();
    let counts: Vec<_> = workers.into_iter().map(finish).collect();
    let kernels = counts[0].0 + counts[0].1;
    assert!(kernels >= 3 && counts.iter().all(|(compiles, hits)| compiles + hits == kernels), "{counts:?}");
    assert_eq!(finish(spawn(name, folder.path(), "")), (0, kernels));
}

fn an_old_cache_never_serves_a_changed_kernel(name: &str) {
    let folder = tempdir().unwrap();
    let changes: [fn(&Tensor) -> Vec<Tensor>; 5] = [
        |x| vec![chain(x)],
        |x| vec![chain(&x.cast(DType::F16))],
        |x| vec![chain(x), x * 3.0],
        |x| vec![(x * 3.0).maximum(1.0).sqrt()],
        |x| vec![(x * 3.0 + 1.0).log()],
    ];
    for is_new in [true, false] {
        for change in changes {
            let device = open(name, Some(folder.path()));
            assert_eq!(device.is_cached(&Vec::from_iter(&change(&input(32)))).unwrap(), !is_new);
            check(&device, &Vec::from_iter(&change(&input(32))));
            assert_eq!(device.kernels_compiled() > 0, is_new);
        }
    }
}

/// The counters of a new device that has evaluated one chain.
fn run_chain(name: &str, folder: &Path) -> Counters {
    let device = open(name, Some(folder));
    check(&device, &[&chain(&input(32))]);
    device.counters()
}

fn a_bad_entry_is_a_miss_and_is_replaced(name: &str) {
    let (folder, maps) = (tempdir().unwrap(), |folder| {
        DiskCache::list(folder).unwrap().into_iter().filter(|entry| entry.name == "map").map(|entry| entry.path)
    });
    let disk = DiskCache::new(folder.path());
    check(&open(name, Some(folder.path())), &[&input(32).exp()]);
    let other = fs::read(maps(&disk).next().unwrap()).unwrap();
    run_chain(name, folder.path());
    let path = maps(&disk).next().unwrap();
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    for bad in [&whole[..whole.len() - 1], &whole[..20], &[], &flipped, &other] {
        fs::write(&path, bad).unwrap();
        assert_eq!(run_chain(name, folder.path()), counters(1, 0, 0));
        assert_eq!(run_chain(name, folder.path()), counters(0, 0, 1));
    }
}

fn choices_outlive_their_device(name: &str) {
    let folder = tempdir().unwrap();
    for name in [name, "cpu"] {
        let device = open(name, Some(folder.path()));
        assert_eq!(device.choice("tile ../64"), None);
        ["32", "128"].iter().for_each(|choice| device.set_choice("tile ../64", choice));
        assert_eq!(device.choice("tile ../64").unwrap(), "128");
        let later = open(name, Some(folder.path()));
        assert_eq!((later.choice("tile ../64").as_deref(), later.choice("tile ../65")), (Some("128"), None));
    }
}

#[test]
fn the_least_recently_used_entries_go_and_other_files_stay() {
    let folder = tempdir().unwrap();
    let disk = DiskCache::new(folder.path()).with_limit(16 * 4096);
    let new = || Device::open_with_cache(DeviceName::Sim, None, Some(disk.clone())).unwrap();
    let notes = disk.check().map(|()| disk.folder().join("my-own-file.kernel")).unwrap();
    fs::write(&notes, "notes").unwrap();
    check(&new(), &[&chain(&input(32))]);
    for index in 0..100 {
        new().set_choice(&format!("key {index}"), "value");
        assert!(new().is_cached(&[&chain(&input(32))]).unwrap() && disk.list().unwrap().len() <= 16);
    }
    assert!(new().choice("key 0").is_none() && new().choice("key 90").is_some());
    let entries = disk.list().unwrap();
    assert!(entries.iter().any(|entry| entry.kind == EntryKind::Kernel));
    assert!(entries[0].device().unwrap().starts_with("simulator"));
    assert_eq!(disk.clear().unwrap().len(), entries.len());
    assert_eq!(Vec::from_iter(fs::read_dir(disk.folder()).unwrap().map(|file| file.unwrap().path())), [notes]);
}

#[test]
#[cfg(unix)]
fn a_disk_that_takes_nothing_fails_no_launch() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    assert_eq!([(); 2].map(|()| run_chain("sim", &file)), [counters(1, 0, 0); 2]);
    assert!(DiskCache::new(&file).check().unwrap_err().to_string().contains("cannot be kept here"));
    // Every write fails, as on a full disk.
    assert_eq!(finish(spawn("sim", folder.path(), "trap '' XFSZ; ulimit -f 0")).1, 0);
    assert_eq!(fs::read_dir(DiskCache::new(folder.path()).folder()).unwrap().count(), 0);
}

#[test]
#[cfg(unix)]
fn entries_are_private_and_are_trusted_only_then() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempdir().unwrap();
    let (disk, set) = (DiskCache::new(folder.path()), |path: &Path, mode| {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap()
    });
    run_chain("sim", folder.path());
    let entry = disk.list().unwrap().remove(0).path;
    assert_eq!(
        [disk.folder(), &entry].map(|path| path.metadata().unwrap().permissions().mode() & 0o777),
        [0o700, 0o600]
    );
    set(&entry, 0o666);
    assert_eq!(run_chain("sim", folder.path()), counters(1, 0, 0));

    set(&entry, 0o400);
    set(disk.folder(), 0o500);
    assert_eq!(run_chain("sim", folder.path()), counters(0, 0, 1));
    check(&open("sim", Some(folder.path())), &[&input(32).exp()]);

    set(disk.folder(), 0o777);
    disk.clear().unwrap();
    assert_eq!((run_chain("sim", folder.path()).compiles, disk.list().unwrap().len()), (1, 0));
}
