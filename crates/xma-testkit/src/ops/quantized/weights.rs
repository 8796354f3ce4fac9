//! Turns a case of an op on floats into one with a quantised weight, and back for its reference.

use std::sync::{Arc, LazyLock};

use xma_core::quantized::{Quantization, QuantizedRow, QuantizedTensor, TILE, WeightFormat, WeightTensor};
use xma_core::{Tensor, f8e4m3, f16};

use crate::ops::prelude::*;
use crate::random::Random;

/// Every format, with groups that do not divide 160 columns where it has any.
pub fn quantizations() -> impl Iterator<Item = Quantization> {
    WeightFormat::ALL.iter().map(|&format| Quantization { format, group: 64 })
}

pub const Q4K: Quantization = Quantization { format: WeightFormat::Q4K, group: 256 };
pub const Q6K: Quantization = Quantization { format: WeightFormat::Q6K, group: 256 };
pub const INT4: Quantization = Quantization { format: WeightFormat::Int4, group: 128 };

/// A row of random codes and scales, whose values are about as large as a layer's.
fn row(quantization: Quantization, inputs: usize, index: usize) -> QuantizedRow {
    use WeightFormat::*;
    let mut row = QuantizedRow::new(quantization, inputs).expect("the case's sizes are valid");
    let (random, format) = (&mut Random::new((index * inputs) as u64, "row"), quantization.format);
    let levels = (1 << format.bits()) as f32;
    let step = 3.0 / levels / (inputs as f32).sqrt();
    let about = |random: &mut Random, size: f32| size * (0.5 + random.unit() as f32);
    let signed = |random: &mut Random, size: f32| about(random, size) * random.pick(&[-1.0, 1.0]);
    let half = |value: f32| f16::from_f32(value).to_bits();
    row.codes().fill_with(|| match random.between(0, 255) as u8 {
        code if format == Fp8 && code & 127 == 127 => code - 1,
        code => code,
    });
    row.block_scales().fill_with(|| match format {
        Q4K | Q5K => u16::from_le_bytes([(); 2].map(|()| random.between(0, 63) as u8)),
        Q6K => random.between(0, 65535) as u16,
        Mxfp4 => (127.0 + step.log2()) as u16 + random.between(0, 2) as u16,
        Nvfp4 => u16::from_le_bytes([(); 2].map(|()| f8e4m3::from_f32(about(random, 0.02)).to_bits())),
        _ => half(signed(random, step)),
    });
    row.group_scales().fill_with(|| match format {
        Q4K | Q5K => {
            u32::from(half(about(random, step / 32.0))) | u32::from(half(about(random, step * levels / 64.0))) << 16
        }
        Q6K => about(random, step / 64.0).to_bits(),
        Nvfp4 => about(random, step * 100.0).to_bits(),
        _ => signed(random, step).to_bits(),
    });
    row.zeros().fill_with(|| random.between(0, levels as usize - 1) as u8);
    row
}

/// The declared ops call the operand `tiles`, and its settings have their fields' names.
fn key(name: &str, setting: &str) -> String {
    if name == "tiles" { setting.into() } else { format!("{name}_{setting}") }
}

/// Replaces the operand `dense`, which is one or more matrices, by tiles called `name`.
pub fn quantized(case: Case, [dense, name]: [&str; 2], quantization: Quantization) -> Case {
    let (matrices, outputs, inputs) = match *case.shape(dense) {
        [matrices, outputs, inputs] => (matrices, outputs, inputs),
        _ => (1, case.shape(dense)[0], case.width(dense)),
    };
    let (count, bytes) = (outputs.div_ceil(TILE), quantization.tile_layout(inputs).expect("they are valid").bytes);
    let pack = move || {
        let mut tiles = vec![0; matrices * count * bytes];
        for (matrix, output) in (0..matrices * outputs).map(|index| (index / outputs, index % outputs)) {
            let tile = &mut tiles[(matrix * count + output / TILE) * bytes..][..bytes];
            row(quantization, inputs, matrix * outputs + output).pack(output % TILE, tile);
        }
        tiles
    };
    (case.without(&format!("{dense} d{dense}")).input(name, &[matrices, count, bytes]).typed(name, DType::U8))
        .drawn(name, Values::Bytes(Arc::new(LazyLock::new(Box::new(pack)))))
        .choose(&key(name, "format"), quantization.format.name())
        .set(&key(name, "group"), quantization.group as f64)
        .set(&key(name, "outputs"), outputs as f64)
        .set(&key(name, "inputs"), inputs as f64)
}

