use crate::backend::Fault;
use crate::ops::prelude::*;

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
#[op("append_kv")]
pub struct AppendKv<'a> {
    #[input([tokens?, kv_heads, dim])]
    k: View<'a>,
    #[input([tokens?, kv_heads, dim], dtype = k)]
    v: View<'a>,
    #[input([tokens?], dtype = index, Contiguous)]
    slots: View<'a>,
}

/// The caches that an op writes to. Only the named slots change.
#[op(rules)]
pub struct KvCacheMut<'a> {
    #[updated([blocks?, block_size, kv_heads, dim], dtype = float | f8e4m3)]
    k_cache: ViewMut<'a>,
    #[updated([blocks?, block_size, kv_heads, dim], dtype = k_cache)]
    v_cache: ViewMut<'a>,
    /// Each head's keys are stored divided by this, to bring them into FP8's range. 1 if absent.
    #[input([kv_heads], dtype = f32, Contiguous)]
    k_scale: Option<View<'a>>,
    /// The same for values.
    #[input([kv_heads], dtype = f32, Contiguous)]
    v_scale: Option<View<'a>>,
}

#[forward(kernel = append_kv, own_output_shape)]
pub struct AppendKvForward<'a> {
    op: AppendKv<'a>,
    /// Where the tokens go.
    #[flatten]
    cache: KvCacheMut<'a>,
}

/// Kernels for [`AppendKv`]. There is at least one token. Heads are dense rows, and slots and scales are contiguous. A
/// slot past the cache raises [`AppendKv::fault`].
pub trait AppendKvKernels {
    /// Sets the named slots.
    fn forward(&self, stream: &Stream, call: Checked<AppendKvForward<'_>>) -> Result<()>;
}

impl KvCacheMut<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        sizes.check().fits_i32("k_cache", sizes.size("block_size"), "tokens in a block")
    }
}

impl AppendKv<'_> {
    /// For backends: what a slot past the cache raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("slots", "slots below the cache's blocks times its block size")
    }
}
