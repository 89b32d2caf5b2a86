//! Attribute caching on communicators, windows and datatypes.

use std::collections::BTreeMap;
use std::mem::transmute;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::environment::get_world_attribute;
use crate::error::check_callback;
use crate::object::{HasMetadata, lock};

type CopyFunction<H> =
    unsafe extern "C-unwind" fn(H, Int, Out<Void>, Out<Void>, Out<Void>, Out<Int>) -> Int;
type DeleteFunction<H> = unsafe extern "C-unwind" fn(H, Int, Out<Void>, Out<Void>) -> Int;

struct Keyval {
    number: Int,
    /// Identifies the handle type that the keyval is for.
    error_class: Int,
    copy: Option<CopyFunction<usize>>,
    delete: Option<DeleteFunction<usize>>,
    extra_state: Out<Void>,
}

/// In the order in which they were set. No lock is held while a callback runs.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<(Arc<Keyval>, Out<Void>)>>);

static KEYVALS: Mutex<BTreeMap<Int, Arc<Keyval>>> = Mutex::new(BTreeMap::new());

fn create_keyval<H: Handle>(
    copy: Option<CopyFunction<H>>,
    delete: Option<DeleteFunction<H>>,
    extra_state: Out<Void>,
) -> Int {
    /// Starts above the predefined keyvals.
    static NEXT: AtomicI32 = AtomicI32::new(1024);
    // SAFETY: every handle type is a transparent wrapper of `usize`.
    let (copy, delete) = unsafe {
        (
            copy.map(|function| transmute::<CopyFunction<H>, CopyFunction<usize>>(function)),
            delete.map(|function| transmute::<DeleteFunction<H>, DeleteFunction<usize>>(function)),
        )
    };
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    lock(&KEYVALS).insert(
        number,
        Arc::new(Keyval { number, error_class: H::ERROR_CLASS, copy, delete, extra_state }),
    );
    number
}

fn get_keyval<H: Handle>(number: Int) -> Result<Arc<Keyval>> {
    let key = lock(&KEYVALS).get(&number).filter(|key| key.error_class == H::ERROR_CLASS).cloned();
    key.ok_or_else(|| {
        mpi_error(
            ERR_KEYVAL,
            format_args!("keyval {number} was not created for this type of object, or was freed"),
        )
    })
}

fn free_keyval<H: Handle>(number: Out<Int>) -> Result<()> {
    let key = get_keyval::<H>(number.read()?)?;
    lock(&KEYVALS).remove(&key.number);
    number.write(KEYVAL_INVALID)
}

fn find_attribute(
    handle: impl HasMetadata,
    number: Int,
) -> Result<Option<(Arc<Keyval>, Out<Void>)>> {
    Ok(lock(&handle.metadata()?.attributes.0)
        .iter()
        .find(|attribute| attribute.0.number == number)
        .cloned())
}

fn set_attribute<H: HasMetadata>(handle: H, number: Int, value: Out<Void>) -> Result<()> {
    let key = get_keyval::<H>(number)?;
    delete_attribute(handle, number)?;
    lock(&handle.metadata()?.attributes.0).push((key, value));
    Ok(())
}

fn get_attribute<H: HasMetadata>(
    handle: H,
    number: Int,
    predefined: Option<Option<usize>>,
    value: Out<Void>,
    flag: Out<Int>,
) -> Result<()> {
    let found = match (predefined, find_attribute(handle, number)?) {
        (Some(address), _) => address,
        (_, Some((_, value))) => Some(value.address()),
        _ => get_keyval::<H>(number).map(|_| None)?,
    };
    flag.write_flag(found.is_some())?;
    found.map_or(Ok(()), |address| value.write_pointer(address))
}

fn delete_attribute<H: HasMetadata>(handle: H, number: Int) -> Result<()> {
    let Some((key, value)) = find_attribute(handle, number)? else {
        return get_keyval::<H>(number).map(drop);
    };
    key.delete.map_or(Ok(()), |delete| {
        // SAFETY: the application registered `delete` for this handle type, with `extra_state`.
        check_callback(run_callback(|| unsafe {
            delete(handle.bits(), number, value, key.extra_state)
        })?)
    })?;
    lock(&handle.metadata()?.attributes.0).retain(|attribute| attribute.0.number != number);
    Ok(())
}

