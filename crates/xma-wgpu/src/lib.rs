//! XMA's backend for Metal, Vulkan and DX12, on wgpu.
//!
//! [`open`] makes a device of its own. [`Shared`] works on an application's device, queue and buffers.

mod adapters;
mod backend;
#[cfg(any(windows, target_os = "linux"))]
mod bfloat;
mod bindings;
mod cooperative;
mod device;
mod generators;
mod graph;
mod launch;
mod ledger;
mod link;
mod logits;
mod memory;
mod operand;
mod ops;
mod pace;
mod pieces;
mod queue;
mod rows;
mod shared;
mod spirv;
mod unroll;

pub use adapters::{devices, open, open_hardware};
pub use shared::Shared;
/// The release of wgpu whose types [`Shared`] takes.
pub use wgpu;

const NAME: &str = "wgpu";

/// What a mutex guards here stays whole if its holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
