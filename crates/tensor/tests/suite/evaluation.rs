//! Cached plans, compiled functions, and evaluation into a caller's memory.

use std::sync::atomic::{AtomicUsize, Ordering};

use tilewright_tensor::DType::{BF16, F16, F32};
use tilewright_tensor::{DType, Device, Isa, Pages, Tensor, compile, eval, reference};

use crate::compare::{floats, random, words};

fn read(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(F32).to_vec().unwrap()
}

fn own_cpu() -> Device {
    Device::cpu_with(1, Isa::best()).unwrap()
}

fn several_tensors_are_one_plan_where_their_inputs_are(device: &Device) {
    let roots = floats(&[1.0, 4.0, 9.0]).to(device).unwrap().sqrt();
    let (sum, highest, before) = (roots.sum(0), roots.max(0), device.plans_cached());
    eval(&[&sum, &floats(&[1.0]), &highest, &sum]).unwrap();
    assert_eq!((read(&sum), read(&highest), device.plans_cached()), (vec![6.0], vec![3.0], before + 1));
}

fn a_changed_scalar_is_never_stale(device: &Device) {
    let x = floats(&[2.0]).to(device).unwrap();
    for factor in [3.0, 0.0, -0.0, 3.0, 3.000_000_2f32] {
        for product in [&x * factor, &x * Tensor::scalar(factor)] {
            assert_eq!(read(&product)[0].to_bits(), (2.0 * factor).to_bits());
        }
    }
}

fn a_reshaped_value_needs_no_plan_but_state_is_copied(device: &Device) {
    let x = (floats(&[1.0, 2.0, 3.0, 4.0]) + 1.0).to(device).unwrap();
    let before = device.plans_cached();
    let square = x.reshape([4, 1]).reshape([2, 2]).to(device).unwrap();
    assert_eq!((read(&square), device.plans_cached()), (vec![2.0, 3.0, 4.0, 5.0], before));
    // Each shape is packed in its own way.
    for (weight, row, want) in [(square, &[1.0; 2][..], &[5.0, 9.0][..]), (x.reshape([1, 4]), &[1.0; 4], &[14.0])] {
        assert_eq!(read(&floats(row).linear(&weight.into_weight()).to(device).unwrap()), want);
    }
    let state = device.state(F32, [4]).unwrap();
    let earlier = state.reshape([2, 2]).to(device).unwrap();
    device.eval_into(&x, &state).unwrap();
    assert_eq!((read(&earlier), read(&state)), (vec![0.0; 4], read(&x)));
}

fn a_result_goes_into_the_callers_memory(device: &Device) {
    let (x, out) = (floats(&[1.0, 2.0, 3.0, 4.0]).reshape([2, 2]), device.state(F32, [2, 2]).unwrap());
    for (tensor, want) in [(x.matmul(&x), [7.0, 10.0, 15.0, 22.0]), (x.transpose(0, 1), [1.0, 3.0, 2.0, 4.0])] {
        device.eval_into(&tensor, &out).unwrap();
        assert_eq!((read(&out), read(&tensor)), (want.into(), want.into()));
    }
    for (tensor, out, want) in [
        (&x, device.state(F16, [2, 2]), "f32[2, 2] into f16[2, 2]: their element types differ"),
        (&x, device.state(F32, [5]), "f32[2, 2] into f32[5]: their sizes differ"),
        (&x, own_cpu().state(F32, [4]), "f32[2, 2] into f32[4]: the output is on another device"),
        (&x, Ok(x.clone()), "f32[2, 2] into f32[2, 2]: the output must come from `Device::state`"),
        (&(&out + 1.0), Ok(out.clone()), "f32[2, 2] into f32[2, 2]: the output is also an input"),
    ] {
        let error = device.eval_into(tensor, &out.unwrap()).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot evaluate {want}"));
    }
}

fn a_function_is_traced_once_for_each_type_and_device(device: &Device) {
    let (traces, other) = (AtomicUsize::new(0), own_cpu());
    let triple = compile(|x: &Tensor| {
        traces.fetch_add(1, Ordering::Relaxed);
        x * 3.0
    });
    for round in [1.0, 2.0] {
        for (dtype, size, device) in [(F32, 2, device), (F32, 3, device), (BF16, 2, device), (F32, 2, &other)] {
            let result = triple.call_on(device, &Tensor::full(dtype, [size], round)).unwrap();
            assert_eq!((result.dtype(), read(&result)), (dtype, vec![3.0 * round; size]));
        }
        assert_eq!(traces.load(Ordering::Relaxed), 4);
    }
}

