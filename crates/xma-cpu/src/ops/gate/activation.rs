use crate::ops::prelude::*;

impl ActivationKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<ActivateForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        parallel::elementwise([call.op.x], [call.y], |[x], [y]| vectorized!(forward(function, x, y)));
        Ok(())
    }

    fn backward(&self, stream: &Stream, call: Checked<ActivateBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        parallel::elementwise([call.op.x, call.dy], [call.dx], |[x, dy], [dx]| {
            vectorized!(backward(function, x, dy, dx));
        });
        Ok(())
    }
}

#[inline(always)]
fn forward<R: Register>(function: Function, x: Row<'_>, mut y: RowMut<'_>) {
    sweep!(0..y.len(), [x, y], |at| {
        y.store(at, function.value_and_slope(x.load::<R>(at)).0);
    });
}

#[inline(always)]
fn backward<R: Register>(function: Function, x: Row<'_>, dy: Row<'_>, mut dx: RowMut<'_>) {
    sweep!(0..dx.len(), [x, dy, dx], |at| {
        dx.store(at, function.value_and_slope(x.load::<R>(at)).1 * dy.load(at));
    });
}

/// The activations that have a kernel here.
#[derive(Clone, Copy)]
pub enum Function {
    Identity,
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Tanh,
}

impl Function {
    pub fn of(stream: &Stream, activation: Activation) -> Result<Self> {
        Ok(match activation {
            Activation::Identity => Self::Identity,
            Activation::Silu => Self::Silu,
            Activation::Gelu => Self::Gelu,
            Activation::GeluTanh => Self::GeluTanh,
            Activation::Relu => Self::Relu,
            Activation::Sigmoid => Self::Sigmoid,
            Activation::Tanh => Self::Tanh,
            other => return Err(stream.unsupported(format_args!("the activation {}", other.name()))),
        })
    }

    /// The compiler drops the half that a caller does not use.
    #[inline(always)]
    pub fn value_and_slope<R: Register>(self, x: Vector<R>) -> (Vector<R>, Vector<R>) {
        // Beyond this both forms of GELU gate by exactly 0 or 1, and powers of `x` might overflow.
        const SATURATED: f32 = 15.0;
        match self {
            Self::Identity => (x, Vector::splat(1.0)),
            Self::Silu => {
                let (gate, complement) = x.sigmoid_and_complement();
                let (value, bounded) = (x.at_least(f32::MIN) * gate, x.within(f32::MAX));
                (value, bounded.mul_add(gate * complement, gate))
            }
            Self::Gelu => {
                let bounded = x.within(SATURATED);
                let (gate, density) = bounded.normal_distribution();
                (x.at_least(-SATURATED) * gate, bounded.mul_add(density, gate))
            }
            Self::GeluTanh => {
                // (1 + tanh u) / 2 = sigmoid(2u), which keeps the small values.
                const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
                const CUBIC: f32 = 0.044715 * LINEAR;
                let bounded = x.within(SATURATED);
                let square = bounded * bounded;
                let (gate, complement) = (bounded * square.mul_add(CUBIC, LINEAR)).sigmoid_and_complement();
                let inner_slope = square.mul_add(3.0 * CUBIC, LINEAR);
                (x.at_least(-SATURATED) * gate, (bounded * inner_slope).mul_add(gate * complement, gate))
            }
            Self::Relu => {
                let value = x.at_least(0.0);
                (value, Vector::zero().if_less(x, 1.0, value))
            }
            Self::Sigmoid => {
                let (value, complement) = x.sigmoid_and_complement();
                (value, value * complement)
            }
            Self::Tanh => (x.tanh(), x.tanh_slope()),
        }
    }
}
