//! Tensors as text.

use std::fmt;

use tilewright_graph::Result;

use crate::element::with_element;
use crate::{Scalar, Tensor};

/// A tensor of more elements shows only the edges of its long axes.
const MAX_WHOLE: usize = 1000;
const EDGE: usize = 3;
const LINE: usize = 100;
const DECIMALS: usize = 4;

/// The type, then the elements, which are computed if need be. A precision, as in `{:.2}`, sets the decimals. An error
/// is shown in place of the elements.
///
/// ```
/// # use tilewright_tensor::Tensor;
/// assert_eq!(Tensor::from([[1f32, -2.5], [30.0, 4.0]]).to_string(), "f32[2, 2]\n[[ 1.0, -2.5],\n [30.0,  4.0]]");
/// assert_eq!(Tensor::arange(5000).to_string(), "u32[5000]\n[   0,    1,    2, ..., 4997, 4998, 4999]");
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Err(error) = self.check() {
            return write!(f, "error: {error}");
        }
        write!(f, "{}{:?}{}", self.dtype(), self.shape(), if self.rank() == 0 { ' ' } else { '\n' })?;
        let shown = self.edges();
        match shown.scalars() {
            Ok(values) if values.is_empty() => f.write_str("[]"),
            Ok(values) => nest(f, &cells(&values, f.precision()), shown.shape(), self.shape()),
            Err(error) => write!(f, "error: {error}"),
        }
    }
}

impl Tensor {
    /// The part that is shown, so that no more leaves the device.
    fn edges(&self) -> Tensor {
        let long = (0..self.rank()).filter(|&axis| self.count() > MAX_WHOLE && self.shape()[axis] > 2 * EDGE);
        long.map(|axis| axis as isize).fold(self.clone(), |x, axis| {
            Tensor::concat(&[x.slice(axis, ..EDGE), x.slice(axis, -(EDGE as isize)..)], axis)
        })
    }

    fn scalars(&self) -> Result<Vec<Scalar>> {
        Ok(with_element!(self.dtype(), T => self.to_vec::<T>()?.into_iter().map(Scalar::from).collect()))
    }
}

/// The values in one notation. Floats get no more decimals than one of them needs.
fn cells(values: &[Scalar], precision: Option<usize>) -> Vec<String> {
    let sizes = values.iter().map(|value| value.to_f64().abs()).filter(|size| size.is_finite() && *size > 0.0);
    let scientific = sizes.clone().any(|size| !(1e-4..1e8).contains(&size));
    let float =
        |x: f64, decimals: usize| if scientific { format!("{x:.decimals$e}") } else { format!("{x:.decimals$}") };
    let needed = |size: f64| {
        let text = float(size, DECIMALS);
        text.split(['.', 'e']).nth(1).map_or(0, |decimals| decimals.trim_end_matches('0').len())
    };
    let decimals = precision.unwrap_or_else(|| sizes.map(needed).fold(1, usize::max));
    values
        .iter()
        .map(|value| if let Scalar::Float(x) = *value { float(x, decimals) } else { value.to_string() })
        .collect()
}

/// Writes the cells of shape `shown` in brackets, with dots in the middle of the axes that are longer in `whole`.
fn nest(f: &mut fmt::Formatter, cells: &[String], shown: &[usize], whole: &[usize]) -> fmt::Result {
    let (rank, width) = (shown.len(), cells.iter().map(String::len).max().unwrap_or(0));
    let (mut position, per_line) = (vec![0; rank], (LINE.saturating_sub(rank) / (width + 2)).max(2 * EDGE));
    f.write_str(&"[".repeat(rank))?;
    for cell in cells {
        write!(f, "{cell:>width$}")?;
        let Some(axis) = (0..rank).rfind(|&axis| position[axis] + 1 < shown[axis]) else { break };
        position[axis] += 1;
        position[axis + 1..].fill(0);
        let closed = rank - 1 - axis;
        let gap = match closed {
            0 if position[axis] % per_line != 0 => " ".into(),
            _ => "\n".repeat(closed.clamp(1, 2)) + &" ".repeat(axis + 1),
        };
        let dots =
            if position[axis] == EDGE && shown[axis] < whole[axis] { format!("...,{gap}") } else { String::new() };
        write!(f, "{},{gap}{dots}{}", "]".repeat(closed), "[".repeat(closed))?;
    }
    f.write_str(&"]".repeat(rank))
}
