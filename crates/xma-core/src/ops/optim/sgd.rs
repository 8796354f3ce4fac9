use crate::ops::Clip;
use crate::ops::prelude::*;

const CHECK: Check = Check("sgd");

/// One step of stochastic gradient descent, as `torch.optim.SGD` takes it and with its defaults.
///
/// ```text
/// g        = ±gradient + weight_decay · weight
/// velocity = g at step 1, and then momentum · velocity + (1 − dampening) · g
/// weight  -= lr · (g without momentum; velocity; or g + momentum · velocity with Nesterov's form)
/// ```
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let gradient = Tensor::from_slice(&stream, &[2], &[2.0f32, -4.0])?;
/// let mut weight = Tensor::zeros(&stream, DType::F32, &[2])?;
/// Sgd::new(0.5).step(1, [SgdParameter::new(weight.view_mut(), gradient.view())]).run(&stream)?;
/// assert_eq!(weight.to_f32_vec()?, [-1.0, 2.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Sgd<'a> {
    /// The learning rate.
    pub lr: f64,
    /// The decay rate of the velocity. With 0 there is none.
    pub momentum: f64,
    /// The share of each gradient that the velocity leaves out.
    pub dampening: f64,
    /// Whether to look ahead, which needs momentum and no dampening.
    pub nesterov: bool,
    /// The L2 penalty.
    pub weight_decay: f64,
    /// Whether to negate the gradients.
    pub maximize: bool,
    /// Scales the gradients as they are read.
    pub clip: Option<Clip<'a>>,
}

/// One parameter's tensors, all of one shape and each of any float dtype.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SgdParameter<'a> {
    /// The weight. Small steps are lost unless it is f32.
    pub weight: ViewMut<'a>,
    /// The gradient.
    pub gradient: View<'a>,
    /// Given exactly when there is momentum. Step 1 does not read it.
    pub velocity: Option<ViewMut<'a>>,
    /// Set to the new weight, rounded to its own dtype.
    pub working_copy: Option<ViewMut<'a>>,
}

/// [`Sgd`] with the parameters to update.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SgdStep<'a> {
    /// The settings.
    pub op: Sgd<'a>,
    /// 1 for the first step.
    pub step: u64,
    /// Updated in place.
    pub parameters: Vec<SgdParameter<'a>>,
}

/// Kernels for [`Sgd`].
pub trait SgdKernels {
    /// There is at least one parameter, and its views are contiguous and not empty.
    fn step(&self, stream: &Stream, call: Checked<SgdStep<'_>>) -> Result<()>;
}

impl<'a> Sgd<'a> {
    /// Plain descent.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0, maximize: false, clip: None }
    }

    setters! {
        /// Keeps a velocity that decays at this rate.
        momentum: f64;
        /// Leaves this share of each gradient out of the velocity.
        dampening: f64;
        /// Uses Nesterov's form.
        nesterov: bool;
        /// Adds an L2 penalty.
        weight_decay: f64;
        /// Climbs in place of descending.
        maximize: bool;
        /// Clips the gradients as they are read, leaving their buffers as they are.
        clip: Some(Clip<'a>);
    }

    /// Takes step number `step`, counted from 1.
    pub fn step(self, step: u64, parameters: impl IntoIterator<Item = SgdParameter<'a>>) -> SgdStep<'a> {
        SgdStep { op: self, step, parameters: parameters.into_iter().collect() }
    }
}

impl<'a> SgdParameter<'a> {
    /// A parameter without momentum.
    pub fn new(weight: ViewMut<'a>, gradient: View<'a>) -> Self {
        Self { weight, gradient, velocity: None, working_copy: None }
    }

    setters! {
        /// Gives momentum its buffer.
        velocity: Some(ViewMut<'a>);
        /// Also writes the new weight to the 16-bit copy that the model computes with.
        working_copy: Some(ViewMut<'a>);
    }
}

impl SgdStep<'_> {
    fn validate(&self) -> Result<()> {
        let Sgd { lr, momentum, dampening, nesterov, weight_decay, clip, .. } = self.op;
        CHECK.not_negative("lr", lr)?;
        CHECK.not_negative("momentum", momentum)?;
        CHECK.not_negative("weight_decay", weight_decay)?;
        CHECK.finite("dampening", dampening as f32)?;
        CHECK.value(
            "nesterov",
            nesterov,
            !nesterov || (momentum > 0.0 && dampening == 0.0),
            "false unless there is momentum and no dampening",
        )?;
        CHECK.value("step", self.step, self.step > 0, "a step counted from 1")?;
        clip.map_or(Ok(()), |clip| clip.validate(CHECK))?;
        self.parameters.iter().try_for_each(|parameter| {
            let (shape, has_velocity) = (parameter.weight.shape(), parameter.velocity.is_some());
            CHECK.float("weight", &parameter.weight)?;
            CHECK.floats("gradient", parameter.gradient, shape)?;
            CHECK.value(
                "velocity",
                if has_velocity { "Some" } else { "None" },
                has_velocity == (momentum > 0.0),
                "a buffer exactly when there is momentum",
            )?;
            CHECK.floats("velocity", &parameter.velocity, shape)?;
            CHECK.floats("working_copy", &parameter.working_copy, shape)
        })
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        call.validate()?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.parameters.retain(|parameter| !parameter.weight.is_empty());
        if call.parameters.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::sgd)?;
        call.dispatch(stream, &stand_ins, |call| kernels.step(stream, call))
    }
}

impl<'a> Call<'a> for SgdStep<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        if let Some(clip) = &mut self.op.clip {
            visit.input("norm", &mut clip.norm, Need::Any)?;
        }
        self.parameters.iter_mut().try_for_each(|parameter| {
            visit.written("weight", &mut parameter.weight, Need::Contiguous, Write::Add)?;
            visit.input("gradient", &mut parameter.gradient, Need::Contiguous)?;
            visit.written("velocity", &mut parameter.velocity, Need::Contiguous, Write::Add)?;
            visit.output("working_copy", &mut parameter.working_copy, Need::Contiguous)
        })
    }
}
