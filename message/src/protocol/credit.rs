//! The credit accounts, and the division of a rank's unexpected message limit among its peers. This
//! module does no I/O: [`flow_control`](super::flow_control) sends the frames.
//!
//! A quarter of the limit is split evenly, as each peer's *initial credit*. The rest is a *pool*,
//! of which one peer can hold enough to reach half of the limit. The pool has two uses:
//!
//! | Use | Starts when | Returns to the pool when |
//! |---|---|---|
//! | A loan of credit | A sender without credit sends `LOAN_REQUEST` | An RTS does not fit the pool, and the loan is reclaimed |
//! | A buffered RTS | An RTS arrives that would have been eager with credit | The message is received |
//!
//! A loan only saves round trips. Buffering prevents deadlock: an RTS that does not fit waits here,
//! and is buffered as soon as the pool has capacity.

use std::collections::{BTreeMap, BTreeSet};

use farside_core::Rank;
use rustc_hash::FxHashMap;

use crate::engine::result::OpId;

/// The memory of an unexpected message beyond its payload: about 256 bytes, and more if its tag is
/// unique.
const ENVELOPE_COST: usize = 384;
const MIN_INITIAL_CREDIT: usize = 4 << 10;

/// The credit that a message of `len` bytes consumes.
#[inline]
pub(crate) fn get_message_cost(len: usize) -> usize {
    len + ENVELOPE_COST
}

/// The part of `unexpected_limit` that one peer can use: its share in a job of two ranks.
fn get_peer_limit(unexpected_limit: usize, rank_count: usize) -> usize {
    unexpected_limit / rank_count.min(2)
}

/// The credit between this rank and one peer, in both directions.
#[derive(Clone, Copy)]
pub(crate) struct CreditAccount {
    /// The credit for eager sends to the peer. A blocking send to self can make it negative.
    available: isize,
    /// Whether this rank has sent `LOAN_REQUEST`, and has received no `CREDIT` since.
    is_loan_requested: bool,
    /// The credit of the peer's messages that have been received, until it is returned.
    released: usize,
    /// The value of `released` at which [`FlowControl::collect_released`] is due.
    return_threshold: usize,
    /// The cost of the zero-copy and `EAGER_SYNC` messages that the peer has not received. They
    /// consume no credit.
    unreceived_cost: usize,
}

impl CreditAccount {
    #[inline]
    pub(crate) fn covers(&self, len: usize) -> bool {
        self.available >= get_message_cost(len) as isize
    }

    #[inline]
    pub(crate) fn consume(&mut self, len: usize) {
        self.available -= get_message_cost(len) as isize;
    }

    /// Adds the `amount` of a `CREDIT` frame, which is returned credit or a loan.
    pub(crate) fn add(&mut self, amount: usize) {
        self.available = self.available.saturating_add_unsigned(amount);
        self.is_loan_requested = false;
    }

    /// Returns false if a request is already outstanding.
    pub(crate) fn try_start_loan_request(&mut self) -> bool {
        !std::mem::replace(&mut self.is_loan_requested, true)
    }

    /// Removes up to `limit` of the unused credit, and returns the amount.
    pub(crate) fn take_unused(&mut self, limit: usize) -> usize {
        let amount = limit.min(self.available.max(0) as usize);
        self.available -= amount as isize;
        amount
    }

    /// Counts `amount` of the peer's credit as free. Returns whether the threshold is reached.
    #[inline]
    pub(crate) fn release(&mut self, amount: usize) -> bool {
        self.released += amount;
        self.released >= self.return_threshold
    }

    /// [`CreditAccount::release`] for an eager message of `len` bytes.
    #[inline]
    pub(crate) fn release_message(&mut self, len: usize) -> bool {
        self.release(get_message_cost(len))
    }

    pub(crate) fn unreceived_cost(&self) -> usize {
        self.unreceived_cost
    }

    pub(crate) fn add_unreceived_cost(&mut self, cost: usize) {
        self.unreceived_cost += cost;
    }

    pub(crate) fn remove_unreceived_cost(&mut self, cost: usize) {
        self.unreceived_cost -= cost;
    }
}

