//! Messages that take part in matching before their data is available: an RTS that is being
//! buffered, or the message of a dropped receive. Their body is `MessageBody::InFlight`.
//!
//! | [`Location`] | Where the envelope is | When the data becomes available |
//! |---|---|---|
//! | `Queued` | In the unexpected queue | It replaces the body there |
//! | `Reserved` | Here, with the receive that matched it | That receive gets it |
//! | `MatchedProbe` | In the slot of the matched probe that took it | It replaces the body there |
//! | None | Discarded | It is dropped |

use rustc_hash::FxHashMap;

use crate::engine::result::OpId;
use crate::matching::Envelope;
use crate::matching::message::UnexpectedMessage;

pub(crate) enum Location {
    Queued { key: u32 },
    Reserved(OpId, Envelope, UnexpectedMessage),
    MatchedProbe { key: usize },
}

#[derive(Default)]
pub(crate) struct InFlightMessages {
    /// By arrival sequence.
    locations: FxHashMap<u64, Location>,
    /// The arrival sequence of the message that each `ReservedRecv` has reserved.
    reservations: FxHashMap<OpId, u64>,
}

impl InFlightMessages {
    pub(crate) fn insert(&mut self, arrival_sequence: u64, location: Location) {
        if let Location::Reserved(id, ..) = location {
            self.reservations.insert(id, arrival_sequence);
        }
        self.locations.insert(arrival_sequence, location);
    }

    pub(crate) fn get(&self, arrival_sequence: u64) -> Option<&Location> {
        self.locations.get(&arrival_sequence)
    }

    pub(crate) fn remove(&mut self, arrival_sequence: u64) -> Option<Location> {
        let location = self.locations.remove(&arrival_sequence)?;
        if let Location::Reserved(id, ..) = location {
            self.reservations.remove(&id);
        }
        Some(location)
    }

    /// Removes the message that receive `id` has reserved, if there is one.
    pub(crate) fn remove_reservation(&mut self, id: OpId) -> Option<(Envelope, UnexpectedMessage)> {
        match self.remove(*self.reservations.get(&id)?)? {
            Location::Reserved(_, envelope, message) => Some((envelope, message)),
            _ => unreachable!("only a reserved message has a reservation"),
        }
    }
}
