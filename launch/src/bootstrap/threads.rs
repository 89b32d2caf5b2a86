use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use farside_core::{Error, ErrorKind, Result, reserve_descriptors};

use crate::bootstrap::{Bootstrap, timeout_error};

/// The file descriptors that one rank opens during start-up.
const DESCRIPTORS_PER_RANK: usize = 24;

/// The bootstrap of one rank in a job whose ranks are threads of this process.
pub struct ThreadBootstrap {
    rank: usize,
    size: usize,
    members: Arc<(Mutex<Vec<Member>>, Condvar)>,
}

#[derive(Clone, Default)]
struct Member {
    /// One for each exchange.
    addresses: Vec<String>,
    has_exited: bool,
}

impl ThreadBootstrap {
    /// Creates the bootstraps of all `size` ranks.
    pub fn create_job(size: usize) -> Vec<Self> {
        // The ranks start concurrently, so that each one's own reservation does not cover the
        // others.
        reserve_descriptors(DESCRIPTORS_PER_RANK * size);
        let members = Arc::new((Mutex::new(vec![Member::default(); size]), Condvar::new()));
        (0..size).map(|rank| Self { rank, size, members: Arc::clone(&members) }).collect()
    }
}

impl Bootstrap for ThreadBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn app_number(&self) -> Option<u32> {
        Some(0)
    }

    fn allows_further_exchanges(&self) -> bool {
        true
    }

    fn exchange(&mut self, address: &str, timeout: Duration) -> Result<Vec<String>> {
        let (members, changed) = &*self.members;
        let mut members = members.lock().unwrap_or_else(PoisonError::into_inner);
        let round = members[self.rank].addresses.len();
        members[self.rank].addresses.push(address.to_owned());
        let is_pending = |member: &Member| member.addresses.len() <= round && !member.has_exited;
        if !members.iter().any(is_pending) {
            changed.notify_all();
        }
        let result =
            changed.wait_timeout_while(members, timeout, |members| members.iter().any(is_pending));
        let (members, wait_result) = result.unwrap_or_else(PoisonError::into_inner);
        if wait_result.timed_out() {
            return Err(timeout_error(timeout));
        }
        let get_address = |(rank, member): (usize, &Member)| {
            member.addresses.get(round).cloned().ok_or_else(|| {
                Error::new(
                    ErrorKind::PeerFailed(rank),
                    format_args!("rank {rank} exited during start-up"),
                )
            })
        };
        members.iter().enumerate().map(get_address).collect()
    }
}

impl Drop for ThreadBootstrap {
    fn drop(&mut self) {
        let (members, changed) = &*self.members;
        members.lock().unwrap_or_else(PoisonError::into_inner)[self.rank].has_exited = true;
        changed.notify_all();
    }
}
