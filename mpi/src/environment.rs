//! Initialization, finalization, and environment queries.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, ThreadId};

use farside::{Builder, World};
use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

use crate::abi::*;
use crate::communicator::{Communicator, InnerCommunicator};
use crate::error::LAST_USED_CODE;
use crate::{attribute, buffered, request};

pub(crate) struct Library {
    /// It borrows `world`, and so is declared and dropped first.
    pub(crate) comm_world: Arc<Communicator>,
    pub(crate) comm_self: Arc<Communicator>,
    pub(crate) world: Box<World>,
    pub(crate) is_threaded: bool,
    size: Int,
    app_number: Option<Int>,
}

/// Set from `MPI_Init` to `MPI_Finalize`, with which no other call may overlap.
static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(ptr::null_mut());
/// The communicator of `MPI_COMM_WORLD`, set like `LIBRARY`. It saves loads on the fast paths.
static WORLD: AtomicPtr<farside::Communicator> = AtomicPtr::new(ptr::null_mut());
/// The thread level, and the main thread.
static THREAD_INFO: OnceLock<(Int, ThreadId)> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn try_get_library() -> Option<&'static Library> {
    // SAFETY: only `MPI_Finalize` frees the library, and no other call may overlap it.
    unsafe { LIBRARY.load(Acquire).as_ref() }
}

#[inline]
pub(crate) fn try_get_world() -> Option<&'static farside::Communicator> {
    // SAFETY: `MPI_Finalize` clears `WORLD` before it frees the library.
    unsafe { WORLD.load(Acquire).as_ref() }
}

#[inline]
pub(crate) fn get_library() -> Result<&'static Library> {
    try_get_library()
        .ok_or_else(|| mpi_error(ERR_OTHER, "MPI is not initialized, or is already finalized"))
}

/// Works in a signal handler and in an exit handler.
pub(crate) fn abort(code: Int) -> ! {
    let status = to_exit_status(code);
    try_get_library()
        .map_or_else(|| World::abort_process(status), |library| library.world.abort(status))
}

/// An exit status has eight bits, and a nonzero `code` must not become zero.
fn to_exit_status(code: Int) -> u8 {
    (code as u8).max((code != 0).into())
}

/// `None` if `key` is not predefined; else the address of its value, if it has one.
pub(crate) fn get_world_attribute(key: Int) -> Option<Option<usize>> {
    let value: &Int = match key {
        TAG_UB => &Int::MAX,
        IO => &ANY_SOURCE,
        HOST => &PROC_NULL,
        WTIME_IS_GLOBAL => &0,
        UNIVERSE_SIZE => &try_get_library()?.size,
        LASTUSEDCODE => return Some(Some(LAST_USED_CODE.as_ptr().expose_provenance())),
        APPNUM => match &try_get_library()?.app_number {
            Some(app_number) => app_number,
            None => return Some(None),
        },
        _ => return None,
    };
    Some(Some(ptr::from_ref(value).expose_provenance()))
}

fn init(level: Int) -> Result<()> {
    if ![THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE].contains(&level) {
        return Err(mpi_error(ERR_ARG, format_args!("{level} is not a valid thread level")));
    }
    THREAD_INFO
        .set((level, thread::current().id()))
        .map_err(|_| mpi_error(ERR_OTHER, "MPI can be initialized only once"))?;
    let world = Box::new(Builder::new().require_finalize().init()?);
    // SAFETY: the box lives until `MPI_Finalize`, after which no call reaches a communicator.
    let ranks = InnerCommunicator::World(unsafe { &*ptr::from_ref(&**world) });
    let comm_self = InnerCommunicator::Owned(world.subset(&[world.rank()], 0)?);
    WORLD.store(ptr::from_ref(&*ranks).cast_mut(), Release);
    if level != THREAD_MULTIPLE {
        request::enable_free_list();
    }
    let [comm_world, comm_self] = [(ranks, "MPI_COMM_WORLD"), (comm_self, "MPI_COMM_SELF")]
        .map(|(ranks, name)| Arc::new(Communicator::new_predefined(ranks, name)));
    let library = Library {
        comm_world,
        comm_self,
        size: world.size() as Int,
        app_number: world.app_number().and_then(|number| number.try_into().ok()),
        world,
        is_threaded: level == THREAD_MULTIPLE,
    };
    LIBRARY.store(Box::into_raw(Box::new(library)), Release);
    Ok(())
}

