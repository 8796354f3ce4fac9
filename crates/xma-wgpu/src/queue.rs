//! A stream's order of work: uploads and dispatches gathered into submissions, and the downloads that check them.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wgpu::{BufferUsages, CommandEncoder};
use xma_core::backend::Fault;
use xma_core::{Error, Result};

use crate::NAME;
use crate::device::{Device, Pipeline};
use crate::ledger::{Download, Ledger, Pending, Span};
use crate::pace::{SUBMISSION_SECONDS, seconds_to_transfer};

#[cfg(test)]
mod tests;

/// Quick dispatches or uploads in a submission: enough to share its cost, and few enough that the device starts early.
const BATCH: usize = 64;
const LEAST_BATCH: usize = 4;
/// The room for one dispatch's arguments. The ledger's take the first.
pub(crate) const ARGUMENT_BYTES: usize = 1024;
/// How long a wait polls before it sleeps.
const SPIN: Duration = Duration::from_millis(20);
/// A longer transfer is made in pieces.
const TRANSFER_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Dispatch<'a> {
    pub pipeline: &'a Pipeline,
    pub arguments: &'a [u32],
    pub buffers: &'a [wgpu::BufferBinding<'a>],
    /// Whether the kernel has the ledger bound after `buffers`, to raise its flags.
    pub has_flags: bool,
    pub grid: [u32; 2],
    /// Its estimated time.
    pub seconds: f64,
}

/// Dispatches that are bound, for one compute pass.
#[derive(Default)]
pub(crate) struct Pass {
    dispatches: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, [u32; 2])>,
    pub seconds: f64,
    may_raise: bool,
}

impl Pass {
    pub fn push(&mut self, dispatch: &Dispatch<'_>, group: wgpu::BindGroup) {
        self.dispatches.push((dispatch.pipeline.raw.clone(), group, dispatch.grid));
        self.seconds += dispatch.seconds;
        self.may_raise |= dispatch.has_flags;
    }

    pub fn is_empty(&self) -> bool {
        self.dispatches.is_empty()
    }
}

/// The work of the next submission. The uploads run first.
#[derive(Default)]
struct Batch {
    /// The staged bytes, their destination, and the offset in it.
    uploads: Vec<(wgpu::Buffer, wgpu::Buffer, u64)>,
    upload_seconds: f64,
    pass: Pass,
    /// A graph's pass, which runs in place of an empty `pass`.
    encoded: Option<wgpu::CommandBuffer>,
}

impl Batch {
    fn is_empty(&self) -> bool {
        self.uploads.is_empty() && self.pass.is_empty() && self.encoded.is_none()
    }
}

/// What Metal gets as a command buffer of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Arguments,
    Uploads,
    Pass,
    Download,
}

pub(crate) struct Queue {
    device: Arc<Device>,
    batch: Batch,
    arguments: Vec<u8>,
    uniforms: wgpu::Buffer,
    ledger: Ledger,
    /// Downloads of the ledger that nothing waits for, and whether each may bring a flag.
    reports: VecDeque<(Pending, bool)>,
    /// Whether nothing has been given to the device since it was last awaited.
    is_idle: bool,
    /// The dispatches since then.
    since_wait: usize,
    /// Whether an application queues work of its own between this stream's.
    pub is_shared: bool,
    /// Code `n` is entry `n - 1`.
    meanings: Vec<Fault>,
    fault: Option<Fault>,
    /// Met where it could not be returned.
    failure: Option<Error>,
    /// What submissions leave out, as if the device had lost it.
    #[cfg(test)]
    dropped: Option<Part>,
}