/// One peer's part of the pool.
#[derive(Default)]
struct Loan {
    credit: usize,
    buffered: usize,
    /// Whether released credit goes to the pool, and not back to the peer, until `credit` is zero.
    is_reclaimed: bool,
}

/// What the engine must do for an RTS that waits to be buffered.
#[derive(Debug, PartialEq)]
pub(crate) enum PoolAction {
    /// Buffer the RTS with this key in the unexpected queue. The pool has been charged for it.
    Buffer(u32),
    /// Reclaim the unused credit of this peer, by [`FlowControl::reclaim_loan`].
    Reclaim(Rank),
}

/// An RTS whose data has been requested by `BUFFERING_CTS`.
#[derive(Clone, Copy)]
pub(crate) struct Buffering {
    /// The operation that receives the data.
    pub(crate) transfer_id: OpId,
    pub(crate) len: usize,
    pub(crate) arrival_sequence: u64,
    /// Whether the data has been requested again by `CTS`, which the sender cannot ignore.
    pub(crate) is_confirmed: bool,
}

pub(crate) struct FlowControl {
    initial_credit: usize,
    /// The most of the pool that one peer can hold.
    max_loan: usize,
    free_pool: usize,
    loans: FxHashMap<Rank, Loan>,
    /// The peers whose loans have credit that has not been reclaimed.
    borrowers: BTreeSet<Rank>,
    /// By sender and arrival sequence: the key in the unexpected queue, and the cost.
    waiting_rts: BTreeMap<(Rank, u64), (u32, usize)>,
    /// Where the round-robin search of `waiting_rts` starts.
    next_rank: u32,
    /// Whether the last search stopped at an RTS that is larger than `free_pool`.
    is_pool_exhausted: bool,
    /// By sender and the sender's operation id.
    bufferings: FxHashMap<(Rank, u32), Buffering>,
    owned_send_limit: OwnedSendLimit,
}

impl FlowControl {
    pub(crate) fn new(unexpected_limit: usize, rank_count: usize) -> Self {
        let initial_credit = (unexpected_limit / 4 / rank_count).max(MIN_INITIAL_CREDIT);
        Self {
            initial_credit,
            max_loan: get_peer_limit(unexpected_limit, rank_count).saturating_sub(initial_credit),
            free_pool: unexpected_limit - unexpected_limit / 4,
            loans: FxHashMap::default(),
            borrowers: BTreeSet::new(),
            waiting_rts: BTreeMap::new(),
            next_rank: 0,
            is_pool_exhausted: false,
            bufferings: FxHashMap::default(),
            owned_send_limit: OwnedSendLimit::new(unexpected_limit, rank_count),
        }
    }

    pub(crate) fn owned_send_limit(&mut self) -> &mut OwnedSendLimit {
        &mut self.owned_send_limit
    }

    pub(crate) fn initial_credit(&self) -> usize {
        self.initial_credit
    }

    pub(crate) fn create_account(&self) -> CreditAccount {
        CreditAccount {
            available: self.initial_credit as isize,
            is_loan_requested: false,
            released: 0,
            unreceived_cost: 0,
            return_threshold: self.initial_credit / 2,
        }
    }

    /// Returns the size of the loan to `rank`, which had too little for a message of `len` bytes.
    ///
    /// It doubles the peer's credit, but leaves half of the available pool for buffering.
    pub(crate) fn grant_loan(&mut self, rank: Rank, len: usize) -> usize {
        let has_waiting_rts = self.find_oldest_rts(rank.0).is_some_and(|entry| entry.0 == rank);
        let available = self.get_headroom(rank).min(self.free_pool) / 2;
        if self.is_pool_exhausted
            || has_waiting_rts
            || len >= available
            || get_message_cost(len) > available
        {
            return 0;
        }
        let loan = self.loans.entry(rank).or_default();
        let amount =
            (self.initial_credit + loan.credit).max(4 * get_message_cost(len)).min(available);
        (loan.credit, loan.is_reclaimed) = (loan.credit + amount, false);
        self.free_pool -= amount;
        self.borrowers.insert(rank);
        amount
    }

