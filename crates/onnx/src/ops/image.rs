//! Convolution, pooling and resizing.

use tilewright_tensor::{Coordinates, DType, Filter, Padding, Resize, Result, Rounding, Tensor, Window, ensure};

use super::Class::{Move, Product};
use super::elementwise::activate;
use super::shape::positions;
use super::{Operator, along, many, one, plus};
use crate::array::{size, sizes};
use crate::call::{Call, dims, wide};
use crate::invalid;

pub const OPERATORS: &[Operator] = &[
    one("Conv", 2, |c| convolve(c, &c[0], &c[1], c.optional(2))).is(Product),
    one("ConvTranspose", 2, transposed).is(Product),
    one("com.microsoft.FusedConv", 2, |c| {
        let y = plus(convolve(c, &c[0], &c[1], c.optional(2))?, c.optional(3));
        let parameter = &mut |name: &str| c.float_list("activation_params").get(usize::from(name == "beta")).copied();
        c.texts("activation").first().map_or(Ok(y.clone()), |name| activate(name, &y, parameter))
    })
    .is(Product),
    many("CausalConvWithState", 2, causal),
    many("MaxPool", 1, max_pool).is(Move),
    one("AveragePool", 1, |c| Ok(c[0].avg_pool(&taps(c)?, &window(c)?, c.flag("count_include_pad")))).is(Move),
    one("LpPool", 1, |c| Ok(c[0].lp_pool(&taps(c)?, &window(c)?, c.int("p", 2) as f64))),
    one("GlobalAveragePool", 1, |c| over_image(&c[0], |x| x.mean(-1))).is(Move),
    one("GlobalMaxPool", 1, |c| over_image(&c[0], |x| x.max(-1))).is(Move),
    one("GlobalLpPool", 1, |c| {
        let p = c.int("p", 2) as f64;
        over_image(&c[0], |x| {
            // Scaled by the largest, so that the powers neither overflow nor vanish.
            let top = wide(x).abs().max(-1);
            let scale = (top.gt(0) & top.is_finite()).select(&top, 1);
            ((wide(x).abs() / scale.unsqueeze(-1)).pow(p).sum(-1).pow(p.recip()) * scale).cast(x.dtype())
        })
    }),
    one("MaxUnpool", 2, unpool).reading(&[2]),
    one("Col2Im", 3, from_columns).reading(&[1, 2]),
    one("Resize", 1, resize).is(Move).reading(&[1, 2, 3]),
    one("Upsample", 1, resize).is(Move).reading(&[1]),
];

fn list(c: &Call, name: &str) -> Result<Vec<usize>> {
    sizes(c.list(name).unwrap_or_default())
}

fn taps(c: &Call) -> Result<Vec<usize>> {
    list(c, "kernel_shape")
}

