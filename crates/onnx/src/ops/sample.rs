//! Operators that read images between their pixels.

use tilewright_tensor::{DType, INFER, Result, Tensor, ensure};

use super::image::coordinates;
use super::{Operator, along, one, plus};
use crate::array::{size, sizes};
use crate::call::{Call, dims, wide};

/// The most pixels that one sample blends, and the most samples along each side of a region's bin.
const MAX_BLENDED: usize = 64;
const MAX_SAMPLES: usize = 4096;

pub const OPERATORS: &[Operator] = &[
    one("GridSample", 2, grid_sample),
    one("AffineGrid", 2, affine_grid).reading(&[1]),
    one("RoiAlign", 3, align_regions).reading(&[1]),
    one("DeformConv", 3, deformed),
];

/// The pixels along one axis that each sample blends, as floats, each with its share.
type Taps = Vec<(Tensor, Tensor)>;

fn linear(at: &Tensor) -> Taps {
    let low = at.floor();
    vec![(low.clone(), 1.0 - (at - &low)), (&low + 1.0, at - &low)]
}

fn cubic(at: &Tensor) -> Taps {
    let tap = |offset: i32| {
        let pixel = at.floor() + offset;
        let d = (at - &pixel).abs();
        let near = (&d * 1.25 - 2.25) * d.square() + 1.0;
        (pixel, if matches!(offset, 0 | 1) { near } else { (&d - 1.0) * (&d - 2.0).square() * -0.75 })
    };
    (-1..=2).map(tap).collect()
}

/// For `x [batch, channels, axes...]` and taps `[batch, 1, samples]` along each axis, every pixel's part of the samples.
/// A pixel outside is zero.
fn terms(x: &Tensor, axes: &[Taps]) -> Vec<Tensor> {
    let mut corners = vec![(Tensor::zeros(DType::I32, []), Tensor::ones(DType::Bool, []), Tensor::ones(x.dtype(), []))];
    for (taps, &size) in axes.iter().zip(x.shape().iter().skip(2)) {
        let extend = |(flat, is_inside, share): &(Tensor, Tensor, Tensor), (pixel, own): &(Tensor, Tensor)| {
            (flat * size + pixel.cast(DType::I32), is_inside & pixel.ge(0) & pixel.lt(size), share * own)
        };
        corners = corners.iter().flat_map(|corner| taps.iter().map(move |tap| extend(corner, tap))).collect();
    }
    let pixels = x.flatten(2, -1);
    corners.into_iter().map(|(flat, is_inside, share)| is_inside.select(pixels.gather(2, &flat) * share, 0)).collect()
}

fn blend(x: &Tensor, axes: &[Taps]) -> Tensor {
    terms(x, axes).into_iter().reduce(|sum, term| sum + term).unwrap_or(x.clone())
}

fn grid_sample(c: &Call) -> Result<Tensor> {
    let (x, grid, axes) = (wide(&c[0]), wide(&c[1]), c[0].rank().saturating_sub(2));
    ensure!(axes > 0 && grid.rank() == axes + 2 && grid.shape()[axes + 1] == axes, "{grid:?} is no grid for {x:?}");
    let mode = c.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let (padding, is_aligned) =
        (c.choice("padding_mode", &["zeros", "border", "reflection"])?, c.flag("align_corners"));
    let points = grid.flatten(1, axes as isize).unsqueeze(1);
    let taps = |axis: usize| {
        let last = x.shape()[axis + 2] as f64 - 1.0;
        let (low, span) = if is_aligned { (0.0, last) } else { (-0.5, last + 1.0) };
        let inside = |at: Tensor| match padding {
            "reflection" if span > 0.0 => (low + span - ((at - low) % (2.0 * span) - span).abs()).clamp(0, last),
            "zeros" => at,
            _ => at.clamp(0, last),
        };
        let at = (points.slice(3, axes - 1 - axis) + 1.0) * (span / 2.0) + low;
        match mode {
            "nearest" => vec![(inside(at.round()), at.full_like(1))],
            "cubic" | "bicubic" => cubic(&at).into_iter().map(|(pixel, share)| (inside(pixel), share)).collect(),
            _ => linear(&inside(at)),
        }
    };
    let taps = Vec::from_iter((0..axes).map(taps));
    let blended = taps.iter().fold(1usize, |count, taps| count.saturating_mul(taps.len()));
    ensure!(blended <= MAX_BLENDED, "a sample would blend more than {MAX_BLENDED} pixels");
    Ok(blend(&x, &taps).unflatten(2, &grid.shape()[1..=axes]).cast(c[0].dtype()))
}

fn affine_grid(c: &Call) -> Result<Tensor> {
    let (shape, theta) = (sizes(&c.ints(1)?)?, wide(&c[0]));
    let ([batch, axes, _], image) = (dims(&theta)?, shape.get(2..).unwrap_or_default());
    ensure!(image.len() == axes, "{theta:?} does not transform images of {shape:?}");
    let column = |index: usize| theta.slice(2, index).reshape([&[batch], &vec![1; axes][..], &[axes]].concat());
    let grid = image.iter().enumerate().fold(column(axes), |sum, (axis, &size)| {
        let reach = if c.flag("align_corners") { 1.0 } else { 1.0 - 1.0 / size as f64 };
        sum + along(&Tensor::linspace(theta.dtype(), -reach, reach, size), axis, axes + 1) * column(axes - 1 - axis)
    });
    Ok(grid.cast(c[0].dtype()))
}

