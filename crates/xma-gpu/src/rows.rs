//! The launch plan of the row kernels, which are built on kernels/tile/rows.cuh.

use xma_core::View;

use crate::Kernel;
use crate::arguments::{Extent, Operand, is_regular, pack_of};
use crate::backend::Gpu;
use crate::kernel::Parameter;

const MOST_THREADS: usize = 1024;

/// How threads share the rows of some operands.
#[derive(Clone, Copy)]
pub(crate) struct RowPlan {
    pub extent: Extent,
    pub pack: usize,
    /// Threads of one block that share a row, and the blocks that do.
    pub lanes: usize,
    pub cluster: usize,
    pub held: usize,
    pub fits: bool,
    pub regular: bool,
}

impl RowPlan {
    /// Holds each row of `x` in registers if it can, with up to `most_held` packs a thread.
    pub fn holding(gpu: &Gpu, x: &View<'_>, operands: &[&dyn Operand], most_held: usize) -> Self {
        Self::streaming(x, operands, most_held).holding_up_to(gpu, most_held)
    }

    /// The same for the operands of another plan.
    pub fn holding_up_to(self, gpu: &Gpu, most_held: usize) -> Self {
        let plan = Self { cluster: 1, held: most_held, fits: false, ..self };
        let sharers = plan.sharers();
        // Several small blocks keep a multiprocessor busy while one of them reduces.
        let cluster =
            if sharers >= MOST_THREADS { (sharers / Kernel::THREADS).min(gpu.limits.cluster_blocks) } else { 1 };
        match sharers / cluster {
            lanes @ ..=MOST_THREADS => {
                Self { lanes, cluster, held: plan.packs().div_ceil(sharers), fits: true, ..plan }
            }
            // One row at a time for each multiprocessor, so that it is still in the cache when it is read again.
            _ => Self { lanes: MOST_THREADS, ..plan },
        }
    }

    /// Eight packs a thread, for aligned rows of more than `packs`. A forward pass with one input has the
    /// registers for that many loads in flight, and fewer warps then wait at each barrier.
    pub fn holding_many(gpu: &Gpu, x: &View<'_>, operands: &[&dyn Operand], packs: usize) -> Option<Self> {
        let is_long = Extent::of(x).width > packs * pack_of(operands);
        let plan = is_long.then(|| Self::holding(gpu, x, operands, 8))?;
        (plan.regular && plan.fits && plan.lanes < MOST_THREADS).then_some(plan)
    }

    /// Packs for a thread to hold: few, unless that takes a block so large that its barriers stall the multiprocessor.
    pub fn usual_held(x: &View<'_>) -> usize {
        if Extent::of(x).width * x.dtype().size() <= 2 * 16 * Kernel::THREADS { 2 } else { 4 }
    }

    /// For a kernel that reads each row only once.
    pub fn streaming(x: &View<'_>, operands: &[&dyn Operand], held: usize) -> Self {
        let pack = pack_of(operands);
        let plan = Self {
            extent: Extent::of(x),
            pack,
            lanes: 0,
            cluster: 1,
            held,
            fits: false,
            regular: is_regular(operands, pack),
        };
        Self { lanes: plan.sharers().min(Kernel::THREADS), ..plan }
    }

    /// Packs in a row, with room for its start not being aligned.
    pub fn packs(&self) -> usize {
        (self.extent.width + if self.regular { 0 } else { self.pack - 1 }).div_ceil(self.pack)
    }

    /// Enough threads to hold a row, and to read it 128 bytes at a time.
    fn sharers(&self) -> usize {
        self.packs().div_ceil(self.held).max(8).next_power_of_two()
    }

    pub fn threads(&self, gpu: &Gpu) -> usize {
        if self.lanes > gpu.warp() { self.lanes } else { Kernel::THREADS }
    }

    pub fn rows_at_once(&self, gpu: &Gpu) -> usize {
        self.threads(gpu) / self.lanes
    }

    /// Blocks, or clusters, for all the rows.
    pub fn groups(&self, gpu: &Gpu) -> usize {
        self.extent.rows.div_ceil(self.rows_at_once(gpu))
    }

    /// The kernel `name<N, LANES, HELD, FITS, rest...>`, with few enough registers that `resident_threads` fit on a
    /// multiprocessor.
    pub fn kernel(
        &self,
        gpu: &Gpu,
        file: &'static str,
        name: &'static str,
        rest: &[Parameter],
        resident_threads: usize,
    ) -> Kernel {
        let parameters = [self.pack.into(), self.lanes.into(), self.held.into(), self.fits.into()];
        let kernel = Kernel::new(file, name, parameters.iter().chain(rest))
            .with_regular(self.regular)
            .with_cluster(self.cluster);
        kernel.with_threads(self.threads(gpu)).with_resident_blocks((resident_threads / self.threads(gpu)).max(1))
    }
}
