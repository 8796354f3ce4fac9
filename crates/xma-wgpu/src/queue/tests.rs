//! Lost work and long submissions. These need an adapter: `cargo xtask test` runs them on lavapipe.

use std::sync::{Arc, Mutex};

use xma_core::ops::{CopyInto, Fill, Matmul};
use xma_core::{DType, Graph, Result, Stream, Tensor, Write};

use super::{Part, Queue};
use crate::backend::Wgpu;
use crate::device::{Device, wait_for};
use crate::pace::Pace;
use crate::{Shared, lock};

const PARTS: [Part; 4] = [Part::Arguments, Part::Uploads, Part::Pass, Part::Download];

fn raw_device() -> (wgpu::Device, wgpu::Queue) {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = wait_for(instance.request_adapter(&Default::default())).expect("no adapter");
    wait_for(adapter.request_device(&Default::default())).expect("no device")
}

fn device(speed: f64) -> Result<Arc<Device>> {
    let (raw, queue) = raw_device();
    let mut device = Device::new(0, raw, queue, None)?;
    device.pace = Pace { speed };
    Ok(Arc::new(device))
}

fn stream_on(device: &Arc<Device>) -> Result<(Stream, Arc<Mutex<Queue>>)> {
    let backend = Wgpu::new(Arc::clone(device))?;
    let queue = Arc::clone(&backend.queue);
    Ok((Stream::new(backend), queue))
}

