//! Quantised models. Integers are held as floats, and multiplied in runs short enough that every sum is exact.

use tilewright_tensor::{DType, INFER, Result, Tensor, ensure};

use super::elementwise::activate;
use super::image::convolve;
use super::linear::gemm;
use super::{Operator, along, many, one, plus};
use crate::array::{position, size};
use crate::call::{Call, dims, wide};
use crate::invalid;

/// This many products of two differences of bytes add up to less than 2²⁴.
const EXACT_DEPTH: usize = 256;
/// Far deeper products would pass what an i32 holds.
const MAX_DEPTH: usize = 1 << 24;

pub const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", 2, quantize_linear),
    one("DequantizeLinear", 2, dequantize_linear),
    one("com.microsoft.QuantizeLinear", 2, quantize_linear),
    one("com.microsoft.DequantizeLinear", 2, dequantize_linear),
    many("DynamicQuantizeLinear", 1, |c| Ok(dynamic(&c[0]).into())),
    one("MatMulInteger", 2, |c| exact_product(&rows_less(c, 0, 2), &weights_less(c, 1, 3)?)),
    one("tilewright.MatMulIntegerAsFloat", 2, |c| float_product(c, (&c[0], c.optional(2)), [1, 3])),
    one("QLinearMatMul", 8, |c| {
        let sums = exact_product(&rows_less(c, 0, 2), &weights_less(c, 3, 5)?)?;
        Ok(rounded(&(sums * (by_row(&wide(&c[1])) * &c[4] / &c[6])), &c[7]))
    }),
    one("ConvInteger", 2, |c| convolution(c, [0, 2], [1, 3], DType::I32)),
    one("tilewright.ConvIntegerAsFloat", 2, |c| convolution(c, [0, 2], [1, 3], DType::F32)),
    one("QLinearConv", 8, |c| {
        let each = |x: &Tensor| along(x, 1, c[0].rank());
        let sums = plus(convolution(c, [0, 2], [3, 5], DType::F32)?, c.optional(8).map(each).as_ref());
        Ok(rounded(&(sums * (&c[1] * each(&c[4]) / &c[6])), &c[7]))
    }),
    one("com.microsoft.MatMulIntegerToFloat", 4, |c| {
        let y = float_product(c, (&c[0], c.optional(4)), [1, 5])? * (by_row(&c[2]) * &c[3]);
        Ok(plus(y, c.optional(6)).cast(c[2].dtype()))
    }),
    one("com.microsoft.DynamicQuantizeMatMul", 3, |c| {
        let [codes, scale, zero] = dynamic(&c[0]);
        Ok(plus(float_product(c, (&codes, Some(&zero)), [1, 3])? * (scale * &c[2]), c.optional(4)))
    }),
    one("com.microsoft.QGemm", 6, |c| {
        let zero = if c.flag("transB") { by_row(&c[5]) } else { c[5].clone() };
        let weights = c.weight(&[3, 5], || Ok(less(&c[3], Some(&zero)).cast(DType::BF16)))?;
        let bias = c.optional(6).map(|bias| wide(bias) * c.float("alpha", 1.0));
        let y = gemm(c, &rows_less(c, 0, 2), &weights, bias.as_ref()) * (&c[1] * &c[4]);
        Ok(if c.optional(7).is_some() { requantized(c, &y, 7)? } else { y })
    }),
    one("com.microsoft.QLinearAdd", 2, |c| requantized(c, &(real(c, 0)? + real(c, 3)?), 6)),
    one("com.microsoft.QLinearMul", 2, |c| requantized(c, &(real(c, 0)? * real(c, 3)?), 6)),
    one("com.microsoft.QLinearSigmoid", 2, |c| requantized(c, &real(c, 0)?.sigmoid(), 3)),
    one("com.microsoft.QLinearLeakyRelu", 2, |c| {
        requantized(c, &activate("LeakyRelu", &real(c, 0)?, &mut |name| c.float_list(name).first().copied())?, 3)
    }),
    one("com.microsoft.QLinearGlobalAveragePool", 2, |c| {
        requantized(c, &super::image::over_image(&real(c, 0)?, |x| x.mean(-1))?, 3)
    })
    .refusing(|node| node.flag("channels_last").then_some("channels last")),
    one("com.microsoft.QLinearConcat", 5, |c| {
        let parts = (2..c.inputs.len()).step_by(3).map(|index| real(c, index)).collect::<Result<Vec<_>>>()?;
        requantized(c, &Tensor::concat(&parts, c.int("axis", 0) as isize), 0)
    }),
    one("com.microsoft.MatMulNBits", 3, few_bits).refusing(|node| match node.int("bits", 4) {
        2 | 4 | 8 => node.input(4).map(|_| "group indices"),
        _ => Some("other than 2, 4 or 8 bits"),
    }),
    one("com.microsoft.GatherBlockQuantized", 3, gather_blocks)
        .refusing(|node| (node.int("gather_axis", 0) != 0).then_some("another axis than the first")),
    one("Pack", 1, pack),
    one("Unpack", 2, unpack).reading(&[1]),
];

