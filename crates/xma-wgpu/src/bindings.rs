//! Which bytes of which buffers a dispatch binds.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use xma_core::backend::{Backend, Storage};
use xma_core::{Error, Result};

use crate::NAME;
use crate::backend::Wgpu;
use crate::link::Access;
use crate::memory::Memory;
use crate::operand::Operand;

/// WebGPU's default limit, which every kernel keeps to unless its op can do without it.
pub(crate) const MOST_BINDINGS: usize = 8;

/// Indices are 32 bits wide, and a kernel may add two.
const MOST_ELEMENTS: usize = 1 << 31;

/// The bytes of an allocation that a dispatch uses.
pub(crate) struct Binding<'a> {
    pub memory: &'a Memory,
    pub bytes: Range<usize>,
    pub access: Access,
    /// What is bound in their place, if they lie across two buffers.
    stand_in: Option<Arc<dyn Storage>>,
}

impl Binding<'_> {
    /// Gathers bytes that lie across two buffers into one.
    pub fn stage(&mut self, gpu: &Wgpu) -> Result<()> {
        if self.bytes.len() > self.memory.bytes_to_seam(self.bytes.start) {
            self.stand_in = Some(gpu.allocate(self.bytes.len())?);
        }
        self.staged_parts().try_for_each(|(own, copy)| gpu.copy_words(own, copy))
    }

    /// Puts back what the kernel may have written to them.
    pub fn unstage(&self, gpu: &Wgpu) -> Result<()> {
        let mut written = self.staged_parts().filter(|_| self.access != Access::Read);
        written.try_for_each(|(own, copy)| gpu.copy_words(copy, own))
    }

    /// Each buffer's share of the bytes, and its place in the stand-in.
    fn staged_parts(&self) -> impl Iterator<Item = (Operand<'_>, Operand<'_>)> {
        self.stand_in.iter().flat_map(move |stand_in| {
            self.memory.parts(self.bytes.clone()).map(move |part| {
                let own = Operand::bytes(self.memory, self.bytes.start + part.within.start, part.within.len());
                (own, Operand::bytes(&**stand_in, part.within.start, part.within.len()))
            })
        })
    }

    pub fn raw(&self) -> Result<wgpu::BufferBinding<'_>> {
        let (buffer, offset) = match &self.stand_in {
            Some(stand_in) => Memory::of(&**stand_in)?.locate(0),
            None => self.memory.locate(self.bytes.start),
        };
        Ok(wgpu::BufferBinding { buffer, offset: offset as u64, size: NonZero::new(self.bytes.len() as u64) })
    }
}

fn covering(first: &Range<usize>, second: &Range<usize>) -> Range<usize> {
    first.start.min(second.start)..first.end.max(second.end)
}

impl Wgpu {
    /// The bytes of the longest binding for elements of a size.
    fn binding_limit(&self, element_size: usize) -> usize {
        let limits = &self.device.limits;
        let bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size / 4 * 4);
        bytes.min(MOST_ELEMENTS as u64 * element_size as u64).try_into().unwrap_or(usize::MAX)
    }

    /// The longest span that is sure to fit a binding, which starts up to an alignment early.
    pub fn most_bound_bytes(&self, element_size: usize) -> usize {
        self.binding_limit(element_size).saturating_sub(self.device.binding_alignment() + 32)
    }

    /// The bindings of a kernel in `file`, and which of them holds each tensor. Tensors of one allocation share a
    /// binding if it can hold them. Each ends on a multiple of `unit` bytes.
    pub fn bind<'a>(
        &self,
        file: &'static str,
        tensors: &[(&'static str, Operand<'a>, Access)],
        unit: usize,
    ) -> Result<(Vec<Binding<'a>>, Vec<Option<usize>>)> {
        let alignment = self.device.binding_alignment();
        let limit = self.device.limits.max_storage_buffer_binding_size.min(self.device.limits.max_buffer_size);
        let refused = |what: String| {
            let what = format!("{what}: the device's max_storage_buffer_binding_size is {limit}");
            Err(Error::unsupported(file, NAME, what))
        };
        let (mut bindings, mut places) = (Vec::<Binding<'a>>::new(), Vec::new());
        for &(name, tensor, access) in tensors {
            let Some(storage) = tensor.storage else {
                places.push(None);
                continue;
            };
            let memory = Memory::of(storage)?;
            let bytes = tensor.start / alignment * alignment..tensor.end.next_multiple_of(unit).min(memory.bytes());
            if bytes.len() as u64 > limit {
                return refused(format!("`{name}` across {} bytes", bytes.len()));
            } else if tensor.elements.max(bytes.len() / tensor.element_size) > MOST_ELEMENTS {
                return Err(Error::unsupported(file, NAME, format!("`{name}` with more than 2^31 elements")));
            }
            let most = self.binding_limit(tensor.element_size);
            let has_room = |other: &Binding<'a>| other.memory == memory && covering(&other.bytes, &bytes).len() <= most;
            let place = bindings.iter().position(has_room).unwrap_or_else(|| {
                bindings.push(Binding { memory, bytes: bytes.clone(), access, stand_in: None });
                bindings.len() - 1
            });
            let binding = &mut bindings[place];
            binding.bytes = covering(&binding.bytes, &bytes);
            binding.access = binding.access.max(access);
            places.push(Some(place));
        }
        if bindings.len() > self.device.most_bindings() {
            return refused(format!("tensors that need {} bindings", bindings.len()));
        }
        let count = bindings.len();
        for (own, other) in (0..count).flat_map(|own| (0..count).map(move |other| (own, other))) {
            let written = &bindings[other];
            if own == other || written.access == Access::Read || written.memory != bindings[own].memory {
                continue;
            }
            let both = covering(&written.bytes, &bindings[own].bytes).len();
            if both < written.bytes.len() + bindings[own].bytes.len() {
                return refused(format!("interleaved tensors across {both} bytes"));
            }
            // A buffer cannot be bound both read-only and writable.
            bindings[own].access = bindings[own].access.max(Access::Write);
        }
        Ok((bindings, places))
    }
}
