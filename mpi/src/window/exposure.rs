//! Exposure epochs: `MPI_Win_post`, `MPI_Win_wait` and `MPI_Win_test`.

use super::epochs::rma_sync_error;
use super::{RankList, Window};
use crate::abi::*;

pub(super) enum ExposureEpoch {
    /// With its origins. `MPI_Win_wait` needs no request.
    Posted(RankList),
    /// After the first `MPI_Win_test`.
    Tested(farside::Request<()>),
}

impl Window {
    pub(super) fn post(&self, group: Group, assertions: Int) -> Result<()> {
        if self.details().exposure_epoch.get().is_some() {
            return Err(rma_sync_error(
                "an exposure epoch is already open; call MPI_Win_wait first",
            ));
        }
        let origins = self.translate_group(group)?;
        if assertions & MODE_NOCHECK == 0 {
            self.inner().announce_post(&origins)?;
        }
        self.details().exposure_epoch.fill(ExposureEpoch::Posted(origins));
        Ok(())
    }

    pub(super) fn wait(&self) -> Result<()> {
        Ok(match self.take_exposure_epoch()? {
            ExposureEpoch::Posted(origins) => self.inner().wait_for_origins(&origins),
            ExposureEpoch::Tested(request) => request.wait(),
        }?)
    }

    /// Whether [`Window::wait`] would return immediately.
    pub(super) fn test(&self) -> Result<bool> {
        let request = match self.take_exposure_epoch()? {
            ExposureEpoch::Posted(origins) => self.inner().iwait_for_origins(&origins)?,
            ExposureEpoch::Tested(request) => request,
        };
        let is_complete = request.test();
        self.details().exposure_epoch.fill(ExposureEpoch::Tested(request));
        Ok(is_complete)
    }

    #[inline]
    fn take_exposure_epoch(&self) -> Result<ExposureEpoch> {
        self.details()
            .exposure_epoch
            .replace(None)
            .ok_or_else(|| rma_sync_error("no exposure epoch is open; call MPI_Win_post first"))
    }
}
