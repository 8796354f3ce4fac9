//! The ops that treat each row or element alone.

use super::prelude::*;

passes! {
    fn rmsnorm(x: Tensor, residual: Optional, weight: Optional) -> (y: Tensor, sum: Optional, rstd: Optional)
    with (eps: f32, multiplier: f32, weight_offset: f32)
    as if residual.is_some() { "fused_residual_add_rmsnorm" } else { "rmsnorm" }, |stream| {
        let op = ops::RmsNorm::new(x, eps).residual(residual).weight(weight);
        op.multiplier(multiplier).weight_offset(weight_offset).forward(y).sum(sum).rstd(rstd).run(stream)
    }

    fn rmsnorm_backward(x: Tensor, weight: Optional, rstd: Tensor, dy: Tensor, dsum: Optional)
        -> (dx: Tensor, dresidual: Optional, dweight: Optional)
    with (eps: f32, multiplier: f32, weight_offset: f32, x_is_sum: bool) as "rmsnorm", |stream| {
        let op = ops::RmsNorm::new(x, eps).weight(weight).multiplier(multiplier).weight_offset(weight_offset);
        let backward = op.backward(dy, rstd, dx).x_is_sum(x_is_sum).dsum(dsum);
        backward.dresidual(dresidual).dweight(dweight, Write::Set).run(stream)
    }

    fn swiglu(gate: Tensor, up: Tensor) -> (y: Tensor) with (activation: &str) as "swiglu", |stream| {
        ops::Swiglu::new(gate, up).activation(activation.parse()?).forward(y).run(stream)
    }

    fn swiglu_backward(gate: Tensor, up: Tensor, dy: Tensor) -> (dgate: Tensor, dup: Tensor)
    with (activation: &str) as "swiglu", |stream| {
        ops::Swiglu::new(gate, up).activation(activation.parse()?).backward(dy, dgate, dup).run(stream)
    }

    fn swiglu_packed(x: Tensor) -> (y: Tensor) with (layout: &str, activation: &str) as "swiglu_packed", |stream| {
        ops::SwigluPacked::new(x).layout(layout.parse()?).activation(activation.parse()?).forward(y).run(stream)
    }

    fn swiglu_packed_backward(x: Tensor, dy: Tensor) -> (dx: Tensor)
    with (layout: &str, activation: &str) as "swiglu_packed", |stream| {
        ops::SwigluPacked::new(x).layout(layout.parse()?).activation(activation.parse()?).backward(dy, dx).run(stream)
    }

    fn softmax(x: Tensor) -> (y: Tensor) with (multiplier: f32) as "softmax", |stream| {
        ops::Softmax::new(x).multiplier(multiplier).forward(y).run(stream)
    }

    fn softmax_backward(y: Tensor, dy: Tensor) -> (dx: Tensor) with (multiplier: f32) as "softmax", |stream| {
        ops::Softmax::new(y).multiplier(multiplier).backward(dy, y, dx).run(stream)
    }

    fn rope(x: Tensor, positions: Tensor, frequencies: Optional) -> (y: Tensor)
    with (theta: f64, rotary_dim: Option<usize>, interleaved: bool, backward: bool) as "rope", |stream| {
        let rotary = ops::Rotary::new(positions).theta(theta).frequencies(frequencies).rotary_dim(rotary_dim);
        let op = ops::Rope::new(x, rotary.interleaved(interleaved));
        if backward { op.backward(x, y).run(stream) } else { op.forward(y).run(stream) }
    }

    fn p_norm(x: Tensor) -> (y: Tensor) with (p: f32, multiplier: f32) as "p_norm", |stream| {
        ops::PNorm::new(x, p).multiplier(multiplier).forward(y).run(stream)
    }

    fn p_norm_backward(x: Tensor, dy: Tensor) -> (dx: Tensor) with (p: f32, multiplier: f32) as "p_norm", |stream| {
        ops::PNorm::new(x, p).multiplier(multiplier).backward(dy, dx).run(stream)
    }

    fn continuous_count(x: Tensor) -> (counts: Tensor) with () as "continuous_count", |stream| {
        ops::ContinuousCount::new(x).forward(counts).run(stream)
    }

    fn pack_sequence(x: Tensor, cu_seqlens: Tensor) -> (y: Tensor) with (side: &str) as "pack_sequence", |stream| {
        ops::PackSequence::pack(x, cu_seqlens, y).padding_side(side.parse()?).run(stream)
    }

    fn unpack_sequence(x: Tensor, cu_seqlens: Tensor) -> (y: Tensor) with (side: &str) as "unpack_sequence", |stream| {
        ops::PackSequence::unpack(x, cu_seqlens, y).padding_side(side.parse()?).run(stream)
    }
}
