//! Operators whose work is a search, which the host does on values that it reads.

use std::cmp::Ordering;

use tilewright_tensor::{Result, Tensor, ensure};

use super::{Operator, many, one};
use crate::array::integers;
use crate::call::{Call, dims};

pub const OPERATORS: &[Operator] =
    &[one("NonMaxSuppression", 2, suppress).reading(&[0, 1, 2, 3, 4]), many("Unique", 1, unique).reading(&[0])];

/// A box's lowest and highest coordinate along each axis.
type Extent = [[f32; 2]; 2];

fn overlap(a: &Extent, b: &Extent) -> f32 {
    let area = |[y, x]: &Extent| (y[1] - y[0]).max(0.0) * (x[1] - x[0]).max(0.0);
    let shared = area(&[0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

fn suppress(c: &Call) -> Result<Tensor> {
    let [batch, classes, count] = dims(&c[1])?;
    ensure!(c[0].shape() == [batch, count, 4], "the boxes {:?} do not go with the scores {:?}", c[0], c[1]);
    let (most, most_overlap) = (c.scalar(2)?.unwrap_or(0).max(0) as usize, c.number(3)?.unwrap_or(0.0) as f32);
    let (least, scores) = (c.number(4)?, c.floats(1)?);
    let extent = |values: &[f64; 4]| -> Extent {
        [0, 1].map(|axis| match (values[axis] as f32, values[axis + 2] as f32) {
            (center, size) if c.flag("center_point_box") => [center - size / 2.0, center + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let (boxes, mut rows) = (Vec::from_iter(c.floats(0)?.as_chunks().0.iter().map(extent)), Vec::new());
    for (list, scores) in scores.chunks(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[list / classes * count..], Vec::<usize>::new());
        let mut order = Vec::from_iter((0..count).filter(|&at| least.is_none_or(|least| scores[at] > least)));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for at in order {
            if kept.len() < most && kept.iter().all(|&other| overlap(&boxes[other], &boxes[at]) <= most_overlap) {
                kept.push(at);
                rows.extend([list / classes, list % classes, at].map(|index| index as i64));
            }
        }
    }
    Ok(Tensor::from_slice(&rows, [rows.len() / 3, 3]))
}

fn unique(c: &Call) -> Result<Vec<Tensor>> {
    let (x, axis) =
        if c.attribute("axis").is_some() { (c[0].clone(), c.axis(0)?) } else { (c[0].reshape([c[0].count()]), 0) };
    let (count, rows) = (x.shape()[axis], x.move_axis(axis as isize, 0).to(&c.context.host)?);
    // Floats order all but the largest integers, and the integers settle those.
    let keys = Vec::from_iter(rows.to_f64()?.into_iter().zip(integers(&rows)?));
    let row = |at: usize| &keys[at * (keys.len() / count)..][..keys.len() / count];
    let compare = |&a: &usize, &b: &usize| {
        let each = |(a, b): (&(f64, i64), &(f64, i64))| a.partial_cmp(b).unwrap_or(a.0.is_nan().cmp(&b.0.is_nan()));
        row(a).iter().zip(row(b)).map(each).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut order = Vec::from_iter(0..count);
    order.sort_by(compare);
    let mut groups = Vec::from_iter(order.chunk_by(|a, b| compare(a, b).is_eq()));
    if c.int("sorted", 1) == 0 {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&at| inverse[at] = index as i64);
    }
    let each =
        |number: fn(&[usize]) -> usize| Tensor::from(Vec::from_iter(groups.iter().map(|group| number(group) as i64)));
    let firsts = each(|group| group[0]);
    Ok(vec![x.take_axis(axis as isize, &firsts), firsts, inverse.into(), each(<[usize]>::len)])
}
