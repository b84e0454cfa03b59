//! Einstein summation. Operands are joined in pairs, the pair with the smallest result first, each by one matmul.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use tilewright_graph::{DType, Error, Result, ensure};

use crate::Tensor;

/// The name of an axis. The order is that of an implicit output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One that `...` stands for: -1 is its last.
    Unnamed(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Factor {
    tensor: Tensor,
    labels: Vec<Label>,
}

type Sizes = BTreeMap<Label, usize>;

impl Tensor {
    /// Sums of products, as NumPy's `einsum`. Letters name the operands' axes, and those that the output after `->` lacks
    /// are summed over. `...` stands for any further axes, and a letter that an operand repeats takes a diagonal. With no
    /// `->`, the output has the axes of `...` and then, in alphabetical order, the letters that stand only once.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::from([[1f32, 2.0], [3.0, 4.0]]);
    /// assert_eq!(Tensor::einsum("ij,kj->ik", &[&x, &x]).to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
    /// assert_eq!(Tensor::einsum("...ii", &[&x]).item::<f32>()?, 5.0);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Tensor>]) -> Tensor {
        let operands: Vec<&Tensor> = operands.iter().map(Borrow::borrow).collect();
        let (factors, output, sizes) = match parse(equation, &operands) {
            Ok(parsed) => parsed,
            Err(why) => return super::refuse(&operands, format!("cannot sum {equation:?} over {operands:?}: {why}")),
        };
        let dtype = operands.iter().fold(DType::Bool, |dtype, operand| dtype.promote(operand.dtype()));
        let mut pending = Vec::new();
        for Factor { tensor, labels } in factors {
            let tensor = match dtype {
                _ if dtype.is_float() && tensor.dtype().computed() == dtype.computed() => tensor,
                DType::Bool => tensor.cast(DType::I32),
                _ => tensor.cast(dtype.computed()),
            };
            pending.push(Factor { tensor, labels }.distinct(&sizes));
        }
        while let Some((i, j, kept)) = cheapest_pair(&pending, &output, &sizes) {
            let right = pending.remove(j);
            pending[i] = pending[i].times(&right, &kept, &sizes);
        }
        pending[0].summed_to(&output).arranged(&output).cast(dtype)
    }
}

/// The labelled operands, the output's labels, and each label's size.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Factor>, Vec<Label>, Sizes)> {
    let equation: String = equation.split_whitespace().collect();
    let (inputs, output) = equation.split_once("->").map_or((&equation[..], None), |(inputs, out)| (inputs, Some(out)));
    let terms: Vec<&str> = inputs.split(',').collect();
    ensure!(terms.len() == operands.len(), "it names {} operands", terms.len());
    let (mut factors, mut sizes) = (Vec::new(), Sizes::new());
    for (term, &tensor) in terms.into_iter().zip(operands) {
        let labels = labels(term, tensor.rank().saturating_sub(term.replace('.', "").len()))?;
        ensure!(labels.len() == tensor.rank(), "{term:?} does not name the axes of {tensor:?}");
        let mut own = Sizes::new();
        for (&label, &size) in labels.iter().zip(tensor.shape()) {
            let known = sizes.entry(label).or_insert(size);
            let fits = (*known == size || *known == 1 || size == 1) && *own.entry(label).or_insert(size) == size;
            let name = if let Label::Letter(letter) = label { letter.into() } else { String::from("an axis of ...") };
            ensure!(fits, "{name} has the sizes {known} and {size}");
            *known = if size == 1 { *known } else { size };
        }
        factors.push(Factor { tensor: tensor.clone(), labels });
    }
    let is_unnamed = |label: &Label| matches!(label, Label::Unnamed(_));
    let Some(output) = output else {
        let uses = |label: &Label| factors.iter().flat_map(|factor| &factor.labels).filter(|l| *l == label).count();
        let output = sizes.keys().copied().filter(|label| is_unnamed(label) || uses(label) == 1).collect();
        return Ok((factors, output, sizes));
    };
    let output = labels(output, sizes.keys().filter(|label| is_unnamed(label)).count())?;
    for (index, label) in output.iter().enumerate() {
        if let (Label::Letter(letter), true) = (label, !sizes.contains_key(label) || output[..index].contains(label)) {
            return Err(Error::Invalid(format!("the output's {letter} is repeated or in no operand")));
        }
    }
    Ok((factors, output, sizes))
}

