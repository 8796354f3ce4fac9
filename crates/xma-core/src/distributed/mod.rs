//! Work that several ranks share, each on a stream of its own.

mod group;
mod in_process;
mod launch;
mod ring_attention;
mod sharding;

pub use group::{Communicator, Group};
pub use launch::Launch;
pub use sharding::Sharding;
