//! Which of an adapter's cooperative matrices the kernels use. Mirrors prelude/matrices.wgsl.

use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::Features;
use xma_core::DType;

use crate::launch::Launch;

/// Square 16-bit matrices with f32 sums.
#[derive(Clone, Copy)]
pub(crate) struct Cooperative {
    pub edge: usize,
    pub subgroup_size: usize,
    has_bf16: bool,
}

impl Cooperative {
    pub const FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(Features::SHADER_F16)
        .union(Features::SUBGROUP)
        .union(Features::PASSTHROUGH_SHADERS);

    /// The largest that suits. The kernels count on their subgroups' size, which wgpu cannot choose, so the adapter
    /// must have only one. Their loads from vectors are SPIR-V's.
    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        let (info, limits, offered) = (adapter.get_info(), adapter.limits(), adapter.cooperative_matrix_properties());
        let is_possible = adapter.features().contains(Self::FEATURES)
            && info.backend == wgpu::Backend::Vulkan
            && info.subgroup_min_size == info.subgroup_max_size
            // Below this, lavapipe lists matrices that it cannot turn on.
            && info.subgroup_min_size >= 8
            && limits.max_compute_workgroup_storage_size >= 32768;
        let is_offered = |edge: &u32| {
            offered
                .iter()
                .any(|it| [it.m_size, it.n_size, it.k_size] == [*edge; 3] && (it.ab_type, it.cr_type) == (F16, F32))
        };
        let edge = [16, 8].into_iter().find(is_offered).filter(|_| is_possible)?;
        let (edge, subgroup_size) = (edge as usize, info.subgroup_max_size as usize);
        // A lane takes four or eight neighbours in a row of a matrix.
        let is_shared_out = [4 * subgroup_size, 8 * subgroup_size].contains(&(edge * edge));
        let has_threads = 8 * subgroup_size <= limits.max_compute_workgroup_size_x as usize;
        (is_shared_out && has_threads).then_some(Self { edge, subgroup_size, has_bf16: false })
    }

    /// Opens the device with matrices of bf16 too, if it has them.
    #[cfg(any(windows, target_os = "linux"))]
    pub fn open_with_bf16(
        &mut self,
        adapter: &wgpu::Adapter,
        settings: &wgpu::DeviceDescriptor<'_>,
    ) -> Option<(wgpu::Device, wgpu::Queue)> {
        crate::bfloat::open(adapter, settings, self.edge).inspect(|_| self.has_bf16 = true)
    }

    #[cfg(not(any(windows, target_os = "linux")))]
    pub fn open_with_bf16(
        &mut self,
        _: &wgpu::Adapter,
        _: &wgpu::DeviceDescriptor<'_>,
    ) -> Option<(wgpu::Device, wgpu::Queue)> {
        None
    }

    pub fn takes(&self, dtype: DType) -> bool {
        dtype == DType::F16 || (dtype == DType::BF16 && self.has_bf16)
    }

    /// Gives a launch its subgroups, and matrices of `dtype`.
    pub fn describe(self, launch: Launch<'_>, subgroups: usize, dtype: DType) -> Launch<'_> {
        (launch.threads(subgroups * self.subgroup_size).constant("MATRIX", self.edge))
            .constant("SUBGROUP", self.subgroup_size)
            .constant("IN_BF16", (dtype == DType::BF16).into())
    }
}
