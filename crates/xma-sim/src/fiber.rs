//! Stacks that take turns on one thread. The C library's contexts make a system call at each switch, which would
//! take most of the simulator's time.

use std::arch::naked_asm;

const STACK_WORDS: usize = 32 << 10;

/// Saves the callee-saved registers on this stack and its top in `from`, and resumes the stack whose top is `to`.
#[cfg(all(target_arch = "x86_64", unix))]
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn switch(from: *mut usize, to: usize) {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp; mov rsp, rsi",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "ret",
    )
}

/// The words that [`switch`] takes from a stack, and which of them it returns to.
#[cfg(all(target_arch = "x86_64", unix))]
const FRAME: (usize, usize) = (8, 6);

/// Whether fibers work on this machine.
pub(crate) const SUPPORTED: bool = cfg!(all(target_arch = "x86_64", unix));

#[cfg(not(all(target_arch = "x86_64", unix)))]
pub(crate) unsafe extern "C" fn switch(_: *mut usize, _: usize) {
    unreachable!("launches check SUPPORTED")
}

#[cfg(not(all(target_arch = "x86_64", unix)))]
const FRAME: (usize, usize) = (1, 0);

pub(crate) struct Stack(Vec<usize>);

impl Stack {
    pub fn new() -> Self {
        Self(vec![0; STACK_WORDS])
    }

    /// A top that [`switch`] resumes by calling `entry`.
    pub fn start(&mut self, entry: extern "C" fn() -> !) -> usize {
        let misaligned = self.0.as_ptr().addr() % 16 / size_of::<usize>();
        let frame = &mut self.0[STACK_WORDS - misaligned - FRAME.0..];
        frame[FRAME.1] = entry as usize;
        frame.as_mut_ptr().expose_provenance()
    }
}
