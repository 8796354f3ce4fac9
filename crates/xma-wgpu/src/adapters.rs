//! Finding adapters, and opening a device on one.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use wgpu::DeviceType;
use xma_core::backend::DeviceInfo;
use xma_core::{Error, Result, Stream};

use crate::backend::Wgpu;
use crate::cooperative::Cooperative;
use crate::device::{Device, wait_for};
use crate::{NAME, lock};

/// The end of a message that finds no GPU.
const DX12_NEEDS: &str = match cfg!(windows) {
    true => "; DX12 needs dxcompiler.dll, of DXC 1.8.2502 or later, beside the program or on PATH",
    false => "",
};

/// Best first, so a software adapter is number 0 only where there is no other.
static ADAPTERS: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
    let (backends, flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
    let mut settings =
        wgpu::InstanceDescriptor { backends, flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    // Left to itself, wgpu falls back to FXC, which the kernels are not written for. DX12 is better left out.
    settings.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::default_dynamic_dxc();
    let mut adapters = wait_for(wgpu::Instance::new(settings.with_env()).enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
});

/// The streams of an adapter share a device, and so its compiled shaders.
static OPENED: Mutex<BTreeMap<usize, Arc<Device>>> = Mutex::new(BTreeMap::new());

fn adapters() -> Result<&'static [wgpu::Adapter]> {
    match ADAPTERS.as_slice() {
        [] => Err(Error::unavailable(NAME, format!("no Metal, Vulkan or DX12 adapter was found{DX12_NEEDS}"))),
        adapters => Ok(adapters),
    }
}

pub(crate) fn describe(index: usize, adapter: &wgpu::AdapterInfo) -> DeviceInfo {
    let software = if adapter.device_type == DeviceType::Cpu { " in software" } else { "" };
    let driver = format!("{:?}{software}, {} {}", adapter.backend, adapter.driver, adapter.driver_info);
    DeviceInfo::new(NAME, index, &adapter.name, driver.trim_end_matches([' ', ',']))
}

/// Every adapter, with those that run in software last.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(adapters()?.iter().enumerate().map(|(index, adapter)| describe(index, &adapter.get_info())).collect())
}

/// Opens a new stream on one of [`devices`].
pub fn open(index: usize) -> Result<Stream> {
    let adapters = adapters()?;
    let adapter = adapters.get(index).ok_or_else(|| {
        Error::unavailable(NAME, format!("there is no device {index}; the last is wgpu:{}", adapters.len() - 1))
    })?;
    let mut opened = lock(&OPENED);
    let device = match opened.get(&index).filter(|device| device.check().is_ok()) {
        Some(device) => Arc::clone(device),
        None => Arc::new(request(index, adapter)?),
    };
    opened.insert(index, Arc::clone(&device));
    Ok(Stream::new(Wgpu::new(device)?))
}

/// Opens the best adapter, unless it runs in software: the CPU backend is faster than that.
pub fn open_hardware() -> Result<Stream> {
    match adapters()?[0].get_info() {
        best if best.device_type == DeviceType::Cpu => Err(Error::unavailable(
            NAME,
            format!("{} runs in software, and is only opened by name{DX12_NEEDS}", best.name),
        )),
        _ => open(0),
    }
}

fn request(index: usize, adapter: &wgpu::Adapter) -> Result<Device> {
    let mut settings = wgpu::DeviceDescriptor { label: Some("xma"), ..Default::default() };
    if adapter.get_info().device_type == DeviceType::Cpu {
        // Large blocks would be cleared by the host each time that one is taken.
        settings.memory_hints = wgpu::MemoryHints::MemoryUsage;
    }
    let mut cooperative = None;
    let is_set_to = |name, value: &str| std::env::var_os(name).is_some_and(|set| set == value);
    if !is_set_to("XMA_WGPU_BASELINE", "1") {
        settings.required_features = adapter.features() & wgpu::Features::SUBGROUP;
        settings.required_limits = adapter.limits();
        cooperative = Cooperative::of(adapter).filter(|_| !is_set_to("XMA_WGPU_COOPERATIVE", "0"));
    }
    if cooperative.is_some() {
        settings.required_features |= Cooperative::FEATURES;
        // SAFETY: the kernels use the feature with a shape that the adapter offers, on their own workgroup memory.
        settings.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    let (device, queue) = match cooperative.as_mut().and_then(|matrices| matrices.open_with_bf16(adapter, &settings)) {
        Some(opened) => opened,
        None => wait_for(adapter.request_device(&settings)).map_err(|error| Error::unavailable(NAME, error))?,
    };
    let device = Device::new(index, device, queue, cooperative)?;
    let lost = Arc::clone(&device.lost);
    device.raw.set_device_lost_callback(move |reason, message| _ = lost.set(format!("{reason:?} {message}")));
    Ok(device)
}
