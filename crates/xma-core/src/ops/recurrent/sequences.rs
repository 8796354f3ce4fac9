//! What the recurrences share: a batch of sequences, or sequences packed end to end, and heads that may be shared.

use crate::Error;
use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::{CopyInto, write_empty_sum};

/// For backends: what bad `cu_seqlens` raise in a recurrence.
///
/// Every recurrence's kernels are promised at least one token and one sequence. Packed tokens arrive as
/// `[1, tokens, ...]`, so per-token tensors always start with two axes, and their last axis is dense. Weights, states,
/// offsets and their gradients are contiguous. Tokens past the last offset get zeros. If any offset is bad, no token is
/// processed, the outputs and gradients of every token are NaN, and this fault is raised.
pub fn offsets_fault(stream: &Stream) -> Fault {
    stream.fault("cu_seqlens", "offsets that start at 0, never fall, and do not pass the number of tokens")
}

/// The leading axes of a recurrence's per-token tensors, and the checks that depend on them.
pub(crate) struct Tokens<'s> {
    check: Check,
    dtype: DType,
    pub axes: &'s [usize],
    pub sequences: usize,
}

impl<'s> Tokens<'s> {
    /// From the first input, whose axes after the tokens are called `trailing`. A backend sees packed tokens with a
    /// leading axis of 1, so that form is valid too.
    pub fn of(
        check: Check,
        name: &'static str,
        first: &'s View<'_>,
        trailing: &[&str],
        cu_seqlens: Option<View<'_>>,
    ) -> Result<Self> {
        check.float(name, first)?;
        check.index("cu_seqlens", cu_seqlens)?;
        let axes = &first.shape()[..first.shape().len().saturating_sub(trailing.len())];
        let wrong = |form: &str, why: &str| {
            check.wrong_shape(name, first.shape(), format!("[{form}, {}]{why}", trailing.join(", ")))
        };
        let sequences = match (axes, cu_seqlens) {
            (&[batch, _], None) => batch,
            ([_] | [1, _], Some(offsets)) => check.segments("cu_seqlens", &offsets, "sequences")?,
            (_, None) => return Err(wrong("batch, length", "")),
            (_, Some(_)) => return Err(wrong("tokens", ", since `cu_seqlens` is given")),
        };
        Ok(Self { check, dtype: first.dtype(), axes, sequences })
    }

    pub fn count(&self) -> usize {
        self.axes.iter().product()
    }

    pub fn followed_by(&self, trailing: &[usize]) -> Vec<usize> {
        [self.axes, trailing].concat()
    }

    /// Checks an input `[..., heads, width]` of the first one's dtype.
    pub fn heads_and_width(&self, name: &'static str, view: &View<'_>, width: &str) -> Result<(usize, usize)> {
        self.check.dtype(name, view, self.dtype)?;
        match view.shape() {
            [leading @ .., heads @ (1..), width @ (1..)] if leading == self.axes => Ok((*heads, *width)),
            shape => Err(self.check.wrong_shape(
                name,
                shape,
                format!("{:?} followed by [heads, {width}], both at least 1", self.axes),
            )),
        }
    }

    /// Checks an input `[..., heads, width]` whose width is known, and returns its heads.
    pub fn heads(&self, name: &'static str, view: &View<'_>, width: usize) -> Result<usize> {
        let (heads, _) = self.heads_and_width(name, view, &width.to_string())?;
        self.check.shape(name, view, &self.followed_by(&[heads, width])).map(|()| heads)
    }

    /// Checks a weight `[heads, size, size]`, and returns its heads.
    pub fn weight_heads(&self, name: &'static str, weight: &View<'_>, size: usize) -> Result<usize> {
        self.check.float(name, weight)?;
        match *weight.shape() {
            [heads @ (1..), rows, columns] if [rows, columns] == [size; 2] => Ok(heads),
            _ => Err(self.check.wrong_shape(name, weight.shape(), format!("[heads, {size}, {size}]"))),
        }
    }

    /// The largest number of heads, which the others must divide.
    pub fn most_heads(&self, counts: &[(&'static str, usize)]) -> Result<usize> {
        let heads = counts.iter().fold(1, |most, &(_, count)| most.max(count));
        counts.iter().find(|(_, count)| heads % count != 0).map_or(Ok(heads), |(name, count)| {
            let expected = format!("a number of heads that divides the largest, {heads}");
            Err(Error::invalid_argument(self.check.0, name, format!("{count} heads"), expected))
        })
    }

    pub fn gradient_clipping(&self, limit: Option<f32>) -> Result<()> {
        limit.map_or(Ok(()), |limit| self.check.value("gradient_clipping", limit, !limit.is_nan(), "a number"))
    }
}

/// What sequences with no tokens give: zeros for the per-token results, and a state or its gradient unchanged.
pub(crate) fn pass_through<'a>(
    stream: &Stream,
    per_token: impl IntoIterator<Item = ViewMut<'a>>,
    from: Option<View<'_>>,
    to: Option<ViewMut<'_>>,
) -> Result<()> {
    per_token.into_iter().try_for_each(|result| write_empty_sum(stream, Some(result), Write::Set))?;
    match (from, to) {
        (Some(from), Some(to)) => CopyInto::new(from, to).run(stream),
        (_, to) => write_empty_sum(stream, to, Write::Set),
    }
}
