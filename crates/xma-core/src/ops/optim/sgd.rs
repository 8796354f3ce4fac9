use crate::ops::Clip;
use crate::ops::prelude::*;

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
#[op("sgd", rules)]
pub struct Sgd<'a> {
    /// The learning rate.
    #[option(NOT_NEGATIVE)]
    lr: f64,
    /// The decay rate of the velocity. With 0, the default, there is none.
    #[option(default = 0.0, NOT_NEGATIVE)]
    momentum: f64,
    /// The share of each gradient that the velocity leaves out.
    #[option(default = 0.0, Rule(|share| (share as f32).is_finite(), "a finite number"))]
    dampening: f64,
    /// Looks ahead, which needs momentum and no dampening.
    #[option(default = false)]
    nesterov: bool,
    /// The L2 penalty.
    #[option(default = 0.0, NOT_NEGATIVE)]
    weight_decay: f64,
    /// Negates the gradients, to climb in place of descending.
    #[option(default = false)]
    maximize: bool,
    /// Clips the gradients as they are read, leaving their buffers as they are.
    #[opaque]
    clip: Option<Clip<'a>>,
}

/// One parameter's tensors, all of one shape and each of any float dtype.
#[op]
pub struct SgdParameter<'a> {
    /// Small steps are lost unless it is f32.
    #[updated([..], Contiguous)]
    weight: ViewMut<'a>,
    #[input([..], Contiguous)]
    gradient: View<'a>,
    /// There is one exactly when there is momentum. Step 1 does not read it.
    #[updated([..], Contiguous)]
    velocity: Option<ViewMut<'a>>,
    /// The 16-bit copy that the model computes with. It is set to the new weight, rounded.
    #[output([..], Contiguous)]
    working_copy: Option<ViewMut<'a>>,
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
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let is_possible = !self.nesterov || (self.momentum > 0.0 && self.dampening == 0.0);
        sizes.check().value("nesterov", true, is_possible, "false unless there is momentum and no dampening")?;
        self.clip.iter().try_for_each(|clip| clip.sizes_for(Self::NAME).map(drop))
    }

    /// Takes step number `step`, counted from 1.
    pub fn step(self, step: u64, parameters: impl IntoIterator<Item = SgdParameter<'a>>) -> SgdStep<'a> {
        SgdStep { op: self, step, parameters: parameters.into_iter().collect() }
    }
}

impl SgdStep<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let check = self.op.sizes()?.check();
        check.value("step", self.step, self.step > 0, "a step counted from 1")?;
        for parameter in &self.parameters {
            parameter.sizes_for(Sgd::NAME)?;
            let given = if parameter.velocity.is_some() { "Some" } else { "None" };
            let agrees = parameter.velocity.is_some() == (self.op.momentum > 0.0);
            check.value("velocity", given, agrees, "a buffer exactly when there is momentum")?;
        }
        let stream = &self.enter(check.0, stream)?;
        self.parameters.retain(|parameter| !parameter.weight.is_empty());
        if self.parameters.is_empty() {
            return Ok(());
        }
        self.dispatch(stream, &StandIns::default(), |call| stream.kernels(Backend::sgd)?.step(stream, call))
    }
}

impl<'a> Operands<'a> for SgdStep<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.clip.operands(visit)?;
        self.parameters.iter_mut().try_for_each(|parameter| parameter.operands(visit))
    }
}
