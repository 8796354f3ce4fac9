use super::*;

fn layer(config: AttentionConfig) -> (Stream, Attention) {
    let (stream, mut initializer) = start(DType::F32);
    (stream, Attention::new(&mut initializer, config).unwrap())
}

#[test]
fn the_projection_is_q_then_k_then_v_and_rope_turns_the_first_two() {
    let (stream, mut layer) = layer(AttentionConfig::new(2, 1, 2));
    let scaled_identities = [2.0, 0.0, 0.0, 2.0, 0.5, 0.0, 0.0, 0.5, 3.0, 0.0, 0.0, 3.0];
    for ((_, parameter), values) in layer.parameters_mut().into_iter().zip([&scaled_identities[..], &[1., 0., 0., 1.]])
    {
        parameter.set(Tensor::from_slice::<f32>(&stream, parameter.master().shape(), values).unwrap().view()).unwrap();
    }
    let x = Tensor::from_slice(&stream, &[1, 2, 2], &[1.0f32, 0.0, 0.0, 1.0]).unwrap();
    let (y, _) = layer.forward(AttentionInput::new(x)).unwrap();
    // One radian turns the second query to 2 · (−sin 1, cos 1).
    let [first, second] = [-1f32.sin(), 1.0].map(|product| (product / 2f32.sqrt()).exp());
    assert_close(&y.to_vec().unwrap(), &[3.0, 0.0, 3.0 * first / (first + second), 3.0 * second / (first + second)]);
}

#[test]
fn packed_sequences_equal_a_batch() {
    for rotary in [None, Some(RotaryConfig { rotary_dim: Some(4), interleaved: true, ..RotaryConfig::new(100.0) })] {
        let config =
            AttentionConfig { kv_heads: 2, value_size: 3, bias: true, rotary, ..AttentionConfig::new(5, 4, 6) };
        let (stream, mut layer) = layer(AttentionConfig { window: Some(3), softcap: Some(2.0), ..config });
        let mut results = |shape: &[usize], offsets: Option<Tensor>| {
            let (y, context) =
                layer.forward(AttentionInput::new(wave(&stream, shape, 0.0)).cu_seqlens(offsets)).unwrap();
            let dx = layer.backward(context, wave(&stream, shape, 1.0).view()).unwrap();
            [y.to_vec::<f32>().unwrap(), dx.to_vec().unwrap()].concat()
        };
        let offsets = Tensor::from_slice(&stream, &[3], &[0, 7, 14]).unwrap();
        assert_close(&results(&[14, 5], Some(offsets)), &results(&[2, 7, 5], None));
    }
}

#[test]
fn bad_sizes_and_inputs_are_named() {
    let (config, (_, mut initializer)) = (AttentionConfig::new(3, 4, 2), start(DType::F32));
    for (config, name) in [
        (AttentionConfig { kv_heads: 3, ..config }, "`kv_heads`"),
        (AttentionConfig { key_size: 0, ..config }, "`key_size`"),
    ] {
        assert!(Attention::new(&mut initializer, config).unwrap_err().to_string().contains(name));
    }
    let (stream, layer) = layer(config);
    for shape in [&[][..], &[3], &[2, 3], &[1, 2, 4], &[1, 1, 2, 3]] {
        assert!(layer.forward(AttentionInput::new(wave(&stream, shape, 0.0))).is_err(), "{shape:?}");
    }
    let too_few =
        AttentionInput::new(wave(&stream, &[1, 2, 3], 0.0)).positions(Tensor::from_slice(&stream, &[1], &[0]).unwrap());
    assert!(layer.forward(too_few).unwrap_err().to_string().contains("`positions`"));
}
