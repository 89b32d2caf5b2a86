//! Tagged messages and one-sided windows between processes: the layer under an MPI library.
//!
//! A program calls [`init()`] for its [`World`], and is started with `farside run -n N PROGRAM`, or
//! by `mpiexec`, `mpirun`, `srun` or `torchrun`.
//! Tests can use [`local`], which runs the ranks as threads.
//!
//! # Messages
//! Blocking calls borrow any slice of [`Pod`] elements. A [`Request`] owns its buffer and returns
//! it at completion; inside a [`scope`](Communicator::scope), non-blocking calls borrow too.
//! ```
//! use farside::{Source, Tag};
//!
//! farside::local(2, |world| {
//!     let other = 1 - world.rank();
//!     let request = world.irecv(vec![0u32; 4], Source::Any, Tag::Any)?;
//!     world.send(&[7, 8u32], other, 5)?;
//!     let (buffer, status) = request.wait()?;
//!     assert_eq!((status.source, status.tag), (other, 5));
//!     assert_eq!(buffer[..status.count::<u32>()], [7, 8]);
//!
//!     let (outgoing, mut incoming) = ([world.rank(); 1000], [9; 1000]);
//!     world.scope(|scope| {
//!         scope.irecv(&mut incoming, other, 0)?;
//!         scope.isend(&outgoing, other, 0)?;
//!         Ok(())
//!     })?;
//!     assert_eq!(incoming, [other; 1000]);
//!     Ok(())
//! })?;
//! # Ok::<(), farside::Error>(())
//! ```
//!
//! # Windows
//! A rank attaches memory to a [`Window`] and sends its [`Address`] to other ranks. They lock the
//! target, and use the [`Epoch`] to read and write that memory (passive-target RMA).
//! ```
//! farside::local(3, |world| {
//!     let window = world.dynamic_window()?;
//!     if world.rank() == 0 {
//!         let counter = window.attach(world.alloc::<u64>(1)?)?;
//!         (1..3).try_for_each(|rank| world.send(&[counter.address()], rank, 0))?;
//!         window.free()?;
//!         assert_eq!(counter.detach()[0], 1 + 2);
//!     } else {
//!         let mut counter = [farside::Address::default()];
//!         world.recv(&mut counter, 0, 0)?;
//!         let epoch = window.lock_shared(0)?;
//!         epoch.fetch_add(world.rank() as u64, counter[0])?;
//!         epoch.unlock()?;
//!         window.free()?;
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), farside::Error>(())
//! ```
//!
//! # Modules
//! [`raw`] is for layers such as an MPI library, and [`transport`] for authors of transports.

#![deny(unsafe_code)]

mod builder;
mod diagnostics;
mod init;
pub mod raw;
mod settings;
mod supervisor;
pub mod transport;
mod world;

pub use builder::{Builder, init, local};
pub use bytemuck::{Pod, Zeroable};
pub use diagnostics::route::Route;
pub use diagnostics::system_info::{Survey, TransportInfo};
pub use farside_core::{
    Buffer, Context, Error, ErrorKind, Layout, LayoutPart, Pairs, Result, Run, Segments,
    SharedHeap, Span,
};
pub use farside_launch::{Bootstrap, FailureSink, Meeting};
pub use farside_message::{
    Cancellation, Canceller, Communicator, Completer, Completion, Counters, Failed, Given,
    Incoming, Integer, Kept, Message, Op, Pending, Produced, Raw, Receipt, RecvBuffer, Reduction,
    Request, Role, Scalar, ScalarKind, Scope, Scoped, SendBuffer, Source, Status, Tag, Unmanaged,
    test_all, test_any, test_some, wait_all, wait_any, wait_some,
};
pub use farside_rma::{
    Access, Address, Detached, Epoch, Fence, Fetched, FixedWindow, Place, RawMemory, Region,
    SharedWindow, Window,
};
pub use farside_transport::{Builtin, DeviceCounters, NetworkSettings, RdmaSettings};
pub use init::TRACE_LIST;
pub use settings::{Setting, Timeout};
pub use world::World;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;
