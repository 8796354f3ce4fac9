//! A decoder's tensors. All that changes from step to step is in them, so one graph serves every step of a batch size.

use xma::{DType, GraphState, Tensor, View};

use super::{DecoderOptions, Sampling};
use crate::Llama;
use crate::architectures::llama::Tokens;

/// One step's indices on the host.
#[derive(Default)]
pub(super) struct Inputs {
    pub ids: Vec<i64>,
    pub positions: Vec<i64>,
    pub slots: Vec<i64>,
    /// For each sequence.
    pub lengths: Vec<i64>,
    pub offsets: Vec<i64>,
    /// For each token that gets a successor.
    pub last_tokens: Vec<i64>,
    pub draws: Vec<i64>,
}

pub(super) struct Buffers {
    /// `[5, sequences]`: the ids, positions, slots, lengths and draws of a step of decoding, so that one copy sets all.
    inputs: Tensor,
    table: Tensor,
    /// What `table` starts with. It changes only when a sequence gains a block, comes or goes.
    table_on_host: Vec<i32>,
    caches: Vec<Tensor>,
    pub logits: Tensor,
    pub chosen: Tensor,
}

impl GraphState for Buffers {
    fn tensors(&self) -> Vec<&Tensor> {
        [&self.inputs, &self.table, &self.logits, &self.chosen].into_iter().chain(&self.caches).collect()
    }
}

impl Buffers {
    pub fn new(model: &Llama, options: &DecoderOptions, blocks: usize) -> xma::Result<Self> {
        let (stream, config, sequences) = (model.stream(), model.config(), options.sequences);
        let (dtype, shape) =
            (options.cache_dtype.unwrap_or(model.activations()), model.cache_shape(blocks, options.block_size));
        Ok(Self {
            inputs: Tensor::empty(stream, DType::I64, &[5, sequences])?,
            table: Tensor::empty(stream, DType::I32, &[sequences, options.context.div_ceil(options.block_size)])?,
            table_on_host: Vec::new(),
            caches: (0..config.layers).map(|_| Tensor::empty(stream, dtype, &shape)).collect::<xma::Result<_>>()?,
            logits: Tensor::empty(stream, DType::F32, &[sequences, config.vocabulary])?,
            chosen: Tensor::empty(stream, DType::I64, &[sequences])?,
        })
    }

    pub fn set_table<'a>(&mut self, rows: impl Iterator<Item = &'a [i32]>) -> xma::Result<()> {
        let (width, mut table) = (self.table.shape()[1], Vec::with_capacity(self.table_on_host.len()));
        for row in rows {
            table.extend_from_slice(row);
            table.resize(table.len() + width - row.len(), -1);
        }
        if table != self.table_on_host {
            self.table.view_mut().narrow(0, 0, table.len() / width)?.write(&table)?;
            self.table_on_host = table;
        }
        Ok(())
    }

    /// Rows past the last sequence have no slot and no keys, and so change nothing.
    pub fn set_inputs(&mut self, inputs: &Inputs) -> xma::Result<()> {
        let rows =
            [(&inputs.ids, 0), (&inputs.positions, 0), (&inputs.slots, -1), (&inputs.lengths, 0), (&inputs.draws, 0)];
        let sequences = self.inputs.shape()[1];
        let padded = rows
            .into_iter()
            .flat_map(|(row, filler)| row.iter().copied().chain(std::iter::repeat(filler)).take(sequences));
        self.inputs.view_mut().write(&Vec::from_iter(padded))
    }

    /// Queues a step of the first `rows` sequences, with one token each.
    pub fn decode(&mut self, model: &Llama, sampling: &Sampling, rows: usize) -> xma::Result<()> {
        let row = |index| self.inputs.view().select(0, index)?.narrow(0, 0, rows);
        let block_table = self.table.view().narrow(0, 0, rows)?;
        let tokens =
            Tokens { ids: row(0)?, positions: row(1)?, slots: row(2)?, block_table, lengths: row(3)?, packing: None };
        advance(model, &tokens, &mut self.caches, [&mut self.logits, &mut self.chosen], sampling, row(4)?)
    }

    /// Queues a step in which sequences have any number of tokens.
    pub fn prefill(&mut self, model: &Llama, sampling: &Sampling, inputs: &Inputs) -> xma::Result<()> {
        let parts = [
            &inputs.ids,
            &inputs.positions,
            &inputs.slots,
            &inputs.lengths,
            &inputs.offsets,
            &inputs.last_tokens,
            &inputs.draws,
        ];
        let all = parts.map(Vec::as_slice).concat();
        let all = Tensor::from_slice(model.stream(), &[all.len()], &all)?;
        let part =
            |index: usize| all.view().narrow(0, parts[..index].iter().map(|part| part.len()).sum(), parts[index].len());
        let (block_table, packing) =
            (self.table.view().narrow(0, 0, inputs.lengths.len())?, Some([part(4)?, part(5)?]));
        let tokens =
            Tokens { ids: part(0)?, positions: part(1)?, slots: part(2)?, block_table, lengths: part(3)?, packing };
        advance(model, &tokens, &mut self.caches, [&mut self.logits, &mut self.chosen], sampling, part(6)?)
    }
}

fn advance(
    model: &Llama,
    tokens: &Tokens<'_>,
    caches: &mut [Tensor],
    [logits, chosen]: [&mut Tensor; 2],
    sampling: &Sampling,
    draws: View<'_>,
) -> xma::Result<()> {
    let mut logits = logits.view_mut().narrow(0, 0, draws.len())?;
    model.forward(tokens, caches, logits.reborrow())?;
    sampling.op(logits.view(), draws).forward(chosen.view_mut().narrow(0, 0, draws.len())?).run(model.stream())
}
