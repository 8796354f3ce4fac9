//! One dispatch of a kernel: its tensors and numbers by name, and how they are bound.

use xma_core::backend::Fault;
use xma_core::{Error, Result, View, Write};

use crate::backend::Wgpu;
use crate::bindings::{Binding, MOST_BINDINGS};
use crate::device::Device;
use crate::link::{Access, Form, Kernel, Variant};
use crate::memory::Memory;
use crate::operand::Operand;
use crate::pace::{GROUP_BYTES, Work};
use crate::queue::Dispatch;
use crate::{NAME, lock};

/// The threads of a workgroup, unless a launch sets another number.
pub(crate) const THREADS: usize = 256;

/// The loop iterations that a plan gives a thread in one dispatch. It keeps a dispatch far shorter than a watchdog
/// allows, and under the 65535 after which lavapipe leaves every loop.
pub(crate) const LOOP_BUDGET: usize = 30_000;

/// Up to this many, a kernel takes too little time to be worth compiling for each dtype.
const FEW_ELEMENTS: usize = 1 << 14;

#[derive(Clone)]
#[must_use]
pub(crate) struct Launch<'a> {
    gpu: &'a Wgpu,
    kernel: Kernel,
    threads: usize,
    constants: Vec<(&'static str, usize)>,
    tensors: Vec<(&'static str, Operand<'a>, Access)>,
    numbers: Vec<(&'static str, &'static str)>,
    values: Vec<usize>,
    fault: Option<Fault>,
    row_threads: Option<usize>,
    /// The tensors whose dtypes the kernel is compiled for.
    tuned: &'static [&'static str],
    /// Whether those are moved 16 bytes at a time.
    is_wide: bool,
    is_contended: bool,
    iterations: usize,
}

impl Wgpu {
    pub fn kernel(&self, file: &'static str, function: &'static str) -> Launch<'_> {
        let (kernel, constants, tensors) = (Kernel { file, function, library: None }, Vec::new(), Vec::new());
        Launch {
            gpu: self,
            kernel,
            threads: THREADS,
            constants,
            tensors,
            numbers: Vec::new(),
            values: Vec::new(),
            fault: None,
            row_threads: None,
            tuned: &[],
            is_wide: false,
            is_contended: false,
            iterations: 0,
        }
    }
}

impl<'a> Launch<'a> {
    pub fn reads(self, name: &'static str, tensor: impl Into<Operand<'a>>) -> Self {
        self.tensor(name, tensor.into(), Access::Read)
    }

    /// The kernel may read it too.
    pub fn writes(self, name: &'static str, tensor: impl Into<Operand<'a>>) -> Self {
        let tensor = tensor.into();
        self.tensor(name, tensor, if tensor.element_size < 4 { Access::Atomic } else { Access::Write })
    }

    pub fn tensor(mut self, name: &'static str, tensor: Operand<'a>, access: Access) -> Self {
        self.tensors.push((name, tensor, access));
        self
    }

    fn number(mut self, name: &'static str, ty: &'static str, values: &[usize]) -> Self {
        self.numbers.push((name, ty));
        self.values.extend(values);
        self
    }

