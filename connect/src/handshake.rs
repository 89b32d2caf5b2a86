//! Mutual challenge-response authentication by the job's secret, which is never sent.
//!
//! | Step | Sender | Adds to the transcript | MAC |
//! |---|---|---|---|
//! | `Hello` | Dialer | Both ranks, the channel, the dialer's nonce | No |
//! | `Challenge` | Listener | The listener's nonce | Yes |
//! | `Response` | Dialer | | Yes |
//! | `Ack` | Listener | | Yes |
//!
//! The MAC is HMAC-SHA-256 over the step and the transcript, so a message is valid for only one
//! step of one handshake. A listener that lacks resources sends an unauthenticated *busy message*
//! instead of its next one, and closes the connection.

use std::io::{self, Read, Write};

use bytemuck::{Pod, Zeroable};
use farside_core::{Context, Error, ErrorKind, Rank, Result, generate_random_bytes};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{ConnectionId, Secret};

/// The last byte is the version of all wire formats.
const MAGIC: [u8; 8] = *b"farside1";

/// Starts the message with which a listener that lacks resources ends a handshake.
const BUSY_MAGIC: [u8; 8] = *b"farsbusy";

pub(crate) const MESSAGE_LEN: usize = size_of::<Message>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Hello,
    Challenge,
    Response,
    Ack,
    Complete,
}

/// The values of one handshake that both ends know, and that the MAC covers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Transcript {
    dialer: Rank,
    listener: Rank,
    channel: u32,
    dialer_nonce: [u8; 16],
    listener_nonce: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Message {
    magic: [u8; 8],
    transcript: Transcript,
    mac: [u8; 32],
}

/// Returns the message that makes the dialer's handshake fail with `ResourceBusy`.
pub(crate) fn create_busy_message() -> [u8; MESSAGE_LEN] {
    let mut message = [0; MESSAGE_LEN];
    message[..BUSY_MAGIC.len()].copy_from_slice(&BUSY_MAGIC);
    message
}

/// One end of the handshake that authenticates a connection by the job's [`Secret`].
///
/// It exchanges four messages of 84 bytes over a byte stream, and reads no byte beyond them. The
/// secret is never sent. The data that follows is neither encrypted nor authenticated.
///
/// # Examples
/// ```
/// # use farside_connect::{Handshake, Secret};
/// # use farside_core::Rank;
/// use std::os::unix::net::UnixStream;
///
/// let secret = Secret::generate()?;
/// let (dialed, accepted) = UnixStream::pair()?;
/// let mut dialer = Handshake::new_dialer(&secret, Rank(1), Rank(0))?;
/// let mut listener = Handshake::new_listener(&secret, Rank(0))?;
/// let thread = std::thread::spawn(move || dialer.advance(&dialed));
/// assert_eq!(listener.advance(&accepted)?, Some(Rank(1)));
/// assert_eq!(thread.join().unwrap()?, Some(Rank(0)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Handshake {
    secret: Secret,
    transcript: Transcript,
    is_dialer: bool,
    /// The next message to send or receive.
    step: Step,
    /// The message of `step`, of which `transferred_len` bytes have been sent or received.
    message: Message,
    transferred_len: usize,
}

impl Handshake {
    /// The end of `rank` that has connected to `peer`.
    ///
    /// # Errors
    /// `System` if the kernel provides no random bytes.
    pub fn new_dialer(secret: &Secret, rank: Rank, peer: Rank) -> Result<Self> {
        Self::new_channel_dialer(secret, rank, peer.into())
    }

    /// The end of `rank` that has accepted a connection.
    ///
    /// # Errors
    /// `System` if the kernel provides no random bytes.
    pub fn new_listener(secret: &Secret, rank: Rank) -> Result<Self> {
        let listener_nonce = generate_random_bytes()?;
        let transcript = Transcript { listener: rank, listener_nonce, ..Transcript::zeroed() };
        Ok(Self::new(secret, transcript, false))
    }

