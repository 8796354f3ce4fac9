//! Dense runs of elements whose dtype is known at run time. Kernels read and write them as f32, so one compiled loop
//! serves every mix of dtypes. `sweep!` spares the usual mixes its branches.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::{ptr, slice};

use half::{bf16, f16};
use xma_core::{DType, Element, View, ViewMut, Write};

use crate::simd::{self, LANES, Register, Vector, steps};
use crate::sweep::At;

/// Like `&[T]`.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    address: usize,
    len: usize,
    dtype: DType,
    borrow: PhantomData<&'a [u8]>,
}

/// Like `&mut [T]`.
pub struct RowMut<'a>(Row<'a>);

impl<'a> Row<'a> {
    /// # Safety
    /// `len` aligned elements at `address` must be readable, and not written by others, for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(address: usize, len: usize, dtype: DType) -> Self {
        Self { address, len, dtype, borrow: PhantomData }
    }

    /// All of a contiguous view.
    pub fn of(view: View<'a>) -> Self {
        assert!(view.is_contiguous());
        // SAFETY: a contiguous view lends just these elements.
        unsafe { Self::from_raw(view.address() as usize, view.len(), view.dtype()) }
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.address
    }

    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { address: self.address + range.start * self.dtype.size(), len: range.end - range.start, ..self }
    }

    /// One float.
    #[inline]
    pub fn get(self, at: usize) -> f32 {
        let address = self.slice(at..at + 1).address;
        // SAFETY: `slice` checked the index, and each arm reads its own dtype.
        unsafe {
            match self.dtype {
                DType::F32 => *(address as *const f32),
                DType::F16 => (*(address as *const f16)).to_f32(),
                DType::BF16 => (*(address as *const bf16)).to_f32(),
                _ => unreachable!("core admits only floats"),
            }
        }
    }

    /// One label, id or offset.
    #[inline]
    pub fn index(self, at: usize) -> i64 {
        let address = self.slice(at..at + 1).address;
        // SAFETY: `slice` checked the index, and each arm reads its own dtype.
        unsafe {
            match self.dtype {
                DType::I32 => (*(address as *const i32)).into(),
                DType::I64 => *(address as *const i64),
                _ => unreachable!("core admits only indices"),
            }
        }
    }

    /// One index, if it is from 0 to below `count`.
    #[inline]
    pub fn index_below(self, at: usize, count: usize) -> Option<usize> {
        usize::try_from(self.index(at)).ok().filter(|&index| index < count)
    }

    #[inline(always)]
    pub fn elements<T: Element>(self) -> &'a [T] {
        assert!(self.dtype == T::DTYPE && self.len > 0);
        // SAFETY: the row lends these elements.
        unsafe { slice::from_raw_parts(self.address as *const T, self.len) }
    }

    /// The floats from `at` on, with zeros past the end of the row.
    #[inline(always)]
    pub fn load<R: Register>(self, at: impl Into<At>) -> Vector<R> {
        let (at, padded) = (at.into(), &mut MaybeUninit::uninit());
        let (source, dtype) = match self.whole_vector(at) {
            Some(found) => found,
            None => (
                padded.write(padded_tail(self.address, self.len, at.index, self.float_size())).as_ptr() as usize,
                self.dtype,
            ),
        };
        // SAFETY: `source` holds a whole vector of the size that its arm reads.
        Vector(unsafe {
            match dtype {
                DType::F32 => R::load(source as _),
                DType::BF16 => R::load_bf16(source as _),
                _ => R::load_f16(source as _),
            }
        })
    }

    /// The address and the dtype of the vector at `at`, unless the row ends within it.
    #[inline(always)]
    fn whole_vector(self, At { index, whole }: At) -> Option<(usize, DType)> {
        let fits = index + LANES <= self.len;
        let Some(dtype) = whole else { return fits.then(|| (self.address + index * self.float_size(), self.dtype)) };
        assert!(fits && dtype == self.dtype);
        Some((self.address + index * Self { dtype, ..self }.float_size(), dtype))
    }

    /// Asks for the same place in the row that follows in memory, so that it arrives while this one is worked on.
    #[inline(always)]
    pub fn prefetch_next(self, at: At) {
        if let Some(dtype) = at.whole {
            simd::prefetch(self.address + (self.len + at.index) * Self { dtype, ..self }.float_size());
        }
    }

    /// Asks for a line now and then, two pages on. The processor's own guesses stop at the end of each page, and this
    /// starts them early on the next.
    #[inline(always)]
    pub fn prefetch_ahead(self, at: At) {
        const BYTES: usize = 8192;
        const EVERY: usize = 16 * LANES;
        if let Some(dtype) = at.whole.filter(|_| at.index.is_multiple_of(EVERY)) {
            simd::prefetch(self.address + at.index * Self { dtype, ..self }.float_size() + BYTES);
        }
    }

    /// Cheaper in a loop than the size of any dtype. Only floats are loaded or stored.
    #[inline(always)]
    fn float_size(self) -> usize {
        if self.dtype == DType::F32 { 4 } else { 2 }
    }
}

