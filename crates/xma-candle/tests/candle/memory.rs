//! What the functions allocate on the host.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor, Var};
use xma_candle::ops::{PNorm, Rnn};

/// Smaller blocks are not counted, since the kernels' threads pass them to one another.
const LARGE: usize = 1 << 20;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + usize::from(layout.size() >= LARGE));
        // SAFETY: promised by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + usize::from(layout.size() >= LARGE));
        // SAFETY: promised by the caller.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn a_strided_view_is_read_in_place() -> Result<()> {
    let x = Tensor::ones((4, 300, 400), DType::F32, &Device::Cpu)?;
    let large_blocks = |view: Tensor| {
        let before = ALLOCATED.get();
        xma_candle::p_norm(PNorm::new(&view, 2.0)).map(|_| ALLOCATED.get() - before)
    };
    assert_eq!(large_blocks(x.narrow(2, 3, 390)?.transpose(0, 1)?)?, 0);
    assert_eq!(large_blocks(x.transpose(1, 2)?)?, 1, "a last axis with gaps is copied");
    Ok(())
}

#[test]
fn a_graph_is_freed_with_its_outputs() -> Result<()> {
    let x = Var::zeros((1, LARGE / 4 / 64, 4, 16), DType::F32, &Device::Cpu)?;
    let out = xma_candle::rnn(Rnn::new(&x, &Tensor::zeros((4, 16, 16), DType::F32, &Device::Cpu)?))?;
    let before = FREED.get();
    drop((out, x));
    assert_eq!(FREED.get() - before, 2, "x and y");
    Ok(())
}
