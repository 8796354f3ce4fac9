//! Choosing, at run time, among the backends that were built in.

use crate::{DeviceInfo, Error, Result, Stream};

/// One backend, and its devices or the reason that it has none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendStatus {
    /// The name that [`open`] takes.
    pub name: &'static str,
    /// At least one device, or an error that says what was looked for.
    pub devices: Result<Vec<DeviceInfo>>,
}

#[derive(Clone, Copy)]
struct Entry {
    devices: fn() -> Result<Vec<DeviceInfo>>,
    open: fn(usize) -> Result<Stream>,
    /// What `auto` tries.
    open_unasked: fn() -> Result<Stream>,
}

/// The entry of a backend whose feature is on.
macro_rules! built_in {
    ($feature:literal, $devices:expr, $open:expr) => {
        built_in!($feature, $devices, $open, || $open(0))
    };
    ($feature:literal, $devices:expr, $open:expr, $open_unasked:expr) => {{
        #[cfg(feature = $feature)]
        let entry = Some(Entry { devices: $devices, open: $open, open_unasked: $open_unasked });
        #[cfg(not(feature = $feature))]
        let entry = None;
        ($feature, entry)
    }};
}

/// Best first.
const BACKENDS: &[(&str, Option<Entry>)] = &[
    built_in!("cuda", xma_cuda::devices, xma_cuda::open),
    built_in!("rocm", xma_rocm::devices, xma_rocm::open),
    built_in!("wgpu", xma_wgpu::devices, xma_wgpu::open, xma_wgpu::open_hardware),
    built_in!("cpu", || Ok(vec![xma_cpu::device()]), open_cpu),
];

#[cfg(feature = "cpu")]
fn open_cpu(index: usize) -> Result<Stream> {
    match index {
        0 => xma_cpu::open(),
        _ => Err(Error::unavailable("cpu", format!("there is no device {index}; the only one is cpu:0"))),
    }
}

fn entry(name: &'static str, entry: Option<Entry>) -> Result<Entry> {
    entry.ok_or_else(|| Error::unavailable(name, format!("this build was made without the `{name}` cargo feature")))
}

/// Every backend, in the order in which `open("auto")` tries them.
pub fn backends() -> Vec<BackendStatus> {
    each_backend(|_| true).collect()
}

/// Those whose names are `wanted`. Each is probed only when it is reached.
pub(crate) fn each_backend(wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = BackendStatus> {
    let status =
        |&(name, built)| BackendStatus { name, devices: entry(name, built).and_then(|entry| (entry.devices)()) };
    BACKENDS.iter().filter(move |(name, _)| wanted(name)).map(status)
}

/// Opens a new stream on a device: `cpu`, `cuda`, `cuda:1`, `rocm`, `wgpu`, or `auto` for the best one that works.
/// `auto` never chooses a GPU that is emulated in software.
pub fn open(device: &str) -> Result<Stream> {
    if device == "auto" {
        return open_best();
    }
    let (name, index) = device.split_once(':').unwrap_or((device, "0"));
    match (BACKENDS.iter().find(|(known, _)| *known == name), index.parse()) {
        (Some(&(name, built)), Ok(index)) => (entry(name, built)?.open)(index),
        _ => {
            let names: Vec<_> = BACKENDS.iter().map(|(name, _)| *name).collect();
            let expected = format!("auto, or one of {} with an optional index, as in cuda:1", names.join(", "));
            Err(Error::invalid_argument("open", "device", format!("value {device:?}"), expected))
        }
    }
}

fn open_best() -> Result<Stream> {
    let mut reasons = Vec::new();
    for &(name, built) in BACKENDS {
        match entry(name, built).and_then(|entry| (entry.open_unasked)()) {
            Ok(stream) => return Ok(stream),
            Err(error) => reasons.push(error.to_string()),
        }
    }
    Err(Error::unavailable("every backend", reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_name_is_refused_with_the_good_ones() {
        for name in ["", "tpu", "cpu:", "cpu:-1", "cpu:x"] {
            let message = open(name).unwrap_err().to_string();
            assert!(message.contains(&format!("{name:?}")) && message.contains("cpu"), "{message}");
        }
    }

    #[test]
    fn a_missing_device_is_an_error() {
        for backend in backends() {
            let error = open(&format!("{}:4096", backend.name)).unwrap_err();
            assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        }
    }
}
