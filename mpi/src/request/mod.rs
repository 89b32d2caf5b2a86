//! Request handles: creating, starting, cancelling and freeing them.

mod active;
mod cancelled_sends;
pub(crate) mod completion;
mod free_list;
pub(crate) mod generalized;
mod scan_cache;

use std::cell::{Cell, UnsafeCell};
use std::sync::{Arc, Mutex};

use active::CancelAction;
pub(crate) use active::Operation;
use farside::{Raw, Receipt, wait_any};
pub(crate) use free_list::enable_free_list;
use generalized::Generalized;

use crate::abi::*;
use crate::environment::{get_library, try_get_library};
use crate::handler::NO_OWNER;
use crate::object::lock;

/// Marks the handle of an operation that completed when it was started, and so has no slot. The
/// other bits are the message id of a send.
const IMMEDIATE_BIT: usize = 1 << 63;

impl Request {
    #[inline]
    fn is_immediate(self) -> bool {
        self.0 >= IMMEDIATE_BIT
    }

    /// `None` unless the request is immediate.
    fn message_id(self) -> Option<Receipt> {
        self.0.checked_sub(IMMEDIATE_BIT).map(|bits| Receipt::from_bits(bits as u64))
    }

    /// An equivalent handle without the message id, unless that was cancelled. Otherwise
    /// `MPI_Request_toint` would store an integer for every send.
    pub(crate) fn without_message_id(self) -> Self {
        if self.message_id().is_some_and(|message_id| !cancelled_sends::contains(message_id)) {
            Self(IMMEDIATE_BIT)
        } else {
            self
        }
    }

    /// Whether the request is complete with an empty status, and needs no cleanup.
    #[inline]
    fn is_trivially_complete(self) -> bool {
        self.is_immediate() && cancelled_sends::is_empty()
    }
}

/// What a request handle points to. The standard lets only one thread use a request at a time,
/// except to cancel it.
struct Slot {
    /// The handle whose error handler receives the request's errors.
    owner: usize,
    operation: UnsafeCell<Option<Operation>>,
    cold: Option<Box<ColdFields>>,
}

#[derive(Default)]
struct ColdFields {
    /// Set for a persistent request.
    start: Option<Box<dyn Fn() -> Result<Operation>>>,
    /// Lets one thread cancel while another waits. It is locked while a send's cancellation starts.
    cancel_action: Mutex<CancelAction>,
    generalized: Option<Arc<Generalized>>,
}

/// `call_with_handler` for a call whose `body` determines the owner of its errors.
#[inline(always)]
pub(crate) fn call_with_owner(name: &str, body: impl FnOnce(&Cell<usize>) -> Result<()>) -> Int {
    let owner = Cell::new(NO_OWNER);
    call_with_handler(
        name,
        &owner,
        #[inline(always)]
        || body(&owner),
    )
}

#[inline(always)]
pub(crate) fn publish_request(
    owner: usize,
    operation: Operation,
    result: Out<Request>,
) -> Result<()> {
    let cold = get_shared_cancel_action(&operation).map(|action| {
        Box::new(ColdFields { cancel_action: action.into(), ..ColdFields::default() })
    });
    result.write(Slot { owner, operation: Some(operation).into(), cold }.into_handle())
}

/// [`publish_request`] for a transfer on an intracommunicator. It builds the slot in place.
#[inline(always)]
pub(crate) fn publish_transfer(
    owner: usize,
    request: farside::Request<Raw>,
    result: Out<Request>,
) -> Result<()> {
    let Some(memory) = free_list::pop() else {
        return run_slow_path(move || {
            publish_request(owner, Operation::Transfer(request, 0), result)
        });
    };
    let slot = Slot { owner, operation: Some(Operation::Transfer(request, 0)).into(), cold: None };
    result.write(slot.into_handle_in(memory))
}

/// [`publish_request`] for an operation that is complete, and whose status is empty.
#[inline(always)]
pub(crate) fn publish_immediate(result: Out<Request>) -> Result<()> {
    result.write(Request(IMMEDIATE_BIT))
}

/// [`publish_request`] for a send or an RMA operation, whose status is empty.
#[inline(always)]
pub(crate) fn publish_without_status(
    owner: usize,
    (request, message_id): (farside::Request<Raw>, Receipt),
    result: Out<Request>,
) -> Result<()> {
    if request.was_immediate() {
        // An immediate request owns nothing, and dropping it would cost a call.
        std::mem::forget(request);
        return result.write(Request(IMMEDIATE_BIT | message_id.to_bits() as usize));
    }
    publish_pending(owner, request, message_id, result)
}