/// Every bin is sampled as densely as that of the largest region needs, and the others leave samples out.
fn align_regions(c: &Call) -> Result<Tensor> {
    let (x, [.., height, width], [count, _]) = (wide(&c[0]), dims::<4>(&c[0])?, dims(&c[1])?);
    let modes = if c.opset < 16 { ["output_half_pixel", "half_pixel"] } else { ["half_pixel", "output_half_pixel"] };
    let is_centered = c.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let corners = wide(&c[1]) * c.float("spatial_scale", 1.0) - if is_centered { 0.5 } else { 0.0 };
    let (ratio, bins) =
        (size(c.int("sampling_ratio", 0))?, [c.count_or("output_height", 1)?, c.count_or("output_width", 1)?]);

    // The samples are [regions, bins down, bins across, samples down, samples across].
    let (mut shape, mut places) = (vec![count, bins[0], bins[1]], Vec::new());
    let (mut is_used, mut is_inside) = (Tensor::ones(DType::Bool, []), Tensor::ones(DType::Bool, []));
    for (axis, size) in [height, width].into_iter().enumerate() {
        let [start, end] = [1 - axis, 3 - axis].map(|column| along(&corners.slice(1, column), 0, 5));
        let bin = if is_centered { end - &start } else { (end - &start).maximum(1) } / bins[axis];
        let samples = if ratio > 0 { bin.full_like(ratio) } else { bin.ceil() };
        let most = samples.max(..).to(&c.context.host)?.to_f64()?[0].max(1.0) as usize;
        ensure!(most <= MAX_SAMPLES, "a region needs more than {MAX_SAMPLES} samples along a bin");
        let index = |count, axis| along(&Tensor::arange(count), axis, 5);
        let at = start + index(bins[axis], 1 + axis) * &bin + (index(most, 3 + axis) + 0.5) * bin / &samples;
        is_used &= index(most, 3 + axis).lt(samples);
        is_inside &= at.ge(-1) & at.le(size);
        places.push(at.clamp(0, size as f64 - 1.0));
        shape.push(most);
    }
    let flat = |x: &Tensor| x.broadcast(&shape).flatten(0, -1).unsqueeze(0).unsqueeze(0);
    let image = vec![(flat(&along(&c[2], 0, 5)), Tensor::ones(x.dtype(), []))];
    let axes = [image, linear(&flat(&places[0])), linear(&flat(&places[1]))];
    let is_max = c.choice("mode", &["avg", "max"])? == "max";
    let join = |a: Tensor, b| if is_max { a.maximum(b) } else { a + b };
    let values = terms(&x.transpose(0, 1).unsqueeze(0), &axes).into_iter().reduce(join).unwrap_or(x);
    let values = is_inside.select(values.squeeze(0).unflatten(1, &shape), 0);
    let y = match is_max {
        true => is_used.select(values, f64::NEG_INFINITY).max([4, 5]),
        false => is_used.select(values, 0).sum([4, 5]) / is_used.sum([3, 4]).maximum(1),
    };
    Ok(y.transpose(0, 1).cast(c[0].dtype()))
}

fn deformed(c: &Call) -> Result<Tensor> {
    let (x, weight, offsets) = (wide(&c[0]), &c[1], wide(&c[2]));
    let fits = (3..=5).contains(&x.rank()) && weight.rank() == x.rank() && offsets.rank() == x.rank();
    ensure!(fits, "{weight:?} and the offsets {offsets:?} do not fit {x:?}");
    let (batch, image, taps, windows) = (x.shape()[0], &x.shape()[2..], &weight.shape()[2..], &offsets.shape()[2..]);
    let (groups, sets) = (c.count_or("group", 1)?, batch.saturating_mul(c.count_or("offset_group", 1)?));
    let [tap_count, window_count] = [taps, windows].map(|sizes| sizes.iter().product());

    let offsets = offsets.reshape([sets, tap_count, image.len(), window_count]);
    let samples = |x: Tensor| x.flatten(1, 2).unsqueeze(1);
    let along_axis = |axis: usize| Ok(linear(&samples(offsets.slice(2, axis) + coordinates(c, image, taps, axis)?)));
    let axes = (0..image.len()).map(along_axis).collect::<Result<Vec<_>>>()?;
    let columns = blend(&x.reshape([&[sets, INFER], image].concat()), &axes);
    let columns = c.optional(4).map_or(columns.clone(), |mask| columns * mask.reshape([sets, 1, INFER]));
    let matrices = wide(weight).reshape([groups, weight.shape()[0] / groups, INFER]);
    let y = matrices.matmul(&columns.reshape([batch, groups, INFER, window_count])).flatten(1, 2);
    Ok(plus(y, c.optional(3).map(by_channel).as_ref()).unflatten(2, windows).cast(c[0].dtype()))
}

fn by_channel(bias: &Tensor) -> Tensor {
    along(bias, 1, 3)
}
