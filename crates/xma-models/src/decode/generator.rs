//! From prompts to text, for a Llama checkpoint or one of `xma train`.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use xma::{DType, Stream};

use super::stepping::ByteDecoder;
use super::token_rules::TokenRules;
use crate::hub::{self, Download, Located};
use crate::text::Vocabulary;
use crate::{Checkpoint, Decoder, DecoderOptions, Error, Llama, Model, Result, Sampling, SequenceId};

/// How a [`Generator`] finds and loads its model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct OpenOptions {
    /// That of the weights. By default, the one that the checkpoint names, or was stored or trained in.
    pub dtype: Option<DType>,
    /// A branch, tag or commit of a model on the Hub. By default, `main`.
    pub revision: Option<String>,
}

/// How a [`Generator`] continues its prompts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens that follow each prompt.
    pub max_tokens: usize,
    /// How each is chosen.
    pub sampling: Sampling,
    /// Whether each prompt is a user's message, to be put in the model's chat template.
    pub chat: bool,
    /// A system message before it.
    pub system: Option<String>,
    /// See [`DecoderOptions::cache_dtype`].
    pub cache_dtype: Option<DType>,
    /// See [`DecoderOptions::graphs`].
    pub graphs: bool,
    /// Whether to go on without a checkpoint's repetition penalty, banned words and the like, which are otherwise refused.
    pub ignore_token_rules: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            sampling: Sampling::default(),
            chat: false,
            system: None,
            cache_dtype: None,
            graphs: true,
            ignore_token_rules: false,
        }
    }
}

/// Why a continuation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a token that ends a text.
    EndToken,
    /// It has `max_tokens` tokens.
    MaxTokens,
    /// The model's context is full.
    Context,
    /// The caller asked to stop.
    Stopped,
}

/// What followed one prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Continuation {
    /// The prompt as the model read it.
    pub prompt_tokens: Vec<u32>,
    /// The new tokens, with the one that ended the text.
    pub tokens: Vec<u32>,
    /// Their text, without special tokens. Bytes that are not UTF-8 become U+FFFD.
    pub text: String,
    /// Why there are no more.
    pub finish: Finish,
}

/// A piece of a continuation, as soon as it is known.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The index of its prompt.
    pub prompt: usize,
    /// Whole characters, or none.
    pub text: &'a str,
    /// Whether the continuation ends here.
    pub is_last: bool,
}

/// The result of [`Generator::generate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generated {
    /// One for each prompt.
    pub continuations: Vec<Continuation>,
    /// Until every prompt had its first token. On a GPU it includes loading, or compiling, the kernels.
    pub prompt_time: Duration,
    /// The time after that.
    pub decode_time: Duration,
    /// The tokens chosen in `decode_time`.
    pub decoded_tokens: usize,
}

enum Network {
    Llama(Llama),
    Bytes(Box<Model>),
}

/// A model with its tokenizer.
pub struct Generator {
    network: Network,
    vocabulary: Vocabulary,
    rules: TokenRules,
}

/// Sequences that advance together, named by the index of their prompt.
pub(super) trait Batch {
    fn step(&mut self) -> Result<Vec<(usize, u32)>>;
    fn end(&mut self, prompt: usize);
}

/// The ids rise.
impl Batch for (Decoder, Vec<SequenceId>) {
    fn step(&mut self) -> Result<Vec<(usize, u32)>> {
        Ok(self.0.step()?.into_iter().map(|(id, token)| (self.1.partition_point(|&other| other < id), token)).collect())
    }

    fn end(&mut self, prompt: usize) {
        self.0.remove(self.1[prompt]);
    }
}

impl Generator {
    /// Loads `model`, which is one of:
    ///
    /// - the folder of a Hugging Face checkpoint of the Llama architecture, with its `tokenizer.json`;
    /// - the folder of a run of `xma train`, or its checkpoint;
    /// - with the `hub` feature, a name such as `HuggingFaceTB/SmolLM2-135M-Instruct`, which is downloaded into Hugging
    ///   Face's cache.
    ///
    /// Without a `dtype`, the weights take the one that the checkpoint names, or was stored or trained in.
    pub fn open(stream: &Stream, model: impl AsRef<Path>, dtype: Option<DType>) -> Result<Self> {
        Self::open_with(stream, model, &OpenOptions { dtype, revision: None }, |_| {})
    }

