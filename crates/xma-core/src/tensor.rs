use half::{bf16, f16};

use crate::layout::Layout;
use crate::ops::Fill;
use crate::{Buffer, DType, Element, Error, Result, Stream, View, ViewMut};

/// An owned, contiguous tensor on one stream. Ops take its [`view`](Self::view) or [`view_mut`](Self::view_mut).
pub struct Tensor {
    buffer: Buffer,
    dtype: DType,
    layout: Layout,
}

impl Tensor {
    /// A tensor whose values are unspecified until they are written.
    pub fn empty(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous("tensor", shape)?;
        Ok(Self { buffer: Buffer::allocate(stream, layout.len() * dtype.size())?, dtype, layout })
    }

    /// A tensor of zeros.
    pub fn zeros(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::full(stream, dtype, shape, 0.0)
    }

    /// A tensor with one value throughout.
    pub fn full(stream: &Stream, dtype: DType, shape: &[usize], value: f64) -> Result<Self> {
        let mut tensor = Self::empty(stream, dtype, shape)?;
        Fill::new(tensor.view_mut(), value).run(stream)?;
        Ok(tensor)
    }

    /// Copies host values, in row-major order.
    pub fn from_slice<T: Element>(stream: &Stream, shape: &[usize], values: &[T]) -> Result<Self> {
        if Layout::contiguous("tensor", shape)?.len() != values.len() {
            let given = format!("{} elements", values.len());
            return Err(Error::invalid_argument(
                "tensor",
                "values",
                given,
                format!("enough to fill {shape:?} exactly"),
            ));
        }
        Self::from_bytes(stream, T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Copies host values, rounded to the nearest value of a float dtype.
    pub fn from_f32(stream: &Stream, dtype: DType, shape: &[usize], values: &[f32]) -> Result<Self> {
        match dtype {
            DType::F32 => Self::from_slice(stream, shape, values),
            DType::F16 => Self::from_slice(stream, shape, &converted(values, f16::from_f32)?),
            DType::BF16 => Self::from_slice(stream, shape, &converted(values, bf16::from_f32)?),
            DType::F8E4M3 => Self::from_slice(stream, shape, &converted(values, crate::f8e4m3::from_f32)?),
            _ => Err(Error::invalid_argument("tensor", "dtype", format!("value {dtype}"), "f32, f16, bf16 or f8e4m3")),
        }
    }

    /// Copies the elements' bytes, in row-major order.
    pub fn from_bytes(stream: &Stream, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let mut tensor = Self::empty(stream, dtype, shape)?;
        tensor.view_mut().write_bytes(bytes)?;
        Ok(tensor)
    }

    /// A copy on another stream, of any backend. It goes through the host and waits for this tensor's stream.
    pub fn to_stream(&self, stream: &Stream) -> Result<Self> {
        let mut bytes = host_vec(self.buffer.bytes())?;
        bytes.resize(self.buffer.bytes(), 0);
        self.view().read_bytes(&mut bytes)?;
        Self::from_bytes(stream, self.dtype, self.shape(), &bytes)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The stream that this tensor belongs to.
    pub fn stream(&self) -> &Stream {
        self.buffer.stream()
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(shape)?, ..self })
    }

    /// Borrows the whole tensor.
    pub fn view(&self) -> View<'_> {
        View::trusted(&self.buffer, self.dtype, self.layout)
    }

    /// Borrows the whole tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::trusted(self.view())
    }

    /// Borrows elements at any offset and strides.
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<View<'_>> {
        View::new(&self.buffer, self.dtype, offset, shape, strides)
    }

    /// Borrows elements at any offset and strides for writing.
    pub fn strided_mut(&mut self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<ViewMut<'_>> {
        ViewMut::new(&mut self.buffer, self.dtype, offset, shape, strides)
    }

    /// See [`View::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// See [`View::to_f32_vec`].
    pub fn to_f32_vec(&self) -> Result<Vec<f32>> {
        self.view().to_f32_vec()
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape(), self.stream().device())
    }
}

/// An empty vector with room for `len` values, or an error where `Vec::with_capacity` would abort.
pub(crate) fn host_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::out_of_memory("host", len * size_of::<T>()))?;
    Ok(values)
}

pub(crate) fn converted<A: Copy, B>(values: &[A], convert: impl Fn(A) -> B) -> Result<Vec<B>> {
    let mut result = host_vec(values.len())?;
    result.extend(values.iter().copied().map(convert));
    Ok(result)
}
