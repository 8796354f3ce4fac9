use super::{Memory, Parameters};
use crate::layers::Parameter;
use crate::ops::{self, AdamWParameter};
use crate::{Result, Tensor, View, ViewMut};

/// The settings of [`AdamW`]. The defaults are those of `torch.optim.AdamW`, with no clipping.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamWConfig {
    /// The decay rates of the two averages.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay, for the parameters that [decay](Parameter::set_decays).
    pub weight_decay: f64,
    /// The global norm that the gradients are clipped to.
    pub max_norm: Option<f32>,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        let ops::AdamW { betas, eps, weight_decay, .. } = ops::AdamW::new(0.0);
        Self { betas, eps, weight_decay, max_norm: None }
    }
}

/// [`ops::AdamW`] with its averages, after clipping by the global norm.
#[derive(Debug)]
pub struct AdamW {
    config: AdamWConfig,
    memory: Memory,
}

impl AdamWConfig {
    fn op<'a>(&self, lr: f64, decays: bool) -> ops::AdamW<'a> {
        ops::AdamW::new(lr).betas(self.betas).eps(self.eps).weight_decay(if decays { self.weight_decay } else { 0.0 })
    }
}

impl AdamW {
    /// An optimizer for these parameters, which must be on one stream.
    pub fn new(parameters: Vec<(String, &Parameter)>, config: AdamWConfig) -> Result<Self> {
        Ok(Self { config, memory: Memory::new("adamw", &["exp_avg", "exp_avg_sq"], parameters)? })
    }

    /// Updates the parameters that the optimizer was made for, each of which needs a gradient, and clears those.
    pub fn step(&mut self, parameters: Vec<(String, &mut Parameter)>, lr: f64) -> Result<()> {
        self.update(parameters, lr, None)?;
        self.memory.steps = self.memory.next_step();
        Ok(())
    }

    /// Counts a step, and returns what [`step_by`](Self::step_by) must find on the device for it.
    #[doc(hidden)]
    pub fn advance(&mut self, lr: f64) -> [[f32; 3]; 2] {
        self.memory.steps = self.memory.next_step();
        [false, true].map(|decays| self.config.op(lr, decays).step(self.memory.steps, []).coefficients().rates())
    }

    /// A step that reads what changes from the f32 `[2, 3]` `rates`, so that a graph can replay it.
    #[doc(hidden)]
    pub fn step_by(&mut self, parameters: Vec<(String, &mut Parameter)>, rates: View<'_>) -> Result<()> {
        self.update(parameters, 0.0, Some(rates))
    }

    fn update(&mut self, parameters: Parameters<'_>, lr: f64, rates: Option<View<'_>>) -> Result<()> {
        let step = self.memory.next_step();
        self.memory.update(parameters, self.config.max_norm, |stream, clip, decays, group| {
            let tensors = group.into_iter().map(|(Parameter { master, working_copy, gradient, .. }, averages)| {
                let (first, second) = averages.split_at_mut(1);
                AdamWParameter::new(master.view_mut(), gradient.view(), first[0].view_mut(), second[0].view_mut())
                    .working_copy(working_copy.as_mut().map(Tensor::view_mut))
            });
            let mut call = self.config.op(lr, decays).clip(clip).step(step, tensors);
            call.rates = rates.map(|rates| rates.select(0, decays.into())).transpose()?;
            call.run(stream)
        })
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.memory.steps
    }

    /// The averages, named `<parameter>.exp_avg` and `<parameter>.exp_avg_sq`, for a checkpoint.
    pub fn state(&self) -> Vec<(String, &Tensor)> {
        self.memory.state()
    }

    /// Sets the number of steps taken, and returns the [`state`](Self::state) for a checkpoint to be written into.
    pub fn restore(&mut self, steps: u64) -> Vec<(String, ViewMut<'_>)> {
        self.memory.restore(steps)
    }
}
