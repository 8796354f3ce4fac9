use xma::View;

use super::prelude::*;

/// `causal`, `scale`, `window`, `softcap` and `position_offsets`.
type Options = (bool, Option<f32>, Option<usize>, Option<f32>, Option<[usize; 2]>);

fn with_options<'a>(
    [q, k, v]: [View<'a>; 3],
    [cu_seqlens_q, cu_seqlens_k, alibi_slopes]: [Option<View<'a>>; 3],
    (causal, scale, window, softcap, position_offsets): Options,
) -> ops::Attention<'a> {
    let op = ops::Attention::new(q, k, v).cu_seqlens_q(cu_seqlens_q).cu_seqlens_k(cu_seqlens_k).causal(causal);
    op.scale(scale).window(window).softcap(softcap).alibi_slopes(alibi_slopes).position_offsets(position_offsets)
}

passes! {
    fn attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Optional, cu_seqlens_k: Optional, alibi_slopes: Optional)
        -> (y: Tensor, lse: Optional)
    with (options: Options) as "attention", |stream| {
        with_options([q, k, v], [cu_seqlens_q, cu_seqlens_k, alibi_slopes], options).forward(y).lse(lse).run(stream)
    }

    fn attention_backward(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Optional, cu_seqlens_k: Optional, alibi_slopes: Optional,
        y: Tensor, lse: Tensor, dy: Tensor, dlse: Optional
    ) -> (dq: Tensor, dk: Tensor, dv: Tensor)
    with (options: Options) as "attention", |stream| {
        let op = with_options([q, k, v], [cu_seqlens_q, cu_seqlens_k, alibi_slopes], options);
        op.backward(dy, y, lse, dq, dk, dv).dlse(dlse).run(stream)
    }

    fn quantize_fp8(x: Tensor) -> (values: Tensor, scales: Tensor) with (transposed: bool) as "quantize_fp8", |stream| {
        ops::QuantizeFp8::new(x).transposed(transposed).forward(values, scales).run(stream)
    }

    fn attention_fp8(q: Tensor, q_scales: Tensor, k: Tensor, k_scales: Tensor, v: Tensor, v_scales: Tensor) -> (y: Tensor)
    with (causal: bool, scale: Option<f32>, window: Option<usize>) as "attention_fp8", |stream| {
        let blocks = ops::Fp8Blocks::new;
        let op = ops::AttentionFp8::new(blocks(q, q_scales), blocks(k, k_scales), blocks(v, v_scales));
        op.causal(causal).scale(scale).window(window).forward(y).run(stream)
    }
}
