//! NVRTC and hipRTC, which have the same interface under different names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use object::{Object, ObjectSection, ObjectSymbol};

use crate::{Kernel, Library, Platform, SOURCES};

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// A vendor's run-time compiler.
pub struct RuntimeCompiler {
    version: (i32, i32),
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    log: (GetSize, GetBytes),
    code: (GetSize, GetBytes),
}

/// A cubin or code object, and what the compiler said about it.
pub struct Compiled {
    /// What the driver loads.
    pub code: Vec<u8>,
    /// Warnings, and any report that the options asked for.
    pub log: String,
}

/// The shared memory that a block of a compiled kernel needs, which entry.cuh exports. It is read from the ELF file,
/// since a copy from the device would wait for the device and spoil a graph's capture.
pub fn shared_bytes_of(code: &[u8]) -> Result<usize, String> {
    let file = object::File::parse(code).map_err(|error| format!("cannot read a compiled kernel: {error}"))?;
    let read = || {
        let symbol = file.symbol_by_name("xma_shared_bytes")?;
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        // Variables that start as zero take no room in the file.
        if section.data().ok()?.is_empty() {
            return Some(0);
        }
        let bytes = section.data_range(symbol.address(), 4).ok()??;
        Some(u32::from_le_bytes(bytes.try_into().ok()?) as usize)
    };
    read().ok_or_else(|| "a compiled kernel does not export `xma_shared_bytes`".into())
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<(Vec<CString>, Vec<*const c_char>), String> {
    let owned: Vec<_> =
        texts.into_iter().map(CString::new).collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    Ok((owned, pointers))
}

impl RuntimeCompiler {
    /// Finds the functions whose names start with `prefix`. `code` is the vendor's word for machine code.
    ///
    /// # Safety
    /// `library` is NVRTC or hipRTC.
    pub unsafe fn new(library: Library, prefix: &str, code: &str) -> Result<Self, String> {
        // SAFETY: the types are those of nvrtc.h and hiprtc.h.
        unsafe {
            let getters = |what: &str| -> Result<_, String> {
                Ok((
                    library.function(&format!("{prefix}Get{what}Size"))?,
                    library.function(&format!("{prefix}Get{what}"))?,
                ))
            };
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                library.function(&format!("{prefix}Version"))?;
            let mut version = (0, 0);
            get_version(&mut version.0, &mut version.1);
            Ok(Self {
                version,
                create: library.function(&format!("{prefix}CreateProgram"))?,
                compile: library.function(&format!("{prefix}CompileProgram"))?,
                destroy: library.function(&format!("{prefix}DestroyProgram"))?,
                describe: library.function(&format!("{prefix}GetErrorString"))?,
                log: getters("ProgramLog")?,
                code: getters(code)?,
            })
        }
    }

    /// Major and minor.
    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// Compiles one kernel, with the backend's `own` files beside the shared ones. The error holds the compiler's log.
    pub fn compile(
        &self,
        kernel: &Kernel,
        platform: Platform,
        own: &[(&str, &str)],
        options: &[String],
    ) -> Result<Compiled, String> {
        let specialisation = kernel.specialisation(platform);
        let main = SOURCES.iter().chain(own).find(|(name, _)| *name == kernel.file());
        let main = main.ok_or("the kernel's file is not embedded")?;
        let headers = || {
            SOURCES
                .iter()
                .chain(own)
                .copied()
                .filter(|(name, _)| name.ends_with(".cuh"))
                .chain([("specialisation.cuh", &*specialisation)])
        };
        let (main, options) = (c_strings([main.1, main.0])?, c_strings(options.iter().map(String::as_str))?);
        let (names, texts) = (c_strings(headers().map(|(name, _)| name))?, c_strings(headers().map(|(_, text)| text))?);
        let mut program = ptr::null_mut();
        // SAFETY: every string outlives the program, the counts match the arrays, and each buffer has the size asked for.
        unsafe {
            let fetch = |program, (size_of, bytes_of): (GetSize, GetBytes)| -> Result<Vec<u8>, String> {
                let mut size = 0;
                self.check(size_of(program, &mut size))?;
                let mut bytes = vec![0; size];
                if size > 0 {
                    self.check(bytes_of(program, bytes.as_mut_ptr()))?;
                }
                Ok(bytes)
            };
            self.check((self.create)(
                &mut program,
                main.1[0],
                main.1[1],
                names.1.len() as c_int,
                texts.1.as_ptr(),
                names.1.as_ptr(),
            ))?;
            let code = self
                .check((self.compile)(program, options.1.len() as c_int, options.1.as_ptr()))
                .and_then(|()| fetch(program, self.code));
            let log = String::from_utf8_lossy(&fetch(program, self.log).unwrap_or_default())
                .trim_end_matches('\0')
                .to_owned();
            (self.destroy)(&mut program);
            match code {
                Ok(code) => Ok(Compiled { code, log }),
                Err(error) => Err(format!("compiling {kernel} failed with {error}\n{log}")),
            }
        }
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both compilers return a static string for any status.
        Err(unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into_owned())
    }
}
