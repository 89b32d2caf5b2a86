//! The description of one test case.

use farside::{Result, World};

use crate::support::scale_count;

/// Runs before initialization, while the process has one thread. Its argument is the rank.
type PrepareFn = fn(usize);

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub rank_count: usize,
    /// The program that every rank runs.
    pub body: fn(World) -> Result<()>,
    /// A slow case is ignored by default, and is left out with faults or without fast paths.
    pub slow: bool,
    /// Such a case is ignored by default, since it needs a privilege.
    pub creates_namespace: bool,
    /// The rank that must be killed by `SIGKILL` during the case.
    pub victim: Option<usize>,
    pub needs: Needs,
    /// The function, and its name.
    pub prepare: Option<(PrepareFn, &'static str)>,
    /// The options of the simulated verbs device. Such a case runs only in the `sim` setup, and
    /// its `rank_count` is not scaled.
    pub device: Option<&'static str>,
    /// The ranks may use TCP in place of verbs, so the case itself asserts their routes.
    pub may_fall_back: bool,
}

/// What a case requires of its setup. Up to `Guest`, each variant implies the earlier ones.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    Nothing,
    /// One process per rank, because the case forks, stops, exits or measures it.
    Processes,
    /// Built-in transports, because the case checks their sockets, errors or idle CPU time.
    Builtin,
    /// Verbs or libfabric between all ranks.
    Rdma,
    /// An RDMA device that pins memory, and accesses it without the target's CPU.
    Device,
    Verbs,
    /// A virtual machine whose network the case may reconfigure.
    Guest,
    /// The case runs only in the `shm` setup.
    Shm,
    /// The case runs only in the mixed setups. It repeats another case with more ranks.
    Mixed,
    /// The case runs only in the setups whose global allocator is the shared heap.
    SharedHeap,
}

impl Case {
    pub const fn new(name: &'static str, rank_count: usize, body: fn(World) -> Result<()>) -> Self {
        Self {
            name,
            rank_count,
            body,
            slow: false,
            creates_namespace: false,
            victim: None,
            needs: Needs::Nothing,
            prepare: None,
            device: None,
            may_fall_back: false,
        }
    }

    /// Applies `CONFORMANCE_SCALE` to `rank_count`, which is not reduced below nine.
    pub fn scale_rank_count(self) -> Self {
        if self.device.is_some() {
            return self;
        }
        Self { rank_count: 1 + scale_count(self.rank_count - 1), ..self }
    }

    /// Returns `SETUP::GROUP::BODY[+PREPARE][+DEVICE_OPTION...]::N_ranks`.
    pub fn format_test_name(&self, setup_name: &str, group_name: &str) -> String {
        let prepare = self.prepare.map(|(_, name)| format!("+{name}")).unwrap_or_default();
        let options = self.device.unwrap_or_default().split_whitespace();
        let options: String = options.map(|option| format!("+{option}")).collect();
        let Self { name, rank_count, .. } = self;
        let name =
            format!("{setup_name}::{group_name}::{name}{prepare}{options}::{rank_count}_ranks");
        name.replace("::<", "<").replace(char::is_whitespace, "")
    }
}

/// `case!(body, rank_count)`, optionally followed by `prepare` and then other fields of [`Case`].
macro_rules! define_case {
    ($body:expr, $rank_count:expr, prepare: $prepare:expr $(, $field:ident: $value:expr)*) => {
        $crate::Case {
            prepare: Some(($prepare, stringify!($prepare))),
            ..$crate::case!($body, $rank_count $(, $field: $value)*)
        }
    };
    ($body:expr, $rank_count:expr $(, $field:ident: $value:expr)*) => {
        $crate::Case {
            $($field: $value,)*
            ..$crate::Case::new(stringify!($body), $rank_count, $body)
        }
    };
}
pub(crate) use define_case as case;
