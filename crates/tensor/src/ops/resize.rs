//! Resampling, axis by axis. Which inputs an output blends, and how, is worked out on the host in f64; the device
//! gathers and sums them in one fused pass for each axis.

use tilewright_graph::{DType, Result, Type, ensure};

use crate::Tensor;

/// The most inputs of an output that are gathered one by one. More go through a reduction.
const MAX_UNROLLED: usize = 8;
/// The longest axis that is resized.
const MAX_SIZE: usize = 1 << 28;

/// How [`Tensor::resize`] resamples. The options are those of ONNX's `Resize`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resize {
    /// How inputs are blended; by default the nearest is taken.
    pub filter: Filter,
    /// Where outputs lie among the inputs.
    pub coordinates: Coordinates,
    /// The factor for each resized axis. If there are none, they are the new sizes over the old.
    pub scales: Vec<f64>,
    /// Widens a linear or cubic filter where an axis shrinks, so that every input counts.
    pub antialias: bool,
    /// Leaves out what a filter finds past the edges. By default the edge is repeated.
    pub exclude_outside: bool,
}

/// How inputs are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    /// One input.
    Nearest(Rounding),
    /// The two nearest.
    Linear,
    /// The four nearest, by Keys' kernel with this coefficient: -0.75 in PyTorch, -0.5 in Pillow.
    Cubic(f64),
}

impl Default for Filter {
    fn default() -> Self {
        Filter::Nearest(Rounding::HalfDown)
    }
}

/// How a position between inputs picks one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// The nearest, and of two the lower.
    HalfDown,
    /// The nearest, and of two the higher.
    HalfUp,
    /// The one at or below it.
    Floor,
    /// The one at or above it.
    Ceil,
}

/// Where output `i` lies among the inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Coordinates {
    /// `(i + 0.5) / scale - 0.5`: the outer edges of both coincide.
    #[default]
    HalfPixel,
    /// The same, centred where the scale does not give a whole size.
    HalfPixelSymmetric,
    /// The same as `HalfPixel`, but a lone output lies at 0.
    PytorchHalfPixel,
    /// `(i + 0.5) / scale`.
    HalfPixelUnshifted,
    /// The first and last of both coincide.
    AlignCorners,
    /// `i / scale`.
    Asymmetric,
    /// The outputs span a region.
    Crop {
        /// For each resized axis, where the first and last output lie: 0 is the first input and 1 the last.
        regions: Vec<[f64; 2]>,
        /// The value of outputs that lie outside the inputs.
        fill: f64,
    },
}

/// One axis. The scale is a fraction, so that positions that are halfway between inputs come out exactly so.
struct Axis {
    from: usize,
    to: usize,
    scale: [f64; 2],
    region: Option<[f64; 2]>,
}

/// The nearest multiple of a half, if the rounding of an f32 scale explains the distance to it.
fn snapped(at: f64) -> f64 {
    let near = (at * 2.0).round() / 2.0;
    if (at - near).abs() <= (at.abs() + 0.5) * f64::from(f32::EPSILON) / 2.0 { near } else { at }
}

impl Resize {
    fn position(&self, &Axis { from, to, scale: [over, under], region }: &Axis, output: usize) -> f64 {
        let (i, last, length) = (output as f64, from as f64 - 1.0, from as f64 * over / under);
        let centre = (i + 0.5) * under / over;
        match (&self.coordinates, region) {
            (_, Some([start, end])) if length > 1.0 => start * last + i * (end - start) * last / (length - 1.0),
            (_, Some([start, end])) => (start + end) / 2.0 * last,
            (Coordinates::HalfPixelSymmetric, _) => from as f64 / 2.0 * (1.0 - to as f64 / length) + centre - 0.5,
            (Coordinates::PytorchHalfPixel | Coordinates::AlignCorners, _) if to == 1 => 0.0,
            (Coordinates::HalfPixelUnshifted, _) => centre,
            (Coordinates::AlignCorners, _) => i * last / (to as f64 - 1.0),
            (Coordinates::Asymmetric, _) => i * under / over,
            _ => centre - 0.5,
        }
    }

