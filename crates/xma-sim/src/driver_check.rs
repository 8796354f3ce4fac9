//! What the conformance suite cannot reach of a vendor's [`Driver`]: its events and graphs. It panics on a failure.

use std::sync::Arc;
use std::time::Duration;

use xma_core::backend::{Allocator, Backend, Storage};
use xma_core::ops::{Add, CopyInto};
use xma_core::{DType, Error, Stream, Tensor, Write};
use xma_gpu::Driver;

/// Times work, captures it, changes its input and replays it.
pub fn check_driver(driver: Arc<dyn Driver>) {
    let stream = &xma_gpu::open(Arc::clone(&driver));
    let mut x = Tensor::from_slice(stream, &[3], &[1.0f32, 2.0, 3.0]).unwrap();
    let [mut doubled, mut total] = [(); 2].map(|()| Tensor::zeros(stream, DType::F32, &[3]).unwrap());
    let mut step = || {
        Add::new(x.view(), x.view()).forward(doubled.view_mut()).run(stream)?;
        CopyInto::new(doubled.view(), total.view_mut()).write(Write::Add).run(stream)
    };
    assert!(stream.time(&mut step).unwrap() > Duration::ZERO);

    let abandoned = driver.capture(&mut || step().and(Err(Error::device("test", "midway")))).err().unwrap();
    assert!(abandoned.to_string().contains("midway"), "{abandoned}");
    let graph = driver.capture(&mut step).unwrap();
    assert_eq!(total.to_f32_vec().unwrap(), [2.0, 4.0, 6.0], "captured work must not run");

    x.view_mut().write(&[10.0f32, 20.0, 30.0]).unwrap();
    for _ in 0..2 {
        // SAFETY: the three tensors are alive, and the ops take no scratch.
        unsafe { graph.replay() }.unwrap();
    }
    assert_eq!(total.to_f32_vec().unwrap(), [42.0, 84.0, 126.0]);
    check_graph_memory(stream);
}

/// A graph reuses its own temporaries, and keeps them and its dropped inputs, and nothing else, until it is dropped.
pub fn check_graph_memory(stream: &Stream) {
    const LEN: usize = 3000;
    let full = |value| Tensor::full(stream, DType::F32, &[LEN], value);
    let (x, mut total) = (full(1.0).unwrap(), full(0.0).unwrap());
    let large = || Tensor::empty(stream, DType::F32, &[100 * LEN]).unwrap();
    let unrelated = large();
    let mut step = || {
        (0..8).try_for_each(|_| {
            let doubled = full(0.0)
                .and_then(|mut y| Add::new(x.view(), x.view()).forward(y.view_mut()).run(stream).map(|()| y))?;
            CopyInto::new(doubled.view(), total.view_mut()).write(Write::Add).run(stream)
        })
    };
    let before = stream.peak_memory().unwrap();
    assert!(stream.capture(|| step().and(stream.capture(|| Ok(())).map(drop))).is_err());
    let mut replay = stream.capture(step).unwrap();
    assert!(stream.peak_memory().unwrap() < before + 2 * 4 * LEN, "the eight temporaries must share a block");
    let peak = stream.peak_memory();
    drop((x, unrelated));
    let _in_its_place = large();
    assert_eq!(stream.peak_memory(), peak, "a graph must not keep memory that it does not use");

    let litter = [(); 3].map(|()| full(f64::NAN).unwrap());
    replay().and_then(|()| replay()).unwrap();
    assert_eq!(total.to_f32_vec().unwrap(), [32.0; LEN]);
    assert!(litter.iter().all(|tensor| tensor.to_f32_vec().unwrap().iter().all(|value| value.is_nan())));

    let peak = stream.peak_memory();
    drop(replay);
    let _reused = [(); 2].map(|()| full(0.0).unwrap());
    assert_eq!(stream.peak_memory(), peak, "a dropped graph must give its memory back");
    check_graph_keeps_lent_memory(stream);
}

/// Wraps the backend's memory as another library would, and counts its blocks by their references to the allocator.
struct Lender(Arc<()>);
struct Lent(Arc<dyn Storage>, #[allow(dead_code, reason = "it is only counted")] Arc<()>);

impl Storage for Lent {
    fn address(&self) -> u64 {
        self.0.address()
    }
}

// SAFETY: the memory is the backend's own.
unsafe impl Allocator for Lender {
    fn allocate(&self, backend: &dyn Backend, bytes: usize) -> xma_core::Result<Arc<dyn Storage>> {
        Ok(Arc::new(Lent(backend.allocate(bytes)?, Arc::clone(&self.0))))
    }
}

/// The backend cannot keep memory that came from an [`Allocator`], so the graph must.
fn check_graph_keeps_lent_memory(stream: &Stream) {
    let blocks = Arc::new(());
    let lending = stream.with_allocator(Arc::new(Lender(Arc::clone(&blocks))));
    let (x, unused) =
        (Tensor::full(&lending, DType::F32, &[3], 2.0).unwrap(), Tensor::empty(&lending, DType::F32, &[3]));
    let mut y = Tensor::zeros(stream, DType::F32, &[3]).unwrap();
    let mut replay = stream.capture(|| CopyInto::new(x.view(), y.view_mut()).run(stream)).unwrap();
    let with_both = Arc::strong_count(&blocks);
    drop((x, unused));
    assert_eq!(Arc::strong_count(&blocks), with_both - 1, "a graph must keep exactly the memory that it uses");
    let _litter = Tensor::full(&lending, DType::F32, &[3], f64::NAN).unwrap();
    replay().unwrap();
    assert_eq!(y.to_f32_vec().unwrap(), [2.0; 3]);
    drop(replay);
    assert_eq!(Arc::strong_count(&blocks), with_both - 1, "a dropped graph must give lent memory back");
}
