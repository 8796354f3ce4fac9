//! Gated MLPs, and mixtures of them.

use xma::ops::{Activation, Moe, MoeStep, Project, QuantizedMoeStep, Swiglu};
use xma::{Result, Tensor};

use super::LanguageModel;
use super::description::{Branch, Experts, Mlp, Norm};
use super::forward::Normed;

/// An MLP's activations are a prompt's largest. The CPU's quantised products are at their full speed with this many rows.
const CPU_ROWS: usize = 128;

impl LanguageModel {
    pub(super) fn add_mlp(&self, branch: &Branch, mlp: &Mlp, x: &mut Tensor) -> Result<()> {
        let (stream, tokens, down) = (self.stream(), x.shape()[0], self.matrix(mlp.down.weight));
        let is_sliced = stream.device().backend == "cpu" && down.dense().is_none();
        let at_once = tokens.div_ceil(if is_sliced { tokens.div_ceil(CPU_ROWS) } else { 1 });
        for first in (0..tokens).step_by(at_once) {
            let rows = x.view_mut().narrow(0, first, at_once.min(tokens - first))?;
            let gate_and_up = self.project_normed(mlp.gate_and_up, Normed { x: rows.view(), norm: branch.norm });
            let hidden = gate_and_up.gate_for(stream, mlp.activation, down)?;
            self.add_product(branch, hidden.project().bias(mlp.down.bias.map(|bias| self.weight(bias))), rows)?;
        }
        Ok(())
    }

    /// Returns what a shared MLP's last product reads, given its first.
    fn activate(&self, mlp: &Mlp, gate_and_up: Project<'_>) -> Result<Tensor> {
        let mut hidden = self.scratch(&[gate_and_up.x.shape()[0], mlp.gate_and_up.outputs / 2])?;
        gate_and_up.gated(hidden.view_mut(), mlp.activation).run(self.stream())?;
        Ok(hidden)
    }

    pub(super) fn add_experts(&self, experts: &Experts, norm: Norm, x: &mut Tensor) -> Result<()> {
        let stream = self.stream();
        // The experts' products take their input in the weights' dtype.
        let input = self.normalize(Normed { x: x.view(), norm }, self.dtype)?;
        let (router, [up, down]) =
            (self.weight(experts.router), [experts.gate_and_up, experts.down].map(|id| self.matrix(id)));
        if let Some((up, down)) = up.dense().zip(down.dense()) {
            let moe = Moe::new(input.view(), router, up, down, experts.top_k).renormalize(experts.renormalizes);
            let step = MoeStep::new(moe.activation(experts.activation).glu(experts.layout)).fixed_weight(true);
            step.forward(x.view_mut()).run(stream)?;
        } else {
            let step =
                QuantizedMoeStep::new(input.view(), router, up, down, experts.top_k).renormalize(experts.renormalizes);
            let step = step.activation(experts.activation).glu(experts.layout).quantize_x(self.quantizes_x());
            step.forward(x.view_mut()).run(stream)?;
        }

        let Some(shared) = &experts.shared else { return Ok(()) };
        let mut hidden = self.activate(shared, self.project(shared.gate_and_up, input.view()))?;
        if let Some(linear) = experts.shared_gate {
            let mut gate = self.scratch(&[x.shape()[0], 1])?;
            self.project(linear, input.view()).forward(gate.view_mut()).run(stream)?;
            let gated = Swiglu::new(gate.view().broadcast_to(hidden.shape())?, hidden.view());
            hidden = xma::swiglu(stream, gated.activation(Activation::Sigmoid))?;
        }
        self.project(shared.down, hidden.view()).add_to(x.view_mut()).run(stream)
    }
}
