//! A scoped operation cannot outlive its scope, and its buffer must outlive the scope.

use farside::{Address, Epoch, Result, World};

fn leak_receive_from_scope(world: &World, buffer: &mut [u8]) -> Result<()> {
    let mut escaped = None;
    world.scope(|scope| {
        escaped = Some(scope.irecv(buffer, 1, 0)?);
        Ok(())
    })
}

fn leak_get_from_scope(world: &World, epoch: &Epoch, buffer: &mut [u8], address: Address) -> Result<()> {
    let mut escaped = None;
    world.scope(|scope| {
        escaped = Some(epoch.rget_in(scope, buffer, address)?);
        Ok(())
    })
}

fn send_local_buffer(world: &World) -> Result<()> {
    world.scope(|scope| {
        let data = [0u8; 8];
        scope.isend(&data, 1, 0)?;
        Ok(())
    })
}

fn get_into_local_buffer(world: &World, epoch: &Epoch, address: Address) -> Result<()> {
    world.scope(|scope| {
        let mut buffer = [0u8; 8];
        epoch.rget_in(scope, &mut buffer, address)?;
        Ok(())
    })
}

fn main() {}
