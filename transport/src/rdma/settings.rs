/// Overrides for the verbs and libfabric transports. A field that is `None` is chosen
/// automatically.
#[derive(Clone, Debug, Default)]
pub struct RdmaSettings {
    /// The verbs device, such as `mlx5_0` or `mlx5_0:1`, or a comma-separated list of them.
    pub device: Option<String>,
    /// The device's port number, starting at 1.
    pub port: Option<u8>,
    /// The index in that port's GID table.
    pub gid: Option<u8>,
    /// An upper bound on the path MTU: 256, 512, 1024, 2048 or 4096 bytes.
    pub mtu: Option<u32>,
    /// The InfiniBand partition key. Its membership bit, `0x8000`, is ignored.
    pub pkey: Option<u16>,
    /// The InfiniBand service level, or the Ethernet priority on RoCE: 0 to 15.
    pub service_level: Option<u8>,
    /// The traffic class of verbs packets. On RoCE v2 it is four times the DSCP, plus the ECN bits.
    pub traffic_class: Option<u8>,
    /// How many verbs ports one large transfer may use: 1 or 2.
    pub rails: Option<u8>,
    /// The libfabric provider, such as `efa` or `verbs;ofi_rxm`.
    pub provider: Option<String>,
    /// The provider's domain, as `fi_info` names it.
    pub domain: Option<String>,
    /// How many idle out-of-band sockets a rank keeps open. The default is 64.
    pub sockets: Option<usize>,
    /// The bound on cached registrations of heap memory, in MiB. Zero disables that cache.
    pub cache_mib: Option<usize>,
    /// The devices closest to this rank's CPUs. They break ties between equally suitable devices.
    /// If it is empty, verbs finds them in sysfs.
    pub nearest: Vec<String>,
}
