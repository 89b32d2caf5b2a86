//! As in MPI, compare-and-swap accepts only integers.

use farside::{Address, Epoch};

fn swap_float(epoch: &Epoch, address: Address) {
    let _ = epoch.compare_and_swap::<f64>(0.0, 1.0, address);
}

fn main() {}
