//! Identifiers that show which ranks share a kernel, or a network namespace.

use std::fs;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};

use crate::{Context, Result};

/// An id that is equal on all ranks under one kernel: the boot id, or without `/proc` the hostname.
pub fn read_node_id() -> Result<String> {
    match fs::read("/proc/sys/kernel/random/boot_id") {
        Err(cause) if matches!(cause.kind(), NotFound | PermissionDenied) => {
            Ok(hash_id(rustix::system::uname().nodename().to_bytes()))
        }
        boot_id => Ok(hash_id(&boot_id.context("read the kernel's boot id")?)),
    }
}

/// An id that is equal on all ranks that share loopback and the abstract socket namespace.
pub fn read_namespace_id(node_id: &str) -> String {
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |metadata| metadata.ino());
    hash_id(format!("{node_id}.{namespace}").as_bytes())
}

/// Keeps ids short, because every rank receives those of all others.
fn hash_id(id: &[u8]) -> String {
    hex::encode(&Sha256::digest(id)[..8])
}
