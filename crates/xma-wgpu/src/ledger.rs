//! Proof that a stream's work has run.
//!
//! Metal ends a command buffer that takes too long, and wgpu reports it as done
//! (<https://github.com/gfx-rs/wgpu/issues/9545>). One submission is up to four command buffers there, of which any may
//! be lost alone. So each leaves a mark of its own:
//!
//! | command buffer | its mark |
//! | --- | --- |
//! | The dispatches' arguments | They start with the number of the pass. |
//! | Uploads | The last copy puts that number in the ledger. |
//! | The compute pass | The last dispatch counts the pass, if the count and both marks above are as expected. |
//! | Downloads | The last copies bring the ledger, and a stamp that differs from the one in the buffer. |
//!
//! A count that has missed a pass never moves again, so any later download reveals the loss.

use std::num::NonZero;
use std::sync::{Arc, mpsc};

use wgpu::BufferUsages;
use xma_core::{Error, Result};

use crate::device::Device;
use crate::{NAME, memory};

/// The words of the ledger: a fault's code, whether a loop was cut short, the passes that have run, and the last
/// pass whose uploads arrived. Mirrors ledger.wgsl.
const LEDGER_BYTES: u64 = 16;
const FLAG_BYTES: u64 = 8;
const UPLOADED_AT: u64 = 12;
/// A download starts with the ledger and the stamp, and is padded to keep its data aligned.
const HEADER_BYTES: u64 = 32;
/// Buffers for downloads up to this size are kept for the next.
const MOST_SPARE_BYTES: u64 = 1 << 22;

const LOST_WORK: &str = "it dropped some work without an error, as Metal does when its watchdog ends a submission";

pub(crate) struct Ledger {
    device: Arc<Device>,
    buffer: wgpu::Buffer,
    /// The words 0 and 1.
    stamps: wgpu::Buffer,
    counter: (wgpu::ComputePipeline, wgpu::BindGroup),
    /// What the device's ledger holds once the work so far has run.
    passes: u32,
    uploaded: u32,
    spare: Vec<Download>,
}

/// A buffer that the host reads, and the stamp that it must hold.
pub(crate) struct Download {
    buffer: wgpu::Buffer,
    stamp: u32,
}

/// A download that has been submitted.
pub(crate) struct Pending {
    download: Download,
    /// The count that it must hold.
    passes: u32,
    mapping: mpsc::Receiver<Mapped>,
    mapped: Option<Mapped>,
}

type Mapped = Result<(), wgpu::BufferAsyncError>;

/// What kernels have raised since the download before.
pub(crate) struct Flags {
    pub fault_code: u32,
    pub has_cut_loop: bool,
}

impl Ledger {
    /// `arguments` starts with what `begin_pass` returns.
    pub fn new(device: Arc<Device>, arguments: &wgpu::Buffer) -> Result<Self> {
        let buffer = device.buffer(LEDGER_BYTES, memory::USAGE)?;
        let pipeline = device.ledger_pipeline()?;
        let expected = wgpu::BufferBinding { buffer: arguments, offset: 0, size: NonZero::new(16) };
        let group = device.bind(&pipeline, [expected, buffer.as_entire_buffer_binding()])?;
        let stamps = device.staged(bytemuck::cast_slice(&[0u32, 1]))?;
        Ok(Self { device, buffer, stamps, counter: (pipeline.raw, group), passes: 0, uploaded: 0, spare: Vec::new() })
    }

    #[cfg(test)]
    pub fn passes(&self) -> u32 {
        self.passes
    }

