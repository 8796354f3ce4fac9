//! `paged_attention` with one query for each sequence, whose keys several workgroups share out.

use super::flash::FARTHEST;
use crate::ops::prelude::*;

const FILE: &str = "attention/paged_decode";
const INPUTS: &[&str] = &["q", "k_cache", "v_cache"];
/// Workgroups that fill a large GPU.
const ENOUGH_GROUPS: usize = 512;
/// Up to this many rounds of a workgroup take less time than the dispatch that would merge their splits.
const UNSPLIT_ROUNDS: usize = 4;
/// More would make the merge the longer part.
const MOST_SPLITS: usize = 32;
/// Within the budget of loop iterations, with the reductions of each.
const MOST_ROUNDS: usize = LOOP_BUDGET / 64;

/// Returns false, with nothing queued, if the kernel cannot take the call.
pub(crate) fn try_decode(gpu: &Wgpu, stream: &Stream, call: &PagedAttentionForward<'_>) -> Result<bool> {
    let op = &call.op;
    let PagedAttentionShape { sequences, heads, kv_heads, dim, blocks, block_size, longest, .. } = op.shape()?;
    let caches = [(op.k_cache, "b..."), (op.v_cache, "b...")];
    let is_plain = op.cu_seqlens_q.is_none() && dim.is_multiple_of(8) && dim <= 256;
    if !is_plain || blocks == 0 || sequences == 0 || !gpu.is_one_piece(caches) {
        return Ok(false);
    }
    let (members, lanes) = (heads / kv_heads, dim.div_ceil(8).next_power_of_two());
    let keys = op.window.map_or(longest, |window| window.min(longest));
    // A short context leaves the GPU waiting, so each head gets a large workgroup of its own.
    let large = gpu.device.most_threads.min(gpu.device.workgroup_bytes() / 64);
    let large = 1 << large.ilog2();
    let is_short = sequences * heads <= ENOUGH_GROUPS / 2 && keys <= UNSPLIT_ROUNDS * 4 * large / lanes;
    let threads = if is_short { large } else { THREADS / 2 };
    let together = (1..=4).rfind(|&count| members.is_multiple_of(count) && !is_short).unwrap_or(1);
    let (jobs, rounds) = (sequences * heads / together, keys.div_ceil(4 * threads / lanes));
    let splits = if is_short { 1 } else { (2 * ENOUGH_GROUPS).div_ceil(jobs).min(MOST_SPLITS).min(rounds) };
    let splits = splits.max(rounds.div_ceil(MOST_ROUNDS)).max(1);

    let parts = (splits > 1).then(|| Tensor::empty(stream, DType::F32, &[sequences * heads * splits, dim + 4]));
    let parts = parts.transpose()?;
    let parts = parts.as_ref().map(Tensor::view);
    let launch = |function| {
        (gpu.kernel(FILE, function).reads("lengths", op.kv_lengths).reads("sinks", op.sinks))
            .reads("v_scale", op.v_scale)
            .writes("y", Operand::by_tokens(call.y.view()))
            .constant("HEADS", heads)
            .constant("GROUP_HEADS", members)
            .count("dim", dim)
            .count("longest", longest)
            .count("splits", splits)
    };
    let faults = PagedAttention::faults(stream);
    let attend = (launch("attend_split").reads("q", Operand::by_tokens(op.q)).writes("parts", parts))
        .reads("k_cache", Operand::strided(op.k_cache))
        .reads("v_cache", Operand::strided(op.v_cache))
        .reads("table", Operand::strided(op.block_table))
        .reads("k_scale", op.k_scale)
        .reads("slopes", op.alibi_slopes);
    // Eight elements of FP8 are half a unit.
    let attend = if op.k_cache.dtype().size() == 1 { attend.tuned(INPUTS) } else { attend.in_packs(INPUTS) };
    if !attend.can_bind_with_flags() {
        return Ok(false);
    }
    (attend.constant("LANES", lanes).constant("MEMBERS", together))
        .count("blocks", blocks)
        .constant("BLOCK_SIZE", block_size)
        .count("oldest", op.window.map_or(FARTHEST, |window| (window - 1).min(FARTHEST)))
        .float("scale", op.score_scale())
        .float("softcap", op.softcap.unwrap_or(0.0))
        .fault(faults.block)
        .further_fault("length_fault", faults.length)
        .threads(threads)
        .iterations(8 * together * rounds.div_ceil(splits))
        .run(jobs * splits)?;
    if parts.is_some() {
        launch("merge_splits").reads("parts", parts).threads(64).run_items(sequences * heads * dim / 4)?;
    }
    Ok(true)
}