fn window(c: &Call) -> Result<Window> {
    let pads = list(c, "pads")?;
    ensure!(pads.len() % 2 == 0, "its pads {pads:?} are not in pairs");
    let padding = match c.choice("auto_pad", &["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])? {
        "NOTSET" => Padding::Explicit(pads.iter().zip(&pads[pads.len() / 2..]).map(|(&a, &b)| [a, b]).collect()),
        "SAME_UPPER" => Padding::SameUpper,
        "SAME_LOWER" => Padding::SameLower,
        _ => Padding::default(),
    };
    Ok(Window { stride: list(c, "strides")?, dilation: list(c, "dilations")?, padding, ceil: c.flag("ceil_mode") })
}

/// A window's stride, dilation and explicit padding along one axis.
pub fn steps(c: &Call, axis: usize, axes: usize) -> Result<[usize; 4]> {
    let nth =
        |name, index: usize, default| c.list(name).and_then(|list| list.get(index)).map_or(Ok(default), |&n| size(n));
    let all =
        [nth("strides", axis, 1)?, nth("dilations", axis, 1)?, nth("pads", axis, 0)?, nth("pads", axis + axes, 0)?];
    ensure!(all[0] > 0 && all.iter().all(|&n| n < 1 << 15), "its strides, dilations or pads are 0 or too large");
    Ok(all)
}

pub fn convolve(c: &Call, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Ok(x.conv(weight, bias, c.count_or("group", 1)?, &window(c)?))
}

fn transposed(c: &Call) -> Result<Tensor> {
    let (x, weight, mut window, mut more) = (&c[0], &c[1], window(c)?, list(c, "output_padding")?);
    let (wanted, axes) = (list(c, "output_shape")?, x.rank().saturating_sub(2));
    if wanted.len() >= axes.max(1) && weight.rank() == x.rank() {
        let mut pads = Vec::new();
        more.resize(axes, 0);
        for (axis, &wanted) in wanted[wanted.len() - axes..].iter().enumerate() {
            let ([stride, dilation, ..], [inputs, taps]) =
                (steps(c, axis, axes)?, [x, weight].map(|t| t.shape()[axis + 2]));
            let full = stride * inputs.saturating_sub(1) + more[axis] + dilation * taps.saturating_sub(1) + 1;
            let cut = full.saturating_sub(wanted);
            more[axis] += wanted.saturating_sub(full);
            pads.push(if window.padding == Padding::SameUpper {
                [cut / 2, cut.div_ceil(2)]
            } else {
                [cut.div_ceil(2), cut / 2]
            });
        }
        window.padding = Padding::Explicit(pads);
    }
    Ok(x.conv_transpose(weight, c.optional(2), c.count_or("group", 1)?, &window, &more))
}

fn causal(c: &Call) -> Result<Vec<Tensor>> {
    let ([batch, channels, length], [.., taps], dilation) =
        (dims(&c[0])?, dims::<3>(&c[1])?, c.count_or("dilation", 1)?);
    let history = taps.saturating_sub(1).saturating_mul(dilation);
    let past = c.optional(3).cloned().unwrap_or(Tensor::zeros(c[0].dtype(), [batch, channels, history]));
    let (all, window) = (Tensor::concat(&[&past, &c[0]], 2), Window { dilation: vec![dilation], ..Window::default() });
    let y = if length == 0 { c[0].clone() } else { all.conv(&c[1], c.optional(2), channels, &window) };
    Ok(vec![
        if c.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { y.silu() },
        all.slice(2, length..),
    ])
}

fn max_pool(c: &Call) -> Result<Vec<Tensor>> {
    let (x, taps, window) = (&c[0], taps(c)?, window(c)?);
    let y = x.max_pool(&taps, &window);
    if y.check().is_err() || !c.has_output(1) {
        return Ok(vec![y]);
    }
    let (mut within, (planes, image)) = (x.max_pool_indices(&taps, &window), x.shape().split_at(2));
    if c.flag("storage_order") {
        let mut rest = std::mem::replace(&mut within, Tensor::zeros(DType::I64, []));
        for &size in image.iter().rev() {
            (within, rest) = (within * size + &rest % size, rest.floor_div(size));
        }
    }
    let starts = Tensor::arange(planes[0] * planes[1]).cast(DType::I64) * image.iter().product::<usize>();
    Ok(vec![y, within + starts.reshape([planes, &vec![1; image.len()]].concat())])
}

/// A fold of each channel's whole image, which is the last axis of what `fold` sees.
pub fn over_image(x: &Tensor, fold: impl Fn(&Tensor) -> Tensor) -> Result<Tensor> {
    x.check()?;
    ensure!(x.rank() >= 2, "it needs [batch, channels, ...], and got {x:?}");
    let (planes, image) = x.shape().split_at(2);
    Ok(fold(&x.reshape([planes[0], planes[1], image.iter().product()]))
        .reshape([planes, &vec![1; image.len()]].concat()))
}

fn unpool(c: &Call) -> Result<Tensor> {
    let (x, taps) = (&c[0], taps(c)?);
    ensure!(x.rank() == taps.len() + 2, "a window of {taps:?} does not fit {x:?}");
    let mut shape = x.shape().to_vec();
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        let [stride, _, before, after] = steps(c, axis, taps.len())?;
        *size = (size.saturating_sub(1) * stride + taps[axis]).saturating_sub(before + after);
    }
    let zeros = Tensor::zeros(x.dtype(), c.setting("output_shape", 2)?.map_or(Ok(shape), |shape| sizes(&shape))?);
    let flat = |x: &Tensor| x.reshape([x.count()]);
    Ok(flat(&zeros).scatter(0, &flat(&c[1]), flat(x)).reshape(zeros.shape()))
}

