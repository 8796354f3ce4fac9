//! What M2RNN, RNN and GRU share: rows of a state times square weights. Mirrors prelude/bands.wgsl.

use crate::ops::prelude::*;

#[derive(Clone, Copy)]
pub(crate) struct Bands {
    pub rows: usize,
    /// The fours of columns in a row.
    pub quads: usize,
    matrices: usize,
    /// The threads that share each four columns.
    pub slices: usize,
}

impl Bands {
    /// For a state of `rows` rows of `size`, which is at most `widest`.
    pub fn new(stream: &Stream, rows: usize, size: usize, widest: usize, matrices: usize) -> Result<Self> {
        if size > widest {
            return Err(stream.unsupported(format_args!("a weight of size {size}; the most is {widest}")));
        }
        let quads = size.div_ceil(4);
        Ok(Self { rows: rows.next_power_of_two().min(THREADS / quads), quads, matrices, slices: 1 })
    }

    /// For a state of one row. Up to a size of 64, `held` of each weight and its transpose stay in registers.
    pub fn of_one_row(stream: &Stream, size: usize, matrices: usize, held: usize) -> Result<Self> {
        if size > 64 {
            return Self::new(stream, 1, size, 4 * THREADS, matrices);
        }
        let quads = size.div_ceil(4).next_power_of_two().max(2);
        // Every slice works out the gates, so a GRU has as few as its registers allow.
        let slices = quads.min(if matrices > 1 && held == 1 { 4 } else { 8 });
        Ok(Self { rows: 1, quads, matrices, slices })
    }

    /// For a kernel that pads its rows to `size` and shares out its own work.
    pub fn of_one_weight(rows: usize, size: usize) -> Self {
        Self { rows, quads: size / 4, matrices: 1, slices: 1 }
    }

    pub fn threads(&self) -> usize {
        self.rows * self.quads * self.slices
    }

    pub fn weights_shape(&self, heads: usize) -> [usize; 5] {
        [heads, self.matrices, 2, 4 * self.quads, 4 * self.quads]
    }

    /// Gives every head its own padded copy of each weight, and of its transpose.
    pub fn lay_out(&self, gpu: &Wgpu, given: &[View<'_>], weights: View<'_>) -> Result<()> {
        let (heads, size) = (weights.shape()[0], given[0].shape()[1]);
        if size < 4 * self.quads {
            gpu.zero(weights)?;
        }
        for (matrix, weight) in given.iter().enumerate() {
            let shape = [weight.shape()[0], heads / weight.shape()[0], size, size];
            let weight = weight.reshape(&[shape[0], 1, size, size])?.broadcast_to(&shape)?;
            let both = weights.select(1, matrix)?.narrow(2, 0, size)?.narrow(3, 0, size)?;
            gpu.assign(weight, both.select(1, 0)?.reshape(&shape)?)?;
            gpu.assign(weight.transpose(2, 3)?, both.select(1, 1)?.reshape(&shape)?)?;
        }
        Ok(())
    }

    pub fn describe<'a>(&self, gpu: &Wgpu, launch: Launch<'a>, weights: View<'a>) -> Launch<'a> {
        // A kernel has up to three copies of the band, and an unused array, beside the weights.
        let bytes = 16 * (3 * self.threads() + 1) + 4 * self.weights_shape(1).iter().product::<usize>();
        let fits = self.slices == 1 && bytes <= gpu.device.workgroup_bytes();
        (launch.threads(self.threads()).constant("ROWS", self.rows).constant("QUADS", self.quads))
            .constant("MATRICES", self.matrices)
            .constant("SLICES", self.slices)
            .constant("TERMS", if self.slices > 1 { 4 * self.quads / self.slices } else { 0 })
            .constant("CACHED", fits.into())
            .reads("weights", weights)
            .count("heads", weights.shape()[0])
    }
}

/// What `clamp_magnitude` is given.
pub(crate) fn gradient_limit(clipping: Option<f32>) -> f32 {
    clipping.map_or(f32::INFINITY, f32::abs)
}
