use crate::ops::prelude::*;

/// Mirrors `Rotary` in rotary.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct RotaryArgument {
    positions: Indices,
    frequencies: u64,
    ratio: f64,
    turns: f64,
    pairs: usize,
}

impl RotaryArgument {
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

#[repr(C)]
struct Arguments {
    rotary: RotaryArgument,
    rows: [Rows; 2],
    head_strides: [usize; 2],
    tokens: usize,
    heads: usize,
    dim: usize,
    heads_each: usize,
}

fn turn(gpu: &Gpu, rotary: Rotary<'_>, direction: f64, x: View<'_>, y: View<'_>) -> Result<()> {
    let axis = x.shape().len() - 2;
    let (tokens, heads, dim) = (rotary.positions.len(), x.shape()[axis], x.shape()[axis + 1]);
    let (firsts, head_strides) = ([x.select(axis, 0)?, y.select(axis, 0)?], [x, y].map(|view| view.strides()[axis]));
    let (pack, pairs) = (pack_of(&[&x, &y]), rotary.pairs(dim));
    let regular = is_regular(&[&firsts[0], &firsts[1]], pack)
        && head_strides.iter().chain([&pairs]).all(|length| length.is_multiple_of(pack));
    let packs = pairs.div_ceil(pack) + (dim - 2 * pairs).div_ceil(pack);
    // Heads share the work of the angles, once there are enough to fill the device.
    let heads_each = (tokens * heads * packs / (gpu.limits.processors * 1024)).clamp(1, 8);
    let (argument, rows) = (RotaryArgument::new(rotary, dim, direction), firsts.map(|view| Rows::of(&view)));
    gpu.launch(
        kernel!("attention/rope.cu", "rope", pack, rotary.interleaved, x.dtype(), y.dtype()).with_regular(regular),
        (tokens * heads.div_ceil(heads_each) * packs).div_ceil(Kernel::THREADS),
        &Arguments { rotary: argument, rows, head_strides, tokens, heads, dim, heads_each },
    )
}

impl RopeKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<RopeForward<'_>>) -> Result<()> {
        turn(self, call.op.rotary, 1.0, call.op.x, call.y.view())
    }

    fn backward(&self, _: &Stream, call: Checked<RopeBackward<'_>>) -> Result<()> {
        turn(self, call.op.rotary, -1.0, call.dy, call.dx.view())
    }
}
