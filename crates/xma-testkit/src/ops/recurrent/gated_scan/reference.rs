//! The gated recurrences in f64, a token at a time. Backward keeps every state, and is the chain rule as it stands.

use std::ops::Range;

use xma_core::backend::QK_NORM_EPS;

use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Sequences, Shared};
use crate::ops::recurrent::steps::slots_of;
use crate::ops::{add_scaled, dot};

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

/// One channel's step and rate, and the slope of the step.
struct Gate {
    step: f64,
    slope: f64,
    rate: f64,
}

/// One head's token, prepared.
struct Token {
    /// The query and the key, and what each was divided by.
    rows: [(Vec<f64>, f64); 2],
    gates: Vec<Gate>,
    /// The strength, and its slope by `beta`.
    strength: (f64, f64),
    /// The state after the decay, and what is written before the strength scales it.
    decayed: Vec<f64>,
    residual: Vec<f64>,
}

struct Recurrence<'a> {
    given: &'a Given<'a>,
    heads: usize,
    key: usize,
    value: usize,
    /// Of the decay.
    width: usize,
    scale: f64,
    is_delta: bool,
    inputs: [Shared<'a>; 3],
    results: Arrays,
}

impl<'a> Recurrence<'a> {
    fn new(given: &'a Given<'a>, unreached: f64) -> Self {
        let case = given.case;
        let ([heads, value], key) = (*case.shape("v").last_chunk().expect("`v` has heads"), case.width("q"));
        let like = |name, start| vec![start; given.optional(name).map_or(0, <[f64]>::len)];
        let per_token = [("y", "v"), ("ddecay", "decay"), ("dbeta", "beta")].map(|(to, of)| (to, like(of, unreached)));
        let weights = [("ddecay_bias", "decay_bias"), ("ddecay_rate", "decay_rate"), ("dskip", "skip")];
        let mut results = arrays(per_token);
        results.extend(arrays(weights.map(|(to, of)| (to, like(of, 0.0)))));
        Self {
            given,
            heads,
            key,
            value,
            width: if case.enabled("per_channel") { key } else { 1 },
            scale: case.number("scale").unwrap_or((key as f64).sqrt().recip()),
            is_delta: given.optional("beta").is_some() && case.number("delta_rule") != Some(0.0),
            inputs: ["q", "k", "v"].map(|name| Shared::per_token(given, name, heads, unreached)),
            results,
        }
    }

    fn entry(&self, name: &str, index: usize, otherwise: f64) -> f64 {
        self.given.optional(name).map_or(otherwise, |values| values[index])
    }

    /// An input that was not given has no gradient.
    fn add(&mut self, name: &str, index: usize, term: f64) {
        self.results.get_mut(name).and_then(|sums| sums.get_mut(index)).into_iter().for_each(|sum| *sum += term);
    }

    fn skip_index(&self, head: usize, column: usize) -> usize {
        let width = self.given.optional("skip").map_or(1, |skip| skip.len() / self.heads);
        head * width + column / (self.value / width)
    }

    /// Between a stored state and `[key, value]`.
    fn turned(&self, state: &[f64], is_loading: bool) -> Vec<f64> {
        let [rows, width] = if is_loading { [self.value, self.key] } else { [self.key, self.value] };
        let source =
            |at: usize| if self.given.case.enabled("value_major") { at % rows * width + at / rows } else { at };
        (0..state.len()).map(|at| state[source(at)]).collect()
    }

    fn gate(&self, token: usize, head: usize, channel: usize) -> Gate {
        let (case, entry) = (self.given.case, head * self.width + channel);
        let x =
            self.entry("decay", token * self.heads * self.width + entry, 0.0) + self.entry("decay_bias", entry, 0.0);
        let (free, slope) = if case.enabled("softplus") { (x.exp().ln_1p(), sigmoid(x)) } else { (x, 1.0) };
        let limits = [("min_step", f64::NEG_INFINITY), ("max_step", f64::INFINITY)];
        let [least, most] = limits.map(|(name, otherwise)| case.number(name).unwrap_or(otherwise));
        let (step, rate) = (free.clamp(least, most), self.entry("decay_rate", head, 1.0));
        let rate = if case.enabled("log_rate") { -rate.exp() } else { rate };
        Gate { step, slope: if step == free { slope } else { 0.0 }, rate }
    }

