use super::prelude::*;

impl PackSequenceKernels for Wgpu {
    fn run(&self, stream: &Stream, call: Checked<PackSequence<'_>>) -> Result<()> {
        let (x, y) = (call.x, call.y.view());
        let (length, tokens) = if call.unpacks { (y.shape()[1], x.shape()[0]) } else { (x.shape()[1], y.shape()[0]) };
        let sequences = Sequences::checked(self, stream, call.cu_seqlens, tokens, length, PackSequence::fault(stream))?;
        let ((rows, width), [from, to]) = (rows_and_width(y), [x, y].map(Operand::from));
        let unit = from.widest_unit(width).min(to.widest_unit(width));
        let width = width * y.dtype().size() / unit;
        (sequences.describe(self.kernel("pack_sequence", "move_tokens")).reads("x", from.in_units(unit)))
            .writes("y", to.in_units(unit))
            .flag("pads_left", call.padding_side == PaddingSide::Left)
            .flag("unpacks", call.unpacks)
            .count("width", width)
            .run_items(rows * width)
    }
}
