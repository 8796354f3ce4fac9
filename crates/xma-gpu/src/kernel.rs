//! Naming one specialisation of a kernel, and one launch of it.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use xma_core::DType;

use crate::Platform;

/// A template argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parameter {
    Number(u16),
    /// A float type, or `none` for a tensor that is absent.
    Float(Option<DType>),
    /// An unsigned type of this many bytes.
    Bits(u8),
}

impl From<usize> for Parameter {
    fn from(number: usize) -> Self {
        Self::Number(number.try_into().expect("plans choose small numbers"))
    }
}

impl From<bool> for Parameter {
    fn from(flag: bool) -> Self {
        Self::Number(flag.into())
    }
}

impl From<DType> for Parameter {
    fn from(dtype: DType) -> Self {
        Self::Float(Some(dtype))
    }
}

impl From<Option<DType>> for Parameter {
    fn from(dtype: Option<DType>) -> Self {
        Self::Float(dtype)
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Float(dtype) => f.write_str(dtype.map_or("none", DType::name)),
            Self::Bits(bytes) => write!(f, "u{}", 8 * bytes),
        }
    }
}

/// One specialisation of a kernel: the key of the in-memory cache. It displays as C++ names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    file: &'static str,
    name: &'static str,
    parameters: [Option<Parameter>; 12],
    element: Option<DType>,
    regular: bool,
    overlaps: bool,
    own_carveout: bool,
    cluster: usize,
    threads: usize,
    resident_blocks: usize,
    planned_shared_bytes: usize,
    argument_name: &'static str,
    argument_bytes: usize,
}

/// Every launch looks its kernel up, so this takes only the fields that tell most kernels apart.
impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, self.parameters, self.threads).hash(state);
    }
}

/// A struct that [`use_kernel!`](crate::use_kernel) has taken from a kernel's source.
pub trait KernelStruct {
    /// Its name in both languages.
    const NAME: &'static str;
}

/// A file, a function template in it, and its template arguments.
#[macro_export]
macro_rules! kernel {
    ($file:expr, $name:expr $(, $parameter:expr)* $(,)?) => {
        $crate::Kernel::new($file, $name, &[$($parameter.into()),*])
    };
}
pub(crate) use kernel;

impl Kernel {
    /// Threads in a block, unless a plan says otherwise.
    pub const THREADS: usize = 256;

