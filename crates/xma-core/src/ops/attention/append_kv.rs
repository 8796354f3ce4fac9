use crate::backend::Fault;
use crate::ops::prelude::*;

const CHECK: Check = Check("append_kv");

/// Stores tokens' keys and values in a paged cache: `cache[slot / block_size, slot % block_size] = x / scale`.
///
/// A cache is `[blocks, block_size, kv_heads, dim]` in f32, f16, bf16 or FP8. For memory that is laid out as
/// `[blocks, kv_heads, block_size, dim]`, pass its `transpose(1, 2)`. A token whose slot is negative is skipped. So is
/// one whose slot is past the cache, which a later call reports. A slot that is named twice gets elements of either.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let new = Tensor::full(&stream, DType::F32, &[1, 1, 1], 5.0)?;
/// let slots = Tensor::from_slice(&stream, &[1], &[3])?;
/// let mut keys = Tensor::zeros(&stream, DType::F32, &[2, 2, 1, 1])?;
/// let mut values = Tensor::zeros(&stream, DType::F32, &[2, 2, 1, 1])?;
/// let cache = KvCacheMut::new(keys.view_mut(), values.view_mut());
/// AppendKv::new(new.view(), new.view(), slots.view()).forward(cache).run(&stream)?;
/// assert_eq!(keys.to_f32_vec()?, [0.0, 0.0, 0.0, 5.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct AppendKv<'a> {
    /// `[tokens, kv_heads, dim]`.
    pub k: View<'a>,
    /// Of the shape of `k`.
    pub v: View<'a>,
    /// i32 or i64 `[tokens]`.
    pub slots: View<'a>,
}

/// The caches that an op writes to. They share a shape and a dtype.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct KvCacheMut<'a> {
    /// `[blocks, block_size, kv_heads, dim]`.
    pub k_cache: ViewMut<'a>,
    /// The same for values.
    pub v_cache: ViewMut<'a>,
    /// f32 `[kv_heads]`: a key is this times what is stored. 1 if absent.
    pub k_scale: Option<View<'a>>,
    /// The same for values.
    pub v_scale: Option<View<'a>>,
}

/// [`AppendKv`] with its caches.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AppendKvForward<'a> {
    /// The inputs.
    pub op: AppendKv<'a>,
    /// Only the named slots change.
    pub cache: KvCacheMut<'a>,
}

/// Kernels for [`AppendKv`]. There is at least one token. Heads are dense rows, and slots and scales are contiguous. A
/// slot past the cache raises [`AppendKv::fault`].
pub trait AppendKvKernels {
    /// Sets the named slots.
    fn forward(&self, stream: &Stream, call: Checked<AppendKvForward<'_>>) -> Result<()>;
}

/// Checks a pair of caches and their scales, and returns `[blocks, block_size, kv_heads, dim]`.
pub(crate) fn cache_shape(check: Check, caches: [View<'_>; 2], scales: [Option<View<'_>>; 2]) -> Result<[usize; 4]> {
    let [k_cache, v_cache] = caches;
    if !k_cache.dtype().is_float() && k_cache.dtype() != DType::F8E4M3 {
        let given = format!("dtype {}", k_cache.dtype());
        return Err(crate::Error::invalid_argument(check.0, "k_cache", given, "f32, f16, bf16 or f8e4m3"));
    }
    let &[blocks, block_size @ (1..), kv_heads @ (1..), dim @ (1..)] = k_cache.shape() else {
        return Err(check.wrong_shape("k_cache", k_cache.shape(), "[blocks, block_size, kv_heads, dim]"));
    };
    check.fits_i32("k_cache", block_size, "tokens in a block")?;
    check.exactly("v_cache", v_cache, k_cache.dtype(), k_cache.shape())?;
    check.exactly("k_scale", scales[0], DType::F32, &[kv_heads])?;
    check.exactly("v_scale", scales[1], DType::F32, &[kv_heads])?;
    Ok([blocks, block_size, kv_heads, dim])
}

impl<'a> KvCacheMut<'a> {
    /// Caches without scales.
    pub fn new(k_cache: ViewMut<'a>, v_cache: ViewMut<'a>) -> Self {
        Self { k_cache, v_cache, k_scale: None, v_scale: None }
    }

    setters! {
        /// Divides each head's keys by a number, to bring them into FP8's range.
        k_scale: Some(View<'a>);
        /// The same for values.
        v_scale: Some(View<'a>);
    }

    pub(crate) fn shape(&self, check: Check) -> Result<[usize; 4]> {
        cache_shape(check, [self.k_cache.view(), self.v_cache.view()], [self.k_scale, self.v_scale])
    }

    pub(crate) fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("k_scale", &mut self.k_scale, Need::Contiguous)?;
        visit.input("v_scale", &mut self.v_scale, Need::Contiguous)?;
        // A stand-in must start from what the other slots hold.
        visit.written("k_cache", &mut self.k_cache, Need::Rows, Write::Add)?;
        visit.written("v_cache", &mut self.v_cache, Need::Rows, Write::Add)
    }
}

impl<'a> AppendKv<'a> {
    /// Gives each token of `k` and `v` a slot.
    pub fn new(k: View<'a>, v: View<'a>, slots: View<'a>) -> Self {
        Self { k, v, slots }
    }

    /// Writes them to `cache`.
    pub fn forward(self, cache: KvCacheMut<'a>) -> AppendKvForward<'a> {
        AppendKvForward { op: self, cache }
    }

    /// For backends: what a slot past the cache raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("slots", "slots below the cache's blocks times its block size")
    }
}

impl AppendKvForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let (AppendKv { k, v, slots }, [_, _, kv_heads, dim]) = (call.op, call.cache.shape(CHECK)?);
        let tokens = k.shape().first().copied().unwrap_or(1);
        CHECK.floats("k", k, &[tokens, kv_heads, dim])?;
        CHECK.exactly("v", v, k.dtype(), k.shape())?;
        CHECK.index("slots", slots)?;
        CHECK.shape("slots", slots, &[tokens])?;
        let stream = &call.begin(CHECK.0, stream)?;
        if tokens == 0 {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::append_kv)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for AppendKvForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("k", &mut self.op.k, Need::Rows)?;
        visit.input("v", &mut self.op.v, Need::Rows)?;
        visit.input("slots", &mut self.op.slots, Need::Contiguous)?;
        self.cache.operands(visit)
    }
}
