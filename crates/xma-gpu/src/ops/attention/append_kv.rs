use crate::ops::prelude::*;

/// Mirrors `TokenHeads` in kv_cache.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct TokenHeads {
    address: u64,
    strides: [usize; 2],
}

impl TokenHeads {
    pub fn of(view: View<'_>) -> Self {
        Self { address: view.address(), strides: [0, 1].map(|axis| view.strides()[axis]) }
    }
}

/// Mirrors `Cache` in kv_cache.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Cache {
    address: u64,
    strides: [usize; 3],
    scales: u64,
}

impl Cache {
    pub fn of(view: View<'_>, scales: Option<View<'_>>) -> Self {
        Self { address: view.address(), strides: [0, 1, 2].map(|axis| view.strides()[axis]), scales: scales.pointer() }
    }
}

/// Mirrors `Slots` in kv_cache.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Slots {
    caches: [Cache; 2],
    slots: Indices,
    fault: FaultArgument,
    block_size: usize,
    capacity: usize,
    heads: usize,
    dim: usize,
}

impl Slots {
    pub fn new(gpu: &Gpu, stream: &Stream, slots: View<'_>, cache: &KvCacheMut<'_>) -> Self {
        let shape = cache.k_cache.shape();
        Self {
            caches: [Cache::of(cache.k_cache.view(), cache.k_scale), Cache::of(cache.v_cache.view(), cache.v_scale)],
            slots: Indices::of(&slots),
            fault: gpu.driver.faults().argument(AppendKv::fault(stream)),
            block_size: shape[1],
            capacity: shape[0] * shape[1],
            heads: shape[2],
            dim: shape[3],
        }
    }
}

/// Elements that a thread of the decoding kernels takes at once.
pub(crate) const PACK: usize = 8;

/// Whether each view's rows are made of whole, aligned packs.
pub(crate) fn have_whole_packs<'a>(views: impl IntoIterator<Item = View<'a>>, pack: usize) -> bool {
    views.into_iter().all(|view| {
        let last = view.shape().len() - 1;
        let strides = (0..last).filter(|&axis| view.shape()[axis] > 1).map(|axis| view.strides()[axis]);
        view.address().is_multiple_of(16)
            && strides.chain([view.shape()[last]]).all(|length| length.is_multiple_of(pack))
    })
}

#[repr(C)]
struct Arguments {
    to: Slots,
    x: [TokenHeads; 2],
    tokens: usize,
}

impl AppendKvKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<AppendKvForward<'_>>) -> Result<()> {
        let (AppendKv { k, v, slots, .. }, cache) = (call.op, &call.cache);
        let regular = have_whole_packs([k, v, cache.k_cache.view(), cache.v_cache.view()], PACK);
        let kernel = kernel!("attention/append_kv.cu", "append_kv", PACK, k.dtype(), cache.k_cache.dtype());
        self.launch_packs(
            kernel.with_regular(regular).overlapping(),
            Extent { rows: 2 * slots.len() * k.shape()[1], width: k.shape()[2] },
            PACK,
            &Arguments {
                to: Slots::new(self, stream, slots, cache),
                x: [k, v].map(TokenHeads::of),
                tokens: slots.len(),
            },
        )
    }
}
