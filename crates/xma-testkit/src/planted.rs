//! Proof that the suite can fail: a backend that has only `add`, with one fault planted at a time.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use xma_core::backend::{AddKernels, Backend, Checked, DeviceInfo, Fault, Storage};
use xma_core::ops::AddForward;
use xma_core::{DType, Result, Stream, Tensor, View};

use crate::encoding::{decode, encode};
use crate::{Report, Size, Suite};

#[derive(Clone, Copy, PartialEq)]
enum Plant {
    Nothing,
    SkipsLastElement,
    WritesPastTheEnd,
    ChangesAnInput,
    IgnoresStrides,
    ReadsScratch,
    OverrunsScratch,
    Truncates,
    SecondRunDiffers,
    Panics,
}

struct Planted {
    plant: Plant,
    device: DeviceInfo,
    calls: AtomicU32,
}

struct Memory(Mutex<Vec<u8>>);

impl Storage for Memory {
    fn address(&self) -> u64 {
        0
    }
}

fn with_bytes<T>(storage: &dyn Storage, offset: usize, len: usize, touch: impl FnOnce(&mut [u8]) -> T) -> T {
    let memory: &Memory = (storage as &dyn std::any::Any).downcast_ref().unwrap();
    touch(&mut memory.0.lock().unwrap()[offset..][..len])
}

// SAFETY: every access is checked against its own allocation, so even the planted faults stay within one.
unsafe impl Backend for Planted {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(Memory(Mutex::new(vec![0; bytes]))))
    }

    unsafe fn write(&self, storage: &dyn Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        with_bytes(storage, offset, bytes.len(), |memory| memory.copy_from_slice(bytes));
        Ok(())
    }

    unsafe fn read(&self, storage: &dyn Storage, offset: usize, bytes: &mut [u8]) -> Result<()> {
        with_bytes(storage, offset, bytes.len(), |memory| bytes.copy_from_slice(memory));
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Option<Fault> {
        None
    }

    fn add(&self) -> Option<&dyn AddKernels> {
        Some(self)
    }
}

impl Planted {
    fn element<T>(&self, view: &View<'_>, place: usize, touch: impl FnOnce(DType, &mut [u8]) -> T) -> T {
        let (rows, size) = (view.rows().unwrap(), view.dtype().size());
        let strided = self.plant != Plant::IgnoresStrides && place < view.len();
        let position = if strided { rows.offset(place / rows.width()) + place % rows.width() } else { place };
        with_bytes(&**view.buffer().storage(), (view.offset() + position) * size, size, |bytes| {
            touch(view.dtype(), bytes)
        })
    }
}

impl AddKernels for Planted {
    fn forward(&self, stream: &Stream, call: Checked<AddForward<'_>>) -> Result<()> {
        let load = |view: &View<'_>, place| self.element(view, place, |dtype, bytes| decode(dtype, bytes));
        let store =
            |view: &View<'_>, place, value| self.element(view, place, |dtype, bytes| encode(dtype, value, bytes));
        let (y, scratch) = (call.y.view(), Tensor::empty(stream, DType::F32, &[1])?);
        let is_second_run = self.calls.fetch_add(1, Ordering::Relaxed) % 2 == 1;
        for place in 0..y.len() - usize::from(self.plant == Plant::SkipsLastElement) {
            let sum = load(&call.op.a, place) + load(&call.op.b, place);
            let sum = match self.plant {
                Plant::ReadsScratch => sum + load(&scratch.view(), 0),
                Plant::Truncates => f32::from_bits((sum as f32).to_bits() & 0xFFFF_0000).into(),
                Plant::SecondRunDiffers if is_second_run => sum * 1.01,
                _ => sum,
            };
            store(&y, place, sum);
        }
        match self.plant {
            Plant::WritesPastTheEnd => store(&y, y.len(), 0.0),
            Plant::ChangesAnInput => store(&call.op.a, 0, 77.0),
            Plant::OverrunsScratch => store(&scratch.view(), 1, 0.0),
            Plant::Panics => panic!("planted"),
            _ => {}
        }
        Ok(())
    }
}

fn run(plant: Plant, op: &str, case: &str) -> Report {
    run_suite(plant, Suite::new().op(op).case(case))
}

fn run_suite(plant: Plant, suite: Suite) -> Report {
    let device = DeviceInfo::new("planted", 0, "test", "none");
    let open = || Ok(Stream::new(Planted { plant, device: device.clone(), calls: AtomicU32::new(0) }));
    suite.size(Size::Small).threads(1).run(open).unwrap()
}

#[test]
fn each_planted_fault_fails_a_case_that_passes_without_it() {
    for (plant, case, message) in [
        (Plant::SkipsLastElement, "dense bf16", "`y`[2, 4, 127] is NaN"),
        (Plant::WritesPastTheEnd, "dense bf16", "1920 elements from the start of `y`"),
        (Plant::ChangesAnInput, "dense bf16", "0 elements from the start of `a`"),
        (Plant::IgnoresStrides, "all Split", "memory that the op does not own"),
        (Plant::ReadsScratch, "dense bf16", "is NaN"),
        (Plant::OverrunsScratch, "dense bf16", "past the end of 4 bytes of scratch"),
        (Plant::Truncates, "dense bf16", "; expected"),
        (Plant::SecondRunDiffers, "dense bf16", "other bits on a second run"),
        (Plant::Panics, "dense bf16", "panicked: planted"),
    ] {
        assert!(run(Plant::Nothing, "add", case).all_supported_and_passed());
        let report = run(plant, "add", case);
        assert!(report.failed() == 1 && report.to_string().contains(message), "{message} is not in:\n{report}");
    }
}

#[test]
fn an_op_that_is_missing_or_left_out_does_not_pass() {
    let report = run(Plant::Nothing, "swiglu", "");
    let status = |op: &str| {
        let record: serde_json::Value = serde_json::from_str(&report.record("0000000", None, None)).unwrap();
        record["ops"][op]["status"].as_str().unwrap().to_owned()
    };
    assert_eq!((status("swiglu").as_str(), status("add").as_str()), ("unsupported", "not run"));
    assert!(!report.all_supported_and_passed());
}

#[test]
fn skipped_cases_neither_pass_nor_fail() {
    let dense = Suite::new().op("add").case("dense");
    let counts = |suite| {
        let report = run_suite(Plant::Panics, suite);
        (report.passed(), report.failed())
    };
    assert_eq!(counts(dense.clone()), (0, 3));
    assert_eq!(counts(dense.clone().skip("bf16")), (0, 2));
    assert_eq!(counts(dense.skip("bf16").skip("f32")), (0, 1));
}
