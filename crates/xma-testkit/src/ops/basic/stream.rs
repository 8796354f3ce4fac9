//! What a backend owes apart from its ops.

use xma_core::{Error, Stream, Tensor};

use crate::Failure;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference: |_| Arrays::new(), run: |_| Ok(()), cases };

fn cases(cases: &mut Cases) {
    cases.small("part of a tensor is written and read", Case::custom("stream", partial_transfers));
    cases.small("a tensor outlives its handle and its thread", Case::custom("stream", outlives_thread));
    cases.small("a fault stops a later op, once", Case::custom("stream", fault_is_polled));
    cases.small("timed work runs once", Case::custom("stream", timed_once));
    // Not small, since a sanitizer counts the refused allocation as an error.
    cases.medium("more memory than any device has", Case::custom("stream", out_of_memory));
    cases.medium("memory is freed in stream order", Case::custom("stream", freed_in_order));
}

fn holds(tensor: &Tensor, expected: &[f32]) -> Result<(), Failure> {
    let values = tensor.to_f32_vec()?;
    Failure::unless(values == expected, format_args!("read {:?}", &values[..values.len().min(8)]))
}

fn partial_transfers(stream: &Stream) -> Result<(), Failure> {
    let mut tensor = Tensor::from_slice(stream, &[4], &[1f32, 2.0, 3.0, 4.0])?;
    tensor.view_mut().narrow(0, 1, 2)?.write(&[8f32, 9.0])?;
    Failure::unless(tensor.view().narrow(0, 2, 2)?.to_f32_vec()? == [9.0, 4.0], "a read ignored its offset")?;
    holds(&tensor, &[1.0, 8.0, 9.0, 4.0])
}

fn outlives_thread(stream: &Stream) -> Result<(), Failure> {
    let handle = stream.clone();
    let made =
        std::thread::spawn(move || Tensor::full(&handle, F32, &[3], 5.0)).join().map_err(Failure::from_panic)??;
    std::thread::spawn(move || holds(&made, &[5.0; 3])).join().map_err(Failure::from_panic)?
}

fn fault_is_polled(stream: &Stream) -> Result<(), Failure> {
    let (table, ids) = (Tensor::zeros(stream, F32, &[2, 4])?, Tensor::from_slice(stream, &[1], &[2i64])?);
    let mut y = Tensor::empty(stream, F32, &[1, 4])?;
    ops::Embedding::new(table.view(), ids.view()).forward(y.view_mut()).run(stream)?;
    // Nothing here waits for the device, so the fault shows only once the kernel happens to have finished.
    for _ in 0..30_000 {
        match ops::Fill::new(y.view_mut(), 1.0).run(stream) {
            Ok(()) => std::thread::sleep(std::time::Duration::from_millis(1)),
            Err(Error::InvalidValue { op: "embedding", argument: "ids", .. }) => return Ok(stream.synchronize()?),
            Err(other) => return Err(other.into()),
        }
    }
    Failure::unless(false, "no later op reported the bad id")
}

fn timed_once(stream: &Stream) -> Result<(), Failure> {
    let (one, mut sum) = (Tensor::full(stream, F32, &[4], 1.0)?, Tensor::zeros(stream, F32, &[4])?);
    let elapsed =
        stream.time(|| ops::CopyInto::new(one.view(), sum.view_mut()).write(xma_core::Write::Add).run(stream))?;
    Failure::unless(!elapsed.is_zero(), "the work took no time")?;
    holds(&sum, &[1.0; 4])
}

fn out_of_memory(stream: &Stream) -> Result<(), Failure> {
    match Tensor::empty(stream, F32, &[1 << 56]) {
        Err(Error::OutOfMemory { .. }) => holds(&Tensor::full(stream, F32, &[3], 2.0)?, &[2.0; 3]),
        Err(other) => Err(other.into()),
        Ok(_) => Failure::unless(false, "2^58 bytes were allocated"),
    }
}

/// Each temporary is dropped while the work that reads it may be queued, and its memory is at once asked for again.
fn freed_in_order(stream: &Stream) -> Result<(), Failure> {
    let shape = [1 << 18];
    let mut sum = Tensor::zeros(stream, F32, &shape)?;
    for _ in 0..20 {
        let term = Tensor::from_slice(stream, &shape, &vec![1f32; shape[0]])?;
        ops::CopyInto::new(term.view(), sum.view_mut()).write(xma_core::Write::Add).run(stream)?;
        drop(term);
        Tensor::from_slice(stream, &shape, &vec![f32::NAN; shape[0]])?;
    }
    holds(&sum, &vec![20.0; shape[0]])
}
