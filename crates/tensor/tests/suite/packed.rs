//! Quantised weights.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tilewright_tensor::{DType, Device, Format, Tensor, load_npz, plan, reference};

use crate::compare::{Group, assert_close, check, error, random, values};

crate::on_every_device!(
    products_match_the_reference,
    products_fuse_and_keep_what_is_not_finite,
    lookups_decode_as_the_reference_does,
    experts_are_chosen_for_each_row,
);

/// The error of rounding uniform activations to bytes, with room for a few samples.
const ROUNDING: f64 = 8e-3;

pub const GROUPS: &[Group] = &[products, layers];

/// Every format, with one row, a few and many.
fn products(_: &Device) -> Vec<Tensor> {
    let shapes = [[1, 40, 3], [3, 33, 1], [1, 300, 1], [21, 70, 1], [7, 9, 4], [2, 8, 9]];
    let cases = formats().zip(0..).flat_map(|(format, seed)| {
        [0, 3].map(|more| {
            let [m, n, blocks] = shapes[(seed as usize + more) % shapes.len()];
            let depth = blocks * format.block()[0].max(96);
            let depth = depth.next_multiple_of(format.block()[0]);
            random(DType::F32, &[m, depth], seed).linear(&Tensor::random_packed(format, [n, depth], 1.0, seed))
        })
    });
    cases.collect()
}

/// A norm, two formats in one step, a gate and a residual.
fn layers(_: &Device) -> Vec<Tensor> {
    let weight = |format, n, seed| Tensor::random_packed(format, [n, 256], 0.1, seed);
    let layer = |m| {
        let x = random(DType::F32, &[m, 256], 1);
        let h = x.rms_norm(random(DType::BF16, &[256], 2).into_weight(), 1e-5);
        let gated = h.linear(&weight(Format::Q4K, 64, 3)) * h.linear(&weight(Format::Q6K, 64, 4)).abs();
        Tensor::concat(&[gated, h.matmul(&weight(Format::Q8_0, 256, 5).transpose(0, 1)) + x], -1)
    };
    [1, 4, 35, 130].map(layer).into()
}

fn products_match_the_reference(device: &Device) {
    check(device, products, |what, _, got, want| assert_close(what, got, want, ROUNDING));
}

fn products_fuse_and_keep_what_is_not_finite(device: &Device) {
    check(device, layers, |what, _, got, want| assert_close(what, got, want, 2.0 * ROUNDING));
    assert_eq!(plan(&[&layers(device)[0]]).unwrap().steps.len(), 2);
    let weight = Tensor::random_packed(Format::Q5_1, [8, 64], 1.0, 1);
    for rows in [1, 6] {
        let odd = Tensor::from([[f32::NAN], [f32::INFINITY], [0.0], [1e-42]]).tile(0, rows);
        let x = Tensor::arange(64).equals(40).select(odd, 0.0).to(device).unwrap();
        let sizes = x.linear(&weight).abs().to(device).unwrap().to_vec::<f32>().unwrap();
        for (index, size) in sizes.into_iter().enumerate() {
            assert!(if index % 32 < 16 { !size.is_finite() } else { size < 1e-30 }, "{index}: {size} on {device:?}");
        }
    }
}