    pub fn count(self, name: &'static str, value: usize) -> Self {
        self.number(name, "u32", &[value])
    }

    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.count(name, value.into())
    }

    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.number(name, "f32", &[value.to_bits() as usize])
    }

    /// 64 bits, as `args.low` and `args.high`.
    pub fn long(self, bits: u64) -> Self {
        self.count("low", bits as u32 as usize).count("high", (bits >> 32) as usize)
    }

    /// It must come before the other numbers, to be aligned.
    pub fn table(self, name: &'static str, rows: &[[usize; 4]; 9]) -> Self {
        self.number(name, "array<vec4u, 9>", rows.as_flattened())
    }

    pub fn adds(self, write: Write) -> Self {
        self.flag("add", write == Write::Add)
    }

    pub fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// The function of the same name in another file.
    pub fn in_file(self, file: &'static str) -> Self {
        Self { kernel: Kernel { file, ..self.kernel }, ..self }
    }

    pub fn with_library(self, file: &'static str) -> Self {
        Self { kernel: Kernel { library: Some(file), ..self.kernel }, ..self }
    }

    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The threads that a reduction is over: a power of two.
    pub fn row_threads(self, threads: usize) -> Self {
        Self { row_threads: Some(threads), ..self }
    }

    /// Compiles the kernel for the dtypes of the named tensors, and without clamping its indices, which it must keep in range.
    pub fn tuned(self, names: &'static [&'static str]) -> Self {
        Self { tuned: names, ..self }
    }

    /// Tunes the kernel, and lets it move the named tensors 16 bytes at a time if they all allow that. Every tensor
    /// must have been given by now.
    pub fn in_packs(self, names: &'static [&'static str]) -> Self {
        let memory_of = |tensor: &Operand<'a>| Memory::of(tensor.storage?).ok();
        let named = || self.tensors.iter().filter(|(name, ..)| names.contains(name)).map(|(_, tensor, _)| tensor);
        let ends_within = |tensor: &Operand<'a>, own: &Memory| tensor.end.next_multiple_of(16) <= own.bytes();
        let allows = |(name, tensor, access): &(&str, Operand<'a>, Access)| match memory_of(tensor) {
            Some(own) if names.contains(name) => tensor.is_aligned && ends_within(tensor, own),
            // The binding that it shares will be in units of 16 bytes, of which none can be written in part.
            Some(own) if named().any(|wide| memory_of(wide) == Some(own)) => {
                *access == Access::Read && ends_within(tensor, own)
            }
            _ => true,
        };
        Self { is_wide: self.tensors.iter().all(allows), ..self.tuned(names) }
    }

    /// Lets several threads write one element, which then gets the whole value of one of them.
    pub fn contended(self) -> Self {
        Self { is_contended: true, ..self }
    }

    /// How long each thread loops, beyond one pass over the tensors. It goes into the estimate of the launch's time.
    pub fn iterations(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }

    /// Whether the device can bind all the tensors given so far, and the flags.
    pub fn can_bind_with_flags(&self) -> bool {
        let bound = self.gpu.bind(self.kernel.file, &self.tensors, 4);
        bound.is_ok_and(|(bindings, _)| bindings.len() < self.device().most_bindings())
    }

    pub fn is_wide(&self) -> bool {
        self.is_wide
    }

    /// The elements of a pack.
    pub fn pack(&self) -> usize {
        if self.is_wide() { 8 } else { 2 }
    }

    pub fn device(&self) -> &Device {
        &self.gpu.device
    }

    /// What the kernel's `raise` reports.
    pub fn fault(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    /// The code of a second fault, for the kernel's `flags_raise`.
    pub fn further_fault(self, name: &'static str, fault: Fault) -> Self {
        let code = lock(&self.gpu.queue).code_of(fault);
        self.count(name, code as usize)
    }

    /// Gives each of `args.items` a thread.
    pub fn run_items(self, items: usize) -> Result<()> {
        let groups = items.div_ceil(self.threads);
        self.count("items", items).run(groups)
    }

    /// Gives a thread to each pair of neighbours in rows of `args.width`.
    pub fn run_pairs(self, rows: usize, width: usize) -> Result<()> {
        self.count("width", width).run_items(rows * width.div_ceil(2))
    }

    /// Gives a workgroup to each row of `args.width`.
    pub fn run_rows(self, rows: usize, width: usize) -> Result<()> {
        self.run_rows_in_passes(rows, width, 1)
    }

    /// The same, for a kernel that goes over its row many times.
    pub fn run_rows_in_passes(self, rows: usize, width: usize, passes: usize) -> Result<()> {
        let threads = if width <= 256 { 32 } else { THREADS };
        self.threads(threads).iterations(passes * width.div_ceil(threads)).count("width", width).run(rows)
    }

    pub fn run_pairs_of(self, shaped: View<'_>) -> Result<()> {
        let (rows, width) = rows_and_width(shaped);
        self.run_pairs(rows, width)
    }

    pub fn run_rows_of(self, shaped: View<'_>) -> Result<()> {
        let (rows, width) = rows_and_width(shaped);
        self.run_rows(rows, width)
    }

    pub fn run(self, groups: usize) -> Result<()> {
        if groups == 0 {
            return Ok(());
        }
        let (gpu, device, threads) = (self.gpu, &self.gpu.device, self.threads);
        let code = self.fault.map_or(0, |fault| lock(&gpu.queue).code_of(fault));
        let launch = self.count("fault", code as usize).count("zero", 0);
        let (row_threads, pack) = (launch.row_threads.unwrap_or(threads), launch.pack());
        let launch = launch.count("row_threads", row_threads).constant("THREADS", threads).constant("PACK", pack);
        let launch = launch.constant("IS_ONE_ROW", (row_threads == threads).into());
        // These two come last, and are set for each dispatch.
        let launch = launch.count("first_group", 0).count("end_group", groups);
        let (mut bindings, places) =
            gpu.bind(launch.kernel.file, &launch.tensors, if launch.is_wide { 16 } else { 4 })?;
        let moved = |tensor: &Operand<'_>| (tensor.elements * tensor.element_size).min(groups * GROUP_BYTES);
        let bytes = launch.tensors.iter().map(|(_, tensor, _)| moved(tensor)).sum();
        let (piece, seconds) = device.pace.cut(Work { groups, threads, bytes, iterations: launch.iterations });

        let mut arguments = Vec::new();
        for ((_, tensor, _), place) in launch.tensors.iter().zip(&places) {
            arguments.extend(tensor.place(place.map_or(0, |place| bindings[place].bytes.start)));
        }
        for &value in &launch.values {
            arguments
                .push(value.try_into().map_err(|_| launch.past_limit(format!("a size of {value}, past 32 bits")))?);
        }

        // On a software adapter, every kernel with a binding to spare reports a loop that was cut short.
        let has_flags = code != 0 || (device.is_software && bindings.len() < MOST_BINDINGS);
        let is_large = launch.tensors.iter().any(|(_, tensor, _)| tensor.elements > FEW_ELEMENTS);
        let tensors = launch.tensors.iter().zip(places).map(|((name, tensor, access), place)| {
            // Scratch is read often and has one dtype. The dtype of what is only read is not worth a kernel of its own.
            let is_fixed = *access != Access::Read || place.is_none_or(|place| bindings[place].access != Access::Read);
            let is_tuned = launch.tuned.contains(name) && (launch.is_wide || is_large);
            let size = (is_fixed || is_tuned).then_some(tensor.element_size);
            let is_bf16 = is_tuned.then_some(tensor.is_bf16);
            Form { name, size, is_bf16, is_wide: is_tuned && launch.is_wide, buffer: place }
        });
        let pipeline = device.pipeline(Variant {
            kernel: launch.kernel,
            tensors: tensors.collect(),
            constants: launch.constants,
            numbers: launch.numbers,
            buffers: bindings.iter().map(|binding| binding.access).chain(has_flags.then_some(Access::Atomic)).collect(),
            has_flags,
            is_tuned: !launch.tuned.is_empty(),
            is_contended: launch.is_contended,
        })?;
        bindings.iter_mut().try_for_each(|binding| binding.stage(gpu))?;
        let (pipeline, buffers) = (&pipeline, &bindings.iter().map(Binding::raw).collect::<Result<Vec<_>>>()?);
        (0..groups).step_by(piece).try_for_each(|first| {
            let count = piece.min(groups - first);
            arguments.truncate(arguments.len() - 2);
            arguments.extend([first as u32, (first + count) as u32]);
            let down = count.div_ceil(device.limits.max_compute_workgroups_per_dimension as usize);
            let grid = [count.div_ceil(down) as u32, down as u32];
            let dispatch = Dispatch { pipeline, arguments: &arguments, buffers, has_flags, grid, seconds };
            gpu.dispatch(dispatch, bindings.iter().map(|binding| binding.memory))
        })?;
        bindings.iter().try_for_each(|binding| binding.unstage(gpu))
    }

    pub fn past_limit(&self, what: String) -> Error {
        Error::unsupported(self.kernel.file, NAME, what)
    }
}

pub(crate) fn rows_and_width(view: View<'_>) -> (usize, usize) {
    view.shape().split_last().map_or((1, 1), |(&width, leading)| (leading.iter().product(), width))
}
