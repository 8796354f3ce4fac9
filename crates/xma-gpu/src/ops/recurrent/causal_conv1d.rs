use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::gate::activation::activation_code;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Tokens, are_regular};
use crate::ops::recurrent::steps::{Slots, is_small};

use_kernel!("recurrent/causal_conv1d.cuh": ConvolutionArguments, ConvolutionStepArguments);

const ANY_WIDTH: &str = "recurrent/causal_conv1d.cu";
const WINDOW: &str = "recurrent/causal_conv1d_window.cu";

/// The widest window that a thread keeps in registers.
const MOST_WINDOW: usize = 8;

/// The most tokens that one thread takes.
const LONGEST_RUN: usize = 128;

/// `[batch, length, channels]` as the recurrences have it, with one head.
fn with_head(view: View<'_>) -> Result<View<'_>> {
    view.reshape(&[view.shape()[0], view.shape()[1], 1, view.shape()[2]])
}

/// What both passes set up.
struct Setup<'a> {
    gpu: &'a Gpu,
    op: &'a CausalConv1d<'a>,
    arguments: ConvolutionArguments,
    sequences: CheckedSequences,
    activation: usize,
    /// Channels for each thread.
    pack: usize,
    is_windowed: bool,
    is_regular: bool,
    _weight: Option<Tensor>,
}

impl<'a> Setup<'a> {
    /// `y` is dy in backward, where there is a `dx`.
    fn new(
        gpu: &'a Gpu,
        stream: &Stream,
        op: &'a CausalConv1d<'a>,
        (y, dx): (View<'_>, Option<View<'_>>),
        new_state: &dyn Operand,
    ) -> Result<Self> {
        let CausalConv1dShape { sequences, tokens, channels, width, .. } = op.shape()?;
        let sequences = CheckedSequences::new(gpu, stream, sequences, op.x.shape()[1], op.cu_seqlens)?;
        let (is_windowed, is_backward) = (width <= MOST_WINDOW, dx.is_some());
        let transposed_weight = || {
            let mut weight = Tensor::empty(stream, DType::F32, &[width, channels])?;
            CopyInto::new(op.weight.transpose(0, 1)?, weight.view_mut()).run(stream).map(|()| weight)
        };
        let is_read = !is_windowed || (is_backward && new_state.get().is_some());
        let weight = is_read.then(transposed_weight).transpose()?;
        let pack = if is_windowed && is_backward { 4 } else { pack_of(&[&y]) };
        // A run reads its window's start again, so runs are only as short as filling the device needs.
        let filling = tokens * channels.div_ceil(pack) / (2048 * gpu.limits.processors);
        let per_token = [with_head(op.x)?, with_head(y)?, with_head(dx.unwrap_or(y))?];
        let [x, y, dx] = per_token.each_ref().map(|view| Tokens::of(view, 1));
        let arguments = ConvolutionArguments {
            sequences: sequences.argument(),
            x,
            y,
            dx,
            given_weight: AnyFloats::of(&op.weight),
            weight: weight.as_ref().map(Tensor::view).pointer(),
            bias: AnyFloats::of(&op.bias),
            state: AnyFloats::of(&op.state),
            new_state: AnyFloats::of(new_state),
            tokens,
            channels,
            history: width - 1,
            run_length: if is_windowed { filling.next_power_of_two().clamp(16, LONGEST_RUN) } else { LONGEST_RUN },
            is_backward: is_backward.into(),
            ..ConvolutionArguments::default()
        };
        let weights_are_aligned = (op.weight.address() | op.bias.pointer()).is_multiple_of(16);
        let is_regular = weights_are_aligned && are_regular(per_token, 1);
        let activation = activation_code(stream, op.activation)?;
        Ok(Self { gpu, op, arguments, sequences, activation, pack, is_windowed, is_regular, _weight: weight })
    }

    fn runs(&self) -> usize {
        self.arguments.tokens.div_ceil(self.arguments.run_length)
    }

    fn launch(&self, kernel: Kernel, rows: usize) -> Result<()> {
        self.gpu.launch_packs(kernel, Extent { rows, width: self.arguments.channels }, self.pack, &self.arguments)
    }

    /// Sets y, or in backward dx and the parts.
    fn convolve(&self) -> Result<()> {
        let (&Self { pack, activation, arguments, .. }, dtype) = (self, self.op.x.dtype());
        if self.is_windowed {
            let name = if arguments.is_backward != 0 { "convolution_window_backward" } else { "convolution_window" };
            let kernel = kernel!(WINDOW, name, pack, arguments.history + 1, activation, dtype).with_threads(128);
            let kernel = kernel.with_resident_blocks(if arguments.history < 4 { 4 } else { 2 });
            return self.launch(kernel.with_regular(self.is_regular), self.runs());
        }
        self.launch(kernel!(ANY_WIDTH, "convolution", pack, activation, dtype), arguments.tokens)?;
        if arguments.is_backward != 0 {
            self.launch(kernel!(ANY_WIDTH, "convolution_input_gradient", pack, dtype), arguments.tokens)?;
        }
        if arguments.parts == 0 {
            return Ok(());
        }
        self.launch(kernel!(ANY_WIDTH, "convolution_weight_parts", pack, dtype), self.runs() * (arguments.history + 2))
    }

