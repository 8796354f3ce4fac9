use std::ops::RangeInclusive;

use crate::Error;
use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::{Fill, write_empty_sum};

const CHECK: Check = Check("attention");

/// `y = softmax(scale · q kᵀ) v` for each head, without ever holding the scores.
///
/// Tokens are `[batch, length]`, or `[tokens]` when sequences are packed. Queries and keys may differ in length. With
/// `g` times as many query heads as key heads, query head `h` reads key head `h / g`. `q`, `k`, `v`, `y` and their
/// gradients share a dtype.
///
/// Masks and ALiBi depend on a key's *age*: the query's position less the key's. The last query of a sequence lines up
/// with its last key, unless [`position_offsets`](Self::position_offsets) are given. A query that sees no key gives
/// zeros, and a log-sum-exp of −∞.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let q = Tensor::full(&stream, DType::F32, &[1, 2, 1, 1], 0.0)?;
/// let v = Tensor::from_slice(&stream, &[1, 2, 1, 1], &[2.0f32, 4.0])?;
/// let op = Attention::new(q.view(), q.view(), v.view()).causal(true);
/// let out = xma::attention(&stream, op)?;
/// assert_eq!(out.y.to_f32_vec()?, [2.0, 3.0]);
///
/// let dy = Tensor::full(&stream, DType::F32, &[1, 2, 1, 1], 1.0)?;
/// let empty = || Tensor::empty(&stream, DType::F32, &[1, 2, 1, 1]);
/// let (mut dq, mut dk, mut dv) = (empty()?, empty()?, empty()?);
/// op.backward(dy.view(), out.y.view(), out.lse.view(), dq.view_mut(), dk.view_mut(), dv.view_mut()).run(&stream)?;
/// assert!((dv.to_f32_vec()?[0] - 1.5).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Attention<'a> {
    /// `[..., heads, key]`.
    pub q: View<'a>,
    /// `[..., kv_heads, key]`.
    pub k: View<'a>,
    /// `[..., kv_heads, value]`.
    pub v: View<'a>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence's queries start, and where the last one's end.
    pub cu_seqlens_q: Option<View<'a>>,
    /// The same for keys and values.
    pub cu_seqlens_k: Option<View<'a>>,
    /// Whether keys of a negative age are hidden.
    pub causal: bool,
    /// `1 / √key` if absent.
    pub scale: Option<f32>,
    /// Keys this many positions away, or more, are hidden.
    pub window: Option<usize>,
    /// Scaled scores become `softcap · tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// `[heads]`: `slope · |age|` is then taken from each score. The slopes get no gradient.
    pub alibi_slopes: Option<View<'a>>,
    /// The positions of each sequence's first query and of its first key.
    pub position_offsets: Option<[usize; 2]>,
}

/// [`Attention`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AttentionForward<'a> {
    /// The inputs.
    pub op: Attention<'a>,
    /// `[..., heads, value]`.
    pub y: ViewMut<'a>,
    /// f32 `[..., heads]`: the natural logarithm of each softmax's denominator.
    pub lse: Option<ViewMut<'a>>,
}

/// [`Attention`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AttentionBackward<'a> {
    /// The inputs.
    pub op: Attention<'a>,
    /// As forward left it.
    pub y: View<'a>,
    /// As forward left it.
    pub lse: View<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of `lse`, in f32. Zero if absent.
    pub dlse: Option<View<'a>>,
    /// The gradient of `q`.
    pub dq: ViewMut<'a>,
    /// The gradient of `k`.
    pub dk: ViewMut<'a>,
    /// The gradient of `v`.
    pub dv: ViewMut<'a>,
}

/// The sizes of an [`Attention`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttentionShape {
    /// The batch, or the number of packed sequences.
    pub sequences: usize,
    /// The queries of one entry of the batch, or all the packed ones.
    pub queries: usize,
    /// The keys, likewise.
    pub keys: usize,
    /// Heads of `q` and `y`.
    pub heads: usize,
    /// Heads of `k` and `v`.
    pub kv_heads: usize,
    /// The size of a head of `q` and `k`.
    pub key: usize,
    /// The size of a head of `v` and `y`.
    pub value: usize,
}

