use crate::ops::prelude::*;

/// The units that a thread moves, for one search among the offsets.
const HELD: usize = 4;

impl PackSequenceKernels for Wgpu {
    fn run(&self, stream: &Stream, call: Checked<PackSequence<'_>>) -> Result<()> {
        let (x, y) = (call.x, call.y.view());
        let (length, tokens) = if call.unpacks { (y.shape()[1], x.shape()[0]) } else { (x.shape()[1], y.shape()[0]) };
        let sequences = Sequences::checked(self, stream, call.cu_seqlens, tokens, length, PackSequence::fault(stream))?;
        let ((rows, width), [from, to]) = (rows_and_width(y), [x, y].map(Operand::from));
        let unit = from.widest_unit(width).min(to.widest_unit(width));
        let width = width * y.dtype().size() / unit;
        let [from, to] = [from, to].map(|x| x.in_units(unit).aligned_if(x.is_aligned && unit == 4 && width % 4 == 0));
        let launch =
            sequences.describe(self.kernel("basic/pack_sequence", "move_tokens")).reads("x", from).writes("y", to);
        let launch = launch.in_packs(&["x", "y"]).constant("HELD", HELD);
        let sharers = width.div_ceil(HELD * if launch.is_wide() { 4 } else { 1 });
        (launch.flag("pads_left", call.padding_side == PaddingSide::Left).flag("unpacks", call.unpacks))
            .count("width", width)
            .count("sharers", sharers)
            .run_items(rows * sharers)
    }
}
