//! Runs the conformance suite on the built-in transports that `CONFORMANCE_SETUPS` names.

use std::alloc::{GlobalAlloc, Layout, System};
use std::env;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farside::SharedHeap;
use farside_conformance::Suite;
use farside_verbs_sim::Simulator;

/// The shared heap in the ranks of the setups that use it, and otherwise the system allocator.
struct SetupAllocator {
    uses_shared_heap: AtomicBool,
}

#[global_allocator]
static ALLOCATOR: SetupAllocator = SetupAllocator { uses_shared_heap: AtomicBool::new(false) };

impl SetupAllocator {
    fn select_allocator(&self) -> &dyn GlobalAlloc {
        if self.uses_shared_heap.load(Relaxed) { const { &SharedHeap::new() } } else { &System }
    }
}

// SAFETY: it changes only from `System` to `SharedHeap`, which returns older blocks to `System`.
unsafe impl GlobalAlloc for SetupAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { self.select_allocator().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { self.select_allocator().alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, data: *mut u8, layout: Layout, new_len: usize) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { self.select_allocator().realloc(data, layout, new_len) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { self.select_allocator().dealloc(data, layout) }
    }
}

fn main() -> ExitCode {
    // In a rank, this is the test's name, which begins with that of its setup.
    let test_name = env::var("CONFORMANCE_CASE").unwrap_or_default();
    ALLOCATOR.uses_shared_heap.store(test_name.starts_with("shared_heap_"), Relaxed);
    let suite = Suite::builtin().with_simulator(|options, seed, run_job| {
        let simulator = Simulator::start(options, seed)?;
        run_job(&simulator.get_environment());
        simulator.finish().map(drop)
    });
    suite.run(env::args().skip(1))
}
