//! A scope borrows a buffer until it returns, even if the operation's handle is leaked.

use farside::{Address, Epoch, Result, World};

fn write_while_sending(world: &World, data: &mut [u8]) -> Result<()> {
    world.scope(|scope| {
        scope.isend(data, 1, 0)?;
        data[0] = 1;
        Ok(())
    })
}

fn read_while_receiving(world: &World, buffer: &mut [u8]) -> Result<u8> {
    world.scope(|scope| {
        std::mem::forget(scope.irecv(buffer, 1, 0)?);
        Ok(buffer[0])
    })
}

fn read_while_getting(world: &World, epoch: &Epoch, buffer: &mut [u8], address: Address) -> Result<u8> {
    world.scope(|scope| {
        epoch.rget_in(scope, buffer, address)?;
        Ok(buffer[0])
    })
}

fn main() {}
