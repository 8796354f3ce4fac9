use std::fmt;
use std::marker::PhantomData;

use half::{bf16, f16};

use crate::buffer::Allocation;
use crate::layout::{Layout, Rows};
use crate::ops::CopyInto;
use crate::{Buffer, DType, Element, Error, Result, Tensor};

/// A borrowed, read-only tensor: a buffer, a dtype, an offset, a shape and strides.
///
/// Every element lies within the buffer. Offsets and strides count elements.
#[derive(Clone, Copy)]
pub struct View<'a> {
    buffer: &'a Allocation,
    dtype: DType,
    layout: Layout,
}

/// A borrowed tensor that an op may write. No two of its indices name one element.
pub struct ViewMut<'a> {
    view: View<'a>,
    unique: PhantomData<&'a mut Buffer>,
}

macro_rules! accessors {
    ($($inner:ident)?) => {
        /// The type of the elements.
        pub fn dtype(&self) -> DType {
            self$(.$inner)?.dtype
        }

        /// The size of each axis.
        pub fn shape(&self) -> &[usize] {
            self$(.$inner)?.layout.shape()
        }

        /// Elements from one entry of each axis to the next.
        pub fn strides(&self) -> &[usize] {
            self$(.$inner)?.layout.strides()
        }

        /// Elements from the start of the buffer to the first element.
        pub fn offset(&self) -> usize {
            self$(.$inner)?.layout.offset
        }

        /// The number of elements.
        pub fn len(&self) -> usize {
            self$(.$inner)?.layout.len()
        }

        /// Whether there are no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Whether the elements are in row-major order with no gaps.
        pub fn is_contiguous(&self) -> bool {
            self$(.$inner)?.layout.is_contiguous()
        }

        /// The address of the first element, on backends that have addresses.
        #[inline]
        pub fn address(&self) -> u64 {
            self$(.$inner)?.buffer.address() + (self.offset() * self.dtype().size()) as u64
        }

        /// The view as dense rows, or `None` if its last axis has gaps or its other axes are too irregular.
        #[inline]
        pub fn rows(&self) -> Option<Rows> {
            self$(.$inner)?.layout.rows()
        }

        /// Entries `start..start + len` of an axis.
        pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Result<Self> {
            self$(.$inner)?.layout = self$(.$inner)?.layout.narrow("narrow", axis, start, len)?;
            Ok(self)
        }

        /// One entry of an axis, with that axis removed.
        pub fn select(mut self, axis: usize, index: usize) -> Result<Self> {
            self$(.$inner)?.layout = self$(.$inner)?.layout.select(axis, index)?;
            Ok(self)
        }

        /// The same elements with two axes swapped.
        pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
            self$(.$inner)?.layout = self$(.$inner)?.layout.transpose(first, second)?;
            Ok(self)
        }

        /// The same elements, in the same order, under another shape. Fails if that would need a copy.
        pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
            self$(.$inner)?.layout = self$(.$inner)?.layout.reshape(shape)?;
            Ok(self)
        }

        /// The entries of an axis before `at`, and those from `at` on.
        pub fn split(self, axis: usize, at: usize) -> Result<(Self, Self)> {
            let layout = self$(.$inner)?.layout;
            let (mut head, mut tail) = (Self { ..self }, Self { ..self });
            head$(.$inner)?.layout = layout.narrow("split", axis, 0, at)?;
            tail$(.$inner)?.layout = layout.narrow("split", axis, at, layout.shape()[axis] - at)?;
            Ok((head, tail))
        }
    };
}

impl<'a> View<'a> {
    /// A view of any part of a buffer.
    #[inline]
    pub fn new(buffer: &'a Buffer, dtype: DType, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::within(buffer, dtype, offset, shape, strides)
    }

