//! Window synchronization: tracks which Farside epoch is open on each target.

use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};

use farside::{Access, Address, Epoch, Fence};

use super::Window;
use super::unsync_cell::UnsyncCell;
use crate::abi::*;
use crate::error::MpiError;
use crate::object::lock;

pub(super) struct Epochs {
    /// Indexed by rank. Created by the first epoch.
    members: OnceLock<Box<[Member]>>,
    group_epoch: UnsyncCell<GroupEpoch>,
    /// Set after a fence. It is atomic since threads that lock different ranks may race to close
    /// the fence epoch.
    is_fenced: AtomicBool,
    fence_mutex: Mutex<()>,
}

/// Everything that an RMA call needs to know about one target.
pub(super) struct Member {
    lock: UnsyncCell<Epoch>,
    pub(super) base: Address,
    pub(super) displacement_unit: usize,
}

/// An access epoch on several targets.
enum GroupEpoch {
    Locked(Epoch),
    Started(Access),
    /// A fence opens an epoch, but may turn out to have been the last one.
    Fenced(Fence),
    /// After `MPI_MODE_NOSUCCEED`. It allows no access, but stays open for the next fence, since
    /// closing it could take a round trip.
    Suspended(Fence),
}

#[cold]
pub(super) fn rma_sync_error(reason: impl Display) -> MpiError {
    mpi_error(ERR_RMA_SYNC, reason)
}

#[cold]
fn not_locked_error(rank: usize) -> MpiError {
    rma_sync_error(format_args!("rank {rank} is not locked; call MPI_Win_lock first"))
}

#[cold]
fn no_epoch_error(rank: usize) -> MpiError {
    rma_sync_error(format_args!("no access epoch is open on rank {rank}"))
}

impl Epochs {
    pub(super) fn new() -> Self {
        Self {
            members: OnceLock::new(),
            group_epoch: UnsyncCell::default(),
            is_fenced: false.into(),
            fence_mutex: Mutex::new(()),
        }
    }

    #[inline]
    fn get_member(&self, rank: usize) -> Option<&Member> {
        self.members.get()?.get(rank)
    }

    #[inline]
    fn get_lock_cell(&self, rank: Int) -> Option<&UnsyncCell<Epoch>> {
        self.get_member(rank as usize).map(|member| &member.lock)
    }

    /// The epoch that is open on `rank`, and that rank's entry.
    #[inline(always)]
    pub(super) fn find_epoch(&self, rank: usize) -> Option<(&Epoch, &Member)> {
        let member = self.get_member(rank)?;
        let epoch = match member.lock.get() {
            Some(epoch) => epoch,
            None => match self.group_epoch.get()? {
                GroupEpoch::Locked(epoch) => epoch,
                GroupEpoch::Started(access) => access,
                GroupEpoch::Fenced(fence) => fence,
                GroupEpoch::Suspended(_) => return None,
            },
        };
        Some((epoch, member))
    }

    pub(super) fn get_epoch(&self, rank: usize) -> Result<(&Epoch, &Member)> {
        self.find_epoch(rank).ok_or_else(|| no_epoch_error(rank))
    }

    /// Completes the operations since the last fence. Fails if another group epoch is open.
    #[inline]
    fn close_fence_epoch(&self) -> Result<()> {
        if self.is_fenced.load(Acquire) {
            self.close_fence_epoch_slow()?;
        }
        self.group_epoch.get().map_or(Ok(()), |_| {
            Err(rma_sync_error("an epoch from MPI_Win_lock_all or MPI_Win_start is still open"))
        })
    }

    #[cold]
    fn close_fence_epoch_slow(&self) -> Result<()> {
        let _guard = lock(&self.fence_mutex);
        let mut flushed = Ok(());
        if let Some(fence) = self.take_fence() {
            flushed = fence.leave();
        }
        self.is_fenced.store(false, Release);
        Ok(flushed?)
    }

    #[inline]
    fn take_fence(&self) -> Option<Fence> {
        use GroupEpoch::{Fenced, Suspended};
        let (Fenced(_) | Suspended(_)) = self.group_epoch.get()? else { return None };
        let (Fenced(fence) | Suspended(fence)) = self.group_epoch.replace(None)? else {
            return None;
        };
        Some(fence)
    }

