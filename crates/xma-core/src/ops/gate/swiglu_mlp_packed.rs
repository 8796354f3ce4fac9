use crate::ops::prelude::*;
use crate::ops::{Activation, SwigluMlp};

/// [`SwigluMlp`] for an autograd engine that holds both first projections as one parameter: the gate's half, then the
/// other. Splitting that itself, the engine would copy the halves' gradients together.
#[op("swiglu_mlp")]
pub struct PackedSwigluMlp<'a> {
    #[input([.., width?], dtype = x, Any)]
    x: View<'a>,
    #[input([2 * inner, width?], dtype = x, Any)]
    w1: View<'a>,
    #[input([outputs?, inner?], dtype = x, Any)]
    w3: View<'a>,
    #[input([2 * inner], Any)]
    b1: Option<View<'a>>,
    #[input([outputs?], Any)]
    b3: Option<View<'a>>,
    activation: Activation,
    allow_tf32: bool,
}

#[forward(composite)]
pub struct PackedSwigluMlpForward<'a> {
    op: PackedSwigluMlp<'a>,
    #[output([.., outputs?], dtype = x, Any)]
    y: ViewMut<'a>,
    #[saved([.., 2 * inner], dtype = x, Any)]
    hidden: Option<ViewMut<'a>>,
}

#[backward(composite)]
pub struct PackedSwigluMlpBackward<'a> {
    op: PackedSwigluMlp<'a>,
    #[gradient]
    dy: View<'a>,
    #[saved]
    hidden: View<'a>,
    #[gradient]
    dx: Option<ViewMut<'a>>,
    #[gradient]
    dw1: Option<ViewMut<'a>>,
    #[gradient]
    dw3: Option<ViewMut<'a>>,
    #[gradient]
    db1: Option<ViewMut<'a>>,
    #[gradient]
    db3: Option<ViewMut<'a>>,
}

impl<'a> PackedSwigluMlp<'a> {
    fn unpacked(self) -> Result<SwigluMlp<'a>> {
        let inner = self.w3.shape()[1];
        let (w1, w2) = self.w1.split(0, inner)?;
        let (b1, b2) = self.b1.map(|both| both.split(0, inner)).transpose()?.unzip();
        let op = SwigluMlp::new(self.x, w1, w2, self.w3).b1(b1).b2(b2).b3(self.b3);
        Ok(op.activation(self.activation).allow_tf32(self.allow_tf32))
    }
}

impl PackedSwigluMlpForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        self.op.unpacked()?.forward(self.y).hidden(self.hidden).run(stream)
    }
}

impl PackedSwigluMlpBackward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let mut call = self.op.unpacked()?.backward(self.dy, self.hidden);
        let inner = self.op.w3.shape()[1];
        (call.dw1, call.dw2) = self.dw1.map(|both| both.split(0, inner)).transpose()?.unzip();
        (call.db1, call.db2) = self.db1.map(|both| both.split(0, inner)).transpose()?.unzip();
        (call.dx, call.dw3, call.db3) = (self.dx, self.dw3, self.db3);
        call.run(stream)
    }
}