/// `[taps, windows]`: the i32 coordinate along one axis of each tap of each window.
pub fn coordinates(c: &Call, image: &[usize], taps: &[usize], axis: usize) -> Result<Tensor> {
    let rank = image.len();
    let mut shape = taps.to_vec();
    for at in 0..rank {
        let [stride, dilation, before, after] = steps(c, at, rank)?;
        let room = (image[at] + before + after).checked_sub(dilation * taps[at].saturating_sub(1) + 1);
        shape.push(room.ok_or_else(|| invalid!("a window of {taps:?} does not fit {image:?}"))? / stride + 1);
    }
    let ([stride, dilation, before, _], index) =
        (steps(c, axis, rank)?, |at: usize| along(&Tensor::arange(shape[at]), at, 2 * rank));
    let all = ((index(axis) * dilation + index(rank + axis) * stride).cast(DType::I32) - before).broadcast(&shape);
    Ok(all.flatten(rank as isize, -1).flatten(0, rank as isize - 1))
}

fn from_columns(c: &Call) -> Result<Tensor> {
    let ([batch, ..], image, taps) = (dims::<3>(&c[0])?, sizes(&c.ints(1)?)?, sizes(&c.ints(2)?)?);
    ensure!(image.len() == taps.len() && !image.is_empty(), "a block of {taps:?} does not fit {image:?}");
    let axes = (0..image.len()).map(|axis| coordinates(c, &image, &taps, axis)).collect::<Result<Vec<_>>>()?;
    // What is before the image must not count from its end.
    let tuples = Tensor::stack(&axes, -1);
    let flat = super::flat_index(&tuples.lt(0).select(i32::MAX, &tuples), &image)?;
    let updates = c[0].reshape([batch, tilewright_tensor::INFER, flat.count()]);
    let zeros = Tensor::zeros(c[0].dtype(), [&[batch, dims::<3>(&updates)?[1]], &image[..]].concat());
    Ok(zeros.flatten(2, -1).scatter_add(2, &flat.reshape([1, 1, flat.count()]), updates).reshape(zeros.shape()))
}

fn resize_options(c: &Call, regions: Vec<[f64; 2]>) -> Result<Resize> {
    let is_old = c.opset < 11 || c.op.name == "Upsample";
    let rounding = match c.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])? {
        _ if is_old => Rounding::Floor,
        "round_prefer_floor" => Rounding::HalfDown,
        "round_prefer_ceil" => Rounding::HalfUp,
        "floor" => Rounding::Floor,
        _ => Rounding::Ceil,
    };
    let filter = match c.choice("mode", &["nearest", "linear", "bilinear", "cubic"])? {
        "nearest" => Filter::Nearest(rounding),
        "cubic" => Filter::Cubic(c.float("cubic_coeff_a", -0.75).into()),
        _ => Filter::Linear,
    };
    let mut modes = vec![
        ("half_pixel", Coordinates::HalfPixel),
        ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
        ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
        ("tf_half_pixel_for_nn", Coordinates::HalfPixelUnshifted),
        ("align_corners", Coordinates::AlignCorners),
        ("asymmetric", Coordinates::Asymmetric),
        ("tf_crop_and_resize", Coordinates::Crop { regions, fill: c.float("extrapolation_value", 0.0).into() }),
    ];
    let names = Vec::from_iter(modes.iter().map(|mode| mode.0));
    let chosen = if is_old { "asymmetric" } else { c.choice("coordinate_transformation_mode", &names)? };
    modes.retain(|mode| mode.0 == chosen);
    let (antialias, exclude_outside) = (c.flag("antialias"), c.flag("exclude_outside"));
    Ok(Resize { filter, coordinates: modes.remove(0).1, scales: Vec::new(), antialias, exclude_outside })
}

