use crate::ops::prelude::*;

use_kernel!("attention/kv_cache.cuh": TokenHeads, Cache, Slots);
use_kernel!("attention/append_kv.cu": AppendArguments);

impl TokenHeads {
    pub fn of(view: View<'_>) -> Self {
        Self { address: view.address(), token_stride: view.strides()[0], head_stride: view.strides()[1] }
    }
}

impl Cache {
    pub fn of(view: View<'_>, scales: Option<View<'_>>) -> Self {
        let [block_stride, place_stride, head_stride] = [0, 1, 2].map(|axis| view.strides()[axis]);
        Self { address: view.address(), block_stride, place_stride, head_stride, scales: scales.pointer() }
    }
}

impl Slots {
    pub fn new(gpu: &Gpu, stream: &Stream, slots: View<'_>, cache: &KvCacheMut<'_>) -> Self {
        let shape = cache.k_cache.shape();
        Self {
            caches: [Cache::of(cache.k_cache.view(), cache.k_scale), Cache::of(cache.v_cache.view(), cache.v_scale)],
            slots: Indices::of(&slots),
            fault: gpu.fault_flag(AppendKv::fault(stream)),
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
pub fn have_whole_packs<'a>(views: impl IntoIterator<Item = View<'a>>, pack: usize) -> bool {
    views.into_iter().all(|view| {
        let last = view.shape().len() - 1;
        let strides = (0..last).filter(|&axis| view.shape()[axis] > 1).map(|axis| view.strides()[axis]);
        view.address().is_multiple_of(16)
            && strides.chain([view.shape()[last]]).all(|length| length.is_multiple_of(pack))
    })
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
            &AppendArguments {
                to: Slots::new(self, stream, slots, cache),
                x: [k, v].map(TokenHeads::of),
                tokens: slots.len(),
            },
        )
    }
}