    /// Repays a reclaimed loan from `rank`'s released credit. Returns the rest, which goes to
    /// `rank`.
    pub(crate) fn collect_released(&mut self, rank: Rank, credit: &mut CreditAccount) -> usize {
        let released = std::mem::take(&mut credit.released);
        let Some(loan) = self.loans.get_mut(&rank) else { return released };
        let repaid = if loan.is_reclaimed { released.min(loan.credit) } else { 0 };
        loan.credit -= repaid;
        self.free_pool += repaid;
        credit.return_threshold = match loan {
            Loan { is_reclaimed: true, credit: 1.., .. } => 0,
            _ => (self.initial_credit + loan.credit) / 2,
        };
        released - repaid
    }

    /// Makes `rank`'s released credit repay its loan from now on. Returns the loan.
    pub(crate) fn reclaim_loan(&mut self, rank: Rank) -> usize {
        self.borrowers.remove(&rank);
        self.loans.get_mut(&rank).map_or(0, |loan| {
            loan.is_reclaimed = true;
            loan.credit
        })
    }

    /// For a peer that will send no more: frees all of its loan that unreceived messages do not
    /// use. `get_held_cost` sums the cost of those.
    pub(crate) fn close_loan(&mut self, rank: Rank, get_held_cost: impl FnOnce() -> usize) {
        if self.reclaim_loan(rank) > 0
            && let Some(loan) = self.loans.get_mut(&rank)
        {
            let unused = loan.credit.saturating_sub(get_held_cost());
            loan.credit -= unused;
            self.free_pool += unused;
        }
    }

    /// Queues an RTS of `len` bytes for buffering, unless it could never fit.
    pub(crate) fn add_rts(&mut self, rank: Rank, sequence: u64, key: u32, len: usize) {
        if len < self.max_loan && get_message_cost(len) <= self.max_loan {
            self.waiting_rts.insert((rank, sequence), (key, get_message_cost(len)));
        }
    }

    /// Returns whether the RTS was queued.
    pub(crate) fn remove_rts(&mut self, rank: Rank, sequence: u64) -> bool {
        self.waiting_rts.remove(&(rank, sequence)).is_some()
    }

    /// Returns the charge for a buffered message of `len` bytes to the pool.
    pub(crate) fn release_buffered(&mut self, rank: Rank, len: usize) {
        self.loans.get_mut(&rank).expect("`pop_action` has charged it").buffered -=
            get_message_cost(len);
        self.free_pool += get_message_cost(len);
    }

    /// The next action for the waiting RTS messages. Senders are served round-robin, oldest RTS
    /// first.
    pub(crate) fn pop_action(&mut self) -> Option<PoolAction> {
        self.is_pool_exhausted = false;
        let first = self.find_oldest_rts(self.next_rank)?;
        let (mut rank, mut sequence) = first;
        loop {
            let (key, cost) = self.waiting_rts[&(rank, sequence)];
            if cost <= self.get_headroom(rank) {
                if cost > self.free_pool {
                    self.is_pool_exhausted = true;
                    return self.borrowers.first().copied().map(PoolAction::Reclaim);
                }
                self.waiting_rts.remove(&(rank, sequence));
                self.loans.entry(rank).or_default().buffered += cost;
                self.free_pool -= cost;
                self.next_rank = rank.0 + 1;
                return Some(PoolAction::Buffer(key));
            }
            if self.borrowers.contains(&rank) {
                return Some(PoolAction::Reclaim(rank));
            }
            (rank, sequence) = self.find_oldest_rts(rank.0 + 1).filter(|&entry| entry != first)?;
        }
    }

    pub(crate) fn add_buffering(&mut self, rank: Rank, send_id: u32, buffering: Buffering) {
        self.bufferings.insert((rank, send_id), buffering);
    }

    pub(crate) fn get_buffering(&mut self, rank: Rank, send_id: u32) -> Option<&mut Buffering> {
        self.bufferings.get_mut(&(rank, send_id))
    }

    pub(crate) fn remove_buffering(&mut self, rank: Rank, send_id: u32) -> Buffering {
        self.bufferings.remove(&(rank, send_id)).expect("a pending transfer has a buffering entry")
    }

