//! What may be done with a stream while a graph's work runs on it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crate::backend::Storage;
use crate::{Error, Result};

/// Queues recorded work again.
pub type Replay = Box<dyn FnMut() -> Result<()> + Send + Sync>;

/// A backend that can record work.
pub trait Graphs {
    /// Records what `work` queues, without running it. Until the result is dropped, none of the backend's memory that
    /// was in use during `work` is given to anything else.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay>;
}

thread_local! {
    static IN_GRAPH: Cell<InGraph> = const { Cell::new(InGraph { stream: std::ptr::null(), is_in_op: false }) };
}

#[derive(Clone, Copy)]
struct InGraph {
    /// The stream on which this thread is running a graph's work. It is only compared.
    stream: *const Recording,
    /// While an op waits for its threads, rayon may give this one an unrelated job, on any stream.
    is_in_op: bool,
}

#[derive(Default)]
pub(crate) struct Recording {
    /// Whether some thread is recording the stream's launches.
    is_capturing: AtomicBool,
    /// Memory from an [`Allocator`](crate::backend::Allocator) that those launches use. The backend keeps only its own.
    kept: Mutex<Vec<Arc<dyn Storage>>>,
}

struct Restore(InGraph);

impl Drop for Restore {
    fn drop(&mut self) {
        IN_GRAPH.set(self.0);
    }
}

#[inline]
pub(crate) fn is_in_graph() -> bool {
    !IN_GRAPH.get().stream.is_null()
}

#[inline(always)]
pub(crate) fn as_op<T>(op: impl FnOnce() -> T) -> T {
    let _restore = Restore(IN_GRAPH.replace(InGraph { is_in_op: true, ..IN_GRAPH.get() }));
    op()
}

fn busy(op: &'static str) -> Error {
    Error::invalid_argument(
        op,
        "stream",
        "a graph that another thread is capturing",
        "a stream that is not being captured",
    )
}

impl Recording {
    pub fn is_this_thread(&self) -> bool {
        std::ptr::eq(IN_GRAPH.get().stream, self)
    }

    /// Another thread's launches would be recorded too, and not run. Another stream's would run once, and not be recorded.
    pub fn check_queuing(&self, op: &'static str) -> Result<()> {
        if self.is_this_thread() {
            Ok(())
        } else if is_in_graph() && !IN_GRAPH.get().is_in_op {
            Err(Error::invalid_argument(op, "stream", "work in another stream's graph", "the graph's own stream"))
        } else if self.is_capturing.load(Ordering::Acquire) {
            Err(busy(op))
        } else {
            Ok(())
        }
    }

    /// A recorded copy would use host memory that is gone, and a wait has nothing to wait for.
    pub fn check_outside(&self, op: &'static str) -> Result<()> {
        if self.is_this_thread() {
            let expected = "only ops there: transfer, wait, capture and replay outside it";
            return Err(Error::invalid_argument(op, "stream", "a graph's work in progress", expected));
        }
        self.check_queuing(op)
    }

    pub fn as_graph<T>(&self, op: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_outside(op)?;
        let _restore = Restore(IN_GRAPH.replace(InGraph { stream: self, is_in_op: false }));
        work()
    }

    /// Has the graph that this thread is recording, if any, hold `storage` for as long as it can be replayed.
    pub fn keep(&self, storage: &Arc<dyn Storage>) {
        if self.is_this_thread() && self.is_capturing.load(Ordering::Acquire) {
            self.kept.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(storage));
        }
    }

    pub fn capture(&self, graphs: &dyn Graphs, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        self.as_graph("capture", || {
            if self.is_capturing.swap(true, Ordering::AcqRel) {
                return Err(busy("capture"));
            }
            // A panic is held back until the driver has ended the capture.
            let mut panic = None;
            let mut guarded =
                || catch_unwind(AssertUnwindSafe(&mut *work)).map_err(|cause| panic = Some(cause)).unwrap_or(Ok(()));
            let replay = graphs.capture(&mut guarded);
            let kept = std::mem::take(&mut *self.kept.lock().unwrap_or_else(PoisonError::into_inner));
            self.is_capturing.store(false, Ordering::Release);
            let mut replay = panic.map_or(replay, |cause| resume_unwind(cause))?;
            Ok(Box::new(move || {
                let _kept = &kept;
                replay()
            }) as Replay)
        })
    }
}