    /// The inputs that an output blends, each with its share.
    fn blend(&self, axis: &Axis, output: usize) -> Vec<(u32, f64)> {
        let (at, last) = (self.position(axis, output), axis.from as f64 - 1.0);
        let inside = |input: f64| input.clamp(0.0, last) as u32;
        // A scale such as 0.6 is not exact in f32, and must not tip a position that is whole or halfway.
        let at = if matches!(self.filter, Filter::Nearest(_)) && !self.scales.is_empty() { snapped(at) } else { at };
        let (radius, a) = match self.filter {
            Filter::Nearest(Rounding::HalfDown) => return vec![(inside((at - 0.5).ceil()), 1.0)],
            Filter::Nearest(Rounding::HalfUp) => return vec![(inside((at + 0.5).floor()), 1.0)],
            Filter::Nearest(Rounding::Floor) => return vec![(inside(at.floor()), 1.0)],
            Filter::Nearest(Rounding::Ceil) => return vec![(inside(at.ceil()), 1.0)],
            Filter::Linear => (1.0, None),
            Filter::Cubic(a) => (2.0, Some(a)),
        };
        let kernel = |d: f64| match a {
            _ if d >= radius => 0.0,
            None => 1.0 - d,
            Some(a) if d < 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            Some(a) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
        };
        let width = if self.antialias { (axis.scale[1] / axis.scale[0]).max(1.0) } else { 1.0 };
        let first = (at - radius * width).ceil();
        let inputs = (0..=(2.0 * radius * width) as usize).map(|i| first + i as f64);
        let counted = inputs.filter(|input| !self.exclude_outside || (0.0..=last).contains(input));
        let shares = counted.map(|input| (inside(input), kernel((input - at).abs() / width)));
        let shares = Vec::from_iter(shares.filter(|&(_, share)| share != 0.0));
        let total: f64 = shares.iter().map(|(_, share)| share).sum();
        shares.into_iter().map(|(input, share)| (input, share / total)).collect()
    }

    fn axes(&self, x: &Tensor, sizes: &[usize]) -> Result<Vec<(usize, Axis)>> {
        x.check()?;
        ensure!(sizes.len() <= x.rank(), "{x:?} has too few axes for the sizes {sizes:?}");
        let (first, count) = (x.rank() - sizes.len(), sizes.len());
        Type::new(x.dtype(), [&x.shape()[..first], sizes].concat())?;
        let regions = if let Coordinates::Crop { regions, .. } = &self.coordinates { Some(regions) } else { None };
        let fits = regions.is_none_or(|all| all.len() == count && all.as_flattened().iter().all(|at| at.is_finite()));
        ensure!(fits, "a crop needs a finite region for each of {count} sizes");
        ensure!([0, count].contains(&self.scales.len()), "there are {} scales for {count} sizes", self.scales.len());
        let axis = |(i, &to): (usize, &usize)| {
            let from = x.shape()[first + i];
            let fits = from.max(to) <= MAX_SIZE && (from > 0 || to == 0);
            ensure!(fits, "cannot resize {x:?} to {sizes:?}: an axis is empty, or longer than {MAX_SIZE}");
            let scale = self.scales.get(i).map_or([to as f64, from as f64], |&scale| [scale, 1.0]);
            let fits = to == 0 || scale[0].is_finite() && scale[0] / scale[1] * from as f64 >= 0.25;
            ensure!(fits, "a scale of {} cannot take {from} elements to {to}", scale[0]);
            Ok((first + i, Axis { from, to, scale, region: regions.map(|all| all[i]) }))
        };
        sizes.iter().enumerate().map(axis).collect()
    }
}

