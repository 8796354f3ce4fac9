use std::ops::Range;

use crate::given::{Arrays, Given, arrays};
use crate::ops::basic::matmul::{product, transposed};
use crate::ops::recurrent::sequences::Sequences;
use crate::ops::{add_scaled, dot};

/// Inputs and their gradients, each `[tokens, its own heads, width]`.
const PER_TOKEN: [&str; 4] = ["q", "k", "v", "forget"];

struct Scan<'a> {
    inputs: [&'a [f64]; 4],
    gradients: [Vec<f64>; 4],
    /// The heads and the width of each input.
    sizes: [(usize, usize); 4],
    heads: usize,
    limit: f64,
    y: Vec<f64>,
    dy: Vec<f64>,
}

impl Scan<'_> {
    /// Where each input keeps what `head` reads at `token`.
    fn places(&self, token: usize, head: usize) -> [Range<usize>; 4] {
        self.sizes.map(|(count, width)| {
            let start = (token * count + head / (self.heads / count)) * width;
            start..start + width
        })
    }

    /// Runs one head over one sequence. Turns `state` into the final one, and `dstate` into the initial one's gradient.
    fn run(&mut self, tokens: Range<usize>, head: usize, weight: &[f64], [state, dstate, dweight]: [&mut [f64]; 3]) {
        let (key, value) = (self.sizes[0].1, self.sizes[2].1);
        let (mut states, mut candidates) = (vec![state.to_vec()], Vec::new());
        for token in tokens.clone() {
            let places = self.places(token, head);
            let [q, k, v, forget] = [0, 1, 2, 3].map(|input| &self.inputs[input][places[input].clone()]);
            let mut z = product(state, weight, [key, value, value]);
            for (place, z) in z.iter_mut().enumerate() {
                *z = (*z + k[place / value] * v[place % value]).tanh();
                state[place] = forget[0] * state[place] + (1.0 - forget[0]) * *z;
            }
            self.y[(token * self.heads + head) * value..][..value].copy_from_slice(&product(q, state, [1, key, value]));
            states.push(state.to_vec());
            candidates.push(z);
        }
        let weight_transposed = transposed(weight, value, value);
        for (step, token) in tokens.enumerate().rev() {
            let places = self.places(token, head);
            let [q, k, v, forget] = [0, 1, 2, 3].map(|input| &self.inputs[input][places[input].clone()]);
            let (before, after, z) = (&states[step], &states[step + 1], &candidates[step]);
            let dy = &self.dy[(token * self.heads + head) * value..][..value];
            let (mut dinner, mut dforget) = (vec![0.0; key * value], 0.0);
            for (place, dstate) in dstate.iter_mut().enumerate() {
                let whole = (*dstate + q[place / value] * dy[place % value]).clamp(-self.limit, self.limit);
                dforget += whole * (before[place] - z[place]);
                dinner[place] = whole * (1.0 - forget[0]) * (1.0 - z[place] * z[place]);
                *dstate = whole * forget[0];
            }
            add_scaled(dstate, 1.0, &product(&dinner, &weight_transposed, [key, value, value]));
            add_scaled(dweight, 1.0, &product(&transposed(before, key, value), &dinner, [value, key, value]));
            let dq = after.chunks(value).map(|row| dot(row, dy)).collect();
            let dk = dinner.chunks(value).map(|row| dot(row, v)).collect();
            let terms: [Vec<f64>; 4] = [dq, dk, product(k, &dinner, [1, key, value]), vec![dforget]];
            for ((gradient, place), term) in self.gradients.iter_mut().zip(places).zip(terms) {
                add_scaled(&mut gradient[place], 1.0, &term);
            }
        }
    }
}

pub fn reference(given: &Given<'_>) -> Arrays {
    let case = given.case;
    let (q_shape, weight) = (case.shape("q"), given.get("weight"));
    let token_axes = &q_shape[..q_shape.len() - 2];
    let tokens: usize = token_axes.iter().product();
    let sizes = PER_TOKEN.map(|name| {
        let shape = &case.shape(name)[token_axes.len()..];
        (shape[0], shape.get(1).copied().unwrap_or(1))
    });
    let (key, value, weight_heads) = (sizes[0].1, sizes[2].1, case.shape("weight")[0]);
    let heads = sizes.iter().fold(weight_heads, |most, &(count, _)| most.max(count));
    let Sequences { ranges, count, unreached: start, .. } = Sequences::of(given, token_axes);
    let mut scan = Scan {
        inputs: PER_TOKEN.map(|name| given.get(name)),
        gradients: PER_TOKEN.map(|name| vec![start; given.get(name).len()]),
        sizes,
        heads,
        limit: case.number("gradient_clipping").map_or(f64::INFINITY, f64::abs),
        y: vec![start; tokens * heads * value],
        dy: given.or_zeros("dy", tokens * heads * value),
    };
    let state_len = count * heads * key * value;
    let [mut state, mut dstate] = ["state", "dfinal_state"].map(|name| given.or_zeros(name, state_len));
    let mut dweight = vec![0.0; weight.len()];
    let states = state.chunks_mut(key * value).zip(dstate.chunks_mut(key * value));
    for (index, (state, dstate)) in states.enumerate().take(ranges.len() * heads) {
        let (sequence, head) = (index / heads, index % heads);
        let own = head / (heads / weight_heads) * value * value;
        let own = own..own + value * value;
        let tokens = ranges[sequence].clone();
        scan.run(tokens, head, &weight[own.clone()], [state, dstate, &mut dweight[own]]);
    }
    let [dq, dk, dv, dforget] = scan.gradients;
    let mut results = arrays([("dq", dq), ("dk", dk), ("dv", dv), ("dforget", dforget), ("dweight", dweight)]);
    results.extend(arrays([("y", scan.y), ("final_state", state), ("dstate", dstate)]));
    results
}
