//! Tensors as the TMA sees them.

use cudarc::driver::sys::{self, CUtensorMapDataType::*};
use xma_core::Result;
use xma_gpu::use_kernel;

use super::Hopper;
use crate::api::driver;

use_kernel!("pipeline/pipeline.cuh": TensorMap);
use_kernel!("pipeline/wgmma.cuh": LINE_BYTES);

/// One of the axes beside the dense one.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: usize,
    pub stride: usize,
}

impl Axis {
    pub const NONE: Self = Self { size: 1, stride: 0 };

    /// Whether a map can describe it, in elements of this size.
    pub fn is_mappable(self, element_bytes: usize) -> bool {
        let bytes = self.stride.saturating_mul(element_bytes);
        self.size < 1 << 30 && (self.size == 1 || (bytes.is_multiple_of(16) && (16..1 << 40).contains(&bytes)))
    }
}

impl TensorMap {
    pub const BLANK: Self = Self { opaque: [0; 16] };
}

impl Hopper {
    /// A map of 16-bit elements with line `y + z` at `(y, z)`. A box that starts at a negative `y` has that many lines of
    /// zeros, and then the lines from `z` on, so it can end at any line.
    pub(super) fn ragged_map(
        &self,
        address: u64,
        dense: usize,
        [line, outer]: [Axis; 2],
        lines: usize,
    ) -> Result<TensorMap> {
        let stride = if line.size == 1 { 8 } else { line.stride };
        self.map(address, 2, dense, [Axis { size: lines, stride }, line, outer], lines)
    }

    /// A map whose box is `lines` entries of the first of `axes`, each 128 bytes of the dense axis. The address is a
    /// multiple of 16, and the axes are mappable.
    pub(super) fn map(
        &self,
        address: u64,
        element_bytes: usize,
        dense: usize,
        axes: [Axis; 3],
        lines: usize,
    ) -> Result<TensorMap> {
        self.map_of_panels(address, element_bytes, dense, axes, [lines, 1])
    }

    /// The same, with a box that also has `panels` entries of the second axis.
    pub(super) fn map_of_panels(
        &self,
        address: u64,
        element_bytes: usize,
        dense: usize,
        axes: [Axis; 3],
        [lines, panels]: [usize; 2],
    ) -> Result<TensorMap> {
        let mut map = TensorMap::BLANK;
        let Some(device) = self.device else { return Ok(map) };
        let _current = device.enter()?;
        let sizes = [dense, axes[0].size, axes[1].size, axes[2].size].map(|size| size as u64);
        let strides = axes.map(|axis| if axis.size == 1 { 16 } else { (axis.stride * element_bytes) as u64 });
        let the_box = [(LINE_BYTES / element_bytes) as u32, lines as u32, panels as u32, 1];
        // SAFETY: the context is current, the arrays have an entry for each axis, and only `map` is written.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                if element_bytes == 1 { CU_TENSOR_MAP_DATA_TYPE_UINT8 } else { CU_TENSOR_MAP_DATA_TYPE_UINT16 },
                4,
                address as _,
                sizes.as_ptr(),
                strides.as_ptr(),
                the_box.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
        Ok(map)
    }
}
