//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it. Its library is loaded at run time.

mod client;
#[expect(non_snake_case, reason = "the functions keep their C names")]
mod library;
mod sys;

pub(crate) use client::PmixClient;
