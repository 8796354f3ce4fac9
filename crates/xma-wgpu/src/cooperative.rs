//! Which of an adapter's cooperative matrices the f16 product uses. Mirrors matmul_cooperative.wgsl.

use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::Features;

use crate::launch::Launch;

/// Square f16 matrices with f32 sums.
#[derive(Clone, Copy)]
pub(crate) struct Cooperative {
    edge: usize,
    subgroup_size: usize,
}

impl Cooperative {
    pub const FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(Features::SHADER_F16)
        .union(Features::SUBGROUP)
        .union(Features::PASSTHROUGH_SHADERS);

    /// The largest that suits. The kernel needs exactly eight subgroups, and wgpu cannot choose their size, so the
    /// adapter must have only one. Its loads from vectors are SPIR-V's.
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
        let chosen = Self { edge: edge as usize, subgroup_size: info.subgroup_max_size as usize };
        (chosen.loads(1) > 0 && chosen.threads() <= limits.max_compute_workgroup_size_x as usize).then_some(chosen)
    }

    /// The launch on these matrices, and the side of its tile, which a `span` of 2 doubles.
    pub fn describe(self, launch: Launch<'_>, span: usize) -> (Launch<'_>, usize) {
        let launch = launch.in_file("basic/matmul_cooperative").threads(self.threads()).constant("MATRIX", self.edge);
        (
            launch.constant("DOWN", 2 * span).constant("ACROSS", span).constant("LOADS", self.loads(span)),
            4 * span * self.edge,
        )
    }

    fn threads(self) -> usize {
        8 * self.subgroup_size
    }

    /// The packs of each operand that a thread brings for a stage.
    fn loads(self, span: usize) -> usize {
        span * self.edge * self.edge / self.threads()
    }
}