fn formats() -> impl Iterator<Item = Format> {
    let affine = [(4, 64, DType::BF16), (8, 32, DType::F16), (4, 256, DType::F32)];
    Format::BLOCKS.into_iter().chain(affine.map(|(bits, group, dtype)| Format::Affine { bits, group, dtype }))
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

fn lookups_decode_as_the_reference_does(device: &Device) {
    for format in formats() {
        let table = Tensor::random_packed(format, [40, 256], 1.0, 1);
        let (all, taken) = (floats(&table), table.take(&Tensor::from([33, -1, 40, 2])).to(device).unwrap());
        let row = |row: usize| &all[256 * row..][..256];
        assert_eq!(floats(&taken), [row(33), row(39), &[0.0; 256], row(2)].concat(), "{format} on {device:?}");
    }
}

fn experts_are_chosen_for_each_row(device: &Device) {
    let dense = random(DType::BF16, &[5, 40, 256], 1).into_weight();
    let choices = Tensor::from([[4, 0], [-2, 5], [1, 1]]);
    for (experts, tolerance) in [(dense.clone(), 2e-6), (dense.quantize(Format::Q4K), ROUNDING)] {
        for x in [random(DType::F32, &[3, 1, 256], 2), random(DType::F32, &[3, 2, 256], 3)] {
            let want = (experts.unpack().take(&choices) * x.unsqueeze(-2)).sum(-1);
            let got = x.linear_experts(&experts, &choices).to(device).unwrap();
            assert_eq!(got.shape(), [3, 2, 40]);
            assert_close(&format!("{experts:?} on {device:?}"), &values(&got), &values(&want), tolerance);
        }
    }
}

#[test]
fn quantising_loses_what_its_bits_explain() {
    let source = Tensor::normal([2, 33, 512], 1);
    for format in formats() {
        // The error of the best evenly spaced levels on normal values is a little below this.
        let layout = format.layout().unwrap();
        let bound = if layout.group > 64 { 1.75 } else { 1.55 } / f64::from(1 << layout.bits);
        let got = values(&source.quantize(format));
        assert_close(&format.to_string(), &got, &values(&source), bound);
        for constant in [0.0, -3.0] {
            let got = values(&Tensor::full(DType::F32, [1, 256], constant).quantize(format));
            assert_close(&format!("{constant} in {format}"), &got, &[constant; 256], 4e-3);
        }
    }
}

#[test]
fn random_weights_have_their_deviation() {
    for format in formats() {
        let weight = Tensor::random_packed(format, [64, 256], 0.02, 3);
        let [mean, square] = [weight.mean(..), (&weight * &weight).mean(..)].map(|x| x.item::<f32>().unwrap());
        assert!(mean.abs() < 1e-3 && (0.017..0.023).contains(&square.sqrt()), "{format}: {mean}, {}", square.sqrt());
    }
}

#[test]
fn rows_and_weights_stay_packed() {
    for format in formats() {
        let weight = Tensor::random_packed(format, [2, 70, 256], 1.0, 5).into_weight();
        let rows = [69, 0, 31, 32, 32];
        let plain = weight.unpack();
        let pairs =
            [(weight.take_rows(&rows), plain.take_rows(&rows)), (weight.slice(1, 3..40), plain.slice(1, 3..40))];
        for (part, want) in pairs {
            assert_eq!((part.format(), want.format()), (Some(format), None));
            assert_eq!(floats(&part), floats(&want), "{format}");
        }
    }
}

#[test]
fn affine_codes_are_read_lowest_bits_first() {
    for (bits, group, dtype) in [(4, 64, DType::BF16), (8, 32, DType::F16), (4, 96, DType::F32), (8, 512, DType::F32)] {
        let codes = Tensor::integers(0..u32::MAX, [35, 2 * group * bits / 32], 1);
        let [scales, biases] = [2, 3].map(|seed| random(dtype, &[35, 2], seed));
        let levels = (codes.unsqueeze(-1) >> (Tensor::arange(32 / bits) * bits)) & ((1 << bits) - 1);
        let want = levels.cast(DType::F32).reshape([35, 2, group]) * scales.unsqueeze(-1) + biases.unsqueeze(-1);
        let weight = Tensor::from_affine(&codes, &scales, &biases, bits);
        assert_eq!((weight.shape(), floats(&weight)), (&[35, 2 * group][..], floats(&want)));
    }
}

#[test]
fn mistakes_are_named() {
    let (x, blocks) = (Tensor::uniform([2, 64], 1), Arc::new(vec![0u8; 36]));
    let cases = [
        (x.quantize(Format::Q4K), "whole blocks of 256"),
        (x.cast(DType::I32).quantize(Format::Q8_0), "only floats"),
        ((&x / 0.0).quantize(Format::Q8_0), "cannot hold"),
        ((&x * 1e30).quantize(Format::Q4_1), "cannot hold"),
        (x.quantize(Format::Affine { bits: 3, group: 64, dtype: DType::F16 }), "4 or 8 bits"),
        (x.quantize(Format::Q8_0).take_rows(&[2]), "no row 2"),
        (Tensor::from_blocks(blocks.clone(), Format::Q4_0, [3, 32]), "takes 54 bytes, not 36"),
        (Tensor::from_blocks(blocks, Format::Q4_0, [64]), "takes matrices"),
        (Tensor::from_affine(&x.cast(DType::U8), &x, &x, 8), "multiples of 32"),
        (Tensor::from_affine(&x, &x, &x, 4), "do not go with"),
        (x.linear_experts(&x, &Tensor::from([0])), "experts"),
    ];
    for (tensor, why) in cases {
        assert!(error(tensor.clone()).contains(why), "{}", error(tensor));
    }
    assert!("q9_9".parse::<Format>().unwrap_err().to_string().contains("q4_k"));
}

#[test]
#[ignore = "needs Python with gguf"]
fn blocks_decode_as_the_gguf_package_does() {
    let folder = tempfile::tempdir().unwrap();
    let (script, path) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/blocks.py"), folder.path().join("b.npz"));
    let mut python = Command::new("python3");
    assert!(python.arg(script).arg(&path).args(Format::BLOCKS.map(|f| f.to_string())).status().unwrap().success());
    let arrays = load_npz(path).unwrap();
    for format in Format::BLOCKS {
        let (blocks, want) = (&arrays[&format!("{format}.blocks")], &arrays[&format!("{format}.values")]);
        let weight = Tensor::from_blocks(Arc::new(blocks.to_vec::<u8>().unwrap()), format, want.shape());
        assert_eq!(floats(&weight), floats(want), "{format}");
        // The reference decodes for itself in a product.
        let product = reference(&[&Tensor::eye(DType::F32, want.shape()[1]).linear(&weight).transpose(0, 1)]).unwrap();
        assert_eq!(Vec::from_iter(product[0].iter().map(|&value| value as f32)), floats(want), "{format}");
    }
}
