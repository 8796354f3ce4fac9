//! Decoding a batch of sequences over one paged cache.

mod blocks;
mod buffers;
pub(crate) mod generator;
mod options;
mod stepping;
mod token_rules;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

pub use blocks::{BlockAllocator, BlockTable};
use buffers::{Buffers, Inputs};
pub use options::{DecoderOptions, Sampling};
use xma::{Graph, View};

use crate::{Error, Llama, Result};

/// Names a sequence of a [`Decoder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

struct Sequence {
    id: SequenceId,
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    read: usize,
    table: BlockTable,
}

/// Runs a [`Llama`] on sequences of tokens, which may be added and removed between any two steps.
///
/// A call that fails leaves every sequence as it was, so a step may be tried again once there is room.
pub struct Decoder {
    model: Llama,
    options: DecoderOptions,
    allocator: BlockAllocator,
    sequences: Vec<Sequence>,
    added: u64,
    buffers: Buffers,
    /// By their number of rows.
    graphs: BTreeMap<usize, Graph<Buffers>>,
    /// Of the latest step.
    chosen: usize,
}

impl Decoder {
    /// Allocates the cache.
    pub fn new(model: &Llama, mut options: DecoderOptions) -> Result<Self> {
        options.context = options.context.min(model.config().context());
        options.validate()?;
        let blocks = options.blocks.unwrap_or(options.sequences * options.context.div_ceil(options.block_size));
        Ok(Self {
            allocator: BlockAllocator::new(blocks, options.block_size)?,
            buffers: Buffers::new(model, &options, blocks)?,
            model: model.clone(),
            options,
            sequences: Vec::new(),
            added: 0,
            graphs: BTreeMap::new(),
            chosen: 0,
        })
    }

    /// Starts a sequence, and reserves the blocks of its prompt.
    pub fn add(&mut self, prompt: &[u32]) -> Result<SequenceId> {
        let (most, vocabulary) = (self.options.sequences, self.model.config().vocabulary());
        Error::unless(self.sequences.len() < most, "sequences", most, "room for one more sequence")?;
        Error::unless(!prompt.is_empty(), "prompt", "empty", "at least one token")?;
        let largest = prompt.iter().copied().max().unwrap_or(0);
        Error::unless(
            (largest as usize) < vocabulary,
            "token",
            largest,
            format_args!("one of the model's {vocabulary}"),
        )?;
        self.check_context("the prompt", prompt.len())?;
        let (id, mut table) = (SequenceId(self.added), BlockTable::default());
        self.allocator.reserve([(&mut table, prompt.len())])?;
        self.sequences.push(Sequence { id, tokens: prompt.to_vec(), read: 0, table });
        self.added += 1;
        Ok(id)
    }

    /// Ends a sequence and frees its blocks. Returns its prompt and what followed, unless it had ended already.
    pub fn remove(&mut self, id: SequenceId) -> Option<Vec<u32>> {
        let sequence = self.sequences.remove(self.sequences.iter().position(|sequence| sequence.id == id)?);
        self.allocator.release(sequence.table);
        Some(sequence.tokens)
    }

    /// Reads each sequence's latest token, or a chunk of the prompts, and waits for the device. Returns the token that
    /// was chosen for each sequence that has been read to its end.
    pub fn step(&mut self) -> Result<Vec<(SequenceId, u32)>> {
        let Some(longest) = self.sequences.iter().map(|sequence| sequence.tokens.len()).max() else {
            return Ok(Vec::new());
        };
        self.check_context("a sequence", longest)?;
        self.allocator
            .reserve(self.sequences.iter_mut().map(|sequence| (&mut sequence.table, sequence.tokens.len())))?;
        self.buffers.set_table(self.sequences.iter().map(|sequence| sequence.table.blocks()))?;
        let inputs = self.inputs();
        if self.sequences.iter().all(|sequence| sequence.tokens.len() == sequence.read + 1) {
            self.decode(&inputs)?;
        } else {
            self.buffers.prefill(&self.model, &self.options.sampling, &inputs)?;
        }
        let mut chosen = self.buffers.chosen.view().narrow(0, 0, inputs.draws.len())?.to_vec::<i64>()?.into_iter();
        self.chosen = chosen.len();
        let advanced = self.sequences.iter_mut().zip(inputs.lengths).filter_map(|(sequence, length)| {
            sequence.read = length as usize;
            let token = (sequence.read == sequence.tokens.len()).then(|| chosen.next())?? as u32;
            sequence.tokens.push(token);
            Some((sequence.id, token))
        });
        Ok(advanced.collect())
    }

    /// f32 `[tokens, vocabulary]`: what the latest step's tokens were chosen from.
    pub fn logits(&self) -> Result<View<'_>> {
        Ok(self.buffers.logits.view().narrow(0, 0, self.chosen)?)
    }

    fn check_context(&self, what: &str, tokens: usize) -> Result<()> {
        let context = self.options.context;
        if tokens > context { Err(Error::PastContext { what: what.into(), tokens, context }) } else { Ok(()) }
    }

    /// Prompts share the chunk in order. A last token is always read, so that no sequence waits for another's prompt.
    fn inputs(&self) -> Inputs {
        let (mut inputs, mut room) = (Inputs { offsets: vec![0], ..Inputs::default() }, self.options.chunk);
        for Sequence { id, tokens, read, table } in &self.sequences {
            let mut end = tokens.len();
            if end - read > 1 {
                end = end.min(read + room);
                room -= end - read;
            }
            inputs.ids.extend(tokens[*read..end].iter().map(|&token| i64::from(token)));
            inputs.positions.extend(*read as i64..end as i64);
            inputs.slots.extend((*read..end).filter_map(|position| self.allocator.slot(table, position)));
            inputs.lengths.push(end as i64);
            inputs.offsets.push(inputs.ids.len() as i64);
            if end == tokens.len() {
                inputs.last_tokens.push(inputs.ids.len() as i64 - 1);
                inputs.draws.push(Sampling::draw(id.0, end));
            }
        }
        inputs
    }

    fn decode(&mut self, inputs: &Inputs) -> xma::Result<()> {
        let (stream, sampling, count) = (self.model.stream(), self.options.sampling.clone(), inputs.ids.len());
        // Where a graph costs something to record, batches are padded so that a few serve all.
        let rows = if stream.has_graphs() { count.next_power_of_two().min(self.options.sequences) } else { count };
        self.buffers.set_inputs(inputs)?;
        if !self.options.graphs {
            return self.buffers.decode(&self.model, &sampling, rows);
        }
        let graph = match self.graphs.entry(rows) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let model = self.model.clone();
                place.insert(Graph::capture(stream, &mut self.buffers, move |buffers| {
                    buffers.decode(&model, &sampling, rows)
                })?)
            }
        };
        graph.replay(&mut self.buffers)
    }
}

impl std::fmt::Debug for Decoder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Decoder({} sequences of {:?})", self.sequences.len(), self.model)
    }
}
