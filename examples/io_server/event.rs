//! The synthetic output of a simulation.
//!
//! A client's part of an event is a checksum, the event's index, the client's rank, and then
//! values.

/// The number of events that the simulation produces.
pub const EVENT_COUNT: u64 = 1000;
/// The maximum length of a part, in words.
pub const MAX_PART_LEN: usize = 16 << 10;
const MIN_PART_LEN: usize = 1 << 10;

/// Whether `client` contributes to event `event_index`. Some clients skip some events, so each
/// descriptor carries the number of senders.
pub fn is_sender(client: usize, event_index: u64) -> bool {
    client % 2 == 1 || event_index % 4 != 3
}

/// Replaces `part` with `client`'s part of event `event_index`.
pub fn compute_part(part: &mut Vec<u64>, client: usize, event_index: u64) {
    let seed = (event_index << 16 | client as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let len = MIN_PART_LEN + (seed >> 32) as usize % (MAX_PART_LEN - MIN_PART_LEN);
    part.clear();
    part.extend([0, event_index, client as u64]);
    part.extend((3..len as u64).map(|index| seed.wrapping_mul(index).rotate_left(23)));
    part[0] = compute_checksum(part[1..].iter().copied());
}

/// Whether `words` are `client`'s complete and uncorrupted part of event `event_index`.
pub fn is_intact(mut words: impl Iterator<Item = u64>, client: usize, event_index: u64) -> bool {
    let header = [event_index, client as u64];
    let sum = words.next();
    words.by_ref().take(2).eq(header)
        && sum == Some(compute_checksum(header.into_iter().chain(words)))
}

/// Fletcher's checksum, which also detects fragments that are out of order.
fn compute_checksum(words: impl Iterator<Item = u64>) -> u64 {
    let add = |(low, high): (u64, u64), word| (low.wrapping_add(word), high.wrapping_add(low));
    let (low, high) = words.fold((0, 0), add);
    low ^ high.rotate_left(32)
}
