//! `hand_over` transfers the ownership of its buffer to the receiver.

use farside::{Buffer, Result, World};

fn read_after_hand_over(world: &World, buffer: Buffer<u8>) -> Result<u8> {
    world.hand_over(buffer, 1, 0)?;
    Ok(buffer[0])
}

fn main() {}
