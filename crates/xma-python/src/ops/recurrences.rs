//! Every recurrence takes its inputs, a state and offsets. Its gradients come in the order of those inputs.

use xma::DType;

use super::prelude::*;
use crate::queue::raised;

/// The f32 values that M2RNN's forward pass saves for backward.
#[pyfunction]
pub fn m2rnn_checkpoint_len(
    tokens: usize,
    sequences: usize,
    heads: usize,
    key: usize,
    value: usize,
) -> PyResult<usize> {
    let smallest = || {
        let one = xma::Tensor::empty(&xma::open("cpu")?, DType::F32, &[1; 4])?;
        let (token, matrix) = (one.view(), one.view().reshape(&[1; 3])?);
        ops::M2Rnn::new(token, token, token, matrix, matrix).shape()
    };
    let mut shape = smallest().map_err(raised)?;
    (shape.tokens, shape.sequences, shape.heads, shape.key, shape.value) = (tokens, sequences, heads, key, value);
    Ok(shape.checkpoints().into_iter().fold(1, usize::saturating_mul))
}

/// The checkpoints at the start of a flat buffer, which may be longer than they are.
macro_rules! checkpoints {
    ($op:expr, $buffer:expr) => {{
        let shape = $op.shape()?.checkpoints();
        $buffer.map(|buffer| buffer.narrow(0, 0, shape.iter().product())?.reshape(&shape)).transpose()?
    }};
}

passes! {
    fn m2rnn(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, state: Optional, cu_seqlens: Optional)
        -> (y: Tensor, final_state: Optional, checkpoints: Optional)
    with (limit: Option<f32>) as "m2rnn", |stream| {
        let op = ops::M2Rnn::new(q, k, v, weight, forget).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        op.forward(y).final_state(final_state).checkpoints(checkpoints!(op, checkpoints)).run(stream)
    }

    fn m2rnn_backward(
        q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, state: Optional, cu_seqlens: Optional,
        checkpoints: Optional, dy: Tensor, dfinal_state: Optional
    ) -> (dq: Tensor, dk: Tensor, dv: Tensor, dweight: Optional, dforget: Tensor, dstate: Optional)
    with (limit: Option<f32>) as "m2rnn", |stream| {
        let op = ops::M2Rnn::new(q, k, v, weight, forget).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        let backward = op.backward(dy, dq, dk, dv, dforget).checkpoints(checkpoints!(op, checkpoints));
        backward.dfinal_state(dfinal_state).dweight(dweight, Write::Set).dstate(dstate).run(stream)
    }

    fn rnn(x: Tensor, weight: Tensor, state: Optional, cu_seqlens: Optional) -> (y: Tensor, final_state: Optional)
    with (limit: Option<f32>) as "rnn", |stream| {
        let op = ops::Rnn::new(x, weight).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        op.forward(y).final_state(final_state).run(stream)
    }

    fn rnn_backward(
        x: Tensor, weight: Tensor, state: Optional, cu_seqlens: Optional, y: Tensor, dy: Tensor, dfinal_state: Optional
    ) -> (dx: Tensor, dweight: Optional, dstate: Optional)
    with (limit: Option<f32>) as "rnn", |stream| {
        let op = ops::Rnn::new(x, weight).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        op.backward(dy, y, dx).dfinal_state(dfinal_state).dweight(dweight, Write::Set).dstate(dstate).run(stream)
    }

    fn gru(
        x: Tensor, weight: Tensor, forget_x: Tensor, forget_weight: Tensor, reset_x: Tensor, reset_weight: Tensor,
        state: Optional, cu_seqlens: Optional
    ) -> (y: Tensor, final_state: Optional)
    with (limit: Option<f32>) as "gru", |stream| {
        let op = ops::Gru::new(x, weight, forget_x, forget_weight, reset_x, reset_weight);
        op.state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit).forward(y).final_state(final_state).run(stream)
    }

    fn gru_backward(
        x: Tensor, weight: Tensor, forget_x: Tensor, forget_weight: Tensor, reset_x: Tensor, reset_weight: Tensor,
        state: Optional, cu_seqlens: Optional, y: Tensor, dy: Tensor, dfinal_state: Optional
    ) -> (
        dx: Tensor, dweight: Optional, dforget_x: Tensor, dforget_weight: Optional, dreset_x: Tensor,
        dreset_weight: Optional, dstate: Optional
    ) with (limit: Option<f32>) as "gru", |stream| {
        let op = ops::Gru::new(x, weight, forget_x, forget_weight, reset_x, reset_weight);
        (op.state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit).backward(dy, y, dx, dforget_x, dreset_x))
            .dfinal_state(dfinal_state)
            .dweight(dweight, Write::Set)
            .dforget_weight(dforget_weight, Write::Set)
            .dreset_weight(dreset_weight, Write::Set)
            .dstate(dstate)
            .run(stream)
    }

    fn linear_attention(q: Tensor, k: Tensor, v: Tensor, state: Optional, cu_seqlens: Optional)
        -> (y: Tensor, final_state: Optional)
    with (scale: Option<f32>) as "linear_attention", |stream| {
        let op = ops::LinearAttention::new(q, k, v).state(state).cu_seqlens(cu_seqlens).scale(scale);
        op.forward(y).final_state(final_state).run(stream)
    }

    fn linear_attention_backward(
        q: Tensor, k: Tensor, v: Tensor, state: Optional, cu_seqlens: Optional, dy: Tensor, dfinal_state: Optional
    ) -> (dq: Tensor, dk: Tensor, dv: Tensor, dstate: Optional)
    with (scale: Option<f32>) as "linear_attention", |stream| {
        let op = ops::LinearAttention::new(q, k, v).state(state).cu_seqlens(cu_seqlens).scale(scale);
        op.backward(dy, dq, dk, dv).dfinal_state(dfinal_state).dstate(dstate).run(stream)
    }

    fn causal_conv1d(x: Tensor, weight: Tensor, bias: Optional, state: Optional, cu_seqlens: Optional)
        -> (y: Tensor, final_state: Optional)
    with (activation: &str) as "causal_conv1d", |stream| {
        let op = ops::CausalConv1d::new(x, weight).bias(bias).state(state).cu_seqlens(cu_seqlens);
        op.activation(activation.parse()?).forward(y).final_state(final_state).run(stream)
    }

    fn causal_conv1d_backward(
        x: Tensor, weight: Tensor, bias: Optional, state: Optional, cu_seqlens: Optional, dy: Tensor,
        dfinal_state: Optional
    ) -> (dx: Tensor, dweight: Optional, dbias: Optional, dstate: Optional)
    with (activation: &str) as "causal_conv1d", |stream| {
        let op = ops::CausalConv1d::new(x, weight).bias(bias).state(state).cu_seqlens(cu_seqlens);
        let backward = op.activation(activation.parse()?).backward(dy, dx).dfinal_state(dfinal_state);
        backward.dweight(dweight, Write::Set).dbias(dbias, Write::Set).dstate(dstate).run(stream)
    }
}
