//! The gated recurrences: kernels/recurrent.

use super::prelude::*;

use_kernel!("recurrent/gated_scan.cu": RingArguments);
use_kernel!("recurrent/gated_group.cu": GroupArguments);
use_kernel!("recurrent/gated.cu": SpanArguments);

const WARPGROUP: usize = 128;

/// The axes of a per-token tensor beside the last, the tokens' first.
fn axes(tensor: &Tokens, scan: &GatedArguments) -> [Axis; 3] {
    let batch = if scan.sequences.offsets == 0 { scan.sequences.count } else { 1 };
    [
        Axis { size: scan.sequences.length, stride: tensor.token_stride },
        Axis { size: scan.heads / tensor.readers, stride: tensor.head_stride },
        Axis { size: batch, stride: tensor.batch_stride },
    ]
}

impl Hopper {
    /// A map whose box is `tokens` of one head. It is blank if the tensor is absent.
    fn tokens_map(&self, tensor: &Tokens, width: usize, tokens: usize, scan: &GatedArguments) -> Result<TensorMap> {
        match tensor.data.address {
            0 => Ok(TensorMap::BLANK),
            address => self.map(address, 2, width, axes(tensor, scan), tokens),
        }
    }
}

impl GatedKernels for Hopper {
    fn depth(&self, scan: &Scan<'_>) -> usize {
        // With a decay for each channel, whole warpgroups take the channels.
        if (65..=96).contains(&scan.shape.key) && !scan.is_per_channel() {
            96
        } else {
            scan.shape.key.next_power_of_two()
        }
    }

    fn scan(&self, shape: ScanTiles, blocks: usize) -> Option<GatedScanKernel> {
        // A deep state leaves no registers for the reads of a second tile.
        let tiles = if shape.per_channel || shape.depth > 128 { 1 } else { 2 };
        let (shape, limits) = (ScanTiles { tiles, ..shape }, self.gpu.limits());
        let most = if shape.strip == 64 && shape.depth <= 128 { blocks.min(2) } else { 1 };
        // One warpgroup of scanners, alone on its processor, leaves registers for a second of preparers.
        let is_alone = shape.strip == 64 && shape.depth <= 128 && blocks == 1;
        let most_preparers = if is_alone && shape.is_delta && !shape.per_channel { 7 } else { 3 };
        let shared_bytes = |[preparers, slots, value_slots, parks]: [usize; 4]| {
            let rings = slots * (shape.keys_bytes() + shape.notes_bytes() + 24) + value_slots * shape.values_bytes();
            let parked = if parks == 1 { 2 * shape.strip * shape.depth } else { 128 };
            (rings + parked + preparers * shape.scratch_bytes()).next_multiple_of(16)
        };
        // Preparers, slots for keys, slots for values, and whether checkpoints are parked.
        let deepest = |resident: usize| {
            let rings = [[12, 8], [10, 6], [8, 5], [7, 4], [6, 4], [5, 4], [5, 3], [4, 3]];
            let parking = rings.map(|[slots, value_slots]| {
                [most_preparers.min(slots - 1), slots, value_slots, shape.has_checkpoints().into()]
            });
            let mut rings = parking.into_iter().chain([[3, 4, 3, 0]]);
            rings.find(|&ring| limits.resident_blocks(shared_bytes(ring)) >= resident).map(|ring| (ring, resident))
        };
        let (ring, resident) = (1..=most).rev().find_map(deepest)?;
        let kernel = (shape.kernel("recurrent/gated_scan.cu", "gated_scan_ring", ring).taking::<RingArguments>())
            .with_threads(2 * shape.strip + (ring[0] + 1).div_ceil(4) * WARPGROUP)
            .overlapping()
            .with_own_carveout(true)
            .with_resident_blocks(resident)
            .with_planned_shared_bytes(shared_bytes(ring));
        Some(GatedScanKernel { shape, kernel, resident })
    }

    fn launch_scan(&self, plan: &GatedScanKernel, blocks: usize, scan: &GatedArguments) -> Result<()> {
        let map = |tensor: &Tokens, width| self.tokens_map(tensor, width, plan.shape.chunk(), scan);
        let [values, results, even, odd] = plan.shape.value_tensors(scan).map(|tensor| map(&tensor, scan.value));
        let [q, k] = [scan.q, scan.k].map(|tensor| map(&tensor, scan.key));
        let arguments =
            RingArguments { q: q?, k: k?, values: values?, results: results?, residuals: [even?, odd?], scan: *scan };
        self.launch(plan.kernel, blocks, &arguments)
    }

    fn span(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new("recurrent/gated.cu", "gated_span_wgmma", parameters)
            .overlapping()
            .with_own_carveout(true)
            .taking::<SpanArguments>()
    }

    fn launch_span(&self, kernel: Kernel, span: usize, scan: &GatedArguments) -> Result<()> {
        let map = |tensor: &Tokens, width| self.tokens_map(tensor, width, span, scan);
        let [q, k] = [scan.q, scan.k].map(|tensor| map(&tensor, scan.key));
        let [dv, dy, even, odd] = [scan.dv, scan.y, scan.z[0], scan.z[1]].map(|tensor| map(&tensor, scan.value));
        let arguments = SpanArguments { q: q?, k: k?, dv: dv?, dy: dy?, z: [even?, odd?], scan: *scan };
        self.launch(kernel, scan.span_jobs, &arguments)
    }

    fn group(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new("recurrent/gated_group.cu", "gated_group_wgmma", parameters)
            .overlapping()
            .with_own_carveout(true)
            .taking::<GroupArguments>()
    }

    fn launch_group(&self, kernel: Kernel, span: usize, scan: &GatedArguments) -> Result<()> {
        let map = |tensor: &Tokens, width| self.tokens_map(tensor, width, span, scan);
        let [q, k] = [scan.q, scan.k].map(|tensor| map(&tensor, scan.key));
        let [v, dy] = [scan.v, scan.y].map(|tensor| map(&tensor, scan.value));
        self.launch(kernel, scan.span_jobs, &GroupArguments { maps: [q?, k?, v?, dy?], scan: *scan })
    }

    fn reads(&self, parameters: &[Parameter]) -> Kernel {
        Kernel::new("recurrent/gated.cu", "gated_reads_wgmma", parameters)
    }
}

/// Whether whole warpgroups suit the heads, and maps can describe the per-token tensors, which are regular.
pub(super) fn suits(shape: &ScanShape, tensors: &[View<'_>]) -> bool {
    let is_mappable = |view: &View<'_>| {
        (0..3).all(|axis| Axis { size: view.shape()[axis], stride: view.strides()[axis] }.is_mappable(2))
    };
    shape.key.min(shape.value) > 32 && tensors.iter().all(is_mappable)
}
