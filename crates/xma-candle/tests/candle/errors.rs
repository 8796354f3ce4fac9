use candle_core::{DType, Result, Tensor, Var};
use xma_candle::ops::*;

use crate::support::{device, device_alone};

#[track_caller]
fn refused<T>(result: Result<T>, message: &str) {
    let error = result.err().expect("an error").to_string();
    assert!(error.starts_with(message), "{error}");
}

#[test]
fn a_wrong_dtype_is_named() -> Result<()> {
    let device = device()?;
    let of = |dtype| Tensor::zeros((2, 2), dtype, &device);
    let (x, labels) = (of(DType::F32)?, Tensor::zeros(2, DType::U32, &device)?);
    refused(
        xma_candle::softmax(Softmax::new(&of(DType::F64)?)),
        "softmax: `x` has dtype f64; expected f32, f16 or bf16",
    );
    refused(xma_candle::swiglu(Swiglu::new(&x, &of(DType::U32)?)), "swiglu: `up` has dtype u32; expected f32,");
    refused(
        xma_candle::cross_entropy(CrossEntropy::new(&x, &labels.to_dtype(DType::U8)?)),
        "cross_entropy: `labels` has dtype u8; expected u32, i32 or i64",
    );
    refused(
        xma_candle::fused_linear_cross_entropy(FusedLinearCrossEntropy::new(&x, &of(DType::F16)?, &labels)),
        "fused_linear_cross_entropy: `weight` has dtype f16",
    );
    Ok(())
}

#[test]
fn a_wrong_option_is_named() -> Result<()> {
    let device = device()?;
    let x = Tensor::zeros((1, 2, 2, 4), DType::F32, &device)?;
    refused(xma_candle::rmsnorm(RmsNorm::new(&x, -1.0)), "rmsnorm: `eps`");
    refused(xma_candle::p_norm(PNorm::new(&x, 0.0)), "p_norm: `p`");
    refused(xma_candle::route(Route::new(&x, usize::MAX)), "route: `top_k`");
    refused(xma_candle::attention(Attention::new(&x, &x, &x).window(0)), "attention: `window`");
    refused(xma_candle::linear_attention(LinearAttention::new(&x, &x, &x).state(&x)), "linear_attention: `state`");
    Ok(())
}

/// Every function, on inputs of two shapes: each either works, backward too, or names an argument.
#[test]
fn no_shape_panics() -> Result<()> {
    let device = device()?;
    let shapes: [&[usize]; 9] = [&[], &[0], &[2], &[0, 2], &[2, 2], &[2, 2, 2], &[2, 0, 2, 2], &[2; 4], &[1; 9]];
    let mut worked = [false; 16];
    // candle's own CUDA kernels fail on a tensor with no elements, those of `ones` and `backward` among them.
    let ones = |shape: &[usize]| Var::from_vec(vec![1f32; shape.iter().product()], shape, &device);
    for (first, second) in shapes.iter().flat_map(|first| shapes.map(|second| (*first, second))) {
        let (a, b) = (&*ones(first)?, &*ones(second)?);
        let (ids, row_ids) = (&Tensor::zeros(second, DType::U32, &device)?, &Tensor::zeros(2, DType::U32, &device)?);
        let forget = &Tensor::ones([2; 3].as_slice(), DType::F32, &device)?;
        let results = [
            xma_candle::rmsnorm(RmsNorm::new(a, 1e-6).weight(b).residual(a)).map(|out| out.y),
            xma_candle::p_norm(PNorm::new(a, 2.0)),
            xma_candle::softmax(Softmax::new(a)),
            xma_candle::cross_entropy(CrossEntropy::new(a, ids)),
            xma_candle::fused_linear_cross_entropy(FusedLinearCrossEntropy::new(a, b, row_ids)),
            xma_candle::swiglu(Swiglu::new(a, b)),
            xma_candle::swiglu_packed(SwigluPacked::new(a)),
            xma_candle::rope(Rope::new(a, Rotary::new(ids))),
            xma_candle::attention(Attention::new(a, b, b)).map(|out| out.y),
            xma_candle::rnn(Rnn::new(a, b)).map(|out| out.y),
            xma_candle::gru(Gru::new(a, b, a, b, a, b)).map(|out| out.y),
            xma_candle::m2rnn(M2Rnn::new(a, a, a, b, forget)).map(|out| out.y),
            xma_candle::linear_attention(LinearAttention::new(a, b, b)).map(|out| out.y),
            xma_candle::moe(Moe::new(a, a, b, b, 1).glu(None)).map(|out| out.y),
            xma_candle::route(Route::new(a, 1)).map(|out| out.weights),
            xma_candle::router_loss(RouterLoss::new(a, ids)),
        ];
        for (result, worked) in results.into_iter().zip(&mut worked) {
            match result {
                Ok(_) if device.is_cuda() && (first.contains(&0) || second.contains(&0)) => {}
                Ok(y) => {
                    assert_eq!(y.backward()?.get(a).unwrap().dims(), first);
                    *worked = true;
                }
                Err(error) => assert!(error.to_string().contains("` has "), "{error}"),
            }
        }
    }
    assert_eq!(worked, [true; 16]);
    Ok(())
}

#[test]
fn a_result_too_large_for_memory_is_an_error() -> Result<()> {
    let device = device()?;
    let x = Tensor::zeros(1 << 10, DType::F32, &device)?.broadcast_as((1 << 45, 1 << 10))?;
    let error = xma_candle::softmax(Softmax::new(&x)).expect_err("no memory is so large").to_string();
    assert!(error.contains("out of memory"), "{error}");
    Ok(())
}

#[test]
fn a_bad_label_or_offset_is_reported_once() -> Result<()> {
    let device = device_alone()?;
    let (x, weight) = (Tensor::ones((2, 1, 3), DType::F32, &device)?, Tensor::ones((1, 3, 3), DType::F32, &device)?);
    let next_call = || device.synchronize().and_then(|()| xma_candle::softmax(Softmax::new(&x)));
    let reported = |result: Result<Tensor>| if device.is_cpu() { result } else { result.and_then(|_| next_call()) };
    for label in [3, u32::MAX] {
        let labels = Tensor::new(&[[0], [label]], &device)?;
        refused(reported(xma_candle::cross_entropy(CrossEntropy::new(&x, &labels))), "cross_entropy: `labels` held");
    }
    let offsets = Tensor::new(&[0u32, 3], &device)?;
    let result = xma_candle::rnn(Rnn::new(&x, &weight).cu_seqlens(&offsets));
    refused(reported(result.map(|out| out.y)), "rnn: `cu_seqlens` held a value out of range");
    next_call().map(drop)
}

#[cfg(feature = "cuda")]
#[test]
fn inputs_share_a_device() -> Result<()> {
    let device = device()?;
    let x = Tensor::zeros(4, DType::F32, &device)?;
    let elsewhere = x.to_device(&candle_core::Device::Cpu)?;
    refused(xma_candle::swiglu(Swiglu::new(&x, &elsewhere)), "swiglu: `up` has device Cpu");
    Ok(())
}
