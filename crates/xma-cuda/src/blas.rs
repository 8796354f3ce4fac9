//! Matrix products through cuBLASLt.
//!
//! It is column-major, so it is asked for `yᵀ = bᵀ aᵀ`. The library is loaded here, not by cudarc, so that it can come
//! from any folder and match the driver.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::CUstream;
use xma_core::backend::MatrixLayout;
use xma_core::ops::CopyInto;
use xma_core::{DType, Error, Result, Tensor, Write};
use xma_gpu::overrides::Product;

use crate::BACKEND;
use crate::api::RelaxedCapture;
use crate::device::Current;
use crate::libraries::{Folders, check_against_driver};

const MOST_WORKSPACE: u64 = 32 << 20;
const MOST_PLANS: usize = 4096;

// From cublasLt.h and library_types.h.
const COMPUTE_F32: c_int = 68;
const COMPUTE_TF32: c_int = 77;
const TRANSPOSE_A: c_int = 3;
const TRANSPOSE_B: c_int = 4;
const EPILOGUE: c_int = 7;
const EPILOGUE_BIAS: u32 = 4;
const BIAS_POINTER: c_int = 8;
const BATCH_COUNT: c_int = 5;
const BATCH_STRIDE: c_int = 6;
const MAX_WORKSPACE: c_int = 1;
const REDUCTION_SCHEMES: c_int = 3;
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
/// Those of B, C and D follow.
const ALIGNMENT_OF_A: c_int = 5;

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::BF16 => 14,
        _ => 0,
    }
}

type Handle = *mut c_void;
type Data = *const c_void;
type SetAttribute = unsafe extern "C" fn(Handle, c_int, Data, usize) -> c_int;
type Destroy = unsafe extern "C" fn(Handle) -> c_int;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

#[rustfmt::skip]
struct Api {
    create: unsafe extern "C" fn(*mut Handle) -> c_int,
    create_product: unsafe extern "C" fn(*mut Handle, c_int, c_int) -> c_int,
    create_layout: unsafe extern "C" fn(*mut Handle, c_int, u64, u64, i64) -> c_int,
    create_preference: unsafe extern "C" fn(*mut Handle) -> c_int,
    product: (SetAttribute, Destroy),
    layout: (SetAttribute, Destroy),
    preference: (SetAttribute, Destroy),
    choose: unsafe extern "C" fn(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int) -> c_int,
    matmul: unsafe extern "C" fn(
        Handle, Handle, &f32, u64, Handle, u64, Handle, &f32, u64, Handle, u64, Handle, &[u64; 8], u64, usize, CUstream,
    ) -> c_int,
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::device(BACKEND, format!("cuBLASLt failed with status {status}"))) }
}

/// One of cuBLASLt's descriptors.
struct Descriptor(Handle, (SetAttribute, Destroy));