/// Codes less their zero point, as f32.
fn less(codes: &Tensor, zero: Option<&Tensor>) -> Tensor {
    zero.map_or(wide(codes), |zero| wide(codes) - wide(zero))
}

/// The nearest codes of the zero point's type.
fn rounded(steps: &Tensor, zero: &Tensor) -> Tensor {
    (wide(steps).round() + wide(zero)).cast(zero.dtype())
}

/// The values of three inputs: codes, a scale and perhaps a zero point.
fn real(c: &Call, first: usize) -> Result<Tensor> {
    let (codes, scale) = c.optional(first).zip(c.optional(first + 1)).ok_or_else(|| invalid!("an input is missing"))?;
    Ok(less(codes, c.optional(first + 2)) * scale)
}

/// The codes for the scale at this input, and the zero point after it.
fn requantized(c: &Call, x: &Tensor, scale: usize) -> Result<Tensor> {
    let zero = c.optional(scale + 1).cloned().unwrap_or(Tensor::zeros(c[0].dtype(), []));
    Ok(rounded(&(x / c.optional(scale).ok_or_else(|| invalid!("its output has no scale"))?), &zero))
}

/// A scale or a zero point for a whole tensor, for each entry along an axis, or for blocks of those.
fn spread(c: &Call, parameter: &Tensor) -> Result<Tensor> {
    Ok(match size(c.int("block_size", 0))? {
        _ if parameter.count() == 1 => parameter.reshape([]),
        0 => along(parameter, c.axis(1)?, c[0].rank()),
        block => parameter.repeat(c.axis(1)? as isize, block).slice(c.axis(1)? as isize, ..c[0].shape()[c.axis(1)?]),
    })
}

fn quantize_linear(c: &Call) -> Result<Tensor> {
    let absent = Tensor::zeros(c.dtype("output_dtype")?.unwrap_or(DType::U8), []);
    let precision = c.dtype("precision")?.unwrap_or(c[1].dtype());
    let steps = c[0].cast(precision) / spread(c, &c[1])?.cast(precision);
    Ok(rounded(&steps, &spread(c, c.optional(2).unwrap_or(&absent))?))
}

fn dequantize_linear(c: &Call) -> Result<Tensor> {
    let zero = c.optional(2).map(|zero| spread(c, zero)).transpose()?;
    Ok((less(&c[0], zero.as_ref()) * spread(c, &c[1])?).cast(c.dtype("output_dtype")?.unwrap_or(c[1].dtype())))
}

/// The u8 codes, scale and zero point that cover a tensor's values and zero.
fn dynamic(x: &Tensor) -> [Tensor; 3] {
    let (low, high) = (x.min(..).minimum(0), x.max(..).maximum(0));
    let scale = high.equals(&low).select(1, (&high - &low) / 255.0);
    let zero = (-low / &scale).round().cast(DType::U8);
    [rounded(&(x / &scale), &zero), scale, zero]
}

/// A parameter for a whole matrix, or for each of its rows.
fn by_row(parameter: &Tensor) -> Tensor {
    match parameter.rank() {
        _ if parameter.count() == 1 => parameter.reshape([]),
        1 => parameter.unsqueeze(1),
        _ => parameter.clone(),
    }
}

fn rows_less(c: &Call, codes: usize, zero: usize) -> Tensor {
    less(&c[codes], c.optional(zero).map(by_row).as_ref())
}

/// As bf16, which holds every difference of two bytes.
fn weights_less(c: &Call, codes: usize, zero: usize) -> Result<Tensor> {
    c.weight(&[codes, zero], || Ok(less(&c[codes], c.optional(zero)).cast(DType::BF16)))
}