fn a_compiled_function_updates_state(device: &Device) {
    let attend = compile(|[value, position, pool]: &[Tensor; 3]| {
        let pages = Pages { tables: words(&[0], &[1, 1]), sequences: words(&[0], &[1]), positions: position.clone() };
        (value * 0.0).paged_attention(value, value, pool, &pages, 1.0)
    });
    let pool = device.state(F32, [1, 2, 1, 4, 2]).unwrap();
    for (position, value, want) in [(0, 2.0, 2.0), (1, 6.0, 4.0)] {
        let arguments = [Tensor::full(F32, [1, 1, 2], value), words(&[position], &[1]), pool.clone()];
        assert_eq!(read(&attend.call(&arguments).unwrap()), [want; 2]);
    }
    let twice = compile(|[a, b]: &[Tensor; 2]| a + b).call(&[pool.clone(), pool]);
    assert!(twice.unwrap_err().to_string().contains("argument 0 is state"));
}

fn timing_and_asking_for_engines_leave_a_tensor_as_it_was(device: &Device) {
    let x = random(F32, &[8, 8], 1);
    let (product, want) = (x.matmul(&x).sum(..), reference(&[&x.matmul(&x).sum(..)]).unwrap());
    assert_eq!(device.engines(&[&product, &x.exp()]).unwrap().len(), 1);
    device.time(&[&product], 3).unwrap();
    assert!(device.time(&[&product], 0).is_err());
    assert_eq!(reference(&[&product]).unwrap(), want);
}

crate::on_every_device!(
    several_tensors_are_one_plan_where_their_inputs_are,
    a_changed_scalar_is_never_stale,
    a_reshaped_value_needs_no_plan_but_state_is_copied,
    a_result_goes_into_the_callers_memory,
    a_function_is_traced_once_for_each_type_and_device,
    a_compiled_function_updates_state,
    timing_and_asking_for_engines_leave_a_tensor_as_it_was,
);

#[test]
fn compiled_functions_nest_and_report_mistakes() {
    let inner = compile(|x: &Tensor| x + 1.0);
    let outer = compile(|xs: &Vec<Tensor>| Vec::from_iter(xs.iter().map(|x| inner.call(&(x * 2.0)).unwrap())));
    for count in [2, 0, 1] {
        let results = outer.call(&vec![floats(&[3.0]); count]).unwrap();
        assert_eq!(Vec::from_iter(results.iter().map(read)), vec![[7.0]; count]);
    }
    let (misfit, line) = (compile(|x: &Tensor| x + floats(&[1.0; 2])), line!());
    let error = misfit.call(&floats(&[1.0; 3])).unwrap_err().to_string();
    assert!(error.contains("cannot broadcast") && error.contains(&format!("evaluation.rs:{line}:")), "{error}");
    assert_eq!(read(&misfit.call(&floats(&[1.0])).unwrap()), [2.0; 2]);
    let peeking = compile(|x: &Tensor| {
        assert!(x.to_vec::<f32>().unwrap_err().to_string().contains("has no value"));
        x.clone()
    });
    assert_eq!(read(&peeking.call(&floats(&[5.0])).unwrap()), [5.0]);
}

#[test]
fn a_long_loop_of_distinct_graphs_keeps_few_plans() {
    let (device, x) = (own_cpu(), floats(&[1.0]));
    for step in 0..2000 {
        assert_eq!(read(&(&x + step).to(&device).unwrap()), [step as f32 + 1.0]);
    }
    assert_eq!(device.plans_cached(), 256);
}

#[test]
fn every_type_is_read_back() {
    for dtype in DType::ALL {
        let x = floats(&[0.0, 1.0, 100.0]).cast(dtype).to(&Device::cpu().unwrap()).unwrap();
        assert_eq!(reference(&[&x]).unwrap(), [[0.0, 1.0, if dtype == DType::Bool { 1.0 } else { 100.0 }]], "{dtype}");
    }
}