    /// The oldest waiting RTS of the first sender that has one, from rank `start` on, wrapping
    /// around.
    fn find_oldest_rts(&self, start: u32) -> Option<(Rank, u64)> {
        let next = self.waiting_rts.range((Rank(start), 0)..).next();
        next.or_else(|| self.waiting_rts.first_key_value()).map(|(&entry, _)| entry)
    }

    fn get_headroom(&self, rank: Rank) -> usize {
        self.max_loan - self.loans.get(&rank).map_or(0, |loan| loan.credit + loan.buffered)
    }
}

/// Bounds the zero-copy sends that have not been received. They are this rank's memory, so no
/// frames are needed: a peer may exceed its share while the total is within the limit.
#[derive(Default)]
pub(crate) struct OwnedSendLimit {
    unexpected_limit: usize,
    fair_share: usize,
    peer_limit: usize,
    total_cost: usize,
    /// Blocked senders: the operation to complete, the receiver, and the buffer's length.
    waiters: Vec<(OpId, Rank, usize)>,
}

impl OwnedSendLimit {
    fn new(unexpected_limit: usize, rank_count: usize) -> Self {
        let (fair_share, peer_limit) =
            (unexpected_limit / rank_count, get_peer_limit(unexpected_limit, rank_count));
        Self { unexpected_limit, fair_share, peer_limit, total_cost: 0, waiters: Vec::new() }
    }

    /// Whether a peer may have `peer_cost` outstanding, the last buffer having `len` bytes.
    pub(crate) fn allows(&self, peer_cost: usize, len: usize) -> bool {
        peer_cost <= self.fair_share.max(get_message_cost(len))
            || (peer_cost <= self.peer_limit && self.total_cost <= self.unexpected_limit)
    }

    pub(crate) fn add_cost(&mut self, cost: usize) {
        self.total_cost += cost;
    }

    pub(crate) fn add_waiter(&mut self, id: OpId, rank: Rank, len: usize) {
        self.waiters.push((id, rank, len));
    }

