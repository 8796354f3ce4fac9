use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, Moe, Project};

/// A [`Moe`] at inference: it adds its result to a residual, and keeps nothing for a backward pass.
///
/// For a few tokens a GPU does not sort them by expert. It reads each chosen expert's weights in place, once for each
/// choice.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 1], 1.0)?;
/// let gate = Tensor::from_slice(&stream, &[2, 1], &[0.0f32, 1.0])?;
/// let up = Tensor::full(&stream, DType::F32, &[2, 2, 1], 2.0)?;
/// let down = Tensor::from_slice(&stream, &[2, 1, 1], &[10.0f32, 100.0])?;
/// let mut residual = Tensor::full(&stream, DType::F32, &[1, 1], 5.0)?;
/// let moe = Moe::new(x.view(), gate.view(), up.view(), down.view(), 1).activation(Activation::Relu);
/// MoeStep::new(moe).forward(residual.view_mut()).run(&stream)?;
/// assert_eq!(residual.to_f32_vec()?, [405.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("moe_step")]
pub struct MoeStep<'a> {
    /// The tokens, the weights and the options.
    #[flatten]
    moe: Moe<'a>,
    /// The promise of [`Project::fixed_weight`], for the router.
    #[option(default = false)]
    fixed_weight: bool,
}

#[forward(own_output_shape)]
pub struct MoeStepForward<'a> {
    op: MoeStep<'a>,
    /// The residual.
    #[updated([.., outputs], Flat)]
    y: ViewMut<'a>,
}

/// A [`MoeStep`] whose tokens have been routed, for [`ProjectKernels::experts`](crate::backend::ProjectKernels::experts).
#[derive(Debug)]
#[non_exhaustive]
pub struct RoutedStep<'a, Op = Moe<'a>> {
    /// Its `x` is `[tokens, width]`, with at least one token.
    pub moe: Op,
    /// Contiguous i32 `[tokens, top_k]`, each one of the experts.
    pub experts: View<'a>,
    /// Contiguous f32, of the same shape.
    pub weights: View<'a>,
    /// `[tokens, outputs]`, with dense rows.
    pub y: ViewMut<'a>,
}

impl MoeStepForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(MoeStepForward { op, y })| {
            let (moe, y) = (Moe { x: flat(op.moe.x)?, ..op.moe }, flat_mut(y)?);
            let kernels = stream.kernels(Backend::project)?;
            if !kernels.takes_experts(&moe) {
                let mut result = Tensor::empty(stream, DType::F32, y.shape())?;
                moe.forward(result.view_mut()).run(stream)?;
                return CopyInto::new(result.view(), y).write(Write::Add).run(stream);
            }
            let mut logits = Tensor::empty(stream, DType::F32, &[y.shape()[0], moe.gate.shape()[0]])?;
            Project::new(moe.x, moe.gate).fixed_weight(op.fixed_weight).forward(logits.view_mut()).run(stream)?;
            let route = moe.route(&logits);
            let [mut experts, mut weights] = route.allocate(stream)?;
            route.forward(experts.view_mut(), weights.view_mut()).run(stream)?;
            kernels.experts(stream, Checked(RoutedStep { moe, experts: experts.view(), weights: weights.view(), y }))
        })
    }
}
