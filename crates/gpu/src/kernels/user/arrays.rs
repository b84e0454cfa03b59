//! A kernel's inputs and outputs: what it is specialised on, and how it reads and writes tiles of them.

use tilewright_graph::{DType, Strided, View};
use tilewright_kernel::Val;
use tilewright_kernel::ir::Extent;
use tilewright_kernel::tile::Read;

use super::layout::Layout;
use crate::kernels::Frame;
use crate::kernels::number::{Elements, Number};

/// All that a kernel knows of an array's sizes and strides. The rest are arguments.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    /// The axis along which elements are neighbours.
    pub contiguous: Option<usize>,
    /// The elements in one access: more than one if its lines' sizes and starts are all multiples of that many.
    pub run: u32,
    /// Whether the copy engine can read it.
    pub is_mapped: bool,
}

impl Class {
    pub fn of(Strided { ty, view, .. }: &Strided) -> Class {
        let (contiguous, most) =
            (view.strides.iter().rposition(|&stride| stride == 1), (16 / ty.dtype().size()).min(8));
        let others = || ty.shape().iter().zip(&view.strides).enumerate().filter(|(axis, _)| Some(*axis) != contiguous);
        let starts_align = others().all(|(_, (_, stride))| stride % most == 0) && view.offset % most == 0;
        let is_aligned = starts_align && contiguous.is_some_and(|axis| ty.shape()[axis] % most == 0);
        let is_addressable = ty.shape().len() <= 4 && ty.shape().iter().all(|size| (1..1 << 30).contains(size));
        let is_distinct = others().all(|(_, (&size, &stride))| stride > 0 || size == 1);
        let is_mapped = matches!(ty.dtype(), DType::F16 | DType::BF16) && starts_align && is_addressable && is_distinct;
        Class { contiguous, run: if is_aligned { most as u32 } else { 1 }, is_mapped }
    }

    /// A tile's step along the contiguous axis, its size there, and the longest access.
    pub fn runs(self, tile: &[usize]) -> [u32; 3] {
        let Some(axis) = self.contiguous else { return [1; 3] };
        [tile[axis + 1..].iter().product::<usize>() as u32, tile[axis] as u32, self.run.min(tile[axis] as u32)]
    }
}

/// An array's arguments: its offset, its sizes and its strides.
pub fn words(Strided { ty, view, .. }: &Strided) -> impl Iterator<Item = u32> {
    [&view.offset].into_iter().chain(ty.shape()).chain(&view.strides).map(|&word| word as u32)
}

/// How the copy engine sees an array, with its axes in this order.
pub fn extent(Strided { ty, view: View { offset, strides }, .. }: &Strided, order: &[usize]) -> Extent {
    let sizes = [0, 1, 2, 3].map(|i| order.get(i).map_or(1, |&axis| ty.shape()[axis] as u32));
    let strides = [1, 2, 3].map(|i| order.get(i).map_or(8, |&axis| strides[axis].max(8) as u32));
    Extent { offset: *offset as u32, sizes, strides }
}

/// An array, in a kernel.
pub struct Array<'k> {
    pub elements: Elements<'k>,
    pub class: Class,
    offset: Val<'k>,
    pub sizes: Vec<Val<'k>>,
    strides: Vec<Val<'k>>,
}

impl<'k> Array<'k> {
    /// Declares its [`words`] as the next arguments.
    pub fn new(f: &Frame<'k>, strided: &Strided, elements: Elements<'k>) -> Self {
        let (class, rank) = (Class::of(strided), strided.ty.shape().len());
        let mut sizes: Vec<_> = words(strided).map(|word| f.variable_size(word as usize)).collect();
        let (mut strides, offset) = (sizes.split_off(1 + rank), sizes.remove(0));
        class.contiguous.into_iter().for_each(|axis| strides[axis] = f.k.uint(1));
        Array { elements, class, offset, sizes, strides }
    }

    /// The coordinates at which a tile starts. They stop at the array's end, so that they cannot wrap.
    pub fn origin(&self, tile: &[usize], indices: &[Val<'k>]) -> Vec<Val<'k>> {
        let axes = tile.iter().map(|&len| len as u32).zip(indices).zip(&self.sizes);
        axes.map(|((len, index), &size)| index.min((size + (len - 1)) / len) * len).collect()
    }

    /// An element's position, and whether it is inside.
    fn locate(&self, coordinates: impl Iterator<Item = Val<'k>>) -> (Val<'k>, Val<'k>) {
        let start = (self.offset, self.offset.builder().constant(DType::Bool, 1));
        coordinates.zip(&self.sizes).zip(&self.strides).fold(start, |(position, is_inside), ((at, &size), &stride)| {
            (position + at * stride, is_inside & at.lt(size))
        })
    }

    /// The layout's elements as runs, and each run's place.
    pub fn runs(&self, tile: &[usize], indices: &[Val<'k>], layout: &Layout) -> (Layout, u32, Vec<(Val<'k>, Val<'k>)>) {
        let ([unit, _, most], k) = (self.class.runs(tile), self.offset.builder());
        let (ordered, run) = layout.as_runs(unit, most);
        let axes = self.origin(tile, indices).into_iter().enumerate().map(|(axis, origin)| {
            let along = ordered.along(tile, axis);
            (origin + along.start(k), along.elements())
        });
        let (axes, firsts): (Vec<_>, _) = (axes.collect(), (0..1 << layout.registers.len()).step_by(run as usize));
        let places = firsts.map(|first| self.locate(axes.iter().map(|(start, steps)| *start + steps[first])));
        (ordered, run, places.collect())
    }

    fn read(&self, read: Read, (position, is_inside): (Val<'k>, Val<'k>), run: u32) -> Vec<Number<'k>> {
        let k = position.builder();
        let fill = Number::constant(self.elements.dtype, read.fill, |dtype, word| k.constant(dtype, word));
        let values = self.elements.load(position, run, Some(is_inside)).into_iter();
        values.map(|value| if read.fill == 0 { value } else { value.or_else(is_inside, fill) }).collect()
    }

    /// A tile's values in a sorted layout.
    pub fn load(&self, read: Read, tile: &[usize], indices: &[Val<'k>], layout: &Layout) -> Vec<Number<'k>> {
        let (ordered, run, places) = self.runs(tile, indices, layout);
        let values: Vec<_> = places.into_iter().flat_map(|place| self.read(read, place, run)).collect();
        ordered.pick(&values, layout)
    }

    /// The element at some coordinates.
    pub fn element(&self, read: Read, coordinates: impl Iterator<Item = Val<'k>>) -> Number<'k> {
        // Outside the array a position may wrap, which a load's constant offset must not see.
        let (position, is_inside) = self.locate(coordinates);
        self.read(read, (is_inside.select(position, 0), is_inside), 1)[0]
    }

    pub fn store(&self, tile: &[usize], indices: &[Val<'k>], layout: &Layout, values: &[Number<'k>]) {
        let ((ordered, run, places), is_owner) =
            (self.runs(tile, indices, layout), layout.is_owner(self.offset.builder()));
        for (values, (position, is_inside)) in layout.pick(values, &ordered).chunks(run as usize).zip(places) {
            self.elements.store(position, values, Some(is_inside & is_owner));
        }
    }
}
