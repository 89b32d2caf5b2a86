//! Context ids, which keep the messages of different communicators and traffic classes apart.
//!
//! | Bits of a context | Meaning |
//! |---|---|
//! | 0 and 1 | The [`TrafficClass`] |
//! | 2 | Set for the internal communicator of an RMA window |
//! | 3 and above | The communicator's id, which is 0 for the world |

pub(crate) mod communicators;
pub(crate) mod table;

const CLASS_MASK: u64 = 3;
const RMA_BIT: u64 = 4;
const ID_SHIFT: u32 = 3;

/// The purpose of a message. Messages of different classes never match each other's receives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TrafficClass {
    PointToPoint = 0,
    Collective = 1,
    /// The creation of a communicator by only its own ranks, as in `MPI_Comm_create_group`.
    GroupCreation = 2,
    /// The agreement of a shrink, which continues after ranks have failed.
    Recovery = 3,
}

/// Returns the point-to-point context of communicator `id`.
pub(crate) fn from_communicator_id(id: u64) -> u64 {
    id << ID_SHIFT
}

#[inline]
pub(crate) fn get_communicator_id(context: u64) -> u64 {
    context >> ID_SHIFT
}

/// Returns the context of `class` on the communicator of `context`.
#[inline]
pub(crate) const fn with_class(context: u64, class: TrafficClass) -> u64 {
    context & !CLASS_MASK | class as u64
}

#[inline]
pub(crate) fn get_class(context: u64) -> TrafficClass {
    match context & CLASS_MASK {
        0 => TrafficClass::PointToPoint,
        1 => TrafficClass::Collective,
        2 => TrafficClass::GroupCreation,
        _ => TrafficClass::Recovery,
    }
}

/// Returns the counterpart of `context` on the internal communicator of an RMA window.
pub(crate) fn to_rma_context(context: u64) -> u64 {
    context | RMA_BIT
}

pub(crate) fn is_rma_context(context: u64) -> bool {
    context & RMA_BIT != 0
}

/// Returns every context of communicator `id`.
fn list_contexts(id: u64) -> impl Iterator<Item = u64> {
    (0..1 << ID_SHIFT).map(move |low_bits| from_communicator_id(id) | low_bits)
}

#[cfg(test)]
mod tests {
    use super::TrafficClass::*;
    use super::*;

    #[test]
    fn id_class_and_rma_bit_are_independent() {
        let mut contexts = Vec::new();
        for (base, is_rma) in
            [(from_communicator_id(5), false), (to_rma_context(from_communicator_id(5)), true)]
        {
            for class in [PointToPoint, Collective, GroupCreation, Recovery] {
                let context = with_class(with_class(base, Recovery), class);
                let fields = (get_communicator_id(context), get_class(context));
                assert_eq!((fields, is_rma_context(context)), ((5, class), is_rma));
                contexts.push(context);
            }
        }
        assert!(list_contexts(5).eq(contexts));
    }
}
