use crate::backend::Fault;
use crate::ops::prelude::*;

choices! {
    /// Where a sequence that is shorter than its row of the batch has its padding.
    PaddingSide("padding_side") {
        /// Before the tokens.
        Left = "left",
        /// After the tokens.
        Right = "right",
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

/// The one direction of [`PackSequence`].
#[op("pack_sequence")]
pub struct Pack<'a> {
    #[input([batch?, length?, ..token], dtype = any, RowsFrom(2))]
    x: View<'a>,
    #[input([batch + 1], dtype = index, Contiguous)]
    cu_seqlens: View<'a>,
    padding_side: PaddingSide,
    #[output([tokens?, ..token], dtype = x, RowsFrom(1))]
    y: ViewMut<'a>,
}

/// The other.
#[op("unpack_sequence")]
pub struct Unpack<'a> {
    #[input([tokens?, ..token], dtype = any, RowsFrom(1))]
    x: View<'a>,
    #[input([batch + 1], dtype = index, Contiguous)]
    cu_seqlens: View<'a>,
    padding_side: PaddingSide,
    #[output([batch?, length?, ..token], dtype = x, RowsFrom(2))]
    y: ViewMut<'a>,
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

    /// Says where the padding is.
    pub fn padding_side(self, padding_side: PaddingSide) -> Self {
        Self { padding_side, ..self }
    }

    /// For backends: what bad offsets raise.
    pub fn fault(stream: &Stream) -> Fault {
        let expected = "offsets that start at 0, never fall, rise by at most the padded length, and do not pass the \
                        number of tokens";
        stream.fault("cu_seqlens", expected)
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let Self { x, y, cu_seqlens, padding_side, unpacks } = self;
        match unpacks {
            true => Unpack::new(x, cu_seqlens, padding_side, y).run(stream),
            false => Pack::new(x, cu_seqlens, padding_side, y).run(stream),
        }
    }

    /// Calls the kernel, with one axis for all that a token has.
    fn queue(self, stream: &Stream) -> Result<()> {
        let x = merged_from(self.x.shape(), 2 - usize::from(self.unpacks));
        let y = merged_from(self.y.shape(), 1 + usize::from(self.unpacks));
        let call = PackSequence { x: self.x.reshape(&x)?, y: self.y.reshape(&y)?, ..self };
        stream.kernels(Backend::pack_sequence)?.run(stream, Checked(call))
    }
}

/// `shape`, with the axes from `first` on as one.
pub(crate) fn merged_from(shape: &[usize], first: usize) -> Vec<usize> {
    [&shape[..first], &[shape[first..].iter().product()]].concat()
}

impl Pack<'_> {
    fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(Pack { x, cu_seqlens, padding_side, y })| {
            PackSequence::pack(x, cu_seqlens, y).padding_side(padding_side).queue(stream)
        })
    }
}

impl Unpack<'_> {
    fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(Unpack { x, cu_seqlens, padding_side, y })| {
            PackSequence::unpack(x, cu_seqlens, y).padding_side(padding_side).queue(stream)
        })
    }
}
