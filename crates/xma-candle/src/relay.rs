//! Puts an op with any number of inputs, and up to two float outputs, into candle's graph.
//!
//! candle's custom ops take three tensors and give one. So the results are computed first, and then wrapped in nodes
//! that do no work. Further inputs hang on a chain of links, and two outputs on one hub:
//!
//! ```text
//! q, k, v ── link ─┐
//! weight, forget ──┴─ hub ─┬─ y
//!                          └─ final_state
//! ```
//!
//! A link or a hub is a tensor of two numbers, which is there only to make candle visit the nodes in order. The real
//! gradients go from node to node through a [`Mailbox`], uncopied.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendDevice;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, DType, Device, Error, Layout, Result, Shape, Storage, Tensor};

use crate::output::Output;

/// From the gradients of the outputs that the loss uses, to those of all the inputs.
pub type Backward = Box<dyn Fn([Option<Tensor>; 2]) -> Result<Vec<Tensor>> + Send + Sync>;

/// Makes `outputs` depend on `inputs`, of which there is at least one.
pub fn attach(name: &'static str, inputs: &[Tensor], outputs: Vec<Output>, backward: Backward) -> Result<Vec<Tensor>> {
    let (floats, indices): (Vec<_>, Vec<_>) = outputs.into_iter().partition(|output| output.dtype().is_float());
    let mut tensors = match <[Output; 1]>::try_from(floats) {
        Ok([y]) => vec![join(name, inputs, y.finish(), Box::new(move |dy| backward([Some(dy.clone()), None])))?],
        Err(floats) => fork(name, inputs, floats, backward)?,
    };
    tensors.extend(indices.into_iter().map(Output::into_constant));
    Ok(tensors)
}

/// From the gradient of a node, to those of its inputs.
type Pullback = Box<dyn Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync>;

/// One tensor that depends on any number of inputs.
fn join(name: &'static str, inputs: &[Tensor], value: (Storage, Shape), pullback: Pullback) -> Result<Tensor> {
    if inputs.len() <= 3 {
        return Node::apply(name, inputs, value, pullback);
    }
    let (earlier, last) = inputs.split_at(inputs.len() - 2);
    let (sent, count) = (Arc::new(Mailbox::default()), earlier.len());
    let received = Arc::clone(&sent);
    let link = join(name, earlier, token(last[0].device())?, Box::new(move |_| Ok(received.with(std::mem::take))))?;
    let nothing = link.detach();
    let pullback = move |gradient: &Tensor| {
        let mut gradients = pullback(gradient)?;
        let last = gradients.split_off(count);
        sent.with(|letters| *letters = gradients);
        Ok([nothing.clone()].into_iter().chain(last).collect())
    };
    Node::apply(name, &[link, last[0].clone(), last[1].clone()], value, Box::new(pullback))
}

/// Two tensors that share one backward pass.
fn fork(name: &'static str, inputs: &[Tensor], outputs: Vec<Output>, backward: Backward) -> Result<Vec<Tensor>> {
    let mailbox = Arc::new(Mailbox::<(usize, Tensor)>::default());
    let received = Arc::clone(&mailbox);
    let pullback = move |used: &Tensor| {
        let (mut letters, mut gradients) = (received.with(std::mem::take), [None, None]);
        if let Some((index, gradient)) = letters.pop() {
            gradients[index] = Some(gradient);
        }
        // Any but the last may be left from a pass that failed. Masking it on the device spares the host a wait.
        for (index, gradient) in letters {
            gradients[index] = Some(gradient.broadcast_mul(&used.get(index)?.to_dtype(gradient.dtype())?)?);
        }
        backward(gradients)
    };
    let hub = [join(name, inputs, token(inputs[0].device())?, Box::new(pullback))?];
    let branch = |(index, output): (usize, Output)| {
        let sent = Arc::clone(&mailbox);
        let pullback = move |gradient: &Tensor| {
            sent.with(|letters| {
                letters.retain(|&(other, _)| other != index);
                letters.push((index, gradient.clone()));
            });
            // candle adds these up, so the hub's gradient has a 1 for each output that this pass uses.
            Ok(vec![Tensor::ones(1, DType::F32, gradient.device())?.pad_with_zeros(0, index, 1 - index)?])
        };
        Node::apply(name, &hub, output.finish(), Box::new(pullback))
    };
    outputs.into_iter().enumerate().map(branch).collect()
}

/// The value of a link or a hub.
fn token(device: &Device) -> Result<(Storage, Shape)> {
    let shape = Shape::from(2);
    let storage = match device {
        Device::Cpu => Storage::Cpu(CpuStorage::F32(vec![0.0; 2])),
        Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, DType::F32)?),
        Device::Metal(device) => Storage::Metal(device.zeros_impl(&shape, DType::F32)?),
    };
    Ok((storage, shape))
}

/// A backward pass stays on one thread, and several may cross a graph at once.
struct Mailbox<T>(Mutex<HashMap<ThreadId, Vec<T>>>);

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Mailbox<T> {
    fn with<R>(&self, visit: impl FnOnce(&mut Vec<T>) -> R) -> R {
        visit(lock(&self.0).entry(thread::current().id()).or_default())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A custom op whose value is known already.
struct Node {
    name: &'static str,
    value: Mutex<Option<(Storage, Shape)>>,
    pullback: Pullback,
}

impl Node {
    /// There are one to three inputs. The first stands in for those that are missing.
    fn apply(name: &'static str, inputs: &[Tensor], value: (Storage, Shape), pullback: Pullback) -> Result<Tensor> {
        let [first, second, third] = [0, 1, 2].map(|index| inputs.get(index).unwrap_or(&inputs[0]));
        first.apply_op3(second, third, Self { name, value: Mutex::new(Some(value)), pullback })
    }

    fn misplaced(&self) -> Error {
        Error::msg(format!("{}: the result is not on the device of the inputs", self.name))
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match lock(&self.value).take() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => Err(self.misplaced()),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match lock(&self.value).take() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => Err(self.misplaced()),
        }
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let mut gradients = (self.pullback)(gradient)?.into_iter();
        Ok((gradients.next(), gradients.next(), gradients.next()))
    }
}
