//! Each engine of matmul, required by name, in each of its tiles.

use DType::{BF16, F16, F32};
use Engine::{Fma, Mma, Pipelined, Simd, Streaming, Wgmma};
use tilewright_tensor::{DType, Device, Engine, Tensor, Tiling, reference};

use crate::compare::{assert_close, floats, keeps_denormals, random, tolerance, values};

const ENGINES: [Engine; 5] = [Simd, Streaming, Fma, Mma, Wgmma];

fn on(engine: Engine) -> Tiling {
    Tiling { engine: Some(engine), tile: None }
}

/// A matrix, stored as it is or transposed.
fn matrix(dtype: DType, [rows, columns]: [usize; 2], is_transposed: bool, seed: u64) -> Tensor {
    if is_transposed {
        random(dtype, &[columns, rows], seed).transpose(0, 1)
    } else {
        random(dtype, &[rows, columns], seed)
    }
}

/// Products that require an engine. Not every device offers each.
pub fn required() -> Vec<(Engine, Tensor)> {
    let mut cases = Vec::new();
    let mut layout = 0;
    let mut add = |tiling: Tiling, (a, b), [m, n, k]: [usize; 3]| {
        layout += 1;
        let (x, weight) = (matrix(a, [m, k], layout % 2 == 1, 1), |seed| matrix(b, [k, n], layout % 4 < 2, seed));
        let product = x.matmul_with(&weight(2), tiling);
        let is_gated = layout % 5 == 0 && tiling.tile.is_none();
        cases.push((
            tiling.engine.unwrap(),
            if is_gated { product * x.matmul_with(&weight(3), tiling) } else { product + random(a, &[n], 4) },
        ));
    };
    for engine in [Simd, Fma, Mma, Wgmma] {
        for types in [(BF16, BF16), (F16, F16), (F32, BF16), (F32, F32), (F32, F16)] {
            // Aligned; ragged in every way; and deep enough to be split.
            [[72, 136, 80], [67, 29, 75], [16, 24, 1096]].into_iter().for_each(|size| add(on(engine), types, size));
        }
    }
    let tiles: [(_, &[_]); 3] = [
        (Wgmma, &[[128, 256], [128, 192], [128, 128], [64, 256], [128, 64], [64, 128], [64, 64]]),
        (Mma, &[[128, 128], [64, 128], [128, 64], [64, 64], [32, 128], [32, 64]]),
        (
            Fma,
            &[[128, 128], [128, 64], [64, 128], [64, 64], [32, 64], [64, 32], [32, 32], [16, 64], [64, 16], [16, 16]],
        ),
    ];
    for (engine, tile) in tiles.into_iter().flat_map(|(engine, tiles)| tiles.iter().map(move |&tile| (engine, tile))) {
        add(
            Tiling { engine: Some(engine), tile: Some(tile) },
            (BF16, BF16),
            [136, 264, if engine == Wgmma { 584 } else { 72 }],
        );
    }
    // An operand whose lines straddle sectors, and which enough tiles read for a copy to pay.
    add(Tiling { engine: Some(Wgmma), tile: Some([64, 256]) }, (F16, F16), [1480, 264, 264]);
    for (dtype, size) in [(F32, [1, 200, 300]), (BF16, [8, 136, 64]), (F16, [3, 33, 1200]), (BF16, [2, 64, 9])] {
        (0..4).for_each(|_| add(on(Streaming), (F32, dtype), size));
    }
    // Rows that are copied whole and element by element, with more slabs than stages and with fewer.
    for (i, columns) in [16, 32, 48, 64, 80, 96, 128, 256].into_iter().enumerate() {
        let (tiling, k) =
            (Tiling { engine: Some(Pipelined), tile: Some([64 << (i % 2), columns]) }, [456usize, 75, 24][i % 3]);
        let weight = random([F16, BF16][i / 4], &[columns + 24, k.next_multiple_of(8)], 2).slice(1, ..k);
        cases.push((Pipelined, random(weight.dtype(), &[136, k], 1).matmul_with(&weight.transpose(0, 1), tiling)));
        let weight = random(weight.dtype(), &[k, columns + 24], 2).slice(1, 0..columns + 24 - i % 3);
        cases.push((Pipelined, random(weight.dtype(), &[70, k], 1).matmul_with(&weight, tiling)));
    }
    cases
}

/// A product and its reference, unless the device says that it has no such engine or tile.
fn served(device: &Device, engine: Engine, product: &Tensor) -> Option<[Vec<f64>; 2]> {
    match device.engines(&[product]) {
        Ok(engines) => assert_eq!(engines, [engine]),
        Err(error) if ["it offers", "the CPU has no"].iter().any(|why| error.to_string().contains(why)) => return None,
        Err(error) => panic!("{product:?} on {engine:?}: {error}"),
    }
    let want = reference(&[product]).unwrap().remove(0);
    device.eval(&[product]).unwrap_or_else(|error| panic!("{product:?} on {engine:?} of {device:?}: {error}"));
    Some([values(product), want])
}