/// Kernels for [`Attention`].
///
/// They are promised at least one sequence, query and key. Packed tokens arrive as `[1, tokens, ...]`. Heads are dense
/// rows, `lse` and `dlse` have any strides, and offsets and slopes are contiguous. Tokens past the last offset are
/// treated as a query that sees no key, or a key that no query sees. If any offset is bad, every output and gradient is
/// NaN, and one of [`attention_offsets_faults`] is raised.
pub trait AttentionKernels {
    /// Sets `y`, and `lse` if given.
    fn forward(&self, stream: &Stream, call: Checked<AttentionForward<'_>>) -> Result<()>;
    /// Sets the gradients. A score's is `exp(score − lse) · (dy · v − dy · y + dlse)`.
    fn backward(&self, stream: &Stream, call: Checked<AttentionBackward<'_>>) -> Result<()>;
}

/// For backends: what a bad `cu_seqlens_q` and a bad `cu_seqlens_k` raise.
pub fn attention_offsets_faults(stream: &Stream) -> [Fault; 2] {
    let expected = crate::ops::recurrent::sequences::offsets_fault(stream).expected;
    ["cu_seqlens_q", "cu_seqlens_k"].map(|name| stream.fault(name, expected))
}

impl<'a> Attention<'a> {
    /// Every query of a batch's entry sees every key of it.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self {
            q,
            k,
            v,
            cu_seqlens_q: None,
            cu_seqlens_k: None,
            causal: false,
            scale: None,
            window: None,
            softcap: None,
            alibi_slopes: None,
            position_offsets: None,
        }
    }

