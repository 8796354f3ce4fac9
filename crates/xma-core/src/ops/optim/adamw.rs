use crate::ops::Clip;
use crate::ops::prelude::*;

const CHECK: Check = Check("adamw");

/// One step of AdamW, as `torch.optim.AdamW` takes it and with its defaults, on f32 master weights.
///
/// ```text
/// exp_avg    = β₁ · exp_avg + (1 − β₁) · gradient
/// exp_avg_sq = β₂ · exp_avg_sq + (1 − β₂) · gradient²
/// weight     = weight · (1 − lr · weight_decay)
///            − lr · (exp_avg / (1 − β₁ᵗ)) / (√(exp_avg_sq / (1 − β₂ᵗ)) + eps)
/// ```
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let gradient = Tensor::full(&stream, DType::F32, &[4], 3.0)?;
/// let zeros = || Tensor::zeros(&stream, DType::F32, &[4]);
/// let (mut weight, mut first, mut second) = (zeros()?, zeros()?, zeros()?);
/// let parameter = AdamWParameter::new(weight.view_mut(), gradient.view(), first.view_mut(), second.view_mut());
/// AdamW::new(0.1).step(1, [parameter]).run(&stream)?;
/// assert!((weight.to_f32_vec()?[0] + 0.1).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct AdamW<'a> {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the two averages.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Scales the gradients as they are read.
    pub clip: Option<Clip<'a>>,
}

/// One parameter's tensors, all of one shape.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AdamWParameter<'a> {
    /// The f32 master weight.
    pub weight: ViewMut<'a>,
    /// Of any float dtype.
    pub gradient: View<'a>,
    /// f32, zero before the first step.
    pub exp_avg: ViewMut<'a>,
    /// f32, zero before the first step.
    pub exp_avg_sq: ViewMut<'a>,
    /// Set to the new weight, rounded to its own dtype.
    pub working_copy: Option<ViewMut<'a>>,
}

/// [`AdamW`] with the parameters to update.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AdamWStep<'a> {
    /// The settings.
    pub op: AdamW<'a>,
    /// `t`: 1 for the first step.
    pub step: u64,
    /// Updated in place.
    pub parameters: Vec<AdamWParameter<'a>>,
    /// Contiguous f32 `[3]`, read in place of [`AdamWCoefficients::rates`] so that a graph can replay the step. Only a
    /// backend that has graphs is given it.
    #[doc(hidden)]
    pub rates: Option<View<'a>>,
}

/// A step's constants, worked out in f64 and rounded once:
/// `weight = weight · decay − step_size · exp_avg / (√exp_avg_sq · inverse_root_correction + eps)`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdamWCoefficients {
    /// `β₁` and `β₂`.
    pub keep: [f32; 2],
    /// `1 − β₁` and `1 − β₂`.
    pub take: [f32; 2],
    /// `1 − lr · weight_decay`.
    pub decay: f32,
    /// `lr / (1 − β₁ᵗ)`.
    pub step_size: f32,
    /// `1 / √(1 − β₂ᵗ)`.
    pub inverse_root_correction: f32,
    /// Added to the denominator.
    pub eps: f32,
}

impl AdamWCoefficients {
    /// Those that change from step to step.
    #[doc(hidden)]
    pub fn rates(&self) -> [f32; 3] {
        [self.decay, self.step_size, self.inverse_root_correction]
    }
}

/// Kernels for [`AdamW`].
pub trait AdamWKernels {
    /// There is at least one parameter, and its views are contiguous and not empty.
    fn step(&self, stream: &Stream, call: Checked<AdamWStep<'_>>) -> Result<()>;
}

impl<'a> AdamW<'a> {
    /// Betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01, clip: None }
    }

