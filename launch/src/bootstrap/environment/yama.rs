//! Permits cross-memory attach among a job's ranks under the Yama security module.
//!
//! With `kernel.yama.ptrace_scope=1`, a process can access only its descendants, and ranks are
//! siblings. `PR_SET_PTRACER` extends that to one other process and all its descendants.

use rustix::process::{PTracer, Pid, set_ptracer};

use super::process::Process;

/// Lets the launcher's process tree access this process. The launcher is the nearest ancestor that
/// does not have this rank's values of `rank_variables`; nearer ones are wrappers of this rank.
pub(super) fn allow_launcher_tree(rank_variables: &[&str]) {
    let get_wrapper_parent = |pid| {
        let process = Process::open(pid)?;
        let is_wrapper = rank_variables.iter().all(|name| process.has_same_variable(name));
        is_wrapper.then(|| process.read_parent_pid().unwrap_or(0))
    };
    if let Some(pid) = find_launcher(std::os::unix::process::parent_id(), get_wrapper_parent) {
        // Without Yama this fails, and is not needed.
        let _ = set_ptracer(PTracer::ProcessID(pid));
    }
}

/// Returns `None` for PID 1, whose tree is every process, and for a launcher in another PID
/// namespace, whose pid is 0.
fn find_launcher(parent_pid: u32, get_wrapper_parent: impl Fn(u32) -> Option<u32>) -> Option<Pid> {
    let pid = std::iter::successors(Some(parent_pid), |&pid| get_wrapper_parent(pid)).last()?;
    Pid::from_raw(i32::try_from(pid).ok()?).filter(|pid| !pid.is_init())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launcher_is_the_first_ancestor_that_is_not_a_wrapper() {
        // Each process is the child of the one with half its pid, and wrappers have even pids.
        let find = |parent_pid| {
            find_launcher(parent_pid, |pid| (pid > 0 && pid.is_multiple_of(2)).then_some(pid / 2))
        };
        assert_eq!([7, 20].map(find), [7, 5].map(Pid::from_raw));
        assert_eq!([0, 1, 8].map(find), [None; 3]);
    }
}
