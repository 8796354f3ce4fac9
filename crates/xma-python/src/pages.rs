//! PyTorch maps every large CPU tensor anew, and faulting in its small pages takes longer than a row op does.

/// Asks for huge pages behind memory that is about to be written, as NumPy does for its arrays. A refusal, or a
/// system whose setting is `never`, costs only speed.
#[cfg(target_os = "linux")]
pub fn prefer_huge(address: u64, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = (address as usize).next_multiple_of(HUGE_PAGE);
    let len = (address as usize + bytes).saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if len >= 2 * HUGE_PAGE {
        // SAFETY: the advice changes neither the contents of memory nor its protection.
        unsafe { libc::madvise(start as *mut libc::c_void, len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn prefer_huge(_: u64, _: usize) {}
