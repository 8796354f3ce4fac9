use crate::ops::prelude::*;
use crate::ops::{Activation, Swiglu};

choices! {
    /// How one tensor's last axis holds both the gate and the gated values.
    #[non_exhaustive]
    GateLayout("layout") {
        /// `gate, up, gate, up, ...`
        Interleaved = "interleaved",
        /// All of `gate`, then all of `up`, as in Hugging Face checkpoints.
        Halves = "halves",
    }
}

/// [`Swiglu`] on one tensor `[..., 2 · width]` that holds both inputs. The result is `[..., width]`.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 4], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let op = SwigluPacked::new(x.view()).layout(GateLayout::Halves).activation(Activation::Relu);
/// assert_eq!(xma::swiglu_packed(&stream, op)?.to_f32_vec()?, [3.0, 8.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("swiglu_packed", rules)]
pub struct SwigluPacked<'a> {
    /// Gate and up.
    #[input([.., both?])]
    x: View<'a>,
    /// How they are packed. Interleaved by default.
    #[option(default = GateLayout::Interleaved)]
    layout: GateLayout,
    /// The function applied to the gate. SiLU by default.
    #[option(default = Activation::Silu)]
    activation: Activation,
}

#[forward]
pub struct SwigluPackedForward<'a> {
    op: SwigluPacked<'a>,
    #[output([.., both / 2])]
    y: ViewMut<'a>,
}

#[backward]
pub struct SwigluPackedBackward<'a> {
    op: SwigluPacked<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dx: ViewMut<'a>,
}

impl<'a> SwigluPacked<'a> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let is_even = sizes.size("both").is_multiple_of(2);
        sizes.check().shape_is("x", self.x, is_even, "[..., 2 * width]: an even last axis")
    }

    /// The axis and the place at which the halves meet.
    fn middle(&self) -> (usize, usize) {
        let last = self.x.shape().len() - 1;
        (last, self.x.shape()[last] / 2)
    }

    fn halves(self) -> Result<Swiglu<'a>> {
        let (axis, at) = self.middle();
        let (gate, up) = self.x.split(axis, at)?;
        Ok(Swiglu::new(gate, up).activation(self.activation))
    }
}

impl SwigluPackedForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, call| match call.op.layout {
            GateLayout::Interleaved => stream.kernels(Backend::swiglu)?.interleaved_forward(stream, call),
            GateLayout::Halves => call.op.halves()?.forward(call.0.y).run(stream),
        })
    }
}

impl SwigluPackedBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, call| match call.op.layout {
            GateLayout::Interleaved => stream.kernels(Backend::swiglu)?.interleaved_backward(stream, call),
            GateLayout::Halves => {
                let Checked(SwigluPackedBackward { op, dy, dx }) = call;
                let (axis, at) = op.middle();
                let (dgate, dup) = dx.split(axis, at)?;
                op.halves()?.backward(dy, dgate, dup).run(stream)
            }
        })
    }
}