#[cold]
fn padded_tail(address: usize, len: usize, at: usize, size: usize) -> [f32; LANES] {
    let mut padded = [0.0; LANES];
    if at < len {
        let count = (len - at).min(LANES);
        // SAFETY: the elements from `at` on are in the row, and at most a vector of them is copied.
        unsafe {
            ptr::copy_nonoverlapping((address + at * size) as *const u8, padded.as_mut_ptr().cast(), count * size)
        };
    }
    padded
}

#[cold]
fn store_tail(address: usize, len: usize, at: usize, size: usize, padded: &[f32; LANES]) {
    if at < len {
        let count = (len - at).min(LANES);
        // SAFETY: the elements from `at` on are in the row, and at most a vector of them is copied.
        unsafe { ptr::copy_nonoverlapping(padded.as_ptr().cast(), (address + at * size) as *mut u8, count * size) };
    }
}

impl<'a> From<&'a [f32]> for Row<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        // SAFETY: the slice lends just these elements.
        unsafe { Self::from_raw(values.as_ptr() as usize, values.len(), DType::F32) }
    }
}

impl<'a> From<&'a mut [f32]> for RowMut<'a> {
    #[inline(always)]
    fn from(values: &'a mut [f32]) -> Self {
        // SAFETY: the slice lends just these elements, exclusively.
        unsafe { Self::from_raw(values.as_mut_ptr() as usize, values.len(), DType::F32) }
    }
}

impl<'a> RowMut<'a> {
    /// # Safety
    /// `len` aligned elements at `address` must be writable. Nothing else may use those that this row uses, for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(address: usize, len: usize, dtype: DType) -> Self {
        Self(Row { address, len, dtype, borrow: PhantomData })
    }

    /// All of a contiguous view.
    pub fn of(view: ViewMut<'a>) -> Self {
        assert!(view.is_contiguous());
        // SAFETY: a contiguous view lends just these elements, exclusively.
        unsafe { Self::from_raw(view.address() as usize, view.len(), view.dtype()) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn as_row(&self) -> Row<'_> {
        self.0
    }

    #[inline(always)]
    pub fn into_slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    #[inline(always)]
    pub fn into_elements<T: Element>(self) -> &'a mut [T] {
        assert!(self.0.dtype == T::DTYPE && self.0.len > 0);
        // SAFETY: the row holds these elements exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.address as *mut T, self.0.len) }
    }

    /// Writes one index, which its dtype must hold.
    pub fn set_index(&mut self, at: usize, value: i64) {
        match Self(self.0.slice(at..at + 1)) {
            one if self.0.dtype == DType::I32 => one.into_elements()[0] = value as i32,
            one => one.into_elements()[0] = value,
        }
    }

    /// Rounds and writes one float.
    #[inline]
    pub fn set(&mut self, at: usize, value: f32) {
        let address = self.0.slice(at..at + 1).address;
        // SAFETY: `slice` checked the index, and each arm writes its own dtype.
        unsafe {
            match self.0.dtype {
                DType::F32 => *(address as *mut f32) = value,
                DType::F16 => *(address as *mut f16) = f16::from_f32(value),
                DType::BF16 => *(address as *mut bf16) = bf16::from_f32(value),
                _ => unreachable!("core admits only floats"),
            }
        }
    }

    /// Rounds and writes the floats from `at` on, dropping those past the end of the row.
    #[inline(always)]
    pub fn store<R: Register>(&mut self, at: impl Into<At>, values: Vector<R>) {
        let at = at.into();
        if let Some((address, dtype)) = self.0.whole_vector(at) {
            // SAFETY: the row has a whole vector there.
            return unsafe { store_as(dtype, address as *mut u8, values) };
        }
        let mut padded = [0.0; LANES];
        // SAFETY: `padded` has room for a vector of any float.
        unsafe { store_as(self.0.dtype, padded.as_mut_ptr().cast(), values) };
        store_tail(self.0.address, self.0.len, at.index, self.0.float_size(), &padded);
    }

    /// [`store`](Self::store), after adding what the row holds if `write` says so.
    #[inline(always)]
    pub fn put<R: Register>(&mut self, at: impl Into<At> + Copy, values: Vector<R>, write: Write) {
        let values = if write == Write::Add { values + self.0.load(at) } else { values };
        self.store(at, values);
    }

    /// Sets or adds `scale · source`, which counts as zero past its end.
    pub fn assign_scaled(&mut self, source: Row<'_>, scale: f32, write: Write) {
        vectorized!(assign(self, source, scale, write));
    }

    /// Sets or adds `source`, which counts as zero past its end.
    pub fn assign<'s>(&mut self, source: impl Into<Row<'s>>, write: Write) {
        self.assign_scaled(source.into(), 1.0, write);
    }

    pub fn fill(&mut self, value: f32) {
        vectorized!(fill(self, value));
    }
}

