//! What a user gets wrong is an error that names the cause and the line.

use std::cell::RefCell;
use std::rc::Rc;

use tilewright_tensor::DType::{BF16, F32, F64};
use tilewright_tensor::tile::{Const, Form, Input, Kernel, Output, Partition, examples, fold, listing};
use tilewright_tensor::{Capabilities, Device, Tensor};

use crate::compare::{error, random};

/// The error of a kernel over `[8, 8]` in tiles of `[4, 4]`, whose mistake is in the line that the caller gives.
fn assert_blamed(line: u32, cause: &str, function: impl Fn(Output, Input) + 'static) {
    let x = random(F32, &[8, 8], 1);
    let error = error(Kernel::new(function).call(Partition::like(&x, [4, 4]), (&x,)));
    assert!(error.contains(cause) && error.contains(&format!("mistakes.rs:{line}:")), "{error}");
}

#[test]
fn a_mistake_in_a_kernel_names_its_line() {
    assert_blamed(line!(), "powers of two", |y, x| y.store(x.load((0, 0), [4, 3])));
    assert_blamed(line!(), "powers of two", |y, x| y.store(x.tiles(0, 0)));
    assert_blamed(line!(), "at most 262144", |y, x| y.store(x.load((0, 0), [1024, 512]).sum(..)));
    assert_blamed(line!(), "an index for each, not 1", |y, x| y.store(x.load((0,), [4])));
    assert_blamed(line!(), "more axes", |y, x| y.store(x.load((0, 0), [1, 4, 4])));
    assert_blamed(line!(), "is an integer", |y, x| y.store(x.load((0.5, 0), [4, 4])));
    assert_blamed(line!(), "one integer", |y, x| y.store(x.load((y.indices(0), 0), [4])));
    assert_blamed(line!(), "no axis 2", |y, x| y.store(x.size(2)));
    assert_blamed(line!(), "cannot broadcast", |y, x| y.store(x.load((0, 0), [8, 4])));
    assert_blamed(line!(), "do not broadcast", |y, x| y.store(x.gather((Tensor::arange(2), Tensor::arange(4)))));
    assert_blamed(line!(), "tiles have no", |y, x| y.store(x.load_like(&y).argsort(1)));
    assert_blamed(line!(), "twice", |y, _| (0..2).for_each(|value| y.store(value)));
    assert_blamed(line!(), "from outside", |y, _| y.store(Tensor::scalar(1f32)));
    assert_blamed(line!(), "must be the same", |y, x| y.store(fold(2, x.load_like(&y), |_, sum| sum.cast(BF16))));

    let line = line!() + 3;
    assert_blamed(line, "used after it", |y, x| {
        let mut escaped = None;
        y.store(fold(2, x.size(0), |round, sum| sum + &*escaped.insert(round)) + escaped.unwrap());
    });
}

#[test]
fn a_mistake_in_a_call_names_its_line() {
    let (x, add) = (random(F32, &[8, 8], 1), Kernel::new(examples::add));
    let silent = Kernel::new(|_: Output| {});
    let two = Kernel::new(|outputs: [Output; 2]| outputs.into_iter().for_each(|output| output.store(1)));
    let uneven = [Partition::like(&x, [4, 4]), Partition::like(&x, [8, 4])];
    let deep = Tensor::zeros(F32, [1; 9]);
    for (line, cause, result) in [
        (line!(), "powers of two", add.call(Partition::like(&x, [3]), (&x, &x))),
        (line!(), "more axes", add.call(Partition::like(&x, [1, 1, 1]), (&x, &x))),
        (line!(), "at most 8 axes", add.call(Partition::like(&deep, []), (&deep, &deep))),
        (line!(), "stores nothing to output 0", silent.call(Partition::like(&x, [4]), ())),
        (line!(), "[2, 2] tiles and output 1 has [1, 2]", two.call(uneven, ())[1].clone()),
        (line!(), "cannot reshape", add.call(Partition::like(&x, [4]), (&x, &x.reshape([3])))),
    ] {
        let error = error(result);
        assert!(error.contains(cause) && error.contains(&format!("mistakes.rs:{line}:")), "{error}");
    }
}

#[test]
fn a_tile_has_no_value_outside_its_kernel() {
    let (x, kept) = (random(F32, &[8], 1), Rc::new(RefCell::new(None)));
    let keeper = kept.clone();
    let keeps =
        Kernel::new(move |y: Output, _: Input, x: Input| y.store(&*keeper.borrow_mut().insert(x.load_like(&y))));
    keeps.call(Partition::like(&x, [4]), (&x, &x)).check().unwrap();
    let tile: Tensor = kept.take().unwrap();
    assert!(error(tile.clone()).contains("outside its kernel"));
    let other = Kernel::new(move |y: Output, _: Input| y.store(&tile));
    assert!(error(other.call(Partition::like(&x, [4]), (&x,))).contains("another kernel"));
}

#[test]
fn a_gpu_says_what_it_lacks() {
    let (device, x) = (Device::simulator(Capabilities::PORTABLE), random(F32, &[8, 8], 1));
    let large = Kernel::new(examples::matmul).call(Partition::like(&x, [64, 64]), (&x, &x, Const(64)));
    let error = device.eval(&[&large]).unwrap_err().to_string();
    assert!(error.contains("needs 33280 bytes of shared memory"), "{error}");
    assert!(listing(&[&large], Form::Wgsl(48 << 10)).unwrap().contains("workgroupBarrier"));

    let double = Kernel::new(examples::add).call(Partition::new(F64, [8, 8], [8]), (&x.cast(F64), &x));
    assert!(device.eval(&[&double]).unwrap_err().to_string().contains("f64"));
    Device::cpu().unwrap().eval(&[&double]).unwrap();
    assert_eq!(double.to_vec::<f64>().unwrap(), Vec::from_iter(x.to_f64().unwrap().iter().map(|x| 2.0 * x)));
}
