//! What the conformance suite cannot reach of a vendor's [`Driver`]: its events and graphs. It panics on a failure.

use std::sync::Arc;
use std::time::Duration;

use xma_core::ops::{Add, CopyInto};
use xma_core::{DType, Error, Tensor, Write};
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
}
