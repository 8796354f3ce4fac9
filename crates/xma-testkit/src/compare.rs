//! Whether a result is close enough to its reference.

use xma_core::DType;

use crate::case::{Accuracy, Case, Operand, Role};
use crate::encoding::rounded;

/// A row may be this many times further off than its tensor.
const ROW_ALLOWANCE: f64 = 4.0;
/// A row that happens to be small is measured against this share of the typical row.
const TYPICAL_ROW_SHARE: f64 = 0.5;

/// The bound on ‖result − reference‖ / ‖reference‖.
fn tolerance_of(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 2e-5,
        DType::F16 => 3e-3,
        DType::BF16 => 2e-2,
        _ => 0.0,
    }
}

pub(crate) fn tolerance(case: &Case, result: &Operand) -> f64 {
    let inputs = case.operands.iter().filter(|operand| matches!(operand.role, Role::Input | Role::InPlace));
    let own = tolerance_of(result.dtype);
    match case.accuracy {
        Accuracy::Exact => 0.0,
        Accuracy::OfResult => own,
        Accuracy::OfInputs => inputs.map(|input| tolerance_of(input.dtype)).fold(own, f64::max),
        Accuracy::Fp8 if result.dtype == DType::F32 => tolerance_of(DType::F16),
        Accuracy::Fp8 => 1.0 / 16.0,
        Accuracy::Tf32 => tolerance_of(DType::F16),
    }
}

/// The rows of a vector are its elements. A row of zeros must be exactly that, unless its terms cancel.
pub(crate) fn compare(operand: &Operand, result: &[f64], reference: &[f64], tolerance: f64) -> Result<(), String> {
    let Operand { name, dtype, term_size, .. } = operand;
    if result.len() != reference.len() {
        return Err(format!("`{name}` has {} elements and its reference {}", result.len(), reference.len()));
    }
    let width = if operand.shape.len() > 1 { operand.shape[operand.shape.len() - 1].max(1) } else { 1 };
    let mut rows = vec![Squares::default(); result.len() / width];
    let (mut worst, mut largest_miss) = (0, 0.0);
    for place in operand.specified.clone().unwrap_or(0..result.len()) {
        let (got, want) = (result[place], reference[place]);
        let stored = rounded(*dtype, want);
        if tolerance == 0.0 || !stored.is_finite() || !got.is_finite() {
            if got != stored && !(got.is_nan() && stored.is_nan()) {
                return Err(format!("`{name}`{:?} is {got:e}; expected {stored:e}", index(&operand.shape, place)));
            }
            continue;
        }
        rows[place / width].error += (got - want).powi(2);
        rows[place / width].size += want.abs().max(*term_size).powi(2);
        if (got - want).abs() > largest_miss {
            (worst, largest_miss) = (place, (got - want).abs());
        }
    }
    let (error, size) = rows.iter().fold((0.0, 0.0), |(error, size), row| (error + row.error, size + row.size));
    if error.sqrt() > tolerance * size.sqrt() {
        let (at, got, want) = (index(&operand.shape, worst), result[worst], reference[worst]);
        let relative = (error / size).sqrt();
        return Err(format!(
            "`{name}` is off by {relative:.2e}, over {tolerance:.0e}; {at:?} is {got:e}, not {want:e}"
        ));
    }
    let floor = TYPICAL_ROW_SHARE * (size / rows.iter().filter(|row| row.size > 0.0).count().max(1) as f64).sqrt();
    for (row, Squares { error, size }) in rows.into_iter().enumerate() {
        let (scale, bound) = (if size == 0.0 { 0.0 } else { size.sqrt().max(floor) }, ROW_ALLOWANCE * tolerance);
        if error.sqrt() > bound * scale {
            let (at, relative) = (index(&operand.shape, row * width), error.sqrt() / scale);
            return Err(format!("the row of `{name}` at {at:?} is off by {relative:.2e}, over {bound:.1e}"));
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Squares {
    error: f64,
    size: f64,
}

fn index(shape: &[usize], mut place: usize) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (entry, size) in index.iter_mut().zip(shape).rev() {
        (*entry, place) = (place % size, place / size);
    }
    index
}