/// Stores the columns in another order.
pub fn reordered(case: Case) -> Case {
    let inputs = case.number("inputs").expect("it is quantised") as usize;
    let order = (0..inputs).map(|column| if column % 2 == 0 { column / 2 } else { inputs - 1 - column / 2 } as f64);
    case.indices("order", &[inputs], Values::Given(order.collect()))
}

/// Lets `x` be rounded to bytes, and gives it values that this does not change.
pub fn with_bytes_for_x(case: Case) -> Case {
    case.enable("quantize_x").drawn("x", Values::Integers(-127, 128).sprinkled(127.0, 0.25).sprinkled(-127.0, 0.25))
}

/// The same for a backend that rounds to E4M3: these are a 32nd of values that it has.
pub fn with_e4m3_for_x(case: Case) -> Case {
    case.enable("quantize_x").drawn("x", Values::Integers(-14, 15).sprinkled(14.0, 0.25).sprinkled(-14.0, 0.25))
}

/// The weight `name` as a stack, if the case says where to `split` it. The second part has floats, or with `as_int8` the
/// same values in that format, which can hold those of an int4 weight.
pub fn stack(call: &Call<'_>, name: &str) -> Result<Option<[WeightTensor; 2]>> {
    let Some(((quantization, [outputs, inputs]), split)) = description(call.case, name).zip(call.case.number("split"))
    else {
        return Ok(None);
    };
    let (split, row) = (split as usize, |index| row(quantization, inputs, index));
    let first =
        QuantizedTensor::from_rows(call.stream, quantization, [1, split, inputs], |index, to| *to = row(index))?;
    let rest = if call.case.enabled("as_int8") {
        let int8 = Quantization { format: WeightFormat::Int8, ..quantization };
        WeightTensor::Quantized(QuantizedTensor::from_rows(
            call.stream,
            int8,
            [1, outputs - split, inputs],
            |index, to| {
                let mut from = row(split + index);
                to.codes().iter_mut().zip(from.codes()).for_each(|(to, from)| *to = *from & 15);
                to.group_scales().copy_from_slice(from.group_scales());
                to.zeros().copy_from_slice(from.zeros());
            },
        )?)
    } else {
        let values = Vec::from_iter((split..outputs).flat_map(|index| Vec::from_iter(row(index).values())));
        WeightTensor::Dense(Tensor::from_f32(call.stream, call.case.dtype, &[outputs - split, inputs], &values)?)
    };
    Ok(Some([WeightTensor::Quantized(first), rest]))
}

fn description(case: &Case, name: &str) -> Option<(Quantization, [usize; 2])> {
    let format = case.choice(&key(name, "format"))?.parse().expect("it is a format's name");
    let [group, outputs, inputs] = ["group", "outputs", "inputs"].map(|setting| case.number(&key(name, setting)));
    Some((Quantization { format, group: group? as usize }, [outputs? as usize, inputs? as usize]))
}

/// The weight `dense`, or the tiles `name` that stand for it.
pub fn weight<'a>(call: &Call<'a>, [dense, name]: [&str; 2]) -> ops::Weight<'a> {
    let Some((Quantization { format, group }, [outputs, inputs])) = description(call.case, name) else {
        return call.input(dense).into();
    };
    ops::Quantized::new(call.input(name), format, group, outputs, inputs).order(call.optional("order")).into()
}

/// What `reference` gives once the values of any tiles have taken their place. The rows of all the matrices make one
/// matrix, unless `are_experts`.
pub fn on_floats(
    given: &Given<'_>,
    names: &[[&str; 2]],
    are_experts: bool,
    reference: fn(&Given<'_>) -> Arrays,
) -> Arrays {
    let (mut case, mut arrays) = (given.case.clone(), given.arrays.clone());
    for &[dense, name] in names {
        let Some((quantization, [outputs, inputs])) = description(given.case, name) else { continue };
        let matrices = case.shape(name)[0];
        let mut values = vec![0.0; matrices * outputs * inputs];
        for (index, values) in values.chunks_mut(inputs).enumerate() {
            for (column, value) in row(quantization, inputs, index).values().enumerate() {
                values[given.optional("order").map_or(column, |order| order[column] as usize)] = value.into();
            }
        }
        let shape = if are_experts { vec![matrices, outputs, inputs] } else { vec![matrices * outputs, inputs] };
        case = case.without(name).input(dense, &shape);
        arrays.insert(dense.into(), values);
    }
    reference(&Given { case: &case, arrays })
}
