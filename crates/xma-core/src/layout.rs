//! Shapes and strides, in elements. No memory is involved here.

use crate::{Error, Result};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    pub offset: usize,
}

// The constructors are inlined so that a layout is built where it stays: each move of one is a call of `memcpy`.
impl Layout {
    #[inline(always)]
    pub fn new(op: &'static str, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let mut layout = Self::contiguous(op, shape)?;
        if strides.len() != shape.len() {
            let expected = format!("one stride for each axis of {shape:?}");
            return Err(Error::invalid_argument(op, "strides", format!("value {strides:?}"), expected));
        }
        // Nothing steps along an axis of one entry, or through an empty tensor, so those keep harmless strides.
        if layout.len() > 0 {
            for axis in (0..shape.len()).filter(|&axis| shape[axis] > 1) {
                layout.strides[axis] = strides[axis];
            }
            layout.offset = offset;
        }
        Ok(layout)
    }

    #[inline(always)]
    pub fn contiguous(op: &'static str, shape: &[usize]) -> Result<Self> {
        let refuse = |expected: String| Error::invalid_argument(op, "shape", format!("value {shape:?}"), expected);
        if shape.len() > MAX_RANK {
            return Err(refuse(format!("at most {MAX_RANK} axes")));
        }
        let mut layout = Self { rank: shape.len(), shape: [1; MAX_RANK], strides: [1; MAX_RANK], offset: 0 };
        let mut stride = 1usize;
        for (axis, &size) in shape.iter().enumerate().rev() {
            (layout.shape[axis], layout.strides[axis]) = (size, stride);
            // The headroom keeps byte counts from overflowing anywhere else.
            let limit = isize::MAX as usize / 16;
            stride = (stride.checked_mul(size.max(1)).filter(|&count| count <= limit))
                .ok_or_else(|| refuse(format!("at most {limit} elements")))?;
        }
        Ok(layout)
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Sizes and strides of the axes that have more than one entry.
    fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.steps_before(self.rank)
    }

    fn steps_before(&self, axis: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape[..axis].iter().copied().zip(self.strides[..axis].iter().copied()).filter(|&(size, _)| size > 1)
    }

    /// One past the last element reached, or `None` if that overflows.
    #[inline]
    pub fn end(&self) -> Option<usize> {
        if self.len() == 0 {
            return Some(0);
        }
        self.steps()
            .try_fold(self.offset.checked_add(1)?, |end, (size, stride)| end.checked_add(stride.checked_mul(size - 1)?))
    }

    pub fn is_contiguous(&self) -> bool {
        let dense = self.steps().rev().try_fold(1, |dense, (size, stride)| (stride == dense).then_some(dense * size));
        dense.is_some() || self.len() == 0
    }

    /// Whether two indices might name one element. Axes that interleave without meeting count as overlapping.
    pub fn may_overlap(&self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        let mut steps = [(0, 1); MAX_RANK];
        steps.iter_mut().zip(self.steps()).for_each(|(slot, (size, stride))| *slot = (stride, size));
        steps.sort_unstable();
        let mut steps = steps.into_iter().filter(|&(_, size)| size > 1);
        steps.try_fold(1, |span, (stride, size)| (stride >= span).then(|| span + stride * (size - 1))).is_none()
    }

    fn check_axis(&self, op: &'static str, axis: usize) -> Result<()> {
        if axis < self.rank {
            return Ok(());
        }
        Err(Error::invalid_argument(op, "axis", format!("value {axis}"), format!("an axis of {:?}", self.shape())))
    }

