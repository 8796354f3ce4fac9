//! The ops that this project's own backends are known to lack.

/// An op, and the backends that have no kernel for it.
const LACKING: &[(&str, &[&str])] = &[("attention", &["wgpu"]), ("rope", &["wgpu"])];

/// Whether `backend` must report `op` as unsupported. A pass is then a failure, so that the list cannot go stale.
pub(crate) fn lacks(backend: &str, op: &str) -> bool {
    LACKING.iter().any(|(name, backends)| *name == op && backends.contains(&backend))
}
