//! What launching a user's kernel compiles and allocates, by counting.

use std::sync::atomic::{AtomicUsize, Ordering};

use tilewright_tensor::DType::{BF16, F32};
use tilewright_tensor::tile::{Const, Input, Kernel, Output, Partition, examples, tune};
use tilewright_tensor::{Device, DeviceName, DiskCache, Tensor};

macro_rules! on_gpus {
    ($($test:ident),* $(,)?) => {
        mod sim {
            $(#[test] fn $test() { super::$test(super::DeviceName::Sim) })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs an NVIDIA GPU"] fn $test() { super::$test(super::DeviceName::Cuda(0)) })*
        }
    };
}
on_gpus!(
    a_kernel_compiles_once,
    a_meta_warm_up_fills_the_entry_of_the_real_call,
    the_key_covers_all_but_sizes,
    threads_that_miss_together_compile_once,
    a_changed_body_is_never_stale_and_a_choice_is_kept,
);

fn open(name: DeviceName) -> Device {
    Device::open_with_cache(name, None, None).unwrap()
}

fn filled(value: f32, shape: &[usize]) -> Tensor {
    Tensor::from_vec(vec![value; shape.iter().product()], shape)
}

/// The kernels that a launch compiles, whose elements must all be `want`.
#[track_caller]
fn compiles(device: &Device, want: f64, launch: impl FnOnce() -> tilewright_tensor::Result<Tensor>) -> usize {
    let (before, result) = (device.counters().compiles, launch().unwrap());
    assert_eq!(result.to_f64().unwrap(), vec![want; result.count()]);
    device.counters().compiles - before
}

fn add(device: &Device, x: &Tensor, tile: usize) -> tilewright_tensor::Result<Tensor> {
    Kernel::new(examples::add).launch(device, Partition::like(x, [tile]), (x, x))
}

fn a_kernel_compiles_once(name: DeviceName) {
    let (device, x) = (open(name), filled(1.5, &[256]));
    assert_eq!(compiles(&device, 3.0, || add(&device, &x, 64)), 1);
    let hits = device.counters().memory_hits;
    (0..500).for_each(|_| assert_eq!(compiles(&device, 3.0, || add(&device, &x, 64)), 0));
    assert_eq!(device.counters().memory_hits, hits + 500);

    let look_up = || Kernel::new(examples::add).warm_up(&device, Partition::like(&x, [64]), (&x, &x)).unwrap();
    assert_eq!(allocation_counter::measure(look_up).count_total, 0);
}

fn a_meta_warm_up_fills_the_entry_of_the_real_call(name: DeviceName) {
    let (device, kernel) = (open(name), Kernel::new(examples::add));
    let ([x, y], output) = ([1.0, 2.0].map(|value| filled(value, &[100])), Partition::new(F32, [100], [32]));
    let (meta, lazy) = ([x.to_meta(), y.to_meta()], kernel.call(output.clone(), (&x, &y)));
    assert!(!device.is_cached(&[&lazy]).unwrap());
    kernel.warm_up(&device, output.clone(), (&meta[0], &meta[1])).unwrap();
    assert!(device.counters().compiles == 1 && device.is_cached(&[&lazy]).unwrap());
    let error = kernel.launch(&device, output.clone(), (&x, &meta[1])).unwrap_err();
    assert!(error.to_string().contains("has no value"), "{error}");
    assert_eq!(compiles(&device, 3.0, || kernel.launch(&device, output, (&x, &y))), 0);
    assert_eq!(compiles(&device, 3.0, || lazy.to(&device)), 0);
}

fn the_key_covers_all_but_sizes(name: DeviceName) {
    static TRACES: AtomicUsize = AtomicUsize::new(0);
    let scaled = |factor: f32| {
        Kernel::new(move |y: Output, x: Input, more: Tensor, times: usize| {
            TRACES.fetch_add(usize::from(factor == 2.0), Ordering::Relaxed);
            y.store((x.load_like(&y) * factor + more) * times)
        })
    };
    // The other device's test counts its own traces.
    let (device, first) = (open(name), if name == DeviceName::Sim { 2.0 } else { -2.0 });
    let (kernel, x) = (scaled(first), filled(1.0, &[8, 16]));
    let run = |kernel: &Kernel<_>, factor: f32, x: &Tensor, (tile, more, times): (usize, f32, usize)| {
        let launch = || kernel.launch(&device, Partition::like(x, [4, tile]), (x, more, Const(times)));
        compiles(&device, f64::from(factor + more) * times as f64, launch)
    };
    assert_eq!(run(&kernel, first, &x, (8, 1.0, 1)), 1);
    for size in 1..=200 {
        assert_eq!(run(&kernel, first, &filled(1.0, &[size % 7 + 1, 4 * size]), (8, size as f32, 1)), 0);
    }
    assert!(name != DeviceName::Sim || TRACES.load(Ordering::Relaxed) == 1);
    assert_eq!(run(&scaled(first), first, &x, (8, 1.0, 1)), 0, "an equal closure");
    assert_eq!(run(&scaled(3.0), 3.0, &x, (8, 1.0, 1)), 1, "a capture");
    assert_eq!(run(&kernel, first, &x, (8, 1.0, 5)), 1, "a constant");
    assert_eq!(run(&kernel, first, &x, (16, 1.0, 1)), 1, "a tile");
    assert_eq!(run(&kernel, first, &x.cast(BF16).to(&Device::cpu().unwrap()).unwrap(), (8, 1.0, 1)), 1, "a type");
    assert_eq!(run(&kernel, first, &x.transpose(0, 1), (8, 1.0, 1)), 1, "strides");
    assert_eq!(run(&kernel, first, &filled(1.0, &[40, 23]), (64, 1.0, 1)), 1, "odd lines");
    assert_eq!(run(&kernel, first, &filled(1.0, &[3, 77]), (64, 1.0, 1)), 0, "other odd lines");
    assert_eq!(run(&kernel, first, &x, (64, 1.0, 1)), 1, "aligned lines");

    fn generic<const N: usize>(y: Output) {
        y.store(N)
    }
    let output = || Partition::like(&x, [8]);
    assert_eq!(compiles(&device, 1.0, || Kernel::new(generic::<1>).launch(&device, output(), ())), 1);
    assert_eq!(compiles(&device, 2.0, || Kernel::new(generic::<2>).launch(&device, output(), ())), 1);
}

fn threads_that_miss_together_compile_once(name: DeviceName) {
    let (device, x, gate) = (&open(name), &filled(2.0, &[512]), &std::sync::Barrier::new(8));
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                gate.wait();
                compiles(device, 4.0, || add(device, x, 64 << (thread % 2)))
            });
        }
    });
    assert_eq!(device.counters().compiles, 2);
}

