use crate::ops::optim::many_tensors::{ClipArgument, ManyTensors};
use crate::ops::prelude::*;

impl ClipKernels for Gpu {
    fn global_norm(&self, stream: &Stream, call: Checked<GlobalNormForward<'_>>) -> Result<()> {
        #[repr(C)]
        struct SquaresArguments {
            tensors: ManyTensors<AnyFloats>,
            parts: u64,
        }
        #[repr(C)]
        struct RootArguments {
            parts: u64,
            count: usize,
            norm: u64,
        }
        let batches: Vec<_> =
            ManyTensors::batches(&call.op.tensors, |tensor| (AnyFloats::of(tensor), tensor.len())).collect();
        let count = batches.iter().map(ManyTensors::pieces).sum();
        // Room for an f64 from each piece.
        let parts = Tensor::empty(stream, DType::I64, &[count])?;
        let mut first = 0;
        for tensors in batches {
            let pieces = tensors.pieces();
            let arguments = SquaresArguments { tensors, parts: parts.view().select(0, first)?.address() };
            self.launch(kernel!("optim/clip.cu", "sum_squares").with_reductions(), pieces, &arguments)?;
            first += pieces;
        }
        let arguments = RootArguments { parts: parts.view().address(), count, norm: call.norm.address() };
        self.launch(kernel!("optim/clip.cu", "root_of_sum").with_reductions(), 1, &arguments)
    }

    fn apply(&self, _: &Stream, call: Checked<ClipApply<'_>>) -> Result<()> {
        #[repr(C)]
        struct Arguments {
            tensors: ManyTensors<AnyFloats>,
            clip: ClipArgument,
        }
        ManyTensors::batches(&call.tensors, |tensor| (AnyFloats::of(tensor), tensor.len())).try_for_each(|tensors| {
            self.launch(
                kernel!("optim/clip.cu", "clip"),
                tensors.pieces(),
                &Arguments { tensors, clip: call.op.into() },
            )
        })
    }
}
