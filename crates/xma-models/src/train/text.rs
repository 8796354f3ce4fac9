//! A text, and the windows of it that training and validation read. Both are pure functions of their arguments, so a
//! resumed run needs no saved position.

use std::ops::Range;
use std::path::Path;

use sha2::{Digest, Sha256};
use xma::layers::Random;
use xma::{DType, Stream, Tensor};

use crate::{Error, Result, Settings};

/// The label of a position that is not scored.
const UNSCORED: i32 = -100;
/// One byte in this many is held out.
const HELD_OUT_SHARE: usize = 10;

/// Bytes in any encoding, the last tenth of which are held out.
#[derive(Clone)]
pub struct Text {
    name: String,
    bytes: Vec<u8>,
    sha256: String,
}

/// Input bytes and the bytes that follow them, both `[sequences, length]`.
pub(crate) struct Window {
    pub ids: Tensor,
    pub labels: Tensor,
}

impl Window {
    /// `pair(sequence, position)` gives an id and its label.
    pub fn new(stream: &Stream, shape: [usize; 2], mut pair: impl FnMut(usize, usize) -> (u8, i32)) -> Result<Self> {
        let (mut ids, mut labels) =
            (Tensor::empty(stream, DType::I32, &shape)?, Tensor::empty(stream, DType::I32, &shape)?);
        let (len, mut host) = (ids.view().len(), Vec::new());
        host.try_reserve_exact(2 * len).map_err(|_| xma::Error::out_of_memory("host", 8 * len))?;
        host.resize(2 * len, 0);
        for at in 0..len {
            let (id, label) = pair(at / shape[1], at % shape[1]);
            (host[at], host[len + at]) = (id.into(), label);
        }
        ids.view_mut().write(&host[..len])?;
        labels.view_mut().write(&host[len..])?;
        Ok(Self { ids, labels })
    }
}

impl Text {
    /// `name` stands for the text in messages.
    pub fn new(name: impl Into<String>, bytes: Vec<u8>) -> Result<Self> {
        let name = name.into();
        let problem = match bytes.len() {
            0 => "is empty".to_owned(),
            len @ ..HELD_OUT_SHARE => {
                format!("is too short to hold a tenth out: it has {len} of the {HELD_OUT_SHARE} bytes needed")
            }
            _ => return Ok(Self { name, sha256: format!("{:x}", Sha256::digest(&bytes)), bytes }),
        };
        Err(Error::Text { name, problem })
    }

    /// Reads a file as it is, with no decoding.
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(path.display().to_string(), std::fs::read(path).map_err(Error::file("read", path))?)
    }

    /// The file, or the name that the text was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The first nine tenths.
    pub fn training(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - self.held_out().len()]
    }

    /// The last tenth, rounded up.
    pub fn held_out(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - self.bytes.len().div_ceil(HELD_OUT_SHARE)..]
    }

    pub(crate) fn sha256(&self) -> &str {
        &self.sha256
    }

    /// Steps in one pass over the training bytes. A pass starts from a zero state.
    pub(crate) fn steps_per_pass(&self, settings: &Settings) -> usize {
        self.training().len().div_ceil(settings.batch).div_ceil(settings.context)
    }

    /// The training bytes form a ring. In each pass the sequences start evenly spaced from a new random place, and each
    /// step goes on where the last one stopped. The window has only `sequences` of the batch.
    pub(crate) fn training_window(
        &self,
        stream: &Stream,
        settings: &Settings,
        step: usize,
        sequences: Range<usize>,
        order: &Random,
        mut noise: Random,
    ) -> Result<Window> {
        let (ring, per_pass) = (self.training(), self.steps_per_pass(settings));
        let start = order.fork((step / per_pass) as u64).below(ring.len()) + step % per_pass * settings.context;
        let mut replacement = || (noise.uniform() < settings.input_noise).then(|| noise.below(ring.len()));
        if settings.input_noise > 0.0 {
            (0..sequences.start * settings.context).for_each(|_| _ = replacement());
        }
        Window::new(stream, [sequences.len(), settings.context], |sequence, position| {
            let at = start + (sequences.start + sequence) * ring.len().div_ceil(settings.batch) + position;
            let source = replacement().unwrap_or(at % ring.len());
            (ring[source], ring[(at + 1) % ring.len()].into())
        })
    }

    /// Consecutive windows that score each held-out byte once. The bytes are cut into stretches that run side by side,
    /// and each stretch first reads, unscored, the bytes that come before it.
    pub(crate) fn validation_windows(
        &self,
        stream: &Stream,
        settings: &Settings,
    ) -> impl ExactSizeIterator<Item = Result<Window>> {
        const LEAD_IN: usize = 256;
        let (first, held_out, context) = (self.training().len(), self.held_out().len(), settings.context);
        let stretch = held_out.div_ceil(settings.batch).max(LEAD_IN).min(held_out);
        let (sequences, lead_in) = (held_out.div_ceil(stretch), LEAD_IN.min(first - 1));
        (0..lead_in + stretch).step_by(context).map(move |offset| {
            Window::new(stream, [sequences, context], |sequence, position| {
                let target = first + sequence * stretch + offset + position - lead_in;
                let is_scored = (lead_in..lead_in + stretch).contains(&(offset + position));
                match self.bytes.get(target) {
                    Some(&byte) => (self.bytes[target - 1], if is_scored { byte.into() } else { UNSCORED }),
                    None => (0, UNSCORED),
                }
            })
        })
    }
}

impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Text({}, {} bytes)", self.name, self.bytes.len())
    }
}
