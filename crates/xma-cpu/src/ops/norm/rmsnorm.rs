//! A row is read twice, the second time from the cache. Rows whose squares leave f32's range are done in f64, and so
//! are the gradients of rows narrower than a vector, which are mostly cancellation.

use std::ops::RangeInclusive;

use crate::ops::prelude::*;

/// Within this, `rstd` and the squares that matter are normal f32 numbers.
const ORDINARY_RSTD: RangeInclusive<f32> = 1e-15..=1e15;

/// One row's inputs.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    x: Row<'a>,
    residual: Option<Row<'a>>,
    /// With its offset added, and padded.
    weight: Option<&'a [f32]>,
    multiplier: f32,
    eps: f32,
}

/// Widens the weight once for all rows.
fn widened_weight(stream: &Stream, op: RmsNorm<'_>) -> Result<Option<Tensor>> {
    let Some(weight) = op.weight.map(Row::of) else { return Ok(None) };
    let mut widened = Tensor::empty(stream, DType::F32, &[padded(weight.len())])?;
    let mut target = RowMut::of(widened.view_mut());
    target.fill(op.weight_offset);
    target.assign(weight, Write::Add);
    Ok(Some(widened))
}

fn inputs_by_row<'a>(op: RmsNorm<'a>, weight: Option<&'a Tensor>) -> impl Fn(usize) -> Inputs<'a> + Sync {
    let (x, residual, weight) =
        (Rows::new(op.x), op.residual.map(Rows::new), weight.map(|weight| Row::of(weight.view()).elements()));
    move |row| {
        let residual = residual.as_ref().map(|residual| residual.row(row));
        Inputs { x: x.row(row), residual, weight, multiplier: op.multiplier, eps: op.eps }
    }
}

impl Inputs<'_> {
    #[inline(always)]
    fn sum<R: Register>(&self, at: At) -> Vector<R> {
        match self.residual {
            Some(residual) => self.x.load(at).mul_add(self.multiplier, residual.load(at)),
            None => self.x.load(at) * self.multiplier,
        }
    }

    #[inline(always)]
    fn weighted<R: Register>(&self, values: Vector<R>, at: At) -> Vector<R> {
        match self.weight {
            Some(weight) => values * Vector::load(weight, at.index),
            None => values,
        }
    }

    #[inline(always)]
    fn prefetch_next(&self, at: At) {
        self.x.prefetch_next(at);
        if let Some(residual) = self.residual {
            residual.prefetch_next(at);
        }
    }

    fn exact_sum(&self, at: usize) -> f64 {
        f64::from(self.x.get(at)) * f64::from(self.multiplier) + self.residual.map_or(0.0, |row| row.get(at).into())
    }

    fn exact_weight(&self, at: usize) -> f64 {
        self.weight.map_or(1.0, |weight| weight[at].into())
    }

    fn rstd(&self, squares: f64) -> f64 {
        (squares / self.x.len() as f64 + f64::from(self.eps)).sqrt().recip()
    }

    fn exact_rstd(&self) -> f64 {
        self.rstd((0..self.x.len()).map(|at| self.exact_sum(at).powi(2)).sum())
    }
}

/// One row's gradients.
struct Gradients<'a> {
    dy: Row<'a>,
    dsum: Option<Row<'a>>,
    dx_multiplier: f32,
    dx: RowMut<'a>,
    dresidual: Option<RowMut<'a>>,
    /// Added to.
    dweight: Option<&'a mut [f32]>,
}

impl RmsNormKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let ((count, width), weight) = (crate::row::count_and_width(call.op.x), widened_weight(stream, call.op)?);
        let inputs = inputs_by_row(call.op, weight.as_ref());
        let (y, sum, rstds) = (RowsMut::new(call.y), call.sum.map(RowsMut::new), call.rstd.map(RowsMut::flat));
        parallel::items(count, width, |row| {
            // SAFETY: each item has its own row.
            let (y, sum) = unsafe { (y.row(row), sum.as_ref().map(|sum| sum.row(row))) };
            let rstd = vectorized!(forward(inputs(row), y, sum));
            if let Some(rstds) = &rstds {
                // SAFETY: each item has its own element.
                unsafe { rstds.part(row..row + 1) }.set(0, rstd);
            }
        });
        Ok(())
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (dx_multiplier, weight) = (call.op.multiplier, widened_weight(stream, call.op)?);
        let inputs = inputs_by_row(if call.x_is_sum { call.op.multiplier(1.0) } else { call.op }, weight.as_ref());
        let (dy, dsum, rstds) = (Rows::new(call.dy), call.dsum.map(Rows::new), Row::of(call.rstd));
        let (dx, dresidual) = (RowsMut::new(call.dx), call.dresidual.map(RowsMut::new));
        let one_row = |row: usize, dweight: Option<&mut [f32]>| {
            // SAFETY: each row is visited once.
            let (dx, dresidual) = unsafe { (dx.row(row), dresidual.as_ref().map(|rows| rows.row(row))) };
            let (dy, dsum) = (dy.row(row), dsum.as_ref().map(|rows| rows.row(row)));
            let (gradients, rstd) = (Gradients { dy, dsum, dx_multiplier, dx, dresidual, dweight }, rstds.get(row));
            if dy.len() >= LANES && ORDINARY_RSTD.contains(&rstd) {
                vectorized!(backward(inputs(row), rstd, gradients));
            } else {
                exact_backward(inputs(row), gradients);
            }
        };
        let Some(dweight) = call.dweight else {
            parallel::items(dy.count(), dy.width(), |row| one_row(row, None));
            return Ok(());
        };
        sum::over_rows(stream, dy.count(), RowMut::of(dweight), call.dweight_write, &|row, sum| one_row(row, Some(sum)))
    }
}

