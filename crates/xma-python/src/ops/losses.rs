use xma::ops::LossOptions;

use super::prelude::*;

/// The reduction, multiplier, `ignore_index`, label smoothing, z-loss and soft cap.
type Loss = (String, f32, i64, f32, f32, Option<f32>);

fn loss_options((reduction, multiplier, ignore_index, label_smoothing, z_loss, softcap): Loss) -> Result<LossOptions> {
    let mut options = LossOptions::default();
    (options.reduction, options.multiplier, options.ignore_index) = (reduction.parse()?, multiplier, ignore_index);
    (options.label_smoothing, options.z_loss, options.softcap) = (label_smoothing, z_loss, softcap);
    Ok(options)
}

passes! {
    fn cross_entropy(x: Tensor, labels: Tensor) -> (loss: Tensor, saved: Tensor)
    with (options: Loss) as "cross_entropy", |stream| {
        ops::CrossEntropy::new(x, labels).options(loss_options(options)?).forward(loss).saved(saved).run(stream)
    }

    fn cross_entropy_backward(x: Tensor, labels: Tensor, saved: Tensor, dloss: Tensor) -> (dx: Tensor)
    with (options: Loss) as "cross_entropy", |stream| {
        ops::CrossEntropy::new(x, labels).options(loss_options(options)?).backward(dloss, saved, dx).run(stream)
    }

    fn cross_entropy_one_pass(x: Tensor, labels: Tensor) -> (loss: Tensor, dx: Tensor)
    with (options: Loss, gradient_scale: f32) as "cross_entropy", |stream| {
        let op = ops::CrossEntropy::new(x, labels).options(loss_options(options)?);
        op.one_pass(loss, dx).gradient_scale(gradient_scale).run(stream)
    }

    fn cross_entropy_in_place(labels: Tensor) -> (loss: Tensor, x: Tensor)
    with (options: Loss, gradient_scale: f32) as "cross_entropy", |stream| {
        let op = ops::CrossEntropyOnePass::in_place(x, labels, loss).options(loss_options(options)?);
        op.gradient_scale(gradient_scale).run(stream)
    }

    fn fused_linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> (loss: Tensor, saved: Optional)
    with (options: Loss, scratch_budget: usize, allow_tf32: bool, frozen_x: bool, frozen_weight: bool)
    as "fused_linear_cross_entropy", |stream| {
        let op = ops::FusedLinearCrossEntropy::new(x, weight, labels).options(loss_options(options)?);
        let op = op.frozen_x(frozen_x).frozen_weight(frozen_weight);
        op.scratch_budget(scratch_budget).allow_tf32(allow_tf32).forward(loss).saved(saved).run(stream)
    }

    fn fused_linear_cross_entropy_backward(x: Tensor, weight: Tensor, labels: Tensor, saved: Optional, dloss: Tensor)
        -> (dx: Optional, dweight: Optional)
    with (options: Loss, scratch_budget: usize, allow_tf32: bool, frozen_x: bool, frozen_weight: bool)
    as "fused_linear_cross_entropy", |stream| {
        let op = ops::FusedLinearCrossEntropy::new(x, weight, labels).options(loss_options(options)?);
        let op = op.frozen_x(frozen_x).frozen_weight(frozen_weight);
        let backward = op.scratch_budget(scratch_budget).allow_tf32(allow_tf32).backward(dloss).saved(saved);
        backward.dx(dx, Write::Set).dweight(dweight, Write::Set).run(stream)
    }
}
