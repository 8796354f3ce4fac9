//! Graphs: dispatches that are recorded once with their bindings and arguments, and submitted again at each replay.

use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use wgpu::BufferUsages;
use xma_core::Result;
use xma_core::internal::{Graphs, Replay};

use crate::backend::Wgpu;
use crate::device::Pipeline;
use crate::lock;
use crate::memory::Memory;
use crate::pace::SUBMISSION_SECONDS;
use crate::queue::{ARGUMENT_BYTES, Dispatch, Pass, Queue};

/// A capture in progress.
pub(crate) struct Capture {
    thread: ThreadId,
    dispatches: Vec<Recorded>,
    /// Each dispatch has `ARGUMENT_BYTES` of them.
    arguments: Vec<u8>,
    /// The memory that the work allocated, and the rest of what it uses. The graph keeps both from the pool.
    allocated: Vec<Memory>,
    used: Vec<Memory>,
}

struct Recorded {
    pipeline: Pipeline,
    buffers: Vec<(wgpu::Buffer, u64, Option<NonZero<u64>>)>,
    has_flags: bool,
    grid: [u32; 2],
    seconds: f64,
}

impl Capture {
    pub fn is_on_this_thread(&self) -> bool {
        self.thread == std::thread::current().id()
    }

    pub fn record<'a>(&mut self, dispatch: Dispatch<'_>, memory: impl Iterator<Item = &'a Memory>) {
        let Dispatch { pipeline, arguments, buffers, has_flags, grid, seconds } = dispatch;
        let buffers = buffers.iter().map(|bound| (bound.buffer.clone(), bound.offset, bound.size)).collect();
        self.dispatches.push(Recorded { pipeline: pipeline.clone(), buffers, has_flags, grid, seconds });
        self.arguments.extend_from_slice(bytemuck::cast_slice(arguments));
        self.arguments.resize(self.dispatches.len() * ARGUMENT_BYTES, 0);
        for memory in memory {
            if !self.allocated.contains(memory) && !self.used.contains(memory) {
                self.used.push(memory.clone());
            }
        }
    }

    /// The smallest of the work's own scratch that it has dropped, unless that would waste more than half.
    pub fn reuse(&self, bytes: usize) -> Option<Memory> {
        let suits =
            |memory: &&Memory| memory.is_sole_handle() && (bytes..=2 * bytes.max(256)).contains(&memory.bytes());
        self.allocated.iter().filter(suits).min_by_key(|memory| memory.bytes()).cloned()
    }

    pub fn adopt(&mut self, memory: &Memory) {
        self.allocated.push(memory.clone());
    }
}

struct Graph {
    queue: Arc<Mutex<Queue>>,
    /// A submission each, and its commands for the next replay.
    passes: Vec<(Pass, Option<wgpu::CommandBuffer>)>,
    _memory: Vec<Memory>,
}

impl Graph {
    fn new(gpu: &Wgpu, capture: Capture) -> Result<Self> {
        let Capture { dispatches, arguments, mut allocated, used, .. } = capture;
        let mut queue = lock(&gpu.queue);
        let mut passes = vec![(Pass::default(), None)];
        // Whole dispatches, in buffers of a size that any device allows.
        let at_once = (gpu.device.limits.max_buffer_size as usize / ARGUMENT_BYTES).clamp(1, 1 << 12);
        for (dispatches, arguments) in dispatches.chunks(at_once).zip(arguments.chunks(at_once * ARGUMENT_BYTES)) {
            let uniforms = gpu.device.buffer(arguments.len() as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
            queue.write(&uniforms, 0, arguments)?;
            for (index, recorded) in dispatches.iter().enumerate() {
                let Recorded { ref pipeline, ref buffers, has_flags, grid, seconds } = *recorded;
                let bound =
                    buffers.iter().map(|&(ref buffer, offset, size)| wgpu::BufferBinding { buffer, offset, size });
                let buffers = &Vec::from_iter(bound);
                let dispatch = Dispatch { pipeline, arguments: &[], buffers, has_flags, grid, seconds };
                let group = queue.bind(&dispatch, &uniforms, index * ARGUMENT_BYTES)?;
                if passes.last().is_some_and(|(pass, _)| pass.seconds + seconds > SUBMISSION_SECONDS) {
                    passes.push((Pass::default(), None));
                }
                passes.last_mut().expect("it starts with one").0.push(&dispatch, group);
            }
        }
        passes.retain(|(pass, _)| !pass.is_empty());
        allocated.extend(used);
        Ok(Self { queue: Arc::clone(&gpu.queue), passes, _memory: allocated })
    }

    /// wgpu takes a command buffer only once. So the next replay's are encoded while the device runs these.
    fn replay(&mut self) -> Result<()> {
        let mut queue = lock(&self.queue);
        for (pass, encoded) in &mut self.passes {
            let commands = encoded.take().map_or_else(|| queue.encode_ahead(pass), Ok)?;
            queue.submit_encoded(pass, commands)?;
        }
        for (pass, encoded) in &mut self.passes {
            *encoded = Some(queue.encode_ahead(pass)?);
        }
        Ok(())
    }
}

impl Graphs for Wgpu {
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        *lock(&self.capture) = Some(Capture {
            thread: std::thread::current().id(),
            dispatches: Vec::new(),
            arguments: Vec::new(),
            allocated: Vec::new(),
            used: Vec::new(),
        });
        let outcome = work();
        let capture = lock(&self.capture).take().expect("core lets one thread capture at a time");
        let mut graph = outcome.and_then(|()| Graph::new(self, capture))?;
        Ok(Box::new(move || graph.replay()))
    }
}