    setters! {
        /// Sets the decay rates of the two averages.
        betas: (f64, f64);
        /// Sets the term added to the denominator.
        eps: f64;
        /// Sets the decoupled weight decay.
        weight_decay: f64;
        /// Clips the gradients as they are read, leaving their buffers as they are.
        clip: Some(Clip<'a>);
    }

    /// Takes step number `step`, counted from 1.
    pub fn step(self, step: u64, parameters: impl IntoIterator<Item = AdamWParameter<'a>>) -> AdamWStep<'a> {
        AdamWStep { op: self, step, parameters: parameters.into_iter().collect(), rates: None }
    }
}

impl<'a> AdamWParameter<'a> {
    /// A parameter that is used in f32.
    pub fn new(weight: ViewMut<'a>, gradient: View<'a>, exp_avg: ViewMut<'a>, exp_avg_sq: ViewMut<'a>) -> Self {
        Self { weight, gradient, exp_avg, exp_avg_sq, working_copy: None }
    }

    setters! {
        /// Also writes the new weight to the 16-bit copy that the model computes with.
        working_copy: Some(ViewMut<'a>);
    }
}

impl AdamWStep<'_> {
    /// For backends: the constants of this step.
    pub fn coefficients(&self) -> AdamWCoefficients {
        let AdamW { lr, betas: (first, second), eps, weight_decay, .. } = self.op;
        let correction = |beta: f64| 1.0 - beta.powf(self.step as f64);
        AdamWCoefficients {
            keep: [first as f32, second as f32],
            take: [(1.0 - first) as f32, (1.0 - second) as f32],
            decay: (1.0 - lr * weight_decay) as f32,
            step_size: (lr / correction(first)) as f32,
            inverse_root_correction: correction(second).sqrt().recip() as f32,
            eps: eps as f32,
        }
    }

    fn validate(&self) -> Result<()> {
        CHECK.not_negative("lr", self.op.lr)?;
        CHECK.not_negative("eps", self.op.eps)?;
        CHECK.not_negative("weight_decay", self.op.weight_decay)?;
        for beta in [self.op.betas.0, self.op.betas.1] {
            CHECK.value("betas", beta, (0.0..1.0).contains(&beta), "numbers from 0 up to, but not including, 1")?;
        }
        CHECK.value("step", self.step, self.step > 0, "a step counted from 1")?;
        CHECK.exactly("rates", self.rates, DType::F32, &[3])?;
        self.op.clip.map_or(Ok(()), |clip| clip.validate(CHECK))?;
        self.parameters.iter().try_for_each(|parameter| {
            let shape = parameter.weight.shape();
            CHECK.dtype("weight", &parameter.weight, DType::F32)?;
            CHECK.floats("gradient", parameter.gradient, shape)?;
            CHECK.exactly("exp_avg", &parameter.exp_avg, DType::F32, shape)?;
            CHECK.exactly("exp_avg_sq", &parameter.exp_avg_sq, DType::F32, shape)?;
            CHECK.floats("working_copy", &parameter.working_copy, shape)
        })
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        call.validate()?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.rates.is_some() && !stream.has_graphs() {
            return Err(stream.unsupported("rates on the device"));
        }
        call.parameters.retain(|parameter| !parameter.weight.is_empty());
        if call.parameters.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::adamw)?;
        call.dispatch(stream, &stand_ins, |call| kernels.step(stream, call))
    }
}

impl<'a> Call<'a> for AdamWStep<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("rates", &mut self.rates, Need::Contiguous)?;
        if let Some(clip) = &mut self.op.clip {
            visit.input("norm", &mut clip.norm, Need::Any)?;
        }
        self.parameters.iter_mut().try_for_each(|parameter| {
            visit.written("weight", &mut parameter.weight, Need::Contiguous, Write::Add)?;
            visit.input("gradient", &mut parameter.gradient, Need::Contiguous)?;
            visit.written("exp_avg", &mut parameter.exp_avg, Need::Contiguous, Write::Add)?;
            visit.written("exp_avg_sq", &mut parameter.exp_avg_sq, Need::Contiguous, Write::Add)?;
            visit.output("working_copy", &mut parameter.working_copy, Need::Contiguous)
        })
    }
}
