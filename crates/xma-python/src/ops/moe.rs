//! Routing, and the two halves of the experts' MLP. What each half multiplies is made again in backward, not kept.

use xma::ops::{Choices, DownSaved, ExpertGradients, Experts, Nonlinearity};

use super::prelude::*;

/// The name of an activation, and the layout of gate and up if it is gated.
type Activation = Option<(String, Option<String>)>;

fn nonlinearity(activation: &Activation) -> Result<Option<Nonlinearity>> {
    let Some((name, layout)) = activation else { return Ok(None) };
    Ok(Some(Nonlinearity { activation: name.parse()?, glu: layout.as_deref().map(str::parse).transpose()? }))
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

    fn up_projection(x: Tensor, weight: Tensor, bias: Optional, order: Tensor, places: Tensor, offsets: Tensor)
        -> (hidden: Optional, activated: Optional)
    with (activation: Activation) as "up_projection", |stream| {
        let experts = Experts { weight, bias, choices: Choices { order, places, offsets } };
        match nonlinearity(&activation)?.zip(activated) {
            Some((nonlinearity, y)) => experts.up_activated(stream, x, nonlinearity, hidden, y),
            None => hidden.map_or(Ok(()), |hidden| experts.up(stream, x, hidden)),
        }
    }

    fn up_projection_backward(x: Tensor, weight: Tensor, order: Tensor, places: Tensor, offsets: Tensor, dy: Tensor)
        -> (dx: Optional, dweight: Optional, dbias: Optional)
    with () as "up_projection", |stream| {
        let to = ExpertGradients { dx, dweight: (dweight, Write::Set), dbias: (dbias, Write::Set) };
        Experts { weight, bias: None, choices: Choices { order, places, offsets } }.up_backward(stream, x, dy, to)
    }

    fn down_projection(
        x: Tensor, weight: Tensor, bias: Optional, router_weights: Tensor, order: Tensor, places: Tensor, offsets: Tensor
    ) -> (y: Tensor, outputs: Tensor)
    with () as "down_projection", |stream| {
        Experts { weight, bias, choices: Choices { order, places, offsets } }.down(stream, x, router_weights, outputs, y)
    }

    fn down_projection_backward(
        x: Tensor, weight: Tensor, bias: Optional, router_weights: Tensor, order: Tensor, places: Tensor,
        offsets: Tensor, outputs: Optional, dy: Tensor
    ) -> (dx: Optional, dweight: Optional, dbias: Optional, drouter_weights: Optional)
    with (activation: Activation) as "down_projection", |stream| {
        let saved = DownSaved { hidden: x, nonlinearity: nonlinearity(&activation)?, router_weights, outputs };
        let to = ExpertGradients { dx, dweight: (dweight, Write::Set), dbias: (dbias, Write::Set) };
        let experts = Experts { weight, bias, choices: Choices { order, places, offsets } };
        experts.down_backward(stream, saved, dy, to, drouter_weights)
    }
}
