//! The predefined datatypes, on Linux with 64-bit pointers.

use std::sync::{Arc, LazyLock};

use farside::ScalarKind::{self, *};

use super::signature::Signature;
use super::{Type, TypeMap};
use crate::abi::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BasicType {
    pub(crate) handle: Datatype,
    /// `None` if the type supports only `MPI_REPLACE` and `MPI_NO_OP`.
    pub(crate) kind: Option<ScalarKind>,
    /// The length of the value, and of the index of a pair or else zero.
    pub(super) fields: [usize; 2],
    alignment: usize,
}

const SCALAR_TYPES: [(ScalarKind, &[Datatype]); 16] = [
    (if Char::MIN != 0 { I8 } else { U8 }, &[CHAR]),
    // Linux gives `wchar_t` the sign of `char`, on x86-64 and on aarch64.
    (if Char::MIN != 0 { I32 } else { U32 }, &[WCHAR]),
    (I8, &[SIGNED_CHAR, INT8_T, INTEGER1, LOGICAL1, CHARACTER]),
    (U8, &[UNSIGNED_CHAR, UINT8_T, BYTE, PACKED, C_BOOL, CXX_BOOL]),
    (I16, &[SHORT, INT16_T, INTEGER2, LOGICAL2]),
    (U16, &[UNSIGNED_SHORT, UINT16_T]),
    (I32, &[INT, INT32_T, INTEGER, INTEGER4, LOGICAL, LOGICAL4]),
    (U32, &[UNSIGNED, UINT32_T]),
    (I64, &[LONG, LONG_LONG, INT64_T, AINT, COUNT, OFFSET, INTEGER8, LOGICAL8]),
    (U64, &[UNSIGNED_LONG, UNSIGNED_LONG_LONG, UINT64_T]),
    (F32, &[FLOAT, REAL, REAL4]),
    (F64, &[DOUBLE, DOUBLE_PRECISION, REAL8]),
    (LongDouble, &[LONG_DOUBLE]),
    (ComplexF32, &[C_FLOAT_COMPLEX, CXX_FLOAT_COMPLEX, COMPLEX, COMPLEX8]),
    (ComplexF64, &[C_DOUBLE_COMPLEX, CXX_DOUBLE_COMPLEX, DOUBLE_COMPLEX, COMPLEX16]),
    (ComplexLongDouble, &[C_LONG_DOUBLE_COMPLEX, CXX_LONG_DOUBLE_COMPLEX]),
];

/// Each pair type, with its scalar kind and the types of its value and index.
pub(super) const PAIR_TYPES: [(Datatype, Option<ScalarKind>, Datatype, Datatype); 9] = [
    (SHORT_INT, Some(IndexedI16), SHORT, INT),
    (_2INT, Some(IndexedI32), INT, INT),
    (LONG_INT, Some(IndexedI64), LONG, INT),
    (FLOAT_INT, Some(IndexedF32), FLOAT, INT),
    (DOUBLE_INT, Some(IndexedF64), DOUBLE, INT),
    (LONG_DOUBLE_INT, Some(IndexedLongDouble), LONG_DOUBLE, INT),
    (_2INTEGER, Some(IndexedI32), INTEGER, INTEGER),
    (_2REAL, None, REAL, REAL),
    (_2DOUBLE_PRECISION, None, DOUBLE_PRECISION, DOUBLE_PRECISION),
];

/// Fortran types that have no arithmetic, with their sizes.
const OPAQUE_TYPES: [(Datatype, usize); 6] =
    [(REAL2, 2), (COMPLEX4, 4), (INTEGER16, 16), (LOGICAL16, 16), (REAL16, 16), (COMPLEX32, 32)];

static PREDEFINED_TYPES: LazyLock<[Option<Arc<Type>>; 256]> = LazyLock::new(|| {
    std::array::from_fn(|index| {
        BasicType::from_handle(Datatype(DATATYPE_NULL.0 + index))
            .map(|basic| Arc::new(Type::new_predefined(basic)))
    })
});

/// The kind and size of each scalar type, indexed like `PREDEFINED_TYPES`.
static SCALAR_KINDS: [Option<(ScalarKind, u8)>; 256] = {
    let (mut kinds, mut row) = ([None; 256], 0);
    while row < SCALAR_TYPES.len() {
        let ((kind, handles), mut index) = (SCALAR_TYPES[row], 0);
        while index < handles.len() {
            kinds[handles[index].0 - DATATYPE_NULL.0] = Some((kind, kind.width() as u8));
            index += 1;
        }
        row += 1;
    }
    kinds
};

impl Datatype {
    /// The kind and size of a predefined scalar type.
    #[inline]
    pub(crate) fn get_scalar(self) -> Option<(ScalarKind, usize)> {
        SCALAR_KINDS
            .get(self.0.wrapping_sub(DATATYPE_NULL.0))?
            .map(|(kind, size)| (kind, size.into()))
    }
}

#[inline]
pub(super) fn get_predefined(handle: Datatype) -> Option<&'static Arc<Type>> {
    PREDEFINED_TYPES.get(handle.0.wrapping_sub(DATATYPE_NULL.0))?.as_ref()
}

impl BasicType {
    fn from_handle(handle: Datatype) -> Option<Self> {
        if let Some(&(_, kind, value, index)) = PAIR_TYPES.iter().find(|pair| pair.0 == handle) {
            let (value, index) = (Self::from_handle(value)?, Self::from_handle(index)?);
            return Some(Self {
                handle,
                kind,
                fields: [value.fields[0], index.fields[0]],
                alignment: value.alignment.max(index.alignment),
            });
        }
        let kind = handle.get_scalar().map(|entry| entry.0);
        let size = kind
            .map(ScalarKind::width)
            .or_else(|| Some(OPAQUE_TYPES.iter().find(|entry| entry.0 == handle)?.1))?;
        let parts =
            if matches!(kind, Some(ComplexF32 | ComplexF64 | ComplexLongDouble)) { 2 } else { 1 };
        Some(Self { handle, kind, fields: [size, 0], alignment: (size / parts).min(16) })
    }

    /// With `is_gapless`, a gap between its fields counts as data.
    fn create_type_map(self, is_gapless: bool) -> Result<TypeMap> {
        let [value, index] = self.fields;
        let second = value.next_multiple_of(index.max(1));
        TypeMap::from_fields(
            &[(0, if is_gapless { second } else { value }), (second, index)],
            self.alignment,
        )
    }
}

impl Type {
    fn new_predefined(basic: BasicType) -> Self {
        let name = find_constant_name(ADDRESSES, "MPI_Datatype", basic.handle.0)
            .expect("a predefined handle is in `ADDRESSES`");
        let mut datatype =
            Self::new(Signature::from_basic(basic), |is_gapless| basic.create_type_map(is_gapless))
                .expect("a predefined type does not overflow");
        datatype.metadata = crate::object::ObjectMetadata::with_name(&format!(
            "MPI_{}",
            name.trim_start_matches('_')
        ));
        datatype.is_committed = true.into();
        datatype
    }
}
