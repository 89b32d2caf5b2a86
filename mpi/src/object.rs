//! The names and attributes of communicators, windows and datatypes.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::*;
use crate::attribute::Attributes;

#[derive(Default)]
pub(crate) struct ObjectMetadata {
    name: Mutex<Vec<u8>>,
    pub(crate) attributes: Attributes,
}

pub(crate) trait HasMetadata: Handle {
    fn metadata<'call>(self) -> Result<&'call ObjectMetadata>;
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ObjectMetadata {
    pub(crate) fn with_name(name: &str) -> Self {
        Self { name: Mutex::new(name.into()), ..Self::default() }
    }
}

fn set_name(handle: impl HasMetadata, name: In<Char>) -> Result<()> {
    *lock(&handle.metadata()?.name) = name.read_string()?.trim_ascii_end().to_vec();
    Ok(())
}

fn get_name<H: HasMetadata>(
    handle: H,
    null_name: &str,
    name: Out<Char>,
    len: Out<Int>,
) -> Result<()> {
    let text = if handle.bits() == H::NULL.bits() {
        null_name.into()
    } else {
        lock(&handle.metadata()?.name).clone()
    };
    len.write(name.write_string(&text, MAX_OBJECT_NAME)?)
}

calls! {
    fn Comm_set_name(comm: Comm, name: In<Char>) [comm] { set_name(comm, name)? }
    fn Win_set_name(win: Win, name: In<Char>) [win] { set_name(win, name)? }
    fn Type_set_name(datatype: Datatype, name: In<Char>) [] { set_name(datatype, name)? }
    fn Comm_get_name(comm: Comm, name: Out<Char>, len: Out<Int>) [comm] { get_name(comm, "MPI_COMM_NULL", name, len)? }
    fn Win_get_name(win: Win, name: Out<Char>, len: Out<Int>) [win] { get_name(win, "MPI_WIN_NULL", name, len)? }
    fn Type_get_name(datatype: Datatype, name: Out<Char>, len: Out<Int>) [] { get_name(datatype, "MPI_DATATYPE_NULL", name, len)? }
}