impl Queue {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let uniforms = device.buffer(((BATCH + 1) * ARGUMENT_BYTES) as u64, usage)?;
        Ok(Self {
            ledger: Ledger::new(Arc::clone(&device), &uniforms)?,
            uniforms,
            device,
            batch: Batch::default(),
            arguments: vec![0; ARGUMENT_BYTES],
            reports: VecDeque::new(),
            is_idle: true,
            since_wait: 0,
            is_shared: false,
            meanings: Vec::new(),
            fault: None,
            failure: None,
            #[cfg(test)]
            dropped: None,
        })
    }

    pub fn code_of(&mut self, fault: Fault) -> u32 {
        if !self.meanings.contains(&fault) {
            self.meanings.push(fault);
        }
        self.meanings.iter().take_while(|&&known| known != fault).count() as u32 + 1
    }

    pub fn dispatch(&mut self, dispatch: Dispatch<'_>) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.make_room(dispatch.seconds)?;
        let start = self.arguments.len();
        let group = self.bind(&dispatch, &self.uniforms, start)?;
        self.arguments.extend_from_slice(bytemuck::cast_slice(dispatch.arguments));
        self.arguments.resize(start + ARGUMENT_BYTES, 0);
        self.batch.pass.push(&dispatch, group);
        // After a wait the device has nothing to do. So batches start small, and grow with the work ahead of them.
        self.since_wait += 1;
        let enough = (self.since_wait / 4).clamp(LEAST_BATCH, BATCH);
        if self.batch.pass.dispatches.len() >= enough { self.submit() } else { Ok(()) }
    }

    /// For a dispatch whose arguments are at `start` in `uniforms`.
    pub fn bind(&self, dispatch: &Dispatch<'_>, uniforms: &wgpu::Buffer, start: usize) -> Result<wgpu::BindGroup> {
        let size = NonZero::new(ARGUMENT_BYTES as u64);
        let arguments = wgpu::BufferBinding { buffer: uniforms, offset: start as u64, size };
        let flags = dispatch.has_flags.then(|| self.ledger.binding());
        let buffers = [arguments].into_iter().chain(dispatch.buffers.iter().cloned()).chain(flags);
        self.device.bind(dispatch.pipeline, buffers)
    }

    /// Submits the batch if it would take too long with more work.
    fn make_room(&mut self, seconds: f64) -> Result<()> {
        let total = self.batch.upload_seconds + self.batch.pass.seconds + seconds;
        if total > SUBMISSION_SECONDS { self.submit() } else { Ok(()) }
    }

    pub fn encode_ahead(&self, pass: &Pass) -> Result<wgpu::CommandBuffer> {
        self.device.attempt("encoding a graph", || {
            let mut encoder = self.device.raw.create_command_encoder(&Default::default());
            self.encode_pass(&mut encoder, pass);
            encoder.finish()
        })
    }

    /// Submits what `encode_ahead` made of `pass`, together with any uploads that are waiting.
    pub fn submit_encoded(&mut self, pass: &Pass, commands: wgpu::CommandBuffer) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.batch.pass.is_empty() { self.make_room(pass.seconds) } else { self.submit() }?;
        self.batch.encoded = Some(commands);
        // A read usually follows, and brings the flags at no cost. Failing that, the next submission does.
        let is_deferred = !self.is_shared && !self.batch.pass.may_raise;
        self.batch.pass.may_raise |= pass.may_raise && !is_deferred;
        let submitted = self.submit();
        self.batch.pass.may_raise = pass.may_raise && is_deferred;
        submitted
    }

    /// An application may never wait for the stream, so each submission to its device reports back.
    pub fn submit(&mut self) -> Result<()> {
        if !self.batch.is_empty() {
            let may_raise = self.batch.pass.may_raise;
            let report = self.submit_batch(None, may_raise || self.is_shared)?;
            self.reports.extend(report.map(|report| (report, may_raise)));
        }
        self.collect_reports(false);
        self.device.check()
    }

    /// Submits the batch, and then, if it `downloads`, copies of `data` and of the ledger.
    fn submit_batch(&mut self, data: Option<Span<'_>>, downloads: bool) -> Result<Option<Pending>> {
        let download = downloads.then(|| self.ledger.download(data.map_or(0, |data| data.bytes))).transpose()?;
        let batch = std::mem::take(&mut self.batch);
        self.is_idle = false;
        if !batch.is_empty() {
            let expected = self.ledger.begin_pass(!batch.uploads.is_empty());
            self.arguments[..size_of_val(&expected)].copy_from_slice(bytemuck::cast_slice(&expected));
        }
        let submit = || self.device.queue.submit(self.encode(batch, download.as_ref(), data));
        let submitted = self.device.attempt("submitting work", submit);
        self.arguments.truncate(ARGUMENT_BYTES);
        submitted?;
        download.map(|download| self.ledger.map(download)).transpose()
    }

    fn encode(&self, batch: Batch, download: Option<&Download>, data: Option<Span<'_>>) -> Vec<wgpu::CommandBuffer> {
        let new_encoder = || self.device.raw.create_command_encoder(&Default::default());
        let (mut commands, mut encoder, has_work) = (Vec::new(), None, !batch.is_empty());
        if has_work && self.runs(Part::Arguments) {
            self.device.queue.write_buffer(&self.uniforms, 0, &self.arguments);
        }
        if !batch.uploads.is_empty() && self.runs(Part::Uploads) {
            let encoder = encoder.get_or_insert_with(new_encoder);
            for (staged, destination, offset) in &batch.uploads {
                encoder.copy_buffer_to_buffer(staged, 0, destination, *offset, staged.size());
            }
            self.ledger.end_uploads(encoder, &self.uniforms);
        }
        if has_work && self.runs(Part::Pass) {
            match batch.encoded {
                Some(pass) => commands.extend(encoder.take().map(CommandEncoder::finish).into_iter().chain([pass])),
                None => self.encode_pass(encoder.get_or_insert_with(new_encoder), &batch.pass),
            }
        }
        if let Some(download) = download.filter(|_| self.runs(Part::Download)) {
            let encoder = encoder.get_or_insert_with(new_encoder);
            self.ledger.encode_download(encoder, download, data);
            if batch.pass.may_raise {
                self.ledger.clear_flags(encoder);
            }
        }
        commands.extend(encoder.map(CommandEncoder::finish));
        commands
    }

    fn encode_pass(&self, encoder: &mut CommandEncoder, pass: &Pass) {
        let mut raw = encoder.begin_compute_pass(&Default::default());
        for (pipeline, group, [across, down]) in &pass.dispatches {
            raw.set_pipeline(pipeline);
            raw.set_bind_group(0, group, &[]);
            raw.dispatch_workgroups(*across, *down, 1);
        }
        self.ledger.end_pass(&mut raw);
    }

    #[cfg(not(test))]
    fn runs(&self, _: Part) -> bool {
        true
    }

    #[cfg(test)]
    fn runs(&self, part: Part) -> bool {
        self.dropped != Some(part)
    }

    /// A download shares its buffer with the ledger.
    fn transfer_bytes(&self) -> usize {
        (self.device.limits.max_buffer_size / 8 * 4).min(TRANSFER_BYTES as u64) as usize
    }

    /// `offset` and the length are whole words. wgpu's `write_buffer` would join the next submission of any stream,
    /// where its loss would not be seen.
    pub fn write(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let most = self.transfer_bytes();
        for (piece, offset) in bytes.chunks(most).zip((offset..).step_by(most)) {
            if !self.batch.pass.is_empty() || self.batch.uploads.len() == BATCH {
                self.submit()?;
            }
            let staged = self.device.staged(piece)?;
            let seconds = seconds_to_transfer(piece.len());
            self.make_room(seconds)?;
            self.batch.upload_seconds += seconds;
            self.batch.uploads.push((staged, buffer.clone(), offset as u64));
        }
        if self.is_shared { self.submit() } else { Ok(()) }
    }

    pub fn read(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (skipped, most) = (offset % 4, self.transfer_bytes());
        for (piece, start) in bytes.chunks_mut(most).zip((offset - skipped..).step_by(most)) {
            let size = (skipped + piece.len()).next_multiple_of(4);
            let data = Span { buffer, offset: start as u64, bytes: size as u64 };
            self.wait(Some(data), |words| piece.copy_from_slice(&words[skipped..][..piece.len()]))?;
        }
        Ok(())
    }

    pub fn synchronize(&mut self) -> Result<()> {
        if !self.is_idle || !self.batch.is_empty() {
            self.wait(None, |_| {})?;
        }
        self.failure.take().map_or_else(|| self.device.check(), Err)
    }

    /// Submits the batch, waits for it, and hands `data` to `read` if all the work so far has run.
    fn wait(&mut self, data: Option<Span<'_>>, read: impl FnOnce(&[u8])) -> Result<()> {
        let mut pending = self.submit_batch(data, true)?.expect("a download was asked for");
        // A thread that sleeps wakes late: by a fifth of a decoding step. A software adapter needs the core.
        let start = Instant::now();
        while !self.device.is_software && !pending.has_ended() && start.elapsed() < SPIN {
            self.device.poll(wgpu::PollType::Poll)?;
        }
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        self.collect_reports(true);
        self.open(pending, read)?;
        self.is_idle = true;
        self.since_wait = 0;
        Ok(())
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        if self.reports.iter().any(|&(_, may_raise)| may_raise) {
            match self.device.poll(wgpu::PollType::Poll) {
                Ok(()) => self.collect_reports(false),
                Err(error) => self.failure = Some(error),
            }
        }
        self.fault.take()
    }

    fn collect_reports(&mut self, all_have_ended: bool) {
        while self.reports.front_mut().is_some_and(|(report, _)| all_have_ended || report.has_ended())
            && let Some((report, _)) = self.reports.pop_front()
        {
            if let Err(error) = self.open(report, |_| {}) {
                self.failure = Some(error);
            }
        }
    }

    fn open(&mut self, pending: Pending, read: impl FnOnce(&[u8])) -> Result<()> {
        let flags = self.ledger.open(pending, read)?;
        if flags.has_cut_loop {
            self.failure = Some(Error::device(NAME, "the software adapter cut a kernel's long loop short"));
        } else if let Some(place) = flags.fault_code.checked_sub(1) {
            self.fault = self.fault.or(self.meanings.get(place as usize).copied());
        }
        Ok(())
    }
}

impl Drop for Queue {
    /// An application may still read its own buffers.
    fn drop(&mut self) {
        _ = self.submit();
    }
}
