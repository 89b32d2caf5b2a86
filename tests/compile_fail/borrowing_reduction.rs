//! A request's reduction may run after its caller has returned, so it cannot borrow.

use farside::{Result, World};

fn sum_modulo(world: &World, modulus: u64) -> Result<()> {
    let add = |input: &[u64], inout: &mut [u64]| inout[0] = (input[0] + inout[0]) % modulus;
    world.iallreduce(vec![1u64], add)?.free();
    Ok(())
}

fn main() {}