impl Tensor {
    /// Resamples the last axes to these sizes. Blends are summed in f32, or f64; those of integers are rounded.
    ///
    /// ```
    /// # use tilewright_tensor::{Filter, Resize, Tensor};
    /// let x = Tensor::from([0f32, 4.0]);
    /// assert_eq!(x.resize(&[4], &Resize::default()).to_vec::<f32>()?, [0.0, 0.0, 4.0, 4.0]);
    /// let linear = Resize { filter: Filter::Linear, ..Resize::default() };
    /// assert_eq!(x.resize(&[4], &linear).to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[doc(alias = "interpolate")]
    #[track_caller]
    pub fn resize(&self, sizes: &[usize], options: &Resize) -> Tensor {
        Tensor::attempt(|| {
            let mut axes = options.axes(self, sizes)?;
            let shape = [&self.shape()[..self.rank() - sizes.len()], sizes].concat();
            if shape.contains(&0) {
                return Ok(Tensor::zeros(self.dtype(), shape));
            }
            // What shrinks most goes first, and whole repeats go last, together.
            axes.sort_by(|(_, a), (_, b)| (a.to * b.from).cmp(&(b.to * a.from)));
            let (mut x, mut repeats) = (self.clone(), vec![1; self.rank()]);
            for (index, axis) in &axes {
                let blends = Vec::from_iter((0..axis.to).map(|output| options.blend(axis, output)));
                let times = axis.to / axis.from;
                let is_repeat = |(output, blend): (usize, &Vec<_>)| blend[..] == [((output / times) as u32, 1.0)];
                if times * axis.from == axis.to && blends.iter().enumerate().all(is_repeat) {
                    repeats[*index] = times;
                } else {
                    x = x.blended(*index, &blends);
                }
            }
            if x.dtype() != self.dtype() {
                x = if self.dtype().is_float() { x } else { x.round() }.cast(self.dtype());
            }
            let [narrow, wide] = [false, true].map(|is_wide| {
                let pairs =
                    x.shape().iter().zip(&repeats).map(|(&size, &times)| [size, if is_wide { times } else { 1 }]);
                Vec::from_iter(pairs.flatten())
            });
            x = x.reshape(narrow).broadcast(wide).reshape(shape);
            if let Coordinates::Crop { fill, .. } = options.coordinates {
                for (index, axis) in &axes {
                    let is_inside = |output| (0.0..=axis.from as f64 - 1.0).contains(&options.position(axis, output));
                    let inside = Tensor::from_vec((0..axis.to).map(is_inside).collect(), x.column(*index, &[axis.to]));
                    x = inside.select(&x, Tensor::full(x.dtype(), [], fill));
                }
            }
            Ok(x)
        })
    }

    /// The shape in which `sizes` broadcast in place of an axis.
    fn column(&self, axis: usize, sizes: &[usize]) -> Vec<usize> {
        [sizes, &vec![1; self.rank().saturating_sub(axis + 1)]].concat()
    }

    fn blended(&self, axis: usize, blends: &[Vec<(u32, f64)>]) -> Tensor {
        let (outputs, taps) = (blends.len(), blends.iter().map(Vec::len).max().unwrap_or(0).max(1));
        // A tap that an output lacks is outside, where it reads zero even if the inputs are infinite.
        let entries = (0..taps).flat_map(|tap| blends.iter().map(move |blend| *blend.get(tap).unwrap_or(&(!0, 0.0))));
        let (inputs, shares): (Vec<u32>, Vec<f64>) = entries.unzip();
        let inputs = Tensor::from_vec(inputs, [taps, outputs]);
        if taps == 1 {
            return self.take_axis(axis as isize, &inputs.at(0));
        }
        let shape = self.column(axis, &[taps, outputs]);
        let shares = match self.float_type() {
            DType::F64 => Tensor::from_vec(shares, shape),
            _ => Tensor::from_vec(shares.into_iter().map(|share| share as f32).collect(), shape),
        };
        let term = |inputs: &Tensor, shares: &Tensor| self.take_axis(axis as isize, inputs).widened() * shares;
        if taps > MAX_UNROLLED {
            return term(&inputs, &shares).sum(axis as isize);
        }
        (1..taps).fold(term(&inputs.at(0), &shares.at(0)), |sum, tap| sum + term(&inputs.at(tap), &shares.at(tap)))
    }
}
