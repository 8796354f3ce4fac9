//! Cases from `spec/golden`, whose results PyTorch computed in f64 from `spec/reference.py`.

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use xma_core::DType;

use crate::case::Case;
use crate::cases::{Cases, FLOATS};
use crate::encoding::decode_all;

/// Embeds golden files, so that the suite's binary runs anywhere.
macro_rules! golden {
    ($($name:literal),+) => {
        &[$(($name, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../spec/golden/", $name, ".safetensors")))),+]
    };
}
pub(crate) use golden;

impl Cases {
    /// `empty` gives a case with no operands yet.
    pub fn golden(&mut self, files: &[(&str, &[u8])], empty: impl Fn(DType) -> Case) {
        for (name, bytes) in files {
            for dtype in FLOATS {
                let case = read(bytes, empty(dtype)).unwrap_or_else(|error| panic!("golden file {name}: {error}"));
                // One dtype is enough for slow tools, which compile anew for each.
                let add = if dtype == DType::F32 { Self::small } else { Self::medium };
                add(self, format!("golden {name}"), case);
            }
        }
    }
}

fn read(bytes: &[u8], mut case: Case) -> Result<Case, Box<dyn std::error::Error>> {
    let mut tensors = SafeTensors::deserialize(bytes)?.tensors();
    tensors.sort_by(|(first, _), (second, _)| first.cmp(second));
    for (key, tensor) in tensors {
        let (group, name) = key.split_once('.').ok_or("a tensor without a group")?;
        // The reference gives some outputs the names of inputs.
        let name = match (group, name) {
            ("out" | "dout", "residual") => "sum",
            ("out" | "dout", "state") => "final_state",
            _ => name,
        };
        let is_loss = name == "loss";
        let name = &format!("{}{name}", if group.starts_with('d') { "d" } else { "" });
        let stored = if tensor.dtype() == Dtype::I64 { DType::I64 } else { DType::F32 };
        let values = decode_all(stored, tensor.data());
        case = match group {
            "in" | "dout" => case.input(name, tensor.shape()).holding(name, &values),
            _ => case.output(name, tensor.shape()).expecting(name, &values),
        };
        case = case.when(is_loss || stored.is_index(), |case| case.typed(name, stored));
    }
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let options = header.metadata().as_ref().and_then(|metadata| metadata.get("options")).ok_or("no options")?;
    for (option, value) in serde_json::from_str::<serde_json::Map<String, Value>>(options)? {
        case = match value {
            Value::String(name) => case.choose(&option, &name),
            Value::Null => case.choose(&option, "none"),
            Value::Bool(is_on) => case.when(is_on, |case| case.enable(&option)),
            number => case.set(&option, number.as_f64().ok_or("an option that is no name or number")?),
        };
    }
    Ok(case)
}
