//! Estimates how long work takes, to keep each submission far shorter than a watchdog allows.
//!
//! Windows allows two seconds, and macOS less while it has a display to draw. The rates are those of a small GPU, since
//! too high an estimate costs only a few more submissions.

/// The estimated seconds of a submission.
pub(crate) const SUBMISSION_SECONDS: f64 = 0.05;

const BYTES_PER_SECOND: f64 = 50e9;
/// Between the host and the device.
const TRANSFER_BYTES_PER_SECOND: f64 = 4e9;
/// Over all threads. An iteration is some 16 multiply-adds, with their reads of workgroup memory.
const ITERATIONS_PER_SECOND: f64 = 16e9;
/// What an iteration takes however few threads there are.
const ITERATION_SECONDS: f64 = 100e-9;
/// Workgroups that keep the GPU busy. No dispatch is cut into smaller pieces.
const ENOUGH_GROUPS: usize = 256;
/// The most that a workgroup is taken to move of one tensor, which may be a table or a cache that it hardly touches.
pub(crate) const GROUP_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// How many small GPUs the adapter is taken for.
    pub speed: f64,
}

/// What a launch does.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub groups: usize,
    pub threads: usize,
    /// The bytes that all its workgroups move.
    pub bytes: usize,
    /// Each thread's iterations, beyond one pass over its share of those bytes.
    pub iterations: usize,
}

pub(crate) fn seconds_to_transfer(bytes: usize) -> f64 {
    bytes as f64 / TRANSFER_BYTES_PER_SECOND
}

impl Pace {
    pub fn of(adapter: &wgpu::AdapterInfo) -> Self {
        let is_fast = adapter.device_type == wgpu::DeviceType::DiscreteGpu && adapter.backend != wgpu::Backend::Metal;
        Self { speed: if is_fast { 8.0 } else { 1.0 } }
    }

    /// The workgroups of each dispatch that the work is cut into, and the seconds that one takes.
    pub fn cut(self, work: Work) -> (usize, f64) {
        let iterations = work.groups as f64 * work.threads as f64 * work.iterations as f64;
        let seconds = (work.bytes as f64 / BYTES_PER_SECOND + iterations / ITERATIONS_PER_SECOND) / self.speed;
        let most_pieces = (work.groups as f64 / (ENOUGH_GROUPS as f64 * self.speed).max(1.0)).floor();
        let pieces = (seconds / SUBMISSION_SECONDS).ceil().min(most_pieces).max(1.0);
        let latency = work.iterations as f64 * ITERATION_SECONDS;
        (work.groups.div_ceil(pieces as usize), latency.max(seconds / pieces))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: Pace = Pace { speed: 1.0 };

    #[test]
    fn a_long_launch_is_cut_to_fit_a_submission() {
        // A product of 8192³, in tiles of 128.
        let (groups, seconds) = SMALL.cut(Work { groups: 4096, threads: 256, bytes: 0, iterations: 4 * 8192 });
        assert_eq!(groups, ENOUGH_GROUPS);
        assert!((0.1..0.2).contains(&seconds), "{seconds}");
        let (groups, seconds) = SMALL.cut(Work { groups: 1 << 20, threads: 256, bytes: 9 << 30, iterations: 0 });
        assert_eq!(groups, 1 << 18);
        assert!(seconds <= SUBMISSION_SECONDS);
    }

    #[test]
    fn a_scan_with_few_workgroups_takes_its_latency() {
        let (groups, seconds) = SMALL.cut(Work { groups: 2, threads: 16, bytes: 1 << 10, iterations: 30_000 });
        assert_eq!((groups, seconds), (2, 30_000.0 * ITERATION_SECONDS));
    }
}
