//! A shared buffer can be sent, but not received into: its other owners could be reading it.

use std::sync::Arc;

use farside::World;

fn send_and_receive(world: &World, shared: Arc<[u8]>) {
    let _ = world.isend(Arc::clone(&shared), 1, 0);
    let _ = world.irecv::<Arc<[u8]>>(shared, 1, 0);
}

fn main() {}
