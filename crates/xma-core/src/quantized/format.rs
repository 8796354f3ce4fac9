//! What the codes and scales of a quantised weight mean, and where a tile keeps them.

use crate::Result;
use crate::check::Check;
use crate::signature::choices;

/// The columns of a block. A row is whole blocks.
pub const BLOCK: usize = 32;
/// The rows that are stored together.
pub const TILE: usize = 16;

choices! {
    /// How a weight follows from its `code`, the scales of its block of 32 columns, and those of its group.
    #[non_exhaustive]
    WeightFormat("format") {
        /// `(code − 8) · block`, with an f16 for the block.
        Q4_0 = "q4_0",
        /// `(code − 16) · block`.
        Q5_0 = "q5_0",
        /// `(code − 128) · block`.
        Q8_0 = "q8_0",
        /// `group[0] · block[0] · code − group[1] · block[1]`, with two f16 for the group and two u8 for the block.
        Q4K = "q4_k",
        /// The same with codes of 5 bits.
        Q5K = "q5_k",
        /// `group · block[half] · (code − 32)`, with an f32 for the group and an i8 for each half of the block.
        Q6K = "q6_k",
        /// `(code − zero) · group`, with an f32 and a zero point for the group.
        Int4 = "int4",
        /// The same with codes of 8 bits.
        Int8 = "int8",
        /// `E4M3(code) · group`, with an f32 for the group.
        Fp8 = "fp8",
        /// `E2M1(code) · 2^(block − 127)`, with a u8 for the block. 255 is NaN.
        Mxfp4 = "mxfp4",
        /// `E2M1(code) · block[half] · group`, with an E4M3 for each half of the block and an f32 for the group.
        Nvfp4 = "nvfp4",
    }
}

impl WeightFormat {
    /// The bits of a code.
    pub const fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4K | Self::Int4 | Self::Mxfp4 | Self::Nvfp4 => 4,
            Self::Q5_0 | Self::Q5K => 5,
            Self::Q6K => 6,
            Self::Q8_0 | Self::Int8 | Self::Fp8 => 8,
        }
    }

    /// The bytes of a block's scales.
    pub const fn block_scale_bytes(self) -> usize {
        match self {
            Self::Int4 | Self::Int8 | Self::Fp8 => 0,
            Self::Mxfp4 => 1,
            _ => 2,
        }
    }

    /// Whether groups have scales.
    pub const fn has_groups(self) -> bool {
        !matches!(self, Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Mxfp4)
    }

    /// Whether groups have zero points.
    pub const fn has_zeros(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }
}

/// A format, and the size of its groups. Rows that agree in both can be one weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization {
    /// What the codes and scales mean.
    pub format: WeightFormat,
    /// The columns of a group: whole blocks. A row's last group may be shorter. Formats without groups ignore it.
    pub group: usize,
}

/// Where the parts of a tile start, in bytes. Each is `[blocks or groups, rows]`, and the codes come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TileLayout {
    /// The blocks of a row.
    pub blocks: usize,
    /// The groups of a row, if they have scales.
    pub groups: usize,
    /// Of 0 to 2 bytes each.
    pub block_scales: usize,
    /// Of 4 bytes each.
    pub group_scales: usize,
    /// Of a byte each.
    pub zeros: usize,
    /// The tile's size.
    pub bytes: usize,
}

impl Quantization {
    /// Kernels count a tile's bytes in 32 bits.
    const MOST_INPUTS: usize = 1 << 24;

    /// The layout of a tile whose rows have `inputs` columns, which must be whole blocks.
    pub fn tile_layout(self, inputs: usize) -> Result<TileLayout> {
        self.tile_layout_for("quantize", inputs)
    }

    pub(crate) fn tile_layout_for(self, op: &'static str, inputs: usize) -> Result<TileLayout> {
        let Self { format, group } = self;
        for (name, columns) in [("inputs", inputs), ("group", group)] {
            let is_valid = columns.is_multiple_of(BLOCK) && (1..=Self::MOST_INPUTS).contains(&columns);
            Check(op).value(name, columns, is_valid, "a multiple of 32, from 32 to 2^24")?;
        }
        let blocks = inputs / BLOCK;
        let groups = if format.has_groups() { inputs.div_ceil(group) } else { 0 };
        let block_scales = TILE * blocks * 4 * format.bits();
        let group_scales = block_scales + TILE * blocks * format.block_scale_bytes();
        let zeros = group_scales + TILE * groups * 4;
        // Whole lines of a GPU's cache. The zeros are rounded apart, so that int8's tiles cannot pass for FP8's.
        let zero_bytes = if format.has_zeros() { TILE * groups } else { 0 };
        let bytes = zeros.next_multiple_of(128) + zero_bytes.next_multiple_of(128);
        Ok(TileLayout { blocks, groups, block_scales, group_scales, zeros, bytes })
    }
}
