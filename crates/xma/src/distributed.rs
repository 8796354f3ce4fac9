//! Work across GPUs: sums of gradients, and ring attention.
//!
//! Each rank is a process with one GPU, started by torchrun, mpirun or Slurm:
//!
//! ```no_run
//! use xma::distributed::{self, Group, Launch};
//! use xma::{DType, Tensor};
//!
//! # fn main() -> xma::Result<()> {
//! let launch = Launch::from_env()?.expect("start this with a launcher");
//! let stream = distributed::open("auto", &launch)?;
//! let mut group = Group::join(&stream, &launch)?;
//!
//! let mut ones = Tensor::full(&stream, DType::F32, &[4], 1.0)?;
//! group.sum(&mut [ones.view_mut()])?;
//! assert_eq!(ones.to_vec::<f32>()?, [launch.ranks as f32; 4]);
//! # Ok(())
//! # }
//! ```
//!
//! [`Group::in_process`] makes ranks that are threads, on any backend.

pub use xma_core::distributed::{Communicator, Group, Launch, Sharding};

use crate::{Result, Stream};

#[cfg(all(test, feature = "cpu"))]
mod tests;

/// Like [`open`](crate::open), but a `device` with no index gives each rank on a machine the next of its devices.
pub fn open(device: &str, launch: &Launch) -> Result<Stream> {
    let is_meant = |name: &str| device == name || device == "auto";
    let mut backends = crate::device::each_backend(is_meant);
    match backends.find_map(|backend| backend.devices.ok().filter(|devices| !devices.is_empty())) {
        // A scheduler may show each rank only its own device.
        Some(devices) => crate::open(&devices[launch.local_rank % devices.len()].to_string()),
        None => crate::open(device),
    }
}