    pub(super) fn close(&self) -> Result<()> {
        self.close_fence_epoch()?;
        if self.members.get().into_iter().flatten().any(|member| member.lock.get().is_some()) {
            return Err(rma_sync_error("an epoch from MPI_Win_lock is still open"));
        }
        Ok(())
    }
}

impl Window {
    /// Must be called before any epoch opens.
    #[inline]
    fn prepare_epoch(&self) -> Result<&[Member]> {
        let members = self.epochs.members.get_or_init(|| self.prepare_first_epoch());
        self.epochs.close_fence_epoch().map(|()| &**members)
    }

    #[cold]
    fn prepare_first_epoch(&self) -> Box<[Member]> {
        self.inner().enable_weak_synchronization();
        let member = |rank| {
            let [base, _, displacement_unit] =
                self.details().parts.get(rank).copied().unwrap_or([0, 0, 1]);
            let base = self
                .inner()
                .address_on(rank, base as u64)
                .expect("`rank` is below the window's size");
            Member { lock: UnsyncCell::default(), base, displacement_unit }
        };
        (0..self.inner().size()).map(member).collect()
    }

    /// `None` for `MPI_PROC_NULL`.
    pub(super) fn resolve_target(&self, rank: Int) -> Result<Option<usize>> {
        (rank != PROC_NULL).then(|| self.check_rank(rank)).transpose()
    }

    #[inline(always)]
    fn flush(&self, rank: Int, is_local: bool) -> Result<()> {
        if let Some(epoch) = self.epochs.get_lock_cell(rank).and_then(UnsyncCell::get) {
            return Ok(if is_local { epoch.flush_local() } else { epoch.flush() }?);
        }
        let Some(rank) = self.resolve_target(rank)? else { return Ok(()) };
        Ok(match self.epochs.group_epoch.get() {
            Some(GroupEpoch::Locked(epoch)) if is_local => epoch.flush_local_rank(rank),
            Some(GroupEpoch::Locked(epoch)) => epoch.flush_rank(rank),
            _ => return Err(not_locked_error(rank)),
        }?)
    }

    fn flush_all(&self, is_local: bool) -> Result<()> {
        Ok(match self.epochs.group_epoch.get() {
            Some(GroupEpoch::Locked(epoch)) if is_local => epoch.flush_local(),
            Some(GroupEpoch::Locked(epoch)) => epoch.flush(),
            _ => self.inner().flush_all(),
        }?)
    }

    fn fence(&self, assertions: Int) -> Result<()> {
        // All ranks must agree on these assertions. On a shared window, a fence between two empty
        // epochs still orders loads and stores.
        const NO_EPOCH: Int = MODE_NOPRECEDE | MODE_NOSUCCEED;
        let synchronizes = assertions & NO_EPOCH != NO_EPOCH || self.flavor == WIN_FLAVOR_SHARED;
        let (result, fence) = match self.epochs.take_fence() {
            Some(fence) => (if synchronizes { fence.next() } else { Ok(()) }, fence),
            None if synchronizes => {
                self.prepare_epoch()?;
                (Ok(()), self.inner().fence()?)
            }
            None => return self.prepare_epoch().map(drop),
        };
        self.epochs.group_epoch.fill(match assertions & MODE_NOSUCCEED {
            0 => GroupEpoch::Fenced(fence),
            _ => GroupEpoch::Suspended(fence),
        });
        self.epochs.is_fenced.store(true, Release);
        Ok(result?)
    }
}

/// Farside's guard fails if any other epoch is open. It ignores `MPI_MODE_NOCHECK`, since a lock
/// that is free costs one CAS.
#[inline(always)]
fn try_lock_fast(win: Win, rank: Int, is_exclusive: bool) -> Option<()> {
    let window = win.try_get()?;
    let cell = window.epochs.get_lock_cell(rank)?;
    cell.fill(window.inner().try_lock_fast(rank as usize, is_exclusive)?);
    Some(())
}

#[inline(never)]
extern "C-unwind" fn lock_slow(kind: Int, rank: Int, assertions: Int, win: Win) -> Int {
    call_with_handler("MPI_Win_lock", win, || {
        let window = win.get()?;
        let Some(rank) = window.resolve_target(rank)? else { return Ok(()) };
        if !matches!(kind, LOCK_EXCLUSIVE | LOCK_SHARED) {
            return Err(mpi_error(
                ERR_LOCKTYPE,
                format_args!("lock type {kind} is neither MPI_LOCK_EXCLUSIVE nor MPI_LOCK_SHARED"),
            ));
        }
        window.prepare_epoch()?[rank].lock.fill(match assertions & MODE_NOCHECK {
            0 => window.inner().lock(rank, kind == LOCK_EXCLUSIVE),
            _ => window.inner().lock_nocheck(rank),
        }?);
        Ok(())
    })
}

