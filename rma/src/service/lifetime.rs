//! Creating and freeing windows, and attaching and detaching their regions.

use farside_core::DestinationBuffer;
use farside_core::Result;
use farside_message::Communicator;
use farside_message::service::{CommunicatorExt, Engine, Group, OpId, OpResult, StartResult};
use rustc_hash::FxHashMap;

use super::epoch_counts::EpochCounts;
use super::fence::FenceState;
use super::{CALLS_PER_PROGRESS, PendingDetach, RmaService, WindowKey, WindowState};
use crate::address::Generation;
use crate::target::{DetachingRegion, Target};

impl RmaService {
    pub(crate) fn create_window(
        &mut self,
        engine: &Engine,
        communicator: &Communicator,
    ) -> WindowKey {
        self.fast_path_mask =
            if engine.are_fast_paths_enabled() { CALLS_PER_PROGRESS - 1 } else { 0 };
        let key = self.find_or_create_window(communicator.context_id());
        self.windows[key.index].group = Some(communicator.group().clone());
        key
    }

    pub(super) fn find_or_create_window(&mut self, context: u64) -> WindowKey {
        let index = *self.window_by_context.entry(context).or_insert_with(|| {
            let target = self.is_closed.then(|| Box::new(Target::new(context, true)));
            let origins = FxHashMap::default();
            self.windows.insert(WindowState {
                context,
                target,
                origins,
                epoch_origins: Vec::new(),
                unflushed: Vec::new(),
                epoch_counts: EpochCounts::default(),
                multi_target_epoch: 0,
                multi_target_flags: 0,
                is_weak: false,
                fences: FenceState::default(),
                group: None,
                allowed_ranks: None,
                drain_operation: None,
                remaining_peers: None,
            })
        });
        WindowKey { index, context }
    }

    /// Ends this rank's epochs and forbids new ones. The operation completes once they have closed.
    pub(crate) fn drain_window(&mut self, engine: &mut Engine, key: WindowKey) -> StartResult {
        if let Err(error) = engine.check_open() {
            return engine.start_failed(error);
        }
        self.end_epochs(engine, key.index);
        let window = &mut self.windows[key.index];
        window.group = None;
        if window.epoch_counts.busy_count() == 0 {
            return StartResult::completed(OpResult::NONE);
        }
        StartResult::pending(*window.drain_operation.insert(engine.start_internal(None)))
    }

    /// For a window whose final barrier failed: keeps serving it until all other ranks of `group`
    /// have disconnected.
    pub(crate) fn defer_free(&mut self, engine: &mut Engine, key: WindowKey, group: &Group) {
        let other_ranks = (0..group.size()).filter(|&rank| rank != group.rank());
        self.windows[key.index].remaining_peers =
            Some(other_ranks.map(|rank| group.get_job_rank(rank)).collect());
        self.remove_if_unused(engine, key);
    }

    pub(super) fn remove_if_unused(&mut self, engine: &mut Engine, key: WindowKey) {
        let Some(remaining_peers) = &mut self.windows[key.index].remaining_peers else { return };
        while remaining_peers.pop_if(|peer| engine.check_alive(*peer).is_err()).is_some() {}
        if remaining_peers.is_empty() {
            self.remove_window(engine, key);
        }
    }

    /// Call it once every rank has drained the window.
    pub(crate) fn remove_window(&mut self, engine: &mut Engine, key: WindowKey) {
        let mut window = self.windows.remove(key.index);
        if let Some(target) = &mut window.target {
            target.remove_leases(engine, |_| true);
        }
        self.window_by_context.remove(&window.context);
        window.origins.into_values().for_each(|key| drop(self.origins.remove(key)));
    }

    /// Attaches `memory`, which stays valid until its detach has completed. Returns the generation
    /// of the region's addresses.
    pub(crate) fn attach_region(
        &mut self,
        engine: &mut Engine,
        key: WindowKey,
        memory: DestinationBuffer<'static>,
        is_raw: bool,
    ) -> Result<Generation> {
        let generation = if is_raw { Generation::RAW } else { self.last_generation.advance() };
        if !memory.is_empty() {
            engine.check_open()?;
            let (target, mut handler) = self.borrow_target(engine, key.index);
            target.attach(&mut handler, memory, generation)?;
        }
        Ok(generation)
    }

    /// The operation completes once no access to the region is in progress. It never fails.
    pub(crate) fn detach_region(
        &mut self,
        engine: &mut Engine,
        key: WindowKey,
        start: u64,
    ) -> StartResult {
        let is_finalized = self.is_closed
            && self.awaiting_transfers.is_empty()
            && self.awaiting_hazards.is_empty();
        if is_finalized || self.find_window(key).is_none() {
            return StartResult::completed(OpResult::NONE);
        }
        let (target, mut handler) = self.borrow_target(engine, key.index);
        let region = target.detach(&mut handler, start);
        match region.and_then(|region| self.start_quiescence_wait(engine, key, region)) {
            Some(id) => StartResult::pending(id),
            None => StartResult::completed(OpResult::NONE),
        }
    }

    pub(super) fn detach_all_regions(&mut self, engine: &mut Engine, key: WindowKey) {
        let (target, mut handler) = self.borrow_target(engine, key.index);
        for region in target.detach_all(&mut handler) {
            if let Some(id) = self.start_quiescence_wait(engine, key, region) {
                engine.release(id, None);
            }
        }
    }

    /// If `region` is being accessed, starts an operation that completes when it no longer is.
    fn start_quiescence_wait(
        &mut self,
        engine: &mut Engine,
        window: WindowKey,
        region: DetachingRegion,
    ) -> Option<OpId> {
        let detaches = if self.ref_counts.is_referenced(region.id) {
            self.awaiting_transfers.entry(region.id).or_default()
        } else if self.windows[window.index].get_or_create_target().has_hazard_pointer_in(&region) {
            engine.schedule_progress();
            &mut self.awaiting_hazards
        } else {
            return None;
        };
        let id = engine.start_internal(None);
        detaches.push(PendingDetach { window, region, id });
        Some(id)
    }

    /// Handles the completion of the target-side transfer `key`, and resumes the detaches that it
    /// delayed.
    pub(super) fn complete_transfer(&mut self, engine: &mut Engine, key: usize, is_success: bool) {
        for region_ref in self.transfers.remove(key).complete(engine, is_success) {
            if let Some(region_id) = self.ref_counts.release(region_ref)
                && let Some(detaches) = self.awaiting_transfers.remove(&region_id)
            {
                self.awaiting_hazards.extend(detaches);
                engine.schedule_progress();
            }
        }
    }

    pub(super) fn progress_detaches(&mut self, engine: &mut Engine) {
        let mut detaches = std::mem::take(&mut self.awaiting_hazards);
        detaches.retain(|PendingDetach { window, region, id }| {
            let target = self.find_window(*window).and_then(|window| window.target.as_ref());
            let is_accessed = target.is_some_and(|target| target.has_hazard_pointer_in(region));
            if is_accessed {
                engine.schedule_progress();
            } else {
                engine.complete(*id, Ok(0));
            }
            is_accessed
        });
        self.awaiting_hazards = detaches;
    }
}
