use std::io;
use std::time::{Duration, Instant};

use farside_connect::{Secret, connect_bootstrap};
use farside_core::{Error, ErrorKind, Rank, Result};

use crate::bootstrap::line_socket::LineSocket;
use crate::bootstrap::{Bootstrap, FailureSink, timeout_error};

/// Any client receives a MAC under the secret, which allows an offline brute-force search.
const MIN_SECRET_LEN: usize = 16;

/// The TCP bootstrap, for ranks that have no launcher. Rank 0 listens at a known address, and the
/// others connect to it. The ranks may start in any order.
#[doc(alias = "TcpBootstrap")]
pub struct Meeting {
    host: String,
    /// Rank 0 listens on the first of these that is free.
    ports: Vec<u16>,
    rank: usize,
    size: usize,
    secret: Secret,
    /// During start-up: on rank 0, one for each other rank; elsewhere, the one to rank 0.
    sockets: Vec<(Rank, LineSocket)>,
}

impl Meeting {
    /// `address` is `HOST:PORT`, and `secret` is any text of 16 bytes or more that all ranks share.
    ///
    /// # Errors
    /// `InvalidInput` if `address` is malformed, `rank >= size`, or `secret` is too short.
    pub fn new(address: &str, rank: usize, size: usize, secret: &str) -> Result<Self> {
        let (host, port) = address.rsplit_once(':').unwrap_or_default();
        let message = match port.parse::<u16>().ok().filter(|_| !host.is_empty()) {
            None | Some(0) => {
                format!("the bootstrap address should be HOST:PORT, but is {address:?}")
            }
            _ if rank >= size => format!("there is no rank {rank} in a job of {size}"),
            _ if secret.len() < MIN_SECRET_LEN => format!(
                "the TCP bootstrap needs a secret of {MIN_SECRET_LEN} bytes or more: give all ranks the same FARSIDE_SECRET, such as the output of `openssl rand -hex 16`"
            ),
            Some(port) => {
                let (host, secret) = (host.to_owned(), Secret::from_passphrase(secret));
                return Ok(Self {
                    host,
                    ports: vec![port],
                    rank,
                    size,
                    secret,
                    sockets: Vec::new(),
                });
            }
        };
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// Uses the first free one of `ports` instead of the address's port. That port still identifies
    /// the job, so that jobs with the same secret and overlapping `ports` reject each other.
    pub(crate) fn with_substitute_ports(self, ports: Vec<u16>) -> Self {
        let secret = self.secret.combine_with(&Secret::from_passphrase(&self.ports[0].to_string()));
        Self { ports, secret, ..self }
    }

    fn gather_and_broadcast(
        &mut self,
        address: &str,
        deadline: Instant,
    ) -> Result<Vec<String>, (Rank, io::Error)> {
        let mut addresses = vec![address.to_owned()];
        for (rank, socket) in &mut self.sockets {
            let line = socket.read_line(Some(deadline)).map_err(|cause| (*rank, cause))?;
            match line.split_once(' ') {
                Some((size, address)) if size.parse() == Ok(self.size) => {
                    addresses.push(address.to_owned())
                }
                other => {
                    let remote_size = other.unwrap_or_default().0;
                    return Err((
                        *rank,
                        io::Error::other(format!(
                            "its job size is {remote_size}, but that of rank 0 is {}",
                            self.size
                        )),
                    ));
                }
            }
        }
        let reply = addresses.join("\n") + "\n";
        // A rank that has exited meanwhile is detected as failed later.
        self.sockets
            .iter()
            .for_each(|(_, socket)| drop(socket.send_with_deadline(&reply, Some(deadline))));
        Ok(addresses)
    }

    fn exchange_with_root(&mut self, address: &str, deadline: Instant) -> io::Result<Vec<String>> {
        let socket = &mut self.sockets[0].1;
        socket.send_text(&format!("{} {address}\n", self.size))?;
        (0..self.size).map(|_| socket.read_line(Some(deadline))).collect()
    }
}

impl Bootstrap for Meeting {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allows_further_exchanges(&self) -> bool {
        true
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        let deadline = Instant::now() + timeout;
        if self.sockets.is_empty() {
            let streams = connect_bootstrap(
                (Rank(self.rank as u32), self.size),
                (&self.host, &self.ports),
                &self.secret,
                deadline,
            )?;
            self.sockets =
                streams.into_iter().map(|(rank, stream)| (rank, LineSocket::new(stream))).collect();
        }
        let addresses = match self.rank {
            0 => self.gather_and_broadcast(address, deadline),
            _ => self.exchange_with_root(address, deadline).map_err(|cause| (Rank(0), cause)),
        };
        addresses.map_err(|(rank, cause)| match cause.kind() {
            io::ErrorKind::TimedOut => timeout_error(timeout),
            _ => Error::new(
                ErrorKind::PeerFailed(rank.index()),
                format_args!("{rank} has failed during start-up: {cause}"),
            ),
        })
    }

    fn secret(&self) -> Option<Secret> {
        Some(self.secret.clone())
    }

    fn started(&mut self, _: FailureSink) -> Result<()> {
        self.sockets = Vec::new();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn ranks_exchange_addresses_although_the_first_port_is_in_use() {
        let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports: Vec<_> =
            listeners.iter().map(|listener| listener.local_addr().unwrap().port()).collect();
        // Only the first listener stays open. It never responds.
        let _unrelated_listener = listeners.into_iter().next();
        let threads = [2, 1, 0].map(|rank| {
            let bootstrap = Meeting::new("127.0.0.1:1", rank, 3, "0123456789abcdef").unwrap();
            let mut bootstrap = bootstrap.with_substitute_ports(ports.clone());
            std::thread::spawn(move || {
                ["a", "b"].map(|prefix| {
                    bootstrap.exchange(&format!("{prefix}{rank}"), Duration::from_secs(60)).unwrap()
                })
            })
        });
        for thread in threads {
            assert_eq!(thread.join().unwrap(), [["a0", "a1", "a2"], ["b0", "b1", "b2"]]);
        }
    }
}
