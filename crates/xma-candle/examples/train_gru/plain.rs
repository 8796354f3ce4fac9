//! The same ops in plain candle.

use candle_core::{Result, Tensor};

/// The entries of axis 0. Taking them one by one would make backward quadratic, since candle pads each one's gradient
/// to the size of the whole.
fn unbind(x: &Tensor) -> Result<Vec<Tensor>> {
    match x.dim(0)? {
        1 => Ok(vec![x.squeeze(0)?]),
        len => Ok([unbind(&x.narrow(0, 0, len / 2)?)?, unbind(&x.narrow(0, len / 2, len - len / 2)?)?].concat()),
    }
}

fn sigmoid(x: Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

/// The inputs and the weights are those of the candidate, the forget gate and the reset gate.
pub fn gru(inputs: [&Tensor; 3], [weight, forget_weight, reset_weight]: [&Tensor; 3]) -> Result<Tensor> {
    // Each step is a contiguous `[heads, batch, size]`, so that one product serves all the heads.
    let steps = |gate: usize| unbind(&inputs[gate].permute((1, 2, 0, 3))?.contiguous()?);
    let (x, forget_x, reset_x) = (steps(0)?, steps(1)?, steps(2)?);
    let (mut state, mut states) = (x[0].zeros_like()?, vec![]);
    for ((x, forget_x), reset_x) in x.iter().zip(forget_x).zip(reset_x) {
        let forget = sigmoid((state.matmul(forget_weight)? + forget_x)?)?;
        let reset = sigmoid((state.matmul(reset_weight)? + reset_x)?)?;
        let candidate = ((reset * &state)?.matmul(weight)? + x)?.tanh()?;
        state = ((forget * (state - &candidate)?)? + candidate)?;
        states.push(state.clone());
    }
    Tensor::stack(&states, 0)?.permute((2, 0, 1, 3))
}

pub fn rmsnorm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?)?.broadcast_mul(weight)
}

pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(1)?)?;
    (shifted.exp()?.sum_keepdim(1)?.log()? - shifted.gather(&labels.unsqueeze(1)?, 1)?)?.mean_all()
}
