//! Error handlers, and the choice of the handler for an error.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::environment::abort;
use crate::error::MpiError;
use crate::error_storage::Text;
use crate::object::lock;

/// The arguments are pointers to the handle and to the error code.
type Function = unsafe extern "C-unwind" fn(Out<usize>, Out<Int>, ...);

#[derive(Clone)]
pub(crate) enum Handler {
    Predefined(Errhandler),
    User(Arc<Function>),
}

handle!(Errhandler: Function, ERRHANDLER_NULL, ERR_ERRHANDLER, |_| None);

/// The handlers other than the default, by communicator or window handle. A request therefore needs
/// no reference to its owner, and may outlive it.
static HANDLERS: Mutex<BTreeMap<usize, Handler>> = Mutex::new(BTreeMap::new());
/// Whether `HANDLERS` has ever had an entry. If not, creating a window need not lock it.
static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);

/// The owner of an error that belongs to no communicator or window.
pub(crate) const NO_OWNER: usize = 0;

/// MPI 4 moved errors with no owner from `MPI_COMM_WORLD` to `MPI_COMM_SELF`. As on MPICH and Open
/// MPI, the world's handler still gets them until the program sets one on `MPI_COMM_SELF`.
fn resolve_owner(owner: usize) -> usize {
    match owner {
        NO_OWNER if lock(&HANDLERS).contains_key(&COMM_SELF.0) => COMM_SELF.0,
        NO_OWNER => COMM_WORLD.0,
        _ => owner,
    }
}

/// An object whose error handler receives an error.
pub(crate) trait ErrorOwner: Copy {
    /// The key in `HANDLERS`, or `NO_OWNER`.
    fn owner(self) -> usize;

    /// Invokes the error handler, and returns the error code if the handler returns.
    #[cold]
    #[inline(never)]
    fn raise(self, call: &str, mut error: MpiError) -> Int {
        error.take_exception().into_iter().for_each(Exception::rethrow);
        let (mut owner, mut code) = (resolve_owner(self.owner()), error.code());
        let text = error.record(call);
        match Handler::get(owner) {
            Handler::Predefined(ERRORS_RETURN) => {}
            Handler::Predefined(_) => {
                // A signal handler may have interrupted a holder of the lock of `Stderr`.
                let line = Text::new(format_args!("farside: {text}\n"));
                let _ = rustix::io::write(io::stderr(), &line.0);
                abort(1)
            }
            // SAFETY: the application created the handler for this handle type.
            Handler::User(function) => unsafe {
                function(Out::from_mut(&mut owner), Out::from_mut(&mut code))
            },
        }
        code
    }
}

impl ErrorOwner for () {
    fn owner(self) -> usize {
        NO_OWNER
    }
}

impl ErrorOwner for Comm {
    fn owner(self) -> usize {
        if matches!(self, COMM_WORLD | COMM_SELF) || self.try_get().is_some() {
            self.0
        } else {
            NO_OWNER
        }
    }
}

impl ErrorOwner for Win {
    fn owner(self) -> usize {
        self.try_get().map_or(NO_OWNER, |_| self.0)
    }
}

/// Errors of files and of the tools interface are returned by default, as the standard requires.
impl ErrorOwner for File {
    fn owner(self) -> usize {
        FILE_NULL.0
    }
}

/// For a call that finds its owner while it runs.
impl ErrorOwner for &std::cell::Cell<usize> {
    fn owner(self) -> usize {
        self.get()
    }
}

impl Handler {
    pub(crate) fn get(owner: usize) -> Self {
        let default = if owner == FILE_NULL.0 { ERRORS_RETURN } else { ERRORS_ARE_FATAL };
        lock(&HANDLERS).get(&owner).cloned().unwrap_or(Self::Predefined(default))
    }

    pub(crate) fn set_on(self, owner: usize) {
        match self {
            Self::Predefined(ERRORS_ARE_FATAL) if owner != COMM_SELF.0 => Self::remove(owner),
            handler => {
                HAS_HANDLERS.store(true, Relaxed);
                lock(&HANDLERS).insert(owner, handler);
            }
        }
    }

    /// For a freed communicator, whose pending requests must still return their errors. Its entry
    /// is replaced when the address is used again.
    pub(crate) fn retire(owner: usize) {
        lock(&HANDLERS).entry(owner).and_modify(|handler| {
            if let Self::User(_) = handler {
                *handler = Self::Predefined(ERRORS_RETURN)
            }
        });
    }

    #[inline]
    pub(crate) fn remove(owner: usize) {
        if HAS_HANDLERS.load(Relaxed) {
            lock(&HANDLERS).remove(&owner);
        }
    }

    fn from_handle(handle: Errhandler) -> Result<Self> {
        match handle {
            ERRORS_ARE_FATAL | ERRORS_ABORT | ERRORS_RETURN => Ok(Self::Predefined(handle)),
            _ => handle.clone_arc().map(Self::User),
        }
    }

    fn into_handle(self) -> Errhandler {
        match self {
            Self::Predefined(handle) => handle,
            Self::User(function) => Errhandler::new(function),
        }
    }
}

fn create_handler<H>(
    function: Option<unsafe extern "C-unwind" fn(Out<H>, Out<Int>, ...)>,
) -> Result<Errhandler> {
    let function =
        function.ok_or_else(|| mpi_error(ERR_ARG, "the handler function is a null pointer"))?;
    // SAFETY: every handle type is a transparent wrapper of `usize`.
    Ok(Errhandler::new(unsafe {
        std::mem::transmute::<unsafe extern "C-unwind" fn(Out<H>, Out<Int>, ...), Function>(
            function,
        )
    }))
}

/// The handler runs outside `call_with_handler`, so that it can throw.
fn call_handler(name: &str, owner: impl ErrorOwner + Handle, code: Int) -> Int {
    let result = call_with_handler(name, owner, || owner.get().map(drop));
    if result == SUCCESS {
        owner.raise(name, mpi_error(code, "the application invoked the error handler"));
    }
    result
}

calls! {
    fn Comm_create_errhandler(function: Comm_errhandler_function, result: Out<Errhandler>) [] { result.write(create_handler(function)?)? }
    fn Win_create_errhandler(function: Win_errhandler_function, result: Out<Errhandler>) [] { result.write(create_handler(function)?)? }
    fn Comm_set_errhandler(comm: Comm, handler: Errhandler) [comm] { comm.get().and(Handler::from_handle(handler))?.set_on(comm.0) }
    fn Win_set_errhandler(win: Win, handler: Errhandler) [win] { win.get().and(Handler::from_handle(handler))?.set_on(win.0) }
    fn Comm_get_errhandler(comm: Comm, result: Out<Errhandler>) [comm] {
        result.write(comm.get().map(|_| Handler::get(comm.0))?.into_handle())?
    }
    fn Win_get_errhandler(win: Win, result: Out<Errhandler>) [win] {
        result.write(win.get().map(|_| Handler::get(win.0))?.into_handle())?
    }
    plain fn Comm_call_errhandler(comm: Comm, code: Int) [Int] { call_handler("MPI_Comm_call_errhandler", comm, code) }
    plain fn Win_call_errhandler(win: Win, code: Int) [Int] { call_handler("MPI_Win_call_errhandler", win, code) }
    fn Errhandler_free(handler: Out<Errhandler>) [] {
        match handler.read()? {
            ERRORS_ARE_FATAL | ERRORS_ABORT | ERRORS_RETURN => handler.write(ERRHANDLER_NULL)?,
            _ => Errhandler::free(handler)?,
        }
    }
}
