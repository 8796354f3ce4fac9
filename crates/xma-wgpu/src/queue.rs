//! A stream's order of work: dispatches gathered into submissions, transfers, and the flags that kernels raise.

use std::collections::VecDeque;
use std::fmt::Display;
use std::num::NonZero;
use std::sync::{Arc, mpsc};

use wgpu::BufferUsages;
use xma_core::backend::Fault;
use xma_core::{Error, Result};

use crate::device::{Device, Pipeline};
use crate::{NAME, memory};

/// Dispatches in a submission: enough to share its cost, and few enough that the device starts early.
const BATCH: usize = 64;
/// The room for one dispatch's arguments.
const ARGUMENT_BYTES: usize = 1024;
/// A fault's code, and whether a loop was cut short; see entry.wgsl.
const FLAG_BYTES: u64 = 8;

/// Buffers for downloads up to this size are kept for the next.
const MOST_SPARE_BYTES: u64 = 1 << 22;

/// A copy to the host that has been submitted.
struct Download {
    buffer: wgpu::Buffer,
    mapped: mpsc::Receiver<Mapped>,
}

type Mapped = Result<(), wgpu::BufferAsyncError>;

pub(crate) struct Queue {
    device: Arc<Device>,
    dispatches: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, [u32; 2])>,
    arguments: Vec<u8>,
    uniforms: wgpu::Buffer,
    flags: wgpu::Buffer,
    /// Whether one of `dispatches` can raise a flag.
    may_raise: bool,
    flag_downloads: VecDeque<Download>,
    spare_downloads: Vec<wgpu::Buffer>,
    /// Whether nothing has been given to the device since it was last awaited.
    is_idle: bool,
    /// Code `n` is entry `n - 1`.
    meanings: Vec<Fault>,
    fault: Option<Fault>,
    /// Met where it could not be returned.
    failure: Option<Error>,
}

impl Queue {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        Ok(Self {
            uniforms: device.buffer((BATCH * ARGUMENT_BYTES) as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?,
            flags: device.buffer(FLAG_BYTES, memory::USAGE)?,
            device,
            dispatches: Vec::new(),
            arguments: Vec::new(),
            may_raise: false,
            flag_downloads: VecDeque::new(),
            spare_downloads: Vec::new(),
            is_idle: true,
            meanings: Vec::new(),
            fault: None,
            failure: None,
        })
    }

    pub fn code_of(&mut self, fault: Fault) -> u32 {
        if !self.meanings.contains(&fault) {
            self.meanings.push(fault);
        }
        self.meanings.iter().take_while(|&&known| known != fault).count() as u32 + 1
    }

