use crate::ops::attention::append_kv::{PACK, have_whole_packs};
use crate::ops::gate::activation::activation_code;
use crate::ops::prelude::*;

use_kernel!("moe/moe_step.cu": ExpertMatrices, MoeStepArguments);

/// Up to here, sorting the tokens costs more than reading an expert again.
const FEW_TOKENS: usize = 4;

impl ExpertMatrices {
    fn of(view: View<'_>) -> Self {
        Self { address: view.address(), expert_stride: view.strides()[0], row_stride: view.strides()[1] }
    }
}

/// With no more choices than experts, few experts are chosen twice.
pub(crate) fn are_few(tokens: usize, top_k: usize, experts: usize) -> bool {
    tokens <= FEW_TOKENS || tokens * top_k <= experts
}

pub(crate) fn takes(moe: &Moe<'_>) -> bool {
    are_few(moe.x.shape()[0], moe.top_k, moe.gate.shape()[0])
        && matches!(moe.glu, Some(GateLayout::Halves | GateLayout::Interleaved))
        && moe.up_bias.or(moe.down_bias).is_none()
        && [moe.up, moe.down].iter().all(|weight| weight.strides()[2] == 1 && weight.shape()[2] < 1 << 30)
        && have_whole_packs([moe.x, moe.up, moe.down], PACK)
}

pub(crate) fn launch(
    gpu: &Gpu,
    stream: &Stream,
    RoutedStep { moe, experts, weights, y, .. }: &RoutedStep<'_>,
) -> Result<()> {
    let (dtype, tokens, outputs, inner) = (moe.x.dtype(), y.shape()[0], y.shape()[1], moe.down.shape()[2]);
    let hidden = Tensor::empty(stream, dtype, &[experts.len(), inner])?;
    let arguments = MoeStepArguments {
        x: Rows::of(&moe.x),
        up: ExpertMatrices::of(moe.up),
        down: ExpertMatrices::of(moe.down),
        experts: experts.address(),
        weights: weights.address(),
        hidden: hidden.view().address(),
        y: AnyFloats::of(&y.view()),
        y_stride: y.strides()[0],
        tokens,
        top_k: moe.top_k,
        width: moe.x.shape()[1],
        inner,
        outputs,
        interleaved: (moe.glu == Some(GateLayout::Interleaved)).into(),
    };
    let up = kernel!("moe/moe_step.cu", "moe_step_up", activation_code(stream, moe.activation)?, dtype);
    gpu.launch_warps(up.with_regular(true).with_resident_blocks(4).overlapping(), experts.len() * inner, &arguments)?;
    let threads = (moe.top_k * gpu.warp()).min(Kernel::THREADS);
    let down = kernel!("moe/moe_step.cu", "moe_step_down", dtype).with_regular(true).with_threads(threads);
    gpu.launch(down.with_resident_blocks(4).overlapping(), tokens * outputs.div_ceil(2), &arguments)
}
