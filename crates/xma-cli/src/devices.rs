use xma::DeviceInfo;

use crate::{Result, print};

pub fn run() -> Result<()> {
    for backend in xma::backends() {
        match backend.devices {
            Ok(devices) => devices.iter().try_for_each(|device| print(describe(device)))?,
            Err(reason) => print(reason)?,
        }
    }
    Ok(())
}

pub fn describe(device: &DeviceInfo) -> String {
    let memory = device.memory.map(|bytes| format!(", {:.1} GiB", bytes as f64 / f64::from(1 << 30)));
    format!("{device}  {}{} ({})", device.name, memory.unwrap_or_default(), device.driver)
}
