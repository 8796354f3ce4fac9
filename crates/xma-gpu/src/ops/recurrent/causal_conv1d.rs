use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::gate::activation::activation_code;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Tokens};

use_kernel!("recurrent/causal_conv1d.cu": ConvolutionArguments);

const FILE: &str = "recurrent/causal_conv1d.cu";

/// Tokens that one thread adds up for the weight's gradient.
const RUN_LENGTH: usize = 128;

/// `[batch, length, channels]` as the recurrences have it, with one head.
fn with_head(view: View<'_>) -> Result<View<'_>> {
    view.reshape(&[view.shape()[0], view.shape()[1], 1, view.shape()[2]])
}

/// What both passes set up.
struct Setup {
    arguments: ConvolutionArguments,
    sequences: CheckedSequences,
    dtype: DType,
    pack: usize,
    _weight: Tensor,
}

impl Setup {
    /// `y` is dy in backward.
    fn new(gpu: &Gpu, stream: &Stream, op: &CausalConv1d<'_>, y: View<'_>, new_state: &dyn Operand) -> Result<Self> {
        let CausalConv1dShape { sequences, tokens, channels, width, .. } = op.shape()?;
        let sequences = CheckedSequences::new(gpu, stream, sequences, op.x.shape()[1], op.cu_seqlens)?;
        let mut weight = Tensor::empty(stream, DType::F32, &[width, channels])?;
        CopyInto::new(op.weight.transpose(0, 1)?, weight.view_mut()).run(stream)?;
        let arguments = ConvolutionArguments {
            sequences: sequences.argument(),
            x: Tokens::of(&with_head(op.x)?, 1),
            y: Tokens::of(&with_head(y)?, 1),
            weight: weight.view().address(),
            bias: AnyFloats::of(&op.bias),
            state: AnyFloats::of(&op.state),
            new_state: AnyFloats::of(new_state),
            tokens,
            channels,
            history: width - 1,
            run_length: RUN_LENGTH,
            ..ConvolutionArguments::default()
        };
        Ok(Self { arguments, sequences, dtype: y.dtype(), pack: pack_of(&[&y]), _weight: weight })
    }

    fn launch(&self, gpu: &Gpu, kernel: Kernel, rows: usize) -> Result<()> {
        gpu.launch_packs(kernel, Extent { rows, width: self.arguments.channels }, self.pack, &self.arguments)
    }

    /// Sets y or the slopes, and then the final state or its gradient.
    fn convolve(&self, gpu: &Gpu, stream: &Stream, activation: Activation, new_state: &dyn Operand) -> Result<()> {
        self.launch(
            gpu,
            kernel!(FILE, "convolution", self.pack, activation_code(stream, activation)?, self.dtype),
            self.arguments.tokens,
        )?;
        match new_state.get().map_or(0, |state| state.len()) {
            0 => Ok(()),
            len => gpu.launch(
                kernel!(FILE, "convolution_state", self.dtype),
                len.div_ceil(Kernel::THREADS),
                &self.arguments,
            ),
        }
    }
}

impl CausalConv1dKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<CausalConv1dForward<'_>>) -> Result<()> {
        let setup = Setup::new(self, stream, &call.op, call.y.view(), &call.final_state)?;
        setup.convolve(self, stream, call.op.activation, &call.final_state)?;
        setup.sequences.fill_tail(self, &with_head(call.y.view())?)
    }

    fn backward(&self, stream: &Stream, call: Checked<CausalConv1dBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (mut setup, dx) = (Setup::new(self, stream, &call.op, call.dy, &call.dstate)?, with_head(call.dx.view())?);
        let ConvolutionArguments { tokens, channels, history, .. } = setup.arguments;
        let slopes = Tensor::empty(stream, DType::F32, &[tokens, channels])?;
        setup.arguments.slopes = slopes.view().address();
        setup.arguments.dx = Tokens::of(&dx, 1);
        setup.arguments.dfinal_state = AnyFloats::of(&call.dfinal_state);
        setup.convolve(self, stream, call.op.activation, &call.dstate)?;
        setup.launch(self, kernel!(FILE, "convolution_input_gradient", setup.pack, setup.dtype), tokens)?;
        setup.sequences.fill_tail(self, &dx)?;
        if call.dweight.is_none() && call.dbias.is_none() {
            return Ok(());
        }

        let (runs, taps) = (tokens.div_ceil(RUN_LENGTH), history + 2);
        let (parts, sums) = (
            Tensor::empty(stream, DType::F32, &[runs, taps * channels])?,
            Tensor::empty(stream, DType::F32, &[taps, channels])?,
        );
        setup.arguments.parts = parts.view().address();
        setup.launch(self, kernel!(FILE, "convolution_weight_parts", setup.pack, setup.dtype), runs * taps)?;
        sum_rows(self, stream, parts.view(), sums.view(), Write::Set)?;
        let (dweight, dbias) = sums.view().split(0, taps - 1)?;
        let results = [
            (dweight.transpose(0, 1)?, call.dweight, call.dweight_write),
            (dbias.select(0, 0)?, call.dbias, call.dbias_write),
        ];
        results.into_iter().try_for_each(|(sum, result, write)| {
            result.map_or(Ok(()), |result| CopyInto::new(sum, result).write(write).run(stream))
        })
    }
}
