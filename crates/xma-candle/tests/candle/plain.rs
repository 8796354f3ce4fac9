//! Pieces of the references, in plain candle.

use candle_core::{D, Result, Tensor};

pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

/// Over the last axis, which is removed. The tests' values are too small to overflow.
pub fn logsumexp(x: &Tensor) -> Result<Tensor> {
    x.exp()?.sum(D::Minus1)?.log()
}

pub fn softmax(x: &Tensor) -> Result<Tensor> {
    x.exp()?.broadcast_div(&x.exp()?.sum_keepdim(D::Minus1)?)
}

/// The even and the odd entries of the last axis.
pub fn deinterleave(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let entries = |first: u32| Tensor::arange_step(first, x.dim(D::Minus1)? as u32, 2, x.device());
    let x = x.contiguous()?;
    Ok((x.index_select(&entries(0)?, D::Minus1)?, x.index_select(&entries(1)?, D::Minus1)?))
}

pub fn halves(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let half = x.dim(D::Minus1)? / 2;
    Ok((x.narrow(D::Minus1, 0, half)?, x.narrow(D::Minus1, half, half)?))
}

/// Repeats each entry of an axis until there are `heads`.
pub fn to_heads(x: &Tensor, axis: usize, heads: usize) -> Result<Tensor> {
    let readers = heads / x.dim(axis)?;
    let entries = Tensor::from_iter((0..heads).map(|head| (head / readers) as u32), x.device())?;
    x.contiguous()?.index_select(&entries, axis)
}
