use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use farside::transport::{
    DestinationBuffer, Event, Handshake, MAX_HEADER, PeerAddresses, Rank, RankContext, Secret,
    Span, Tcp, Transport,
};

use socket2::SockRef;

/// Connects to a TCP transport on loopback. If the first byte is even, the client sends only the
/// remaining input, and must be rejected. Otherwise it authenticates, and sends the input as
/// frames.
pub fn fuzz_handshake(input: &[u8]) {
    let Some((&mode, data)) = input.split_first() else { return };
    let mut tcp = Tcp::open(&RankContext::new(Rank(1), 2, Default::default()).unwrap()).unwrap();
    let (address, secret) =
        (tcp.address(), Secret::from_passphrase("the secret of the fuzz target"));
    tcp.start(PeerAddresses {
        secret: secret.clone(),
        addresses: vec![Some(address.clone()), None],
        keepalive_timeout: Duration::from_secs(30),
    })
    .unwrap();
    let mut client =
        TcpStream::connect(("127.0.0.1", address.rsplit('/').next().unwrap().parse().unwrap()))
            .unwrap();
    // This avoids leaving the port in TIME_WAIT.
    SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
    client.set_nodelay(true).and(client.set_nonblocking(true)).unwrap();
    let (is_authenticated, mut listener) =
        (mode % 2 == 1, Listener { tcp, payload: Vec::new(), is_connected: false });
    if is_authenticated {
        let mut handshake = Handshake::new_dialer(&secret, Rank(0), Rank(1)).unwrap();
        while handshake.advance(&client).unwrap().is_none() {
            listener.progress();
        }
    }
    for part in data.chunks(1 + usize::from(mode)) {
        let _ = client.write(part);
        listener.progress();
    }
    let _ = client.shutdown(Shutdown::Write);
    listener.progress();
    assert_eq!(listener.is_connected, is_authenticated);
}

struct Listener {
    /// Dropped before `payload`, to which it may be writing.
    tcp: Tcp,
    payload: Vec<u8>,
    is_connected: bool,
}

impl Listener {
    fn progress(&mut self) {
        self.tcp.progress_control();
        let max_payload = self.tcp.capabilities().max_payload;
        while let Some(event) = self.tcp.poll() {
            match event {
                Event::Connected(_) => self.is_connected = true,
                Event::Frame(frame) => {
                    assert!(frame.header().len() <= MAX_HEADER && frame.total_len() <= max_payload);
                    std::hint::black_box([frame.header(), frame.payload()].concat());
                    let (peer, remaining_len) = (frame.peer(), frame.remaining_len());
                    if remaining_len > 0 {
                        self.payload = vec![0; remaining_len];
                        // SAFETY: the vector stays until the next frame, which follows its event.
                        let destination =
                            unsafe { DestinationBuffer::new(Span::of_mut(&mut self.payload)) };
                        self.tcp.recv_payload_into(peer, destination);
                    }
                }
                _ => {}
            }
        }
    }
}