    /// The flags are bound after `buffers`, if the kernel has them.
    pub fn dispatch(
        &mut self,
        pipeline: Pipeline,
        arguments: &[u32],
        buffers: &[wgpu::BufferBinding<'_>],
        has_flags: bool,
        grid: [u32; 2],
    ) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        let start = self.arguments.len();
        let own = wgpu::BufferBinding {
            buffer: &self.uniforms,
            offset: start as u64,
            size: NonZero::new(ARGUMENT_BYTES as u64),
        };
        let all = [own]
            .into_iter()
            .chain(buffers.iter().cloned())
            .chain(has_flags.then(|| self.flags.as_entire_buffer_binding()));
        let entry =
            |(buffer, binding)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(buffer) };
        let entries: Vec<_> = all.zip(0..).map(entry).collect();
        let group = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.bindings, entries: &entries };
        let group = self.device.attempt("binding buffers", || self.device.raw.create_bind_group(&group))?;
        self.arguments.extend_from_slice(bytemuck::cast_slice(arguments));
        self.arguments.resize(start + ARGUMENT_BYTES, 0);
        self.dispatches.push((pipeline.raw, group, grid));
        self.may_raise |= has_flags;
        if self.dispatches.len() == BATCH { self.submit() } else { Ok(()) }
    }

    pub fn submit(&mut self) -> Result<()> {
        if self.dispatches.is_empty() { Ok(()) } else { self.submit_with(|_| {}) }
    }

    /// Submits the dispatches, then `last`, then a download of the flags if they may have been raised.
    fn submit_with(&mut self, last: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let flags_copy = self.may_raise.then(|| self.download_buffer(FLAG_BYTES)).transpose()?;
        let (dispatches, arguments) = (std::mem::take(&mut self.dispatches), std::mem::take(&mut self.arguments));
        (self.may_raise, self.is_idle) = (false, false);
        self.device.attempt("submitting work", || {
            let mut encoder = self.device.raw.create_command_encoder(&Default::default());
            if !dispatches.is_empty() {
                self.device.queue.write_buffer(&self.uniforms, 0, &arguments);
                let mut pass = encoder.begin_compute_pass(&Default::default());
                for (pipeline, group, [across, down]) in &dispatches {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, group, &[]);
                    pass.dispatch_workgroups(*across, *down, 1);
                }
            }
            last(&mut encoder);
            if let Some(copy) = &flags_copy {
                encoder.copy_buffer_to_buffer(&self.flags, 0, copy, 0, FLAG_BYTES);
                encoder.clear_buffer(&self.flags, 0, None);
            }
            self.device.queue.submit([encoder.finish()]);
        })?;
        let download = flags_copy.map(|copy| self.start_download(copy)).transpose()?;
        self.flag_downloads.extend(download);
        Ok(())
    }

    fn download_buffer(&mut self, bytes: u64) -> Result<wgpu::Buffer> {
        let size = if bytes <= MOST_SPARE_BYTES { bytes.next_power_of_two() } else { bytes };
        match self.spare_downloads.iter().position(|spare| spare.size() == size) {
            Some(place) => Ok(self.spare_downloads.swap_remove(place)),
            None => self.device.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        }
    }

    fn start_download(&self, buffer: wgpu::Buffer) -> Result<Download> {
        let (sender, mapped) = mpsc::channel();
        self.device.attempt("reading", || {
            buffer.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome))
        })?;
        Ok(Download { buffer, mapped })
    }

    /// Call it once the copy is known to have ended. Unless `told`, another thread's poll may be on its way to say so.
    fn finish_download<T>(
        &mut self,
        download: Download,
        told: Option<Mapped>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let Download { buffer, mapped } = download;
        let failed = |why: &dyn Display| Error::device(NAME, format!("reading failed, as on a lost device: {why}"));
        told.map_or_else(|| mapped.recv(), Ok).map_err(|why| failed(&why))?.map_err(|why| failed(&why))?;
        let value = read(&buffer.get_mapped_range(..).map_err(|why| failed(&why))?);
        self.device.attempt("reading", || buffer.unmap())?;
        self.spare_downloads.extend((buffer.size() <= MOST_SPARE_BYTES).then_some(buffer));
        Ok(value)
    }

    /// `offset` and the length are whole words.
    pub fn write(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        // wgpu puts a write ahead of the next submission, so earlier work must be in an earlier one.
        self.submit()?;
        self.is_idle = false;
        self.device.attempt("writing", || self.device.queue.write_buffer(buffer, offset as u64, bytes))
    }

    pub fn read(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let skipped = offset % 4;
        let (start, size) = ((offset - skipped) as u64, (skipped + bytes.len()).next_multiple_of(4) as u64);
        let copy = self.download_buffer(size)?;
        self.submit_with(|encoder| encoder.copy_buffer_to_buffer(buffer, start, &copy, 0, size))?;
        let download = self.start_download(copy)?;
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        self.finish_download(download, None, |words| bytes.copy_from_slice(&words[skipped..][..bytes.len()]))?;
        self.is_idle = true;
        Ok(())
    }

    pub fn synchronize(&mut self) -> Result<()> {
        if !self.is_idle || !self.dispatches.is_empty() {
            // Unlike a bare wait, a read fails on a lost device whose callback is the application's.
            self.read(&self.flags.clone(), 0, &mut [0; 4])?;
        }
        self.collect_flags(true);
        self.failure.take().map_or_else(|| self.device.check(), Err)
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        if !self.flag_downloads.is_empty() {
            match self.device.poll(wgpu::PollType::Poll) {
                Ok(()) => self.collect_flags(false),
                Err(error) => self.failure = Some(error),
            }
        }
        self.fault.take()
    }

    fn collect_flags(&mut self, all_have_ended: bool) {
        while let Some(download) = self.flag_downloads.pop_front() {
            let told = download.mapped.try_recv().ok();
            if told.is_none() && !all_have_ended {
                return self.flag_downloads.push_front(download);
            }
            match self.finish_download(download, told, bytemuck::pod_read_unaligned::<[u32; 2]>) {
                Ok([0, 0]) => {}
                Ok([code, 0]) => self.fault = self.fault.or(self.meanings.get(code as usize - 1).copied()),
                Ok(_) => {
                    self.failure = Some(Error::device(NAME, "the software adapter cut a kernel's long loop short"))
                }
                Err(error) => self.failure = Some(error),
            }
        }
    }
}

impl Drop for Queue {
    /// An application may still read its own buffers.
    fn drop(&mut self) {
        _ = self.submit();
    }
}
