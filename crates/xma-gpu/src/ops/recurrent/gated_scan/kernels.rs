//! The gated kernels on the matrix cores that a backend may replace, and the shared ones.

use super::tiles::{TILE, operand_bytes, panel_width};
use super::{GatedArguments, OUTPUTS, RESIDUALS, REVERSE};
use crate::kernel::Parameter;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::Tokens;

/// The kernels' `ScanPlan`.
#[derive(Clone, Copy)]
pub struct ScanTiles {
    pub kind: usize,
    /// That of the tokens.
    pub dtype: DType,
    /// The key's width as the kernels see it.
    pub depth: usize,
    /// The columns of a state that a block takes.
    pub strip: usize,
    /// The tiles of tokens in a chunk.
    pub tiles: usize,
    /// Tokens between checkpoints.
    pub span: usize,
    pub is_delta: bool,
    pub normalizes: bool,
    pub per_channel: bool,
    pub is_regular: bool,
}

impl ScanTiles {
    pub fn chunk(&self) -> usize {
        self.tiles * TILE
    }

    pub fn has_checkpoints(&self) -> bool {
        self.kind != OUTPUTS
    }

    pub fn keys_bytes(&self) -> usize {
        let rows = 1 + usize::from(self.kind != RESIDUALS) + usize::from(self.per_channel && self.is_delta);
        operand_bytes(self.dtype)
            * rows
            * self.chunk()
            * if self.per_channel { self.depth } else { panel_width(self.depth) }
    }

    pub fn values_bytes(&self) -> usize {
        operand_bytes(self.dtype) * self.chunk() * self.strip * if self.kind == REVERSE { 2 } else { 1 }
    }

    pub fn notes_bytes(&self) -> usize {
        let triangle = operand_bytes(self.dtype) * self.tiles * (self.tiles + 1) / 2 * TILE * TILE;
        let prepared = (1 + usize::from(self.is_delta)) * triangle + 16 * self.chunk() + 16;
        let shares = if self.kind == REVERSE { self.strip / TILE } else { 1 };
        prepared + 4 * (shares * self.chunk() + if self.per_channel { self.depth } else { 4 })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.tiles * (80 * if self.is_delta { TILE } else { 1 } + 16 + 20 * TILE)
    }

    /// v or dy; y or dv; and the even and the odd heads' residuals. All but the first may be absent.
    pub fn value_tensors(&self, arguments: &GatedArguments) -> [Tokens; 4] {
        let (&GatedArguments { v, y, dv, z: [even, odd], .. }, absent) = (arguments, Tokens::default());
        match self.kind {
            OUTPUTS => [v, y, absent, absent],
            RESIDUALS => [v, absent, even, odd],
            _ => [y, dv, even, odd],
        }
    }

    /// A kernel whose template arguments are `own`, and then these.
    pub fn kernel<const N: usize>(&self, file: &'static str, name: &'static str, own: [usize; N]) -> Kernel {
        let numbers = own.into_iter().chain([self.kind, self.depth, self.strip, self.tiles, self.span]);
        let flags = [self.is_delta, self.normalizes, self.per_channel].map(Parameter::from);
        Kernel::new(file, name, &Vec::from_iter(numbers.map(Parameter::from).chain(flags)))
            .with_element(self.dtype)
            .with_regular(self.is_regular)
    }
}

/// A scan's kernel, and how many of its blocks a processor holds.
#[derive(Clone, Copy)]
pub struct GatedScanKernel {
    pub shape: ScanTiles,
    pub kernel: Kernel,
    pub resident: usize,
}

/// The kernels of kernels/gated/tiles.cu, or a backend's own with the same results.
pub trait GatedKernels {
    /// The width that keys are padded to. Few widths mean few kernels.
    fn depth(&self, scan: &Scan<'_>) -> usize;
    /// A scan that fits the device, with room for up to `blocks` on a processor. It chooses the chunk.
    fn scan(&self, shape: ScanTiles, blocks: usize) -> Option<GatedScanKernel>;
    fn launch_scan(&self, plan: &GatedScanKernel, blocks: usize, arguments: &GatedArguments) -> Result<()>;
    /// The kernel of a `SpanPlan`, which has named its argument.
    fn span(&self, parameters: &[Parameter]) -> Kernel;
    fn launch_span(&self, kernel: Kernel, span: usize, arguments: &GatedArguments) -> Result<()>;
    /// The kernel of a `GroupBlock`, which has named its argument.
    fn group(&self, parameters: &[Parameter]) -> Kernel;
    fn launch_group(&self, kernel: Kernel, span: usize, arguments: &GatedArguments) -> Result<()>;
    /// The kernel of a `ReadsPlan`.
    fn reads(&self, parameters: &[Parameter]) -> Kernel;
}

const FILE: &str = "gated/tiles.cu";

impl GatedKernels for Gpu {
    fn depth(&self, scan: &Scan<'_>) -> usize {
        if scan.shape.key <= TILE { TILE } else { scan.shape.key.next_multiple_of(32) }
    }

    fn scan(&self, shape: ScanTiles, blocks: usize) -> Option<GatedScanKernel> {
        // A warp that makes its own products gains nothing from longer chunks.
        let shape = ScanTiles { tiles: 1, ..shape };
        let keys = if shape.per_channel { 2 } else { 3 } * shape.keys_bytes();
        let each = keys + 2 * (shape.values_bytes() + shape.notes_bytes()) + shape.scratch_bytes();
        let most = if blocks > 1 && shape.strip <= 64 && shape.depth <= 128 { 2 } else { 4 };
        // One feeding warp cannot keep up with a wide strip.
        let least = if shape.strip > 64 { 2 } else { 1 };
        let chunks = (least..=most).rfind(|chunks| chunks * each <= self.limits.shared_bytes)?;
        let threads = (shape.strip / TILE + chunks) * self.warp();
        let by_registers = if shape.depth > 128 || shape.dtype != DType::BF16 { 256 } else { 384 } / threads;
        let resident = self.limits.resident_blocks(chunks * each).min(by_registers).max(1);
        let kernel = (shape.kernel(FILE, "gated_scan_tiles", [chunks]).taking::<GatedArguments>())
            .with_threads(threads)
            .with_resident_blocks(resident)
            .with_planned_shared_bytes(chunks * each);
        Some(GatedScanKernel { shape, kernel, resident })
    }

    fn launch_scan(&self, plan: &GatedScanKernel, blocks: usize, arguments: &GatedArguments) -> Result<()> {
        self.launch(plan.kernel, blocks, arguments)
    }

    fn span(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new(FILE, "gated_span_tiles", parameters).taking::<GatedArguments>()
    }

    fn launch_span(&self, kernel: Kernel, _: usize, arguments: &GatedArguments) -> Result<()> {
        self.launch(kernel, arguments.span_jobs, arguments)
    }

    fn group(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new("gated/group.cu", "gated_group_tiles", parameters).taking::<GatedArguments>()
    }

    fn launch_group(&self, kernel: Kernel, _: usize, arguments: &GatedArguments) -> Result<()> {
        self.launch(kernel, arguments.span_jobs, arguments)
    }

    fn reads(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new(FILE, "gated_reads_tiles", parameters)
    }
}