    setters! {
        /// Packs the queries end to end. Needs [`cu_seqlens_k`](Self::cu_seqlens_k) too.
        cu_seqlens_q: Some(View<'a>);
        /// Packs the keys and values end to end.
        cu_seqlens_k: Some(View<'a>);
        /// Hides the keys that come after each query.
        causal: bool;
        /// Scales the scores by this in place of `1 / √key`.
        scale: Some(f32);
        /// Shows each query only the keys that are fewer than this many positions away.
        window: Some(usize);
        /// Bounds the scores smoothly by this.
        softcap: Some(f32);
        /// Lowers each score by its head's slope times the key's distance.
        alibi_slopes: Some(View<'a>);
        /// Places each sequence's first query and first key at these positions, as for pieces of a longer one.
        position_offsets: Some([usize; 2]);
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<AttentionShape> {
        self.shape_for(CHECK)
    }

    pub(crate) fn shape_for(&self, check: Check) -> Result<AttentionShape> {
        check.float("q", self.q)?;
        check.dtype("k", self.k, self.q.dtype())?;
        check.dtype("v", self.v, self.q.dtype())?;
        self.sizes(check)
    }

    /// Checks all but the dtypes of `q`, `k` and `v`.
    pub(crate) fn sizes(&self, check: Check) -> Result<AttentionShape> {
        let packed = self.packed_sequences(check)?;
        let axes = |name, view: &View<'_>| match (view.shape(), packed) {
            (&[tokens, heads @ (1..), size @ (1..)] | &[1, tokens, heads @ (1..), size @ (1..)], Some(_)) => {
                Ok([1, tokens, heads, size])
            }
            (&[batch, length, heads @ (1..), size @ (1..)], None) => Ok([batch, length, heads, size]),
            (shape, Some(_)) => Err(check.wrong_shape(name, shape, "[tokens, heads, size], since it is packed")),
            (shape, None) => Err(check.wrong_shape(name, shape, "[batch, length, heads, size]")),
        };
        let ([batch, queries, heads, key], [_, keys, kv_heads, _]) = (axes("q", &self.q)?, axes("k", &self.k)?);
        let value = axes("v", &self.v)?[3];
        let per_key = |size| [batch, keys, kv_heads, size][4 - self.q.shape().len()..].to_vec();
        check.shape("k", self.k, &per_key(key))?;
        check.shape("v", self.v, &per_key(value))?;
        if !heads.is_multiple_of(kv_heads) {
            let expected = format!("a number of heads that divides the {heads} of `q`");
            return Err(Error::invalid_argument(check.0, "k", format!("{kv_heads} heads"), expected));
        }
        check.fits_i32("q", queries, "tokens")?;
        check.fits_i32("k", keys, "tokens")?;
        check.floats("alibi_slopes", self.alibi_slopes, &[heads])?;
        self.check_options(check)?;
        Ok(AttentionShape { sequences: packed.unwrap_or(batch), queries, keys, heads, kv_heads, key, value })
    }

    fn packed_sequences(&self, check: Check) -> Result<Option<usize>> {
        check.index("cu_seqlens_q", self.cu_seqlens_q)?;
        check.index("cu_seqlens_k", self.cu_seqlens_k)?;
        let missing = |name| Error::invalid_argument(check.0, name, "no value", "both kinds of offsets, or neither");
        match (self.cu_seqlens_q, self.cu_seqlens_k) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(missing("cu_seqlens_q")),
            (Some(_), None) => Err(missing("cu_seqlens_k")),
            (Some(of_queries), Some(of_keys)) => {
                let sequences = check.segments("cu_seqlens_q", &of_queries, "sequences")?;
                check.shape("cu_seqlens_k", of_keys, of_queries.shape()).map(|()| Some(sequences))
            }
        }
    }

    fn check_options(&self, check: Check) -> Result<()> {
        check.finite("scale", self.score_scale())?;
        if let Some(window) = self.window {
            check.value("window", window, window > 0, "at least 1")?;
        }
        if let Some(cap) = self.softcap {
            check.value("softcap", cap, cap > 0.0 && cap.is_normal(), "a finite number above 0")?;
        }
        let offsets = self.position_offsets.unwrap_or_default();
        offsets.into_iter().try_for_each(|offset| check.fits_i32("position_offsets", offset, "positions"))
    }

    /// The scale, or its default.
    pub fn score_scale(&self) -> f32 {
        self.scale.unwrap_or_else(|| (self.q.shape().last().copied().unwrap_or(1) as f32).sqrt().recip())
    }

    /// The ages of the keys that a query sees. An open end is ±2³³, which no age reaches.
    pub fn visible_ages(&self) -> RangeInclusive<i64> {
        const OPEN: u64 = 1 << 33;
        let oldest = self.window.map_or(OPEN, |window| (window.saturating_sub(1) as u64).min(OPEN)) as i64;
        if self.causal { 0..=oldest } else { -oldest..=oldest }
    }

    /// The age of the first key to the first query, in a sequence of these lengths. Key `j` has this plus `i − j` to
    /// query `i`.
    pub fn first_age(&self, queries: usize, keys: usize) -> i64 {
        let [query, key] = self.position_offsets.unwrap_or([keys, queries]);
        query as i64 - key as i64
    }

    /// Validates the inputs and returns the shape of `y`. That of `lse` lacks its last axis.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        self.shape().map(|shape| self.shape_of_y(&shape))
    }

    pub(crate) fn shape_of_y(&self, shape: &AttentionShape) -> Vec<usize> {
        crate::ops::with_width(self.shape_of_lse(), shape.value)
    }

    pub(crate) fn shape_of_lse(&self) -> &[usize] {
        &self.q.shape()[..self.q.shape().len() - 1]
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> AttentionForward<'a> {
        AttentionForward { op: self, y, lse: None }
    }

    /// Writes the gradients, from the `y` and `lse` of forward.
    ///
    /// Those may instead be of attention over more keys than this op has. `dk` and `dv` are then these keys' gradients
    /// in that attention, and `dq` is their term of its sum.
    pub fn backward(
        self,
        dy: View<'a>,
        y: View<'a>,
        lse: View<'a>,
        dq: ViewMut<'a>,
        dk: ViewMut<'a>,
        dv: ViewMut<'a>,
    ) -> AttentionBackward<'a> {
        AttentionBackward { op: self, y, lse, dy, dlse: None, dq, dk, dv }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("q", &mut self.q, Need::TokenRows)?;
        visit.input("k", &mut self.k, Need::TokenRows)?;
        visit.input("v", &mut self.v, Need::TokenRows)?;
        visit.input("cu_seqlens_q", &mut self.cu_seqlens_q, Need::Contiguous)?;
        visit.input("cu_seqlens_k", &mut self.cu_seqlens_k, Need::Contiguous)?;
        visit.input("alibi_slopes", &mut self.alibi_slopes, Need::Contiguous)
    }
}

