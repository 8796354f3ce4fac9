//! Data parallelism: each rank takes a share of the batch, and all keep the same weights.

use std::ops::Range;

use xma::distributed::Group;
use xma::layers::Module;
use xma::ops::CopyInto;
use xma::{DType, Tensor};

use crate::{Error, Model, Result, Settings};

/// The ranks of a run, which may be this one alone.
#[derive(Debug)]
pub(crate) struct Ranks {
    group: Option<Group>,
    /// This rank's sequences of each batch.
    pub sequences: Range<usize>,
}

impl Ranks {
    /// Fails on every rank unless all have the same `run` in hand.
    pub fn new(mut group: Option<Group>, settings: &Settings, run: &str) -> Result<Self> {
        let (rank, ranks) = group.as_ref().map_or((0, 1), |group| (group.rank(), group.ranks()));
        group.iter_mut().try_for_each(|group| group.agree("the run", &format!("{settings:#?}\n{run}")))?;
        let (batch, share) = (settings.batch, settings.batch / ranks);
        Error::unless(batch == share * ranks, "batch", batch, format_args!("a multiple of the {ranks} ranks"))?;
        Ok(Self { group, sequences: rank * share..(rank + 1) * share })
    }

    pub fn count(&self) -> usize {
        self.group.as_ref().map_or(1, Group::ranks)
    }

    pub fn is_first(&self) -> bool {
        self.group.as_ref().is_none_or(|group| group.rank() == 0)
    }

    /// Adds up the gradients, and makes `loss` the mean of all ranks' losses.
    pub fn combine(&mut self, model: &mut Model, loss: Tensor) -> Result<Tensor> {
        let Some(group) = &mut self.group else { return Ok(loss) };
        let mut share = Tensor::empty(group.stream(), DType::F32, &[])?;
        CopyInto::new(loss.view(), share.view_mut()).scale((group.ranks() as f32).recip()).run(group.stream())?;
        let gradients = model.parameters_mut().into_iter().filter_map(|(_, parameter)| parameter.gradient_mut());
        group.sum(&mut gradients.chain([share.view_mut()]).collect::<Vec<_>>())?;
        Ok(share)
    }

    /// Each block's state for the whole batch.
    pub fn whole_states(&mut self, states: &[Tensor]) -> Result<Vec<Tensor>> {
        let (Range { start, end }, ranks) = (self.sequences.clone(), self.count());
        let placed = |state: &Tensor| {
            let mut whole =
                Tensor::zeros(state.stream(), DType::F32, &[&[(end - start) * ranks], &state.shape()[1..]].concat())?;
            CopyInto::new(state.view(), whole.view_mut().narrow(0, start, end - start)?)
                .run(state.stream())
                .map(|()| whole)
        };
        let mut wholes = states.iter().map(placed).collect::<xma::Result<Vec<_>>>()?;
        if let Some(group) = &mut self.group {
            group.sum(&mut wholes.iter_mut().map(Tensor::view_mut).collect::<Vec<_>>())?;
        }
        Ok(wholes)
    }

    /// Whether any rank says yes.
    pub fn any(&mut self, yes: bool) -> Result<bool> {
        let Some(group) = &mut self.group else { return Ok(yes) };
        Ok(group.gather(&[yes.into()])?.iter().any(|vote| *vote == [1]))
    }
}
