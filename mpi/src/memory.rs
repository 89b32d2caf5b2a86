//! `MPI_Alloc_mem`, which returns library memory, and address arithmetic.

use std::collections::BTreeMap;
use std::sync::Mutex;

use farside::{Buffer, Communicator};

use crate::abi::*;
use crate::environment::get_library;
use crate::object::lock;

/// The minimum alignment of library memory.
pub(crate) const ALIGNMENT: usize = 64;

/// The results of `MPI_Alloc_mem`, by the address that was returned.
static ALLOCATIONS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

/// Allocates `len` zeroed bytes with the alignment in `info`. Returns their address and the buffer.
pub(crate) fn allocate(len: usize, info: Info) -> Result<(usize, Buffer<u8>)> {
    allocate_aligned(len, info, Communicator::alloc)
}

fn allocate_aligned(
    len: usize,
    info: Info,
    allocate_buffer: impl FnOnce(&Communicator, usize) -> farside::Result<Buffer<u8>>,
) -> Result<(usize, Buffer<u8>)> {
    let requested = info.get_hint(b"mpi_minimum_memory_alignment")?;
    let alignment = requested
        .and_then(|value| String::from_utf8_lossy(&value).parse::<usize>().ok())
        // The standard permits no other value, and the padding below would be too short for one.
        .filter(|alignment| alignment.is_power_of_two())
        .unwrap_or(0)
        .max(ALIGNMENT);
    let buffer =
        allocate_buffer(&get_library()?.world, len.saturating_add(alignment - ALIGNMENT).max(1))?;
    Ok((buffer.span().start().expose_provenance().next_multiple_of(alignment), buffer))
}

calls! {
    fn Alloc_mem(size: Aint, info: Info, result: Out<Void>) [] {
        let (address, buffer) = allocate_aligned(size.to_usize(ERR_ARG)?, info, Communicator::alloc_unzeroed)?;
        result.write_pointer(address)?;
        lock(&ALLOCATIONS).insert(address, buffer);
    }
    fn Free_mem(base: Out<Void>) [] {
        // Dropped after the lock is released, since returning a large buffer's pages takes time.
        let buffer = lock(&ALLOCATIONS).remove(&base.address());
        if buffer.is_none() && base.address() != 0 {
            Err(mpi_error(ERR_BASE, format_args!("address {:#x} is not from MPI_Alloc_mem, or was already freed", base.address())))?
        }
    }
    fn Get_address(location: In<Void>, address: Out<Aint>) [] { address.write(location.address() as Aint)? }
    plain fn Aint_add(base: Aint, displacement: Aint) [Aint] { base.wrapping_add(displacement) }
    plain fn Aint_diff(first: Aint, second: Aint) [Aint] { first.wrapping_sub(second) }
}
