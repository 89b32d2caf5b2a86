//! A setup is a configuration of transports that the cases run on.

use std::env;

use crate::{Case, Needs};

/// These need no RDMA device or library.
const DEFAULT_SETUPS: &str = "shm,tcp,mixed,faulty_shm,faulty_tcp";

/// The setups that run verbs on the simulated device, and its options in each.
const SIMULATED_SETUPS: [(&str, &str); 7] = [
    ("sim", ""),
    ("sim_vf", "grh_required ranks_per_node=1"),
    ("sim_pkey", "limited_pkey"),
    ("sim_roce", "roce ranks_per_node=1"),
    ("sim_no_srq", "no_srq"),
    ("sim_multi", "devices=2 ports=2"),
    ("sim_odp", "odp"),
];

#[derive(Clone)]
pub struct Setup {
    pub name: String,
    routing: Routing,
    pub has_faults: bool,
    pub has_fast_paths: bool,
    /// The test program selects its global allocator by the setup's name.
    has_shared_heap: bool,
    /// The options of the simulated verbs device, if the setup uses it.
    device: Option<&'static str>,
    /// The strongest requirement that it meets.
    provides: Needs,
}

#[derive(Clone, Copy)]
enum Routing {
    /// All ranks use the built-in transport of this name.
    Forced(&'static str),
    /// Rank 2 uses the built-in transport of this name. The others select automatically.
    Mixed(&'static str),
    /// All ranks use the custom transport of this name.
    Custom(&'static str),
}

impl Setup {
    fn new(name: &str, routing: Routing, provides: Needs) -> Self {
        let name = name.into();
        Self {
            name,
            routing,
            has_faults: false,
            has_fast_paths: true,
            has_shared_heap: false,
            device: None,
            provides,
        }
    }

    fn with_faults(self) -> Self {
        Self { name: format!("faulty_{}", self.name), has_faults: true, ..self }
    }

    fn with_shared_heap(self) -> Self {
        Self { name: format!("shared_heap_{}", self.name), has_shared_heap: true, ..self }
    }

    fn list_builtin() -> Vec<Self> {
        let force =
            |transport, provides| Self::new(transport, Routing::Forced(transport), provides);
        let mut setups = vec![
            force("shm", Needs::Builtin),
            force("tcp", Needs::Builtin),
            force("verbs", Needs::Verbs),
            force("fabric", Needs::Rdma),
            Self::new("guest", Routing::Forced("verbs"), Needs::Guest),
            Self::new("fabric_device", Routing::Forced("fabric"), Needs::Device),
            Self::new("mixed", Routing::Mixed("tcp"), Needs::Builtin),
            Self::new("mixed_verbs", Routing::Mixed("verbs"), Needs::Builtin),
            Self {
                has_fast_paths: false,
                ..Self::new("no_fast_paths", Routing::Forced("shm"), Needs::Builtin)
            },
        ];
        // Injected faults change the device counters that the RDMA cases assert.
        let transports = ["shm", "tcp", "verbs", "fabric"];
        setups.extend(transports.map(|transport| force(transport, Needs::Builtin).with_faults()));
        // So does the shared heap, since its memory stays registered.
        setups.extend(transports.map(|name| force(name, Needs::Builtin).with_shared_heap()));
        let simulate = |name, options, routing, provides| Self {
            device: Some(options),
            ..Self::new(name, routing, provides)
        };
        let verbs = Routing::Forced("verbs");
        setups.extend(
            SIMULATED_SETUPS.map(|(name, options)| simulate(name, options, verbs, Needs::Verbs)),
        );
        setups.extend([
            // Heap memory is copied there, which changes the counters that the RDMA cases assert.
            simulate("sim_no_copy_on_fork", "no_copy_on_fork", verbs, Needs::Builtin),
            simulate("mixed_sim", "", Routing::Mixed("verbs"), Needs::Builtin),
            simulate("sim", "", verbs, Needs::Builtin).with_faults(),
            simulate("sim", "", verbs, Needs::Builtin).with_shared_heap(),
        ]);
        setups
    }

    /// Returns the setups that `CONFORMANCE_SETUPS` names.
    pub fn select_builtin() -> Vec<Self> {
        let names = env::var("CONFORMANCE_SETUPS").unwrap_or(DEFAULT_SETUPS.into());
        let setups = Self::list_builtin();
        let find_setup = |name| {
            setups.iter().find(|setup| setup.name == name).cloned().unwrap_or_else(|| {
                let valid_names: Vec<_> = setups.iter().map(|setup| &setup.name).collect();
                panic!("CONFORMANCE_SETUPS has the unknown setup {name:?}; use {valid_names:?}")
            })
        };
        names.split(',').map(find_setup).collect()
    }

    /// Returns the setups for the custom transport `name`: without and with fault injection.
    pub fn list_custom(name: &'static str, provides: Needs) -> Vec<Self> {
        let setup = Self::new(name, Routing::Custom(name), provides);
        vec![setup.clone(), setup.with_faults()]
    }

    /// Whether `case` can run in this setup, and tests something there that `shm` does not.
    pub fn includes(&self, case: &Case) -> bool {
        let min_rank_count = match (self.routing, self.name.as_str()) {
            (_, name) if case.device.is_some() => return name == "sim",
            _ if case.needs == Needs::SharedHeap => return self.has_shared_heap,
            (Routing::Forced(_), "guest") => return case.needs == Needs::Guest,
            (Routing::Forced(_), "shm") if case.needs == Needs::Shm => return true,
            (Routing::Mixed(_), _) if case.needs == Needs::Mixed => return true,
            // A single rank uses only the loopback transport.
            (Routing::Forced(_), "shm" | "no_fast_paths") => 1,
            (Routing::Mixed(_), _) => 3,
            _ => 2,
        };
        case.rank_count >= min_rank_count
            && case.needs <= self.provides
            && (case.victim.is_none() || self.provides >= Needs::Processes)
            && !(case.slow && (self.has_faults || !self.has_fast_paths))
    }

    /// Returns the options of the simulated verbs device for `case`, if this setup uses it.
    pub fn get_device_options(&self, case: &Case) -> Option<String> {
        let (setup_options, case_options) = (self.device?, case.device.unwrap_or_default());
        let extra_options = env::var("CONFORMANCE_DEVICE").unwrap_or_default();
        Some(format!("{setup_options} {case_options} {extra_options}"))
    }

    /// Returns the value of `FARSIDE_TRANSPORT` for `rank`. An empty one selects automatically.
    pub fn get_transport_setting(&self, case: &Case, rank: usize) -> &'static str {
        match self.routing {
            _ if case.may_fall_back => "verbs,tcp",
            Routing::Forced(transport) => transport,
            Routing::Mixed(transport) if rank == 2 => transport,
            Routing::Mixed(_) | Routing::Custom(_) => "",
        }
    }

    /// Returns the name of the transport by which `rank` must reach `peer`.
    pub fn get_expected_route(&self, rank: usize, peer: usize) -> &'static str {
        match self.routing {
            _ if rank == peer => "self",
            Routing::Mixed(_) if rank != 2 && peer != 2 => "shm",
            Routing::Forced(name) | Routing::Mixed(name) | Routing::Custom(name) => name,
        }
    }
}