/// The product of codes and the weights at these inputs, each less its zero point, as far as f32 holds it.
fn float_product(
    c: &Call,
    (codes, zero): (&Tensor, Option<&Tensor>),
    [weight, weight_zero]: [usize; 2],
) -> Result<Tensor> {
    let (weights, zero) = (weights_less(c, weight, weight_zero)?, zero.map(by_row));
    if codes.dtype() == DType::U8 && weights.rank() == 2 && weights.count() > 0 && c.are_fixed(&[weight, weight_zero]) {
        let end = |end: Tensor| end.cast(DType::F32).to(&c.context.host)?.item::<f32>();
        let [low, high] = c.range.get_or_init(|| Ok([end(weights.min(..))?, end(weights.max(..))?])).clone()?;
        if low >= -128.0 && high <= 127.0 {
            let zero = zero.unwrap_or_else(|| Tensor::zeros(DType::U8, []));
            return Ok(codes.matmul_of_bytes(&zero, &weights, low >= -64.0 && high <= 64.0));
        }
    }
    Ok(less(codes, zero.as_ref()).matmul_of_whole_numbers(&weights))
}

/// The i32 product, as the sum of those over runs of the depth.
fn exact_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.matmul(b).check()?;
    let (depth, axis) = (a.shape()[a.rank() - 1], if b.rank() == 1 { 0 } else { -2 });
    ensure!(depth <= MAX_DEPTH, "it takes a depth of up to {MAX_DEPTH}, not {depth}");
    let part = |start: usize| {
        let run = start..depth.min(start + EXACT_DEPTH);
        a.slice(-1, run.clone()).matmul_of_whole_numbers(&b.slice(axis, run)).cast(DType::I32)
    };
    Ok((EXACT_DEPTH..depth).step_by(EXACT_DEPTH).fold(part(0), |sum, start| sum + part(start)))
}

/// The convolution of the codes at these inputs, each less its zero point. In i32 it is exact, and in f32 it is fast.
fn convolution(c: &Call, [x, x_zero]: [usize; 2], [w, w_zero]: [usize; 2], dtype: DType) -> Result<Tensor> {
    let zero = c.optional(w_zero).map(|zero| along(zero, 0, c[w].rank()));
    let weights = c.weight(&[w, w_zero], || Ok(less(&c[w], zero.as_ref()).cast(dtype)))?;
    Ok(convolve(c, &less(&c[x], c.optional(x_zero)).cast(dtype), &weights, None)?.round())
}

