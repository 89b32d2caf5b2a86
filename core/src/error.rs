use std::fmt::{self, Display};
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// The result of any Farside call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names the operation, the rank and the cause. Programs branch on
/// [`Error::kind`].
///
/// If a system call failed, [`source`](std::error::Error::source) is its [`io::Error`].
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    source_and_tag: Option<(usize, u32)>,
    cause: Option<Arc<io::Error>>,
}

// `io::Error` lacks these traits because it can box any error. `cause` is never modified.
impl UnwindSafe for Details {}
impl RefUnwindSafe for Details {}

/// The classes of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is invalid.
    InvalidInput,
    /// A message was longer than the buffer that matched it.
    Truncated {
        /// The message's size in bytes.
        message: usize,
        /// The buffer's size in bytes.
        buffer: usize,
    },
    /// A message's length is not a multiple of the element size of the buffer that matched it.
    PartialElement {
        /// The message's size in bytes.
        message: usize,
        /// The element's size in bytes.
        element: usize,
    },
    /// This peer died, or cannot be reached.
    PeerFailed(usize),
    /// This peer finalized before it took part in the operation.
    PeerLeft(usize),
    /// This peer had a local error in a collective.
    PeerAborted(usize),
    /// The operation was cancelled before it matched.
    Cancelled,
    /// The world or window has been closed.
    Closed,
    /// The target range is not inside one attached region, or inside adjacent raw regions.
    BadAddress,
    /// The memory overlaps a region that is attached already.
    Overlap,
    /// This rank has an epoch on that target already.
    AlreadyLocked,
    /// This rank died or panicked while it held the lock exclusively. The epoch is open and usable.
    Poisoned(usize),
    /// Another rank holds or awaits the lock.
    WouldBlock,
    /// The node's memory or a resource limit is too small for the allocation.
    OutOfMemory,
    /// A required transport or library is not available.
    Unavailable,
    /// A peer or launcher sent data that violates the protocol.
    Protocol,
    /// Other ranks did not respond before the timeout.
    TimedOut,
    /// A system call failed.
    System,
}

impl Error {
    /// An error that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new(Details {
            kind,
            text: message.to_string(),
            source_and_tag: None,
            cause: None,
        }))
    }

    /// An error of the kind [`ErrorKind::InvalidInput`] that displays as `message`.
    #[cold]
    pub fn invalid_input(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Sets the [`source`](std::error::Error::source). The message does not change.
    #[must_use]
    pub fn with_source(mut self, cause: io::Error) -> Self {
        Arc::make_mut(&mut self.0).cause = Some(Arc::new(cause));
        self
    }

    /// An error with another `kind` and `message`, and the same source as this one.
    #[cold]
    #[must_use]
    pub fn with_message(&self, kind: ErrorKind, message: impl Display) -> Self {
        let (text, cause) = (message.to_string(), self.0.cause.clone());
        Self(Arc::new(Details { kind, text, cause, source_and_tag: self.0.source_and_tag }))
    }

    /// The `errno` of the system call that failed, if one did.
    ///
    /// # Examples
    /// ```
    /// # use farside_core::Context;
    /// let error = std::fs::read("/nonexistent").context("read the input").unwrap_err();
    /// assert_eq!(error.raw_os_error(), Some(2)); // ENOENT
    /// ```
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.cause.as_ref()?.raw_os_error()
    }

    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For [`Truncated`](ErrorKind::Truncated) and [`PartialElement`](ErrorKind::PartialElement):
    /// the sender's rank in the communicator, and the tag, of the message that the receive matched.
    pub fn source_and_tag(&self) -> Option<(usize, u32)> {
        self.0.source_and_tag
    }

    /// Sets what [`source_and_tag`](Error::source_and_tag) returns.
    pub fn with_source_and_tag(mut self, source: usize, tag: u32) -> Self {
        Arc::make_mut(&mut self.0).source_and_tag = Some((source, tag));
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.text)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.cause.as_deref()?)
    }
}

// `main` and `unwrap` print the debug form, so it has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self} ({:?})", self.kind())
    }
}

/// Converts the failure of a system call to an [`Error`].
#[doc(alias = "IoResultExt")]
pub trait Context<T> {
    /// Maps an error to one that displays as "cannot `action`: cause", with the cause as its
    /// source.
    ///
    /// # Errors
    /// `OutOfMemory` for `ENOMEM` and `ENOSPC`, and `System` for any other error.
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| convert_io_error(cause.into(), &action))
    }
}

#[cold]
fn convert_io_error(cause: io::Error, action: &dyn Display) -> Error {
    let kind = match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC) => ErrorKind::OutOfMemory,
        _ => ErrorKind::System,
    };
    let hint = get_limit_hint(&cause);
    Error::new(kind, format!("cannot {action}: {cause}{hint}")).with_source(cause)
}

/// A suffix for an error message that names the resource limit behind `cause`, or `""`.
pub fn get_limit_hint(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise `ulimit -n`",
        Some(libc::ENFILE) => "; raise `sysctl fs.file-max`",
        Some(libc::ENOMEM) => "; raise `ulimit -v`, or the cgroup's `memory.max`",
        Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL) => {
            "; if ports have run out, widen `sysctl net.ipv4.ip_local_port_range`"
        }
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn create_system_error(errno: i32) -> Error {
        Err::<(), _>(io::Error::from_raw_os_error(errno)).context("open a socket").unwrap_err()
    }

    #[test]
    fn source_is_the_io_error_after_cloning_and_rewording() {
        let error = create_system_error(libc::EMFILE);
        assert!(error.to_string().starts_with("cannot open a socket: "), "{error}");
        assert!(error.to_string().ends_with("; raise `ulimit -n`"), "{error}");
        let reworded = error.with_message(ErrorKind::PeerFailed(3), "rank 3 has failed");
        assert_eq!(reworded.kind(), ErrorKind::PeerFailed(3));
        assert_eq!(reworded.to_string(), "rank 3 has failed");
        for error in [error.clone().with_source_and_tag(1, 2), reworded, error] {
            let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
            assert_eq!([cause.raw_os_error(), error.raw_os_error()], [Some(libc::EMFILE); 2]);
        }
    }

    #[test]
    fn errno_selects_the_kind() {
        let kinds = [libc::ENOMEM, libc::EIO].map(|errno| create_system_error(errno).kind());
        assert_eq!(kinds, [ErrorKind::OutOfMemory, ErrorKind::System]);
    }

    #[test]
    fn error_without_a_system_call_has_no_source() {
        let error = Error::invalid_input("count is negative");
        assert!(error.source().is_none() && error.raw_os_error().is_none());
    }

    #[test]
    fn result_is_one_pointer_wide_and_has_the_auto_traits() {
        fn get_size<T: Clone + Send + Sync + UnwindSafe + RefUnwindSafe>() -> usize {
            size_of::<T>()
        }
        assert_eq!(get_size::<Result<()>>(), size_of::<usize>());
    }
}
