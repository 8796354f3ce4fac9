//! Compiling a kernel with the host's C++ compiler, and loading it.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use xma_gpu::DiskCache;

use crate::block::{self, Entry, Shape};

const HOST_SOURCES: [(&str, &str); 4] = [
    ("builtins.hpp", include_str!("../host/builtins.hpp")),
    ("amdgcn.hpp", include_str!("../host/amdgcn.hpp")),
    ("platform/ptx.cuh", include_str!("../host/ptx.cuh")),
    ("main.cpp", include_str!("../host/main.cpp")),
];

/// Compiling takes longer than running, so there is little optimisation. Kernels cast pointers freely, as CUDA allows.
const OPTIONS: &str =
    "-std=c++17 -Og -w -shared -fPIC -pipe -fvisibility=hidden -fno-strict-aliasing -fno-exceptions -nodefaultlibs";

/// The compiler's command, and its version.
static COMPILER: LazyLock<Result<(String, String), String>> = LazyLock::new(|| {
    let command = std::env::var("CXX").unwrap_or_else(|_| "g++".into());
    let output =
        Command::new(&command).arg("--version").output().map_err(|error| format!("cannot run {command}: {error}"))?;
    Ok((command, String::from_utf8_lossy(&output.stdout).into_owned()))
});

/// Changes when the models or the compiler do.
pub fn fingerprint() -> i32 {
    let mut hasher = DefaultHasher::new();
    (HOST_SOURCES, OPTIONS, &*COMPILER).hash(&mut hasher);
    hasher.finish() as i32
}

/// A shared library that runs `file`, which is among `sources` with its headers and its `specialisation.cuh`.
pub fn compile(file: &str, sources: &[(&str, &str)]) -> Result<Vec<u8>, String> {
    let (command, version) = COMPILER.as_ref()?;
    // The host's ptx.cuh is written last, over the real one.
    let mut sources: Vec<_> =
        sources.iter().copied().filter(|&(name, _)| name == file || name.ends_with(".cuh")).collect();
    sources.extend(HOST_SOURCES);
    let build = || -> std::io::Result<_> {
        let folder = tempfile::tempdir()?;
        for (name, text) in &sources {
            let path = folder.path().join(name);
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            std::fs::write(path, text)?;
        }
        let mut compiler = Command::new(command);
        compiler
            .env_remove("LD_PRELOAD")
            .env_remove("LD_LIBRARY_PATH")
            .current_dir(&folder)
            .args(OPTIONS.split(' '))
            .arg(format!("-DSIM_SOURCE=\"{file}\""));
        let output = compiler.args(["-I.", "main.cpp", "-o", "kernel.so", "-lgcc"]).output()?;
        if !output.status.success() {
            return Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        std::fs::read(folder.path().join("kernel.so"))
    };
    let cache = DiskCache::new(
        DiskCache::default_folder().map(|folder| folder.join("sim")),
        &format!("{version} {OPTIONS}"),
        &sources,
    );
    cache.get_or_compile(file, "", || build().map_err(|error| format!("compiling {file} failed: {error}")))
}

/// A loaded kernel, which is never unloaded.
#[derive(Clone, Copy)]
pub struct Program {
    entry: Entry,
    warp: usize,
    argument_bytes: usize,
    shared_bytes: usize,
}

impl Program {
    /// # Safety
    /// `library` came from [`compile`].
    pub unsafe fn load(library: &[u8]) -> Result<Self, String> {
        let load = || -> Result<_, Box<dyn std::error::Error>> {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, library)?;
            // SAFETY: promised by the caller; the types are those of host/main.cpp.
            unsafe {
                let library = Box::leak(Box::new(libloading::Library::new(file.path())?));
                let number = |name: &str| library.get::<*const u64>(name).map(|number| **number as usize);
                Ok(Self {
                    entry: *library.get("sim_run_lane")?,
                    warp: number("sim_warp")?,
                    argument_bytes: number("sim_argument_bytes")?,
                    shared_bytes: number("sim_shared_bytes")?,
                })
            }
        };
        load().map_err(|error| format!("cannot load a kernel: {error:?}"))
    }

    /// The warp width that it was compiled for.
    pub fn warp(&self) -> usize {
        self.warp
    }

    /// The size of its one argument.
    pub fn argument_bytes(&self) -> usize {
        self.argument_bytes
    }

    /// The shared memory that a block needs.
    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// Runs a grid to its end, in an order that changes from launch to launch.
    ///
    /// # Safety
    /// `arguments` are what the kernel expects.
    pub unsafe fn run(
        &self,
        blocks: usize,
        threads: usize,
        shared_bytes: usize,
        arguments: *const c_void,
    ) -> Result<(), String> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(0);
        // Hashed, so that an op with a period of three launches does not always get the same orders.
        let order = LAUNCHES.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        // SAFETY: promised by the caller.
        unsafe { block::run(self.entry, arguments, Shape { blocks, threads, warp: self.warp, shared_bytes, order }) }
    }
}
