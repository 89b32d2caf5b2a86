//! A mutex that costs its most frequent user no atomic read-modify-write and no CPU fence.
//!
//! The lock may be *biased* to one thread, its owner. The owner enters by setting its flag,
//! executing a light fence, and checking that it is still the owner. Any other thread locks a real
//! mutex, clears `owner`, executes a heavy fence (`membarrier`), and waits until that flag is clear.
//! At least one of the two sees the other's store.
//!
//! | `owner` | Thread that locks | Effect |
//! |---|---|---|
//! | `NO_THREAD` | Any | Locks the mutex. After `bias_threshold` times in a row, becomes the owner. |
//! | A thread | That thread | Sets its flag in `in_critical_section` |
//! | A thread | Another | Locks the mutex and revokes the bias |
//!
//! Each thread that has ever been the owner has its own flag, because a former owner may set and
//! clear its flag at any time before it notices the revocation.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{
    AsymmetricFence, AtomicBool, AtomicU64, Mutex, MutexGuard, compiler_fence, sleep, yield_now,
};

/// Once this many threads have been the owner, further threads always use the mutex.
const MAX_OWNER_SLOTS: usize = 32;
/// `owner` holds the thread's token, this bit if the light fence must be a CPU fence, and the slot
/// index. For slot 0 with `membarrier`, the fast path can thus compare it with the plain token.
const FENCED: u64 = 1 << 58;
const SLOT_SHIFT: u32 = 59;
const BY_MUTEX: u64 = MAX_OWNER_SLOTS as u64;
const NO_THREAD: u64 = 0;
const MAX_BIAS_THRESHOLD: u32 = 1 << 16;
/// A revoking thread yields this often, and then sleeps between its checks. If it has preempted the
/// owner, Linux's scheduler ignores its yields for the rest of a time slice.
const MAX_REVOCATION_YIELDS: u32 = 16;
const REVOCATION_SLEEP: Duration = Duration::from_micros(50);
const REENTERED: &str = "Farside was called on a thread that holds the engine lock: from a signal handler that interrupted a call, or from a transport";

pub(crate) struct BiasedLock {
    owner: AtomicU64,
    in_critical_section: [AtomicBool; MAX_OWNER_SLOTS],
    /// The holder's slot index, or `BY_MUTEX`. It is zero while the lock is free, so the owner in
    /// slot 0 neither stores it nor keeps it in a register.
    held_by: AtomicU64,
    /// The holder's guard of `mutex`, while `held_by` is `BY_MUTEX`.
    mutex_guard: UnsafeCell<Option<MutexGuard<'static, BiasState>>>,
    fences: AsymmetricFence,
    waiter_count: AtomicU64,
    mutex: Mutex<BiasState>,
    /// Boxed, to keep the fields above in few cache lines.
    tokens: Box<HolderTokens>,
}

/// Lets a thread detect that it holds the lock itself. A thread only compares with its own token,
/// so these atomics need no ordering and are not part of the loom model.
#[derive(Default)]
struct HolderTokens {
    mutex: std::sync::atomic::AtomicU64,
    slots: [std::sync::atomic::AtomicU64; MAX_OWNER_SLOTS],
}

pub(crate) struct BiasState {
    slot_tokens: Vec<u64>,
    last_token: u64,
    consecutive_count: u32,
    /// The `consecutive_count` at which a thread becomes the owner. It doubles when a candidate revokes the bias.
    bias_threshold: u32,
}

/// Not `Send`, since it may stand for a `MutexGuard`.
pub(crate) struct Guard<'a>(&'a BiasedLock, PhantomData<MutexGuard<'a, BiasState>>);

// SAFETY: only the thread that holds `mutex` accesses `mutex_guard`, which is `None` whenever no
// `Guard` exists. All other fields are `Send` and `Sync`.
unsafe impl Send for BiasedLock {}
// SAFETY: as for `Send`.
unsafe impl Sync for BiasedLock {}

impl BiasedLock {
    pub(crate) fn new(fences: AsymmetricFence, bias_threshold: u32) -> Self {
        Self {
            owner: AtomicU64::new(NO_THREAD),
            in_critical_section: std::array::from_fn(|_| AtomicBool::new(false)),
            held_by: AtomicU64::new(0),
            mutex_guard: UnsafeCell::new(None),
            fences,
            waiter_count: AtomicU64::new(0),
            mutex: Mutex::new(BiasState {
                slot_tokens: Vec::new(),
                last_token: NO_THREAD,
                consecutive_count: 0,
                bias_threshold,
            }),
            tokens: Box::default(),
        }
    }

