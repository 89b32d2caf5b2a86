//! A matched message is received once.

use farside::{Result, World};

fn receive_twice(world: &World, buffer: &mut [u8]) -> Result<()> {
    let message = world.mprobe(1, 0)?;
    message.recv(buffer)?;
    message.recv(buffer)?;
    Ok(())
}

fn main() {}