    /// Sets the final state or its gradient, and the result's tokens that are in no sequence.
    fn finish(&self, new_state: &dyn Operand, result: View<'_>) -> Result<()> {
        if let Some(state) = new_state.get().filter(|state| !state.is_empty()) {
            let kernel = kernel!(ANY_WIDTH, "convolution_state", self.activation, self.op.x.dtype());
            self.gpu.launch(kernel, state.len().div_ceil(Kernel::THREADS), &self.arguments)?;
        }
        self.sequences.fill_tail(self.gpu, &with_head(result)?)
    }
}

pub(super) fn step(gpu: &Gpu, stream: &Stream, op: &CausalConv1d<'_>, pool: &Pool<'_>, y: View<'_>) -> Result<()> {
    const PACK: usize = 4;
    let (CausalConv1dShape { sequences, channels, width, .. }, states) = (op.shape()?, pool.states.view());
    let (kept, [slot_stride, channel_stride, age_stride]) =
        (states.shape()[2], [0, 1, 2].map(|axis| states.strides()[axis]));
    let per_token = [with_head(op.x)?, with_head(y)?];
    let scan = ConvolutionArguments {
        sequences: CheckedSequences::even(sequences, y.shape()[1]).argument(),
        x: Tokens::of(&per_token[0], 1),
        y: Tokens::of(&per_token[1], 1),
        given_weight: AnyFloats::of(&op.weight),
        bias: AnyFloats::of(&op.bias),
        state: AnyFloats::of(&states),
        channels,
        history: width - 1,
        ..ConvolutionArguments::default()
    };
    let (slots, by_packs) = (Slots::of(gpu, stream, pool), Divisor::of(channels.div_ceil(PACK)));
    let arguments = ConvolutionStepArguments { scan, slots, by_packs, kept, slot_stride, channel_stride, age_stride };
    let (activation, extent) = (activation_code(stream, op.activation)?, Extent { rows: sequences, width: channels });
    let is_dense = channel_stride == kept && (kept == 1 || age_stride == 1);
    if !is_dense || width > MOST_WINDOW || !(1..=width).contains(&kept) {
        return gpu.launch_packs(kernel!(ANY_WIDTH, "convolution_step", activation, y.dtype()), extent, 1, &arguments);
    }
    let [state, weight] = [states.dtype(), op.weight.dtype()];
    let (indexed, bias, tokens) = (slots.are_indexed(), op.bias.element(), y.dtype());
    let kernel =
        kernel!(WINDOW, "convolution_window_step", PACK, width, kept, activation, indexed, state, weight, bias, tokens);
    let kernel = kernel.overlapping().with_own_carveout(true).with_threads(128);
    let kernel = kernel.with_resident_blocks(if width <= 4 && state != DType::F32 { 8 } else { 4 });
    let addresses = op.weight.address() | op.bias.pointer() | states.address();
    let is_aligned = addresses.is_multiple_of(16) && slot_stride.is_multiple_of(2 * PACK);
    let blocks = (sequences * channels.div_ceil(PACK)).div_ceil(kernel.threads());
    let regular = is_aligned && are_regular(per_token, 1) && is_small(gpu, blocks, [op.x, op.weight, y]);
    gpu.launch(kernel.with_regular(regular), blocks, &arguments)
}

impl CausalConv1dKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<CausalConv1dForward<'_>>) -> Result<()> {
        let setup = Setup::new(self, stream, &call.op, (call.y.view(), None), &call.final_state)?;
        setup.convolve()?;
        setup.finish(&call.final_state, call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<CausalConv1dBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let mut setup = Setup::new(self, stream, &call.op, (call.dy, Some(call.dx.view())), &call.dstate)?;
        let ConvolutionArguments { tokens, channels, history, .. } = setup.arguments;
        let scratch_if = |is_used: bool, shape| is_used.then(|| Tensor::empty(stream, DType::F32, shape)).transpose();
        let (taps, slopes_shape) = (history + 2, [tokens, channels]);
        let parts_shape = [setup.runs(), taps * channels];
        let slopes = scratch_if(!setup.is_windowed, &slopes_shape)?;
        let parts = scratch_if(call.dweight.is_some() || call.dbias.is_some(), &parts_shape)?;
        setup.arguments.slopes = slopes.as_ref().map(Tensor::view).pointer();
        setup.arguments.parts = parts.as_ref().map(Tensor::view).pointer();
        setup.arguments.dfinal_state = AnyFloats::of(&call.dfinal_state);
        setup.convolve()?;
        setup.finish(&call.dstate, call.dx.view())?;

        let Some(parts) = parts else { return Ok(()) };
        let sums = Tensor::empty(stream, DType::F32, &[taps, channels])?;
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