fn finalize() -> Result<()> {
    let library = get_library()?;
    // An exit handler may get here in a forked child, or by `exit` in a signal handler. It must not
    // communicate, and the exit must go on.
    if !library.world.is_accessible() {
        FINALIZED.store(true, Relaxed);
        return Ok(());
    }
    attribute::delete_all(COMM_SELF).and(attribute::delete_all(COMM_WORLD))?;
    // The barrier could wait forever for the receiver of a lost message.
    buffered::flush_all_buffers()?;
    // Freed requests may still need this rank. If a rank has failed, the others finalize anyway.
    let _ = library.world.barrier();
    // Before `LIBRARY` is cleared, so that an abort from a signal handler still reaches the peers.
    library.world.finalize();
    FINALIZED.store(true, Relaxed);
    WORLD.store(ptr::null_mut(), Relaxed);
    // SAFETY: `init` created the pointer from a `Box`, and no other call is in progress.
    drop(unsafe { Box::from_raw(LIBRARY.swap(ptr::null_mut(), Acquire)) });
    Ok(())
}

fn get_thread_info() -> Result<(Int, ThreadId)> {
    get_library().map(|_| *THREAD_INFO.wait())
}

fn to_seconds(time: Timespec) -> f64 {
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

calls! {
    fn Init(argc: Out<Int>, argv: Out<Out<Out<Char>>>) [] { init(THREAD_SINGLE)? }
    fn Init_thread(argc: Out<Int>, argv: Out<Out<Out<Char>>>, required: Int, provided: Out<Int>) [] {
        init(required).and_then(|()| provided.write(required))?
    }
    fn Finalize() [] { finalize()? }
    fn Initialized(flag: Out<Int>) [] { flag.write_flag(try_get_library().is_some() || FINALIZED.load(Relaxed))? }
    fn Finalized(flag: Out<Int>) [] { flag.write_flag(FINALIZED.load(Relaxed))? }
    fn Query_thread(provided: Out<Int>) [] { provided.write(get_thread_info()?.0)? }
    fn Is_thread_main(flag: Out<Int>) [] { flag.write_flag(get_thread_info()?.1 == thread::current().id())? }
    plain fn Abort(comm: Comm, code: Int) [Int] { abort(code) }
    fn Get_version(version: Out<Int>, subversion: Out<Int>) [] { version.write(VERSION).and(subversion.write(SUBVERSION))? }
    fn Abi_get_version(major: Out<Int>, minor: Out<Int>) [] { major.write(ABI_VERSION).and(minor.write(ABI_SUBVERSION))? }
    fn Get_library_version(version: Out<Char>, len: Out<Int>) [] {
        len.write(version.write_string(concat!("Farside ", env!("CARGO_PKG_VERSION")).as_bytes(), MAX_LIBRARY_VERSION_STRING)?)?
    }
    fn Get_processor_name(name: Out<Char>, len: Out<Int>) [] {
        len.write(name.write_string(rustix::system::uname().nodename().to_bytes(), MAX_PROCESSOR_NAME)?)?
    }
    plain fn Wtime() [Double] {
        // From the first call on, so that a double keeps every nanosecond.
        static START: LazyLock<i64> = LazyLock::new(|| clock_gettime(ClockId::Monotonic).tv_sec);
        let (start, now) = (*START, clock_gettime(ClockId::Monotonic));
        to_seconds(Timespec { tv_sec: now.tv_sec - start, ..now })
    }
    plain fn Wtick() [Double] { to_seconds(clock_getres(ClockId::Monotonic)) }
    /// The variadic arguments are only for profilers.
    plain fn Pcontrol(level: Int) [Int] { SUCCESS }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_abort_code_zero_gives_exit_status_zero() {
        assert_eq!([0, 3, 256, 259, -1].map(super::to_exit_status), [0, 3, 1, 3, 255]);
    }
}
