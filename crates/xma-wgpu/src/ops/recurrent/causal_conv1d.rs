use crate::ops::gate::elementwise::activated;
use crate::ops::prelude::*;

/// Tokens whose share of the weight's gradient one thread adds up.
const RUN_LENGTH: usize = 64;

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

    fn convolve(&self, stream: &Stream, dy: Option<View<'_>>, y: View<'_>) -> Result<()> {
        let launch =
            activated(self.over_inputs("convolve"), stream, self.op.activation)?.reads("weight", self.op.weight);
        launch.reads("bias", self.op.bias).reads("dy", dy).writes("y", y).run_pairs_of(y)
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
        convolution.convolve(stream, None, call.y.view())?;
        convolution.set_state(convolution.over_inputs("final_state"), view_of(&call.final_state))?;
        convolution.fill_tail(call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<CausalConv1dBackward<'_>>) -> Result<()> {
        let convolution = Convolution::new(self, stream, call.op)?;
        let CausalConv1dShape { tokens, channels, width, .. } = convolution.shape;
        let runs = if call.dweight.is_some() || call.dbias.is_some() { tokens.div_ceil(RUN_LENGTH) } else { 0 };
        let scratch = Scratch::new(stream, [&[tokens, channels], &[runs, channels * width], &[runs, channels]])?;
        let [slopes, weight_parts, bias_parts] = scratch.views()?;
        convolution.convolve(stream, Some(call.dy), slopes)?;

        let over_slopes = |name| {
            convolution
                .kernel(name)
                .reads("slopes", slopes)
                .reads("weight", call.op.weight)
                .reads("dfinal_state", call.dfinal_state)
        };
        over_slopes("input_gradient").writes("dx", &call.dx).run_pairs(tokens, channels)?;
        convolution.set_state(over_slopes("state_gradient"), view_of(&call.dstate))?;
        convolution.fill_tail(call.dx.view())?;

        (convolution.over_inputs("weight_parts").reads("slopes", slopes).writes("weight_parts", weight_parts))
            .writes("bias_parts", bias_parts)
            .count("tokens", tokens)
            .count("run_length", RUN_LENGTH)
            .iterations(RUN_LENGTH)
            .run_pairs(runs * (width + 1), channels)?;
        [(weight_parts, &call.dweight, call.dweight_write), (bias_parts, &call.dbias, call.dbias_write)]
            .into_iter()
            .try_for_each(|(parts, sum, write)| {
                view_of(sum).map_or(Ok(()), |sum| self.add_up(stream, parts, sum, write))
            })
    }
}