    pub fn new<'p>(file: &'static str, name: &'static str, given: impl IntoIterator<Item = &'p Parameter>) -> Self {
        let mut parameters = [None; 12];
        given.into_iter().enumerate().for_each(|(place, &parameter)| parameters[place] = Some(parameter));
        Self {
            file,
            name,
            parameters,
            element: None,
            regular: false,
            overlaps: false,
            own_carveout: false,
            cluster: 1,
            threads: Self::THREADS,
            resident_blocks: 1,
            planned_shared_bytes: 0,
            argument_name: "",
            argument_bytes: 0,
        }
    }

    /// Names its argument, as a launch does.
    pub fn taking<A: KernelStruct>(self) -> Self {
        Self { argument_name: A::NAME, argument_bytes: size_of::<A>(), ..self }
    }

    /// Sets `ELEMENT`, for kernels whose headers all depend on one dtype.
    pub fn with_element(self, element: DType) -> Self {
        Self { element: Some(element), ..self }
    }

    /// Promises what memory.cuh says of `REGULAR`.
    pub fn with_regular(self, regular: bool) -> Self {
        Self { regular, ..self }
    }

    /// Promises that the kernel calls `await_earlier_kernels` as docs/kernels.md says. Others do so at their start.
    pub fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// Whether it may be launched before the last kernel has ended. Large clusters that start as places come free are
    /// placed unevenly, so that some of a grid that should fit at once wait for a second round.
    pub fn starts_early(&self) -> bool {
        self.overlaps || self.cluster <= 2
    }

    /// For an overlapping kernel that needs more shared memory on a multiprocessor than the others leave.
    pub fn with_own_carveout(self, own_carveout: bool) -> Self {
        Self { own_carveout, ..self }
    }

    /// The percentage of the most shared memory that a multiprocessor should offer, if the driver is not to choose.
    /// Kernels that overlap ask for the least, which was measured to be fastest. A kernel still gets what one block needs.
    pub fn carveout(&self) -> Option<i32> {
        (self.overlaps && !self.own_carveout).then_some(0)
    }

    pub fn with_cluster(self, cluster: usize) -> Self {
        Self { cluster, ..self }
    }

    /// Blocks in a cluster.
    pub(crate) fn cluster(&self) -> usize {
        self.cluster
    }

    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Limits the registers so that this many blocks fit on a multiprocessor.
    pub fn with_resident_blocks(self, resident_blocks: usize) -> Self {
        Self { resident_blocks, ..self }
    }

    /// For a plan that chose tiles by their shared memory. The kernel does not compile unless this is the size of its
    /// layout, or up to 512 bytes more. The launch itself always takes the size from the compiled kernel.
    pub fn with_planned_shared_bytes(self, planned_shared_bytes: usize) -> Self {
        Self { planned_shared_bytes, ..self }
    }

    /// The shared memory that the plan counted on, or 0 if it made no choice by that.
    pub fn planned_shared_bytes(&self) -> usize {
        self.planned_shared_bytes
    }

    /// The name of the entry point.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Threads in a block.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The size of the one argument.
    pub fn argument_bytes(&self) -> usize {
        self.argument_bytes
    }

    /// The file, among [`SOURCES`](crate::SOURCES), that defines the kernel.
    pub fn file(&self) -> &'static str {
        self.file
    }

    /// The text of `specialisation.cuh`, the one header that is not among [`SOURCES`](crate::SOURCES).
    pub fn specialisation(&self, platform: Platform) -> String {
        let [cdna, rdna] = platform.amd_generations();
        let definitions: [(&str, &dyn fmt::Display); 15] = [
            ("ELEMENT", &Parameter::Float(self.element)),
            ("CLUSTER", &self.cluster),
            ("REGULAR", &u8::from(self.regular)),
            ("OVERLAPS", &u8::from(self.overlaps)),
            ("XMA_AMD", &u8::from(platform != Platform::Nvidia)),
            ("XMA_CDNA", &cdna),
            ("XMA_RDNA", &rdna),
            ("WARP", &platform.warp()),
            ("THREADS", &self.threads),
            ("RESIDENT_BLOCKS", &self.resident_blocks),
            ("PLANNED_SHARED_BYTES", &self.planned_shared_bytes),
            ("LAUNCHED_ARGUMENTS", &self.argument_name),
            ("ARGUMENT_BYTES", &self.argument_bytes),
            ("KERNEL_NAME", &self.name),
            ("SPECIALISED_KERNEL", self),
        ];
        definitions.map(|(name, value)| format!("#define {name} {value}\n")).concat()
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters: Vec<_> = self.parameters.iter().flatten().map(Parameter::to_string).collect();
        write!(f, "{}<{}>", self.name, parameters.join(", "))
    }
}

/// A kernel, its grid and its one argument.
pub struct Launch<'a> {
    /// What to run.
    pub kernel: Kernel,
    /// Blocks in the grid: at least one.
    pub blocks: u32,
    /// Blocks in a cluster, for a kernel of Hopper's that leaves this to its launch. Otherwise 1.
    pub cluster: u32,
    /// [`Kernel::argument_bytes`] bytes, which the driver copies.
    pub arguments: *const c_void,
    borrow: PhantomData<&'a ()>,
}

impl<'a> Launch<'a> {
    pub(crate) fn new<A: KernelStruct>(kernel: Kernel, blocks: u32, arguments: &'a A) -> Self {
        let kernel = kernel.taking::<A>();
        Self { kernel, blocks, cluster: 1, arguments: std::ptr::from_ref(arguments).cast(), borrow: PhantomData }
    }
}
