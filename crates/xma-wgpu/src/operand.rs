//! A tensor as a kernel is told of it. Mirrors `Place` in prelude/elements.wgsl.

use xma_core::backend::Storage;
use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

#[derive(Clone, Copy, Default)]
pub(crate) struct Operand<'a> {
    /// `None` if the tensor is absent or empty: it reads as zeros, and writes to it do nothing.
    pub storage: Option<&'a dyn Storage>,
    /// The bytes from the first element to the end of the last.
    pub start: usize,
    pub end: usize,
    pub elements: usize,
    pub element_size: usize,
    pub is_bf16: bool,
    /// Whether its rows are whole packs of eight, and start on multiples of 16 bytes.
    pub is_aligned: bool,
    /// The size and stride of three axes, innermost first.
    axes: [(usize, usize); 3],
    /// Heads that share each entry of the innermost axis.
    readers: usize,
}

impl<'a> Operand<'a> {
    pub fn bytes(storage: &'a dyn Storage, start: usize, count: usize) -> Self {
        Self { storage: Some(storage), start, end: start + count, elements: count, element_size: 1, ..Self::default() }
    }

    /// With the view's first three axes, in place of those of its rows.
    pub fn strided(view: View<'a>) -> Self {
        let mut axes = [(1, 0); 3];
        let given = view.shape().iter().copied().zip(view.strides().iter().copied()).take(3).rev();
        axes.iter_mut().zip(given).for_each(|(axis, given)| *axis = given);
        Self { axes, ..view.into() }
    }

    /// `[batch, length, own heads, ...]`, as `heads` heads read it.
    pub fn tokens(view: View<'a>, heads: usize) -> Self {
        Self { readers: heads / view.shape()[2], ..Self::strided(view) }
    }

    /// `[tokens, heads, width]`, which a kernel reads as it does [`tokens`](Self::tokens).
    pub fn by_tokens(view: View<'a>) -> Self {
        let axis = |axis: usize| (view.shape()[axis], view.strides()[axis]);
        Self { axes: [axis(1), axis(0), (1, 0)], ..view.into() }
    }

    /// For a kernel that does not go along the last axis, and has judged its own.
    pub fn aligned_if(self, is_aligned: bool) -> Self {
        Self { is_aligned, ..self }
    }

    /// The same bytes as elements of another size, which must divide the start and the strides.
    pub fn in_units(self, unit: usize) -> Self {
        let axes = self.axes.map(|(size, stride)| (size, stride * self.element_size / unit));
        Self { axes, element_size: unit, is_bf16: false, elements: self.elements * self.element_size / unit, ..self }
    }

    /// The widest unit, up to a word, that the start, the strides and rows of `width` elements are made of.
    pub fn widest_unit(&self, width: usize) -> usize {
        let lengths = self.axes.iter().map(|&(_, stride)| stride).chain([width]);
        widest_unit(lengths.map(|length| length * self.element_size).chain([self.start]))
    }

    /// For a binding that starts at byte `base`.
    pub fn place(&self, base: usize) -> [u32; 8] {
        let offset = (self.start - base) / self.element_size.max(1);
        let [(inner, inner_stride), (middle, middle_stride), (_, outer_stride)] = self.axes;
        [
            offset,
            self.element_size + 16 * usize::from(self.is_bf16),
            inner.max(1),
            middle.max(1),
            inner_stride,
            middle_stride,
            outer_stride,
            self.readers.max(1),
        ]
        .map(|number| number as u32)
    }
}

/// 4, 2 or 1: the most that divides all the numbers of bytes.
pub(crate) fn widest_unit(bytes: impl Iterator<Item = usize>) -> usize {
    1 << bytes.fold(4, |all, bytes| all | bytes).trailing_zeros()
}

fn is_aligned(view: View<'_>) -> bool {
    let mut axes = view.shape().iter().zip(view.strides()).rev();
    let is_whole = |elements: usize| (elements * view.dtype().size()).is_multiple_of(16);
    axes.next().is_some_and(|(&width, &stride)| width.is_multiple_of(8) && stride == 1)
        && axes.all(|(&size, &stride)| size == 1 || is_whole(stride))
        && is_whole(view.offset())
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        if view.is_empty() {
            return Self::default();
        }
        let (mut axes, element_size) = ([(1, 0); 3], view.dtype().size());
        if let Some(rows) = view.rows() {
            axes[..rows.axes().len()].copy_from_slice(rows.axes());
        }
        let last: usize = view.shape().iter().zip(view.strides()).map(|(size, stride)| (size - 1) * stride).sum();
        Self {
            storage: Some(&**view.buffer().storage()),
            start: view.offset() * element_size,
            end: (view.offset() + last + 1) * element_size,
            elements: view.len(),
            element_size,
            is_bf16: view.dtype() == DType::BF16,
            is_aligned: is_aligned(view),
            axes,
            readers: 1,
        }
    }
}

impl<'a> From<Option<View<'a>>> for Operand<'a> {
    fn from(view: Option<View<'a>>) -> Self {
        view.map(Self::from).unwrap_or_default()
    }
}

impl<'a> From<&'a ViewMut<'_>> for Operand<'a> {
    fn from(view: &'a ViewMut<'_>) -> Self {
        view.view().into()
    }
}

impl<'a> From<&'a Option<ViewMut<'_>>> for Operand<'a> {
    fn from(view: &'a Option<ViewMut<'_>>) -> Self {
        view.as_ref().map(ViewMut::view).into()
    }
}

/// Several f32 tensors in one buffer, so that they take one of a kernel's eight bindings.
pub(crate) struct Scratch<const N: usize> {
    memory: Tensor,
    shapes: [Vec<usize>; N],
}

impl<const N: usize> Scratch<N> {
    pub fn elements(shapes: [&[usize]; N]) -> usize {
        shapes.iter().map(|shape| shape.iter().product::<usize>()).sum()
    }

    pub fn new(stream: &Stream, shapes: [&[usize]; N]) -> Result<Self> {
        let memory = Tensor::empty(stream, DType::F32, &[Self::elements(shapes)])?;
        Ok(Self { memory, shapes: shapes.map(<[usize]>::to_vec) })
    }

    pub fn views(&self) -> Result<[View<'_>; N]> {
        let (mut views, mut rest) = ([self.memory.view(); N], self.memory.view());
        for (view, shape) in views.iter_mut().zip(&self.shapes) {
            (*view, rest) = rest.split(0, shape.iter().product())?;
            *view = view.reshape(shape)?;
        }
        Ok(views)
    }
}
