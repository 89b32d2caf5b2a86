//! The transports, devices and settings that a rank would find on this node.

use std::sync::Arc;

use farside_core::Rank;
use farside_transport::{DeviceInfo, OpenTransport, ProviderFilter, RankContext, list_devices};

use crate::settings::Settings;
use crate::{Builtin, Error, ErrorKind, Result, Setting};

/// System information: the result of [`Builder::survey`](crate::Builder::survey).
#[doc(alias = "SystemInfo")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The built-in transports, the preferred one first.
    pub transports: Vec<TransportInfo>,
    /// Every setting.
    pub settings: Vec<Setting>,
}

/// The state of one transport on this node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportInfo {
    /// The transport.
    pub transport: Builtin,
    /// The error that prevents its use, or `None` if it can be used.
    #[doc(alias = "error")]
    pub obstacle: Option<Error>,
    /// The devices or interfaces that it can use.
    pub devices: Vec<DeviceInfo>,
}

pub(crate) fn query_system(settings: Settings) -> Result<Survey> {
    let (settings, setting_list) = settings.merge_environment()?;
    let context = RankContext::new(Rank(0), 2, settings.create_rank_config()?)?;
    let info = |transport: Builtin| {
        let error = match settings.allows(transport) {
            true => try_to_open(&context, &settings, transport).err(),
            false => Some(Error::new(ErrorKind::Unavailable, "FARSIDE_TRANSPORT excludes it")),
        };
        TransportInfo { transport, obstacle: error, devices: list_devices(transport, &context) }
    };
    Ok(Survey { transports: Builtin::ALL.map(info).into(), settings: setting_list })
}

pub(crate) fn check_transport(settings: Settings, transport: Builtin) -> Result<()> {
    let settings = settings.merge_environment()?.0;
    try_to_open(
        &RankContext::new(Rank(0), 2, settings.create_rank_config()?)?,
        &settings,
        transport,
    )
}

fn try_to_open(context: &Arc<RankContext>, settings: &Settings, transport: Builtin) -> Result<()> {
    OpenTransport::open_builtin(
        transport,
        context,
        &settings.resolve_rdma_settings(transport)?,
        ProviderFilter::Any,
    )
    .map(drop)
}
