use crate::ops::optim::many_tensors::{ClipFactor, ManyTensors};
use crate::ops::prelude::*;

use_kernel!("optim/clip.cu": SquaresArguments, RootArguments, ClipArguments);

impl ClipKernels for Gpu {
    fn global_norm(&self, stream: &Stream, call: Checked<GlobalNormForward<'_>>) -> Result<()> {
        let batches: Vec<_> =
            ManyTensors::batches(&call.op.tensors, |tensor| (AnyFloats::of(tensor), tensor.len())).collect();
        let count = batches.iter().map(ManyTensors::pieces).sum();
        // Room for an f64 from each piece.
        let parts = Tensor::empty(stream, DType::I64, &[count])?;
        let mut first = 0;
        for tensors in batches {
            let pieces = tensors.pieces();
            let arguments = SquaresArguments { tensors, parts: parts.view().select(0, first)?.address() };
            self.launch(kernel!("optim/clip.cu", "sum_squares"), pieces, &arguments)?;
            first += pieces;
        }
        let arguments = RootArguments { parts: parts.view().address(), count, norm: call.norm.address() };
        self.launch(kernel!("optim/clip.cu", "root_of_sum"), 1, &arguments)
    }

    fn apply(&self, _: &Stream, call: Checked<ClipApply<'_>>) -> Result<()> {
        ManyTensors::batches(&call.tensors, |tensor| (AnyFloats::of(tensor), tensor.len())).try_for_each(|tensors| {
            self.launch(
                kernel!("optim/clip.cu", "clip"),
                tensors.pieces(),
                &ClipArguments { tensors, clip: call.op.into() },
            )
        })
    }
}