    /// Writes and reads as far as `stream` allows.
    ///
    /// Returns the peer's rank once it has proven the secret, or `None` if `stream` has returned
    /// `WouldBlock`: call it again when the stream is ready. A blocking stream needs one call. A
    /// listener must check that the rank is one that it expects.
    ///
    /// # Errors
    /// - `Protocol` if the peer has a different secret or version, or has dialed another rank.
    /// - `System` if `stream` fails or ends, as it does when the peer rejects this end.
    ///
    /// After an error, close the stream.
    pub fn advance(&mut self, mut stream: impl Read + Write) -> Result<Option<Rank>> {
        while self.step != Step::Complete {
            match self.transfer_message(&mut stream) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    let message = format_args!(
                        "authentication failed at the handshake's {:?} message: the peer has a different secret or version, or dialed another rank",
                        self.step
                    );
                    return Err(Error::new(ErrorKind::Protocol, message));
                }
                result => result.context("authenticate a connection")?,
            }
        }
        Ok(Some(self.connection_id().peer))
    }

    pub(crate) fn new_channel_dialer(
        secret: &Secret,
        rank: Rank,
        id: ConnectionId,
    ) -> Result<Self> {
        let transcript = Transcript {
            dialer: rank,
            listener: id.peer,
            channel: id.channel,
            dialer_nonce: generate_random_bytes()?,
            listener_nonce: [0; 16],
        };
        Ok(Self::new(secret, transcript, true))
    }

    fn new(secret: &Secret, transcript: Transcript, is_dialer: bool) -> Self {
        let (secret, message) = (secret.clone(), Message::zeroed());
        Self { secret, transcript, is_dialer, step: Step::Hello, message, transferred_len: 0 }
    }

    pub(crate) fn step(&self) -> Step {
        self.step
    }

    /// For a listener, this is meaningful after `Hello`, and authenticated after `Response`.
    pub(crate) fn connection_id(&self) -> ConnectionId {
        let Transcript { dialer, listener, channel, .. } = self.transcript;
        ConnectionId { peer: if self.is_dialer { listener } else { dialer }, channel }
    }

    /// Sends or receives the rest of the current step's message, and moves to the next step. An
    /// invalid message gives `InvalidData`, also on every later call.
    pub(crate) fn transfer_message(&mut self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let (is_sent_by_dialer, next_step) = match self.step {
            Step::Hello => (true, Step::Challenge),
            Step::Challenge => (false, Step::Response),
            Step::Response => (true, Step::Ack),
            Step::Ack => (false, Step::Complete),
            Step::Complete => return Ok(()),
        };
        if is_sent_by_dialer == self.is_dialer {
            self.message = self.create_message();
            self.transfer_bytes(|bytes| stream.write(bytes))?;
            stream.flush()?;
        } else {
            self.transfer_bytes(|bytes| stream.read(bytes))?;
            if self.is_dialer && self.message.magic == BUSY_MAGIC {
                return Err(io::ErrorKind::ResourceBusy.into());
            }
            if !self.verify_message() {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        (self.step, self.transferred_len) = (next_step, 0);
        Ok(())
    }

    fn transfer_bytes(
        &mut self,
        mut transfer: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        while self.transferred_len < MESSAGE_LEN {
            match transfer(&mut bytemuck::bytes_of_mut(&mut self.message)[self.transferred_len..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                result => self.transferred_len += result?,
            }
        }
        Ok(())
    }

    fn create_message(&self) -> Message {
        let mac = match self.step {
            Step::Hello => [0; 32],
            _ => self.compute_mac().finalize().into_bytes().into(),
        };
        Message { magic: MAGIC, transcript: self.transcript, mac }
    }

    /// Adds the values of the received message to the transcript. Returns whether it is valid.
    fn verify_message(&mut self) -> bool {
        let Message { magic, transcript: received, mac } = self.message;
        if magic != MAGIC {
            return false;
        }
        match self.step {
            Step::Hello => {
                let Transcript { listener, listener_nonce, .. } = self.transcript;
                self.transcript = Transcript { listener, listener_nonce, ..received };
                return received.listener == listener;
            }
            Step::Challenge => self.transcript.listener_nonce = received.listener_nonce,
            _ => {}
        }
        self.compute_mac().verify_slice(&mac).is_ok()
    }

    fn compute_mac(&self) -> Hmac<Sha256> {
        let transcript = bytemuck::bytes_of(&self.transcript);
        self.secret.create_hmac().chain_update([self.step as u8]).chain_update(transcript)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// One end of an in-memory stream. It transfers one byte per call, and buffers at most 10.
    struct TestStream<'a> {
        input: &'a mut VecDeque<u8>,
        output: &'a mut VecDeque<u8>,
    }

    impl Read for TestStream<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            buffer[0] = self.input.pop_front().ok_or(io::ErrorKind::WouldBlock)?;
            Ok(1)
        }
    }

    impl Write for TestStream<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if self.output.len() == 10 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.output.write(&bytes[..1])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// Rank 1 dials `dialed_rank`, and reaches rank 0. Returns the dialer and the listener.
    fn create_pair(listener_passphrase: &str, dialed_rank: u32) -> [Handshake; 2] {
        [
            Handshake::new_dialer(&Secret::from_passphrase("job"), Rank(1), Rank(dialed_rank))
                .unwrap(),
            Handshake::new_listener(&Secret::from_passphrase(listener_passphrase), Rank(0))
                .unwrap(),
        ]
    }

    /// Returns the last result of each end. It keeps calling an end that has failed.
    fn run_pair(pair: &mut [Handshake; 2]) -> [Result<Option<Rank>, ErrorKind>; 2] {
        let (mut input, mut output) = (VecDeque::new(), VecDeque::new());
        let mut results = [Ok(None); 2];
        for index in (0..2).cycle().take(4 * MESSAGE_LEN) {
            let stream = TestStream { input: &mut input, output: &mut output };
            results[index] = pair[index].advance(stream).map_err(|error| error.kind());
            std::mem::swap(&mut input, &mut output);
        }
        results
    }

    #[test]
    fn handshake_resumes_after_partial_reads_and_writes() {
        assert_eq!(run_pair(&mut create_pair("job", 0)), [Ok(Some(Rank(0))), Ok(Some(Rank(1)))]);
    }

    #[test]
    fn different_secret_or_rank_authenticates_neither_end() {
        assert_eq!(run_pair(&mut create_pair("other", 0)), [Err(ErrorKind::Protocol), Ok(None)]);
        assert_eq!(run_pair(&mut create_pair("job", 2)), [Ok(None), Err(ErrorKind::Protocol)]);
    }

    #[test]
    fn end_of_stream_is_a_system_error() {
        let [_, mut listener] = create_pair("job", 0);
        assert_eq!(listener.advance(io::empty()).unwrap_err().kind(), ErrorKind::System);
    }

    #[test]
    fn bytes_after_the_last_message_stay_in_the_stream() {
        let [mut dialer, mut listener] = create_pair("job", 0);
        let mut stream = VecDeque::new();
        for _ in 0..3 {
            let mut ends = [&mut dialer, &mut listener];
            if ends[0].step == Step::Challenge {
                ends.reverse();
            }
            for end in ends {
                end.transfer_message(&mut stream).unwrap();
            }
        }
        assert_eq!(listener.advance(&mut stream).unwrap(), Some(Rank(1)));
        stream.extend(b"data");
        assert_eq!(dialer.advance(&mut stream).unwrap(), Some(Rank(0)));
        assert_eq!(stream, b"data");
    }

    #[test]
    fn message_is_valid_only_for_its_step_and_transcript() {
        let mut pair = create_pair("job", 0);
        assert!(run_pair(&mut pair).iter().all(Result::is_ok));
        let [mut dialer, mut listener] = pair;
        dialer.step = Step::Response;
        listener.message = dialer.create_message();
        let mut verify_step = |step, listener_nonce| {
            (listener.step, listener.transcript.listener_nonce) = (step, listener_nonce);
            listener.verify_message()
        };
        assert!(verify_step(Step::Response, dialer.transcript.listener_nonce));
        assert!(!verify_step(Step::Ack, dialer.transcript.listener_nonce));
        assert!(!verify_step(Step::Response, [9; 16]));
    }
}
