use crate::kernel::Parameter;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences};

use_kernel!("basic/pack_sequence.cu": PackArguments);

/// Packs of 16 bytes that a thread loads at once.
const AT_ONCE: usize = 4;

impl PackSequenceKernels for Gpu {
    fn run(&self, stream: &Stream, call: Checked<PackSequence<'_>>) -> Result<()> {
        let y = call.y.view();
        let (padded, packed) = if call.unpacks { (y, call.x) } else { (call.x, y) };
        let (length, tokens) = (padded.shape()[1], packed.shape()[0]);
        let sequences =
            CheckedSequences::checked(self, stream, call.cu_seqlens, tokens, length, PackSequence::fault(stream))?;

        // The elements are moved as the widest words that every row is made of.
        let addresses = [padded.address(), packed.address()];
        let lengths = [padded.strides()[0], padded.strides()[1], packed.strides()[0], packed.shape()[1]]
            .map(|length| length * y.dtype().size());
        let alignment = 1
            << lengths
                .iter()
                .fold(addresses[0] | addresses[1] | 16, |all, &length| all | length as u64)
                .trailing_zeros();
        let word: usize = alignment.min(4);
        let [batch_stride, padded_stride, packed_stride, width] = lengths.map(|bytes| bytes / word);
        let lanes = (width * word).div_ceil(AT_ONCE * 16).next_power_of_two().clamp(8, Kernel::THREADS);
        let kernel = kernel!("basic/pack_sequence.cu", "pack_sequence", lanes, AT_ONCE, Parameter::Bits(word as u8));
        let arguments = PackArguments {
            sequences: sequences.argument(),
            padded: padded.address(),
            packed: packed.address(),
            batch_stride,
            padded_stride,
            packed_stride,
            y: Extent { rows: y.len() / packed.shape()[1], width },
            pads_left: (call.padding_side == PaddingSide::Left).into(),
            unpacks: call.unpacks.into(),
        };
        self.launch(
            kernel.with_regular(alignment == 16).with_resident_blocks(4),
            arguments.y.rows.div_ceil(Kernel::THREADS / lanes),
            &arguments,
        )
    }
}
