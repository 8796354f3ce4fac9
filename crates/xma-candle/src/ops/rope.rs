use super::prelude::*;

/// The positions and options of a [`Rope`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Rotary {
    positions: Tensor,
    theta: f64,
    frequencies: Option<Tensor>,
    rotary_dim: Option<usize>,
    interleaved: bool,
}

impl Rotary {
    /// Whole heads, paired by halves, with a `theta` of 10000. There is one position for each token.
    pub fn new(positions: &Tensor) -> Self {
        Self { positions: positions.clone(), theta: 10000.0, frequencies: None, rotary_dim: None, interleaved: false }
    }

    setters! {
        /// Sets the base of the frequencies.
        theta: f64;
        /// Gives each pair's frequency in place of `theta`, as f32 `[rotary_dim / 2]`. They get no gradient.
        frequencies: Some(&Tensor);
        /// Turns only this many elements of a head.
        rotary_dim: Some(usize);
        /// Pairs neighbours, in place of halves.
        interleaved: bool;
    }
}

/// The arguments of [`rope`](crate::rope).
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope {
    x: Tensor,
    rotary: Rotary,
}

impl Rope {
    /// Turns the heads of `x`, which is `[..., heads, dim]`.
    pub fn new(x: &Tensor, rotary: Rotary) -> Self {
        Self { x: x.clone(), rotary }
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Rope<'a>> {
        let Rotary { positions, theta, frequencies, rotary_dim, interleaved } = &self.rotary;
        let rotary = ops::Rotary::new(call.view(positions)?)
            .theta(*theta)
            .frequencies(call.optional(frequencies)?)
            .rotary_dim(*rotary_dim)
            .interleaved(*interleaved);
        Ok(ops::Rope::new(call.view(&self.x)?, rotary))
    }
}

impl Op for Rope {
    type Saved = ();

    fn name(&self) -> &'static str {
        "rope"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::index("positions", &self.rotary.positions),
            Argument::constant("frequencies", &self.rotary.frequencies),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.like(&self.x)?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        self.borrowed(call)?.backward(call.view(&from.dy)?, dx.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dx)])
    }
}
