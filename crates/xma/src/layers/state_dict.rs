//! Modules as safetensors files, with the keys of PyTorch's `state_dict`.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Module;
use crate::{DType, Error, Result, Tensor};

/// The module's f32 weights as a safetensors file. Waits for the device.
///
/// The PyTorch module of the same name and sizes loads it with `load_state_dict`, as does upstream XMA's.
pub fn to_safetensors(module: &(impl Module + ?Sized)) -> Result<Vec<u8>> {
    let mut tensors: Vec<(_, _, _, Vec<u8>)> = Vec::new();
    for (name, parameter) in module.parameters() {
        let bytes = parameter.master().to_vec()?.into_iter().flat_map(f32::to_le_bytes).collect();
        tensors.push((name, Dtype::F32, parameter.master().shape().to_vec(), bytes));
    }
    for (name, values) in module.constants() {
        tensors.push((name, Dtype::I32, vec![values.len()], values.into_iter().flat_map(i32::to_le_bytes).collect()));
    }
    let views =
        tensors.iter().map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    (views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None))).map_err(|cause| {
        Error::invalid_argument("to_safetensors", "module", format!("weights that cannot be saved ({cause})"), "others")
    })
}

/// Sets the module's weights from a safetensors file that has exactly its keys and shapes, in f32, f16 or bf16.
///
/// A file that is refused changes nothing.
pub fn load_safetensors(module: &mut (impl Module + ?Sized), file: &[u8]) -> Result<()> {
    let refuse = |given: String, expected: &str| Error::invalid_argument("load_safetensors", "file", given, expected);
    let file = SafeTensors::deserialize(file)
        .map_err(|cause| refuse(format!("contents that cannot be read ({cause})"), "a whole safetensors file"))?;
    let (constants, parameters) = (module.constants(), module.parameters_mut());
    let known: Vec<_> = constants.iter().map(|(name, _)| name).chain(parameters.iter().map(|(name, _)| name)).collect();
    if let Some(name) = file.names().into_iter().filter(|name| !known.iter().any(|known| known == name)).min() {
        return Err(refuse(format!("the key `{name}`"), "only the module's keys"));
    }
    let found = parameters.iter().map(|(name, parameter)| {
        let shape = parameter.master.shape();
        let expected = format!("floats of shape {shape:?}");
        let tensor = file.tensor(name).map_err(|_| refuse(format!("no `{name}`"), &expected))?;
        let floats = [(Dtype::F32, DType::F32), (Dtype::F16, DType::F16), (Dtype::BF16, DType::BF16)];
        match floats.into_iter().find(|(saved, _)| *saved == tensor.dtype()) {
            Some((_, dtype)) if tensor.shape() == shape => Ok((dtype, tensor)),
            _ => Err(refuse(format!("`{name}` as {} {:?}", tensor.dtype(), tensor.shape()), &expected)),
        }
    });
    let found = found.collect::<Result<Vec<_>>>()?;
    parameters.into_iter().zip(found).try_for_each(|((_, parameter), (dtype, tensor))| {
        parameter.set(Tensor::from_bytes(parameter.stream(), dtype, tensor.shape(), tensor.data())?.view())
    })
}
