//! Optimizers over the [`Parameter`]s of [`layers`](crate::layers). A step never waits for the device.

mod adamw;
mod sgd;

pub use adamw::{AdamW, AdamWConfig};
pub use sgd::{Sgd, SgdConfig};

use crate::layers::Parameter;
use crate::ops::{Clip, GlobalNorm};
use crate::{DType, Error, Result, Stream, Tensor, ViewMut};

type Parameters<'a> = Vec<(String, &'a mut Parameter)>;

/// What an optimizer keeps: for each parameter, an f32 tensor of each kind that it names.
#[derive(Debug)]
struct Memory {
    optimizer: &'static str,
    kinds: &'static [&'static str],
    steps: u64,
    entries: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    name: String,
    shape: Vec<usize>,
    tensors: Vec<Tensor>,
}

/// The parameters that do, or do not, decay, each with its tensors.
type Group<'a> = Vec<(&'a mut Parameter, &'a mut [Tensor])>;

impl Memory {
    fn new(
        optimizer: &'static str,
        kinds: &'static [&'static str],
        parameters: Vec<(String, &Parameter)>,
    ) -> Result<Self> {
        let entries = parameters.into_iter().map(|(name, parameter)| {
            let shape = parameter.master.shape().to_vec();
            let tensors = kinds.iter().map(|_| Tensor::zeros(parameter.stream(), DType::F32, &shape));
            Ok(Entry { name, tensors: tensors.collect::<Result<_>>()?, shape })
        });
        Ok(Self { optimizer, kinds, steps: 0, entries: entries.collect::<Result<_>>()? })
    }

    fn check(&self, parameters: &Parameters<'_>) -> Result<()> {
        let refuse = |given: String, expected: String| {
            Err(Error::invalid_argument(self.optimizer, "parameters", given, expected))
        };
        if parameters.len() != self.entries.len() {
            return refuse(
                format!("{} entries", parameters.len()),
                format!("the {} given to `new`", self.entries.len()),
            );
        }
        for ((name, parameter), entry) in parameters.iter().zip(&self.entries) {
            let shape = parameter.master.shape();
            if (name, shape) != (&entry.name, &entry.shape) {
                return refuse(format!("{name} {shape:?}"), format!("{} {:?} in that place", entry.name, entry.shape));
            }
            if !parameter.has_gradient {
                return refuse(format!("no gradient for {name}"), "a backward pass before each step".into());
            }
        }
        Ok(())
    }

    /// Has `update` change the parameters that decay and then the others, and clears their gradients. The first call
    /// checks the most settings, so a bad one changes nothing.
    fn update(
        &mut self,
        mut parameters: Parameters<'_>,
        max_norm: Option<f32>,
        mut update: impl FnMut(&Stream, Option<Clip<'_>>, bool, Group<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check(&parameters)?;
        let Some(stream) = &parameters.first().map(|(_, parameter)| parameter.stream().clone()) else { return Ok(()) };
        let gradients = GlobalNorm::new(parameters.iter().map(|(_, parameter)| parameter.gradient.view()));
        let norm = max_norm.map(|_| crate::global_norm(stream, gradients)).transpose()?;
        let clip = norm.as_ref().zip(max_norm).map(|(norm, max_norm)| Clip::new(norm.view(), max_norm));
        for decays in [true, false] {
            let pairs = parameters.iter_mut().zip(&mut self.entries);
            let group = pairs.map(|((_, parameter), entry)| (&mut **parameter, &mut entry.tensors[..]));
            update(stream, clip, decays, group.filter(|(parameter, _)| parameter.decays == decays).collect())?;
        }
        parameters.iter_mut().for_each(|(_, parameter)| parameter.clear_gradient());
        Ok(())
    }

    fn next_step(&self) -> u64 {
        self.steps.saturating_add(1)
    }

    fn state(&self) -> Vec<(String, &Tensor)> {
        self.entries.iter().flat_map(|entry| keys(&entry.name, self.kinds).zip(&entry.tensors)).collect()
    }

    fn restore(&mut self, steps: u64) -> Vec<(String, ViewMut<'_>)> {
        self.steps = steps;
        let entries = self.entries.iter_mut();
        entries.flat_map(|e| keys(&e.name, self.kinds).zip(e.tensors.iter_mut().map(Tensor::view_mut))).collect()
    }
}

fn keys(name: &str, kinds: &[&str]) -> impl Iterator<Item = String> {
    kinds.iter().map(move |kind| format!("{name}.{kind}"))
}