fn resize(c: &Call) -> Result<Tensor> {
    let (x, rank, is_old) = (&c[0], c[0].rank(), c.opset < 11 || c.op.name == "Upsample");
    let axes = c.list("axes").map_or(Ok((0..rank).collect()), |axes| positions(axes, rank))?;
    let floats = |index| c.optional(index).map_or(Ok(Vec::new()), |_| c.floats(index));
    let attribute = c.float_list("scales").iter().map(|&scale| f64::from(scale));
    let mut scales = Vec::from_iter(attribute.chain(floats(if is_old { 1 } else { 2 })?));
    let mut wanted = sizes(&c.setting("sizes", 3)?.unwrap_or_default())?;
    let given = if wanted.is_empty() { scales.len() } else { wanted.len() };
    ensure!(given == axes.len(), "it has {given} scales or sizes for {} axes", axes.len());

    let (own, policies) = (axes.iter().map(|&axis| x.shape()[axis] as f64), ["stretch", "not_larger", "not_smaller"]);
    match c.choice("keep_aspect_ratio_policy", &policies)? {
        _ if wanted.is_empty() => {
            wanted = own.zip(&scales).map(|(own, &scale)| (own as f32 * scale as f32) as usize).collect()
        }
        "stretch" => scales.clear(),
        policy => {
            let ratios = wanted.iter().zip(own.clone()).map(|(&size, own)| size as f64 / own);
            let scale = ratios.reduce(if policy == "not_larger" { f64::min } else { f64::max }).unwrap_or(1.0);
            (scales, wanted) = (vec![scale; axes.len()], own.map(|own| (own * scale).round() as usize).collect());
        }
    }
    let (mut shape, mut all_scales, mut regions) = (x.shape().to_vec(), vec![1.0; rank], vec![[0.0, 1.0]; rank]);
    let region = if is_old { Vec::new() } else { floats(1)? };
    for (at, &axis) in axes.iter().enumerate() {
        (shape[axis], all_scales[axis]) = (wanted[at], scales.get(at).copied().unwrap_or(1.0));
        if region.len() == 2 * axes.len() {
            regions[axis] = [region[at], region[at + axes.len()]];
        }
    }
    let is_kept =
        |&axis: &usize| shape[axis] == x.shape()[axis] && all_scales[axis] == 1.0 && regions[axis] == [0.0, 1.0];
    let first = (0..rank).take_while(is_kept).count();
    let scales = if scales.is_empty() { scales } else { all_scales.split_off(first) };
    let options = Resize { scales, ..resize_options(c, regions.split_off(first))? };
    if !is_old || !matches!(options.filter, Filter::Nearest(_)) {
        return Ok(x.resize(&shape[first..], &options));
    }
    // Before opset 11, the nearest pixel is the later one along an axis that shrinks.
    let [down, up] =
        [f64::min, f64::max].map(|limit| Vec::from_iter(options.scales.iter().map(|&scale| limit(scale, 1.0))));
    let least = Vec::from_iter((first..rank).map(|axis| shape[axis].min(x.shape()[axis])));
    let shrunk = x.resize(&least, &Resize { scales: down, filter: Filter::Nearest(Rounding::Ceil), ..options.clone() });
    Ok(shrunk.resize(&shape[first..], &Resize { scales: up, ..options }))
}
