//! Frames over TCP, the fallback transport.
//!
//! On the wire a frame is a prefix with three lengths, then the header, padding, and the payload.

mod keepalive;
#[expect(unsafe_code, reason = "calls vmsplice and sigtimedwait")]
mod pipe;
#[expect(unsafe_code, reason = "reads into a receive buffer with readv")]
mod rx;
#[expect(unsafe_code, reason = "implements Transport")]
mod transport;
mod tx;

use bytemuck::{Pod, Zeroable};
pub use transport::Tcp;

const MAX_PAYLOAD: usize = 512 << 10;
const MAX_PADDING: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FramePrefix {
    header_len: u16,
    padding_len: u16,
    payload_len: u32,
}