    /// Returns the waiters that are now within the limit.
    pub(crate) fn remove_cost(
        &mut self,
        cost: usize,
        get_peer_cost: impl Fn(Rank) -> usize,
    ) -> Vec<OpId> {
        self.total_cost -= cost;
        let mut waiters = std::mem::take(&mut self.waiters);
        let allowed = waiters.extract_if(.., |entry| self.allows(get_peer_cost(entry.1), entry.2));
        let allowed = allowed.map(|entry| entry.0).collect();
        self.waiters = waiters;
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 64 << 20;
    /// A message of this length costs 64 KiB.
    const LEN: usize = (64 << 10) - ENVELOPE_COST;

    /// Adds RTS messages from `rank` until one is not buffered. Returns their count and the last
    /// action.
    fn buffer_until_full(flow: &mut FlowControl, rank: u32) -> (usize, Option<PoolAction>) {
        (0..)
            .find_map(|count| {
                flow.add_rts(Rank(rank), count as u64, rank, LEN);
                let action = flow.pop_action();
                (action != Some(PoolAction::Buffer(rank))).then_some((count, action))
            })
            .unwrap()
    }

    fn borrow_all(flow: &mut FlowControl, rank: u32) -> usize {
        std::iter::repeat_with(|| flow.grant_loan(Rank(rank), LEN))
            .take_while(|&entry| entry > 0)
            .sum()
    }

    #[test]
    fn credit_is_returned_in_batches_of_half_the_initial_credit() {
        let mut flow = FlowControl::new(LIMIT, 64);
        let (mut sender, mut receiver) = (flow.create_account(), flow.create_account());
        for _ in 0..4 {
            assert!(sender.covers(LEN));
            sender.consume(LEN);
        }
        assert!(!sender.covers(0), "an empty message also needs credit");
        assert_eq!([receiver.release_message(LEN), receiver.release_message(LEN)], [false, true]);
        sender.add(flow.collect_released(Rank(1), &mut receiver));
        assert_eq!(sender.take_unused(usize::MAX), 2 * get_message_cost(LEN));
    }

    #[test]
    fn only_one_loan_request_is_outstanding() {
        let mut account = FlowControl::new(LIMIT, 2).create_account();
        assert!(account.try_start_loan_request() && !account.try_start_loan_request());
        account.add(0);
        assert!(account.try_start_loan_request());
    }

    #[test]
    fn one_peer_can_use_half_of_the_limit_at_any_job_size() {
        for rank_count in [2, 4, 64, 256] {
            let mut flow = FlowControl::new(LIMIT, rank_count);
            let (count, action) = buffer_until_full(&mut flow, 1);
            assert_eq!(
                (flow.initial_credit + count * get_message_cost(LEN), action),
                (LIMIT / 2, None)
            );
        }
    }

    #[test]
    fn total_of_all_peers_stays_within_the_limit() {
        let mut flow = FlowControl::new(LIMIT, 64);
        let loan: usize = (0..64).map(|rank| flow.grant_loan(Rank(rank), LEN)).sum();
        let buffered: usize = (0..64).map(|rank| buffer_until_full(&mut flow, rank).0).sum();
        assert_eq!(64 * flow.initial_credit + loan + buffered * get_message_cost(LEN), LIMIT);
        assert_eq!(flow.grant_loan(Rank(0), 0), 0);
    }

    #[test]
    fn idle_loan_is_reclaimed_for_a_waiting_rts() {
        let mut flow = FlowControl::new(LIMIT, 64);
        let (mut sender, mut receiver) = (flow.create_account(), flow.create_account());
        let loan = borrow_all(&mut flow, 1);
        sender.add(loan);
        assert_eq!(buffer_until_full(&mut flow, 2).1, Some(PoolAction::Reclaim(Rank(1))));
        assert_eq!(flow.reclaim_loan(Rank(1)), loan);
        assert_eq!(flow.pop_action(), None);

        receiver.release(sender.take_unused(loan));
        assert_eq!(flow.collect_released(Rank(1), &mut receiver), 0);
        assert_eq!(flow.pop_action(), Some(PoolAction::Buffer(2)));
        assert_eq!(sender.available, flow.initial_credit as isize);
    }

    #[test]
    fn a_reclaimed_loan_is_repaid_before_credit_is_returned() {
        let mut flow = FlowControl::new(LIMIT, 64);
        let mut credit = flow.create_account();
        let loan = flow.grant_loan(Rank(1), 0);
        flow.reclaim_loan(Rank(1));
        assert_eq!(flow.collect_released(Rank(1), &mut credit), 0);
        assert!(credit.release(1), "each received message repays at once");
        credit.release(loan + 9);
        assert_eq!(flow.collect_released(Rank(1), &mut credit), 10);
        assert!(!credit.release(1));
        assert_eq!(flow.free_pool, LIMIT / 4 * 3);
    }

    #[test]
    fn a_peer_at_its_limit_does_not_block_others_and_resumes_after_a_receive() {
        let mut flow = FlowControl::new(LIMIT, 64);
        buffer_until_full(&mut flow, 1);
        flow.add_rts(Rank(0), 9000, 0, LEN);
        assert_eq!([flow.pop_action(), flow.pop_action()], [Some(PoolAction::Buffer(0)), None]);
        flow.release_buffered(Rank(1), LEN);
        assert_eq!([flow.pop_action(), flow.pop_action()], [Some(PoolAction::Buffer(1)), None]);
    }

    #[test]
    fn exited_peer_keeps_only_the_credit_of_its_unreceived_messages() {
        let mut flow = FlowControl::new(LIMIT, 64);
        borrow_all(&mut flow, 1);
        flow.close_loan(Rank(1), || 1000);
        assert_eq!(flow.free_pool, LIMIT / 4 * 3 - 1000);
    }

    #[test]
    fn owned_send_exceeds_its_share_only_below_the_total_limit() {
        let mut limit = OwnedSendLimit::new(LIMIT, 64);
        assert!(limit.allows(LIMIT / 2, 0) && !limit.allows(LIMIT / 2 + 1, 0));
        limit.add_cost(LIMIT + 2);
        assert!(limit.allows(LIMIT / 64, 0) && !limit.allows(LIMIT / 4, 0));
        limit.add_waiter(OpId(7), Rank(1), 0);
        assert_eq!(limit.remove_cost(1, |_| LIMIT / 4), []);
        assert_eq!(limit.remove_cost(1, |_| LIMIT / 4), [OpId(7)]);
    }
}