    /// Other elements of the same buffer, from `offset` past this view's first. The caller must hold them too.
    pub(crate) fn restrided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::within(self.buffer, self.dtype, self.offset() + offset, shape, strides)
    }

    /// The memory of these f32 elements, as twice as many of 16 bits.
    pub(crate) fn as_halves(self, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::within(self.buffer, dtype, 2 * self.offset(), shape, strides)
    }

    #[inline(always)]
    fn within(buffer: &'a Allocation, dtype: DType, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let layout = Layout::new("view", offset, shape, strides)?;
        let capacity = buffer.bytes() / dtype.size();
        if layout.end().is_none_or(|end| end > capacity) {
            let given = format!("value {strides:?} with shape {shape:?} at offset {offset}");
            return Err(Error::invalid_argument(
                "view",
                "strides",
                given,
                format!("a view within {capacity} elements"),
            ));
        }
        if layout.len() > 0 && !buffer.address().is_multiple_of(dtype.size() as u64) {
            let given = format!("address {:#x}", buffer.address());
            return Err(Error::invalid_argument("view", "buffer", given, format!("an address aligned for {dtype}")));
        }
        Ok(Self::trusted(buffer, dtype, layout))
    }

    pub(crate) fn trusted(buffer: &'a Allocation, dtype: DType, layout: Layout) -> Self {
        Self { buffer, dtype, layout }
    }

    accessors!();

    /// The memory that holds the elements.
    pub fn buffer(&self) -> &'a Allocation {
        self.buffer
    }

    /// Repeats axes of size 1 and adds leading axes, as NumPy broadcasts, without a copy.
    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.broadcast_to(shape)?, ..self })
    }

    /// A contiguous copy on the same stream.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let stream = self.buffer.stream();
        let mut tensor = Tensor::empty(stream, self.dtype, self.shape())?;
        CopyInto::new(*self, tensor.view_mut()).run(stream)?;
        Ok(tensor)
    }

    /// Waits for the stream and returns the elements in row-major order. `T` must be the view's dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        crate::check::Check("to_vec").dtype("view", *self, T::DTYPE)?;
        let mut values = crate::tensor::host_vec(self.len())?;
        values.resize(self.len(), T::zeroed());
        self.read_bytes(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Like [`to_vec`](Self::to_vec) for any float dtype, widened to f32.
    pub fn to_f32_vec(&self) -> Result<Vec<f32>> {
        match self.dtype {
            DType::F16 => crate::tensor::converted(&self.to_vec::<f16>()?, f16::to_f32),
            DType::BF16 => crate::tensor::converted(&self.to_vec::<bf16>()?, bf16::to_f32),
            DType::F8E4M3 => crate::tensor::converted(&self.to_vec()?, crate::f8e4m3::to_f32),
            _ => crate::check::Check("to_f32_vec").float("view", *self).and_then(|()| self.to_vec()),
        }
    }

    /// Waits for the stream and fills `bytes` with the elements in row-major order.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_byte_count("read_bytes", bytes.len())?;
        self.buffer.stream().check_outside_graphs("read")?;
        if !self.is_contiguous() {
            return self.to_tensor()?.view().read_bytes(bytes);
        }
        let stream = self.buffer.stream();
        if !bytes.is_empty() {
            // SAFETY: a view lies within its buffer, and no `ViewMut` of its elements exists beside it.
            unsafe { stream.backend().read(&**self.buffer.storage(), self.offset() * self.dtype.size(), bytes)? };
        }
        stream.synchronize()
    }

    fn check_byte_count(&self, op: &'static str, bytes: usize) -> Result<()> {
        if bytes == self.len() * self.dtype.size() {
            return Ok(());
        }
        let expected = format!("{} bytes for {} {:?}", self.len() * self.dtype.size(), self.dtype, self.shape());
        Err(Error::invalid_argument(op, "values", format!("{bytes} bytes"), expected))
    }
}

impl<'a> ViewMut<'a> {
    /// A writable view of any part of a buffer.
    #[inline]
    pub fn new(
        buffer: &'a mut Buffer,
        dtype: DType,
        offset: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let view = View::new(buffer, dtype, offset, shape, strides)?;
        if view.layout.may_overlap() {
            let given = format!("value {strides:?} with shape {shape:?}");
            return Err(Error::invalid_argument("view_mut", "strides", given, "a view that does not overlap itself"));
        }
        Ok(Self::trusted(view))
    }

    /// The caller must be the only holder of the view's elements.
    pub(crate) fn trusted(view: View<'a>) -> Self {
        Self { view, unique: PhantomData }
    }

    /// The same elements for as long as this view's borrow. It must not be read while they are being written.
    pub(crate) fn alias(&self) -> View<'a> {
        self.view
    }

    /// The same, to be replaced only by a view whose elements the caller alone holds.
    pub(crate) fn replaceable(&mut self) -> &mut View<'a> {
        &mut self.view
    }

    accessors!(view);

    /// The same elements, read-only.
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// A shorter borrow of the same elements, to hand to one op and keep this view for the next.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut::trusted(self.view)
    }

    /// Queues a copy of host values, in row-major order, into the view. `T` must be the view's dtype.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        crate::check::Check("write").dtype("view", self.view, T::DTYPE)?;
        self.write_bytes(bytemuck::cast_slice(values))
    }

    /// Like [`write`](Self::write), from the elements' bytes.
    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.view.check_byte_count("write", bytes.len())?;
        let buffer = self.view.buffer;
        buffer.stream().check_outside_graphs("write")?;
        if bytes.is_empty() {
            return Ok(());
        }
        if !self.is_contiguous() {
            let dense = Tensor::from_bytes(buffer.stream(), self.dtype(), self.shape(), bytes)?;
            return CopyInto::new(dense.view(), self.reborrow()).run(buffer.stream());
        }
        // SAFETY: a view lies within its buffer, and this one is the only holder of its elements.
        unsafe { buffer.stream().backend().write(&**buffer.storage(), self.offset() * self.dtype().size(), bytes) }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} with strides {:?} on {}",
            self.dtype,
            self.shape(),
            self.strides(),
            self.buffer.stream().device()
        )
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.fmt(f)
    }
}
