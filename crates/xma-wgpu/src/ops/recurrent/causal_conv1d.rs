use crate::ops::gate::elementwise::activated;
use crate::ops::prelude::*;

/// Tokens whose share of the weight's gradient one thread adds up.
const RUN_LENGTH: usize = 32;
/// The widest window that a thread keeps in registers.
const MOST_TAPS: usize = 8;

struct Convolution<'a> {
    gpu: &'a Wgpu,
    op: CausalConv1d<'a>,
    shape: CausalConv1dShape,
    sequences: Sequences,
}

impl<'a> Convolution<'a> {
    fn new(gpu: &'a Wgpu, stream: &Stream, op: CausalConv1d<'a>) -> Result<Self> {
        Ok(Self { gpu, op, shape: op.shape()?, sequences: Sequences::new(gpu, stream, op.x, op.cu_seqlens)? })
    }

    fn kernel(&self, name: &'static str) -> Launch<'_> {
        let launch = self.sequences.describe(self.gpu.kernel("recurrent/causal_conv1d", name));
        launch.count("history", self.shape.width - 1).iterations(self.shape.width)
    }

    fn over_inputs(&self, name: &'static str) -> Launch<'_> {
        self.kernel(name).reads("x", self.op.x).reads("state", self.op.state)
    }

    /// The launch as one that slides a window, if its tensors allow that.
    fn sliding<'l>(&self, launch: Launch<'l>, names: &'static [&'static str]) -> Option<Launch<'l>> {
        let CausalConv1dShape { tokens, width, .. } = self.shape;
        let launch = launch.in_packs(names).constant("TAPS", width).constant("HISTORY", width - 1);
        let launch = launch.count("tokens", tokens).count("run_length", RUN_LENGTH).iterations(RUN_LENGTH * width);
        (launch.is_wide() && width <= MOST_TAPS).then_some(launch)
    }

    /// With `dy`, `y` gets the slopes, and `parts` each run's share of the weight's gradient and of the bias's.
    fn convolve(&self, stream: &Stream, dy: Option<View<'_>>, y: View<'_>, parts: Option<[View<'_>; 2]>) -> Result<()> {
        let CausalConv1dShape { tokens, channels, width, .. } = self.shape;
        let launch = |name| {
            let launch = activated(self.over_inputs(name), stream, self.op.activation)?.reads("weight", self.op.weight);
            Ok::<_, xma_core::Error>(launch.reads("bias", self.op.bias).reads("dy", dy).writes("y", y))
        };
        let ([weight_parts, bias_parts], runs) =
            (parts.map_or([None; 2], |both| both.map(Some)), tokens.div_ceil(RUN_LENGTH));
        let slide = launch("slide")?.writes("weight_parts", weight_parts).writes("bias_parts", bias_parts);
        if let Some(slide) = self.sliding(slide, &["x", "dy", "y"]) {
            return slide.run_packs(runs, channels);
        }
        launch("convolve")?.run_pairs_of(y)?;
        (self.over_inputs("weight_parts").reads("slopes", y).writes("weight_parts", weight_parts))
            .writes("bias_parts", bias_parts)
            .count("tokens", tokens)
            .count("run_length", RUN_LENGTH)
            .iterations(RUN_LENGTH)
            .run_pairs(parts.map_or(0, |_| runs * (width + 1)), channels)
    }

    fn set_state(&self, launch: Launch<'_>, state: Option<View<'_>>) -> Result<()> {
        let channels = self.shape.channels;
        launch.writes("new_state", state).run_pairs(state.map_or(0, |state| state.len() / channels), channels)
    }

    fn fill_tail(&self, y: View<'_>) -> Result<()> {
        self.sequences.fill_tail(self.gpu, y.reshape(&[y.shape()[0], y.shape()[1], 1, self.shape.channels])?)
    }
}

impl CausalConv1dKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<CausalConv1dForward<'_>>) -> Result<()> {
        let convolution = Convolution::new(self, stream, call.op)?;
        convolution.convolve(stream, None, call.y.view(), None)?;
        convolution.set_state(convolution.over_inputs("final_state"), view_of(&call.final_state))?;
        convolution.fill_tail(call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<CausalConv1dBackward<'_>>) -> Result<()> {
        let convolution = Convolution::new(self, stream, call.op)?;
        let CausalConv1dShape { tokens, channels, width, .. } = convolution.shape;
        let runs = if call.dweight.is_some() || call.dbias.is_some() { tokens.div_ceil(RUN_LENGTH) } else { 0 };
        let slopes = Tensor::empty(stream, DType::F32, &[tokens, channels])?;
        let scratch = Scratch::new(stream, [&[runs, channels * width], &[runs, channels]])?;
        let (slopes, parts @ [weight_parts, bias_parts]) = (slopes.view(), scratch.views()?);
        convolution.convolve(stream, Some(call.dy), slopes, (runs > 0).then_some(parts))?;

        let over_slopes = |name| {
            convolution
                .kernel(name)
                .reads("slopes", slopes)
                .reads("weight", call.op.weight)
                .reads("dfinal_state", call.dfinal_state)
        };
        match convolution.sliding(over_slopes("slide_back").writes("dx", &call.dx), &["slopes", "dx"]) {
            Some(slide) => slide.run_packs(tokens.div_ceil(RUN_LENGTH), channels)?,
            None => over_slopes("input_gradient").writes("dx", &call.dx).run_pairs(tokens, channels)?,
        }
        convolution.set_state(over_slopes("state_gradient"), view_of(&call.dstate))?;
        convolution.fill_tail(call.dx.view())?;

        [(weight_parts, &call.dweight, call.dweight_write), (bias_parts, &call.dbias, call.dbias_write)]
            .into_iter()
            .try_for_each(|(parts, sum, write)| {
                view_of(sum).map_or(Ok(()), |sum| self.add_up(stream, parts, sum, write))
            })
    }
}
