//! Work that is recorded once and queued many times.

use std::sync::Arc;

use crate::backend::Storage;
use crate::recording::Replay;
use crate::{Error, Result, Stream, Tensor};

/// What a [`Graph`] works on: anything that holds tensors.
pub trait GraphState {
    /// Every tensor of the state that the graph reads or writes, always in the same order.
    fn tensors(&self) -> Vec<&Tensor>;
}

impl GraphState for Tensor {
    fn tensors(&self) -> Vec<&Tensor> {
        vec![self]
    }
}

impl<T: GraphState, const N: usize> GraphState for [T; N] {
    fn tensors(&self) -> Vec<&Tensor> {
        self.iter().flat_map(T::tensors).collect()
    }
}

impl<T: GraphState> GraphState for Vec<T> {
    fn tensors(&self) -> Vec<&Tensor> {
        self.iter().flat_map(T::tensors).collect()
    }
}

type Work<S> = Box<dyn Fn(&mut S) -> Result<()> + Send + Sync>;

/// A sequence of ops on the tensors of a state, which is queued with one call however long it is.
///
/// CUDA, ROCm and wgpu record the launches, and replay those. The CPU calls the work again. So that
/// both agree, the work must queue the same ops on the same tensors whenever it is called: what changes between
/// replays goes into the tensors. The graph keeps the work, and with it whatever that owns, such as weights.
///
/// Several graphs may share a state, and they and it may be dropped in any order.
pub struct Graph<S> {
    recorded: Option<Replay>,
    work: Work<S>,
    memory: Vec<Arc<dyn Storage>>,
    stream: Stream,
}

fn check_same(op: &'static str, memory: &[Arc<dyn Storage>], state: &impl GraphState, given: &str) -> Result<()> {
    let tensors = state.tensors();
    let is_same = |(known, tensor): (_, &&Tensor)| Arc::ptr_eq(known, tensor.view().buffer().storage());
    if tensors.len() == memory.len() && memory.iter().zip(&tensors).all(is_same) {
        return Ok(());
    }
    Err(Error::invalid_argument(op, "state", given, "the tensors that were captured: write into them in place"))
}

const REPLACED: &str = "a tensor that the work replaced";

impl<S: GraphState> Graph<S> {
    /// Records `work` without running it. It may allocate, but may not wait for the stream, copy to or from the host,
    /// use another stream or a [`Group`](crate::distributed::Group), or replace a tensor of the state. While it is being
    /// recorded, other threads that use the stream get an error.
    ///
    /// A backend that does not record launches reports a mistake in the work at the first replay.
    pub fn capture(
        stream: &Stream,
        state: &mut S,
        work: impl Fn(&mut S) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut memory = Vec::new();
        for buffer in state.tensors().into_iter().map(|tensor| tensor.view().buffer()) {
            crate::dispatch::check_stream("capture", "state", buffer.stream(), stream)?;
            memory.push(Arc::clone(buffer.storage()));
        }
        let recorded = stream.has_graphs().then(|| stream.capture(|| work(state))).transpose()?;
        check_same("capture", &memory, state, REPLACED)?;
        Ok(Self { recorded, work: Box::new(work), memory, stream: stream.clone() })
    }

    /// Queues the work, on what the tensors hold now. `state` must have the tensors that were captured.
    pub fn replay(&mut self, state: &mut S) -> Result<()> {
        check_same("replay", &self.memory, state, "other tensors")?;
        match &mut self.recorded {
            Some(replay) => replay(),
            None => {
                self.stream.poll()?;
                self.stream.as_graph(|| (self.work)(state))?;
                check_same("replay", &self.memory, state, REPLACED)
            }
        }
    }
}

impl<S> std::fmt::Debug for Graph<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph(on {})", self.stream.device())
    }
}
