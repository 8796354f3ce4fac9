//! Compares a function's outputs and gradients with those of plain candle in f64.

use candle_core::{DType, Device, Result, Tensor, Var};

use crate::support::{assert_close, device, random, values, widened};

pub type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

#[derive(Clone, Copy, Debug)]
enum Layout {
    Contiguous,
    /// Starts within its storage, with gaps between its rows.
    Window,
    /// The first and the last axis are swapped in memory.
    Transposed,
}

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    layout: Layout,
    /// The inputs that need a gradient.
    tracked: Vec<usize>,
    /// The only output that the loss uses.
    only_output: Option<usize>,
}

/// Tries each dtype and layout, each output as the only one used, and each input as the only one tracked.
pub fn compare(shapes: &[&[usize]], ours: Function, plain: Function) -> Result<()> {
    let device = device()?;
    let run = |case: &Case| check(case, &device, shapes, ours, plain);
    let all = (0..shapes.len()).collect();
    let usual = Case { dtype: DType::F32, layout: Layout::Contiguous, tracked: all, only_output: None };
    let outputs = run(&usual)?;
    run(&Case { dtype: DType::F16, layout: Layout::Window, ..usual.clone() })?;
    run(&Case { dtype: DType::BF16, ..usual.clone() })?;
    run(&Case { layout: Layout::Transposed, ..usual.clone() })?;
    run(&Case { tracked: vec![], ..usual.clone() })?;
    for output in (0..outputs).filter(|_| outputs > 1) {
        run(&Case { only_output: Some(output), ..usual.clone() })?;
    }
    for input in 0..shapes.len() {
        run(&Case { layout: Layout::Window, tracked: vec![input], ..usual.clone() })?;
    }
    Ok(())
}

fn laid_out(tensor: &Tensor, layout: Layout) -> Result<Tensor> {
    let last = tensor.rank() - 1;
    match layout {
        Layout::Contiguous => Ok(tensor.clone()),
        Layout::Window => {
            let poison = (tensor.narrow(last, 0, 1)?.detach() * f64::NAN)?;
            Tensor::cat(&[&poison, tensor, &poison], last)?.contiguous()?.narrow(last, 1, tensor.dim(last)?)
        }
        Layout::Transposed => tensor.transpose(0, last)?.contiguous()?.transpose(0, last),
    }
}

/// Returns the number of outputs.
fn check(case: &Case, device: &Device, shapes: &[&[usize]], ours: Function, plain: Function) -> Result<usize> {
    let (mut leaves, mut inputs, mut exact) = (vec![], vec![], vec![]);
    for (index, shape) in shapes.iter().enumerate() {
        let leaf = |values: Tensor| match case.tracked.contains(&index) {
            true => Var::from_tensor(&values).map(Var::into_inner),
            false => Ok(values),
        };
        leaves.push(leaf(random(index, shape, device)?.to_dtype(case.dtype)?)?);
        inputs.push(laid_out(&leaves[index], case.layout)?);
        exact.push(leaf(widened(&leaves[index])?)?);
    }

    let (outputs, expected) = (ours(&inputs)?, plain(&exact)?);
    assert_eq!(outputs.len(), expected.len());
    let (mut loss, mut exact_loss) = (Tensor::new(0f32, device)?, Tensor::new(0f64, &Device::Cpu)?);
    for (index, (output, expected)) in outputs.iter().zip(&expected).enumerate() {
        assert_close(&format!("output {index} of {case:?}"), output, expected, case.dtype)?;
        assert_eq!(output.track_op(), !case.tracked.is_empty());
        if case.only_output.is_none_or(|only| only == index) {
            let slope = random(100 + index, output.dims(), device)?.to_dtype(case.dtype)?.to_dtype(DType::F32)?;
            loss = (loss + (output.to_dtype(DType::F32)? * &slope)?.sum_all()?)?;
            exact_loss = (exact_loss + (expected * widened(&slope)?)?.sum_all()?)?;
        }
    }

    let (gradients, again, expected) = (loss.backward()?, loss.backward()?, exact_loss.backward()?);
    for (index, (leaf, exact)) in leaves.iter().zip(&exact).enumerate() {
        let what = format!("gradient {index} of {case:?}");
        if case.tracked.contains(&index) {
            let (gradient, zeros) = (gradients.get(leaf).expect(&what), exact.zeros_like()?);
            assert_eq!(gradient.dtype(), case.dtype, "{what}");
            assert_close(&what, gradient, expected.get(exact).unwrap_or(&zeros), case.dtype)?;
            assert_eq!(values(gradient)?, values(again.get(leaf).expect(&what))?, "the second {what}");
        } else {
            assert!(gradients.get(leaf).is_none(), "{what}");
        }
    }
    Ok(outputs.len())
}
