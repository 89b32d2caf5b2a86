//! A request owns its buffer until `wait` returns it.

use farside::{Address, Buffer, Epoch, Result, World};

fn write_while_sending(world: &World, mut data: Buffer<u8>) -> Result<()> {
    let request = world.isend(data, 1, 0)?;
    data.fill(1);
    request.wait()?;
    Ok(())
}

fn read_while_receiving(world: &World, buffer: Buffer<u8>) -> Result<u8> {
    let _request = world.irecv(buffer, 1, 0)?;
    Ok(buffer[0])
}

fn read_while_getting(epoch: &Epoch, buffer: Buffer<u8>, address: Address) -> Result<u8> {
    let _request = epoch.rget(buffer, address)?;
    Ok(buffer[0])
}

fn borrow_in_request(world: &World) -> Result<()> {
    let mut buffer = [0u8; 8];
    std::mem::forget(world.irecv(&mut buffer[..], 1, 0)?);
    Ok(())
}

fn main() {}
