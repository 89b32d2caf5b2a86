//! Handles as integers: the standard ABI's conversions, and the older Fortran ones that rsmpi uses.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::abi::*;
use crate::object::lock;

const FIRST_INTEGER: usize = 4096;

/// The pointer handles that have an integer, and the reverse map. The allocator soon reuses a freed
/// object's address, so both stay small.
static INTEGER_HANDLES: Mutex<(Vec<usize>, BTreeMap<usize, Int>)> =
    Mutex::new((Vec::new(), BTreeMap::new()));

fn to_integer(handle: usize) -> Int {
    if !is_pointer(handle) {
        return handle as Int;
    }
    // Only a request handle can contain a message id.
    let Request(handle) = Request(handle).without_message_id();
    let (pointers, numbers) = &mut *lock(&INTEGER_HANDLES);
    *numbers.entry(handle).or_insert_with(|| {
        pointers.push(handle);
        (FIRST_INTEGER + pointers.len() - 1) as Int
    })
}

fn from_integer(number: Int) -> usize {
    match (number as usize).checked_sub(FIRST_INTEGER) {
        Some(index) => lock(&INTEGER_HANDLES).0.get(index).copied().unwrap_or(0),
        None => number as usize,
    }
}

macro_rules! conversions {
    ($($type:ident: $to:ident $from:ident $c2f:ident $f2c:ident;)*) => {
        calls! {$(
            plain fn $to(handle: $type) [Int] { to_integer(handle.0) }
            plain fn $from(number: Int) [$type] { $type(from_integer(number)) }
            plain fn $c2f(handle: $type) [Fint] { to_integer(handle.0) }
            plain fn $f2c(number: Fint) [$type] { $type(from_integer(number)) }
        )*}
    };
}

conversions! {
    Comm: Comm_toint Comm_fromint Comm_c2f Comm_f2c;
    Datatype: Type_toint Type_fromint Type_c2f Type_f2c;
    Errhandler: Errhandler_toint Errhandler_fromint Errhandler_c2f Errhandler_f2c;
    File: File_toint File_fromint File_c2f File_f2c;
    Group: Group_toint Group_fromint Group_c2f Group_f2c;
    Info: Info_toint Info_fromint Info_c2f Info_f2c;
    Message: Message_toint Message_fromint Message_c2f Message_f2c;
    Op: Op_toint Op_fromint Op_c2f Op_f2c;
    Request: Request_toint Request_fromint Request_c2f Request_f2c;
    Session: Session_toint Session_fromint Session_c2f Session_f2c;
    Win: Win_toint Win_fromint Win_c2f Win_f2c;
}