impl AttentionShape {
    pub(crate) fn has_no_scores(&self) -> bool {
        [self.sequences, self.queries, self.keys].contains(&0)
    }
}

/// Writes the outputs of queries that see no key.
pub(crate) fn see_nothing(stream: &Stream, y: ViewMut<'_>, lse: Option<ViewMut<'_>>) -> Result<()> {
    Fill::new(y, 0.0).run(stream)?;
    lse.map_or(Ok(()), |lse| Fill::new(lse, f64::NEG_INFINITY).run(stream))
}

impl<'a> AttentionForward<'a> {
    setters! {
        /// Also writes the log-sum-exp, which backward needs.
        lse: Some(ViewMut<'a>);
    }

    pub(crate) fn checked_shape(&self, check: Check) -> Result<AttentionShape> {
        let shape = self.op.shape_for(check)?;
        check.exactly("y", &self.y, self.op.q.dtype(), &self.op.shape_of_y(&shape))?;
        check.exactly("lse", &self.lse, DType::F32, self.op.shape_of_lse()).map(|()| shape)
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.checked_shape(CHECK)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.has_no_scores() {
            return see_nothing(stream, call.y, call.lse);
        }
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> AttentionBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the log-sum-exp.
        dlse: Some(View<'a>);
    }

    pub(crate) fn checked_shape(&self, check: Check) -> Result<AttentionShape> {
        let (op, shape) = (&self.op, self.op.shape_for(check)?);
        let (dtype, output_shape) = (op.q.dtype(), op.shape_of_y(&shape));
        check.exactly("y", self.y, dtype, &output_shape)?;
        check.exactly("lse", self.lse, DType::F32, op.shape_of_lse())?;
        check.exactly("dy", self.dy, dtype, &output_shape)?;
        check.exactly("dlse", self.dlse, DType::F32, op.shape_of_lse())?;
        check.exactly("dq", &self.dq, dtype, op.q.shape())?;
        check.exactly("dk", &self.dk, dtype, op.k.shape())?;
        check.exactly("dv", &self.dv, dtype, op.v.shape()).map(|()| shape)
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.checked_shape(CHECK)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.has_no_scores() {
            let gradients = [call.dq, call.dk, call.dv];
            return gradients.into_iter().try_for_each(|sum| write_empty_sum(stream, Some(sum), Write::Set));
        }
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for AttentionForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("lse", &mut self.lse, Need::TokenScalars)
    }
}

impl<'a> Call<'a> for AttentionBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("y", &mut self.y, Need::TokenRows)?;
        visit.input("lse", &mut self.lse, Need::TokenScalars)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("dlse", &mut self.dlse, Need::TokenScalars)?;
        visit.output("dq", &mut self.dq, Need::TokenRows)?;
        visit.output("dk", &mut self.dk, Need::TokenRows)?;
        visit.output("dv", &mut self.dv, Need::TokenRows)
    }
}
