use super::prelude::*;

passes! {
    fn paged_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, kv_lengths: Tensor, cu_seqlens_q: Optional,
        k_scale: Optional, v_scale: Optional, alibi_slopes: Optional
    ) -> (y: Tensor) with (scale: Option<f32>, window: Option<usize>, softcap: Option<f32>) as "paged_attention", |stream| {
        let op = ops::PagedAttention::new(q, k_cache, v_cache, block_table, kv_lengths).cu_seqlens_q(cu_seqlens_q);
        let op = op.k_scale(k_scale).v_scale(v_scale).alibi_slopes(alibi_slopes);
        op.scale(scale).window(window).softcap(softcap).forward(y).run(stream)
    }

    fn append_kv(k: Tensor, v: Tensor, slots: Tensor, k_scale: Optional, v_scale: Optional)
    -> (k_cache: Tensor, v_cache: Tensor) with () as "append_kv", |stream| {
        let cache = ops::KvCacheMut::new(k_cache, v_cache).k_scale(k_scale).v_scale(v_scale);
        ops::AppendKv::new(k, v, slots).forward(cache).run(stream)
    }
}
