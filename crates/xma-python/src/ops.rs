//! One function for each pass of each op: inputs, then outputs, then options.

use pyo3::prelude::*;
use xma::ops::{self, LossOptions};
use xma::{Result, Write};

use crate::queue::Queue;
use crate::tensor::{Operand, TorchTensor as Tensor};

/// Defines a Python function whose body has each tensor as a view, and runs without the GIL.
macro_rules! passes {
    ($(
        fn $pass:ident($($input:ident: $input_type:ty),+) -> ($($output:ident: $output_type:ty),+)
        with ($($option:ident: $option_type:ty),*) as $op:expr, |$stream:ident| $body:block
    )+) => {$(
        #[pyfunction]
        #[allow(clippy::too_many_arguments, reason = "a flat list is the cheapest call from Python")]
        pub fn $pass(
            py: Python<'_>,
            queue: &Queue,
            $(mut $input: $input_type,)+
            $(mut $output: $output_type,)+
            $($option: $option_type,)*
        ) -> PyResult<()> {
            let op = $op;
            queue.run(py, |$stream| {
                $(let $input = $input.input(queue, op, stringify!($input))?;)+
                $(let $output = $output.output(queue, op, stringify!($output))?;)+
                $body
            })
        }
    )+};
}

type Optional = Option<Tensor>;

/// The reduction, multiplier, `ignore_index`, label smoothing, z-loss and soft cap.
type Loss = (String, f32, i64, f32, f32, Option<f32>);

fn loss_options((reduction, multiplier, ignore_index, label_smoothing, z_loss, softcap): Loss) -> Result<LossOptions> {
    let mut options = LossOptions::default();
    (options.reduction, options.multiplier, options.ignore_index) = (reduction.parse()?, multiplier, ignore_index);
    (options.label_smoothing, options.z_loss, options.softcap) = (label_smoothing, z_loss, softcap);
    Ok(options)
}

passes! {
    fn rmsnorm(x: Tensor, residual: Optional, weight: Optional) -> (y: Tensor, sum: Optional, rstd: Tensor)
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

    fn cross_entropy(x: Tensor, labels: Tensor) -> (loss: Tensor, saved: Tensor)
    with (options: Loss) as "cross_entropy", |stream| {
        ops::CrossEntropy::new(x, labels).options(loss_options(options)?).forward(loss).saved(saved).run(stream)
    }

    fn cross_entropy_backward(x: Tensor, labels: Tensor, saved: Tensor, dloss: Tensor) -> (dx: Tensor)
    with (options: Loss) as "cross_entropy", |stream| {
        ops::CrossEntropy::new(x, labels).options(loss_options(options)?).backward(dloss, saved, dx).run(stream)
    }

    fn fused_linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> (loss: Tensor, saved: Optional)
    with (options: Loss, scratch_budget: usize, allow_tf32: bool) as "fused_linear_cross_entropy", |stream| {
        let op = ops::FusedLinearCrossEntropy::new(x, weight, labels).options(loss_options(options)?);
        op.scratch_budget(scratch_budget).allow_tf32(allow_tf32).forward(loss).saved(saved).run(stream)
    }

    fn fused_linear_cross_entropy_backward(x: Tensor, weight: Tensor, labels: Tensor, saved: Optional, dloss: Tensor)
        -> (dx: Optional, dweight: Optional)
    with (options: Loss, scratch_budget: usize, allow_tf32: bool) as "fused_linear_cross_entropy", |stream| {
        let op = ops::FusedLinearCrossEntropy::new(x, weight, labels).options(loss_options(options)?);
        let backward = op.scratch_budget(scratch_budget).allow_tf32(allow_tf32).backward(dloss).saved(saved);
        backward.dx(dx, Write::Set).dweight(dweight, Write::Set).run(stream)
    }

    fn m2rnn(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, state: Optional, cu_seqlens: Optional)
        -> (y: Tensor, final_state: Tensor, checkpoints: Optional)
    with (limit: Option<f32>) as "m2rnn", |stream| {
        let op = ops::M2Rnn::new(q, k, v, weight, forget).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        op.forward(y).final_state(final_state).checkpoints(checkpoints).run(stream)
    }

    fn m2rnn_backward(
        q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, state: Optional, cu_seqlens: Optional,
        checkpoints: Optional, dy: Tensor, dfinal_state: Optional
    ) -> (dq: Tensor, dk: Tensor, dv: Tensor, dweight: Optional, dforget: Tensor, dstate: Optional)
    with (limit: Option<f32>) as "m2rnn", |stream| {
        let op = ops::M2Rnn::new(q, k, v, weight, forget).state(state).cu_seqlens(cu_seqlens).gradient_clipping(limit);
        let backward = op.backward(dy, dq, dk, dv, dforget).checkpoints(checkpoints).dfinal_state(dfinal_state);
        backward.dweight(dweight, Write::Set).dstate(dstate).run(stream)
    }
}