/// Work that has every part, when it is submitted with a download.
fn upload_and_fill(tensor: &mut Tensor, stream: &Stream, value: f32) -> Result<()> {
    tensor.view_mut().narrow(0, 0, 1)?.write(&[value])?;
    Fill::new(tensor.view_mut().narrow(0, 1, 1)?, value.into()).run(stream)
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(outcome: Result<T>, part: Part) {
    let is_named = outcome.as_ref().is_err_and(|error| error.to_string().contains("dropped some work"));
    assert!(is_named, "without {part:?}: {outcome:?}");
}

#[test]
#[ignore = "needs an adapter"]
fn a_read_fails_whichever_part_is_lost_and_the_error_stays() -> Result<()> {
    for part in PARTS {
        let device = device(1.0)?;
        let ((stream, queue), (other, _)) = (stream_on(&device)?, stream_on(&device)?);
        let mut tensor = Tensor::empty(&stream, DType::F32, &[2])?;
        upload_and_fill(&mut tensor, &stream, 1.0)?;
        assert_eq!(tensor.to_f32_vec()?, [1.0; 2]);

        lock(&queue).dropped = Some(part);
        upload_and_fill(&mut tensor, &stream, 2.0)?;
        assert_lost(tensor.to_f32_vec(), part);
        lock(&queue).dropped = None;
        assert_lost(tensor.to_f32_vec(), part);
        assert_lost(stream.synchronize(), part);
        assert_lost(upload_and_fill(&mut tensor, &stream, 3.0), part);
        assert_lost(other.synchronize(), part);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn an_earlier_submission_is_missed_after_later_ones_have_run() -> Result<()> {
    for part in [Part::Arguments, Part::Uploads, Part::Pass] {
        let (stream, queue) = stream_on(&device(1.0)?)?;
        let mut tensor = Tensor::zeros(&stream, DType::F32, &[2])?;
        stream.synchronize()?;
        for dropped in [None, Some(part), None, None] {
            lock(&queue).dropped = dropped;
            // Uploads alone raise no flag, so no download looks at the ledger before the last.
            tensor.view_mut().write(&[1f32, 2.0])?;
            lock(&queue).submit()?;
        }
        assert_lost(stream.synchronize(), part);
    }
    Ok(())
}

/// The buffer for the second read holds the first one's data, and the right count of passes.
#[test]
#[ignore = "needs an adapter"]
fn a_lost_copy_does_not_return_the_read_before() -> Result<()> {
    for reads_before in 1..=2 {
        let (stream, queue) = stream_on(&device(1.0)?)?;
        let [first, second] = [1f32, 2.0].map(|value| Tensor::from_slice(&stream, &[1], &[value]));
        let (first, second) = (first?, second?);
        for _ in 0..reads_before {
            assert_eq!(first.to_f32_vec()?, [1.0]);
        }
        lock(&queue).dropped = Some(Part::Download);
        assert_lost(second.to_f32_vec(), Part::Download);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn an_application_that_never_waits_for_the_stream_is_told() -> Result<()> {
    for part in PARTS {
        let (device, queue) = raw_device();
        let shared = Shared::new(device.clone(), queue)?;
        let mut tensor = Tensor::empty(shared.stream(), DType::F32, &[2])?;
        lock(&shared.queue).dropped = Some(part);
        let outcome = tensor.view_mut().write(&[1f32, 2.0]).and_then(|()| {
            device.poll(wgpu::PollType::wait_indefinitely()).expect("the device is sound");
            shared.submit()
        });
        assert_lost(outcome, part);
    }
    Ok(())
}

/// On a device that is taken to be very slow, one product needs several submissions, and gives the same result.
#[test]
#[ignore = "needs an adapter"]
fn submissions_are_bounded_by_their_estimated_time() -> Result<()> {
    let product = |speed| -> Result<(Vec<f32>, u32)> {
        let (stream, queue) = stream_on(&device(speed)?)?;
        let values: Vec<f32> = (0..7 * 8 * 8).map(|at| (at % 13) as f32).collect();
        let a = Tensor::from_slice(&stream, &[7, 8, 8], &values)?;
        let mut y = Tensor::zeros(&stream, DType::F32, &[7, 8, 8])?;
        stream.synchronize()?;
        let before = lock(&queue).ledger.passes();
        Matmul::new(a.view(), a.view()).forward(y.view_mut()).run(&stream)?;
        let y = y.to_f32_vec()?;
        Ok((y, lock(&queue).ledger.passes() - before))
    };
    let (expected, passes) = product(1.0)?;
    assert_eq!(passes, 1);
    assert!(expected.iter().all(|&sum| sum > 0.0));
    assert_eq!(product(1e-6)?, (expected, 7));
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_long_transfer_keeps_its_order() -> Result<()> {
    let (stream, _) = stream_on(&device(1.0)?)?;
    let values: Vec<i32> = (0..(super::TRANSFER_BYTES / 4 + 5) as i32).collect();
    let tensor = Tensor::from_slice(&stream, &[values.len()], &values)?;
    assert!(tensor.view().narrow(0, 1, values.len() - 1)?.to_vec::<i32>()? == values[1..]);
    Ok(())
}

/// Adds 1 to a tensor through scratch that the work drops.
fn counting_graph(stream: &Stream, total: &mut Tensor) -> Result<Graph<Tensor>> {
    Graph::capture(stream, total, |total| {
        let one = Tensor::full(total.stream(), DType::F32, total.shape(), 1.0)?;
        let stream = one.stream();
        CopyInto::new(one.view(), total.view_mut()).write(Write::Add).run(stream)
    })
}

#[test]
#[ignore = "needs an adapter"]
fn a_graph_keeps_its_scratch_from_the_pool_and_its_place_in_the_queue() -> Result<()> {
    let (stream, _) = stream_on(&device(1.0)?)?;
    let mut total = Tensor::zeros(&stream, DType::F32, &[2])?;
    let mut graph = counting_graph(&stream, &mut total)?;
    let others = [7.0, 8.0].map(|value| Tensor::full(&stream, DType::F32, &[2], value));
    graph.replay(&mut total)?;
    Fill::new(total.view_mut().narrow(0, 0, 1)?, 10.0).run(&stream)?;
    graph.replay(&mut total)?;
    total.view_mut().narrow(0, 1, 1)?.write(&[20f32])?;
    graph.replay(&mut total)?;
    assert_eq!(total.to_f32_vec()?, [12.0, 21.0]);
    for (other, value) in others.into_iter().zip([7.0, 8.0]) {
        assert_eq!(other?.to_f32_vec()?, [value; 2]);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_lost_replay_is_an_error() -> Result<()> {
    for part in [Part::Arguments, Part::Pass] {
        let (stream, queue) = stream_on(&device(1.0)?)?;
        let mut total = Tensor::zeros(&stream, DType::F32, &[2])?;
        let mut graph = counting_graph(&stream, &mut total)?;
        graph.replay(&mut total)?;
        lock(&queue).dropped = Some(part);
        graph.replay(&mut total)?;
        lock(&queue).dropped = None;
        assert_lost(total.to_f32_vec(), part);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_long_graph_takes_several_submissions() -> Result<()> {
    let (stream, queue) = stream_on(&device(1e-9)?)?;
    let mut total = Tensor::zeros(&stream, DType::F32, &[2])?;
    let mut graph = counting_graph(&stream, &mut total)?;
    stream.synchronize()?;
    let before = lock(&queue).ledger.passes();
    graph.replay(&mut total)?;
    assert_eq!(total.to_f32_vec()?, [1.0; 2]);
    assert_eq!(lock(&queue).ledger.passes() - before, 2);
    Ok(())
}
