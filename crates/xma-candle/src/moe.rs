//! The mixture of experts, whose forward pass returns what it saves, with the router's results inside.

use std::collections::BTreeMap;

use candle_core::DType;
use xma::internal::Declared as _;
use xma::ops::{CopyInto, MoeSaved};
use xma::{Result, Write};

use crate::autograd::{Op, Upstream};
use crate::call::{Call, Input};
use crate::declared::Declared;
use crate::device::candle_dtype;
use crate::output::Output;

pub struct Moe(pub Declared);

impl Moe {
    fn borrowed<'c>(&self, call: &'c Call) -> Result<xma::ops::Moe<'c>> {
        xma::ops::Moe::take(&mut |field| self.0.fields.argument(call, field))
    }
}

impl Op for Moe {
    type Saved = MoeSaved;

    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn inputs(&self) -> Vec<Input<'_>> {
        self.0.inputs()
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, MoeSaved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(candle_dtype(op.x.dtype()), &op.output_shape()?)?;
        let saved = op.forward(y.view_mut()?).run(call.stream)?;
        let copy = |view: xma::View, dtype| {
            let mut output = call.output(dtype, view.shape())?;
            CopyInto::new(view, output.view_mut()?).run(call.stream).map(|()| output)
        };
        Ok((vec![y, copy(saved.router_logits(), DType::F32)?, copy(saved.experts(), DType::U32)?], saved))
    }

    fn backward(&self, call: &Call, saved: &MoeSaved, from: &Upstream) -> Result<BTreeMap<&'static str, Output>> {
        let wanted = self.inputs().into_iter().filter(|input| input.is_tracked || input.name == "x");
        let gradients = wanted.map(|input| Ok((input.name, call.like(input.tensor)?)));
        let mut gradients: BTreeMap<_, _> = gradients.collect::<Result<_>>()?;
        let views = gradients.iter_mut().map(|(input, gradient)| Ok((*input, gradient.view_mut()?)));
        let mut views: BTreeMap<_, _> = views.collect::<Result<_>>()?;
        let dx = views.remove("x").expect("it is always wanted");
        (self.borrowed(call)?.backward(call.view(&from.dy)?, saved, dx))
            .drouter_logits(from.dsecond.as_ref().map(|gradient| call.view(gradient)).transpose()?)
            .dgate(views.remove("gate"), Write::Set)
            .dup(views.remove("up"), Write::Set)
            .ddown(views.remove("down"), Write::Set)
            .dup_bias(views.remove("up_bias"), Write::Set)
            .ddown_bias(views.remove("down_bias"), Write::Set)
            .run(call.stream)?;
        Ok(gradients)
    }
}
