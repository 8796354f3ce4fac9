//! The CPU backend's scratch memory grows no faster than its input.

#[expect(dead_code, reason = "only the benchmarks read a workload's rate")]
#[path = "suite/workloads/mod.rs"]
mod workloads;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use xma::backend::{Allocator, Backend, Storage};

#[derive(Default)]
struct Counted(AtomicUsize);

// SAFETY: the memory is the backend's own.
unsafe impl Allocator for Counted {
    fn allocate(&self, backend: &dyn Backend, bytes: usize) -> xma::Result<Arc<dyn Storage>> {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        backend.allocate(bytes)
    }
}

/// The bytes that one step asks for.
fn scratch(workload: &workloads::Workload) -> xma::Result<usize> {
    let counted = Arc::new(Counted::default());
    let mut step = (workload.prepare)(&xma::open("cpu")?.with_allocator(counted.clone()))?;
    counted.0.store(0, Ordering::Relaxed);
    step().map(|()| counted.0.load(Ordering::Relaxed))
}

#[test]
fn ten_times_the_rows_need_at_most_ten_times_the_scratch() -> xma::Result<()> {
    let mut with_scratch = 0;
    for (few, many) in workloads::all(false, 10).iter().zip(&workloads::all(false, 1)) {
        let (less, more) = (scratch(few)?, scratch(many)?);
        assert!(more <= 10 * less, "{} needs {less} bytes, and {} needs {more}", few.name, many.name);
        with_scratch += usize::from(more > 0);
    }
    assert!(with_scratch > 20, "only {with_scratch} workloads were seen to allocate");
    Ok(())
}
