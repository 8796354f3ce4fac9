use std::fmt::Display;

/// The result of anything in XMA that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument was refused on the host. Nothing was queued.
    #[error("{op}: `{argument}` has {given}; expected {expected}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The op or function called.
        op: &'static str,
        /// The argument at fault.
        argument: &'static str,
        /// What it was.
        given: String,
        /// What it should have been.
        expected: String,
    },
    /// A kernel met a bad label, id or offset. A later call on the stream reports it, once.
    #[error("{op}: `{argument}` held a value out of range; expected {expected}")]
    #[non_exhaustive]
    InvalidValue {
        /// The op that met the value, which may be earlier than the call that reports it.
        op: &'static str,
        /// The argument that held it.
        argument: &'static str,
        /// What its values should have been.
        expected: &'static str,
    },
    /// The backend has no kernel for this op or these options.
    #[error("{op}: the {backend} backend does not support {what}")]
    #[non_exhaustive]
    Unsupported {
        /// The op called.
        op: &'static str,
        /// The backend asked.
        backend: &'static str,
        /// What it lacks.
        what: String,
    },
    /// An allocation failed. The stream stays usable.
    #[error("{backend}: out of memory while allocating {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The backend asked.
        backend: &'static str,
        /// The size asked for.
        bytes: usize,
    },
    /// A backend or device could not be opened.
    #[error("{backend} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The backend asked for.
        backend: &'static str,
        /// Why, with what was looked for.
        reason: String,
    },
    /// The driver, the run-time compiler or a vendor library failed.
    #[error("{backend}: {message}")]
    #[non_exhaustive]
    Device {
        /// The backend at work.
        backend: &'static str,
        /// The call that failed, and its error.
        message: String,
    },
    /// Another rank has died, stalled or made a different call, or the transport has failed.
    #[error("rank {rank}: {message}")]
    #[non_exhaustive]
    Distributed {
        /// The rank that reports it.
        rank: usize,
        /// What happened, and to which rank.
        message: String,
    },
}

impl Error {
    /// An [`Error::InvalidArgument`]. `given` completes "has ...", as in "shape [2, 3]".
    #[cold]
    pub fn invalid_argument(
        op: &'static str,
        argument: &'static str,
        given: impl Display,
        expected: impl Display,
    ) -> Self {
        Self::InvalidArgument { op, argument, given: given.to_string(), expected: expected.to_string() }
    }

    /// An [`Error::Unsupported`].
    pub fn unsupported(op: &'static str, backend: &'static str, what: impl Display) -> Self {
        Self::Unsupported { op, backend, what: what.to_string() }
    }

    /// An [`Error::OutOfMemory`].
    pub fn out_of_memory(backend: &'static str, bytes: usize) -> Self {
        Self::OutOfMemory { backend, bytes }
    }

    /// An [`Error::Unavailable`].
    pub fn unavailable(backend: &'static str, reason: impl Display) -> Self {
        Self::Unavailable { backend, reason: reason.to_string() }
    }

    /// An [`Error::Distributed`].
    pub fn distributed(rank: usize, message: impl Display) -> Self {
        Self::Distributed { rank, message: message.to_string() }
    }

    /// An [`Error::Device`].
    pub fn device(backend: &'static str, message: impl Display) -> Self {
        Self::Device { backend, message: message.to_string() }
    }
}
