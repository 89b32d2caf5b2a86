use std::sync::atomic::{Ordering, compiler_fence, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// A pair of fences for "store, fence, load" in two threads, one of which runs far more often.
///
/// With `membarrier`, the light fence is only a compiler fence, and the heavy fence interrupts the
/// other CPUs. Without it, both are hardware fences. The terms are those of C++ proposal P1202.
#[derive(Clone, Copy, Debug)]
pub struct AsymmetricFence {
    is_asymmetric: bool,
}

impl AsymmetricFence {
    /// Registers this process for `membarrier`, which takes milliseconds once it has threads.
    pub fn register() -> Self {
        let commands = [
            MembarrierCommand::RegisterPrivateExpedited,
            MembarrierCommand::RegisterGlobalExpedited,
        ];
        Self { is_asymmetric: commands.into_iter().all(|command| membarrier(command).is_ok()) }
    }

    /// Whether `membarrier` is available. Peers need this value for [`AsymmetricFence::for_peer`].
    pub fn is_asymmetric(self) -> bool {
        self.is_asymmetric
    }

    /// The fence to use with a peer process: asymmetric only if both have `membarrier`.
    pub fn for_peer(self, peer_is_asymmetric: bool) -> Self {
        Self { is_asymmetric: self.is_asymmetric && peer_is_asymmetric }
    }

    /// The fence of the frequent path.
    #[inline]
    pub fn light(self) {
        if self.is_asymmetric { compiler_fence(Ordering::SeqCst) } else { fence(Ordering::SeqCst) }
    }

    /// The fence of the rare path, which pairs with light fences in other processes.
    pub fn heavy(self) {
        self.issue_membarrier(MembarrierCommand::GlobalExpedited);
    }

    /// The fence of the rare path, which pairs with light fences in this process.
    pub fn heavy_within_process(self) {
        self.issue_membarrier(MembarrierCommand::PrivateExpedited);
    }

    fn issue_membarrier(self, command: MembarrierCommand) {
        fence(Ordering::SeqCst);
        if !self.is_asymmetric {
            return;
        }
        loop {
            match membarrier(command) {
                Ok(()) => break,
                // The kernel allocates a CPU mask for each call.
                Err(rustix::io::Errno::NOMEM) => std::thread::yield_now(),
                Err(cause) => panic!("membarrier was allowed at start-up, and now fails: {cause}"),
            }
        }
    }
}
