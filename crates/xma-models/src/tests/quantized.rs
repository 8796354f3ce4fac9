//! The ways in which readers of quantised safetensors have gone wrong, each with its right values.

use safetensors::Dtype::{self, F8_E4M3, F16, F32, I32, U8};
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use xma::quantized::{Quantize, QuantizedRow};
use xma::{DType, Stream, f8e4m3, f16};

use super::fixture::Fixture;
use super::{assert_refused, cpu};
use crate::hub::json::JsonFile;
use crate::hub::quantized::{QuantizedFiles, Schemes};
use crate::hub::weight_files::{Layout, WeightFiles};
use crate::model::loading::Source;
use crate::{Decoder, DecoderOptions, LanguageModel, ModelConfig};

/// The name, dtype and shape of a tensor, and the bytes that it repeats.
type Part<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

/// The first value of each row of the weight of a layer that has these parts.
fn first_column(settings: Value, parts: &[Part<'_>], shape: [usize; 2]) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let repeated = |(_, dtype, shape, bytes): &Part<'_>| {
        Vec::from_iter(bytes.iter().copied().cycle().take(shape.iter().product::<usize>() * dtype.bitsize() / 8))
    };
    let contents = Vec::from_iter(parts.iter().map(repeated));
    let views = parts.iter().zip(&contents).map(|((name, dtype, shape, _), bytes)| {
        (format!("layer.{name}"), TensorView::new(*dtype, shape.to_vec(), bytes).unwrap())
    });
    std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    let config = JsonFile::parse(folder.path(), &json!({ "quantization_config": settings }).to_string()).unwrap();
    let layout = Layout::find(folder.path(), &config).unwrap();
    let files = WeightFiles::open(folder.path(), &layout, |name| Some(name.into())).unwrap();
    let mut files = QuantizedFiles::new(files, Schemes::read(&config).unwrap());
    let stored = files.take_quantized("layer.weight", &shape).unwrap().unwrap();
    files.check_all_taken().unwrap();
    let mut row = QuantizedRow::new(stored.quantization, shape[1]).unwrap();
    let first = |index| {
        (stored.fill)(index, &mut row);
        row.values().next().unwrap()
    };
    (0..shape[0]).map(first).collect()
}

const HALF: [u8; 2] = f16::from_f32_const(0.5).to_le_bytes();

fn gptq(version: &str, zeros: u32) -> Vec<f32> {
    let zeros = zeros.to_le_bytes();
    let parts: [Part<'_>; 3] =
        [("qweight", I32, &[4, 8], &[0x99]), ("qzeros", I32, &[1, 1], &zeros), ("scales", F16, &[1, 8], &HALF)];
    first_column(json!({ "quant_method": "gptq", "bits": 4, "checkpoint_format": version }), &parts, [8, 32])
}

#[test]
fn gptqs_first_version_stores_zeros_less_one() {
    assert_eq!(gptq("gptq", 0x7777_7777), [0.5; 8]);
    assert_eq!(gptq("gptq_v2", 0x7777_7777), [1.0; 8]);
    // As GPTQModel writes a zero of 0.
    assert_eq!(gptq("gptq", 0x8888_8808 - 0x1111_1111), [0.5, 4.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]);
}

#[test]
fn awqs_zero_of_0_does_not_wrap_and_its_outputs_are_interleaved() {
    let awq = |codes: u32| {
        let codes = codes.to_le_bytes();
        let parts: [Part<'_>; 3] =
            [("qweight", I32, &[32, 1], &codes), ("qzeros", I32, &[1, 1], &[0]), ("scales", F16, &[1, 8], &HALF)];
        first_column(json!({ "quant_method": "awq" }), &parts, [8, 32])
    };
    assert_eq!(awq(0x3333_3333), [1.5; 8]);
    assert_eq!(awq(0x7531_6420), [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5]);
}

#[test]
fn nvfp4s_tensor_scale_multiplies_in_modelopt_and_divides_in_compressed_tensors() {
    let nvfp4 = |settings: &Value, [codes, of_tensor]: [&str; 2], scale: f32| {
        let (two, scale) = ([f8e4m3::from_f32(2.0).to_bits()], scale.to_le_bytes());
        let parts: [Part<'_>; 3] =
            [(codes, U8, &[1, 16], &[0x77]), ("weight_scale", F8_E4M3, &[1, 2], &two), (of_tensor, F32, &[], &scale)];
        first_column(settings.clone(), &parts, [1, 32])[0]
    };
    let modelopt = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" });
    assert_eq!([4.0, 8.0].map(|scale| nvfp4(&modelopt, ["weight", "weight_scale_2"], scale)), [48.0, 96.0]);
    let compressed = json!({
        "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized",
        "config_groups": { "all": { "weights": { "type": "float", "num_bits": 4, "group_size": 16 } } },
    });
    assert_eq!([4.0, 8.0].map(|scale| nvfp4(&compressed, ["weight_packed", "weight_global_scale"], scale)), [3.0, 1.5]);
}

#[test]
fn the_size_of_a_block_is_the_configs() {
    let (one, scales) = ([f8e4m3::from_f32(1.0).to_bits()], [1f32, 2.0].map(f32::to_le_bytes));
    let parts: [Part<'_>; 2] =
        [("weight", F8_E4M3, &[130, 128], &one), ("weight_scale_inv", F32, &[2, 1], scales.as_flattened())];
    let values = first_column(json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), &parts, [130, 128]);
    assert_eq!(values, [&[1.0; 128][..], &[2.0; 2]].concat());
}

#[test]
fn a_model_is_not_too_large_if_it_fits_once_quantised() {
    let mut config = Fixture::new().config;
    for key in ["hidden_size", "intermediate_size"] {
        config[key] = 4096.into();
    }
    let floats = ModelConfig::parse(&config.to_string()).unwrap();
    config["quantization_config"] = json!({ "quant_method": "awq" });
    let stored = ModelConfig::parse(&config.to_string()).unwrap();
    let share = |config: &ModelConfig| {
        config.least_weight_bytes(DType::BF16).map(|bytes| 100 * bytes / floats.weight_bytes(DType::BF16))
    };
    assert_eq!(share(&stored).unwrap(), 25);
    assert_eq!(share(&floats.clone().quantize(Quantize::Fp8)).unwrap(), 50);
    assert_refused(share(&stored.quantize(Quantize::Int4)), &["`quantize`", "quantised already"]);
}

#[test]
fn rounded_weights_take_the_bytes_that_were_foreseen() {
    for &mode in Quantize::ALL {
        // Its `down_proj` has 48 columns, and stays in floats.
        let mut fixture = Fixture::new();
        fixture.config["tie_word_embeddings"] = true.into();
        fixture.tensors.remove("lm_head.weight");
        let model = LanguageModel::load_with(&cpu(), fixture.save(2), None, Some(mode)).unwrap();
        let foreseen = model.config().weight_bytes(DType::F32);
        // The last tile of the embedding is padded with 8 rows.
        let row_bytes = if mode == Quantize::Fp8 { 40 } else { 48 };
        assert_eq!(model.bytes_per_token(), foreseen + 8 * row_bytes, "{mode:?}");
    }
}

#[test]
fn a_simulated_gpu_agrees_with_the_cpu_on_rounded_weights_and_an_fp8_cache() {
    let mut fixture = Fixture::new();
    // Values near 1e-3, which a scale of 1 would mostly lose.
    for (name, (_, values)) in &mut fixture.tensors {
        let factor = [("v_proj", 1e-3), ("o_proj", 1e3)].into_iter().find(|(part, _)| name.contains(part));
        values.iter_mut().for_each(|value| *value *= factor.map_or(1.0, |(_, factor)| factor));
    }
    let logits = |stream: &Stream, dtype, cache_dtype| {
        let model = LanguageModel::load_with(stream, fixture.save(1), Some(dtype), Some(Quantize::Int4)).unwrap();
        let mut decoder = Decoder::new(&model, DecoderOptions { cache_dtype, ..DecoderOptions::new(1, 8) }).unwrap();
        decoder.add(&[3, 1, 4, 1, 5]).unwrap();
        decoder.step().unwrap();
        decoder.logits().unwrap().to_f32_vec().unwrap()
    };
    let gpu = xma_sim::Simulator::new(xma_gpu::Platform::Nvidia, 99 << 10).open().unwrap();
    let (found, expected) = (logits(&gpu, DType::BF16, Some(DType::F8E4M3)), logits(&cpu(), DType::F32, None));
    let error: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let error = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(error < 0.06, "off by {error}");
}
