//! Only `Pod` data can be sent or received. `Copy` is not enough: `bool` has invalid bit patterns,
//! and `&u8` is a pointer.
//!
//! The type is generic so that the errors do not list bytemuck's implementations.

use farside::{Address, Epoch, World};

fn send_non_pod<T: Copy + 'static>(world: &World, data: &[T]) {
    let _ = world.send(data, 1, 0);
}

fn receive_non_pod<T: Copy + 'static>(world: &World, buffer: &mut [T]) {
    let _ = world.recv(buffer, 1, 0);
}

fn get_non_pod<T: Copy + 'static>(epoch: &Epoch, buffer: &mut [T], address: Address) {
    let _ = epoch.get(buffer, address);
}

fn main() {}
