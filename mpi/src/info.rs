//! Info objects, and the hints of communicators and windows.

use std::sync::{Arc, LazyLock, Mutex};

use crate::abi::*;
use crate::object::lock;

/// In the order in which the keys were first set.
#[derive(Default)]
pub(crate) struct Entries(Mutex<Vec<(Vec<u8>, Vec<u8>)>>);

static ENVIRONMENT: LazyLock<Arc<Entries>> =
    LazyLock::new(|| Arc::new(Entries::from_environment()));

handle!(Info: Entries, INFO_NULL, ERR_INFO, |info| (info == INFO_ENV).then_some(&*ENVIRONMENT));

impl Info {
    /// The value of `key`. `None` if it is not set, or `self` is `MPI_INFO_NULL`.
    pub(crate) fn get_hint(self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(if self == INFO_NULL { None } else { self.get()?.get(key) })
    }
}

impl Entries {
    pub(crate) fn from_pairs(pairs: &[(&str, &str)]) -> Self {
        Self(Mutex::new(pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()))
    }

    fn from_environment() -> Self {
        let words: Vec<_> =
            std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        let (command, arguments) =
            words.split_first().map_or(("", &[][..]), |(command, remaining)| (command, remaining));
        Self::from_pairs(&[("command", command), ("argv", &arguments.join(" "))])
    }

    /// Updates the existing keys from `info`. No hint changes Farside's behavior.
    pub(crate) fn update(&self, info: Info) -> Result<()> {
        let source = if info == INFO_NULL { return Ok(()) } else { info.get()?.clone() };
        for (key, value) in lock(&self.0).iter_mut() {
            source.get(key).into_iter().for_each(|new_value| *value = new_value);
        }
        Ok(())
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        lock(&self.0).iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone())
    }
}

impl Clone for Entries {
    fn clone(&self) -> Self {
        Self(Mutex::new(lock(&self.0).clone()))
    }
}

fn read_key(key: In<Char>) -> Result<Vec<u8>> {
    let key = key.read_string()?;
    match key.len() {
        len if (1..MAX_INFO_KEY as usize).contains(&len) => Ok(key),
        len => Err(mpi_error(
            ERR_INFO_KEY,
            format_args!("the key has {len} characters, but must have 1 to {}", MAX_INFO_KEY - 1),
        )),
    }
}

fn find_value(info: Info, key: In<Char>, flag: Out<Int>) -> Result<Option<Vec<u8>>> {
    let value = info.get()?.get(&read_key(key)?);
    flag.write_flag(value.is_some()).map(|()| value)
}

calls! {
    fn Info_create(result: Out<Info>) [] { result.write(Info::new(Entries::default()))? }
    fn Info_create_env(argc: Int, argv: Out<Out<Char>>, result: Out<Info>) [] { result.write(Info::new(Entries::from_environment()))? }
    fn Get_hw_resource_info(result: Out<Info>) [] { result.write(Info::new(Entries::default()))? }
    fn Abi_get_info(result: Out<Info>) [] {
        let sizes = [size_of::<Aint>(), size_of::<Count>(), size_of::<Offset>()].map(|size| size.to_string());
        result.write(Info::new(Entries::from_pairs(&[("mpi_aint_size", &sizes[0]), ("mpi_count_size", &sizes[1]), ("mpi_offset_size", &sizes[2])])))?
    }
    fn Info_dup(info: Info, result: Out<Info>) [] { result.write(Info::new(info.get()?.clone()))? }
    fn Info_free(info: Out<Info>) [] { Info::free(info)? }
    fn Info_set(info: Info, key: In<Char>, value: In<Char>) [] {
        let (key, value, mut entries) = (read_key(key)?, value.read_string()?, lock(&info.get()?.0));
        match entries.iter_mut().find(|entry| entry.0 == key) {
            _ if value.len() > MAX_INFO_VAL as usize => Err(mpi_error(ERR_INFO_VALUE, format_args!("the value has {} characters, but MPI_MAX_INFO_VAL is {MAX_INFO_VAL}", value.len())))?,
            Some(entry) => entry.1 = value,
            None => entries.push((key, value)),
        }
    }
    fn Info_delete(info: Info, key: In<Char>) [] {
        let (key, mut entries) = (read_key(key)?, lock(&info.get()?.0));
        let index = entries.iter().position(|entry| entry.0 == key).ok_or_else(|| mpi_error(ERR_INFO_NOKEY, format_args!("key {:?} is not set", String::from_utf8_lossy(&key))))?;
        entries.remove(index);
    }
    fn Info_get(info: Info, key: In<Char>, capacity: Int, value: Out<Char>, flag: Out<Int>) [] {
        find_value(info, key, flag)?.map(|text| value.write_string(&text, capacity.saturating_add(1))).transpose()?;
    }
    fn Info_get_valuelen(info: Info, key: In<Char>, len: Out<Int>, flag: Out<Int>) [] {
        find_value(info, key, flag)?.map(|text| len.write(text.len() as Int)).transpose()?;
    }
    fn Info_get_string(info: Info, key: In<Char>, capacity: Out<Int>, value: Out<Char>, flag: Out<Int>) [] {
        if let Some(text) = find_value(info, key, flag)? {
            Some(capacity.read()?).filter(|&capacity| capacity > 0).map(|capacity| value.write_string(&text, capacity)).transpose()?;
            capacity.write(text.len() as Int + 1)?;
        }
    }
    fn Info_get_nkeys(info: Info, count: Out<Int>) [] { count.write(lock(&info.get()?.0).len() as Int)? }
    fn Info_get_nthkey(info: Info, index: Int, key: Out<Char>) [] {
        let entries = lock(&info.get()?.0);
        key.write_string(&entries.get(index as usize).ok_or_else(|| mpi_error(ERR_ARG, format_args!("key index {index} is out of range for {} keys", entries.len())))?.0, MAX_INFO_KEY)?;
    }
    fn Comm_set_info(comm: Comm, info: Info) [comm] { comm.get()?.hints().update(info)? }
    fn Comm_get_info(comm: Comm, result: Out<Info>) [comm] { result.write(Info::new(comm.get()?.hints().clone()))? }
    fn Win_set_info(win: Win, info: Info) [win] { win.get()?.hints().update(info)? }
    fn Win_get_info(win: Win, result: Out<Info>) [win] { result.write(Info::new(win.get()?.hints().clone()))? }
}
