//! Sweeps over rows of logits, which softmax and cross entropy share. Mirrors prelude/logits.wgsl.

use std::f32::consts::LOG2_E;

use xma_core::{DType, Result, Stream, Tensor, View};

use crate::backend::Wgpu;
use crate::launch::{Launch, THREADS, rows_and_width};
use crate::operand::Operand;
use crate::rows::RowSweep;

/// What a thread fetches of a tensor in one chunk.
const CHUNK_BYTES: usize = 64;
/// A narrower row gains too little from whole packs to pay for its edges.
const LEAST_WITH_EDGES: usize = 512;
const MOST_THREADS: usize = 1024;
const PACK: usize = 8;

/// Declares what `unscaled_logit` and `logit_term` read.
pub(crate) fn with_scaling(launch: Launch<'_>, multiplier: f32, softcap: Option<f32>) -> Launch<'_> {
    // Only a positive scale can wait until the largest logit has been subtracted.
    let scale = if softcap.is_some() || multiplier == 0.0 { 1.0 } else { multiplier.abs() };
    let gain = multiplier / softcap.unwrap_or(scale);
    (launch.float("scale", scale).float("binary_scale", (scale * LOG2_E).min(f32::MAX)).float("gain", gain))
        .float("softcap", softcap.unwrap_or(0.0))
        .constant("CAPPED", softcap.is_some().into())
        .constant("GAINED", (softcap.is_some() || gain != 1.0).into())
}

/// Small workgroups share a processor, so that one loads while another sums. But a large one may hold the whole row, or
/// else keep the rows that are under way few enough to stay cached.
fn threads_to_read_twice(row_bytes: usize) -> usize {
    let whole = MOST_THREADS * CHUNK_BYTES;
    if row_bytes > whole && row_bytes <= 2 * whole { MOST_THREADS / 2 } else { MOST_THREADS }
}

/// Whether each element of one is as far from the start of a pack as that of the other.
fn are_in_step(first: View<'_>, second: View<'_>) -> bool {
    let mut axes = first.shape().iter().zip(first.strides().iter().zip(second.strides()));
    first.offset() % PACK == second.offset() % PACK && axes.all(|(&size, (a, b))| size == 1 || a % PACK == b % PACK)
}

/// The logits `x`, and the name and view of a result of their shape.
pub(crate) struct Logits<'a> {
    pub x: View<'a>,
    pub result: Option<(&'static str, View<'a>)>,
    pub is_read_twice: bool,
}

impl Logits<'_> {
    /// Gives the launch those tensors, and runs it.
    pub fn sweep(&self, gpu: &Wgpu, stream: &Stream, launch: Launch<'_>) -> Result<()> {
        let (x, y) = (self.x, self.result.map_or(self.x, |(_, y)| y));
        let (rows, classes) = rows_and_width(x);
        let has_edges = classes >= LEAST_WITH_EDGES && !Operand::from(y).is_aligned;
        // The same for every row, whatever its head.
        let width = if has_edges { (classes - (PACK - 1)) / PACK * PACK } else { classes };
        let has_results = has_edges && self.result.is_some();
        let edges = has_results.then(|| Tensor::empty(stream, DType::F32, &[rows, classes - width])).transpose()?;
        let edges = edges.as_ref().map(Tensor::view);
        let with_edges = |launch| -> Launch<'_> {
            let launch = Launch::constant(launch, "HAS_EDGES", has_edges.into());
            launch.count("phase", y.offset() % PACK).count("edge_count", classes - width)
        };
        let body = |view| {
            let whole = Operand::from(view);
            whole.aligned_if(if has_edges { are_in_step(view, y) } else { whole.is_aligned })
        };

        let mut launch = with_edges(launch.reads("x", body(x)).count("classes", classes));
        if let Some((name, y)) = self.result {
            launch = launch.writes(name, body(y)).writes("edges", edges);
        }
        let launch = launch.in_packs(&["x", "y", "dx"]);
        // Narrow packs need more registers than the threads of a large workgroup have.
        let is_large = self.is_read_twice && launch.is_wide();
        let most_threads = if is_large { threads_to_read_twice(width * x.dtype().size()) } else { THREADS };
        let held = CHUNK_BYTES / (launch.pack() * x.dtype().size());
        RowSweep::new(&launch, x.narrow(x.shape().len() - 1, 0, width)?, held, most_threads).run(launch, 1)?;

        let Some(edges) = edges else { return Ok(()) };
        let launch = with_edges(gpu.kernel("norm/softmax", "store_edges").reads("edges", edges).writes("y", y));
        launch.count("width", width).run_items(edges.len())
    }
}
