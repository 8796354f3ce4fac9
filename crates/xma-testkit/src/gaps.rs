//! The ops that this project's own backends are known to lack.

/// An op, and the backends that have no kernel for it.
const LACKING: &[(&str, &[&str])] = &[("attention_fp8", &["cpu", "rocm", "sim", "wgpu"])];

/// An op, and the backend that has it on only some of its devices.
const ON_SOME_DEVICES: &[(&str, &str)] = &[("attention_fp8", "cuda")];

pub(crate) fn may_lack(backend: &str, op: &str) -> bool {
    ON_SOME_DEVICES.contains(&(op, backend))
}

/// Whether `backend` must report `op` as unsupported. A pass is then a failure, so that the list cannot go stale.
pub(crate) fn lacks(backend: &str, op: &str) -> bool {
    LACKING.iter().any(|(name, backends)| *name == op && backends.contains(&backend))
}
