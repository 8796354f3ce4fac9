use super::append_kv::cache_shape;
use crate::Error;
use crate::backend::Fault;
use crate::ops::prelude::*;

const CHECK: Check = Check("paged_attention");

/// Causal [`Attention`](crate::ops::Attention) over the caches that [`AppendKv`](crate::ops::AppendKv) fills. It has no gradient.
///
/// Key `t` of a sequence is at `[block_table[sequence, t / block_size], t % block_size]`. The caches already hold the
/// queries' own keys, and a sequence's last query lines up with its last key. A query that sees no key gives zeros.
/// Slots and table entries that none of a sequence's queries sees may hold anything.
///
/// A bad length makes its sequence's results NaN, a bad block those of the queries that see it, and a bad offset all.
/// A later call reports each.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let q = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.0)?;
/// let cache = Tensor::from_slice(&stream, &[2, 2, 1, 1], &[9.0f32, 9.0, 2.0, 4.0])?;
/// let table = Tensor::from_slice(&stream, &[1, 1], &[1])?;
/// let lengths = Tensor::from_slice(&stream, &[1], &[2])?;
/// let op = PagedAttention::new(q.view(), cache.view(), cache.view(), table.view(), lengths.view());
/// assert_eq!(xma::paged_attention(&stream, op)?.to_f32_vec()?, [3.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct PagedAttention<'a> {
    /// `[tokens, heads, dim]`: one token for each sequence, unless `cu_seqlens_q` is given.
    pub q: View<'a>,
    /// `[blocks, block_size, kv_heads, dim]`, in f32, f16, bf16 or FP8.
    pub k_cache: View<'a>,
    /// Of the shape and dtype of `k_cache`.
    pub v_cache: View<'a>,
    /// i32 or i64 `[sequences, most blocks]`.
    pub block_table: View<'a>,
    /// i32 or i64 `[sequences]`: how many keys each has.
    pub kv_lengths: View<'a>,
    /// i32 or i64 `[sequences + 1]`: where each sequence's queries start, and where the last one's end.
    pub cu_seqlens_q: Option<View<'a>>,
    /// f32 `[kv_heads]`: a key is this times what is stored. 1 if absent.
    pub k_scale: Option<View<'a>>,
    /// The same for values.
    pub v_scale: Option<View<'a>>,
    /// `1 / √dim` if absent.
    pub scale: Option<f32>,
    /// Keys this many positions back, or more, are hidden.
    pub window: Option<usize>,
    /// Scaled scores become `softcap · tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// `[heads]`: the slope times a key's distance is then taken from each score.
    pub alibi_slopes: Option<View<'a>>,
}

/// [`PagedAttention`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct PagedAttentionForward<'a> {
    /// The inputs.
    pub op: PagedAttention<'a>,
    /// Of the shape and dtype of `q`.
    pub y: ViewMut<'a>,
}

/// The sizes of a [`PagedAttention`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PagedAttentionShape {
    /// Rows of the table.
    pub sequences: usize,
    /// The queries of all sequences.
    pub tokens: usize,
    /// Heads of `q` and `y`.
    pub heads: usize,
    /// Heads of the caches.
    pub kv_heads: usize,
    /// The size of a head.
    pub dim: usize,
    /// Blocks in each cache.
    pub blocks: usize,
    /// Tokens in a block.
    pub block_size: usize,
    /// The most keys that a row of the table holds.
    pub longest: usize,
}

/// What [`PagedAttention`]'s kernels raise.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PagedAttentionFaults {
    /// For a length that is negative or past the table.
    pub length: Fault,
    /// For a block that is not in the cache.
    pub block: Fault,
    /// For bad `cu_seqlens_q`.
    pub offsets: Fault,
}

/// Kernels for [`PagedAttention`]. There is at least one token and one sequence. Heads are dense rows, the table has
/// any strides, and the other views are contiguous. Tokens past the last offset get zeros.
pub trait PagedAttentionKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<PagedAttentionForward<'_>>) -> Result<()>;
}

impl<'a> PagedAttention<'a> {
    /// One step of decoding: each sequence's one query sees all its keys.
    pub fn new(q: View<'a>, k_cache: View<'a>, v_cache: View<'a>, block_table: View<'a>, kv_lengths: View<'a>) -> Self {
        Self {
            q,
            k_cache,
            v_cache,
            block_table,
            kv_lengths,
            cu_seqlens_q: None,
            k_scale: None,
            v_scale: None,
            scale: None,
            window: None,
            softcap: None,
            alibi_slopes: None,
        }
    }