    pub fn narrow(mut self, op: &'static str, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.check_axis(op, axis)?;
        if start.checked_add(len).is_none_or(|end| end > self.shape[axis]) {
            let expected = format!("a range within axis {axis} of {:?}", self.shape());
            return Err(Error::invalid_argument(op, "range", format!("start {start} and length {len}"), expected));
        }
        self.shape[axis] = len;
        Self::new(op, self.offset + start * self.strides[axis], self.shape(), self.strides())
    }

    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        let mut layout = self.narrow("select", axis, index, 1)?;
        layout.shape.copy_within(axis + 1.., axis);
        layout.strides.copy_within(axis + 1.., axis);
        layout.rank -= 1;
        Ok(layout)
    }

    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.check_axis("transpose", first.max(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::contiguous("broadcast_to", shape)?;
        let fits = |added: &usize| self.shape().iter().zip(&shape[*added..]).all(|(&old, &new)| old == new || old == 1);
        let added = shape.len().checked_sub(self.rank).filter(fits).ok_or_else(|| {
            let expected = format!("a shape that {:?} broadcasts to", self.shape());
            Error::invalid_argument("broadcast_to", "shape", format!("value {shape:?}"), expected)
        })?;
        for axis in 0..shape.len() {
            let kept = axis.checked_sub(added).filter(|&old| self.shape[old] > 1);
            layout.strides[axis] = kept.map_or(0, |old| self.strides[old]);
        }
        Self::new("broadcast_to", self.offset, shape, layout.strides())
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let refuse =
            |expected: String| Error::invalid_argument("reshape", "shape", format!("value {shape:?}"), expected);
        let mut layout = Self::contiguous("reshape", shape)?;
        if layout.len() != self.len() {
            return Err(refuse(format!("as many elements as {:?}", self.shape())));
        }
        if self.len() == 0 {
            return Ok(layout);
        }
        layout.offset = self.offset;
        // New axes are carved, innermost first, out of runs of evenly spaced elements.
        let mut steps = self.steps().rev().peekable();
        let (mut left, mut stride) = (1, 1);
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] > 1) {
            if left == 1 {
                (left, stride) = steps.next().unwrap_or((1, 1));
                while let Some((size, _)) = steps.next_if(|&(_, next)| next == left * stride) {
                    left *= size;
                }
            }
            if left % shape[axis] != 0 {
                let (shape, strides) = (self.shape(), self.strides());
                return Err(refuse(format!("a shape that {shape:?} with strides {strides:?} can take without a copy")));
            }
            layout.strides[axis] = stride;
            (left, stride) = (left / shape[axis], stride * shape[axis]);
        }
        Ok(layout)
    }

    pub fn rows(&self) -> Option<Rows> {
        let leading = self.rank.saturating_sub(1);
        let width = self.shape().last().copied().unwrap_or(1);
        if width > 1 && self.strides[leading] != 1 && self.len() > 0 {
            return None;
        }
        let count = self.shape[..leading].iter().product();
        let mut rows = Rows { count, width, axes: [(1, 0); Rows::MAX_AXES], used: 0 };
        for (size, stride) in self.steps_before(leading).rev() {
            match rows.axes[..rows.used].last_mut() {
                Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
                _ => {
                    *rows.axes.get_mut(rows.used)? = (size, stride);
                    rows.used += 1;
                }
            }
        }
        Some(rows)
    }
}

/// A view seen as a list of dense rows: its last axis, once for each index of the others.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    count: usize,
    width: usize,
    axes: [(usize, usize); Self::MAX_AXES],
    used: usize,
}

impl Rows {
    /// The most leading axes left after neighbours are merged. A view that needs more is copied.
    pub const MAX_AXES: usize = 3;

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Elements in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Size and stride of each merged leading axis, innermost first. Empty for a single row.
    #[inline]
    pub fn axes(&self) -> &[(usize, usize)] {
        &self.axes[..self.used]
    }

    /// Elements from the view's first element to the start of a row.
    #[inline]
    pub fn offset(&self, mut row: usize) -> usize {
        let Some((outer, inner)) = self.axes().split_last() else { return 0 };
        let mut offset = 0;
        for &(size, stride) in inner {
            offset += row % size * stride;
            row /= size;
        }
        offset + row * outer.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(shape: &[usize], strides: &[usize]) -> Layout {
        Layout::new("test", 0, shape, strides).unwrap()
    }

    #[test]
    fn reshape_splits_and_merges_only_evenly_spaced_axes() {
        let slice = layout(&[2, 3, 8], &[60, 20, 1]);
        assert_eq!(slice.reshape(&[6, 2, 4]).unwrap().strides(), [20, 4, 1]);
        assert!(slice.reshape(&[2, 24]).is_err());
        assert!(slice.reshape(&[7, 8]).is_err());
        assert_eq!(layout(&[4, 6], &[0, 0]).reshape(&[24]).unwrap().strides(), [0]);
    }

    #[test]
    fn overlap_is_found() {
        assert!(layout(&[2, 3], &[0, 1]).may_overlap());
        assert!(layout(&[2, 3], &[2, 1]).may_overlap());
        assert!(!layout(&[2, 3], &[1, 2]).may_overlap());
        assert!(!layout(&[1, 3], &[0, 1]).may_overlap());
    }

    #[test]
    fn rows_follow_permuted_axes() {
        let rows = layout(&[2, 3, 4, 5], &[60, 5, 15, 1]).rows().unwrap();
        assert_eq!((rows.count(), rows.width()), (24, 5));
        assert_eq!(rows.offset(12 + 2 * 4 + 3), 60 + 10 + 45);
        assert_eq!(layout(&[2, 3, 5], &[30, 10, 1]).rows().unwrap().axes(), [(6, 10)]);
        assert!(layout(&[2, 3], &[1, 2]).rows().is_none());
    }

    #[test]
    fn huge_layouts_are_refused_without_overflow() {
        assert!(Layout::contiguous("test", &[usize::MAX, 2]).is_err());
        assert!(Layout::contiguous("test", &[0, usize::MAX, 2]).is_err());
        assert_eq!(layout(&[3, 3], &[usize::MAX, 1]).end(), None);
    }
}