    /// For a kernel that raises flags.
    pub fn binding(&self) -> wgpu::BufferBinding<'_> {
        self.buffer.as_entire_buffer_binding()
    }

    /// Returns the first arguments of the pass.
    pub fn begin_pass(&mut self, has_uploads: bool) -> [u32; 2] {
        self.passes = self.passes.wrapping_add(1);
        if has_uploads {
            self.uploaded = self.passes;
        }
        [self.passes, self.uploaded]
    }

    pub fn end_uploads(&self, encoder: &mut wgpu::CommandEncoder, arguments: &wgpu::Buffer) {
        encoder.copy_buffer_to_buffer(arguments, 0, &self.buffer, UPLOADED_AT, 4);
    }

    /// Metal runs the dispatches of a pass one after another, so this one runs only if all the others have.
    pub fn end_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.counter.0);
        pass.set_bind_group(0, &self.counter.1, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Room for the ledger, and for `bytes` of data.
    pub fn download(&mut self, bytes: u64) -> Result<Download> {
        let size = HEADER_BYTES + if bytes <= MOST_SPARE_BYTES { bytes.next_power_of_two().max(4) } else { bytes };
        let (buffer, old_stamp) = match self.spare.iter().position(|spare| spare.buffer.size() == size) {
            Some(place) => {
                let spare = self.spare.swap_remove(place);
                (spare.buffer, spare.stamp)
            }
            None => (self.device.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?, 0),
        };
        Ok(Download { buffer, stamp: old_stamp ^ 1 })
    }

    pub fn encode_download(&self, encoder: &mut wgpu::CommandEncoder, download: &Download, data: Option<Span<'_>>) {
        if let Some(Span { buffer, offset, bytes }) = data {
            encoder.copy_buffer_to_buffer(buffer, offset, &download.buffer, HEADER_BYTES, bytes);
        }
        encoder.copy_buffer_to_buffer(&self.buffer, 0, &download.buffer, 0, LEDGER_BYTES);
        encoder.copy_buffer_to_buffer(&self.stamps, 4 * u64::from(download.stamp), &download.buffer, LEDGER_BYTES, 4);
    }

    pub fn clear_flags(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.clear_buffer(&self.buffer, 0, Some(FLAG_BYTES));
    }

    /// Call it once the download has been submitted.
    pub fn map(&self, download: Download) -> Result<Pending> {
        let (sender, mapping) = mpsc::channel();
        let notify = move |outcome| _ = sender.send(outcome);
        self.device.attempt("reading", || download.buffer.map_async(wgpu::MapMode::Read, .., notify))?;
        Ok(Pending { download, passes: self.passes, mapping, mapped: None })
    }

    /// Hands the data to `read`, unless work was lost, which loses the device. Call it once the download has ended:
    /// another thread's poll may still be on its way to say so.
    pub fn open(&mut self, pending: Pending, read: impl FnOnce(&[u8])) -> Result<Flags> {
        let Pending { download, passes, mapping, mapped } = pending;
        mapped.map_or_else(|| mapping.recv(), Ok).map_err(unreadable)?.map_err(unreadable)?;
        let contents = download.buffer.get_mapped_range(..).map_err(unreadable)?;
        let [fault_code, cut_loop, counted, _, stamp]: [u32; 5] = bytemuck::pod_read_unaligned(&contents[..20]);
        if (counted, stamp) != (passes, download.stamp) {
            _ = self.device.lost.set(LOST_WORK.into());
        }
        self.device.check()?;
        read(&contents[HEADER_BYTES as usize..]);
        drop(contents);
        self.device.attempt("reading", || download.buffer.unmap())?;
        if download.buffer.size() <= HEADER_BYTES + MOST_SPARE_BYTES {
            self.spare.push(download);
        }
        Ok(Flags { fault_code, has_cut_loop: cut_loop != 0 })
    }
}

/// Whole words of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub buffer: &'a wgpu::Buffer,
    pub offset: u64,
    pub bytes: u64,
}

impl Pending {
    pub fn has_ended(&mut self) -> bool {
        self.mapped = self.mapped.take().or_else(|| self.mapping.try_recv().ok());
        self.mapped.is_some()
    }
}

fn unreadable(why: impl std::fmt::Display) -> Error {
    Error::device(NAME, format!("reading failed, as on a lost device: {why}"))
}