/// # Safety
/// `target` must have room for a vector of `dtype`.
#[inline(always)]
unsafe fn store_as<R: Register>(dtype: DType, target: *mut u8, values: Vector<R>) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F32 => values.0.store(target.cast()),
            DType::BF16 => values.0.store_bf16(target.cast()),
            _ => values.0.store_f16(target.cast()),
        }
    }
}

/// [`RowMut::assign_scaled`], for use within a kernel.
#[inline(always)]
pub fn assign<R: Register>(target: &mut RowMut<'_>, source: Row<'_>, scale: f32, write: Write) {
    use DType::{BF16, F32};
    let (mut target, whole) = (RowMut(target.0), target.len().min(source.len) / LANES * LANES);
    macro_rules! whole_vectors {
        ($from:expr, $to:expr) => {{
            for index in steps(0..whole) {
                target.put(
                    At { index, whole: Some($to) },
                    source.load::<R>(At { index, whole: Some($from) }) * scale,
                    write,
                );
            }
            whole
        }};
    }
    let done = match (source.dtype, target.0.dtype) {
        _ if !R::IS_SIMD => 0,
        (F32, F32) => whole_vectors!(F32, F32),
        (F32, BF16) => whole_vectors!(F32, BF16),
        (BF16, F32) => whole_vectors!(BF16, F32),
        (BF16, BF16) => whole_vectors!(BF16, BF16),
        _ => 0,
    };
    for at in steps(done..target.len()) {
        target.put(at, source.load::<R>(at) * scale, write);
    }
}

#[inline(always)]
fn fill<R: Register>(target: &mut RowMut<'_>, value: f32) {
    let mut target = RowMut(target.0);
    sweep!(0..target.len(), [target], |at| target.store(at, Vector::<R>::splat(value)));
}

/// The rows of a view.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    first: Row<'a>,
    /// `None` for one row that holds the whole view.
    layout: Option<xma_core::backend::Rows>,
}

fn layout_of(view: View<'_>) -> xma_core::backend::Rows {
    view.rows().expect("core promises dense rows")
}

pub fn count_and_width(view: View<'_>) -> (usize, usize) {
    let layout = layout_of(view);
    (layout.count(), layout.width())
}

impl<'a> Rows<'a> {
    pub fn new(view: View<'a>) -> Self {
        Self::spanning(view, Some(layout_of(view)))
    }

    /// A contiguous view as one row.
    pub fn flat(view: View<'a>) -> Self {
        Self::spanning(view, None)
    }

    /// The caller chooses `'a`, which the view's elements must outlive.
    fn spanning(view: View<'_>, layout: Option<xma_core::backend::Rows>) -> Self {
        assert!(layout.is_some() || view.is_contiguous());
        let len = layout.map_or(view.len(), |layout| layout.width());
        Self { first: Row { address: view.address() as usize, len, dtype: view.dtype(), borrow: PhantomData }, layout }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.layout.as_ref().map_or(1, |layout| layout.count())
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.first.len
    }

    #[inline]
    pub fn row(&self, index: usize) -> Row<'a> {
        assert!(index < self.count());
        let offset = self.layout.as_ref().map_or(0, |layout| layout.offset(index));
        Row { address: self.first.address + offset * self.first.dtype.size(), ..self.first }
    }
}

/// The rows of a writable view, which threads share.
pub struct RowsMut<'a>(Rows<'a>);

impl<'a> RowsMut<'a> {
    pub fn new(view: ViewMut<'a>) -> Self {
        Self(Rows::spanning(view.view(), Some(layout_of(view.view()))))
    }

    /// A contiguous view as one row.
    pub fn flat(view: ViewMut<'a>) -> Self {
        Self(Rows::spanning(view.view(), None))
    }

    pub fn width(&self) -> usize {
        self.0.width()
    }

    /// # Safety
    /// No element that is used through the result may be used through anything else meanwhile.
    #[inline]
    pub unsafe fn row(&self, index: usize) -> RowMut<'_> {
        RowMut(self.0.row(index))
    }

    /// Gives every element of some rows one value.
    pub fn fill(self, (rows, value): (Range<usize>, f32)) {
        // SAFETY: each item has its own row.
        crate::parallel::items(rows.len(), self.width(), |row| unsafe { self.row(rows.start + row) }.fill(value));
    }

    /// A range of a [`flat`](Self::flat) view.
    ///
    /// # Safety
    /// As for [`row`](Self::row).
    #[inline]
    pub unsafe fn part(&self, range: Range<usize>) -> RowMut<'_> {
        RowMut(self.0.row(0).slice(range))
    }
}
