//! Embeddings, a GRU, a norm, and a linear head with its loss.

use candle_core::{DType, Device, Result, Tensor, Var};
use xma_candle::ops::{FusedLinearCrossEntropy, Gru, RmsNorm};

use crate::plain;

const CLASSES: usize = 256;
const HEADS: usize = 4;
const SIZE: usize = 64;
const WIDTH: usize = HEADS * SIZE;
const EPS: f32 = 1e-6;

#[derive(Clone, Copy, PartialEq)]
pub enum Kernels {
    Plain,
    /// Only the GRU is XMA's.
    XmaGru,
    Xma,
}

pub struct Model {
    /// Each byte's input to the candidate, the forget gate and the reset gate.
    embeddings: [Var; 3],
    weights: [Var; 3],
    norm: Var,
    head: Var,
}

impl Model {
    pub fn new(device: &Device) -> Result<Self> {
        let embedding = || Var::randn(0f32, 1.0, (CLASSES, HEADS, SIZE), device);
        let weight = || Var::randn(0f32, 0.05, (HEADS, SIZE, SIZE), device);
        Ok(Self {
            embeddings: [embedding()?, embedding()?, embedding()?],
            weights: [weight()?, weight()?, weight()?],
            norm: Var::ones(WIDTH, DType::F32, device)?,
            head: Var::randn(0f32, 0.02, (CLASSES, WIDTH), device)?,
        })
    }

    /// The GRU's three inputs, for `[batch, length]` bytes.
    pub fn embed(&self, bytes: &Tensor) -> Result<[Tensor; 3]> {
        let ((batch, length), ids) = (bytes.dims2()?, bytes.flatten_all()?);
        let embed = |gate: usize| self.embeddings[gate].index_select(&ids, 0)?.reshape((batch, length, HEADS, SIZE));
        Ok([embed(0)?, embed(1)?, embed(2)?])
    }

    pub fn gru(&self, [x, forget_x, reset_x]: [&Tensor; 3], kernels: Kernels) -> Result<Tensor> {
        let weights = self.weights.each_ref().map(|weight| weight.as_tensor());
        match kernels {
            Kernels::Plain => plain::gru([x, forget_x, reset_x], weights),
            _ => Ok(xma_candle::gru(Gru::new(x, weights[0], forget_x, weights[1], reset_x, weights[2]))?.y),
        }
    }

    /// The loss of predicting each byte of `[batch, length + 1]` from those before it.
    fn loss(&self, bytes: &Tensor, kernels: Kernels) -> Result<Tensor> {
        let length = bytes.dim(1)? - 1;
        let (inputs, labels) = (self.embed(&bytes.narrow(1, 0, length)?)?, bytes.narrow(1, 1, length)?.flatten_all()?);
        let y = self.gru(inputs.each_ref(), kernels)?.reshape(((), WIDTH))?;
        if kernels == Kernels::Xma {
            let y = xma_candle::rmsnorm(RmsNorm::new(&y, EPS).weight(self.norm.as_tensor()))?.y;
            xma_candle::fused_linear_cross_entropy(FusedLinearCrossEntropy::new(&y, &self.head, &labels))
        } else {
            plain::cross_entropy(&plain::rmsnorm(&y, &self.norm, EPS)?.matmul(&self.head.t()?)?, &labels)
        }
    }

    /// One step of gradient descent. Returns the loss before it.
    pub fn step(&self, bytes: &Tensor, kernels: Kernels, learning_rate: f64) -> Result<f32> {
        let loss = self.loss(bytes, kernels)?;
        let gradients = loss.backward()?;
        for parameter in self.embeddings.iter().chain(&self.weights).chain([&self.norm, &self.head]) {
            let gradient = gradients.get(parameter).expect("the loss depends on every parameter");
            parameter.set(&parameter.sub(&(gradient * learning_rate)?)?)?;
        }
        loss.to_scalar()
    }
}
