//! Runs an op, and keeps what its backward pass needs.

use std::sync::{Arc, OnceLock};

use candle_core::{Device, Error, Tensor};
use xma::Stream;

use crate::call::{Argument, Call};
use crate::output::Output;
use crate::{device, relay};

pub trait Op: Send + Sync + 'static {
    /// What backward needs besides the inputs and the outputs.
    type Saved: Send + Sync;

    fn name(&self) -> &'static str;

    /// Every tensor that it reads. The first is always given.
    fn arguments(&self) -> Vec<Argument<'_>>;

    /// One or two float outputs, and then any indices.
    fn forward(&self, call: &Call) -> xma::Result<(Vec<Output>, Self::Saved)>;

    /// The gradients, in the order of the arguments. Each argument that is tracked has one.
    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> xma::Result<Vec<Option<Output>>>;
}

/// The outputs of an op, and their gradients.
pub struct Upstream<'a> {
    pub outputs: &'a [Tensor],
    /// Of the first output: zeros if the loss does not use it.
    pub dy: Tensor,
    /// Of the second float output, if the loss uses it.
    pub dsecond: Option<Tensor>,
}

/// Runs an op that has `N` outputs.
pub fn run<O: Op, const N: usize>(op: O) -> candle_core::Result<[Tensor; N]> {
    let arguments = op.arguments();
    let tensors: Vec<_> = arguments.iter().filter_map(Argument::tensor).collect();
    let tracked: Vec<_> = arguments.iter().filter_map(Argument::tracked).cloned().collect();
    let device = tensors[0].device().clone();
    let forward = || {
        arguments.iter().try_for_each(|argument| argument.validate(op.name(), &device))?;
        let stream = device::stream(&device)?;
        let call = Call::new(&stream, &device, &tensors, !tracked.is_empty())?;
        let (outputs, saved) = op.forward(&call)?;
        call.finish().map(|()| (stream, outputs, saved))
    };
    let (stream, outputs, saved) = forward().map_err(Error::wrap)?;

    let outputs: Vec<_> = if tracked.is_empty() {
        outputs.into_iter().map(Output::into_constant).collect()
    } else {
        let (name, kept) = (op.name(), Arc::new(Kept { op, saved, stream, device, outputs: OnceLock::new() }));
        let later = Arc::clone(&kept);
        let outputs = relay::attach(name, &tracked, outputs, Box::new(move |gradients| later.backward(gradients)))?;
        kept.outputs.get_or_init(|| outputs.iter().map(Tensor::detach).collect());
        outputs
    };
    Ok(outputs.try_into().expect("a function knows how many outputs its op has"))
}

struct Kept<O: Op> {
    op: O,
    saved: O::Saved,
    /// Forward's, since what it saved belongs to that.
    stream: Stream,
    device: Device,
    /// Detached, or they would own themselves and never be freed.
    outputs: OnceLock<Vec<Tensor>>,
}

impl<O: Op> Kept<O> {
    fn backward(&self, [dy, dsecond]: [Option<Tensor>; 2]) -> candle_core::Result<Vec<Tensor>> {
        let (arguments, outputs) = (self.op.arguments(), self.outputs.wait());
        let from = Upstream { outputs, dy: dy.map_or_else(|| outputs[0].zeros_like(), Ok)?, dsecond };
        let inputs = arguments.iter().filter_map(Argument::tensor);
        let tensors: Vec<_> = inputs.chain(outputs).chain([&from.dy]).chain(&from.dsecond).collect();
        let backward = || {
            let call = Call::new(&self.stream, &self.device, &tensors, true)?;
            let gradients = self.op.backward(&call, &self.saved, &from)?;
            call.finish().map(|()| gradients)
        };
        let gradients = backward().map_err(Error::wrap)?.into_iter().zip(&arguments);
        let wanted = gradients.filter_map(|(gradient, argument)| argument.tracked().and(gradient));
        Ok(wanted.map(Output::into_constant).collect())
    }
}
