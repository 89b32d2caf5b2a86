//! Datatypes: a [`farside::Layout`] with MPI's bounds and type signature. Each shares those of the
//! types that it is made of, so it costs no more than its constructor's arguments.

pub(crate) mod constructors;
pub(crate) mod packing;
mod predefined;
pub(crate) mod queries;
mod signature;
mod type_map;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use constructors::TypeContents;
use farside::{ScalarKind, Segments, Span};
use signature::Signature;
use type_map::Series;
pub(crate) use type_map::TypeMap;

use crate::abi::*;
use crate::object::{HasMetadata, ObjectMetadata};

pub(crate) struct Type {
    type_map: TypeMap,
    /// For types built from `MPI_SHORT_INT`: a type map that counts the gap in each pair as data.
    gapless_type_map: Option<Box<TypeMap>>,
    signature: Signature,
    contents: Option<TypeContents>,
    is_committed: AtomicBool,
    metadata: ObjectMetadata,
}

/// `count` copies of `datatype`. `displacement` and `stride` are in bytes.
#[derive(Clone, Copy)]
struct Part<'a> {
    displacement: isize,
    count: usize,
    stride: isize,
    datatype: &'a Arc<Type>,
}

handle!(Datatype: Type, DATATYPE_NULL, ERR_TYPE, |handle| predefined::get_predefined(handle));

impl HasMetadata for Datatype {
    fn metadata<'call>(self) -> Result<&'call ObjectMetadata> {
        Ok(&self.get()?.metadata)
    }
}

impl Datatype {
    #[inline]
    pub(crate) fn get_committed<'call>(self) -> Result<&'call Type> {
        Some(self.get()?)
            .filter(|datatype| datatype.is_committed.load(Ordering::Relaxed))
            .ok_or_else(|| {
                mpi_error(ERR_TYPE, "the datatype is not committed; call MPI_Type_commit first")
            })
    }

    /// The fast path of [`locate`](Self::locate), for predefined scalar types. The result stays in
    /// registers; returning `Segments` on the stack would double the cost of a small call.
    #[inline(always)]
    pub(crate) fn try_locate(self, address: usize, count: impl Number) -> Option<Span> {
        let len = self.get_scalar()?.1 * u32::try_from(count.to_i64()).ok()? as usize;
        match address {
            BOTTOM | IN_PLACE => (len == 0).then_some(Span::EMPTY),
            _ => Some(Span::new(std::ptr::with_exposed_provenance_mut(address), len)),
        }
    }

    /// Like [`try_locate`](Self::try_locate), but returns `None` for an empty buffer.
    #[inline(always)]
    pub(crate) fn try_locate_nonempty(self, address: usize, count: impl Number) -> Option<Span> {
        if count.to_i64() > 0 && address > IN_PLACE {
            self.try_locate(address, count)
        } else {
            None
        }
    }

    /// The bytes of `count` elements in a buffer at `address`.
    #[inline]
    pub(crate) fn locate(self, address: usize, count: impl Number) -> Result<Segments> {
        match count.to_usize(ERR_COUNT)? {
            0 => Ok(Span::EMPTY.into()),
            count => self.get_committed()?.locate(address, count),
        }
    }
}

impl Deref for Type {
    type Target = TypeMap;

    #[inline]
    fn deref(&self) -> &TypeMap {
        &self.type_map
    }
}

impl<'a> Part<'a> {
    /// Consecutive copies, one extent apart.
    fn block(displacement: isize, count: usize, datatype: &'a Arc<Type>) -> Self {
        Self { displacement, count, stride: datatype.extent, datatype }
    }
}

impl Type {
    /// `create_type_map(true)` returns the gapless type map, and is called only if that differs.
    fn new(
        signature: Signature,
        create_type_map: impl Fn(bool) -> Result<TypeMap>,
    ) -> Result<Self> {
        let kind = signature.basic().and_then(|basic| basic.kind);
        let has_gap = kind == Some(ScalarKind::IndexedI16);
        Ok(Self {
            type_map: create_type_map(false)?,
            gapless_type_map: has_gap.then(|| create_type_map(true).map(Box::new)).transpose()?,
            signature,
            contents: None,
            is_committed: false.into(),
            metadata: ObjectMetadata::default(),
        })
    }

    /// Concatenates `parts`. `adjust_bounds` may then change the lower bound and the extent.
    fn from_parts_with(
        parts: &[Part],
        adjust_bounds: impl Fn(TypeMap) -> Result<TypeMap>,
    ) -> Result<Self> {
        Self::new(Signature::from_parts(parts), |is_gapless| {
            let series = parts.iter().map(|&Part { displacement, count, stride, datatype }| {
                let element = datatype.select_type_map(is_gapless);
                Series { displacement, count, stride, element }
            });
            adjust_bounds(TypeMap::from_series(series)?)
        })
    }

    fn from_parts(parts: &[Part]) -> Result<Self> {
        Self::from_parts_with(parts, Ok)
    }

    #[inline]
    fn select_type_map(&self, is_gapless: bool) -> &TypeMap {
        self.gapless_type_map.as_deref().filter(|_| is_gapless).unwrap_or(&self.type_map)
    }

    /// The scalar kind and the gapless type map, on which predefined operations work.
    #[inline]
    pub(crate) fn get_reduction_view(&self) -> Result<(Option<ScalarKind>, &TypeMap)> {
        let basic = self.signature.basic();
        let basic = basic.ok_or_else(|| {
            mpi_error(ERR_TYPE, "a predefined operation needs a datatype with only one basic type")
        })?;
        Ok((basic.kind, self.select_type_map(true)))
    }

    /// Releases the types that it refers to, and appends those with no other owner to `orphans`.
    fn release_children(&mut self, orphans: &mut Vec<Self>) {
        let arguments = self.contents.take().into_iter().flat_map(|contents| contents.types);
        orphans.extend(self.signature.take_members().chain(arguments).filter_map(Arc::into_inner));
    }
}

/// Iterative, because the nesting depth has no limit.
impl Drop for Type {
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.release_children(&mut orphans);
        while let Some(mut orphan) = orphans.pop() {
            orphan.release_children(&mut orphans);
        }
    }
}
