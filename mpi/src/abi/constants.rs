//! The values that the standard ABI fixes.

use super::*;

macro_rules! constants {
    (
        $(numbers $group:literal { $($number:ident = $value:expr,)* })*
        $(handles $type:ident { $($handle:ident = $bits:expr,)* })*
        $(pointers $c:literal { $($pointer:ident = $address:expr,)* })*
    ) => {
        $($(pub(crate) const $number: Int = $value;)*)*
        $($(pub(crate) const $handle: $type = $type($bits);)*)*
        $($(pub(crate) const $pointer: usize = $address;)*)*

        /// The integer constants, by group.
        pub(crate) const NUMBERS: &[(&str, &[(&str, Int)])] = &[$(($group, &[$((stringify!($number), $number)),*])),*];
        /// The handle and pointer constants, by C type.
        pub(crate) const ADDRESSES: &[(&str, &[(&str, usize)])] = &[
            $((concat!("MPI_", stringify!($type)), &[$((stringify!($handle), $handle.0)),*]),)*
            $(($c, &[$((stringify!($pointer), $pointer)),*]),)*
        ];
    };
}

/// The name, without `MPI_`, of the constant `value` in `group` of `table`.
pub(crate) fn find_constant_name<T: PartialEq>(
    table: &[(&str, &'static [(&str, T)])],
    group: &str,
    value: T,
) -> Option<&'static str> {
    table
        .iter()
        .find(|entry| entry.0 == group)?
        .1
        .iter()
        .find(|entry| entry.1 == value)
        .map(|entry| entry.0)
}

constants! {
    numbers "Versions and sizes" {
        VERSION = 5, SUBVERSION = 0, ABI_VERSION = 1, ABI_SUBVERSION = 0,
        MAX_DATAREP_STRING = 128, MAX_ERROR_STRING = 512, MAX_INFO_KEY = 256,
        MAX_INFO_VAL = 1024, MAX_LIBRARY_VERSION_STRING = 8192, MAX_OBJECT_NAME = 128,
        MAX_PORT_NAME = 1024, MAX_PROCESSOR_NAME = 256, MAX_STRINGTAG_LEN = 1024,
        MAX_PSET_NAME_LEN = 1024, BSEND_OVERHEAD = 512,
    }
    numbers "Errors" {
        SUCCESS = 0, ERR_BUFFER = 1, ERR_COUNT = 2, ERR_TYPE = 3, ERR_TAG = 4, ERR_COMM = 5,
        ERR_RANK = 6, ERR_REQUEST = 7, ERR_ROOT = 8, ERR_GROUP = 9, ERR_OP = 10,
        ERR_TOPOLOGY = 11, ERR_DIMS = 12, ERR_ARG = 13, ERR_UNKNOWN = 14, ERR_TRUNCATE = 15,
        ERR_OTHER = 16, ERR_INTERN = 17, ERR_PENDING = 18, ERR_IN_STATUS = 19,
        ERR_ACCESS = 20, ERR_AMODE = 21, ERR_ASSERT = 22, ERR_BAD_FILE = 23, ERR_BASE = 24,
        ERR_CONVERSION = 25, ERR_DISP = 26, ERR_DUP_DATAREP = 27, ERR_FILE_EXISTS = 28,
        ERR_FILE_IN_USE = 29, ERR_FILE = 30, ERR_INFO_KEY = 31, ERR_INFO_NOKEY = 32,
        ERR_INFO_VALUE = 33, ERR_INFO = 34, ERR_IO = 35, ERR_KEYVAL = 36, ERR_LOCKTYPE = 37,
        ERR_NAME = 38, ERR_NO_MEM = 39, ERR_NOT_SAME = 40, ERR_NO_SPACE = 41,
        ERR_NO_SUCH_FILE = 42, ERR_PORT = 43, ERR_QUOTA = 44, ERR_READ_ONLY = 45,
        ERR_RMA_ATTACH = 46, ERR_RMA_CONFLICT = 47, ERR_RMA_RANGE = 48, ERR_RMA_SHARED = 49,
        ERR_RMA_SYNC = 50, ERR_SERVICE = 51, ERR_SIZE = 52, ERR_SPAWN = 53,
        ERR_UNSUPPORTED_DATAREP = 54, ERR_UNSUPPORTED_OPERATION = 55, ERR_WIN = 56,
        ERR_RMA_FLAVOR = 57, ERR_PROC_ABORTED = 58, ERR_VALUE_TOO_LARGE = 59,
        ERR_SESSION = 60, ERR_ERRHANDLER = 61, ERR_ABI = 62, T_ERR_CANNOT_INIT = 1001,
        T_ERR_NOT_ACCESSIBLE = 1002, T_ERR_NOT_INITIALIZED = 1003,
        T_ERR_NOT_SUPPORTED = 1004, T_ERR_MEMORY = 1005, T_ERR_INVALID = 1006,
        T_ERR_INVALID_INDEX = 1007, T_ERR_INVALID_ITEM = 1008, T_ERR_INVALID_SESSION = 1009,
        T_ERR_INVALID_HANDLE = 1010, T_ERR_INVALID_NAME = 1011, T_ERR_OUT_OF_HANDLES = 1012,
        T_ERR_OUT_OF_SESSIONS = 1013, T_ERR_CVAR_SET_NOT_NOW = 1014,
        T_ERR_CVAR_SET_NEVER = 1015, T_ERR_PVAR_NO_WRITE = 1016,
        T_ERR_PVAR_NO_STARTSTOP = 1017, T_ERR_PVAR_NO_ATOMIC = 1018, ERR_LASTCODE = 16383,
    }
    numbers "Ranks, tags and threads" {
        ANY_SOURCE = -1, ANY_TAG = -2, PROC_NULL = -3, ROOT = -4, UNDEFINED = -32766,
        THREAD_SINGLE = 0, THREAD_FUNNELED = 1024, THREAD_SERIALIZED = 2048,
        THREAD_MULTIPLE = 4096,
    }
    numbers "Datatypes" {
        ORDER_C = 12, ORDER_FORTRAN = 15, DISTRIBUTE_NONE = 16, DISTRIBUTE_BLOCK = 17,
        DISTRIBUTE_CYCLIC = 18, DISTRIBUTE_DFLT_DARG = 19, COMBINER_NAMED = 101,
        COMBINER_DUP = 102, COMBINER_CONTIGUOUS = 103, COMBINER_VECTOR = 104,
        COMBINER_HVECTOR = 105, COMBINER_INDEXED = 106, COMBINER_HINDEXED = 107,
        COMBINER_INDEXED_BLOCK = 108, COMBINER_HINDEXED_BLOCK = 109, COMBINER_STRUCT = 110,
        COMBINER_SUBARRAY = 111, COMBINER_DARRAY = 112, COMBINER_F90_REAL = 113,
        COMBINER_F90_COMPLEX = 114, COMBINER_F90_INTEGER = 115, COMBINER_RESIZED = 116,
        COMBINER_VALUE_INDEX = 117, TYPECLASS_INTEGER = 192, TYPECLASS_REAL = 193,
        TYPECLASS_COMPLEX = 194,
    }
    numbers "Windows and files" {
        MODE_APPEND = 1, MODE_CREATE = 2, MODE_DELETE_ON_CLOSE = 4, MODE_EXCL = 8,
        MODE_RDONLY = 16, MODE_RDWR = 32, MODE_SEQUENTIAL = 64, MODE_UNIQUE_OPEN = 128,
        MODE_WRONLY = 256, MODE_NOCHECK = 1024, MODE_NOPRECEDE = 2048, MODE_NOPUT = 4096,
        MODE_NOSTORE = 8192, MODE_NOSUCCEED = 16384, LOCK_EXCLUSIVE = 301,
        LOCK_SHARED = 302, WIN_FLAVOR_CREATE = 311, WIN_FLAVOR_ALLOCATE = 312,
        WIN_FLAVOR_DYNAMIC = 313, WIN_FLAVOR_SHARED = 314, WIN_UNIFIED = 321,
        WIN_SEPARATE = 322, SEEK_CUR = 401, SEEK_END = 402, SEEK_SET = 403, WIN_BASE = 601,
        WIN_DISP_UNIT = 602, WIN_SIZE = 603, WIN_CREATE_FLAVOR = 604, WIN_MODEL = 605,
    }
    numbers "MPI_T_cb_safety" {
        T_CB_REQUIRE_NONE = 0, T_CB_REQUIRE_MPI_RESTRICTED = 3,
        T_CB_REQUIRE_THREAD_SAFE = 15, T_CB_REQUIRE_ASYNC_SIGNAL_SAFE = 63,
    }
    numbers "MPI_T_source_order" {
        T_SOURCE_ORDERED = 1, T_SOURCE_UNORDERED = 2,
    }
    numbers "Tools" {
        T_VERBOSITY_USER_BASIC = 9, T_VERBOSITY_USER_DETAIL = 10, T_VERBOSITY_USER_ALL = 12,
        T_VERBOSITY_TUNER_BASIC = 17, T_VERBOSITY_TUNER_DETAIL = 18,
        T_VERBOSITY_TUNER_ALL = 20, T_VERBOSITY_MPIDEV_BASIC = 33,
        T_VERBOSITY_MPIDEV_DETAIL = 34, T_VERBOSITY_MPIDEV_ALL = 36, T_BIND_NO_OBJECT = 1,
        T_BIND_MPI_COMM = 2, T_BIND_MPI_DATATYPE = 3, T_BIND_MPI_ERRHANDLER = 4,
        T_BIND_MPI_FILE = 5, T_BIND_MPI_GROUP = 6, T_BIND_MPI_OP = 7,
        T_BIND_MPI_REQUEST = 8, T_BIND_MPI_WIN = 9, T_BIND_MPI_MESSAGE = 10,
        T_BIND_MPI_INFO = 11, T_BIND_MPI_SESSION = 12, T_SCOPE_CONSTANT = 1,
        T_SCOPE_READONLY = 2, T_SCOPE_LOCAL = 3, T_SCOPE_GROUP = 4, T_SCOPE_GROUP_EQ = 5,
        T_SCOPE_ALL = 6, T_SCOPE_ALL_EQ = 7, T_PVAR_CLASS_STATE = 1, T_PVAR_CLASS_LEVEL = 2,
        T_PVAR_CLASS_SIZE = 3, T_PVAR_CLASS_PERCENTAGE = 4, T_PVAR_CLASS_HIGHWATERMARK = 5,
        T_PVAR_CLASS_LOWWATERMARK = 6, T_PVAR_CLASS_COUNTER = 7, T_PVAR_CLASS_AGGREGATE = 8,
        T_PVAR_CLASS_TIMER = 9, T_PVAR_CLASS_GENERIC = 10,
    }
    numbers "Fortran statuses" {
        F_STATUS_SIZE = 8, F_SOURCE = 0, F_TAG = 1, F_ERROR = 2,
    }
    numbers "Communicators and their attributes" {
        IDENT = 201, CONGRUENT = 202, SIMILAR = 203, UNEQUAL = 204, CART = 211, GRAPH = 212,
        DIST_GRAPH = 213, COMM_TYPE_SHARED = 221, COMM_TYPE_HW_UNGUIDED = 222,
        COMM_TYPE_HW_GUIDED = 223, COMM_TYPE_RESOURCE_GUIDED = 224, KEYVAL_INVALID = 0,
        TAG_UB = 501, IO = 502, HOST = 503, WTIME_IS_GLOBAL = 504, APPNUM = 505,
        LASTUSEDCODE = 506, UNIVERSE_SIZE = 507,
    }
    handles Op {
        OP_NULL = 0x20, SUM = 0x21, MIN = 0x22, MAX = 0x23, PROD = 0x24, BAND = 0x28,
        BOR = 0x29, BXOR = 0x2a, LAND = 0x30, LOR = 0x31, LXOR = 0x32, MINLOC = 0x38,
        MAXLOC = 0x39, REPLACE = 0x3c, NO_OP = 0x3d,
    }
    handles Comm {
        COMM_NULL = 0x100, COMM_WORLD = 0x101, COMM_SELF = 0x102,
    }
    handles Group {
        GROUP_NULL = 0x108, GROUP_EMPTY = 0x109,
    }
    handles Win {
        WIN_NULL = 0x110,
    }
    handles File {
        FILE_NULL = 0x118,
    }
    handles Session {
        SESSION_NULL = 0x120,
    }
    handles Message {
        MESSAGE_NULL = 0x128, MESSAGE_NO_PROC = 0x129,
    }
    handles Info {
        INFO_NULL = 0x130, INFO_ENV = 0x131,
    }
    handles Errhandler {
        ERRHANDLER_NULL = 0x140, ERRORS_ARE_FATAL = 0x141, ERRORS_ABORT = 0x142,
        ERRORS_RETURN = 0x143,
    }
    handles Request {
        REQUEST_NULL = 0x180,
    }
    handles Datatype {
        DATATYPE_NULL = 0x200, AINT = 0x201, COUNT = 0x202, OFFSET = 0x203, PACKED = 0x207,
        SHORT = 0x208, INT = 0x209, LONG = 0x20a, LONG_LONG = 0x20b, UNSIGNED_SHORT = 0x20c,
        UNSIGNED = 0x20d, UNSIGNED_LONG = 0x20e, UNSIGNED_LONG_LONG = 0x20f, FLOAT = 0x210,
        C_FLOAT_COMPLEX = 0x212, CXX_FLOAT_COMPLEX = 0x213, DOUBLE = 0x214,
        C_DOUBLE_COMPLEX = 0x216, CXX_DOUBLE_COMPLEX = 0x217, LOGICAL = 0x218,
        INTEGER = 0x219, REAL = 0x21a, COMPLEX = 0x21b, DOUBLE_PRECISION = 0x21c,
        DOUBLE_COMPLEX = 0x21d, CHARACTER = 0x21e, LONG_DOUBLE = 0x220,
        C_LONG_DOUBLE_COMPLEX = 0x224, CXX_LONG_DOUBLE_COMPLEX = 0x225, FLOAT_INT = 0x228,
        DOUBLE_INT = 0x229, LONG_INT = 0x22a, _2INT = 0x22b, SHORT_INT = 0x22c,
        LONG_DOUBLE_INT = 0x22d, _2REAL = 0x230, _2DOUBLE_PRECISION = 0x231, _2INTEGER = 0x232,
        C_BOOL = 0x238, CXX_BOOL = 0x239, WCHAR = 0x23c, INT8_T = 0x240, UINT8_T = 0x241,
        CHAR = 0x243, SIGNED_CHAR = 0x244, UNSIGNED_CHAR = 0x245, BYTE = 0x247,
        INT16_T = 0x248, UINT16_T = 0x249, INT32_T = 0x250, UINT32_T = 0x251,
        INT64_T = 0x258, UINT64_T = 0x259, LOGICAL1 = 0x2c0, INTEGER1 = 0x2c1,
        LOGICAL2 = 0x2c8, INTEGER2 = 0x2c9, REAL2 = 0x2ca, LOGICAL4 = 0x2d0,
        INTEGER4 = 0x2d1, REAL4 = 0x2d2, COMPLEX4 = 0x2d3, LOGICAL8 = 0x2d8,
        INTEGER8 = 0x2d9, REAL8 = 0x2da, COMPLEX8 = 0x2db, LOGICAL16 = 0x2e0,
        INTEGER16 = 0x2e1, REAL16 = 0x2e2, COMPLEX16 = 0x2e3, COMPLEX32 = 0x2eb,
        LONG_LONG_INT = 0x20b, C_COMPLEX = 0x212,
    }
    handles T_enum {
        T_ENUM_NULL = 0x0,
    }
    handles T_cvar_handle {
        T_CVAR_HANDLE_NULL = 0x0,
    }
    handles T_pvar_session {
        T_PVAR_SESSION_NULL = 0x0,
    }
    handles T_pvar_handle {
        T_PVAR_HANDLE_NULL = 0x0, T_PVAR_ALL_HANDLES = 0x1,
    }
    pointers "void *" { BOTTOM = 0, IN_PLACE = 1, BUFFER_AUTOMATIC = 2, }
    pointers "char **" { ARGV_NULL = 0, }
    pointers "char ***" { ARGVS_NULL = 0, }
    pointers "int *" { ERRCODES_IGNORE = 0, UNWEIGHTED = 10, WEIGHTS_EMPTY = 11, }
    pointers "MPI_Status *" { STATUS_IGNORE = 0, STATUSES_IGNORE = 0, }
    pointers "MPI_Copy_function *" { NULL_COPY_FN = 0, DUP_FN = 1, }
    pointers "MPI_Delete_function *" { NULL_DELETE_FN = 0, }
    pointers "MPI_Comm_copy_attr_function *" { COMM_NULL_COPY_FN = 0, COMM_DUP_FN = 1, }
    pointers "MPI_Comm_delete_attr_function *" { COMM_NULL_DELETE_FN = 0, }
    pointers "MPI_Type_copy_attr_function *" { TYPE_NULL_COPY_FN = 0, TYPE_DUP_FN = 1, }
    pointers "MPI_Type_delete_attr_function *" { TYPE_NULL_DELETE_FN = 0, }
    pointers "MPI_Win_copy_attr_function *" { WIN_NULL_COPY_FN = 0, WIN_DUP_FN = 1, }
    pointers "MPI_Win_delete_attr_function *" { WIN_NULL_DELETE_FN = 0, }
    pointers "MPI_Datarep_conversion_function *" { CONVERSION_FN_NULL = 0, }
    pointers "MPI_Datarep_conversion_function_c *" { CONVERSION_FN_NULL_C = 0, }
}