// SAFETY: a descriptor is plain host data, and one that is shared is no longer changed.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    fn new(functions: (SetAttribute, Destroy), create: impl FnOnce(*mut Handle) -> c_int) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(create(&mut handle)).map(|()| Self(handle, functions))
    }

    fn set<T: Copy>(&mut self, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the library checks the size against the attribute, and copies the value.
        check(unsafe { self.1.0(self.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this one's.
        unsafe { self.1.1(self.0) };
    }
}

/// All that the choice of an algorithm depends on. The matrices are b, a and y.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    matrices: [(MatrixLayout, DType, u32); 3],
    has_bias: bool,
    allow_tf32: bool,
}

struct Plan {
    layouts: [Descriptor; 3],
    choice: Heuristic,
}

pub(crate) struct Blas {
    api: Api,
    handle: OnceLock<Result<Handle>>,
    /// `None` where the library has no algorithm.
    plans: Mutex<HashMap<Problem, Option<Arc<Plan>>>>,
}

impl Blas {
    /// The library and its version, or what was tried.
    pub fn find(driver: (i32, i32)) -> Result<(Self, String), String> {
        Folders::current().find("cublasLt", ["cublasLt64_13.dll", "cublasLt64_12.dll"], |library, _| {
            // SAFETY: the types are those of cublasLt.h.
            unsafe {
                let version = library.function::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?();
                check_against_driver((version / 10000) as i32, Some(driver))?;
                let descriptor = |kind: &str| -> Result<_, String> {
                    Ok((
                        library.function(&format!("cublasLt{kind}SetAttribute"))?,
                        library.function(&format!("cublasLt{kind}Destroy"))?,
                    ))
                };
                let api = Api {
                    create: library.function("cublasLtCreate")?,
                    create_product: library.function("cublasLtMatmulDescCreate")?,
                    create_layout: library.function("cublasLtMatrixLayoutCreate")?,
                    create_preference: library.function("cublasLtMatmulPreferenceCreate")?,
                    product: descriptor("MatmulDesc")?,
                    layout: descriptor("MatrixLayout")?,
                    preference: descriptor("MatmulPreference")?,
                    choose: library.function("cublasLtMatmulAlgoGetHeuristic")?,
                    matmul: library.function("cublasLtMatmul")?,
                };
                Ok((
                    Self { api, handle: OnceLock::new(), plans: Mutex::default() },
                    format!("{}.{}", version / 10000, version / 100 % 100),
                ))
            }
        })
    }

    fn handle(&self, _: &Current) -> Result<Handle> {
        let create = || {
            let (_relaxed, mut handle) = (RelaxedCapture::new(), ptr::null_mut());
            // SAFETY: the device's context is current.
            check(unsafe { (self.api.create)(&mut handle) }).map(|()| handle)
        };
        self.handle.get_or_init(create).clone()
    }

    /// Made for each call, since it holds the address of the bias.
    fn product(&self, problem: &Problem, bias: Option<u64>) -> Result<Descriptor> {
        let compute = if problem.allow_tf32 { COMPUTE_TF32 } else { COMPUTE_F32 };
        // SAFETY: the call only fills in the handle.
        let mut product = Descriptor::new(self.api.product, |handle| unsafe {
            (self.api.create_product)(handle, compute, data_type(DType::F32))
        })?;
        product.set(TRANSPOSE_A, c_int::from(problem.matrices[0].0.transposed))?;
        product.set(TRANSPOSE_B, c_int::from(problem.matrices[1].0.transposed))?;
        if let Some(bias) = bias {
            product.set(EPILOGUE, EPILOGUE_BIAS)?;
            product.set(BIAS_POINTER, bias)?;
        }
        Ok(product)
    }

    fn layout(&self, layout: &MatrixLayout, dtype: DType) -> Result<Descriptor> {
        let (dense, other) =
            if layout.transposed { (layout.rows, layout.columns) } else { (layout.columns, layout.rows) };
        // SAFETY: the call only fills in the handle.
        let create = |handle| unsafe {
            (self.api.create_layout)(handle, data_type(dtype), dense as u64, other as u64, layout.stride as i64)
        };
        let mut descriptor = Descriptor::new(self.api.layout, create)?;
        if layout.batch > 1 {
            descriptor.set(BATCH_COUNT, layout.batch as i32)?;
            descriptor.set(BATCH_STRIDE, layout.batch_stride as i64)?;
        }
        Ok(descriptor)
    }

    fn plan(&self, handle: Handle, problem: &Problem, product: &Descriptor) -> Result<Option<Arc<Plan>>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = plans.get(problem) {
            return Ok(plan.clone());
        }
        let [b, a, y] = problem.matrices.map(|(layout, dtype, _)| self.layout(&layout, dtype));
        let layouts = [b?, a?, y?];
        // SAFETY: the call only fills in the handle.
        let mut preference =
            Descriptor::new(self.api.preference, |handle| unsafe { (self.api.create_preference)(handle) })?;
        preference.set(MAX_WORKSPACE, MOST_WORKSPACE)?;
        // The other ways to split a sum keep its parts in 16 bits.
        preference.set(REDUCTION_SCHEMES, REDUCE_IN_COMPUTE_TYPE)?;
        for (attribute, matrix) in (ALIGNMENT_OF_A..).zip([0, 1, 2, 2]) {
            preference.set(attribute, problem.matrices[matrix].2)?;
        }
        let (_relaxed, mut choice, mut found) = (RelaxedCapture::new(), Heuristic::default(), 0);
        let [b, a, y] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the descriptors are alive, and there is room for the one result asked for.
        let status =
            unsafe { (self.api.choose)(handle, product.0, b, a, y, y, preference.0, 1, &mut choice, &mut found) };
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        Ok(plans
            .entry(*problem)
            .or_insert((status == 0 && found > 0).then(|| Arc::new(Plan { layouts, choice })))
            .clone())
    }

    /// Queues the product, or returns `false` if the library has no algorithm for it.
    ///
    /// # Safety
    /// The product has no groups, and `raw` is its stream.
    pub unsafe fn matmul(&self, current: &Current, raw: CUstream, op: &Product<'_>) -> Result<bool> {
        let (stream, [left, right, y]) = (op.stream, op.matrices);
        let describe = |view: xma_core::View<'_>| {
            let layout = MatrixLayout::of(&view)?;
            let strides =
                (layout.stride | if layout.batch > 1 { layout.batch_stride } else { 0 }) * view.dtype().size();
            let fits = layout.batch <= 65535 && layout.rows.max(layout.columns).max(layout.stride) <= i32::MAX as usize;
            fits.then_some((layout, view.dtype(), 1 << (view.address() | strides as u64 | 16).trailing_zeros()))
        };
        let [Some(b), Some(a), Some(result)] = [right, left, y].map(describe) else { return Ok(false) };
        let problem = Problem {
            matrices: [b, a, result],
            has_bias: op.bias.is_some(),
            allow_tf32: op.allow_tf32 && a.1 == DType::F32,
        };

        // The library wants an aligned bias in the result's dtype.
        let mut converted = None;
        let bias = match op.bias {
            Some(bias) if bias.dtype() != y.dtype() || !bias.address().is_multiple_of(16) => {
                let copy = converted.insert(Tensor::empty(stream, y.dtype(), bias.shape())?);
                CopyInto::new(bias, copy.view_mut()).run(stream)?;
                Some(copy.view().address())
            }
            bias => bias.map(|bias| bias.address()),
        };
        let (handle, product) = (self.handle(current)?, self.product(&problem, bias)?);
        let Some(plan) = self.plan(handle, &problem, &product)? else { return Ok(false) };

        // The workspace must start on 256 bytes, which an allocator need not give.
        let bytes = plan.choice.workspace;
        let workspace = Tensor::empty(stream, DType::U8, &[if bytes > 0 { bytes + 255 } else { 0 }])?;
        let start = workspace.view().address().next_multiple_of(256);
        let (kept, [b, a, result]) =
            (f32::from(op.write == Write::Add), plan.layouts.each_ref().map(|layout| layout.0));
        #[rustfmt::skip]
        // SAFETY: promised by the caller. The workspace and the bias are freed in the stream's order.
        let status = unsafe {
            (self.api.matmul)(
                handle, product.0, &op.scale, right.address(), b, left.address(), a, &kept, y.address(), result,
                y.address(), result, &plan.choice.algorithm, start, bytes, raw,
            )
        };
        check(status).map(|()| true)
    }
}
