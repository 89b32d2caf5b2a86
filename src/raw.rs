//! The interface for layers such as an MPI library, whose buffers and datatypes are known only at
//! run time.
//!
//! A [`Span`] is an address and a length, and [`Segments`] are the part of a span that a
//! [`Layout`](crate::Layout) selects. The calls that take them are `unsafe`: the caller keeps the
//! memory valid until the operation completes, even if it drops the request.
//!
//! | Need | Items |
//! |---|---|
//! | Send and receive | [`isend_raw`](crate::Communicator::isend_raw), [`issend_raw`](crate::Communicator::issend_raw), [`irecv_raw`](crate::Communicator::irecv_raw), [`Message::irecv_raw`](crate::Message::irecv_raw) |
//! | `MPI_Cancel` of a completed send | [`isend_recallable_raw`](crate::Communicator::isend_recallable_raw), [`Receipt`] |
//! | `MPI_Testany` on large arrays | [`CompletionReader`] |
//! | `MPI_Bsend` | [`Request::mark_buffered`](crate::Request::mark_buffered) |
//! | Collectives with any datatype | [`exchange_raw`](crate::Communicator::exchange_raw), [`CollectiveSignature`] |
//! | Reductions on an intercommunicator | [`reduce_between_groups`](crate::Communicator::reduce_between_groups), [`GroupScope`] |
//! | Any call that owns its buffer | [`Unmanaged`], [`forget_buffers`] |
//! | Reductions of a run-time type | [`ScalarKind`], [`Op::apply`](crate::Op::apply), [`Pairs`] |
//! | RMA | [`RawMemory`], and the methods of [`Window`](crate::Window) and [`Epoch`](crate::Epoch) that end in `_raw` |
//! | The address of library memory | [`Buffer::span`](crate::Buffer::span) |
//! | Fast paths | [`try_take_result`], [`Window::try_lock_fast`](crate::Window::try_lock_fast), [`Epoch::try_unlock_fast`](crate::Epoch::try_unlock_fast) |
//!
//! # Examples
//! ```
//! use farside::raw::Span;
//!
//! farside::local(1, |world| {
//!     let (data, mut buffer) = ([7u8; 4], [0u8; 4]);
//!     // SAFETY: both arrays outlive the waits, and are not accessed before those return.
//!     unsafe {
//!         let receive = world.irecv_raw(Span::of_mut(&mut buffer), 0.into(), 5.into())?;
//!         world.isend_raw(Span::of(&data), 0, 5)?.wait()?;
//!         assert_eq!(receive.wait()?.bytes, 4);
//!     }
//!     assert_eq!(buffer, data);
//!     Ok(())
//! })?;
//! # Ok::<(), farside::Error>(())
//! ```

pub use farside_core::{Pairs, Run, Segments, Span};
pub use farside_message::{
    CollectiveKind, CollectiveSignature, CompletionReader, GroupScope, Raw, Receipt, ScalarKind,
    Unmanaged, forget_buffers, try_take_result,
};
pub use farside_rma::RawMemory;

/// Returns whether this process can use `membarrier(2)`, and registers it for that. Without it,
/// each small shared-memory message costs a memory fence.
pub fn has_membarrier() -> bool {
    farside_core::AsymmetricFence::register().is_asymmetric()
}
