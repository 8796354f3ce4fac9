use std::ffi::c_void;
use std::path::Path;

use xma_core::Result;

use crate::Library;

/// Run on a thread of the driver's. It must be brief, and must not call the driver.
pub type Callback = Box<dyn FnOnce() + Send>;

/// Takes a library that has been found at a path, or says why not.
pub type AcceptLibrary<'a> = &'a mut dyn FnMut(Library, &Path) -> Result<(), String>;

/// A second stream beside a [`Driver`](crate::Driver)'s, on which NCCL's transfers run. The driver must outlive it.
pub trait SideStream: Send + Sync {
    /// Offers each copy of NCCL or RCCL to `accept`, until it takes one.
    fn find_library(&self, accept: AcceptLibrary<'_>) -> Result<(), String>;

    /// The vendor's handle.
    fn raw(&self) -> *mut c_void;

    /// Runs `work` with the device current.
    fn on_device(&self, work: &mut dyn FnMut()) -> Result<()>;

    /// Makes this stream's later work wait for all that the main stream has now.
    fn follow(&self) -> Result<()>;

    /// Makes the main stream's later work wait for all that this stream has now.
    fn rejoin(&self) -> Result<()>;

    /// Queues a call on the host.
    fn then(&self, callback: Callback) -> Result<()>;
}