    /// `token` must be in `1..2^58`, and differ from that of every other running thread.
    #[inline(always)]
    pub(crate) fn lock(&self, token: u64) -> Guard<'_> {
        if self.owner.load(Relaxed) != token
            || !self.try_enter(token, &self.in_critical_section[0], compiler_fence)
        {
            self.lock_slow(token);
        }
        Guard(self, PhantomData)
    }

    /// Runs `f` under the lock if the caller is the owner in slot 0. It has no slow path to call.
    #[inline(always)]
    pub(crate) fn try_with_biased<R>(
        &self,
        token: u64,
        f: impl FnOnce() -> Option<R>,
    ) -> Option<R> {
        let flag = &self.in_critical_section[0];
        if self.owner.load(Relaxed) != token
            || flag.load(Relaxed)
            || !self.try_set_flag(token, flag, compiler_fence)
        {
            return None;
        }
        let result = f();
        flag.store(false, Release);
        result
    }

    /// Returns whether `owner` is still the owner. If so, `flag` is left set.
    #[inline(always)]
    fn try_enter(&self, owner: u64, flag: &AtomicBool, fence: impl FnOnce()) -> bool {
        assert!(!flag.load(Relaxed), "{REENTERED}");
        self.try_set_flag(owner, flag, fence)
    }

    #[inline(always)]
    fn try_set_flag(&self, owner: u64, flag: &AtomicBool, fence: impl FnOnce()) -> bool {
        flag.store(true, Relaxed);
        fence();
        let is_owner = self.owner.load(Relaxed) == owner;
        if !is_owner {
            flag.store(false, Release);
        }
        is_owner
    }

    #[cold]
    #[inline(never)]
    fn lock_slow(&self, token: u64) {
        let owner = self.owner.load(Relaxed);
        if owner % FENCED == token
            && self.try_enter(owner, self.get_flag(owner), || self.fences.light())
        {
            return self.held_by.store(owner >> SLOT_SHIFT, Relaxed);
        }
        self.lock_mutex(token, true);
    }

    #[cold]
    #[inline(never)]
    fn unlock_slow(&self) {
        let held_by = self.held_by.load(Relaxed);
        self.held_by.store(0, Relaxed);
        match self.in_critical_section.get(held_by as usize) {
            Some(flag) => flag.store(false, Release),
            None => {
                self.tokens.mutex.store(NO_THREAD, Relaxed);
                // SAFETY: `held_by` was `BY_MUTEX`, so this thread holds `mutex`.
                drop(unsafe { (*self.mutex_guard.get()).take() })
            }
        }
    }

    /// Whether the calling thread, whose token is `token`, holds the lock.
    pub(crate) fn is_held_by(&self, token: u64) -> bool {
        let mut slots = self.tokens.slots.iter().zip(&self.in_critical_section);
        self.tokens.mutex.load(Relaxed) == token
            || slots
                .any(|(slot_token, flag)| slot_token.load(Relaxed) == token && flag.load(Relaxed))
    }

    fn get_flag(&self, owner: u64) -> &AtomicBool {
        &self.in_critical_section[(owner >> SLOT_SHIFT) as usize]
    }

    /// Locks without counting toward ownership, for background threads.
    pub(crate) fn lock_unbiased(&self, token: u64) -> Guard<'_> {
        self.lock_mutex(token, false);
        Guard(self, PhantomData)
    }

    /// Whether a thread is blocked on the mutex. Relocking without a yield would starve it.
    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.waiter_count.load(Relaxed) != 0
    }

    #[cold]
    fn lock_mutex(&self, token: u64, may_become_owner: bool) {
        let mut bias = match self.mutex.try_lock() {
            Ok(bias) => bias,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                assert!(!self.is_held_by(token), "{REENTERED}");
                self.waiter_count.fetch_add(1, Relaxed);
                let bias = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
                self.waiter_count.fetch_sub(1, Relaxed);
                bias
            }
        };
        self.tokens.mutex.store(token, Relaxed);
        let owner = self.owner.load(Relaxed);
        if owner != NO_THREAD {
            self.owner.store(NO_THREAD, Relaxed);
            self.fences.heavy_within_process();
            let mut yield_count = 0;
            while self.get_flag(owner).load(Acquire) {
                if yield_count < MAX_REVOCATION_YIELDS {
                    yield_count += 1;
                    yield_now();
                } else {
                    sleep(REVOCATION_SLEEP);
                }
            }
            if may_become_owner {
                bias.bias_threshold = (2 * bias.bias_threshold).min(MAX_BIAS_THRESHOLD);
            }
        }
        let Some(owner) = bias.record_acquisition(if may_become_owner { token } else { NO_THREAD })
        else {
            self.held_by.store(BY_MUTEX, Relaxed);
            // SAFETY: this thread holds `mutex`, so it has exclusive access to `mutex_guard`. The
            // caller's `Guard` borrows `self`, and removes the `'static` guard when it is dropped.
            unsafe {
                *self.mutex_guard.get() = Some(std::mem::transmute::<
                    MutexGuard<'_, BiasState>,
                    MutexGuard<'static, BiasState>,
                >(bias))
            };
            return;
        };
        let owner = if self.fences.is_asymmetric() { owner } else { owner | FENCED };
        self.held_by.store(owner >> SLOT_SHIFT, Relaxed);
        self.tokens.slots[(owner >> SLOT_SHIFT) as usize].store(owner % FENCED, Relaxed);
        self.get_flag(owner).store(true, Relaxed);
        self.owner.store(owner, Relaxed);
        self.tokens.mutex.store(NO_THREAD, Relaxed);
    }
}

impl BiasState {
    /// Returns `token` combined with its slot index, if that thread now becomes the owner.
    fn record_acquisition(&mut self, token: u64) -> Option<u64> {
        let is_repeated = std::mem::replace(&mut self.last_token, token) == token;
        self.consecutive_count =
            if is_repeated { self.consecutive_count.saturating_add(1) } else { 1 };
        if token == NO_THREAD || self.consecutive_count < self.bias_threshold {
            return None;
        }
        if !self.slot_tokens.contains(&token) && self.slot_tokens.len() < MAX_OWNER_SLOTS {
            self.slot_tokens.push(token);
        }
        let slot = self.slot_tokens.iter().position(|&slot_token| slot_token == token)?;
        Some(token | (slot as u64) << SLOT_SHIFT)
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.0.held_by.load(Relaxed) {
            0 => self.0.in_critical_section[0].store(false, Release),
            _ => self.0.unlock_slow(),
        }
    }
}
