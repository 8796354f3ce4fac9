//! NVRTC, set up for one target.

use std::path::Path;

use xma_core::{Error, Result};
use xma_gpu::{Compiled, DiskCache, Kernel, Platform, RuntimeCompiler, SOURCES, find_library};

use crate::libraries::{Folders, check_against_driver};
use crate::{BACKEND, hopper};

/// Compiles kernels for one architecture. It needs no GPU.
pub struct Compiler {
    nvrtc: RuntimeCompiler,
    options: Vec<String>,
    cache: DiskCache,
}

fn find_nvrtc(folders: &Folders, driver: Option<(i32, i32)>) -> Result<RuntimeCompiler> {
    let accept = |library, path: &Path| {
        // SAFETY: the library has NVRTC's name.
        let nvrtc = unsafe { RuntimeCompiler::new(library, "nvrtc", "CUBIN")? };
        let (major, minor) = nvrtc.version();
        check_against_driver(major, driver)?;
        // NVRTC loads this by name when it first compiles, which fails outside the system's path unless it is loaded.
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        let _ = find_library(&[&builtins], &Vec::from_iter(path.parent().map(Into::into)), &[], |_, _| Ok(()));
        Ok(nvrtc)
    };
    folders.find("nvrtc", ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"], accept).map_err(|tried| {
        let advice =
            "install the CUDA toolkit or PyPI's nvidia-cuda-nvrtc, and name its folder in XMA_CUDA_LIBRARY_PATH";
        Error::unavailable(BACKEND, format!("no usable NVRTC: {tried}; {advice}"))
    })
}

impl Compiler {
    /// `architecture` is a name such as `sm_80`. With a driver's version, only an NVRTC that suits it is taken.
    pub fn new(architecture: &str, driver: Option<(i32, i32)>) -> Result<Self> {
        let nvrtc = find_nvrtc(&Folders::current(), driver)?;
        let options = vec![
            format!("--gpu-architecture={architecture}"),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            "--ptxas-options=-v".into(),
        ];
        let cache = DiskCache::new(
            DiskCache::default_folder(),
            &format!("nvrtc {:?} {options:?}", nvrtc.version()),
            &[&SOURCES[..], &hopper::SOURCES].concat(),
        );
        Ok(Self { nvrtc, options, cache })
    }

    /// NVRTC's major and minor version.
    pub fn version(&self) -> (i32, i32) {
        self.nvrtc.version()
    }

    /// Compiles afresh. The log has the registers and spills.
    pub fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        self.nvrtc
            .compile(kernel, Platform::Nvidia, &hopper::SOURCES, &self.options)
            .map_err(|message| Error::device(BACKEND, message))
    }

    pub(crate) fn cubin(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        self.cache
            .get_or_compile(kernel.file(), &kernel.specialisation(Platform::Nvidia), || Ok(self.compile(kernel)?.code))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    use super::*;

    /// A folder with libraries that have NVRTC's functions and report these major versions.
    fn stand_ins(majors: &[i32]) -> (tempfile::TempDir, Folders) {
        let folder = tempfile::tempdir().unwrap();
        let unused = "CreateProgram CompileProgram DestroyProgram GetErrorString GetProgramLog GetProgramLogSize GetCUBIN GetCUBINSize";
        let unused: String = unused.split(' ').map(|name| format!("void nvrtc{name}(void) {{}}\n")).collect();
        for major in majors {
            let source = folder.path().join("nvrtc.c");
            std::fs::write(
                &source,
                format!("{unused}int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = 99; return 0; }}"),
            )
            .unwrap();
            let library = folder.path().join(format!("libnvrtc.so.{major}"));
            assert!(
                Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, source]).status().unwrap().success()
            );
        }
        let folders = Folders { preferred: vec![folder.path().into()], usual: Vec::new() };
        (folder, folders)
    }

    #[test]
    fn the_newest_compiler_that_the_driver_can_run_is_taken() {
        for (installed, driver, expected) in
            [(&[12][..], 12, 12), (&[12], 13, 12), (&[13], 13, 13), (&[12, 13], 13, 13), (&[12, 13], 12, 12)]
        {
            let (_folder, folders) = stand_ins(installed);
            assert_eq!(find_nvrtc(&folders, Some((driver, 0))).unwrap().version(), (expected, 99));
        }
    }

    #[test]
    fn the_error_lists_what_was_tried() {
        // No NVRTC suits a CUDA 11 driver, so one that is installed on this machine cannot be taken either.
        let (folder, folders) = stand_ins(&[13]);
        std::fs::write(folder.path().join("libnvrtc.so.12"), "not a library").unwrap();
        let message = find_nvrtc(&folders, Some((11, 8))).err().unwrap().to_string();
        let place = folder.path().display().to_string();
        for part in [
            "libnvrtc.so.13 and libnvrtc.so.12",
            &place,
            "from CUDA 13, but the driver supports only CUDA 11.8",
            "so.12 was refused",
        ] {
            assert!(message.contains(part), "{part:?} is not in {message:?}");
        }
    }
}
