//! DLPack's C exchange API, which PyTorch has had since 2.10. One call describes a tensor, with no Python object made,
//! and scratch is allocated and freed without the GIL. The structs are those of `dlpack.h`, major version 1.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use pyo3::exceptions::{PyImportError, PyRuntimeError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Device {
    kind: i32,
    index: i32,
}

impl Device {
    pub fn is_cpu(self) -> bool {
        self.kind == 1
    }

    /// The index of a CUDA or ROCm device.
    pub fn gpu(self) -> Option<usize> {
        matches!(self.kind, 2 | 10).then_some(self.index as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    pub const FLOAT8_E4M3FN: Self = Self::new(10, 8);

    const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }

    pub const fn int(bits: u8) -> Self {
        Self::new(0, bits)
    }

    pub const fn uint(bits: u8) -> Self {
        Self::new(1, bits)
    }

    pub const fn float(bits: u8) -> Self {
        Self::new(2, bits)
    }

    pub const fn bfloat(bits: u8) -> Self {
        Self::new(4, bits)
    }

    pub fn bytes(self) -> usize {
        (usize::from(self.bits) * usize::from(self.lanes)).div_ceil(8)
    }
}

#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    device: Device,
    rank: i32,
    dtype: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl RawTensor {
    fn address(&self) -> u64 {
        self.data as u64 + self.byte_offset
    }
}

#[repr(C)]
struct ManagedTensor {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut ManagedTensor)>,
    flags: u64,
    tensor: RawTensor,
}

type SetError = unsafe extern "C" fn(context: *mut c_void, kind: *const c_char, message: *const c_char);
type Allocate = unsafe extern "C" fn(*mut RawTensor, *mut *mut ManagedTensor, *mut c_void, SetError) -> c_int;
type Describe = unsafe extern "C" fn(*mut PyObject, *mut RawTensor) -> c_int;

#[repr(C)]
struct Table {
    version: [u32; 2],
    older: *const Table,
    allocate: Allocate,
    export: *const c_void,
    import: *const c_void,
    describe: Option<Describe>,
}

/// Where a tensor's elements are. The lists are the tensor's own, so they must be read before Python runs again.
pub struct Description<'a> {
    pub address: u64,
    pub device: Device,
    pub dtype: DataType,
    pub shape: &'a [usize],
    pub strides: &'a [usize],
}

const _: () = assert!(size_of::<usize>() == size_of::<i64>(), "DLPack's sizes are read in place");

/// The functions of PyTorch's table that are used here.
#[derive(Clone, Copy)]
pub struct Exchange {
    allocate: Allocate,
    describe: Describe,
}

impl Exchange {
    pub fn get(py: Python<'_>) -> PyResult<&Self> {
        static EXCHANGE: PyOnceLock<Exchange> = PyOnceLock::new();
        EXCHANGE.get_or_try_init(py, || Self::find(py))
    }

    fn find(py: Python<'_>) -> PyResult<Self> {
        let capsule = py.import("torch")?.getattr("Tensor")?.getattr("__dlpack_c_exchange_api__")?;
        let newest = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
        let mut table = newest.cast::<Table>().as_ptr().cast_const();
        // SAFETY: the tables live as long as the process, and every version of them starts with these two fields.
        let table = unsafe {
            while !table.is_null() && (*table).version[0] != 1 {
                table = (*table).older;
            }
            table.as_ref()
        };
        let found = table.and_then(|table| Some(Self { allocate: table.allocate, describe: table.describe? }));
        found.ok_or_else(|| PyImportError::new_err("this PyTorch lacks version 1 of DLPack's C exchange API"))
    }

    /// Fails for anything but a strided tensor whose dtype and device DLPack has names for.
    #[inline]
    pub fn describe<'a>(&self, tensor: &'a Bound<'_, PyAny>) -> PyResult<Description<'a>> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the GIL is held. PyTorch checks the object's type, and either fills `raw` or sets an exception.
        let raw = unsafe {
            if (self.describe)(tensor.as_ptr(), raw.as_mut_ptr()) != 0 {
                return Err(fetch_error(tensor.py()));
            }
            raw.assume_init()
        };
        // SAFETY: each list has an entry for each axis. It lives in the tensor, and no entry is negative.
        let list = |list: *const i64| unsafe { std::slice::from_raw_parts(list.cast(), raw.rank as usize) };
        let (shape, strides) = if raw.rank == 0 { (&[][..], &[][..]) } else { (list(raw.shape), list(raw.strides)) };
        Ok(Description { address: raw.address(), device: raw.device, dtype: raw.dtype, shape, strides })
    }

    /// Bytes from PyTorch's allocator, for this thread's current stream on `device`. The error is PyTorch's message.
    pub fn allocate(&self, device: Device, bytes: usize) -> Result<Scratch, String> {
        unsafe extern "C" fn set_error(context: *mut c_void, _: *const c_char, message: *const c_char) {
            // SAFETY: the context is the string below, and the message ends in a zero.
            unsafe { *context.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into_owned() };
        }
        let shape = [i64::try_from(bytes).unwrap_or(i64::MAX)];
        let mut wanted = RawTensor {
            data: ptr::null_mut(),
            device,
            rank: 1,
            dtype: DataType::uint(8),
            shape: shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        };
        let (mut made, mut message) = (ptr::null_mut(), String::new());
        // SAFETY: the arguments outlive the call, which does not need the GIL.
        let status = unsafe { (self.allocate)(&mut wanted, &mut made, (&raw mut message).cast(), set_error) };
        match NonNull::new(made) {
            Some(made) if status == 0 => Ok(Scratch(made)),
            _ => Err(without_backtrace(&message)),
        }
    }
}

#[cold]
fn fetch_error(py: Python<'_>) -> PyErr {
    PyRuntimeError::new_err(without_backtrace(&PyErr::fetch(py).value(py).to_string()))
}

/// PyTorch's Python functions leave out the C++ backtrace, and its DLPack functions do not.
fn without_backtrace(message: &str) -> String {
    message.split("\nException raised from").next().unwrap_or_default().to_owned()
}

/// Memory that goes back to PyTorch's allocator when this is dropped.
pub struct Scratch(NonNull<ManagedTensor>);

// SAFETY: the tensor is only read, and DLPack lets any thread delete it.
unsafe impl Send for Scratch {}
// SAFETY: as above.
unsafe impl Sync for Scratch {}

impl Scratch {
    pub fn address(&self) -> u64 {
        // SAFETY: the tensor is this one's.
        unsafe { self.0.as_ref() }.tensor.address()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the tensor is this one's, and is not used again.
        unsafe {
            if let Some(deleter) = self.0.as_ref().deleter {
                deleter(self.0.as_ptr());
            }
        }
    }
}