    /// As [`open`](Self::open), and calls `on_download` as bytes arrive from the Hub.
    pub fn open_with(
        stream: &Stream,
        model: impl AsRef<Path>,
        options: &OpenOptions,
        mut on_download: impl FnMut(Download<'_>) + Send,
    ) -> Result<Self> {
        let dtype = options.dtype;
        Ok(match hub::locate(model.as_ref(), options.revision.as_deref(), &mut on_download)? {
            Located::Llama(folder) => {
                let network = Network::Llama(Llama::load(stream, &folder, dtype)?);
                Self { network, vocabulary: Vocabulary::read(&folder)?, rules: TokenRules::read(&folder)? }
            }
            Located::Trained(file) => {
                let model = Model::load(stream, &Checkpoint::read(&file)?, dtype)?;
                Self {
                    network: Network::Bytes(model.into()),
                    vocabulary: Vocabulary::Bytes,
                    rules: TokenRules::default(),
                }
            }
        })
    }

    /// Continues the prompts as one batch, and calls `on_piece` after each token. That may stop them all.
    pub fn generate(
        &self,
        prompts: &[impl AsRef<str>],
        options: &GenerateOptions,
        mut on_piece: impl FnMut(Piece<'_>) -> ControlFlow<()>,
    ) -> Result<Generated> {
        options.sampling.validate()?;
        Error::unless(options.max_tokens > 0, "max_tokens", 0, "at least 1")?;
        Error::unless(!prompts.is_empty(), "prompts", "empty", "at least one")?;
        Error::unless(options.chat || options.system.is_none(), "system", "given", "`chat` too")?;
        if !options.ignore_token_rules {
            self.rules.refuse_any()?;
        }
        let prompts = prompts
            .iter()
            .map(|prompt| self.vocabulary.encode(prompt.as_ref(), options))
            .collect::<Result<Vec<_>>>()?;
        let (mut batch, start) = (self.batch(&prompts, options)?, Instant::now());
        let mut characters = Vec::from_iter(prompts.iter().map(|prompt| self.vocabulary.characters_after(prompt)));
        let begun = |prompt_tokens| Continuation {
            prompt_tokens,
            tokens: Vec::new(),
            text: String::new(),
            finish: Finish::Stopped,
        };
        let mut continuations = Vec::from_iter(prompts.into_iter().map(begun));
        let (mut running, mut prompt_time, mut decoded_tokens) = (continuations.len(), Duration::ZERO, 0);
        let mut is_stopped = false;
        while running > 0 && !is_stopped {
            let are_read = continuations.iter().all(|continuation| !continuation.tokens.is_empty());
            let chosen = batch.step()?;
            if are_read {
                decoded_tokens += chosen.len();
            } else {
                prompt_time = start.elapsed();
            }
            for (prompt, token) in chosen {
                let continuation = &mut continuations[prompt];
                continuation.tokens.push(token);
                let finish = self.finish(continuation, options);
                let shown = Some(token).filter(|_| finish != Some(Finish::EndToken));
                let text = characters[prompt].push(shown, finish.is_some())?;
                continuation.text += &text;
                if let Some(finish) = finish {
                    (continuation.finish, running) = (finish, running - 1);
                    batch.end(prompt);
                }
                is_stopped =
                    is_stopped || on_piece(Piece { prompt, text: &text, is_last: finish.is_some() }).is_break();
            }
        }
        Ok(Generated { continuations, prompt_time, decode_time: start.elapsed() - prompt_time, decoded_tokens })
    }

    fn batch(&self, prompts: &[Vec<u32>], options: &GenerateOptions) -> Result<Box<dyn Batch + '_>> {
        Error::unless(prompts.iter().all(|prompt| !prompt.is_empty()), "prompt", "empty", "at least one token")?;
        let model = match &self.network {
            Network::Llama(model) => model,
            Network::Bytes(model) => {
                Error::unless(
                    options.cache_dtype.is_none(),
                    "cache_dtype",
                    "given",
                    "none, for a model with no paged cache",
                )?;
                return Ok(Box::new(ByteDecoder::new(model, prompts, options.sampling.clone())));
            }
        };
        let context = model.config().context();
        if let Some(index) = prompts.iter().position(|prompt| prompt.len() > context) {
            return Err(Error::PastContext {
                what: format!("prompt {}", index + 1),
                tokens: prompts[index].len(),
                context,
            });
        }
        let lengths = prompts.iter().map(|prompt| prompt.len().saturating_add(options.max_tokens - 1).min(context));
        let mut room = DecoderOptions::new(prompts.len(), lengths.clone().max().unwrap_or(1));
        room.blocks = Some(lengths.map(|length| length.div_ceil(room.block_size)).sum());
        (room.sampling, room.cache_dtype, room.graphs) =
            (options.sampling.clone(), options.cache_dtype, options.graphs);
        let mut decoder = Decoder::new(model, room)?;
        let ids = prompts.iter().map(|prompt| decoder.add(prompt)).collect::<Result<Vec<_>>>()?;
        Ok(Box::new((decoder, ids)))
    }

    fn finish(
        &self,
        Continuation { prompt_tokens, tokens, .. }: &Continuation,
        options: &GenerateOptions,
    ) -> Option<Finish> {
        let (end_tokens, context) = match &self.network {
            Network::Llama(model) => (model.config().end_tokens(), model.config().context()),
            Network::Bytes(_) => (&[][..], usize::MAX),
        };
        // A tuned model's config often still names the end token of its base model.
        let end_of_turn = self.vocabulary.end_token().filter(|_| options.chat);
        let is_end = |token: &u32| end_tokens.contains(token) || end_of_turn == Some(*token);
        let endings = [
            (tokens.last().is_some_and(is_end), Finish::EndToken),
            (tokens.len() == options.max_tokens, Finish::MaxTokens),
            (prompt_tokens.len() + tokens.len() > context, Finish::Context),
        ];
        endings.into_iter().find_map(|(applies, finish)| applies.then_some(finish))
    }
}

impl std::fmt::Debug for Generator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.network {
            Network::Llama(model) => write!(f, "Generator({model:?})"),
            Network::Bytes(model) => write!(f, "Generator(a byte-level model on {})", model.stream().device()),
        }
    }
}
