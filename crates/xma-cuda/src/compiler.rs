//! NVRTC, set up for one target.

use std::ffi::c_int;
use std::path::Path;

use xma_core::{Error, Result};
use xma_gpu::{Compiled, DiskCache, Kernel, Library, Platform, RuntimeCompiler, SOURCES, find_library};

use crate::libraries::{Folders, check_against_driver};
use crate::{BACKEND, hopper};

/// NVRTC 12.0 cannot compile some of the kernels.
const OLDEST_NVRTC: (i32, i32) = (12, 1);
/// Tegra's architectures, whose code is not promised to run on any other.
const TEGRA: [c_int; 3] = [87, 88, 101];

/// Compiles kernels for one architecture. It needs no GPU.
pub struct Compiler {
    nvrtc: RuntimeCompiler,
    target: String,
    options: Vec<String>,
    cache: DiskCache,
}

/// The architectures that this NVRTC compiles for, such as 80 for sm_80.
///
/// # Safety
/// `library` is NVRTC.
unsafe fn supported_architectures(library: Library) -> Result<Vec<c_int>, String> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC gave.
    unsafe {
        let mut count = 0;
        library.function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
        let mut supported = vec![0; count.max(0) as usize];
        match library.function::<Query>("nvrtcGetSupportedArchs")?(supported.as_mut_ptr()) {
            0 => Ok(supported),
            status => Err(format!("nvrtcGetSupportedArchs failed with status {status}")),
        }
    }
}

/// `architecture`, or else the newest supported one whose code runs on it. A cubin runs on the later minor versions of
/// its major version, unless its target has a suffix, as sm_90a has.
fn nearest_target(architecture: &str, supported: &[c_int]) -> Option<String> {
    let digits = architecture.strip_prefix("sm_")?.trim_end_matches(['a', 'f']);
    let wanted: c_int = digits.parse().ok()?;
    if supported.contains(&wanted) {
        return Some(architecture.into());
    }
    let may_differ = architecture.ends_with(digits) && !TEGRA.contains(&wanted);
    let runs = |older: &&c_int| may_differ && (wanted / 10 * 10..wanted).contains(older) && !TEGRA.contains(older);
    supported.iter().filter(runs).max().map(|older| format!("sm_{older}"))
}

/// The first NVRTC that suits the driver and the architecture, and the target to give it.
fn find_nvrtc(folders: &Folders, architecture: &str, driver: Option<(i32, i32)>) -> Result<(RuntimeCompiler, String)> {
    let accept = |library, path: &Path| {
        // SAFETY: the library has NVRTC's name.
        let nvrtc = unsafe { RuntimeCompiler::new(library, "nvrtc", "CUBIN")? };
        let (major, minor) = nvrtc.version();
        if (major, minor) < OLDEST_NVRTC {
            let (oldest_major, oldest_minor) = OLDEST_NVRTC;
            return Err(format!(
                "it is NVRTC {major}.{minor}, and {oldest_major}.{oldest_minor} is the oldest that will do"
            ));
        }
        check_against_driver(major, driver)?;
        // SAFETY: as above.
        let supported = unsafe { supported_architectures(library)? };
        let target = nearest_target(architecture, &supported)
            .ok_or_else(|| format!("NVRTC {major}.{minor} has no target that runs on {architecture}"))?;
        // NVRTC loads this by name when it first compiles, which fails outside the system's path unless it is loaded.
        let builtins = if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{major}.{minor}")
        };
        let _ = find_library(&[&builtins], &Vec::from_iter(path.parent().map(Into::into)), &[], |_, _| Ok(()));
        Ok((nvrtc, target))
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
        let (nvrtc, target) = find_nvrtc(&Folders::current(), architecture, driver)?;
        let options = vec![
            format!("--gpu-architecture={target}"),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            "--ptxas-options=-v".into(),
        ];
        let cache = DiskCache::new(
            DiskCache::default_folder(),
            &format!("nvrtc {:?} {options:?}", nvrtc.version()),
            &[&SOURCES[..], &hopper::SOURCES].concat(),
        );
        Ok(Self { nvrtc, target, options, cache })
    }

    /// What it compiles for: the architecture, or if NVRTC is too old to know that, an older one whose code runs there.
    pub fn target(&self) -> &str {
        &self.target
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

    /// A folder with libraries that have NVRTC's functions and report these versions. Only CUDA 13's knows sm_110.
    fn stand_ins(versions: &[(i32, i32)]) -> (tempfile::TempDir, Folders) {
        let folder = tempfile::tempdir().unwrap();
        let unused = "CreateProgram CompileProgram DestroyProgram GetErrorString GetProgramLog GetProgramLogSize GetCUBIN GetCUBINSize";
        let unused: String = unused.split(' ').map(|name| format!("void nvrtc{name}(void) {{}}\n")).collect();
        for (major, minor) in versions {
            let source = folder.path().join("nvrtc.c");
            let newest = if *major == 13 { 110 } else { 100 };
            let used = format!(
                "int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}
                 int nvrtcGetNumSupportedArchs(int* count) {{ *count = 2; return 0; }}
                 int nvrtcGetSupportedArchs(int* list) {{ list[0] = 80; list[1] = {newest}; return 0; }}"
            );
            std::fs::write(&source, format!("{unused}{used}")).unwrap();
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
            let (_folder, folders) = stand_ins(&Vec::from_iter(installed.iter().map(|&major| (major, 99))));
            assert_eq!(find_nvrtc(&folders, "sm_80", Some((driver, 0))).unwrap().0.version(), (expected, 99));
        }
    }

    #[test]
    fn a_card_that_is_newer_than_nvrtc_gets_the_nearest_target_that_runs() {
        let nvrtc_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120];
        for (architecture, expected) in [
            ("sm_89", Some("sm_89")),
            ("sm_90a", Some("sm_90a")),
            ("sm_103", Some("sm_100")),
            ("sm_121", Some("sm_120")),
            ("sm_103a", None),
            ("sm_110", None),
            ("sm_130", None),
        ] {
            assert_eq!(nearest_target(architecture, &nvrtc_12_8).as_deref(), expected, "{architecture}");
        }
        let (_folder, folders) = stand_ins(&[(12, 99)]);
        assert_eq!(find_nvrtc(&folders, "sm_103", None).unwrap().1, "sm_100");
    }

    #[test]
    fn a_compiler_that_is_too_old_is_passed_over_and_named() {
        for (version, architecture, reason) in [
            ((12, 0), "sm_80", "it is NVRTC 12.0, and 12.1 is the oldest"),
            ((12, 99), "sm_110", "NVRTC 12.99 has no target that runs on sm_990"),
        ] {
            let (_old, mut folders) = stand_ins(&[version]);
            // A target that nothing knows, so that an NVRTC on this machine cannot be taken.
            let message = find_nvrtc(&folders, "sm_990", None).err().unwrap().to_string();
            assert!(message.contains(reason), "{message}");
            let (_new, later) = stand_ins(&[(13, 99)]);
            folders.preferred.extend(later.preferred);
            assert_eq!(find_nvrtc(&folders, architecture, None).unwrap().0.version(), (13, 99));
        }
    }

    #[test]
    fn the_error_lists_what_was_tried() {
        // No NVRTC suits a CUDA 11 driver, so one that is installed on this machine cannot be taken either.
        let (folder, folders) = stand_ins(&[(13, 99)]);
        std::fs::write(folder.path().join("libnvrtc.so.12"), "not a library").unwrap();
        let message = find_nvrtc(&folders, "sm_80", Some((11, 8))).err().unwrap().to_string();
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
