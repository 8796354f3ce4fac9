//! Routing, and the two halves of the experts' MLP. What each half multiplies is made again in backward, not kept.

use xma::{Stream, View, ViewMut};

use super::prelude::*;

/// The name of an activation, and the layout of gate and up if it is gated.
type Activation = Option<(String, Option<String>)>;

fn activated(stream: &Stream, x: View<'_>, activation: &Activation) -> Result<Option<xma::Tensor>> {
    let activate = |(name, layout): &(String, Option<String>)| match layout {
        Some(layout) => {
            xma::swiglu_packed(stream, ops::SwigluPacked::new(x).layout(layout.parse()?).activation(name.parse()?))
        }
        None => xma::activate(stream, ops::Activate::new(x, name.parse()?)),
    };
    activation.as_ref().map(activate).transpose()
}

fn activation_backward(
    stream: &Stream,
    (name, layout): &(String, Option<String>),
    [x, dy]: [View<'_>; 2],
    dx: ViewMut<'_>,
) -> Result<()> {
    match layout {
        Some(layout) => {
            ops::SwigluPacked::new(x).layout(layout.parse()?).activation(name.parse()?).backward(dy, dx).run(stream)
        }
        None => ops::Activate::new(x, name.parse()?).backward(dy, dx).run(stream),
    }
}

passes! {
    fn route(logits: Tensor) -> (weights: Tensor, experts: Tensor) with (top_k: usize) as "route", |stream| {
        ops::Route::new(logits, top_k).forward(experts, weights).run(stream)
    }

    fn route_backward(logits: Tensor, experts: Tensor, dweights: Tensor) -> (dlogits: Tensor)
    with (top_k: usize) as "route", |stream| {
        ops::Route::new(logits, top_k).backward(dweights, experts, dlogits).run(stream)
    }

    fn router_loss(logits: Tensor, experts: Tensor) -> (losses: Tensor) with () as "router_loss", |stream| {
        ops::RouterLoss::new(logits, experts).forward(losses).run(stream)
    }

    fn router_loss_backward(logits: Tensor, experts: Tensor, dlosses: Tensor) -> (dlogits: Tensor)
    with () as "router_loss", |stream| {
        ops::RouterLoss::new(logits, experts).backward(dlosses, dlogits).run(stream)
    }

    fn sort_by_expert(experts: Tensor) -> (order: Tensor, places: Tensor, offsets: Tensor)
    with () as "sort_by_expert", |stream| {
        ops::SortByExpert::new(experts).forward(order, places, offsets).run(stream)
    }

    fn up_projection(x: Tensor, weight: Tensor, bias: Optional, order: Tensor, offsets: Tensor) -> (y: Tensor)
    with (top_k: usize) as "up_projection", |stream| {
        let rows = xma::dispatch_tokens(stream, ops::DispatchTokens::new(x, order, top_k))?;
        ops::GroupedLinear::new(rows.view(), weight, offsets).bias(bias).forward(y).run(stream)
    }

    fn up_projection_backward(x: Tensor, weight: Tensor, order: Tensor, places: Tensor, offsets: Tensor, dy: Tensor)
        -> (dx: Optional, dweight: Optional, dbias: Optional)
    with (top_k: usize) as "up_projection", |stream| {
        let dispatch = ops::DispatchTokens::new(x, order, top_k);
        let mut rows = xma::dispatch_tokens(stream, dispatch)?;
        let backward = ops::GroupedLinear::new(rows.view(), weight, offsets).backward(dy);
        backward.dweight(dweight, Write::Set).dbias(dbias, Write::Set).run(stream)?;
        let Some(dx) = dx else { return Ok(()) };
        // The rows have been used, so their gradient takes their place.
        ops::GroupedLinear::new(dy, weight.transpose(1, 2)?, offsets).forward(rows.view_mut()).run(stream)?;
        dispatch.backward(rows.view(), places, dx).run(stream)
    }

    fn down_projection(
        x: Tensor, weight: Tensor, bias: Optional, router_weights: Tensor, places: Tensor, offsets: Tensor
    ) -> (y: Tensor, outputs: Tensor)
    with (activation: Activation) as "down_projection", |stream| {
        let (mut outputs, inner) = (outputs, activated(stream, x, &activation)?);
        let project = ops::GroupedLinear::new(inner.as_ref().map_or(x, xma::Tensor::view), weight, offsets);
        project.bias(bias).forward(outputs.reborrow()).run(stream)?;
        ops::CombineTokens::new(outputs.view(), places).weights(router_weights).forward(y).run(stream)
    }

    fn down_projection_backward(
        x: Tensor, weight: Tensor, router_weights: Tensor, order: Tensor, places: Tensor, offsets: Tensor,
        outputs: Tensor, dy: Tensor
    ) -> (dx: Optional, dweight: Optional, dbias: Optional, drouter_weights: Optional)
    with (activation: Activation) as "down_projection", |stream| {
        let mut doutputs = xma::Tensor::empty(stream, outputs.dtype(), outputs.shape())?;
        let combine = ops::CombineTokens::new(outputs, places).weights(router_weights);
        combine.backward(dy, order, doutputs.view_mut()).dweights(drouter_weights).run(stream)?;
        let inner = activated(stream, x, &activation)?;
        let project = ops::GroupedLinear::new(inner.as_ref().map_or(x, xma::Tensor::view), weight, offsets);
        project.backward(doutputs.view()).dweight(dweight, Write::Set).dbias(dbias, Write::Set).run(stream)?;
        let Some(dx) = dx else { return Ok(()) };
        let transposed = ops::GroupedLinear::new(doutputs.view(), weight.transpose(1, 2)?, offsets);
        let Some((mut inner, activation)) = inner.zip(activation.as_ref()) else {
            return transposed.forward(dx).run(stream);
        };
        transposed.forward(inner.view_mut()).run(stream)?;
        activation_backward(stream, activation, [x, inner.view()], dx)
    }
}
