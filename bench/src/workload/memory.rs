use std::ops::DerefMut;

use farside::{Buffer, Error, ErrorKind, RecvBuffer, Result, World};

/// The two kinds of memory that a workload can run on.
pub(super) trait Storage:
    RecvBuffer<Element = u8> + DerefMut<Target = [u8]> + Sized
{
    /// Allocates `bytes` zeros, with every page touched.
    fn allocate(world: &World, bytes: usize) -> Result<Self>;

    /// Allocates `count` separately owned buffers of `bytes` each.
    fn allocate_many(world: &World, count: usize, bytes: usize) -> Result<Vec<Self>> {
        (0..count).map(|_| Self::allocate(world, bytes)).collect()
    }
}

impl Storage for Vec<u8> {
    fn allocate(_: &World, bytes: usize) -> Result<Self> {
        let mut memory = Vec::new();
        memory
            .try_reserve_exact(bytes)
            .map_err(|cause| Error::new(ErrorKind::OutOfMemory, cause))?;
        memory.resize(bytes, std::hint::black_box(0));
        Ok(memory)
    }
}

impl Storage for Buffer<u8> {
    fn allocate(world: &World, bytes: usize) -> Result<Self> {
        let mut memory = world.alloc(bytes)?;
        memory.fill(0);
        Ok(memory)
    }

    fn allocate_many(world: &World, count: usize, bytes: usize) -> Result<Vec<Self>> {
        let mut allocation = Self::allocate(world, count * bytes)?;
        Ok((0..count).map(|_| allocation.split_to(bytes)).collect())
    }
}

/// Returns how many buffers of `bytes` are in flight together: `max_count`, or fewer if very large.
pub(super) fn get_window_size(max_count: usize, bytes: usize) -> usize {
    const MAX_TOTAL_BYTES: usize = 128 << 20;
    (MAX_TOTAL_BYTES / bytes).clamp(2, max_count)
}