/// Deletes the attributes of `handle`, the most recently set first.
pub(crate) fn delete_all(handle: impl HasMetadata) -> Result<()> {
    let attributes = &handle.metadata()?.attributes.0;
    std::iter::from_fn(|| lock(attributes).last().map(|attribute| attribute.0.number))
        .try_for_each(|number| delete_attribute(handle, number))
}

/// Runs the copy callbacks, and returns the attributes for a duplicate of `handle`.
pub(crate) fn copy_all(handle: impl HasMetadata) -> Result<Attributes> {
    let (attributes, mut copies) = (lock(&handle.metadata()?.attributes.0).clone(), Vec::new());
    for (key, value) in attributes {
        let (mut copy, mut is_copied) = (value, 0);
        match key.copy {
            None => {}
            Some(function) if function as usize == DUP_FN => is_copied = 1,
            Some(function) => {
                let copy_pointer = Out::from_address(Out::from_mut(&mut copy).address());
                // SAFETY: the application registered `function` for this handle type.
                check_callback(run_callback(|| unsafe {
                    function(
                        handle.bits(),
                        key.number,
                        key.extra_state,
                        value,
                        copy_pointer,
                        Out::from_mut(&mut is_copied),
                    )
                })?)?
            }
        }
        copies.extend((is_copied != 0).then_some((key, copy)));
    }
    Ok(Attributes(Mutex::new(copies)))
}

calls! {
    fn Comm_create_keyval(copy: Comm_copy_attr_function, delete: Comm_delete_attr_function, key: Out<Int>, extra_state: Out<Void>) [] {
        key.write(create_keyval(copy, delete, extra_state))?
    }
    fn Keyval_create(copy: Copy_function, delete: Delete_function, key: Out<Int>, extra_state: Out<Void>) [] {
        key.write(create_keyval(copy, delete, extra_state))?
    }
    fn Win_create_keyval(copy: Win_copy_attr_function, delete: Win_delete_attr_function, key: Out<Int>, extra_state: Out<Void>) [] {
        key.write(create_keyval(copy, delete, extra_state))?
    }
    fn Type_create_keyval(copy: Type_copy_attr_function, delete: Type_delete_attr_function, key: Out<Int>, extra_state: Out<Void>) [] {
        key.write(create_keyval(copy, delete, extra_state))?
    }
    fn Comm_free_keyval(key: Out<Int>) [] { free_keyval::<Comm>(key)? }
    fn Keyval_free(key: Out<Int>) [] { free_keyval::<Comm>(key)? }
    fn Win_free_keyval(key: Out<Int>) [] { free_keyval::<Win>(key)? }
    fn Type_free_keyval(key: Out<Int>) [] { free_keyval::<Datatype>(key)? }
    fn Comm_set_attr(comm: Comm, key: Int, value: Out<Void>) [comm] { set_attribute(comm, key, value)? }
    fn Attr_put(comm: Comm, key: Int, value: Out<Void>) [comm] { set_attribute(comm, key, value)? }
    fn Win_set_attr(win: Win, key: Int, value: Out<Void>) [win] { set_attribute(win, key, value)? }
    fn Type_set_attr(datatype: Datatype, key: Int, value: Out<Void>) [] { set_attribute(datatype, key, value)? }
    fn Comm_get_attr(comm: Comm, key: Int, value: Out<Void>, flag: Out<Int>) [comm] { get_attribute(comm, key, get_world_attribute(key), value, flag)? }
    fn Attr_get(comm: Comm, key: Int, value: Out<Void>, flag: Out<Int>) [comm] { get_attribute(comm, key, get_world_attribute(key), value, flag)? }
    fn Win_get_attr(win: Win, key: Int, value: Out<Void>, flag: Out<Int>) [win] { get_attribute(win, key, win.get()?.get_predefined_attribute(key).map(Some), value, flag)? }
    fn Type_get_attr(datatype: Datatype, key: Int, value: Out<Void>, flag: Out<Int>) [] { get_attribute(datatype, key, None, value, flag)? }
    fn Comm_delete_attr(comm: Comm, key: Int) [comm] { delete_attribute(comm, key)? }
    fn Attr_delete(comm: Comm, key: Int) [comm] { delete_attribute(comm, key)? }
    fn Win_delete_attr(win: Win, key: Int) [win] { delete_attribute(win, key)? }
    fn Type_delete_attr(datatype: Datatype, key: Int) [] { delete_attribute(datatype, key)? }
}