#[inline(never)]
fn publish_pending(
    owner: usize,
    request: farside::Request<Raw>,
    message_id: Receipt,
    result: Out<Request>,
) -> Result<()> {
    if message_id == Receipt::default() {
        publish_transfer(owner, request, result)
    } else {
        publish_request(owner, Operation::Send(Some(request), message_id), result)
    }
}

/// [`publish_request`] for a collective on only the application's buffers.
#[inline]
pub(crate) fn publish_collective(
    owner: usize,
    request: farside::Request<()>,
    result: Out<Request>,
) -> Result<()> {
    if request.was_immediate() {
        return result.write(Request(IMMEDIATE_BIT));
    }
    publish_request(owner, Operation::Collective(request), result)
}

pub(crate) fn publish_persistent(
    owner: usize,
    start: impl Fn() -> Result<Operation> + 'static,
    result: Out<Request>,
) -> Result<()> {
    let cold = Some(Box::new(ColdFields { start: Some(Box::new(start)), ..ColdFields::default() }));
    result.write(Slot { owner, operation: None.into(), cold }.into_handle())
}

#[inline(always)]
fn get_shared_cancel_action(operation: &Operation) -> Option<CancelAction> {
    (!matches!(operation, Operation::Complete(_) | Operation::Generalized(..))
        && try_get_library()?.is_threaded)
        .then(|| operation.get_cancel_action())
}

impl Slot {
    #[inline(always)]
    fn into_handle(self) -> Request {
        self.into_handle_in(free_list::pop().unwrap_or_else(Box::new_uninit))
    }

    #[inline(always)]
    fn into_handle_in(self, memory: free_list::SlotMemory) -> Request {
        Request(Box::into_raw(Box::write(memory, self)).expose_provenance())
    }

    fn new_generalized(operation: Operation, callbacks: Arc<Generalized>) -> Request {
        let cold =
            Some(Box::new(ColdFields { generalized: Some(callbacks), ..ColdFields::default() }));
        Self { owner: NO_OWNER, operation: Some(operation).into(), cold }.into_handle()
    }

    /// `None` for a handle with no slot.
    #[inline(always)]
    fn from_handle<'call>(request: Request) -> Result<Option<&'call Self>> {
        match request {
            _ if request.is_immediate() => Ok(None),
            _ if is_pointer(request.0) => {
                // SAFETY: `into_handle` created the pointer, and `free_list` keeps a freed slot
                // readable.
                Ok(Some(unsafe { &*std::ptr::with_exposed_provenance(request.0) }))
            }
            REQUEST_NULL => Ok(None),
            _ => Err(invalid_handle_error(ERR_REQUEST, request.0, REQUEST_NULL.0)),
        }
    }

    fn get_in_use<'call>(request: Request, owner: &Cell<usize>) -> Result<&'call Self> {
        let slot = Self::from_handle(request)?
            .ok_or_else(|| mpi_error(ERR_REQUEST, "the request is MPI_REQUEST_NULL"))?;
        slot.check_in_use()?;
        owner.set(slot.owner);
        Ok(slot)
    }

    /// Fails for a slot that [`Slot::destroy`] has freed.
    fn check_in_use(&self) -> Result<()> {
        (self.cold.is_some() || self.operation().is_some()).ok_or_else(|| {
            mpi_error(ERR_REQUEST, "the request has already been completed or freed")
        })
    }

