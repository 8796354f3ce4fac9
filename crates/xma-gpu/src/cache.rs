//! Compiled kernels are kept in memory under a typed key, and on disk under a hash of all that went into them.

use std::env::var_os;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use crate::Kernel;

/// A device's loaded kernels. Threads that want one kernel wait for one compile; different kernels compile at once.
pub struct Loaded<F>(RwLock<FxHashMap<Kernel, Arc<Mutex<Option<F>>>>>);

impl<F> Default for Loaded<F> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<F: Copy> Loaded<F> {
    /// The kernel's function. A failed `load` is tried again by the next call.
    pub fn get_or_load<E>(&self, kernel: &Kernel, load: impl FnOnce() -> Result<F, E>) -> Result<F, E> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner).get(kernel).cloned();
        let slot = known.unwrap_or_else(|| {
            Arc::clone(self.0.write().unwrap_or_else(PoisonError::into_inner).entry(*kernel).or_default())
        });
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match *slot {
            Some(function) => Ok(function),
            None => Ok(*slot.insert(load()?)),
        }
    }

    /// Calls `load` for each kernel that nothing has asked for yet, in a thread of its own if there is one to be had.
    pub fn each_new(&self, kernels: &[Kernel], load: impl Fn(&Kernel) + Sync) {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let new: Vec<_> = kernels.iter().filter(|kernel| !known.contains_key(kernel)).collect();
        drop(known);
        let load = &load;
        std::thread::scope(|scope| {
            // The compilers recurse deeply.
            let start =
                |kernel| std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, move || load(kernel));
            let threads: Vec<_> = new.into_iter().flat_map(start).collect();
            // The scope alone would not wait for the compiler's thread-local destructors.
            threads.into_iter().for_each(|thread| drop(thread.join()));
        });
    }
}

/// Machine code on disk. An entry is the SHA-256 of the code and then the code. It is published by a rename, a damaged
/// one is compiled again, and a folder that cannot be written only costs time.
pub struct DiskCache {
    folder: Option<PathBuf>,
    /// Has absorbed the compiler, its options and the sources.
    toolchain: Sha256,
}

impl DiskCache {
    /// `XMA_CACHE_DIR`, or `xma` in the user's cache folder.
    pub fn default_folder() -> Option<PathBuf> {
        let set = |name| var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let users =
            || set("XDG_CACHE_HOME").or_else(|| set("LOCALAPPDATA")).or_else(|| Some(set("HOME")?.join(".cache")));
        set("XMA_CACHE_DIR").or_else(|| Some(users()?.join("xma")))
    }

    /// `toolchain` names the compiler's version, the target and the options.
    pub fn new(folder: Option<PathBuf>, toolchain: &str, sources: &[(&str, &str)]) -> Self {
        let mut hash = Sha256::new();
        for part in sources.iter().flat_map(|&(name, text)| [name, text]).chain([toolchain]) {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self { folder, toolchain: hash }
    }

    /// The code of one specialisation of a file, from disk or from `compile`.
    pub fn get_or_compile<E>(
        &self,
        file: &str,
        specialisation: &str,
        compile: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        static DRAFTS: AtomicUsize = AtomicUsize::new(0);
        let Some(folder) = &self.folder else { return compile() };
        let key = self.toolchain.clone().chain_update(file).chain_update(specialisation).finalize();
        let path = folder.join(format!("{}-{key:x}", file.trim_end_matches(".cu").replace('/', "-")));
        if let Ok(entry) = fs::read(&path)
            && let Some((checksum, code)) = entry.split_first_chunk::<32>()
            && Sha256::digest(code)[..] == checksum[..]
        {
            return Ok(code.to_vec());
        }
        let code = compile()?;
        let draft =
            path.with_extension(format!("{}-{}.draft", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed)));
        let entry = [&Sha256::digest(&code)[..], &code].concat();
        if fs::create_dir_all(folder)
            .and_then(|()| fs::write(&draft, entry))
            .and_then(|()| fs::rename(&draft, &path))
            .is_err()
        {
            let _ = fs::remove_file(&draft);
        }
        Ok(code)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;

    use super::*;
    use crate::kernel::kernel;

    const SOURCES: &[(&str, &str)] = &[("a.cu", "one")];

    fn cache(folder: &Path) -> DiskCache {
        DiskCache::new(Some(folder.into()), "compiler 1", SOURCES)
    }

    /// What the cache returns when a compile would give `fresh`.
    fn get(cache: &DiskCache, width: usize, fresh: &[u8]) -> Vec<u8> {
        cache
            .get_or_compile("a.cu", &kernel!("a.cu", "a", width).specialisation(crate::Platform::Nvidia), || {
                Ok::<_, ()>(fresh.into())
            })
            .unwrap()
    }

    #[test]
    fn only_the_same_kernel_source_and_compiler_hit() {
        let folder = tempfile::tempdir().unwrap();
        let path = || Some(folder.path().into());
        assert_eq!(get(&cache(folder.path()), 1, b"first"), b"first");
        assert_eq!(get(&cache(folder.path()), 1, b"second"), b"first");
        assert_eq!(get(&cache(folder.path()), 2, b"other kernel"), b"other kernel");
        assert_eq!(get(&DiskCache::new(path(), "compiler 1", &[("a.cu", "two")]), 1, b"edited"), b"edited");
        assert_eq!(get(&DiskCache::new(path(), "compiler 2", SOURCES), 1, b"upgraded"), b"upgraded");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        for kept in [0, 10, 35] {
            get(&cache(folder.path()), 1, b"the old code");
            let entry = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
            fs::write(&entry, &fs::read(&entry).unwrap()[..kept]).unwrap();
            assert_eq!(get(&cache(folder.path()), 1, b"rebuilt"), b"rebuilt");
            assert_eq!(get(&cache(folder.path()), 1, b"unused"), b"rebuilt");
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        // Permissions would not stop root; a file in the folder's place stops everyone.
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(get(&cache(&file.path().join("cache")), 1, b"code"), b"code");
    }

    #[test]
    fn eight_processes_share_an_empty_folder() {
        let code = |width: usize| vec![width as u8; 100_000];
        if let Some(folder) = var_os("XMA_CACHE_TEST_FOLDER") {
            return (0..20)
                .for_each(|width| assert_eq!(get(&cache(folder.as_ref()), width, &code(width)), code(width)));
        }
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("eight_processes").env("XMA_CACHE_TEST_FOLDER", folder.path()).stdout(std::process::Stdio::null());
        let children: Vec<_> = (0..8).map(|_| command.spawn().unwrap()).collect();
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 20);
        assert_eq!(get(&cache(folder.path()), 7, b"unused"), code(7));
    }
}
