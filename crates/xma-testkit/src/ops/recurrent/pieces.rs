//! A recurrence run a few tokens at a time, handing its state on and its gradient back. The reference runs it whole.

use std::collections::BTreeMap;
use std::ops::Range;

use xma_core::{Stream, View, ViewMut};

use super::sequences::{Build, adding_to_weights, f32_beside_tokens, is_per_token};
use crate::call::Borrowed;
use crate::case::Role;
use crate::ops::prelude::*;

const TOKENS_PER_CALL: &str = "tokens_per_call";

type Run = fn(&Call<'_>) -> Result<()>;

struct Pieces<'a> {
    stream: &'a Stream,
    inputs: BTreeMap<&'a str, View<'a>>,
    outputs: BTreeMap<&'a str, ViewMut<'a>>,
    run_once: Run,
}

impl Pieces<'_> {
    /// Runs `case` over `tokens`. `carried` replaces the inputs of the same names.
    fn run(&mut self, case: &Case, tokens: &Range<usize>, carried: &[(&str, View<'_>)]) -> Result<()> {
        let mut outputs: BTreeMap<_, _> =
            self.outputs.iter_mut().map(|(name, view)| (*name, view.reborrow())).collect();
        let views = case.operands.iter().map(|operand| {
            let (name, is_cut) = (operand.name.as_str(), is_per_token(operand));
            Ok(if let Some(view) = outputs.remove(name) {
                Borrowed::Output(if is_cut { view.narrow(1, tokens.start, tokens.len())? } else { view })
            } else {
                let view = carried.iter().find(|entry| entry.0 == name).map_or(self.inputs[name], |entry| entry.1);
                Borrowed::Input(if is_cut { view.narrow(1, tokens.start, tokens.len())? } else { view })
            })
        });
        (self.run_once)(&Call::new(self.stream, case, views.collect::<Result<_>>()?))
    }
}

/// Calls `run_once` for each piece, or just once if the case is not cut.
pub fn run(call: &Call<'_>, run_once: Run) -> Result<()> {
    let Some(step) = call.case.number(TOKENS_PER_CALL).map(|step| step as usize) else { return run_once(call) };
    let written = call.case.operands.iter().filter(|operand| operand.role != Role::Input);
    let outputs = written.map(|operand| (operand.name.as_str(), call.output(&operand.name))).collect();
    let length = call.case.shape("y")[1];
    let ranges: Vec<_> = (0..length).step_by(step).map(|start| start..length.min(start + step)).collect();
    let mut pieces = Pieces { stream: call.stream, inputs: call.inputs.clone(), outputs, run_once };

    let (forward, mut states) = (call.case.clone().forward_alone(), vec![call.input("state").to_tensor()?]);
    for (index, tokens) in ranges.iter().enumerate() {
        pieces.run(&forward, tokens, &[("state", states[index].view())])?;
        states.push(pieces.outputs["final_state"].view().to_tensor()?);
    }
    let (mut backward, mut dstate) =
        (call.case.clone().without("final_state"), call.input("dfinal_state").to_tensor()?);
    for (tokens, state) in ranges.iter().zip(&states).rev() {
        pieces.run(&backward, tokens, &[("state", state.view()), ("dfinal_state", dstate.view())])?;
        (backward, dstate) = (adding_to_weights(backward), pieces.outputs["dstate"].view().to_tensor()?);
    }
    Ok(())
}

pub fn cases(cases: &mut Cases, label: &str, build: Build<'_>) {
    let cut = |dtype, length, step| f32_beside_tokens(build(dtype, &[2, length], 2)).set(TOKENS_PER_CALL, step);
    cases.in_each_dtype(format!("{label} in two calls"), |dtype| cut(dtype, 7, 5.0));
    cases.in_each_dtype(format!("{label} token by token"), |dtype| cut(dtype, 4, 1.0));
    for dtype in FLOATS {
        cases.medium(format!("{label} in two long calls"), cut(dtype, 170, 99.0));
        cases.medium(format!("{label} 70 tokens one by one"), cut(dtype, 70, 1.0));
    }
}
