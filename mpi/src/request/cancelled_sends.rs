//! Sends that were cancelled after they had completed locally. The application may cancel through
//! one copy of a handle and wait on another, so the result is stored here.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use farside::{Raw, Receipt};

use crate::abi::*;
use crate::environment::get_library;
use crate::object::lock;

enum CancelState {
    /// A thread is starting the cancellation, or waiting for it.
    Busy,
    Pending(farside::Request<Raw>),
    Succeeded,
}

/// By message id.
static CANCELLATIONS: Mutex<BTreeMap<u64, CancelState>> = Mutex::new(BTreeMap::new());
static STATE_CHANGED: Condvar = Condvar::new();
static HAS_CANCELLATIONS: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn is_empty() -> bool {
    !HAS_CANCELLATIONS.load(SeqCst)
}

pub(super) fn contains(message_id: Receipt) -> bool {
    !is_empty() && lock(&CANCELLATIONS).contains_key(&message_id.to_bits())
}

/// Starts the cancellation without waiting for the receiver, so that many share one round trip.
pub(super) fn start_cancel(message_id: Receipt) -> Result<()> {
    let (world, bits, cancellations) =
        (&get_library()?.world, message_id.to_bits(), lock(&CANCELLATIONS));
    if !cancellations.contains_key(&bits) {
        set_state(cancellations, bits, Some(CancelState::Busy));
        let request = world.recall(message_id);
        set_state(lock(&CANCELLATIONS), bits, Some(CancelState::Pending(request)));
    }
    Ok(())
}

/// The status of a complete send, after any cancellation has finished. `is_last` removes the entry.
pub(super) fn wait_status(message_id: Receipt, is_last: bool) -> Status {
    if is_empty() {
        return Status::EMPTY;
    }
    let bits = message_id.to_bits();
    let mut cancellations = STATE_CHANGED
        .wait_while(lock(&CANCELLATIONS), |cancellations| {
            matches!(cancellations.get(&bits), Some(CancelState::Busy))
        })
        .unwrap_or_else(PoisonError::into_inner);
    let Some(state) = cancellations.get_mut(&bits) else { return Status::EMPTY };
    let state = std::mem::replace(state, CancelState::Busy);
    drop(cancellations);
    let has_succeeded = match state {
        // If the receiver has failed, the send counts as not cancelled.
        CancelState::Pending(request) => request.wait().is_ok_and(|status| status.cancelled),
        _ => true,
    };
    set_state(
        lock(&CANCELLATIONS),
        bits,
        (has_succeeded && !is_last).then_some(CancelState::Succeeded),
    );
    if has_succeeded { Status::CANCELLED } else { Status::EMPTY }
}

fn set_state(
    mut cancellations: MutexGuard<BTreeMap<u64, CancelState>>,
    bits: u64,
    state: Option<CancelState>,
) {
    match state {
        Some(state) => cancellations.insert(bits, state),
        None => cancellations.remove(&bits),
    };
    HAS_CANCELLATIONS.store(!cancellations.is_empty(), SeqCst);
    STATE_CHANGED.notify_all();
}