/// The numbers of `bits` each in the bytes along the last axis, lowest first.
fn unpacked(bytes: &Tensor, bits: usize) -> Tensor {
    let shifts = (Tensor::arange(8 / bits) * bits).cast(DType::U8);
    ((bytes.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten(-2, -1)
}

/// `[..., blocks * block]` codes as floats, with a scale and a zero point for each block.
fn from_blocks(codes: &Tensor, block: usize, scales: &Tensor, zeros: &Tensor) -> Tensor {
    (wide(codes) - wide(zeros).repeat(-1, block)) * scales.repeat(-1, block)
}

fn few_bits(c: &Call) -> Result<Tensor> {
    let (depth, columns, block, bits) = (c.count("K")?, c.count("N")?, c.count("block_size")?, c.count_or("bits", 4)?);
    let rows = |x: &Tensor| x.reshape([columns, INFER]);
    let zeros = || match c.optional(3) {
        Some(zeros) if zeros.dtype() == DType::U8 => unpacked(&rows(zeros), bits).slice(1, ..depth.div_ceil(block)),
        Some(zeros) => rows(zeros),
        None => rows(&c[2]).full_like(1 << (bits - 1)),
    };
    // This level allows activations of 8 bits, which is what products with packed weights use.
    let stays_packed = c.int("accuracy_level", 0) == 4 && bits > 2 && block % 32 == 0 && depth % block == 0;
    let weights = if stays_packed && c.are_fixed(&[1, 2, 3]) {
        let pack = || Ok(Tensor::from_affine(&rows(&c[1]), &rows(&c[2]), &(-wide(&zeros()) * rows(&c[2])), bits));
        c.prepared.get_or_init(pack).clone()?
    } else {
        let all = || from_blocks(&unpacked(&rows(&c[1]), bits), block, &rows(&c[2]), &zeros());
        c.weight(&[1, 2, 3], || Ok(all().slice(1, ..depth).cast(c[2].dtype())))?
    };
    Ok(plus(c[0].linear(&weights), c.optional(5)).cast(c[0].dtype()))
}

/// Only the rows that are asked for are widened.
fn gather_blocks(c: &Call) -> Result<Tensor> {
    let ([_, width], [_, blocks], block) = (dims(&c[0])?, dims(&c[2])?, c.count_or("block_size", 128)?);
    ensure!(position(c.int("quantize_axis", 1), 2)? == 1, "only blocks along the last axis are supported");
    // Bytes hold several codes each, unless the file stored them as 4-bit integers.
    let bits = c.count_or("bits", 4)?;
    ensure!([2, 4, 8].contains(&bits), "{bits} bits are not supported");
    let is_packed = !c.flag("was_nibbles");
    let codes = |x: &Tensor| if is_packed { unpacked(&x.take(&c[1]), bits) } else { x.take(&c[1]) };
    let (scales, width) = (c[2].take(&c[1]), if is_packed { width * 8 / bits } else { width });
    let absent = scales.full_like(if is_packed { 1 << (bits - 1) } else { 0 });
    let zeros = c.optional(3).map_or(absent, |zeros| codes(zeros).slice(-1, ..blocks));
    let padded = codes(&c[0]).pad(-1, [0, blocks.saturating_mul(block).saturating_sub(width)], 0);
    Ok(from_blocks(&padded, block, &scales, &zeros).slice(-1, ..width).cast(c[2].dtype()))
}

/// How codes are packed: as groups of digits, each group a number of `bits`.
struct Packing {
    radix: u64,
    /// The value of each digit of a group.
    places: Tensor,
    bits: usize,
}

fn packing(c: &Call) -> Result<Packing> {
    let (radix, digits) = match c.maybe_int("bits") {
        Some(bits) => (1 << bits.clamp(0, 9), 1),
        None => (c.count("radix")? as u64, c.count("group_size")? as u32),
    };
    let limit = radix.checked_pow(digits).filter(|&limit| (2..=256).contains(&radix) && limit < 1 << 63);
    let limit = limit.ok_or_else(|| invalid!("groups of {digits} codes below {radix} cannot be packed"))?;
    let places = Tensor::from(Vec::from_iter((0..digits).map(|digit| radix.pow(digit))));
    Ok(Packing { radix, places, bits: (limit - 1).ilog2() as usize + 1 })
}

/// The last axis in runs of `len`, of which the last is filled with zeros.
fn runs(x: &Tensor, len: usize) -> Tensor {
    let count = x.shape().last().copied().unwrap_or(0);
    x.pad(-1, [0, count.next_multiple_of(len) - count], 0).unflatten(-1, [count.div_ceil(len), len])
}

/// The same stream of bits along the last axis, as u64 of another width.
fn regrouped(x: &Tensor, from: usize, to: usize) -> Tensor {
    let bits = (x.cast(DType::U64).unsqueeze(-1) >> Tensor::arange(from)) & 1;
    (runs(&bits.flatten(-2, -1), to) << Tensor::arange(to)).sum(-1)
}

fn pack(c: &Call) -> Result<Tensor> {
    let (Packing { places, bits, .. }, axis) = (packing(c)?, c.axis(-1)? as isize);
    let dtype = c.dtype("output_type")?.unwrap_or(DType::U8);
    let groups = (runs(&c[0].move_axis(axis, -1), places.count()) * places).sum(-1);
    Ok(regrouped(&groups, bits, 8 * dtype.size()).cast(dtype).move_axis(-1, axis))
}

fn unpack(c: &Call) -> Result<Tensor> {
    let (Packing { radix, places, bits }, axis) = (packing(c)?, c.axis(-1)? as isize);
    let groups = regrouped(&c[0].move_axis(axis, -1), 8 * c[0].dtype().size(), bits);
    let codes = (groups.unsqueeze(-1).floor_div(places) % radix).flatten(-2, -1);
    Ok(codes.slice(-1, ..size(c.scalar(1)?.unwrap_or(0))?).cast(DType::U8).move_axis(-1, axis))
}