    setters! {
        /// Gives each sequence any number of queries, packed end to end, as for a chunk of a prompt.
        cu_seqlens_q: Some(View<'a>);
        /// Multiplies each head's stored keys by a number.
        k_scale: Some(View<'a>);
        /// The same for values.
        v_scale: Some(View<'a>);
        /// Scales the scores by this in place of `1 / √dim`.
        scale: Some(f32);
        /// Shows each query only its latest keys, its own among them.
        window: Some(usize);
        /// Bounds the scores smoothly by this.
        softcap: Some(f32);
        /// Lowers each score by its head's slope times the key's distance.
        alibi_slopes: Some(View<'a>);
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<PagedAttentionShape> {
        let [blocks, block_size, kv_heads, dim] =
            cache_shape(CHECK, [self.k_cache, self.v_cache], [self.k_scale, self.v_scale])?;
        CHECK.float("q", self.q)?;
        let (tokens, heads) = match *self.q.shape() {
            [tokens, heads @ (1..), size] if size == dim && heads.is_multiple_of(kv_heads) => (tokens, heads),
            _ => Err(CHECK.wrong_shape("q", self.q.shape(), format!("[tokens, a multiple of {kv_heads}, {dim}]")))?,
        };
        CHECK.fits_i32("q", tokens, "tokens")?;
        CHECK.index("block_table", self.block_table)?;
        let &[sequences, width] = self.block_table.shape() else {
            return Err(CHECK.wrong_shape("block_table", self.block_table.shape(), "[sequences, most blocks]"));
        };
        if self.cu_seqlens_q.is_none() && sequences != tokens {
            let expected = format!("one for each of the {tokens} queries, since there is no `cu_seqlens_q`");
            return Err(Error::invalid_argument(CHECK.0, "block_table", format!("{sequences} rows"), expected));
        }
        let longest = width.saturating_mul(block_size);
        CHECK.fits_i32("block_table", longest, "keys in a row")?;
        CHECK.index("kv_lengths", self.kv_lengths)?;
        CHECK.shape("kv_lengths", self.kv_lengths, &[sequences])?;
        CHECK.index("cu_seqlens_q", self.cu_seqlens_q)?;
        CHECK.shape("cu_seqlens_q", self.cu_seqlens_q, &[sequences + 1])?;
        CHECK.floats("alibi_slopes", self.alibi_slopes, &[heads])?;
        CHECK.finite("scale", self.score_scale())?;
        self.window.map_or(Ok(()), |window| CHECK.value("window", window, window > 0, "at least 1"))?;
        if let Some(cap) = self.softcap {
            CHECK.value("softcap", cap, cap > 0.0 && cap.is_normal(), "a finite number above 0")?;
        }
        Ok(PagedAttentionShape { sequences, tokens, heads, kv_heads, dim, blocks, block_size, longest })
    }

    /// What the products of queries and keys are multiplied by.
    pub fn score_scale(&self) -> f32 {
        self.scale.unwrap_or_else(|| (self.q.shape().last().copied().unwrap_or(1) as f32).sqrt().recip())
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> PagedAttentionForward<'a> {
        PagedAttentionForward { op: self, y }
    }

    /// For backends: what bad values raise.
    pub fn faults(stream: &Stream) -> PagedAttentionFaults {
        PagedAttentionFaults {
            length: stream.fault("kv_lengths", "lengths from 0 to what a row of `block_table` holds"),
            block: stream.fault("block_table", "blocks of the cache, wherever a query sees a key"),
            offsets: stream.fault("cu_seqlens_q", crate::ops::recurrent::sequences::offsets_fault(stream).expected),
        }
    }
}

impl PagedAttentionForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let shape = call.op.shape()?;
        CHECK.exactly("y", &call.y, call.op.q.dtype(), call.op.q.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            return crate::ops::write_empty_sum(stream, Some(call.y), Write::Set);
        }
        let kernels = stream.kernels(Backend::paged_attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for PagedAttentionForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let op = &mut self.op;
        visit.input("q", &mut op.q, Need::Rows)?;
        visit.input("k_cache", &mut op.k_cache, Need::Rows)?;
        visit.input("v_cache", &mut op.v_cache, Need::Rows)?;
        visit.input("block_table", &mut op.block_table, Need::Any)?;
        visit.input("kv_lengths", &mut op.kv_lengths, Need::Contiguous)?;
        visit.input("cu_seqlens_q", &mut op.cu_seqlens_q, Need::Contiguous)?;
        visit.input("k_scale", &mut op.k_scale, Need::Contiguous)?;
        visit.input("v_scale", &mut op.v_scale, Need::Contiguous)?;
        visit.input("alibi_slopes", &mut op.alibi_slopes, Need::Contiguous)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}
