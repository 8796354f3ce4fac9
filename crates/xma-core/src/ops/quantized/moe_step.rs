use crate::backend::RoutedStep;
use crate::check::Check;
use crate::ops::prelude::*;
use crate::ops::{
    Activation, CombineTokens, CopyInto, DispatchTokens, GateLayout, GroupedLinear, Project, QuantizedLinear, Route,
    SortByExpert, SwigluPacked, Weight, functions,
};

const CHECK: Check = Check(QuantizedMoeStep::NAME.usual);

/// A [`MoeStep`](crate::ops::MoeStep) of gated experts whose weights may be quantised. They are read in place.
#[op("quantized_moe_step", rules)]
pub struct QuantizedMoeStep<'a> {
    #[input([rows?, width], FlatRows)]
    x: View<'a>,
    /// The router.
    #[input([experts, width], FlatRows)]
    gate: View<'a>,
    /// `[experts, 2 · inner, width]`, for gate and up.
    #[opaque(into)]
    up: Weight<'a>,
    /// `[experts, width, inner]`.
    #[opaque(into)]
    down: Weight<'a>,
    /// Experts for each token.
    top_k: usize,
    /// SiLU by default.
    #[option(default = Activation::Silu)]
    activation: Activation,
    /// How `up`'s outputs hold gate and up. Interleaved by default.
    #[option(default = GateLayout::Interleaved)]
    glu: GateLayout,
    /// Divides the chosen scores by their sum. True by default.
    #[option(default = true)]
    renormalize: bool,
    /// As [`QuantizedLinear::quantize_x`], for both products.
    #[option(default = false)]
    quantize_x: bool,
}

#[forward(composite)]
pub struct QuantizedMoeStepForward<'a> {
    op: QuantizedMoeStep<'a>,
    /// The residual.
    #[updated([rows?, width], FlatRows)]
    y: ViewMut<'a>,
}

/// `[experts, outputs, inputs]`.
fn shape_of(name: &'static str, weight: Weight<'_>) -> Result<[usize; 3]> {
    let refuse = |given| crate::Error::invalid_argument(CHECK.0, name, given, "one matrix for each expert");
    match weight {
        Weight::Dense(view) => view.shape().try_into().map_err(|_| refuse(format!("shape {:?}", view.shape()))),
        Weight::Quantized(weight) if weight.order.is_some() => Err(refuse("reordered columns".into())),
        Weight::Quantized(weight) => {
            Ok([weight.sizes_for(QuantizedMoeStep::NAME)?.size("matrices"), weight.outputs, weight.inputs])
        }
        Weight::Stacked(_) => Err(refuse("a stack of weights".into())),
    }
}

impl QuantizedMoeStep<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (experts, width) = (sizes.size("experts"), sizes.size("width"));
        let (up, down) = (shape_of("up", self.up)?, shape_of("down", self.down)?);
        let expected = [("up", up, [experts, 2 * down[2], width]), ("down", down, [experts, width, down[2]])];
        if let Some((name, given, expected)) = expected.iter().find(|(_, given, expected)| given != expected) {
            return Err(CHECK.wrong_shape(name, given, format_args!("{expected:?}")));
        }
        CHECK.value("top_k", self.top_k, (1..=experts).contains(&self.top_k), "from 1 to the number of experts")
    }

    /// Each run of sorted rows times its expert's matrix. The runs cover all the rows.
    fn multiply(&self, stream: &Stream, x: &Tensor, weight: Weight<'_>, offsets: &Tensor) -> Result<Tensor> {
        let shape = [x.shape()[0], shape_of("weight", weight)?[1]];
        match weight {
            Weight::Quantized(weight) => {
                let mut y = Tensor::empty(stream, x.dtype(), &shape)?;
                let product = QuantizedLinear::new(x.view(), weight).quantize_x(self.quantize_x).forward(y.view_mut());
                let kernels = stream.kernels(Backend::quantized)?;
                product.dispatch(stream, &StandIns::default(), |call| {
                    kernels.multiply(stream, call, Some(Checked(offsets.view())))
                })?;
                Ok(y)
            }
            Weight::Dense(weight) => {
                let mut rounded = Tensor::empty(stream, weight.dtype(), x.shape())?;
                CopyInto::new(x.view(), rounded.view_mut()).run(stream)?;
                let mut y = Tensor::empty(stream, DType::F32, &shape)?;
                GroupedLinear::new(rounded.view(), weight, offsets.view()).forward(y.view_mut()).run(stream)?;
                Ok(y)
            }
            Weight::Stacked(_) => unreachable!("it has a shape"),
        }
    }
}

impl QuantizedMoeStepForward<'_> {
    fn queue(mut self, stream: &Stream) -> Result<()> {
        self.op.up.enter(CHECK.0, stream)?;
        self.op.down.enter(CHECK.0, stream)?;
        let (op, rows, count) = (self.op, self.y.shape()[0], self.op.gate.shape()[0]);
        if rows == 0 {
            return Ok(());
        }
        let mut logits = Tensor::empty(stream, DType::F32, &[rows, count])?;
        Project::new(op.x, op.gate).forward(logits.view_mut()).run(stream)?;
        let route = Route::new(logits.view(), op.top_k).renormalize(op.renormalize);
        let [mut experts, mut weights] = route.allocate(stream)?;
        route.forward(experts.view_mut(), weights.view_mut()).run(stream)?;
        let routed = RoutedStep { moe: op, experts: experts.view(), weights: weights.view(), y: self.y.reborrow() };
        if stream.kernels(Backend::quantized)?.experts(stream, Checked(routed))? {
            return Ok(());
        }
        let indices = |shape: &[usize]| Tensor::empty(stream, DType::I32, shape);
        let mut order = indices(&[rows * op.top_k])?;
        let (mut places, mut offsets) = (indices(experts.shape())?, indices(&[count + 1])?);
        let sort = SortByExpert::new(experts.view());
        sort.forward(order.view_mut(), places.view_mut(), offsets.view_mut()).run(stream)?;

        let sorted = functions::dispatch_tokens(stream, DispatchTokens::new(op.x, order.view(), op.top_k))?;
        let hidden = op.multiply(stream, &sorted, op.up, &offsets)?;
        let mut gated = Tensor::empty(stream, op.x.dtype(), &[rows * op.top_k, hidden.shape()[1] / 2])?;
        let gate = SwigluPacked::new(hidden.view()).layout(op.glu).activation(op.activation);
        gate.forward(gated.view_mut()).run(stream)?;
        let outputs = op.multiply(stream, &gated, op.down, &offsets)?;
        let mut result = Tensor::empty(stream, DType::F32, self.y.shape())?;
        let combine = CombineTokens::new(outputs.view(), places.view()).weights(weights.view());
        combine.forward(result.view_mut()).run(stream)?;
        CopyInto::new(result.view(), self.y).write(Write::Add).run(stream)
    }
}
