//! Ctrl-C and SIGTERM, held back until a run has been saved.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::{Result, note};

/// `timeout` and launchers signal both a process and its group, so a signal that soon is the same request.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Interrupt {
    /// The signal that has come, or 0.
    signal: Arc<AtomicUsize>,
    /// Whether SIGINT, and whether SIGTERM, ends the process at once.
    is_fatal: [Arc<AtomicBool>; 2],
}

impl Interrupt {
    /// Holds both signals back until this is dropped. A second Ctrl-C still ends the process.
    pub fn hold() -> Result<Self> {
        let interrupt = Self::default();
        for (signal, is_fatal) in [SIGINT, SIGTERM].into_iter().zip(&interrupt.is_fatal) {
            flag::register_conditional_default(signal, is_fatal.clone())?;
            flag::register_usize(signal, interrupt.signal.clone(), signal as usize)?;
        }
        let (signal, ctrl_c_is_fatal) = (interrupt.signal.clone(), interrupt.is_fatal[0].clone());
        std::thread::Builder::new().spawn(move || {
            while signal.load(Ordering::Relaxed) == 0 {
                std::thread::sleep(ECHO / 10);
            }
            std::thread::sleep(ECHO);
            ctrl_c_is_fatal.store(true, Ordering::Relaxed);
            note("\nsaving after this step; another Ctrl-C stops without saving");
        })?;
        Ok(interrupt)
    }

    pub fn has_come(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    /// Ends the process by the signal, so that a shell or a scheduler sees why. It may have come only to another rank.
    pub fn obey(&self) -> Box<dyn std::error::Error> {
        let signal = if self.signal.load(Ordering::Relaxed) == SIGINT as usize { SIGINT } else { SIGTERM };
        _ = low_level::emulate_default_handler(signal);
        "the run was interrupted".into()
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.is_fatal.iter().for_each(|is_fatal| is_fatal.store(true, Ordering::Relaxed));
    }
}