#[inline(always)]
fn forward<R: Register>(inputs: Inputs<'_>, mut y: RowMut<'_>, mut sum: Option<RowMut<'_>>) -> f32 {
    let total = long_sum!(y.len(), [inputs.x, inputs.residual], |at| {
        let value = inputs.sum(at);
        value * value
    });
    let rstd = inputs.rstd(total) as f32;
    if !ORDINARY_RSTD.contains(&rstd) {
        return exact_forward(inputs, y, sum);
    }
    sweep!(0..y.len(), [inputs.x, inputs.residual, y, sum], |at| {
        let value = inputs.sum::<R>(at);
        inputs.prefetch_next(at);
        y.store(at, inputs.weighted(value * rstd, at));
        if let Some(sum) = &mut sum {
            sum.store(at, value);
        }
    });
    rstd
}

#[cold]
fn exact_forward(inputs: Inputs<'_>, mut y: RowMut<'_>, mut sum: Option<RowMut<'_>>) -> f32 {
    let rstd = inputs.exact_rstd();
    for at in 0..y.len() {
        let value = inputs.exact_sum(at);
        y.set(at, (value * rstd * inputs.exact_weight(at)) as f32);
        if let Some(sum) = &mut sum {
            sum.set(at, value as f32);
        }
    }
    rstd as f32
}

/// With `n = sum · rstd` and `g = dy · weight`, the gradient of `sum` is `rstd · (g − n · mean(g · n)) + dsum`.
#[inline(always)]
fn backward<R: Register>(inputs: Inputs<'_>, rstd: f32, gradients: Gradients<'_>) {
    let Gradients { dy, dsum, dx_multiplier, mut dx, mut dresidual, mut dweight } = gradients;
    let total = long_sum!(dy.len(), [inputs.x, inputs.residual, dy], |at| {
        let term = inputs.sum(at) * rstd * dy.load(at);
        if let Some(dweight) = &mut dweight {
            term.add_to(dweight, at.index);
        }
        inputs.weighted(term, at)
    });
    let mean = (total / dy.len() as f64) as f32;
    sweep!(0..dy.len(), [inputs.x, inputs.residual, dy, dsum, dx, dresidual], |at| {
        let mut gradient = (inputs.sum::<R>(at) * rstd).mul_add(-mean, inputs.weighted(dy.load(at), at)) * rstd;
        if let Some(dsum) = dsum {
            gradient = gradient + dsum.load(at);
        }
        inputs.prefetch_next(at);
        dy.prefetch_next(at);
        dx.store(at, gradient * dx_multiplier);
        if let Some(dresidual) = &mut dresidual {
            dresidual.store(at, gradient);
        }
    });
}

fn exact_backward(inputs: Inputs<'_>, mut gradients: Gradients<'_>) {
    let (rstd, dy) = (inputs.exact_rstd(), gradients.dy);
    let normalized = |at| inputs.exact_sum(at) * rstd;
    let weighted = |at| f64::from(dy.get(at)) * inputs.exact_weight(at);
    let mean = (0..dy.len()).map(|at| weighted(at) * normalized(at)).sum::<f64>() / dy.len() as f64;
    for at in 0..dy.len() {
        let dsum = gradients.dsum.map_or(0.0, |dsum| dsum.get(at).into());
        let gradient = rstd * (weighted(at) - normalized(at) * mean) + dsum;
        gradients.dx.set(at, (gradient * f64::from(gradients.dx_multiplier)) as f32);
        if let Some(dresidual) = &mut gradients.dresidual {
            dresidual.set(at, gradient as f32);
        }
        if let Some(dweight) = &mut gradients.dweight {
            dweight[at] += (f64::from(dy.get(at)) * normalized(at)) as f32;
        }
    }
}
