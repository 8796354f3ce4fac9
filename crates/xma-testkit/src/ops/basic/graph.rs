//! [`Graph`] means the same on every backend, whether or not that records launches.

use std::sync::Arc;

use xma_core::{Error, Graph, Stream, Tensor, Write};

use crate::Failure;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference: |_| Arrays::new(), run: |_| Ok(()), cases };

fn cases(cases: &mut Cases) {
    cases.small("replays see new inputs and keep their memory", Case::custom("graph", new_inputs));
    cases.small("a state is not swapped", Case::custom("graph", other_tensors));
    cases.small("the stream survives a failed capture", Case::custom("graph", failed_work));
    cases.small("a fault is reported after a whole replay", Case::custom("graph", fault));
    cases.small("another thread's work is not recorded", Case::custom("graph", other_thread));
}

/// `x`, and a total.
type State = [Tensor; 2];

fn state(stream: &Stream) -> Result<State> {
    Ok([Tensor::full(stream, F32, &[4], 1.0)?, Tensor::zeros(stream, F32, &[4])?])
}

fn add_to_total([x, total]: &mut State) -> Result<()> {
    ops::CopyInto::new(x.view(), total.view_mut()).write(Write::Add).run(x.stream())
}

fn total_is(state: &State, expected: f32) -> Result<(), Failure> {
    let total = state[1].to_f32_vec()?;
    Failure::unless(total == [expected; 4], format!("the total is {total:?}, not {expected}"))
}

fn is_refused(outcome: Result<()>, name: &str) -> Result<(), Failure> {
    let is_right = matches!(outcome, Err(Error::InvalidArgument { argument, .. }) if argument == name);
    Failure::unless(is_right, format!("expected an error about `{name}`, not {outcome:?}"))
}

fn new_inputs(stream: &Stream) -> Result<(), Failure> {
    let (mut state, weight) = (state(stream)?, Tensor::full(stream, F32, &[4], 10.0)?);
    let mut graph = Graph::capture(stream, &mut state, move |[x, total]| {
        let mut sum = Tensor::empty(x.stream(), F32, &[4])?;
        ops::Add::new(x.view(), weight.view()).forward(sum.view_mut()).run(x.stream())?;
        ops::CopyInto::new(sum.view(), total.view_mut()).write(Write::Add).run(x.stream())
    })?;
    total_is(&state, 0.0)?;
    let litter = Tensor::full(stream, F32, &[4], f64::NAN)?;
    graph.replay(&mut state)?;
    state[0].view_mut().write(&[5f32; 4])?;
    graph.replay(&mut state)?;
    drop(graph);
    total_is(&state, 26.0)?;
    Failure::unless(litter.to_f32_vec()?.iter().all(|value| value.is_nan()), "a replay wrote to another tensor")
}

/// Captures and replays once, since backends differ in which of the two meets a mistake.
fn once(stream: &Stream, work: impl Fn(&mut State) -> Result<()> + Send + Sync + 'static) -> Result<()> {
    let mut state = state(stream)?;
    Graph::capture(stream, &mut state, work)?.replay(&mut state)
}

fn other_tensors(stream: &Stream) -> Result<(), Failure> {
    let mut graph = Graph::capture(stream, &mut state(stream)?, add_to_total)?;
    is_refused(graph.replay(&mut state(stream)?), "state")?;
    is_refused(once(stream, |[x, total]| x.view().to_tensor().map(|copy| *total = copy)), "state")
}

fn failed_work(stream: &Stream) -> Result<(), Failure> {
    is_refused(once(stream, |state| add_to_total(state).and(state[0].view_mut().write(&[2f32; 4]))), "stream")?;
    is_refused(once(stream, |[x, _]| x.to_f32_vec().map(drop)), "stream")?;
    is_refused(once(stream, |[x, _]| x.stream().synchronize()), "stream")?;
    is_refused(
        once(stream, |[x, y]| ops::CopyInto::new(x.view().narrow(0, 0, 1)?, y.view_mut()).run(x.stream())),
        "y",
    )?;
    let panicking = || once(stream, |_| std::panic::resume_unwind(Box::new("midway")));
    Failure::unless(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err(), "a panic was lost")?;
    let mut state = state(stream)?;
    Graph::capture(stream, &mut state, add_to_total)?.replay(&mut state)?;
    total_is(&state, 1.0)
}

fn fault(stream: &Stream) -> Result<(), Failure> {
    let (mut state, ids) = (state(stream)?, Tensor::from_slice(stream, &[1], &[7])?);
    let mut graph = Graph::capture(stream, &mut state, move |[x, total]| {
        let op = ops::Embedding::new(x.view().reshape(&[1, 4])?, ids.view());
        op.forward(total.view_mut().reshape(&[1, 4])?).run(x.stream())?;
        ops::Fill::new(total.view_mut(), 3.0).run(x.stream())
    })?;
    graph.replay(&mut state)?;
    let is_reported = matches!(stream.synchronize(), Err(Error::InvalidValue { op: "embedding", .. }));
    Failure::unless(is_reported, "the bad id was not reported")?;
    total_is(&state, 3.0)
}

/// The other thread's op either runs or is refused.
fn other_thread(stream: &Stream) -> Result<(), Failure> {
    let theirs = Arc::new(std::sync::Mutex::new((state(stream)?, 0.0)));
    let shared = Arc::clone(&theirs);
    once(stream, move |state| {
        let intrude = || {
            let (state, runs) = &mut *shared.lock().expect("nothing panics");
            *runs += f32::from(add_to_total(state).is_ok());
        };
        std::thread::scope(|scope| drop(scope.spawn(intrude)));
        add_to_total(state)
    })?;
    let (state, runs) = &*theirs.lock().expect("nothing panics");
    total_is(state, *runs)
}
