use crate::ops::basic::linear::{check_projection, flat, flat_mut, need_for_flat};
use crate::ops::prelude::*;
use crate::ops::{
    Activation, Choices, CopyInto, DownSaved, ExpertGradients, Experts, GateLayout, Linear, Nonlinearity, Route,
    SortByExpert, with_width,
};

const CHECK: Check = Check("moe");

/// A mixture of experts: each token goes through the MLPs of its `top_k` experts, and their outputs are weighed by a
/// softmax over the chosen logits. No token is dropped and the host never waits.
///
/// It is [`Route`], [`SortByExpert`], [`DispatchTokens`](crate::ops::DispatchTokens), two
/// [`GroupedLinear`](crate::ops::GroupedLinear)s around the activation, and [`CombineTokens`](crate::ops::CombineTokens); use
/// those to route tokens yourself. `x`, the three weights and `dy` share a dtype, and the gradients of the weights have
/// that dtype or f32. Experts are chosen from f32 logits.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 1], 1.0)?;
/// let gate = Tensor::from_slice(&stream, &[2, 1], &[0.0f32, 1.0])?;
/// let up = Tensor::full(&stream, DType::F32, &[2, 2, 1], 2.0)?;
/// let down = Tensor::from_slice(&stream, &[2, 1, 1], &[10.0f32, 100.0])?;
/// let op = Moe::new(x.view(), gate.view(), up.view(), down.view(), 1).activation(Activation::Relu);
/// let out = xma::moe(&stream, op)?;
/// assert_eq!(out.saved.experts().to_vec::<i32>()?, [1]);
/// assert_eq!(out.y.to_f32_vec()?, [400.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Moe<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// The router: `[experts, width]`.
    pub gate: View<'a>,
    /// `[experts, inner, width]`, or with `glu` `[experts, 2 · inner, width]`.
    pub up: View<'a>,
    /// `[experts, outputs, inner]`.
    pub down: View<'a>,
    /// Experts for each token.
    pub top_k: usize,
    /// SiLU by default.
    pub activation: Activation,
    /// How `up`'s outputs hold gate and up, or `None` for a plain MLP. Interleaved by default.
    pub glu: Option<GateLayout>,
    /// One for each of `up`'s rows.
    pub up_bias: Option<View<'a>>,
    /// One for each of `down`'s rows.
    pub down_bias: Option<View<'a>>,
}

/// What [`Moe`]'s forward pass keeps for backward.
#[derive(Debug)]
pub struct MoeSaved {
    logits: Tensor,
    experts: Tensor,
    weights: Tensor,
    order: Tensor,
    places: Tensor,
    offsets: Tensor,
    /// The outputs of `up`, and of `down` if backward reads them, in sorted order. What lies between is cheap to remake.
    hidden: Tensor,
    outputs: Option<Tensor>,
}

impl MoeSaved {
    /// The router's f32 logits, `[..., experts]`.
    pub fn router_logits(&self) -> View<'_> {
        self.logits.view()
    }

    /// The choices, i32 `[..., top_k]`; see [`RouterLoss`](crate::ops::RouterLoss).
    pub fn experts(&self) -> View<'_> {
        self.experts.view()
    }
}

/// [`Moe`] with its output.
#[derive(Debug)]
#[must_use]
pub struct MoeForward<'a> {
    op: Moe<'a>,
    y: ViewMut<'a>,
}

/// [`Moe`] with its gradients.
#[derive(Debug)]
#[must_use]
pub struct MoeBackward<'a> {
    op: Moe<'a>,
    dy: View<'a>,
    saved: &'a MoeSaved,
    drouter_logits: Option<View<'a>>,
    dx: ViewMut<'a>,
    dgate: Option<ViewMut<'a>>,
    dgate_write: Write,
    dup: Option<ViewMut<'a>>,
    dup_write: Write,
    ddown: Option<ViewMut<'a>>,
    ddown_write: Write,
    dup_bias: Option<ViewMut<'a>>,
    dup_bias_write: Write,
    ddown_bias: Option<ViewMut<'a>>,
    ddown_bias_write: Write,
}

