use crate::ops::prelude::*;

use_kernel!("attention/rotary.cuh": RotaryAngles);
use_kernel!("attention/rope.cu": RopeArguments);

impl RotaryAngles {
    pub fn new(rotary: Rotary<'_>, dim: usize, direction: f64) -> Self {
        Self {
            positions: Indices::of(&rotary.positions),
            frequencies: rotary.frequencies.pointer(),
            ratio: rotary.ratio(dim),
            turns: direction / std::f64::consts::TAU,
            pairs: rotary.pairs(dim),
        }
    }
}

fn rotate(gpu: &Gpu, rotary: Rotary<'_>, direction: f64, x: View<'_>, y: View<'_>) -> Result<()> {
    let axis = x.shape().len() - 2;
    let (tokens, heads, dim) = (rotary.positions.len(), x.shape()[axis], x.shape()[axis + 1]);
    let (firsts, head_strides) = ([x.select(axis, 0)?, y.select(axis, 0)?], [x, y].map(|view| view.strides()[axis]));
    let (pack, pairs) = (pack_of(&[&x, &y]), rotary.pairs(dim));
    let regular = is_regular(&[&firsts[0], &firsts[1]], pack)
        && head_strides.iter().chain([&pairs]).all(|length| length.is_multiple_of(pack));
    let packs = pairs.div_ceil(pack) + (dim - 2 * pairs).div_ceil(pack);
    // Heads share the work of the angles, once there are enough to fill the device.
    let heads_each = (tokens * heads * packs / (gpu.limits.processors * 1024)).clamp(1, 8);
    let kernel = kernel!("attention/rope.cu", "rope", pack, rotary.interleaved, x.dtype(), y.dtype());
    let arguments = RopeArguments {
        rotary: RotaryAngles::new(rotary, dim, direction),
        x: Rows::of(&firsts[0]),
        y: Rows::of(&firsts[1]),
        x_head: head_strides[0],
        y_head: head_strides[1],
        tokens,
        heads,
        dim,
        heads_each,
    };
    let threads = tokens * heads.div_ceil(heads_each) * packs;
    gpu.launch(kernel.with_regular(regular), threads.div_ceil(Kernel::THREADS), &arguments)
}

impl RopeKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<RopeForward<'_>>) -> Result<()> {
        rotate(self, call.op.rotary, 1.0, call.op.x, call.y.view())
    }

    fn backward(&self, _: &Stream, call: Checked<RopeBackward<'_>>) -> Result<()> {
        rotate(self, call.op.rotary, -1.0, call.dy, call.dx.view())
    }
}
