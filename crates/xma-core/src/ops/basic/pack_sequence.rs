use std::str::FromStr;

use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

/// Where a sequence that is shorter than its row of the batch has its padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PaddingSide {
    /// Before the tokens.
    Left,
    /// After the tokens.
    Right,
}

impl PaddingSide {
    /// The name that [`str::parse`] takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Left => "left",
            Self::Right => "right",
        }
    }
}

impl FromStr for PaddingSide {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::check::by_name("padding_side", name, &[Self::Left, Self::Right], Self::name)
    }
}

/// Moves the tokens of a padded batch `[batch, length, ...]` end to end into `[tokens, ...]`, or back, for any dtype.
///
/// Padding, and rows past the last offset, are set to zero. Each direction is the other's backward pass. Bad offsets
/// give zeros throughout, and are reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let padded = Tensor::from_slice(&stream, &[2, 2], &[0.0f32, 1.0, 2.0, 3.0])?;
/// let cu_seqlens = Tensor::from_slice(&stream, &[3], &[0, 1, 3])?;
/// let packed = xma::pack_sequence(&stream, padded.view(), cu_seqlens.view(), 3, PaddingSide::Left)?;
/// assert_eq!(packed.to_f32_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct PackSequence<'a> {
    /// The source.
    pub x: View<'a>,
    /// The destination, of the same dtype.
    pub y: ViewMut<'a>,
    /// i32 or i64 `[batch + 1]`: where each sequence starts among the packed tokens, and where the last ends.
    pub cu_seqlens: View<'a>,
    /// [`PaddingSide::Left`] by default.
    pub padding_side: PaddingSide,
    /// Whether `x` is the packed tensor, not `y`.
    pub unpacks: bool,
}

/// Kernels for [`PackSequence`].
pub trait PackSequenceKernels {
    /// The padded tensor is `[batch, length, width]` and the packed one `[tokens, width]`. Neither is empty, and their
    /// last axes are dense. `cu_seqlens` is contiguous, and bad offsets raise [`PackSequence::fault`].
    fn run(&self, stream: &Stream, call: Checked<PackSequence<'_>>) -> Result<()>;
}

impl<'a> PackSequence<'a> {
    /// Packs `padded` into `packed`.
    pub fn pack(padded: View<'a>, cu_seqlens: View<'a>, packed: ViewMut<'a>) -> Self {
        Self { x: padded, y: packed, cu_seqlens, padding_side: PaddingSide::Left, unpacks: false }
    }

    /// Unpacks `packed` into `padded`.
    pub fn unpack(packed: View<'a>, cu_seqlens: View<'a>, padded: ViewMut<'a>) -> Self {
        Self { unpacks: true, ..Self::pack(packed, cu_seqlens, padded) }
    }

    setters! {
        /// Says where the padding is.
        padding_side: PaddingSide;
    }

    /// For backends: what bad offsets raise.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("cu_seqlens", "offsets that start at 0, never fall, rise by at most the padded length, and do not pass the number of tokens")
    }

    /// The shapes of `x` and `y` with one axis for all that a token has.
    fn flat_shapes(&self) -> [Vec<usize>; 2] {
        let flat = |shape: &[usize], leading: usize| {
            crate::ops::with_width(&shape[..leading], shape[leading..].iter().product())
        };
        [flat(self.x.shape(), 2 - usize::from(self.unpacks)), flat(self.y.shape(), 1 + usize::from(self.unpacks))]
    }

    fn validate(&self, check: Check) -> Result<()> {
        check.dtype("y", &self.y, self.x.dtype())?;
        check.index("cu_seqlens", self.cu_seqlens)?;
        let mut both = [("x", self.x.shape()), ("y", self.y.shape())];
        both.rotate_left(self.unpacks.into());
        let [(padded_name, padded), (packed_name, packed)] = both;
        let [batch, _, token @ ..] = padded else {
            return Err(check.wrong_shape(padded_name, padded, "[batch, length, ...]"));
        };
        if packed.get(1..) != Some(token) {
            return Err(check.wrong_shape(packed_name, packed, format!("[tokens] followed by {token:?}")));
        }
        check.shape("cu_seqlens", self.cu_seqlens, &[batch + 1])
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, check) =
            (StandIns::default(), Check(if self.unpacks { "unpack_sequence" } else { "pack_sequence" }));
        let mut call = self;
        call.validate(check)?;
        let stream = &call.begin(check.0, stream)?;
        if call.x.is_empty() || call.y.is_empty() {
            return write_empty_sum(stream, Some(call.y), Write::Set);
        }
        let kernels = stream.kernels(Backend::pack_sequence)?;
        call.dispatch(stream, &stand_ins, |Checked(call)| {
            let [x, y] = call.flat_shapes();
            kernels.run(stream, Checked(PackSequence { x: call.x.reshape(&x)?, y: call.y.reshape(&y)?, ..call }))
        })
    }
}

impl<'a> Call<'a> for PackSequence<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let need = |view: View<'_>, flat: &[usize]| {
            if view.reshape(flat).is_ok_and(|view| view.rows().is_some()) { Need::Any } else { Need::Contiguous }
        };
        let [x, y] = self.flat_shapes();
        let (x, y) = (need(self.x, &x), need(self.y.view(), &y));
        visit.input("x", &mut self.x, x)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)?;
        visit.output("y", &mut self.y, y)
    }
}