#[inline(always)]
fn try_unlock_fast(win: Win, rank: Int) -> Option<()> {
    let cell = win.try_get()?.epochs.get_lock_cell(rank)?;
    cell.try_unlock_fast().then_some(())
}

#[inline(never)]
extern "C-unwind" fn unlock_slow(rank: Int, win: Win) -> Int {
    call_with_handler("MPI_Win_unlock", win, || {
        match win.get()?.epochs.get_lock_cell(rank).and_then(|cell| cell.replace(None)) {
            Some(epoch) => Ok(epoch.unlock()?),
            None => {
                win.get()?.resolve_target(rank)?.map_or(Ok(()), |rank| Err(not_locked_error(rank)))
            }
        }
    })
}

calls! {
    plain fn Win_lock(kind: Int, rank: Int, assertions: Int, win: Win) [Int] {
        let locked = match kind {
            LOCK_EXCLUSIVE => try_lock_fast(win, rank, true),
            LOCK_SHARED => try_lock_fast(win, rank, false),
            _ => None,
        };
        if locked.is_some() { SUCCESS } else { lock_slow(kind, rank, assertions, win) }
    }
    plain fn Win_unlock(rank: Int, win: Win) [Int] {
        if try_unlock_fast(win, rank).is_some() { SUCCESS } else { unlock_slow(rank, win) }
    }
    fn Win_lock_all(assertions: Int, win: Win) [win] {
        let window = win.get()?;
        window.prepare_epoch()?;
        let is_checked = assertions & MODE_NOCHECK == 0;
        let epoch = if is_checked { window.inner().lock_all() } else { window.inner().lock_all_nocheck() }?;
        // Direct loads and stores cannot acquire the lock lazily.
        let acquired = (is_checked && matches!(window.inner, super::Inner::Shared(_))).then(|| epoch.acquire());
        window.epochs.group_epoch.replace(Some(GroupEpoch::Locked(epoch)));
        acquired.transpose()?;
    }
    fn Win_unlock_all(win: Win) [win] {
        let group_epoch = &win.get()?.epochs.group_epoch;
        match group_epoch.replace(None) {
            Some(GroupEpoch::Locked(epoch)) => epoch.unlock()?,
            other => Err((group_epoch.replace(other), rma_sync_error("no epoch from MPI_Win_lock_all is open")).1)?,
        }
    }
    fn Win_flush(rank: Int, win: Win) [win] { win.get()?.flush(rank, false)? }
    fn Win_flush_local(rank: Int, win: Win) [win] { win.get()?.flush(rank, true)? }
    fn Win_flush_all(win: Win) [win] { win.get()?.flush_all(false)? }
    fn Win_flush_local_all(win: Win) [win] { win.get()?.flush_all(true)? }
    fn Win_sync(win: Win) [win] { win.get()?.inner().sync() }
    fn Win_fence(assertions: Int, win: Win) [win] { win.get()?.fence(assertions)? }
    fn Win_post(group: Group, assertions: Int, win: Win) [win] { win.get()?.post(group, assertions)? }
    fn Win_start(group: Group, assertions: Int, win: Win) [win] {
        let window = win.get()?;
        window.prepare_epoch()?;
        let targets = window.translate_group(group)?;
        let access = if assertions & MODE_NOCHECK == 0 { window.inner().start(&targets) } else { window.inner().start_nocheck(&targets) }?;
        window.epochs.group_epoch.fill(GroupEpoch::Started(access));
    }
    fn Win_complete(win: Win) [win] {
        let group_epoch = &win.get()?.epochs.group_epoch;
        match group_epoch.replace(None) {
            Some(GroupEpoch::Started(access)) => access.complete()?,
            other => Err((group_epoch.replace(other), rma_sync_error("no epoch from MPI_Win_start is open")).1)?,
        }
    }
    fn Win_wait(win: Win) [win] { win.get()?.wait()? }
    fn Win_test(win: Win, flag: Out<Int>) [win] {
        let is_complete = win.get()?.test()?;
        flag.write_flag(is_complete)?;
        if is_complete {
            win.get()?.wait()?
        }
    }
}