fn every_engine_matches_the_reference(device: &Device) {
    let mut ran = Vec::new();
    for (index, (engine, product)) in required().iter().enumerate() {
        if let Some([got, want]) = served(device, *engine, product) {
            assert_close(
                &format!("case {index}, {product:?} on {engine:?} of {device:?}"),
                &got,
                &want,
                tolerance(product.dtype()),
            );
            ran.push(*engine);
        }
    }
    let expected: &[_] = if device.name() == "cpu" { &[Simd] } else { &[Streaming, Fma] };
    assert!(expected.iter().all(|engine| ran.contains(engine)), "{ran:?}");
}

/// Small integers have exact products and sums, so engines must agree to the bit.
fn engines_agree_with_each_other(device: &Device) {
    let integers =
        |dtype, shape: &[usize], seed| (random(F32, shape, seed) * 200.0).round().cast(dtype).to(device).unwrap();
    let (x, weights) = (integers(F32, &[4, 4, 200], 1), integers(BF16, &[2, 72, 200], 2));
    let results = ENGINES.map(|engine| served(device, engine, &x.mixed_matmul(&weights, on(engine))));
    let want = values(&x.mixed_matmul(&weights, Tiling::default()));
    assert!(results.iter().any(Option::is_some) && results.iter().flatten().all(|[got, _]| *got == want));
}

fn extreme_values_stay_intact(device: &Device) {
    let rows = [
        [f32::INFINITY, 1.0],
        [f32::NAN, 1.0],
        [f32::MAX, -1.0],
        [1.234_567e-38, 0.0],
        [3e-42, 0.0],
        [1e30, 1.000_001],
        [1.0, 3.0],
    ];
    let columns = [[1.0, 0.3], [0.0, 1.0], [1e37, 0.0], [-f32::INFINITY, 1.0], [1e-30, 7.0]];
    let padded = |pairs: &[[f32; 2]]| {
        floats(&Vec::from_iter(pairs.iter().flat_map(|&[a, b]| [a, b, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0])))
            .reshape([pairs.len(), 8])
    };
    for (engine, dtype) in ENGINES.into_iter().flat_map(|engine| [(engine, F32), (engine, BF16)]) {
        // Each row alone, so that no other's infinity has the tile redone.
        for row in rows.into_iter().filter(|row| keeps_denormals(device) || !(0.0..1e-37).contains(&row[0])) {
            for b in [padded(&columns), padded(&columns[..3])] {
                let product =
                    padded(&[row]).matmul_with(&b.cast(dtype).to(device).unwrap().transpose(0, 1), on(engine));
                for (got, want) in
                    served(device, engine, &product).into_iter().flat_map(|[got, want]| got.into_iter().zip(want))
                {
                    // The reference does not round a product that underflows.
                    let floor = if want.abs() < 1e-37 { 1e-3 } else { 2e-7 };
                    assert_close(&format!("{row:?} by {dtype} on {engine:?} of {device:?}"), &[got], &[want], floor);
                }
            }
        }
    }
}

fn a_mixed_matmul_fills_the_callers_buffer(device: &Device) {
    let out = device.state(F32, [6, 20, 24]).unwrap();
    for depth in [1, 7, 30, 96] {
        let product =
            random(F32, &[6, 20, depth], 1).mixed_matmul(&random(BF16, &[2, 24, depth], 2), Tiling::default());
        device.eval_into(&product, &out).unwrap();
        let by_hand =
            random(F32, &[6, 20, depth], 1).reshape([2, 3, 20, 1, depth]) * random(BF16, &[2, 1, 1, 24, depth], 2);
        assert_close("mixed", &values(&out), &values(&by_hand.sum(-1)), tolerance(F32));
    }
}

fn what_cannot_be_served_is_an_error(device: &Device) {
    let x = random(F32, &[40, 40], 1);
    for tiling in [
        on(Streaming),
        Tiling { engine: None, tile: Some([7, 9]) },
        on(if device.name() == "cpu" { Fma } else { Simd }),
    ] {
        assert!(device.eval(&[&x.matmul_with(&x, tiling)]).is_err(), "{tiling:?}");
    }
}

#[test]
fn a_mixed_matmul_shows_both_shapes_when_it_refuses() {
    let huge = 1 << 24;
    for (x, weights, why) in [
        ((F32, [3, 2, 4]), (BF16, [2, 5, 4]), "not a multiple"),
        ((F32, [3, 2, 4]), (BF16, [0, 5, 4]), "not a multiple"),
        ((F32, [2, 2, 4]), (BF16, [2, 5, 3]), "last axes differ"),
        ((F32, [2, 2, 4]), (F16, [2, 5, 4]), "bf16 weights"),
        ((F32, [huge, huge / 4, 1]), (BF16, [1, huge, 1]), "too many elements"),
    ] {
        let product =
            Tensor::placeholder(x.0, x.1).mixed_matmul(&Tensor::placeholder(weights.0, weights.1), Tiling::default());
        let (message, shapes) =
            (product.check().unwrap_err().to_string(), format!("{}{:?} by {}{:?}", x.0, x.1, weights.0, weights.1));
        assert!(message.contains(&shapes) && message.contains(why), "{message}");
    }
}

crate::on_every_device!(
    every_engine_matches_the_reference,
    engines_agree_with_each_other,
    extreme_values_stay_intact,
    a_mixed_matmul_fills_the_callers_buffer,
    what_cannot_be_served_is_an_error,
);
