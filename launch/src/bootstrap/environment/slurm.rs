//! How this process relates to the Slurm step whose variables it has.

use std::os::fd::RawFd;
use std::{fs, process};

use super::process::Process;
use super::{is_set, parse_variable, read_variable};

pub(super) const TASK_COUNT: &str = "SLURM_STEP_NUM_TASKS";

/// Whether the PMIx server is Slurm's plugin.
pub(crate) fn is_slurm_pmix() -> bool {
    read_variable("PMIX_NAMESPACE").is_some_and(|namespace| namespace.starts_with("slurm.pmix."))
}

/// The process that `srun` started: this one or an ancestor.
pub(super) fn find_task() -> Option<Process> {
    Process::open(parse_variable("SLURM_TASK_PID").ok()?)
}

/// The terminal of `srun --pty`, which only task 0 has. The other tasks do not run what is typed
/// there.
pub(super) struct PtySession {
    /// `None` if it is not visible, as from a container.
    task: Option<Process>,
}

impl PtySession {
    /// `Some` if this process is a descendant of that task.
    pub(super) fn find() -> Option<Self> {
        if !is_set("SLURM_PTY_PORT") || parse_variable::<u32>("SLURM_PROCID").is_ok_and(|id| id > 0)
        {
            return None;
        }
        let task = find_task();
        // The tasks of an inner `srun` inherit `SLURM_PTY_PORT`, but have no terminal.
        let is_other_task = task.as_ref().is_some_and(|task| {
            task.pid == process::id()
                || task.read_descriptor_target(0).is_some_and(|path| !path.starts_with("/dev/pts"))
        });
        (!is_other_task).then_some(Self { task })
    }

    /// Whether the variable `name` describes the session's step, and not an inner launcher's job.
    pub(super) fn owns_variable(&self, name: &str) -> bool {
        name == TASK_COUNT || self.task.as_ref().is_some_and(|task| task.has_same_variable(name))
    }

    /// Whether the PMIx variables were meant for the session's shell.
    pub(super) fn owns_pmix(&self) -> bool {
        self.get_shell().is_some() && is_slurm_pmix()
    }

    /// Whether `PMI_FD` was meant for the session's shell. `live_descriptor` is its value, if it is
    /// open.
    pub(super) fn owns_pmi(&self, live_descriptor: Option<RawFd>) -> bool {
        self.get_shell().is_some_and(|shell| match live_descriptor {
            Some(descriptor) => {
                shell.read_descriptor_target(descriptor)
                    == fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()
            }
            None => shell.has_same_variable("PMI_FD"),
        })
    }

    /// A task that is a debugger or a script starts a real rank, which needs the step's PMI.
    fn get_shell(&self) -> Option<&Process> {
        self.task.as_ref().filter(|task| task.is_interactive_shell())
    }
}
