//! The ops that this project's own backends are known to lack.

/// An op, and the backends that have no kernel for it.
const LACKING: &[(&str, &[&str])] = &[
    ("append_kv", &["wgpu"]),
    ("attention", &["wgpu"]),
    ("attention_fp8", &["cpu", "rocm", "sim", "wgpu"]),
    ("merge_attention", &["wgpu"]),
    ("paged_attention", &["wgpu"]),
    ("project", &["wgpu"]),
    ("quantize_fp8", &["wgpu"]),
    ("rope", &["wgpu"]),
    ("sample", &["wgpu"]),
];

/// An op, and the backend that has it on only some of its devices.
const ON_SOME_DEVICES: &[(&str, &str)] = &[("attention_fp8", "cuda")];

pub(crate) fn may_lack(backend: &str, op: &str) -> bool {
    ON_SOME_DEVICES.contains(&(op, backend))
}

/// Whether `backend` must report `op` as unsupported. A pass is then a failure, so that the list cannot go stale.
pub(crate) fn lacks(backend: &str, op: &str) -> bool {
    LACKING.iter().any(|(name, backends)| *name == op && backends.contains(&backend))
}
