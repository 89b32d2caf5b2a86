//! InfiniBand partition keys (pkeys). Two ports communicate if they have keys of the same
//! partition, and at least one of them is a full member.

use std::cmp::Reverse;

use crate::{Error, Result};

const FULL_MEMBER: u16 = 0x8000;
/// The only key of a RoCE port, at index 0.
pub(super) const DEFAULT_PKEY: Pkey = Pkey { index: 0, value: 0xffff };

/// An entry in a port's pkey table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pkey {
    pub(super) index: u16,
    pub(super) value: u16,
}

fn get_partition(value: u16) -> u16 {
    value & !FULL_MEMBER
}

/// Returns the valid entries of `table`; with `required`, only those of its partition. Each query
/// may be a firmware command, so it stops at the first empty entry after a full member.
pub(super) fn list_pkeys(
    table: impl Iterator<Item = Pkey>,
    required: Option<u16>,
    port_name: &str,
) -> Result<Vec<Pkey>> {
    let (mut usable, mut others) = (Vec::<Pkey>::new(), Vec::new());
    for pkey in table {
        match get_partition(pkey.value) {
            0 if usable.iter().any(|pkey| pkey.value & FULL_MEMBER != 0) => break,
            0 => {}
            partition if required.is_none_or(|value| get_partition(value) == partition) => {
                usable.push(pkey)
            }
            _ => others.push(pkey.value),
        }
    }
    match required {
        _ if !usable.is_empty() => Ok(usable),
        None => Ok(vec![DEFAULT_PKEY]),
        Some(value) => Err(Error::invalid_input(format_args!(
            "FARSIDE_VERBS_PKEY is {value:#06x}, but the pkeys of {port_name} are [{}]",
            format_pkeys(others)
        ))),
    }
}

pub(super) fn format_pkeys(values: impl IntoIterator<Item = u16>) -> String {
    values.into_iter().map(|value| format!("{value:#06x}")).collect::<Vec<_>>().join(",")
}

pub(super) fn parse_pkeys(text: &str) -> Option<Vec<u16>> {
    text.split(',').map(|value| u16::from_str_radix(value.strip_prefix("0x")?, 16).ok()).collect()
}

/// Selects the local key for a peer that has the keys `remote`: the first partition in which both
/// are full members, or else one is. It is symmetric, so both sides select the same partition.
pub(super) fn select_pkey(local: &[Pkey], remote: &[u16]) -> Option<Pkey> {
    let pairs = local.iter().enumerate().flat_map(|(local_position, pkey)| {
        let remote = remote.iter().enumerate();
        remote.map(move |(position, &value)| (*pkey, value, local_position + position))
    });
    let (pkey, ..) = pairs
        .filter(|(pkey, value, _)| {
            get_partition(pkey.value) == get_partition(*value)
                && (pkey.value | value) & FULL_MEMBER != 0
        })
        .max_by_key(|(pkey, value, position_sum)| {
            (pkey.value & value & FULL_MEMBER, Reverse((*position_sum, get_partition(*value))))
        })?;
    Some(pkey)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_table(values: &[u16], required: Option<u16>) -> Result<Vec<Pkey>> {
        let table = (0..).zip(values).map(|(index, &value)| Pkey { index, value });
        list_pkeys(table, required, "mlx5_0:1")
    }

    fn select_indices(first: &[u16], second: &[u16]) -> [Option<u16>; 2] {
        [(first, second), (second, first)].map(|(local, remote)| {
            Some(select_pkey(&list_table(local, None).unwrap(), remote)?.index)
        })
    }

    #[test]
    fn both_sides_select_a_common_partition_with_a_full_member() {
        assert_eq!(select_indices(&[0x7fff, 0x8001], &[0x7fff, 0x8001]), [Some(1), Some(1)]);
        assert_eq!(select_indices(&[0x8002, 0x8001], &[0x8001, 0x8002]), [Some(1), Some(0)]);
        assert_eq!(select_indices(&[0xffff, 0x8001], &[0x7fff, 0x8001]), [Some(1), Some(1)]);
        assert_eq!(select_indices(&[0x8002, 0xffff], &[0x7fff]), [Some(1), Some(0)]);
        assert_eq!(select_indices(&[0x7fff, 0x8002], &[0x7fff, 0x8001]), [None, None]);
    }

    #[test]
    fn setting_selects_a_partition_with_either_membership() {
        let table = [0xffff, 0, 0x8000, 0x8001];
        assert_eq!(list_table(&table, Some(1)).unwrap(), [Pkey { index: 3, value: 0x8001 }]);
        let error = list_table(&table, Some(0x8002)).unwrap_err().to_string();
        assert!(error.contains("0x8002") && error.contains("[0xffff,0x8001]"), "{error}");
    }
}
