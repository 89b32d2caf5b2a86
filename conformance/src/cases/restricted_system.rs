//! Denied system calls, a missing `/dev/shm`, profiler signals, and unauthenticated connections to
//! the job's own sockets.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, thread};

use farside::{Buffer, FixedWindow, Result, World};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::model::random_programs_match_model;
use super::progress::first_epoch_completes_while_target_computes;
use super::recovery::survivors_detect_unconnected_failed_rank_and_shrink;
use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(random_programs_match_model, 3, prepare: deny_syscalls::<{ libc::EPERM }, true>, needs: Needs::Shm),
    case!(random_programs_match_model, 3, prepare: deny_syscalls::<{ libc::ENOSYS }, false>, needs: Needs::Shm),
    case!(first_epoch_completes_while_target_computes, 3, prepare: deny_syscalls::<{ libc::ENOSYS }, true>, needs: Needs::Shm),
    case!(first_epoch_completes_while_target_computes, 3, prepare: deny_syscalls::<{ libc::EPERM }, false>, needs: Needs::Shm),
    case!(survivors_detect_unconnected_failed_rank_and_shrink, 6, prepare: deny_syscalls::<{ libc::EPERM }, true>, needs: Needs::Shm, victim: Some(3)),
    case!(random_programs_match_model, 3, prepare: start_profiler_timer, slow: true, needs: Needs::Processes),
    case!(windows_work_without_dev_shm, 16, prepare: restrict_dev_shm, creates_namespace: true, needs: Needs::Shm),
    case!(unauthenticated_clients_do_not_affect_job, 3, prepare: start_unauthenticated_clients, slow: true, needs: Needs::Builtin),
];

/// Makes optional system calls fail with `ERRNO`: on all ranks if `ON_ALL_RANKS`, else on rank 1.
pub(super) fn deny_syscalls<const ERRNO: i32, const ON_ALL_RANKS: bool>(rank: usize) {
    let syscalls = [
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_membarrier,
        libc::SYS_pidfd_open,
    ];
    if ON_ALL_RANKS || rank == 1 {
        apply_syscall_filter(&syscalls, ERRNO);
        assert!(!farside::raw::has_membarrier());
    }
}

/// Makes `syscalls` fail with `errno`, in this thread and those that it starts.
pub(super) fn apply_syscall_filter(syscalls: &[libc::c_long], errno: i32) {
    let filter = SeccompFilter::new(
        syscalls.iter().map(|&syscall| (syscall, Vec::new())).collect(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Raises `SIGALRM` every millisecond, with a handler that lacks `SA_RESTART`.
fn start_profiler_timer(_: usize) {
    extern "C" fn ignore_signal(_: i32) {}
    let period = libc::timeval { tv_sec: 0, tv_usec: 1000 };
    // SAFETY: a zeroed `sigaction` is valid, the handler is empty, and all pointers are to locals.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: ignore_signal as extern "C" fn(i32) as usize,
            ..std::mem::zeroed()
        };
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: period, it_value: period };
        assert_eq!(libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()), 0);
    }
}

/// Enters a private mount namespace in which, depending on `rank`, `/dev/shm` has 64 MiB, is full,
/// or is absent.
fn restrict_dev_shm(rank: usize) {
    let (mount_point, options) =
        [(c"/dev/shm", c"size=64m"), (c"/dev/shm", c"size=4k"), (c"/dev", c"size=4k")][rank % 3];
    enter_namespace(libc::CLONE_NEWNS);
    // SAFETY: every pointer is null or a NUL-terminated string.
    unsafe {
        let (none, tmpfs) = (std::ptr::null(), c"tmpfs".as_ptr());
        assert_eq!(
            libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()),
            0
        );
        assert_eq!(libc::mount(tmpfs, mount_point.as_ptr(), tmpfs, 0, options.as_ptr().cast()), 0);
    }
    assert_eq!(fs::write("/dev/shm/filler", [0; 8192]).is_ok(), rank.is_multiple_of(3));
}

fn windows_work_without_dev_shm(world: World) -> Result<()> {
    let (len, (next, previous)) = ((256 << 20) / world.size(), get_neighbors(&world));
    let window = FixedWindow::<Buffer<u8>>::allocate(&world, len)?;
    window
        .lock_shared(next)?
        .put(&Heap::filled(&world, len, world.rank()), window.address(next)?)?;
    verify_pattern(&window.free()?, previous);
    Ok(())
}

type Connection = Box<dyn Write + Send>;

/// Connects to the listener in `row` of `/proc/net/tcp`, if it is one on loopback.
fn connect_to_tcp_listener(row: &[String]) -> Option<Connection> {
    let port = row[1].strip_prefix("0100007F:").filter(|_| row[3] == "0A")?;
    Some(Box::new(TcpStream::connect(("127.0.0.1", u16::from_str_radix(port, 16).ok()?)).ok()?))
}

/// Connects to the listener in `row` of `/proc/net/unix`, if it is one with an abstract name.
fn connect_to_unix_listener(row: &[String]) -> Option<Connection> {
    let name = row.get(7)?.strip_prefix('@').filter(|_| row[3] == "00010000")?;
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).ok()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?)
        .ok()?;
    Some(Box::new(fs::File::from(socket)))
}

/// Connects 16 times to each of Farside's listeners in this process. Returns the connections that
/// sent less than a handshake message, to be kept open.
fn connect_to_local_listeners() -> Vec<Connection> {
    let (tcp_rows, unix_rows) = (list_process_sockets("tcp", 9), list_process_sockets("unix", 6));
    // Two handshake messages from rank 0 of another job to its rank 1.
    let handshake =
        [b"farside1".as_slice(), &0u32.to_ne_bytes(), &1u32.to_ne_bytes(), &[0; 4], &[7; 64]]
            .concat()
            .repeat(2);
    let mut idle_connections = Vec::new();
    // No data, garbage, a partial handshake message, and complete ones.
    for payload in [&[][..], &[0xff; 5000], b"farside1", &handshake].repeat(4) {
        let tcp_connections = tcp_rows.iter().filter_map(|row| connect_to_tcp_listener(row));
        let unix_connections = unix_rows.iter().filter_map(|row| connect_to_unix_listener(row));
        for mut connection in tcp_connections.chain(unix_connections) {
            let _ = connection.write_all(payload);
            idle_connections.extend((payload.len() < 100).then_some(connection));
        }
    }
    idle_connections
}

fn start_unauthenticated_clients(rank: usize) {
    // A libfabric provider's listeners are outside Farside's control.
    if std::env::var("FARSIDE_TRANSPORT").is_ok_and(|transport| transport != "fabric") {
        thread::spawn(|| {
            let mut idle_connections = Vec::new();
            while idle_connections.len() < 200 {
                idle_connections.extend(connect_to_local_listeners());
                // Reading `/proc/net/tcp` costs milliseconds of CPU time.
                thread::sleep(Duration::from_millis(10));
            }
            thread::park();
        });
    }
    // Delays rank 0, so that the other ranks get connections during initialization.
    thread::sleep(Duration::from_millis(if rank == 0 { 100 } else { 0 }));
}

fn unauthenticated_clients_do_not_affect_job(world: World) -> Result<()> {
    let idle_connections =
        (world.route(get_neighbors(&world).0)? != "fabric").then(connect_to_local_listeners);
    assert!(
        idle_connections.as_ref().is_none_or(|connections| !connections.is_empty()),
        "no listener was found"
    );
    allgather(&world, 0u8)?;
    assert!(world.failed().is_empty());
    random_programs_match_model(world)
}