    /// `xᵀ state`
    fn read(&self, x: &[f64], state: &[f64]) -> Vec<f64> {
        let mut sum = vec![0.0; self.value];
        x.iter().zip(state.chunks(self.value)).for_each(|(&x, row)| add_scaled(&mut sum, x, row));
        sum
    }

    /// `state += factor · x yᵀ`
    fn write(&self, state: &mut [f64], factor: f64, x: &[f64], y: &[f64]) {
        x.iter().zip(state.chunks_mut(self.value)).for_each(|(x, row)| add_scaled(row, factor * x, y));
    }

    fn decay(&self, state: &mut [f64], gates: &[Gate]) {
        for (row, gate) in state.chunks_mut(self.value).zip(gates.iter().cycle()) {
            let factor = (gate.step * gate.rate).exp();
            row.iter_mut().for_each(|element| *element *= factor);
        }
    }

    fn forward(&mut self, token: usize, head: usize, state: &mut [f64]) -> Token {
        let (case, index, v) = (self.given.case, token * self.heads + head, self.inputs[2].at(token, head));
        let rows = [0, 1].map(|which| {
            let x = self.inputs[which].at(token, head);
            let norm = if case.enabled("normalize_qk") { (dot(x, x) + f64::from(QK_NORM_EPS)).sqrt() } else { 1.0 };
            (x.iter().map(|x| x / norm).collect::<Vec<_>>(), norm)
        });
        let gates: Vec<_> = (0..self.width).map(|channel| self.gate(token, head, channel)).collect();
        let beta = self.entry("beta", index, 1.0);
        let strength = match case.number("beta_sigmoid") {
            _ if case.enabled("step_scales_v") => (gates[0].step, 0.0),
            Some(most) => (most * sigmoid(beta), most * sigmoid(beta) * sigmoid(-beta)),
            None => (beta, 1.0),
        };
        self.decay(state, &gates);
        let (decayed, mut residual) = (state.to_vec(), v.to_vec());
        if self.is_delta {
            add_scaled(&mut residual, -1.0, &self.read(&rows[1].0, state));
        }
        self.write(state, strength.0, &rows[1].0, &residual);
        for (column, read) in self.read(&rows[0].0, state).into_iter().enumerate() {
            let skip = self.entry("skip", self.skip_index(head, column), 0.0);
            self.add("y", index * self.value + column, self.scale * read + skip * v[column]);
        }
        Token { rows, gates, strength, decayed, residual }
    }

    fn backward(&mut self, token: usize, head: usize, x: &Token, dy: &[f64], dstate: &mut [f64]) {
        let (case, index, v) = (self.given.case, token * self.heads + head, self.inputs[2].at(token, head));
        let ([(q, _), (k, _)], (strength, strength_slope)) = (&x.rows, x.strength);
        let mut state = x.decayed.clone();
        self.write(&mut state, strength, k, &x.residual);
        let dq: Vec<_> = state.chunks(self.value).map(|row| self.scale * dot(row, dy)).collect();
        self.write(dstate, self.scale, q, dy);
        let mut dk: Vec<_> = dstate.chunks(self.value).map(|row| strength * dot(row, &x.residual)).collect();
        let dwritten = self.read(k, dstate);
        if self.is_delta {
            dk.iter_mut().zip(x.decayed.chunks(self.value)).for_each(|(dk, row)| *dk -= strength * dot(row, &dwritten));
            self.write(dstate, -strength, k, &dwritten);
        }
        for (which, mut gradient) in [dq, dk].into_iter().enumerate() {
            let (unit, norm) = &x.rows[which];
            if case.enabled("normalize_qk") {
                let along = dot(unit, &gradient);
                add_scaled(&mut gradient, -along, unit);
            }
            self.inputs[which].add_scaled_gradient(token, head, norm.recip(), &gradient);
        }
        let skip = |column| self.entry("skip", self.skip_index(head, column), 0.0);
        let dv: Vec<_> =
            (0..self.value).map(|column| strength * dwritten[column] + skip(column) * dy[column]).collect();
        self.inputs[2].add_gradient(token, head, &dv);
        (0..self.value).for_each(|column| self.add("dskip", self.skip_index(head, column), dy[column] * v[column]));

        let (dstrength, len) = (dot(&dwritten, &x.residual), self.key * self.value);
        self.add("dbeta", index, dstrength * strength_slope);
        for (channel, gate) in x.gates.iter().enumerate() {
            let rows = channel * len / self.width..(channel + 1) * len / self.width;
            let dg = dot(&x.decayed[rows.clone()], &dstate[rows]);
            let dx = (dg * gate.rate + if case.enabled("step_scales_v") { dstrength } else { 0.0 }) * gate.slope;
            self.add("ddecay", index * self.width + channel, dx);
            self.add("ddecay_bias", head * self.width + channel, dx);
            self.add("ddecay_rate", head, dg * gate.step * if case.enabled("log_rate") { gate.rate } else { 1.0 });
        }
        self.decay(dstate, &x.gates);
    }

