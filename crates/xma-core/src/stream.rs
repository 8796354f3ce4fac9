use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Allocator, Backend, DeviceInfo, Fault, Storage};
use crate::recording::{Recording, Replay};
use crate::{Error, Result};

/// An ordered queue of work on one device. Clones share the queue, and any thread may use them.
///
/// Ops return once their work is queued. Reading a tensor, or [`synchronize`](Self::synchronize), waits for it.
#[derive(Clone)]
pub struct Stream {
    shared: Arc<Shared>,
    /// Set on the handle that an op passes to its parts, so that their errors name the op that the user called.
    op: Option<&'static str>,
}

/// Behind one count, since every buffer holds a handle.
struct Shared {
    backend: Arc<dyn Backend>,
    allocator: Option<Arc<dyn Allocator>>,
    recording: Arc<Recording>,
}

impl Stream {
    /// Wraps a backend.
    pub fn new(backend: impl Backend) -> Self {
        let shared = Shared { backend: Arc::new(backend), allocator: None, recording: Arc::default() };
        Self { shared: Arc::new(shared), op: None }
    }

    /// A handle to the same queue whose tensors and scratch come from `allocator`.
    pub fn with_allocator(&self, allocator: Arc<dyn Allocator>) -> Self {
        let (backend, recording) = (Arc::clone(&self.shared.backend), Arc::clone(&self.shared.recording));
        Self { shared: Arc::new(Shared { backend, allocator: Some(allocator), recording }), op: self.op }
    }

    /// The device that runs the work.
    pub fn device(&self) -> &DeviceInfo {
        self.shared.backend.device()
    }

    /// Waits for all queued work, and reports a bad label, id or offset that any of it met.
    pub fn synchronize(&self) -> Result<()> {
        self.check_outside_graphs("synchronize")?;
        self.shared.backend.synchronize()?;
        self.poll()
    }

    /// Reports a bad label, id or offset that finished work has met, without waiting.
    pub fn poll(&self) -> Result<()> {
        self.shared.backend.take_fault().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Runs `work`, waits, and returns the time that the device took over what `work` queued.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.check_outside_graphs("time")?;
        let elapsed = self.shared.backend.time(&mut work)?;
        self.poll().map(|()| elapsed)
    }

    /// Whether [`capture`](Self::capture) works here. Another allocator may itself queue work, or wait.
    #[doc(hidden)]
    pub fn has_graphs(&self) -> bool {
        self.shared.allocator.is_none() && self.shared.backend.graphs().is_some()
    }

    /// What [`Graph`](crate::Graph) is built on, for work that borrows its tensors. Replays use the very same ones.
    #[doc(hidden)]
    pub fn capture(&self, mut work: impl FnMut() -> Result<()>) -> Result<Replay> {
        let graphs = self.shared.backend.graphs().filter(|_| self.has_graphs());
        let mut replay = self.shared.recording.capture(graphs.ok_or_else(|| self.unsupported("graphs"))?, &mut work)?;
        let stream = self.clone();
        Ok(Box::new(move || stream.check_outside_graphs("replay").and_then(|()| stream.poll()).and_then(|()| replay())))
    }

    /// Runs a graph's work under the rules of a capture, where there is nothing to record it.
    pub(crate) fn as_graph(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.shared.recording.as_graph("replay", work)
    }

    pub(crate) fn check_outside_graphs(&self, op: &'static str) -> Result<()> {
        self.shared.recording.check_outside(op)
    }

    /// The most bytes that the stream has held from its device at once, if its backend counts them.
    #[doc(hidden)]
    pub fn peak_memory(&self) -> Option<usize> {
        self.shared.backend.peak_memory()
    }

    /// For backends: the error for something that the running op cannot do here.
    pub fn unsupported(&self, what: impl Display) -> Error {
        Error::unsupported(self.op(), self.device().backend, what)
    }

    /// For backends: what to report if a kernel of the running op finds a bad value in `argument`.
    pub fn fault(&self, argument: &'static str, expected: &'static str) -> Fault {
        Fault { op: self.op(), argument, expected }
    }

    fn op(&self) -> &'static str {
        self.op.unwrap_or("stream")
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.shared.backend
    }

    /// An op's kernels, or the error that says that the backend has none.
    pub(crate) fn kernels<'a, K: ?Sized>(
        &'a self,
        find: impl FnOnce(&'a dyn Backend) -> Option<&'a K>,
    ) -> Result<&'a K> {
        find(self.backend()).ok_or_else(|| self.unsupported("this op"))
    }

    pub(crate) fn shares_queue_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared.backend, &other.shared.backend)
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>> {
        match &self.shared.allocator {
            Some(allocator) => allocator.allocate(self.backend(), bytes),
            None => self.shared.backend.allocate(bytes),
        }
    }

    /// Only the outermost op polls, so that a composite or a graph never stops halfway on its own fault.
    pub(crate) fn enter(&self, op: &'static str) -> Result<Self> {
        if self.op.is_none() && !self.shared.recording.is_this_thread() {
            self.shared.recording.check_queuing(op)?;
            self.poll()?;
        }
        Ok(Self { op: self.op.or(Some(op)), ..self.clone() })
    }

    pub(crate) fn is_inside_op(&self) -> bool {
        self.op.is_some()
    }

    /// Notes that a graph's work has taken the address of memory that came from this handle.
    pub(crate) fn note_use_in_graph(&self, storage: &Arc<dyn Storage>) {
        storage.note_use_in_graph();
        if self.shared.allocator.is_some() {
            self.shared.recording.keep(storage);
        }
    }

    pub(crate) fn outside_ops(&self) -> Self {
        Self { op: None, ..self.clone() }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}