fn made(
    stream: &Stream,
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<Tensor> {
    let mut tensor = Tensor::empty(stream, dtype, shape)?;
    fill(tensor.view_mut()).map(|()| tensor)
}

impl<'a> Moe<'a> {
    /// SwiGLU experts whose gate and up are interleaved.
    pub fn new(x: View<'a>, gate: View<'a>, up: View<'a>, down: View<'a>, top_k: usize) -> Self {
        let (activation, glu) = (Activation::Silu, Some(GateLayout::Interleaved));
        Self { x, gate, up, down, top_k, activation, glu, up_bias: None, down_bias: None }
    }

    setters! {
        /// Replaces SiLU.
        activation: Activation;
        /// Says how gate and up are packed, or with `None` that there is no gate.
        glu: Some(GateLayout);
        /// Adds a bias `[experts, rows of up]`.
        up_bias: Some(View<'a>);
        /// Adds a bias `[experts, outputs]`.
        down_bias: Some(View<'a>);
    }

    /// Validates the inputs and returns the shape of `y`: `[..., outputs]`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let (_, width) = CHECK.rows("x", &self.x)?;
        let (leading, experts) = check_projection(CHECK, &self.x, "gate", &self.gate)?;
        CHECK.value(
            "top_k",
            self.top_k,
            (1..=experts).contains(&self.top_k),
            "a number from 1 to the number of experts",
        )?;
        CHECK.fits_i32("x", (self.x.len() / width).saturating_mul(self.top_k), "choices")?;
        CHECK.dtype("up", self.up, self.x.dtype())?;
        CHECK.dtype("down", self.down, self.x.dtype())?;
        let &[_, outputs @ (1..), inner @ (1..)] = self.down.shape() else {
            return Err(CHECK.wrong_shape(
                "down",
                self.down.shape(),
                format!("[{experts}, outputs, inner], all at least 1"),
            ));
        };
        let hidden = if self.glu.is_some() { 2 * inner } else { inner };
        CHECK.shape("down", self.down, &[experts, outputs, inner])?;
        CHECK.shape("up", self.up, &[experts, hidden, width])?;
        CHECK.floats("up_bias", self.up_bias, &[experts, hidden])?;
        CHECK.floats("down_bias", self.down_bias, &[experts, outputs])?;
        Ok(with_width(leading, outputs))
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> MoeForward<'a> {
        MoeForward { op: self, y }
    }

    /// Writes the gradient of `x`, given what forward returned.
    pub fn backward(self, dy: View<'a>, saved: &'a MoeSaved, dx: ViewMut<'a>) -> MoeBackward<'a> {
        MoeBackward {
            op: self,
            dy,
            saved,
            drouter_logits: None,
            dx,
            dgate: None,
            dgate_write: Write::Set,
            dup: None,
            dup_write: Write::Set,
            ddown: None,
            ddown_write: Write::Set,
            dup_bias: None,
            dup_bias_write: Write::Set,
            ddown_bias: None,
            ddown_bias_write: Write::Set,
        }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let need = need_for_flat(self.x.shape());
        visit.input("x", &mut self.x, need)?;
        visit.input("gate", &mut self.gate, Need::Any)?;
        visit.input("up", &mut self.up, Need::Any)?;
        visit.input("down", &mut self.down, Need::Any)?;
        visit.input("up_bias", &mut self.up_bias, Need::Any)?;
        visit.input("down_bias", &mut self.down_bias, Need::Any)
    }

    /// The leading axes of `x` followed by `width`.
    fn per_token(&self, width: usize) -> Vec<usize> {
        with_width(&self.x.shape()[..self.x.shape().len() - 1], width)
    }

    fn nonlinearity(&self) -> Nonlinearity {
        Nonlinearity { activation: self.activation, glu: self.glu }
    }

    fn halves<'v>(&'v self, order: &'v Tensor, places: &'v Tensor, offsets: &'v Tensor) -> Result<[Experts<'v>; 2]> {
        let choices = Choices { order: order.view(), places: flat(places.view())?, offsets: offsets.view() };
        let parameters = [(self.up, self.up_bias), (self.down, self.down_bias)];
        Ok(parameters.map(|(weight, bias)| Experts { weight, bias, choices }))
    }
}

impl MoeForward<'_> {
    /// Validates the arguments, queues the work, and returns what backward needs.
    pub fn run(self, stream: &Stream) -> Result<MoeSaved> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("y", &call.y, &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(MoeForward { op, y })| {
            let (count, choices) = (op.gate.shape()[0], op.per_token(op.top_k));
            let logits =
                made(stream, DType::F32, &op.per_token(count), |y| Linear::new(op.x, op.gate).forward(y).run(stream))?;
            let indices = |shape: &[usize]| Tensor::empty(stream, DType::I32, shape);
            let (mut experts, mut places, mut offsets) =
                (indices(&choices)?, indices(&choices)?, indices(&[count + 1])?);
            let route = Route::new(logits.view(), op.top_k);
            let weights =
                made(stream, DType::F32, &choices, |weights| route.forward(experts.view_mut(), weights).run(stream))?;
            let mut order = indices(&[choices.iter().product()])?;
            SortByExpert::new(experts.view())
                .forward(order.view_mut(), places.view_mut(), offsets.view_mut())
                .run(stream)?;

            let [up, down] = op.halves(&order, &places, &offsets)?;
            let per_row = |width| Tensor::empty(stream, op.x.dtype(), &[order.shape()[0], width]);
            let (mut hidden, mut activated) = (per_row(op.up.shape()[1])?, per_row(op.down.shape()[2])?);
            up.up_activated(stream, flat(op.x)?, op.nonlinearity(), Some(hidden.view_mut()), activated.view_mut())?;
            let mut outputs = per_row(op.down.shape()[1])?;
            down.down(stream, activated.view(), flat(weights.view())?, outputs.view_mut(), flat_mut(y)?)?;
            let outputs = down.needs_outputs(stream, op.nonlinearity()).then_some(outputs);
            Ok(MoeSaved { logits, experts, weights, order, places, offsets, hidden, outputs })
        })
    }
}