fn a_changed_body_is_never_stale_and_a_choice_is_kept(name: DeviceName) {
    let (folder, x) = (tempfile::tempdir().unwrap(), filled(2.0, &[4096]));
    let reopen = || Device::open_with_cache(name, None, Some(DiskCache::new(folder.path().join("cache")))).unwrap();
    for (more, expected) in [(1.0, 1), (2.0, 1), (1.0, 0), (2.0, 0)] {
        let (device, kernel) = (reopen(), Kernel::new(move |y: Output, x: Input| y.store(x.load_like(&y) + more)));
        assert_eq!(
            compiles(&device, 2.0 + more, || kernel.launch(&device, Partition::like(&x, [64]), (&x,))),
            expected
        );
        assert_eq!(device.counters().disk_hits, 1 - expected);
    }

    // The first candidate needs more shared memory than there is.
    let (x, depths) = (filled(1.0, &[8, 8]), [4096, 4, 8]);
    let product =
        |&depth: &usize| Kernel::new(examples::matmul).call(Partition::like(&x, [32, 32]), (&x, &x, Const(depth)));
    let (first, second) = (reopen(), reopen());
    let best = tune(&first, &depths, product).unwrap();
    assert!(*best != 4096 && first.counters().compiles == 2);
    assert_eq!(tune(&second, &depths, product).unwrap(), best);
    assert_eq!(second.counters(), reopen().counters(), "it timed nothing");
    assert!(tune(&first, &depths[..1], product).unwrap_err().to_string().contains("shared memory"));
}
