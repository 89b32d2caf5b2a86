//! Errors, their classes, and the codes that applications add.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use farside::ErrorKind;

use crate::abi::*;
use crate::error_storage::{Details, DetailsBox, INLINE_TEXT_LEN, Text};
use crate::object::lock;

pub(crate) type Result<T> = std::result::Result<T, MpiError>;

/// An error code with its explanation. Creating and raising a short one does not allocate.
#[derive(Clone, Debug)]
pub(crate) struct MpiError(DetailsBox);

/// The codes that the application has added, each with its class and string.
static USER_CODES: Mutex<BTreeMap<Int, (Int, Vec<u8>)>> = Mutex::new(BTreeMap::new());
/// The attribute `MPI_LASTUSEDCODE`.
pub(crate) static LAST_USED_CODE: AtomicI32 = AtomicI32::new(ERR_LASTCODE);

thread_local! {
    /// The code, text and text length of the thread's last error. A code is only its class, so that
    /// applications can compare it. There is no destructor, so exit handlers can use this.
    static LAST_ERROR: Cell<Option<(Int, [u8; INLINE_TEXT_LEN], usize)>> = const { Cell::new(None) };
}

#[cold]
pub(crate) fn mpi_error(code: Int, reason: impl Display) -> MpiError {
    MpiError(DetailsBox::new(Details {
        code,
        explanation: Text::new(reason),
        status: None,
        exception: None,
    }))
}

/// Converts the `code` that a callback has returned.
pub(crate) fn check_callback(code: Int) -> Result<()> {
    if code == SUCCESS {
        Ok(())
    } else {
        Err(mpi_error(code, format_args!("an application callback returned error code {code}")))
    }
}

impl MpiError {
    pub(crate) fn code(&self) -> Int {
        self.0.code
    }

    /// The error of a receive. `first_remote_rank` is subtracted from the source in its status.
    #[cold]
    pub(crate) fn from_receive(error: farside::Error, first_remote_rank: usize) -> Self {
        let status = Status::from_truncation(&error, first_remote_rank);
        let mut error = Self::from(error);
        error.0.status = status;
        error
    }

    #[cold]
    pub(crate) fn from_exception(exception: Exception) -> Self {
        let mut error = mpi_error(ERR_OTHER, "an application callback threw an exception");
        error.0.exception = Some(exception);
        error
    }

    pub(crate) fn take_exception(&mut self) -> Option<Exception> {
        self.0.exception.take()
    }

    pub(crate) fn with_code(mut self, code: Int) -> Self {
        self.0.code = code;
        self
    }

    pub(crate) fn get_status(&self) -> Option<Status> {
        self.0.status
    }

    /// Saves the error for `MPI_Error_string`, and returns its text.
    pub(crate) fn record(self, call: &str) -> Text {
        let code = self.code();
        let Some(name) = find_constant_name(NUMBERS, "Errors", code) else {
            let string = get_error_string(code).filter(|string| !string.0.is_empty());
            return string
                .unwrap_or_else(|| Text::new(format_args!("error code {code} in {call}: {self}")));
        };
        let text = Text::new(format_args!("MPI_{name} in {call}: {self}"));
        let (mut bytes, len) = ([0; INLINE_TEXT_LEN], text.0.len().min(INLINE_TEXT_LEN));
        bytes[..len].copy_from_slice(&text.0[..len]);
        LAST_ERROR.set(Some((code, bytes, len)));
        text
    }
}

impl Display for MpiError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.explanation.fmt(formatter)
    }
}

impl From<farside::Error> for MpiError {
    #[cold]
    fn from(error: farside::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::InvalidInput => ERR_ARG,
            ErrorKind::Truncated { .. } => ERR_TRUNCATE,
            // `MPI_Finalize` is a barrier, so no rank finalizes normally while others make calls.
            ErrorKind::PeerFailed(_) | ErrorKind::PeerLeft(_) | ErrorKind::Poisoned(_) => {
                ERR_PROC_ABORTED
            }
            ErrorKind::BadAddress => ERR_RMA_RANGE,
            ErrorKind::Overlap => ERR_RMA_ATTACH,
            ErrorKind::AlreadyLocked => ERR_RMA_SYNC,
            ErrorKind::OutOfMemory => ERR_NO_MEM,
            _ => ERR_OTHER,
        };
        mpi_error(class, error)
    }
}

impl<B> From<farside::Failed<B>> for MpiError {
    fn from(failed: farside::Failed<B>) -> Self {
        failed.error.into()
    }
}

fn get_error_string(code: Int) -> Option<Text> {
    let Some(name) = find_constant_name(NUMBERS, "Errors", code) else {
        return lock(&USER_CODES).get(&code).map(|entry| Text(entry.1[..].into()));
    };
    Some(match LAST_ERROR.get() {
        Some((latest_code, bytes, len)) if latest_code == code => Text(bytes[..len].into()),
        _ => Text::new(format_args!("MPI_{name}")),
    })
}

fn unknown_code_error(code: Int) -> MpiError {
    mpi_error(ERR_ARG, format_args!("{code} is not a valid error code"))
}

fn get_error_class(code: Int) -> Result<Int> {
    find_constant_name(NUMBERS, "Errors", code)
        .map(|_| code)
        .or_else(|| Some(lock(&USER_CODES).get(&code)?.0))
        .ok_or_else(|| unknown_code_error(code))
}

/// Adds a code to `class`, or a new class if that is `None`.
fn add_code(class: Option<Int>) -> Int {
    let mut user_codes = lock(&USER_CODES);
    let code = user_codes.last_key_value().map_or(ERR_LASTCODE, |entry| *entry.0) + 1;
    user_codes.insert(code, (class.unwrap_or(code), Vec::new()));
    LAST_USED_CODE.store(code, Ordering::Relaxed);
    code
}

fn set_error_string(code: Int, text: Vec<u8>) -> Result<()> {
    lock(&USER_CODES)
        .get_mut(&code)
        .map(|entry| entry.1 = text)
        .ok_or_else(|| unknown_code_error(code))
}

fn remove_code(code: Int) -> Result<()> {
    let mut user_codes = lock(&USER_CODES);
    user_codes.remove(&code).ok_or_else(|| unknown_code_error(code))?;
    LAST_USED_CODE.store(
        user_codes.last_key_value().map_or(ERR_LASTCODE, |entry| *entry.0),
        Ordering::Relaxed,
    );
    Ok(())
}

calls! {
    fn Error_class(code: Int, result: Out<Int>) [] { result.write(get_error_class(code)?)? }
    fn Error_string(code: Int, string: Out<Char>, len: Out<Int>) [] {
        len.write(string.write_string(&get_error_string(code).ok_or_else(|| unknown_code_error(code))?.0, MAX_ERROR_STRING)?)?
    }
    fn Add_error_class(result: Out<Int>) [] { result.write(add_code(None))? }
    fn Add_error_code(of_class: Int, result: Out<Int>) [] { result.write(add_code(Some(get_error_class(of_class)?)))? }
    fn Add_error_string(code: Int, string: In<Char>) [] { set_error_string(code, string.read_string()?)? }
    fn Remove_error_class(code: Int) [] { remove_code(code)? }
    fn Remove_error_code(code: Int) [] { remove_code(code)? }
    fn Remove_error_string(code: Int) [] { set_error_string(code, Vec::new())? }
}
