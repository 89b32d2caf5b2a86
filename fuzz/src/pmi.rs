use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use farside::{Bootstrap, Builder};
use farside_launch::{PmiClient, PmiServer};

const SIZES: [usize; 2] = [2, 17];
const INITIAL_REPLIES: &[u8] = b"cmd=response_to_init farside_tells=1\ncmd=my_kvsname kvsname=k\ncmd=maxes vallen_max=4096\ncmd=appnum appnum=0\ncmd=put_result\ncmd=barrier_out\n";

/// Passes `input` to a launcher as its ranks' requests, and to a rank as its launcher's replies.
/// The replies may contain the addresses of other ranks.
pub fn fuzz_pmi(input: &[u8]) {
    let Some((&mode, text)) = input.split_first() else { return };
    let size = SIZES[usize::from(mode & 1)];
    let mut server = PmiServer::new(size, true, None);
    for (line_index, line) in String::from_utf8_lossy(text).lines().enumerate() {
        let replies = if line.is_empty() {
            server.handle_disconnect(line_index % size)
        } else {
            server.handle_request(line_index % size, line)
        };
        assert!(
            replies
                .iter()
                .all(|(rank, reply)| *rank < size && reply.find('\n') == Some(reply.len() - 1))
        );
    }

    let (socket, mut launcher) = UnixStream::pair().unwrap();
    launcher
        .write_all(&[if mode & 2 == 0 { INITIAL_REPLIES } else { b"" }, text].concat())
        .unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| io::copy(&mut &launcher, &mut io::sink()));
        match PmiClient::new(socket.into(), 1, size) {
            // With no transport enabled, it never connects to any of those addresses.
            Ok(pmi) if mode & 4 == 0 => {
                assert!(Builder::new().transports([]).join(Box::new(pmi)).is_err())
            }
            Ok(mut pmi) => assert!(
                pmi.exchange("address", Duration::from_secs(60))
                    .map_or(size, |addresses| addresses.len())
                    == size
            ),
            Err(_) => {}
        }
        // The scope does not wait for the thread's storage to be freed, which is reported as a
        // leak.
        drop(reader.join());
    });
}
