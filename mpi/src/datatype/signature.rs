//! Type signatures: the sequence of basic elements in a datatype, without their displacements.

use std::sync::Arc;

use super::predefined::BasicType;
use super::type_map::create_overflow_error;
use super::{Part, Type};
use crate::abi::*;

/// A length of packed data, in both units.
#[derive(Clone, Copy, Default)]
struct Length {
    elements: usize,
    bytes: usize,
}

pub(super) struct Signature {
    length: Length,
    /// The type of all elements, if they have only one.
    basic: Option<BasicType>,
    /// Otherwise the non-empty types that it consists of, each with its repetition count.
    members: Vec<(usize, Arc<Type>)>,
}

impl Length {
    /// A pair counts as two elements.
    fn of_basic(BasicType { fields: [value_len, index_len], .. }: BasicType) -> Self {
        Self { elements: 1 + usize::from(index_len > 0), bytes: value_len + index_len }
    }

    /// Saturates, so that an overflow exceeds every valid size.
    fn add_multiple(&mut self, count: usize, length: Self) {
        self.elements = self.elements.saturating_add(count.saturating_mul(length.elements));
        self.bytes = self.bytes.saturating_add(count.saturating_mul(length.bytes));
    }
}

impl Signature {
    pub(super) fn from_basic(basic: BasicType) -> Self {
        Self { length: Length::of_basic(basic), basic: Some(basic), members: Vec::new() }
    }

    /// Counts saturate. The type map of the same `parts` then reports the overflow.
    pub(super) fn from_parts(parts: &[Part]) -> Self {
        let nonempty = parts.iter().filter(|part| part.count > 0 && part.datatype.size > 0);
        // An empty type has the element type of its first part.
        let first = nonempty.clone().next().or(parts.first());
        let basic = first.and_then(|part| part.datatype.signature.basic).filter(|&basic| {
            nonempty.clone().all(|part| part.datatype.signature.basic == Some(basic))
        });
        let mut signature = Self { length: Length::default(), basic, members: Vec::new() };
        for &Part { count, datatype, .. } in nonempty {
            signature.length.add_multiple(count, datatype.signature.length);
            match signature.members.last_mut() {
                _ if basic.is_some() => {}
                Some((last_count, last)) if Arc::ptr_eq(last, datatype) => {
                    *last_count = last_count.saturating_add(count)
                }
                _ => signature.members.push((count, Arc::clone(datatype))),
            }
        }
        signature
    }

    #[inline]
    pub(super) fn basic(&self) -> Option<BasicType> {
        self.basic
    }

    pub(super) fn take_members(&mut self) -> impl Iterator<Item = Arc<Type>> {
        self.members.drain(..).map(|(_, datatype)| datatype)
    }

    /// Returns the longest prefix of whole elements, in an array of this signature, whose `measure`
    /// is at most `limit`. It descends one path of the tree, without recursion.
    fn measure_prefix(&self, mut limit: usize, measure: fn(Length) -> usize) -> Length {
        let mut prefix = Length::default();
        // Returns whether all `max_count` repetitions fit.
        let mut take_repetitions = |max_count: usize, length: Length| {
            let count = limit.checked_div(measure(length)).unwrap_or(0).min(max_count);
            limit -= count * measure(length);
            prefix.add_multiple(count, length);
            count == max_count
        };
        take_repetitions(usize::MAX, self.length);
        let mut current = Some(self);
        while let Some(signature) = current {
            if let Some(basic) = signature.basic.filter(|_| signature.length.bytes > 0) {
                take_repetitions(usize::MAX, Length::of_basic(basic));
                // The value of a pair, without its index.
                take_repetitions(1, Length { elements: 1, bytes: basic.fields[0] });
            }
            let mut members =
                signature.members.iter().map(|(count, member)| (*count, &member.signature));
            let partial = members.find(|&(count, member)| !take_repetitions(count, member.length));
            current = partial.map(|(_, member)| member);
        }
        prefix
    }
}

impl Type {
    /// Returns the number of basic elements in `bytes` packed bytes, or `None` if they end inside
    /// one.
    pub(crate) fn count_elements(&self, bytes: usize) -> Option<usize> {
        let prefix = self.signature.measure_prefix(bytes, |length| length.bytes);
        (prefix.bytes == bytes).then_some(prefix.elements)
    }

    /// Returns the packed length of the first `elements` basic elements.
    pub(crate) fn measure_elements(&self, elements: usize) -> Result<usize> {
        let bytes = self.signature.measure_prefix(elements, |length| length.elements).bytes;
        isize::try_from(bytes).map(|_| bytes).map_err(|_| {
            create_overflow_error(format_args!("the size of {elements} basic elements"))
        })
    }
}
