//! Sends a call to PyTorch's current stream on its tensors' device, with scratch from PyTorch's allocator.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use xma::backend::{Allocator, Backend, Storage};
use xma::{Error, Result, Stream};

use crate::dlpack::{Device, Exchange, Scratch};
use crate::dtype::dtype_of;
use crate::torch::Import;

pyo3::import_exception!(torch, OutOfMemoryError);

static CURRENT_DEVICE: Import = Import::new("torch._C", "_cuda_getDevice");
/// `torch.cuda.current_stream` builds an object, which takes longer than a launch.
static CURRENT_STREAM: Import = Import::new("torch._C", "_cuda_getCurrentRawStream");

thread_local! {
    /// One for each thread, so that one thread's bad label is never raised in another.
    static CPU_QUEUE: OnceCell<Queue> = const { OnceCell::new() };
}

/// By the device's index and the stream. Python never runs while this is locked.
fn gpu_queues() -> MutexGuard<'static, BTreeMap<(usize, u64), &'static Queue>> {
    static QUEUES: Mutex<BTreeMap<(usize, u64), &'static Queue>> = Mutex::new(BTreeMap::new());
    QUEUES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One of PyTorch's streams.
pub struct Queue {
    pub stream: Stream,
    pub device: Device,
}

impl Queue {
    /// Calls `work` with the queue of `leader`, which is the argument `name` of `op`.
    pub fn with<T>(
        leader: &Bound<'_, PyAny>,
        op: &'static str,
        name: &'static str,
        work: impl FnOnce(&Self) -> PyResult<T>,
    ) -> PyResult<T> {
        let py = leader.py();
        let device = match Exchange::get(py)?.describe(leader).map(|description| description.device) {
            Ok(device) if device.is_cpu() || device.gpu().is_some() => device,
            refused => return Err(explained(leader, op, name, refused.err()).unwrap_or_else(|error| error)),
        };
        let Some(index) = device.gpu() else {
            return CPU_QUEUE.with(|queue| work(Self::on_cpu(py, queue, device)?));
        };
        let guard = match CURRENT_DEVICE.get(py)?.call0()?.extract::<usize>()? == index {
            true => None,
            false => Some(make_current(py, index)?),
        };
        let result = Self::on_gpu(py, device, index).and_then(work);
        if let Some(guard) = guard {
            guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
        }
        result
    }

    /// Runs `work` without the GIL. That is so on a GPU too, where a kernel may have to be compiled first.
    pub fn run(&self, py: Python<'_>, work: impl FnOnce(&Stream) -> Result<()> + Send) -> PyResult<()> {
        // CPU work is finished when it returns, so its bad values need not wait for a later call.
        let finish = || if self.device.is_cpu() { self.stream.poll() } else { Ok(()) };
        py.detach(|| work(&self.stream).and_then(|()| finish())).map_err(raised)
    }

    fn on_cpu<'q>(py: Python<'_>, known: &'q OnceCell<Self>, device: Device) -> PyResult<&'q Self> {
        if let Some(queue) = known.get() {
            return Ok(queue);
        }
        // OpenMP keeps a count for each thread. This makes PyTorch hand a new one that of `torch.set_num_threads`.
        py.import("torch")?.call_method0("get_num_threads")?;
        #[cfg(target_os = "linux")]
        crate::openmp::share_threads();
        let queue = Self::open(py, device, || xma::open("cpu"))?;
        Ok(known.get_or_init(|| queue))
    }

    fn on_gpu(py: Python<'_>, device: Device, index: usize) -> PyResult<&'static Self> {
        let raw_stream = CURRENT_STREAM.get(py)?.call1((index,))?.extract()?;
        let known = gpu_queues().get(&(index, raw_stream)).copied();
        known.map_or_else(|| Self::open_gpu(py, device, index, raw_stream), Ok)
    }

    #[cold]
    fn open_gpu(py: Python<'_>, device: Device, index: usize, raw_stream: u64) -> PyResult<&'static Self> {
        let is_first = gpu_queues().is_empty();
        if is_first {
            let folders: Vec<PathBuf> =
                py.import("xma_rs._libraries")?.call_method0("library_directories")?.extract()?;
            // The backends share one list.
            folders.into_iter().for_each(xma::cuda::add_library_directory);
        }
        let is_rocm = py.import("torch.version")?.getattr("hip")?.is_truthy()?;
        let queue = Self::open(py, device, || borrow_stream(is_rocm, index, raw_stream))?;
        Ok(gpu_queues().entry((index, raw_stream)).or_insert_with(|| Box::leak(Box::new(queue))))
    }

    fn open(py: Python<'_>, device: Device, stream: impl FnOnce() -> Result<Stream> + Send) -> PyResult<Self> {
        let allocator = TorchAllocator { exchange: *Exchange::get(py)?, device };
        Ok(Self { stream: py.detach(stream).map_err(raised)?.with_allocator(Arc::new(allocator)), device })
    }
}

/// Returns the `torch.cuda.device` that it has entered.
#[cold]
fn make_current(py: Python<'_>, index: usize) -> PyResult<Bound<'_, PyAny>> {
    let guard = py.import("torch.cuda")?.call_method1("device", (index,))?;
    guard.call_method0("__enter__")?;
    Ok(guard)
}

/// Why `leader` has no queue.
#[cold]
fn explained(leader: &Bound<'_, PyAny>, op: &'static str, name: &'static str, error: Option<PyErr>) -> PyResult<PyErr> {
    dtype_of(leader, op, name)?;
    match error {
        Some(error) if leader.getattr("is_cpu")?.is_truthy()? || leader.getattr("is_cuda")?.is_truthy()? => Ok(error),
        _ => {
            let device = leader.getattr("device")?;
            Ok(PyValueError::new_err(format!("{op}: the tensors have device {device}; expected cpu or cuda")))
        }
    }
}

fn borrow_stream(is_rocm: bool, index: usize, raw_stream: u64) -> Result<Stream> {
    match is_rocm {
        // SAFETY: the stream is one of PyTorch's on this device, and the queue is used only while that stream is
        // PyTorch's current one.
        false => unsafe { xma::cuda::borrow_stream(index, raw_stream) },
        #[cfg(feature = "rocm")]
        // SAFETY: as above.
        true => unsafe { xma::rocm::borrow_stream(index, raw_stream) },
        #[cfg(not(feature = "rocm"))]
        true => Err(Error::unavailable("the device", "this wheel was built without the rocm backend")),
    }
}

/// Wait for the GPUs in use, and raise RuntimeError if an op has met a bad label or offset.
#[pyfunction]
pub fn check(py: Python<'_>) -> PyResult<()> {
    let queues = gpu_queues().clone();
    let mut indices: Vec<_> = queues.keys().map(|&(index, _)| index).collect();
    indices.dedup();
    for index in indices {
        py.import("torch.cuda")?.call_method1("synchronize", (index,))?;
    }
    py.detach(|| queues.values().try_for_each(|queue| queue.stream.poll())).map_err(raised)
}

#[cold]
pub fn raised(error: Error) -> PyErr {
    match error {
        Error::InvalidArgument { .. } => PyValueError::new_err(error.to_string()),
        Error::OutOfMemory { .. } => OutOfMemoryError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

struct TorchAllocator {
    exchange: Exchange,
    device: Device,
}

// SAFETY: PyTorch aligns to 64 bytes or more. It allocates for the current stream, which is the backend's during a
// call, and gives freed memory only to later work on that stream.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, backend: &dyn Backend, bytes: usize) -> Result<Arc<dyn Storage>> {
        let scratch = self.exchange.allocate(self.device, bytes).map_err(|message| {
            // DLPack passes on an exception's text but not its type. The second is from `cudaMallocAsync`'s allocator.
            let is_out_of_memory = message.contains("out of memory") || message.starts_with("Allocation on device");
            match backend.device().backend {
                name if is_out_of_memory => Error::out_of_memory(name, bytes),
                name => Error::device(name, format!("PyTorch could not allocate {bytes} bytes: {message}")),
            }
        })?;
        if self.device.is_cpu() {
            xma::cpu::prefer_huge_pages(scratch.address(), bytes);
        }
        Ok(Arc::new(scratch))
    }
}

impl Storage for Scratch {
    fn address(&self) -> u64 {
        self.address()
    }
}
