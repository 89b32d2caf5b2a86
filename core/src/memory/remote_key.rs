use bytemuck::{Pod, Zeroable};

/// The address and key (rkey) by which a peer accesses registered or exported memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    /// A virtual address or an offset, as the transport prefers. Adding `n` advances by `n` bytes.
    pub address: u64,
    /// Opaque. A transport with longer keys stores a handle here, and sends the key separately.
    pub key: [u64; 2],
}

impl RemoteKey {
    /// The key of memory that is not accessible remotely.
    pub const NONE: Self = Self { address: u64::MAX, key: [u64::MAX; 2] };

    /// Returns the key of the memory `bytes` further on. [`RemoteKey::NONE`] stays unchanged.
    #[inline]
    pub fn offset(self, bytes: usize) -> Self {
        if self == Self::NONE {
            return self;
        }
        Self { address: self.address.wrapping_add(bytes as u64), key: self.key }
    }
}