    /// Moves a stored state on, and returns what backward needs.
    fn run(&mut self, tokens: Range<usize>, head: usize, stored: &mut [f64]) -> Vec<Token> {
        let mut state = self.turned(stored, true);
        let history = tokens.map(|token| self.forward(token, head, &mut state)).collect();
        stored.copy_from_slice(&self.turned(&state, false));
        history
    }
}

pub fn scan(given: &Given<'_>) -> Arrays {
    let token_axes = given.case.shape("v").split_last_chunk::<2>().expect("`v` has heads").0;
    let Sequences { ranges, count, tokens, unreached } = Sequences::of(given, token_axes);
    let mut recurrence = Recurrence::new(given, unreached);
    let Recurrence { heads, key, value, .. } = recurrence;
    let dy = given.or_zeros("dy", tokens * heads * value);
    let [mut states, mut dstates] =
        ["state", "dfinal_state"].map(|name| given.or_zeros(name, count * heads * key * value));
    let pairs = states.chunks_mut(key * value).zip(dstates.chunks_mut(key * value));
    for (index, (state, stored)) in pairs.enumerate().take(ranges.len() * heads) {
        let (range, head) = (ranges[index / heads].clone(), index % heads);
        let (history, mut dstate) = (recurrence.run(range.clone(), head, state), recurrence.turned(stored, true));
        for (token, x) in range.zip(&history).rev() {
            recurrence.backward(token, head, x, &dy[(token * heads + head) * value..][..value], &mut dstate);
        }
        stored.copy_from_slice(&recurrence.turned(&dstate, false));
    }
    let Recurrence { inputs: [q, k, v], mut results, .. } = recurrence;
    results.extend(arrays([("dq", q.gradient), ("dk", k.gradient), ("dv", v.gradient)]));
    results.extend(arrays([("final_state", states), ("dstate", dstates)]));
    results
}

pub fn step(given: &Given<'_>) -> Arrays {
    let (mut recurrence, mut states) = (Recurrence::new(given, 0.0), given.get("states").to_vec());
    let (Recurrence { heads, key, value, .. }, length) = (&recurrence, given.case.shape("v")[1]);
    let (heads, len, pool) = (*heads, key * value, 0.0..given.case.shape("states")[0] as f64);
    for (entry, slot) in slots_of(given).iter().enumerate().filter(|(_, slot)| pool.contains(*slot)) {
        for head in 0..heads {
            let state = &mut states[(*slot as usize * heads + head) * len..][..len];
            if recurrence.entry("is_new", entry, 0.0) != 0.0 {
                state.fill(0.0);
            }
            recurrence.run(entry * length..(entry + 1) * length, head, state);
        }
    }
    recurrence.results.extend(arrays([("states", states)]));
    recurrence.results
}