/// The labels of one term, in which `...` stands for this many axes.
fn labels(term: &str, unnamed: usize) -> Result<Vec<Label>> {
    let (before, after, unnamed) = term.split_once("...").map_or((term, "", 0), |(a, b)| (a, b, unnamed as isize));
    let is_plain = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(is_plain, "{term:?} may hold only letters and one ...");
    let (before, after) = (before.chars().map(Label::Letter), after.chars().map(Label::Letter));
    Ok(before.chain((-unnamed..0).map(Label::Unnamed)).chain(after).collect())
}

/// The two factors whose product is smallest, and its labels: those that the output or another factor has.
fn cheapest_pair(factors: &[Factor], output: &[Label], sizes: &Sizes) -> Option<(usize, usize, Vec<Label>)> {
    let mut uses = Sizes::new();
    for &label in factors.iter().flat_map(|factor| &factor.labels).chain(output) {
        *uses.entry(label).or_default() += 1;
    }
    let pairs = (0..factors.len()).flat_map(|j| (0..j).map(move |i| (i, j))).map(|(i, j)| {
        let own = |label| [i, j].into_iter().filter(|&index| factors[index].labels.contains(label)).count();
        (i, j, Vec::from_iter(uses.iter().filter(|&(label, &all)| (1..all).contains(&own(label))).map(|(l, _)| *l)))
    });
    pairs.min_by_key(|(.., kept)| count(kept, sizes))
}

fn count(labels: &[Label], sizes: &Sizes) -> usize {
    labels.iter().fold(1, |count, label| sizes[label].saturating_mul(count))
}

impl Factor {
    /// Without the axes that are only there to broadcast, and with a diagonal for each repeated label.
    #[track_caller]
    fn distinct(self, sizes: &Sizes) -> Factor {
        let axes = self.labels.iter().zip(self.tensor.shape()).filter(|&(label, size)| sizes[label] == *size);
        let (mut labels, shape): (Vec<Label>, Vec<usize>) = axes.unzip();
        let mut tensor = self.tensor.reshape(shape);
        let repeat = |labels: &[Label]| {
            (0..labels.len()).find_map(|j| Some((labels[..j].iter().position(|&label| label == labels[j])?, j)))
        };
        while let Some((i, j)) = repeat(&labels) {
            let (axis, step) = (i as isize, sizes[&labels.remove(j)] as isize + 1);
            tensor = tensor.move_axis(j as isize, axis + 1).flatten(axis, axis + 1).slice_by(axis, .., step);
        }
        Factor { tensor, labels }
    }

    /// Summed over all labels but these.
    #[track_caller]
    fn summed_to(&self, kept: &[Label]) -> Factor {
        let axes = (0..).zip(&self.labels).filter(|(_, label)| !kept.contains(label));
        let axes: Vec<isize> = axes.map(|(axis, _)| axis).collect();
        let tensor = if axes.is_empty() { self.tensor.clone() } else { self.tensor.sum(&axes[..]) };
        Factor { tensor, labels: self.labels.iter().copied().filter(|label| kept.contains(label)).collect() }
    }

    #[track_caller]
    fn arranged(&self, order: &[Label]) -> Tensor {
        let axis = |label| self.labels.iter().position(|own| own == label);
        self.tensor.permute(Vec::from_iter(order.iter().filter_map(axis)))
    }

    /// The product, summed over all labels but `kept`.
    #[track_caller]
    fn times(&self, other: &Factor, kept: &[Label], sizes: &Sizes) -> Factor {
        let (a, b) = (self.summed_to(&[kept, &other.labels].concat()), other.summed_to(&[kept, &self.labels].concat()));
        let (shared, rows): (Vec<Label>, Vec<Label>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, summed): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let columns: Vec<Label> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let shape = |labels: &[Label]| Vec::from_iter(labels.iter().map(|label| sizes[label]));
        let matrices = |own: &[Label]| [shape(&batch), vec![count(own, sizes), count(&summed, sizes)]].concat();
        let left = a.arranged(&[&batch[..], &rows, &summed].concat()).reshape(matrices(&rows));
        let right = b.arranged(&[&batch[..], &columns, &summed].concat()).reshape(matrices(&columns)).transpose(-1, -2);
        let product = if summed.is_empty() { left * right } else { left.matmul(&right) };
        let labels = [batch, rows, columns].concat();
        Factor { tensor: product.reshape(shape(&labels)), labels }
    }
}
