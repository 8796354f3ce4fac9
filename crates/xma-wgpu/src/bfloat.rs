//! Cooperative matrices of bf16, through `VK_KHR_shader_bfloat16`, of which wgpu and ash know nothing yet.

use std::ffi::{CStr, c_void};

use ash::vk;
use wgpu::hal::api::Vulkan;

const EXTENSION: &CStr = c"VK_KHR_shader_bfloat16";
/// The extension's first value in any enumeration: its structure's type, and its type of component.
const FIRST_VALUE: i32 = 1_000_141_000;

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
struct Features {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    has_type: vk::Bool32,
    has_dot_product: vk::Bool32,
    has_matrices: vk::Bool32,
}

// SAFETY: the structure has Vulkan's layout, and the extension lets it extend this one.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}

/// Opens the device with the extension, if it multiplies square bf16 matrices of side `edge` with f32 sums. The
/// adapter must have cooperative matrices.
pub(crate) fn open(
    adapter: &wgpu::Adapter,
    settings: &wgpu::DeviceDescriptor<'_>,
    edge: usize,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: nothing of the adapter is destroyed.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    if !raw.physical_device_capabilities().supports_extension(EXTENSION) {
        return None;
    }
    let instance = raw.shared_instance();
    let matrices = ash::khr::cooperative_matrix::Instance::new(instance.entry(), instance.raw_instance());
    // SAFETY: the physical device is this instance's, and has the extension of the query.
    let offered = unsafe { matrices.get_physical_device_cooperative_matrix_properties(raw.raw_physical_device()) };
    let suits = |it: &vk::CooperativeMatrixPropertiesKHR<'_>| {
        [it.m_size, it.n_size, it.k_size] == [edge as u32; 3]
            && [it.a_type, it.b_type] == [vk::ComponentTypeKHR::from_raw(FIRST_VALUE); 2]
            && [it.c_type, it.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2]
            && it.scope == vk::ScopeKHR::SUBGROUP
    };
    offered.ok()?.iter().find(|it| suits(it))?;

    let mut features = Features {
        s_type: vk::StructureType::from_raw(FIRST_VALUE),
        p_next: std::ptr::null_mut(),
        has_type: vk::TRUE,
        has_dot_product: vk::FALSE,
        has_matrices: vk::TRUE,
    };
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = settings;
    let features = &mut features;
    // SAFETY: the features and limits are the adapter's own, and the callback only adds to them.
    let opened = unsafe {
        raw.open_with_callback(
            *required_features,
            required_limits,
            memory_hints,
            Some(Box::new(move |arguments| {
                arguments.extensions.push(EXTENSION);
                *arguments.create_info = arguments.create_info.push_next(features);
            })),
        )
    };
    // SAFETY: the device was opened on this adapter, with these settings.
    unsafe { adapter.create_device_from_hal(opened.ok()?, settings) }.ok()
}
