//! The messages and windows between the server and one client.

use farside::{Address, Communicator, Pod, Result, Window, Zeroable};

/// The server's rank, in the world and in each channel.
pub const SERVER: usize = 0;
/// The client's rank in a channel.
pub const CLIENT: usize = 1;

/// The tag of the client's first message, which is the address of its [`Report`].
pub const SETUP_TAG: u32 = 0;
/// The tag of a [`Descriptor`].
pub const DESCRIPTOR_TAG: u32 = 1;
/// The tag of the notification that comes with a [`Report`].
pub const REPORT_TAG: u32 = 2;

/// Consecutive words in one of a client's rings.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub address: Address,
    pub len: usize,
}

/// Locates a client's part of an event. A descriptor with no blocks is the client's last.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    pub event_index: u64,
    /// The number of clients that have a part in the event.
    pub sender_count: usize,
    /// The second is empty unless the part wraps around the end of the ring.
    pub blocks: [Block; 2],
}

impl Descriptor {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.len > 0)
    }

    pub fn word_count(&self) -> usize {
        self.blocks().map(|block| block.len).sum()
    }
}

/// What the server puts into a client's control window.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    /// The number of blocks fetched so far. They are fetched in the order of their descriptors.
    pub freed_count: usize,
    /// Nonzero once all of the client's parts are assembled.
    pub finalized: usize,
}

/// The private communicator of the server and one client, and its windows.
pub struct Channel {
    pub communicator: Communicator,
    /// Exposes the client's rings. Both ranks lock it shared, since they never access the same
    /// block.
    pub data: Window,
    /// Exposes the client's [`Report`]. The server locks it exclusively, so no read is torn.
    pub control: Window,
}

impl Channel {
    /// Collective over the server and `client` only.
    pub fn new(world: &Communicator, client: usize) -> Result<Self> {
        let communicator = world.subset(&[SERVER, client], 0)?;
        let (data, control) = (Window::dynamic(&communicator)?, Window::dynamic(&communicator)?);
        Ok(Self { communicator, data, control })
    }

    pub fn free(self) -> Result<()> {
        self.data.free()?;
        self.control.free()
    }
}
