//! Threads that share tensors on a device from `Device::new_cuda`, where each has a stream of its own.

use std::sync::mpsc;

use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{DType, Device, Error, Result, Tensor, Var};
use xma_candle::ops::{PNorm, RmsNorm};

use crate::support::{device_alone, random, values};

const ROWS: usize = 64;
const WIDTH: usize = 1024;

fn filled(value: f32, device: &Device) -> Result<Tensor> {
    Tensor::from_vec(vec![value; ROWS * WIDTH], (ROWS, WIDTH), device)
}

/// Each row's mean magnitude.
fn means(x: &Tensor) -> Result<Tensor> {
    xma_candle::p_norm(PNorm::new(&x.detach(), 1.0).multiplier(1.0 / WIDTH as f32))
}

/// Loading a kernel may wait for the device, which would hide a race. So a test runs twice, with other values.
fn twice(test: impl Fn(f32, &Device) -> Result<()>) -> Result<()> {
    let device = device_alone()?;
    [2.0, 4.0].into_iter().try_for_each(|value| test(value, &device))
}

/// Another thread queues `first` behind slow work. Then this thread runs `second`, while that work is still going on.
/// Both streams are idle at the start and at the end.
fn race<T: Send, U>(
    device: &Device,
    first: impl FnOnce() -> Result<T> + Send,
    second: impl FnOnce(T) -> Result<U>,
) -> Result<U> {
    let square = Tensor::zeros((8192, 8192), DType::F32, device)?;
    device.synchronize()?;
    let ((queued, when_queued), (finished, when_finished)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let square = &square;
        let other = scope.spawn(move || {
            // They are kept, or this thread might be given their memory and be made to wait for it.
            let products = (0..4).map(|_| square.matmul(square)).collect::<Result<Vec<_>>>()?;
            _ = queued.send(first());
            _ = when_finished.recv();
            drop(products);
            device.synchronize()
        });
        let outcome = when_queued.recv().map_err(Error::wrap).and_then(|given| second(given?));
        drop(finished);
        other.join().unwrap().and(device.synchronize()).and(outcome)
    })
}

/// Fills whatever memory this thread has just freed.
fn scribble(device: &Device) -> Result<Vec<Tensor>> {
    [ROWS * WIDTH, ROWS].repeat(8).into_iter().map(|len| Tensor::zeros(len, DType::F32, device)).collect()
}

#[test]
fn an_op_waits_for_another_threads_write() -> Result<()> {
    twice(|value, device| {
        let (x, new) = (Var::from_tensor(&filled(0.0, device)?)?, filled(value, device)?);
        let y = race(device, || x.set(&new), |()| means(&x))?;
        assert_eq!(values(&y)?, [f64::from(value); ROWS]);
        Ok(())
    })
}

#[test]
fn candle_waits_for_another_threads_op() -> Result<()> {
    twice(|value, device| {
        let x = filled(value, device)?;
        let (negated, _y) = race(device, || means(&x), |y| Ok((y.neg()?, y)))?;
        assert_eq!(values(&negated)?, [-f64::from(value); ROWS]);
        Ok(())
    })
}

#[test]
fn a_write_waits_for_another_threads_op() -> Result<()> {
    twice(|value, device| {
        let (x, new) = (Var::from_tensor(&filled(value, device)?)?, filled(0.0, device)?);
        let y = race(device, || means(&x), |y| x.set(&new).map(|()| y))?;
        assert_eq!(values(&y)?, [f64::from(value); ROWS]);
        Ok(())
    })
}

#[test]
fn an_input_may_be_dropped_by_another_thread() -> Result<()> {
    twice(|value, device| {
        let x = filled(value, device)?;
        let free = |(y, x): (Tensor, Tensor)| {
            drop(x);
            Ok((y, scribble(device)?))
        };
        let (y, _) = race(device, move || Ok((means(&x)?, x)), free)?;
        assert_eq!(values(&y)?, [f64::from(value); ROWS]);
        Ok(())
    })
}

#[test]
fn what_forward_saved_may_be_dropped_during_another_threads_backward() -> Result<()> {
    twice(|value, device| {
        let x = Var::from_tensor(&random(value as usize, &[ROWS, WIDTH], device)?)?;
        let forward = || xma_candle::rmsnorm(RmsNorm::new(&x, 1e-5)).map(|out| out.y);
        let expected = values(forward()?.backward()?.get(&x).unwrap())?;
        let y = forward()?;
        let free = |(gradients, y)| {
            drop::<Tensor>(y);
            Ok((gradients, scribble(device)?))
        };
        let (gradients, _) = race(device, move || Ok((y.backward()?, y)), free)?;
        assert!(values(gradients.get(&x).unwrap())? == expected);
        Ok(())
    })
}

#[test]
fn a_thread_may_capture_ops_and_another_is_refused_meanwhile() -> Result<()> {
    let device = device_alone()?;
    let (x, stream) = (Var::from_tensor(&filled(2.0, &device)?)?, device.as_cuda_device()?.cuda_stream());
    assert_eq!(values(&means(&x)?)?, [2.0; ROWS]);

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).map_err(Error::wrap)?;
    let y = means(&x);
    let refused = std::thread::scope(|scope| scope.spawn(|| means(&x).map(drop)).join().unwrap());
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).map_err(Error::wrap)?.unwrap();

    let y = y?;
    x.set(&filled(4.0, &device)?)?;
    graph.launch().map_err(Error::wrap)?;
    assert_eq!(values(&y)?, [4.0; ROWS]);
    assert!(refused.unwrap_err().to_string().contains("capturing a graph"));
    Ok(())
}
