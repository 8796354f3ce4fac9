//! Paged attention with one query for each sequence: kernels/attention/paged_decode.cu.

use super::prelude::*;

use_kernel!("attention/paged_decode.cu": PagedDecodeArguments, OCTET, MOST_ROWS, LARGEST_CLUSTER);

const WARPS: usize = 4;
/// A block with fewer would spend most of its time on starting and ending.
const LEAST_KEYS: usize = 64;
/// About what memory delivers between one kernel's last load and the next one's first.
const PREFETCH_BYTES: usize = 10 << 20;

pub(super) fn suits(op: &PagedAttention<'_>) -> bool {
    let Ok(PagedAttentionShape { sequences, heads, kv_heads, dim, blocks, block_size, longest, .. }) = op.shape()
    else {
        return false;
    };
    op.cu_seqlens_q.is_none()
        && (op.q.dtype().size() == 2 && [op.q.dtype(), DType::F8E4M3].contains(&op.k_cache.dtype()))
        && (dim >= 64 && (dim * op.k_cache.dtype().size()).is_multiple_of(64) && heads / kv_heads <= MOST_ROWS)
        && (blocks > 0 && block_size.is_multiple_of(OCTET))
        && [op.q, op.k_cache, op.v_cache].into_iter().all(|view| have_whole_packs([view], 16 / view.dtype().size()))
        && [op.k_cache, op.v_cache].iter().all(|cache| cache.strides()[1] < 1 << 24)
        && (sequences * kv_heads).max(longest) < 1 << 28
}

/// The blocks that fit in a multiprocessor's registers.
fn resident_blocks(op: &PagedAttention<'_>, dim: usize) -> usize {
    if dim > 128 || op.k_cache.dtype() == DType::F8E4M3 { 2 } else { 3 }
}

/// A call as the plan sees it. Lengths are not known here, so `keys` is the most that a query may see.
struct Work {
    /// Of the cache, in all sequences.
    heads: usize,
    keys: usize,
    /// Of one head's keys.
    bytes: usize,
    processors: usize,
    /// Blocks that the device runs at once.
    resident: usize,
}

impl Work {
    fn of(hopper: &Hopper, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Self {
        let (keys, processors) =
            (op.window.unwrap_or(shape.longest).min(shape.longest), hopper.gpu.limits().processors);
        Self {
            heads: shape.sequences * shape.kv_heads,
            keys,
            bytes: keys * shape.dim * op.k_cache.dtype().size(),
            processors,
            resident: resident_blocks(op, shape.dim) * processors,
        }
    }

    /// The blocks of a cluster.
    fn cluster(&self) -> usize {
        // The largest clusters take a microsecond longer to start.
        let largest = if self.bytes >= 1 << 20 { LARGEST_CLUSTER } else { LARGEST_CLUSTER / 2 };
        let useful = (self.keys / LEAST_KEYS).clamp(1, largest);
        if self.heads <= self.resident {
            // Whole clusters do not fill every place, and one that is left over would double the time.
            return (self.resident * 7 / 10 / self.heads).clamp(1, useful);
        }
        let time =
            |&cluster: &usize| (self.heads * cluster).div_ceil(self.resident) * (self.keys / cluster + 4 * LEAST_KEYS);
        (1..=useful.min(4)).min_by_key(time).unwrap_or(1)
    }

    /// Splits cost a launch, which pays only if multiprocessors would be idle for long.
    fn splits(&self) -> usize {
        (self.processors / (self.heads * self.cluster())).min(self.keys / (self.cluster() * 8 * LEAST_KEYS)).max(1)
    }
}

impl DecodeKernel for Hopper {
    fn kernel(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Kernel {
        let (group, stored) = (shape.heads / shape.kv_heads, op.k_cache.dtype());
        kernel!("attention/paged_decode.cu", "paged_decode", shape.dim, group, op.q.dtype(), stored)
            .with_threads(WARPS * self.gpu.warp())
            .with_resident_blocks(resident_blocks(op, shape.dim))
            .with_own_carveout(true)
            .overlapping()
            .taking::<PagedDecodeArguments>()
    }

    fn splits(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Option<usize> {
        let work = Work::of(self, op, shape);
        // The shared kernel reads long 16-bit heads of 128 a little faster, if they fill the device in one round.
        let fills_once = (work.processors + 1..=2 * work.processors).contains(&work.heads);
        let is_slower = op.k_cache.dtype().size() == 2 && shape.dim == 128 && work.bytes >= 1 << 17 && fills_once;
        (!is_slower).then(|| work.splits())
    }

    fn run(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape, paged: PagedArguments) -> Result<()> {
        let work = Work::of(self, op, shape);
        let [clusters, cluster] = [work.heads * paged.splits, work.cluster()];
        let octet_bytes = 2 * OCTET * shape.dim * op.k_cache.dtype().size();
        let prefetched = PREFETCH_BYTES / (clusters * cluster * WARPS * octet_bytes);
        let arguments = PagedDecodeArguments {
            paged,
            cluster: cluster as u32,
            prefetched: prefetched as u32,
            by_cluster: Divisor::of(cluster),
            by_kv_heads: Divisor::of(shape.kv_heads),
            by_splits: Divisor::of(paged.splits),
            by_runs: Divisor::of(paged.splits * cluster * WARPS),
            by_block_size: Divisor::of(shape.block_size),
        };
        // SAFETY: the arguments are those of a checked call, and `suits` has bounded the grid.
        unsafe { launch_clusters(&self.gpu, self.kernel(op, shape), [clusters, cluster], &arguments) }
    }
}
