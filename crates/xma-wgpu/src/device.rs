//! A wgpu device whose failures are errors, and the shaders compiled for it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use wgpu::ErrorFilter;
use xma_core::backend::DeviceInfo;
use xma_core::{DType, Error, Result};

use crate::bindings::MOST_BINDINGS;
use crate::cooperative::Cooperative;
use crate::link::{Access, Variant};
use crate::pace::Pace;
use crate::{NAME, adapters, lock, spirv};

pub(crate) struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: DeviceInfo,
    pub limits: wgpu::Limits,
    pub is_software: bool,
    pub pace: Pace,
    /// The largest workgroup: a power of two.
    pub most_threads: usize,
    has_subgroups: bool,
    pub cooperative: Option<Cooperative>,
    /// Why the device was lost, once it is.
    pub lost: Arc<OnceLock<String>>,
    pipelines: Mutex<HashMap<Variant, Pipeline>>,
    ledger_pipeline: OnceLock<Result<Pipeline>>,
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroupLayout,
}

/// Outside a browser, wgpu's futures are ready at once.
pub(crate) fn wait_for<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::yield_now(),
        }
    }
}

impl Device {
    pub fn new(index: usize, raw: wgpu::Device, queue: wgpu::Queue, cooperative: Option<Cooperative>) -> Result<Self> {
        let (limits, adapter) = (raw.limits(), raw.adapter_info());
        let needs = [
            ("storage buffers", limits.max_storage_buffers_per_shader_stage, MOST_BINDINGS as u32),
            ("threads in a workgroup", limits.max_compute_invocations_per_workgroup, 256),
            ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, 16384),
        ];
        if let Some((what, has, needed)) = needs.into_iter().find(|(_, has, needed)| has < needed) {
            return Err(Error::unavailable(NAME, format!("{} allows {has} {what}; {needed} are needed", adapter.name)));
        }
        let (info, is_software) = (adapters::describe(index, &adapter), adapter.device_type == wgpu::DeviceType::Cpu);
        let allowed = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        // Metal allows fewer threads than its limit to a kernel that takes many registers.
        let most_threads = if adapter.backend == wgpu::Backend::Metal { 256 } else { 1 << allowed.ilog2() };
        // MoltenVK can report subgroups wider than those that it runs, and threads are numbered by their subgroup.
        let is_moltenvk = cfg!(target_vendor = "apple") && adapter.backend == wgpu::Backend::Vulkan;
        Ok(Self {
            has_subgroups: raw.features().contains(wgpu::Features::SUBGROUP) && !is_moltenvk,
            raw,
            queue,
            info,
            limits,
            is_software,
            pace: Pace::of(&adapter),
            most_threads,
            cooperative,
            lost: Arc::default(),
            pipelines: Mutex::default(),
            ledger_pipeline: OnceLock::new(),
        })
    }

    /// A binding starts on a multiple of these bytes.
    pub fn binding_alignment(&self) -> usize {
        self.limits.min_storage_buffer_offset_alignment.max(16) as usize
    }

    /// The cooperative matrices that can multiply these, which must have one dtype.
    pub fn matrices_for(&self, dtypes: &[DType]) -> Option<Cooperative> {
        self.cooperative.filter(|matrices| dtypes.iter().all(|&dtype| dtype == dtypes[0] && matrices.takes(dtype)))
    }

    pub fn workgroup_bytes(&self) -> usize {
        self.limits.max_compute_workgroup_storage_size as usize
    }

    pub fn most_bindings(&self) -> usize {
        // Metal counts the arguments and the bindings' sizes among its buffers.
        (self.limits.max_storage_buffers_per_shader_stage as usize).min(2 * MOST_BINDINGS)
    }

    pub fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |why| Err(Error::device(NAME, format!("the device was lost: {}", why.trim()))))
    }

    /// Makes calls to wgpu, which would otherwise panic on an error.
    pub fn attempt<T>(&self, what: &str, calls: impl FnOnce() -> T) -> Result<T> {
        self.attempt_or(calls, |error| failed(what, error))
    }

    pub fn attempt_or<T>(&self, calls: impl FnOnce() -> T, explain: impl FnOnce(wgpu::Error) -> Error) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.raw.push_error_scope(filter));
        let value = calls();
        let error = scopes.into_iter().rev().fold(None, |found, scope| found.or(wait_for(scope.pop())));
        self.check()?;
        error.map_or(Ok(value), |error| Err(explain(error)))
    }

    /// Runs the callbacks of finished work. No error scope covers this call: wgpu panics if the driver fails in it.
    pub fn poll(&self, how: wgpu::PollType) -> Result<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.raw.poll(how)));
        if outcome.is_err() {
            _ = self.lost.set("the driver failed while work was awaited".into());
        }
        self.check()?;
        outcome.ok().transpose().map(drop).map_err(|error| Error::device(NAME, format!("waiting failed: {error}")))
    }

    pub fn buffer(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        self.create_buffer(size, usage, false)
    }

    /// A buffer from which the device can copy `bytes`, which are whole words.
    pub fn staged(&self, bytes: &[u8]) -> Result<wgpu::Buffer> {
        let usage = wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC;
        let buffer = self.create_buffer(bytes.len() as u64, usage, true)?;
        buffer.get_mapped_range_mut(..).map_err(|why| failed("writing", why))?.copy_from_slice(bytes);
        self.attempt("writing", || buffer.unmap()).map(|()| buffer)
    }

    fn create_buffer(&self, size: u64, usage: wgpu::BufferUsages, mapped_at_creation: bool) -> Result<wgpu::Buffer> {
        let settings = wgpu::BufferDescriptor { label: Some("xma"), size, usage, mapped_at_creation };
        self.attempt_or(
            || self.raw.create_buffer(&settings),
            |error| match error {
                wgpu::Error::OutOfMemory { .. } => Error::out_of_memory(NAME, size as usize),
                other => Error::device(NAME, format!("making a buffer failed: {other}")),
            },
        )
    }

    /// Gives a pipeline its bindings, in order.
    pub fn bind<'a>(
        &self,
        pipeline: &Pipeline,
        buffers: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
    ) -> Result<wgpu::BindGroup> {
        let entry =
            |(buffer, binding)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(buffer) };
        let entries: Vec<_> = buffers.into_iter().zip(0..).map(entry).collect();
        let group = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.bindings, entries: &entries };
        self.attempt("binding buffers", || self.raw.create_bind_group(&group))
    }

    pub fn ledger_pipeline(&self) -> Result<Pipeline> {
        let compile = || {
            let (what, source) = ("compiling the ledger", include_str!("../shaders/ledger.wgsl"));
            save("ledger.main", source)?;
            let module = self.module_from_wgsl(what, source, false)?;
            self.attempt(what, || self.assemble("ledger", &module, &[Access::Write]))
        };
        self.ledger_pipeline.get_or_init(compile).clone()
    }

    pub fn pipeline(&self, variant: Variant) -> Result<Pipeline> {
        if let Some(pipeline) = lock(&self.pipelines).get(&variant) {
            return Ok(pipeline.clone());
        }
        let name = format!("{}.{}", variant.kernel.file, variant.kernel.function);
        let source = variant.link(self.has_subgroups);
        save(&name, &source)?;
        let what = format!("compiling {name}");
        let module = match variant.constant("IN_BF16") {
            Some(in_bf16) => self.module_from_spirv(&what, &source, in_bf16 != 0)?,
            None => self.module_from_wgsl(&what, &source, variant.is_tuned)?,
        };
        let pipeline = self.attempt(&what, || self.assemble(&name, &module, &variant.buffers))?;
        lock(&self.pipelines).insert(variant, pipeline.clone());
        Ok(pipeline)
    }

    fn module_from_wgsl(&self, what: &str, source: &str, is_tuned: bool) -> Result<wgpu::ShaderModule> {
        let shader = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // The counters that wgpu adds keep loops from being unrolled, which lavapipe takes seconds to compile.
        let (force_loop_bounding, bounds_checks) = (self.is_software, !is_tuned);
        let checked = wgpu::ShaderRuntimeChecks::checked();
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding, bounds_checks, ..checked };
        // What is wrong with a shader is not in wgpu's error.
        let mut remarks = String::new();
        let module = self.attempt(what, || {
            // SAFETY: every loop of the kernels ends, and a tuned kernel keeps its indices in range.
            let module = unsafe { self.raw.create_shader_module_trusted(shader, checks) };
            remarks.extend(wait_for(module.get_compilation_info()).messages.into_iter().map(|remark| remark.message));
            module
        });
        module.map_err(|error| if remarks.is_empty() { error } else { failed(what, remarks) })
    }

    fn module_from_spirv(&self, what: &str, source: &str, in_bf16: bool) -> Result<wgpu::ShaderModule> {
        let words = spirv::translate(source, self.is_software, in_bf16).map_err(|why| failed(what, why))?;
        let entry = wgpu::PassthroughShaderEntryPoint { name: "main_with_subgroups".into(), workgroup_size: (0, 0, 0) };
        let shader = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: vec![entry].into(),
            spirv: Some(words.into()),
            ..Default::default()
        };
        // SAFETY: naga has validated the kernel, which is a tuned one, and whose bindings are those of its layout.
        self.attempt(what, || unsafe { self.raw.create_shader_module_passthrough(shader) })
    }

    fn assemble(&self, name: &str, module: &wgpu::ShaderModule, buffers: &[Access]) -> Pipeline {
        let label = Some(name);
        let storage =
            buffers.iter().map(|&access| wgpu::BufferBindingType::Storage { read_only: access == Access::Read });
        let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> =
            [wgpu::BufferBindingType::Uniform].into_iter().chain(storage).zip(0..).map(entry).collect();
        let bindings = self.raw.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layout =
            wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&bindings)], immediate_size: 0 };
        let raw = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.raw.create_pipeline_layout(&layout)),
            module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { raw, bindings }
    }
}

fn failed(what: &str, why: impl std::fmt::Display) -> Error {
    Error::device(NAME, format!("{what} failed: {why}"))
}

/// Keeps a copy of a shader, if the environment names a folder for that.
fn save(name: &str, source: &str) -> Result<()> {
    let Some(folder) = std::env::var_os("XMA_WGPU_SAVE_SHADERS") else { return Ok(()) };
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let path = std::path::Path::new(&folder).join(format!("{}.{:016x}.wgsl", name.replace('/', "."), hasher.finish()));
    let saved = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, source));
    saved.map_err(|error| Error::device(NAME, format!("cannot write {}: {error}", path.display())))
}
