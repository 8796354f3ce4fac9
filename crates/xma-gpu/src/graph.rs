//! A driver's graph, together with all that it must not outlive.

use std::sync::Arc;

use xma_core::Result;
use xma_core::internal::{Graphs, Replay};

use crate::backend::Gpu;
use crate::pool::Reservation;
use crate::{Driver, Graph};

struct Recorded {
    // Dropped first: it borrows the driver, which the reservation's pool keeps alive.
    graph: Box<dyn Graph>,
    _memory: Reservation,
}

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for Recorded {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for Recorded {}

impl Recorded {
    fn replay(&mut self) -> Result<()> {
        // SAFETY: the memory is reserved.
        unsafe { self.graph.replay() }
    }
}

impl Graphs for Gpu {
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        // SAFETY: only the graph keeps this borrow; see `Recorded`.
        let driver: &'static dyn Driver = unsafe { &*Arc::as_ptr(&self.driver) };
        let (graph, memory) = self.pool.reserving(|| driver.capture(work))?;
        let mut recorded = Recorded { graph, _memory: memory };
        Ok(Box::new(move || recorded.replay()))
    }
}
