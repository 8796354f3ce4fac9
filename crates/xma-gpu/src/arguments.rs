//! Views as kernels take them.

use xma_core::{DType, View, ViewMut};

use crate::{Kernel, use_kernel};

use_kernel!("tile/memory.cuh": Divisor, Rows, Extent, AnyFloats, F32, F16, BF16, Indices);

/// A view, writable or not, that may be absent.
pub trait Operand {
    fn get(&self) -> Option<View<'_>>;

    /// `None` names the element type `none`.
    fn element(&self) -> Option<DType> {
        self.get().map(|view| view.dtype())
    }

    /// 0 if absent.
    fn pointer(&self) -> u64 {
        self.get().map_or(0, |view| view.address())
    }
}

impl Operand for View<'_> {
    fn get(&self) -> Option<View<'_>> {
        Some(*self)
    }
}

impl Operand for ViewMut<'_> {
    fn get(&self) -> Option<View<'_>> {
        Some(self.view())
    }
}

impl<T: Operand> Operand for Option<T> {
    fn get(&self) -> Option<View<'_>> {
        self.as_ref()?.get()
    }
}

/// Stands for a tensor that a pass does not have.
pub(crate) const ABSENT: Option<View<'static>> = None;

fn rows_of(view: &View<'_>) -> xma_core::backend::Rows {
    view.rows().expect("xma-core promises dense rows")
}

impl Divisor {
    pub fn of(divisor: usize) -> Self {
        let shift = divisor.next_power_of_two().ilog2();
        let rounded = (1u128 << (63 + shift)).checked_div(divisor as u128).map_or(0, |exact| (exact as u64 | 63) + 1);
        Self { reciprocal: rounded | u64::from(shift) }
    }
}

impl Rows {
    pub fn of(operand: &dyn Operand) -> Self {
        let Some(view) = operand.get() else { return Self::default() };
        let (rows, mut run) = (rows_of(&view), 1);
        let stride = rows.axes().first().map_or(0, |axis| axis.1);
        let mut result = Self { address: view.address(), stride, ..Self::default() };
        for (place, axes) in rows.axes().windows(2).enumerate() {
            let [(size, inner), (_, outer)] = [axes[0], axes[1]];
            run *= size;
            result.runs[place] = Divisor::of(run);
            result.jumps[place] = outer as i64 - (size * inner) as i64;
        }
        result
    }
}

impl Extent {
    pub fn of(view: &View<'_>) -> Self {
        let rows = rows_of(view);
        Self { rows: rows.count(), width: rows.width() }
    }
}

/// Elements that a thread takes at once: 16 bytes of the narrowest type.
pub(crate) fn pack_of(operands: &[&dyn Operand]) -> usize {
    16 / operands.iter().filter_map(|operand| operand.element()).map(DType::size).min().unwrap_or(4)
}

/// Whether the rows of every operand are evenly spaced, and made of whole, aligned packs.
pub(crate) fn is_regular(operands: &[&dyn Operand], pack: usize) -> bool {
    operands.iter().filter_map(|operand| operand.get()).all(|view| {
        let rows = rows_of(&view);
        let strides = rows.axes().iter().map(|axis| axis.1);
        rows.axes().len() <= 1
            && view.address().is_multiple_of(16)
            && strides.chain([rows.width()]).all(|length| length.is_multiple_of(pack))
    })
}

/// The launch plan of an elementwise kernel.
pub(crate) struct Elementwise<const N: usize> {
    pub extent: Extent,
    pub rows: [Rows; N],
    pub pack: usize,
    regular: bool,
    operands: usize,
}

impl<const N: usize> Elementwise<N> {
    /// Covers the shape of `shaped`. Contiguous tensors are one long row, so that odd widths are vectorised too.
    pub fn new(shaped: &View<'_>, operands: [&dyn Operand; N]) -> Self {
        let views = || operands.iter().filter_map(|operand| operand.get());
        let widest = pack_of(&operands);
        // An operand that interleaves two tensors has twice the elements, and is still read 16 bytes at a time.
        let pack = if views().any(|view| view.len() > shaped.len()) { widest / 2 } else { widest };
        let (extent, regular) = if views().all(|view| view.is_contiguous()) {
            let aligned = views().all(|view| view.address().is_multiple_of(16));
            // The width decides, so that a new number of rows compiles nothing. A fill loads nothing, and gains nothing.
            let is_whole = views().count() > 1 && shaped.shape().last().is_some_and(|width| width.is_multiple_of(pack));
            (Extent { rows: 1, width: shaped.len() }, aligned && is_whole)
        } else {
            (Extent::of(shaped), is_regular(&operands, widest))
        };
        // The last axis of positions, labels and ids counts tokens.
        let regular = regular && !shaped.dtype().is_index();
        Self { extent, rows: operands.map(Rows::of), pack, regular, operands: views().count() }
    }

    /// Memory is kept busy by many resident threads, so a regular kernel is held to few registers.
    pub fn fitted(&self, kernel: Kernel) -> Kernel {
        let resident_blocks = match self.operands {
            _ if !self.regular => 1,
            ..=2 => 8,
            3 => 6,
            _ => 5,
        };
        kernel.with_regular(self.regular).with_resident_blocks(resident_blocks)
    }
}

impl AnyFloats {
    pub fn of(operand: &dyn Operand) -> Self {
        let dtype = match operand.element() {
            Some(DType::F16) => F16,
            Some(DType::BF16) => BF16,
            _ => F32,
        };
        Self { address: operand.pointer(), dtype }
    }
}

impl Indices {
    pub fn of(view: &View<'_>) -> Self {
        Self { address: view.address(), wide: (view.dtype() == DType::I64).into() }
    }
}
