//! `libmpi_abi.so`: the MPI 5.0 standard ABI, as a thin layer over Farside's public API.
//!
//! Each function is declared once, in a `calls!` block, which exports its symbols and generates its
//! prototype in `include/mpi.h`. Callers are trusted to follow the standard's rules for pointers
//! and handles; those rules are the invariants of the argument types in `abi`.

#[macro_use]
mod abi;
mod attribute;
mod buffered;
mod collective;
mod communicator;
mod datatype;
mod environment;
mod error;
mod error_storage;
mod group;
mod handler;
#[cfg(test)]
mod header;
mod info;
mod integers;
mod intercommunicator;
mod memory;
mod message;
mod object;
mod operation;
mod optional_mutex;
mod probe;
mod request;
mod status;
mod unsupported;
mod window;