impl<'a> MoeBackward<'a> {
    setters! {
        /// Adds the gradient that other losses send to the router's logits.
        drouter_logits: Some(View<'a>);
        /// Also writes the gradient of `gate`.
        dgate: ViewMut<'a>, dgate_write;
        /// Also writes the gradient of `up`.
        dup: ViewMut<'a>, dup_write;
        /// Also writes the gradient of `down`.
        ddown: ViewMut<'a>, ddown_write;
        /// Also writes the gradient of `up_bias`.
        dup_bias: ViewMut<'a>, dup_bias_write;
        /// Also writes the gradient of `down_bias`.
        ddown_bias: ViewMut<'a>, ddown_bias_write;
    }

    fn validate(&self) -> Result<()> {
        let (op, dtype, shape) = (&self.op, self.op.x.dtype(), self.op.output_shape()?);
        CHECK.exactly("dy", self.dy, dtype, &shape)?;
        let (logits, choices) = (op.per_token(op.gate.shape()[0]), op.per_token(op.top_k));
        let rows = choices.iter().product();
        CHECK.shape("saved", self.saved.logits.view(), &logits)?;
        CHECK.exactly("saved", self.saved.hidden.view(), dtype, &[rows, op.up.shape()[1]])?;
        CHECK.shape("saved", self.saved.outputs.as_ref().map(Tensor::view), &[rows, op.down.shape()[1]])?;
        CHECK.floats("drouter_logits", self.drouter_logits, &logits)?;
        CHECK.floats("dx", &self.dx, op.x.shape())?;
        CHECK.product("dgate", &self.dgate, dtype, op.gate.shape())?;
        CHECK.product("dup", &self.dup, dtype, op.up.shape())?;
        CHECK.product("ddown", &self.ddown, dtype, op.down.shape())?;
        CHECK.floats("dup_bias", &self.dup_bias, &op.up.shape()[..2])?;
        CHECK.floats("ddown_bias", &self.ddown_bias, &op.down.shape()[..2])
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        call.validate()?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(call)| call.gradients(stream))
    }

    fn gradients(self, stream: &Stream) -> Result<()> {
        let (op, saved) = (self.op, self.saved);
        let like = |tensor: &Tensor| Tensor::empty(stream, tensor.dtype(), tensor.shape());
        let [up, down] = op.halves(&saved.order, &saved.places, &saved.offsets)?;
        let (mut dhidden, mut dweights) = (like(&saved.hidden)?, like(&saved.weights)?);
        let kept = DownSaved {
            hidden: saved.hidden.view(),
            nonlinearity: Some(op.nonlinearity()),
            router_weights: flat(saved.weights.view())?,
            outputs: saved.outputs.as_ref().map(Tensor::view),
        };
        let (dweight, dbias) = ((self.ddown, self.ddown_write), (self.ddown_bias, self.ddown_bias_write));
        let gradients = ExpertGradients { dx: Some(dhidden.view_mut()), dweight, dbias };
        down.down_backward(stream, kept, flat(self.dy)?, gradients, Some(flat_mut(dweights.view_mut())?))?;

        let mut dx = Tensor::empty(stream, DType::F32, op.x.shape())?;
        let (dweight, dbias) = ((self.dup, self.dup_write), (self.dup_bias, self.dup_bias_write));
        let gradients = ExpertGradients { dx: Some(flat_mut(dx.view_mut())?), dweight, dbias };
        up.up_backward(stream, flat(op.x)?, dhidden.view(), gradients)?;

        let mut dlogits = Tensor::empty(stream, op.x.dtype(), saved.logits.shape())?;
        Route::new(saved.logits.view(), op.top_k)
            .backward(dweights.view(), saved.experts.view(), dlogits.view_mut())
            .run(stream)?;
        if let Some(more) = self.drouter_logits {
            CopyInto::new(more, dlogits.view_mut()).write(Write::Add).run(stream)?;
        }
        let router = Linear::new(op.x, op.gate).backward(dlogits.view());
        router.dx(dx.view_mut(), Write::Add).dweight(self.dgate, self.dgate_write).run(stream)?;
        CopyInto::new(dx.view(), self.dx).run(stream)
    }
}

impl<'a> Call<'a> for MoeForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, need_for_flat(self.op.x.shape()))
    }
}

impl<'a> Call<'a> for MoeBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, need_for_flat(self.op.x.shape()))?;
        visit.input("saved", &mut self.saved.logits.view(), Need::Any)?;
        visit.input("drouter_logits", &mut self.drouter_logits, Need::Any)?;
        visit.output("dx", &mut self.dx, Need::Any)?;
        visit.output("dgate", &mut self.dgate, Need::Any)?;
        visit.output("dup", &mut self.dup, Need::Any)?;
        visit.output("ddown", &mut self.ddown, Need::Any)?;
        visit.output("dup_bias", &mut self.dup_bias, Need::Any)?;
        visit.output("ddown_bias", &mut self.ddown_bias, Need::Any)
    }
}