    /// The slot and its operation, unless the request is null, inactive or has no slot.
    #[inline(always)]
    fn find_active<'call>(request: Request) -> Result<Option<(&'call Self, &'call Operation)>> {
        let Some(slot) = Self::from_handle(request)? else { return Ok(None) };
        match slot.operation() {
            Some(operation) => Ok(Some((slot, operation))),
            None => slot.check_in_use().map(|()| None),
        }
    }

    #[inline(always)]
    fn destroy(request: Request) {
        // SAFETY: `into_handle` created the pointer from a `Box`, and the application gives it up.
        let mut slot =
            unsafe { Box::<Self>::from_raw(std::ptr::with_exposed_provenance_mut(request.0)) };
        // The operation owns nothing more, or has been moved out.
        std::mem::forget(slot.operation.get_mut().take());
        slot.cold = None;
        free_list::push(slot);
    }

    #[inline]
    #[expect(clippy::mut_from_ref, reason = "one thread uses a request at a time")]
    fn operation(&self) -> &mut Option<Operation> {
        // SAFETY: one thread uses a request at a time, and no caller holds this across another use.
        unsafe { &mut *self.operation.get() }
    }

    /// The request and first remote rank of a plain transfer: one that is not persistent, and that
    /// no other thread can cancel.
    #[inline]
    fn as_plain_transfer(&self) -> Option<(&mut farside::Request<Raw>, usize)> {
        match (&self.cold, self.operation()) {
            (None, Some(Operation::Transfer(request, first_remote_rank))) => {
                Some((request, *first_remote_rank))
            }
            _ => None,
        }
    }

    /// Waits for a send to complete, and then disables its cancellation, so that its status is
    /// final.
    fn disable_cancel(&self) {
        if let (Some(cold), Some(operation @ Operation::Send(..))) = (&self.cold, self.operation())
            && try_get_library().is_some_and(|library| library.is_threaded)
        {
            wait_any(&[operation.find_pending()]);
            *lock(&cold.cancel_action) = CancelAction::default();
        }
    }

    #[inline]
    fn is_persistent(&self) -> bool {
        self.cold.as_ref().is_some_and(|cold| cold.start.is_some())
    }
}

fn start(request: Request, owner: &Cell<usize>) -> Result<()> {
    let slot = get_library().and(Slot::get_in_use(request, owner))?;
    let (Some(ColdFields { start: Some(start), cancel_action: shared_action, .. }), None) =
        (slot.cold.as_deref(), slot.operation())
    else {
        return Err(mpi_error(ERR_REQUEST, "only an inactive persistent request can be started"));
    };
    let operation = start()?;
    if let Some(cancel_action) = get_shared_cancel_action(&operation) {
        *lock(shared_action) = cancel_action;
    }
    *slot.operation() = Some(operation);
    Ok(())
}

fn cancel(request: Request, owner: &Cell<usize>) -> Result<()> {
    if let Some(message_id) = request.message_id() {
        return cancelled_sends::start_cancel(message_id);
    }
    let slot = Slot::get_in_use(request, owner)?;
    match slot.cold.as_deref() {
        Some(ColdFields { generalized: Some(callbacks), .. }) => callbacks.cancel(request),
        cold if get_library()?.is_threaded => cold.map_or(Ok(()), |cold| {
            let mut guard = lock(&cold.cancel_action);
            let cancel_action = std::mem::take(&mut *guard);
            // Only the waiter of a send takes this lock. Any other waiter may free the slot as soon
            // as the cancellation has started.
            let _held = cancel_action.may_cancel_send().then_some(guard);
            cancel_action.cancel()
        }),
        _ => slot
            .operation()
            .as_ref()
            .map_or(Ok(()), |operation| operation.get_cancel_action().cancel()),
    }
}

fn free(variable: Out<Request>, owner: &Cell<usize>) -> Result<()> {
    let request = variable.read()?;
    if let Some(message_id) = request.message_id() {
        cancelled_sends::wait_status(message_id, true);
        return variable.write(REQUEST_NULL);
    }
    let slot = Slot::get_in_use(request, owner)?;
    variable.write(REQUEST_NULL)?;
    if let Some(operation) = slot.operation().take() {
        if operation.find_pending().is_some() {
            scan_cache::record_freed_request();
        }
        operation.detach();
    }
    let callbacks = slot.cold.as_ref().and_then(|cold| cold.generalized.clone());
    if callbacks.map_or(Ok(true), |callbacks| callbacks.release(request))? {
        Slot::destroy(request);
    }
    Ok(())
}

calls! {
    plain fn Start(request: Out<Request>) [Int] { call_with_owner("MPI_Start", |owner| start(request.read()?, owner)) }
    plain fn Startall(count: Int, requests: Out<Request>) [Int] {
        call_with_owner("MPI_Startall", |owner| requests.cast_const().as_slice(count.to_usize(ERR_COUNT)?)?.iter().try_for_each(|&request| start(request, owner)))
    }
    plain fn Cancel(request: Out<Request>) [Int] { call_with_owner("MPI_Cancel", |owner| cancel(request.read()?, owner)) }
    plain fn Request_free(request: Out<Request>) [Int] { call_with_owner("MPI_Request_free", |owner| free(request, owner)) }
}
