//! The progress loop: a bounded amount of sending, then a bounded number of transport events.

use farside_core::Rank;
use farside_transport::Event;

use crate::engine::Engine;
use crate::engine::deferred::CompletionEvent;
use crate::engine::result::OpId;
use crate::engine::service::{ActiveMessageHandler, State};
use crate::engine::wire::{MAX_SMALL_MESSAGE_LEN, TagHeader};

const MAX_EVENTS_PER_POLL: usize = 64;

impl Engine {
    /// Requests a call of the handler's `progress` method, to poll state that no frame announces.
    pub fn schedule_progress(&mut self) {
        self.deferred.schedule_handler();
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    /// Does the transports' infrequent work, such as accepting connections.
    pub(crate) fn progress_control(&mut self) {
        self.router.progress_control();
        // That may have consumed an event on which the progress thread was about to wake.
        self.async_progress.wake_progress_thread(&self.rank_context);
    }

    /// Transmits the frames that the transports have buffered.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.async_progress.has_buffered_frames() && self.router.flush() {
            self.async_progress.record_flush();
        }
    }

    /// Passes the queued completion events to `handler`.
    pub(crate) fn dispatch_completions(&mut self, handler: &mut dyn ActiveMessageHandler) {
        while let Some(CompletionEvent { token, result, is_released }) =
            self.deferred.pop_completion()
        {
            handler.on_completion(self, token, result, is_released);
        }
        self.deferred.update_pending();
    }

    #[inline(always)]
    fn should_stop_polling(&self, until: Option<OpId>) -> bool {
        until.is_some_and(|id| !self.matching.expects_messages() && self.is_complete(id))
    }

    #[cold]
    fn release_application_tasks(&mut self) {
        // During an abort, one of the library's threads may be calling `progress`.
        if !self.membership.detector.is_aborted() {
            self.deferred.release_application_tasks();
        }
    }
}

impl State {
    /// Makes progress on an application thread. Returns whether anything happened.
    ///
    /// It stops once `until` is complete, since the receives for later messages may yet be posted.
    /// It continues if other receives are already being matched.
    #[inline(always)]
    pub(crate) fn progress(&mut self, until: Option<OpId>) -> bool {
        self.engine.count_poll();
        if self.engine.deferred.has_application_tasks() {
            self.engine.release_application_tasks();
        }
        let has_progressed = self.poll_transports(until);
        if has_progressed {
            self.engine.async_progress.wake_progress_thread(&self.engine.rank_context);
        }
        has_progressed
    }

    /// Spins briefly until a shared-memory frame arrives, unless there is something to send.
    #[inline(always)]
    pub(crate) fn spin_for_frame(&mut self) {
        if self.engine.async_progress.may_spin() && self.has_no_pending_sends() {
            self.engine.router.spin_for_frame();
        }
    }

    /// Makes progress, for a caller that has nothing to wait for but must not starve its peers.
    #[cold]
    #[inline(never)]
    pub fn progress_once(&mut self) {
        self.progress(None);
    }

    #[inline(always)]
    pub(crate) fn poll_transports(&mut self, until: Option<OpId>) -> bool {
        self.engine.async_progress.set_in_progress_call(true);
        let mut has_progressed = !self.has_no_pending_sends() && self.progress_sends();
        let (mut event_count, mut burst_peer) = (0, None);
        while event_count < MAX_EVENTS_PER_POLL && !self.engine.should_stop_polling(until) {
            if let Some(peer) = burst_peer.take() {
                event_count += self.poll_small_frames(peer, until);
                continue;
            }
            if let Some(frame) = self.engine.router.poll_frame(&mut self.frame_guard) {
                // A single frame is usually followed by none, so only a second one starts a burst.
                if has_progressed && frame.total_len() <= MAX_SMALL_MESSAGE_LEN {
                    burst_peer = Some(frame.peer());
                }
                self.engine.on_frame(&mut *self.handler, &frame);
            } else if !(self.engine.router.may_have_events() && self.poll_slow()) {
                break;
            }
            (has_progressed, event_count) = (true, event_count + 1);
            if self.engine.deferred.is_pending() {
                self.dispatch_completions();
                // That task may complete `until`, or post the receive for the next message.
                if until.is_some() && self.engine.deferred.has_resumed_task() {
                    break;
                }
            }
        }
        if has_progressed {
            self.engine.flush();
        }
        self.engine.async_progress.set_in_progress_call(false);
        has_progressed
    }

    /// Handles a burst of small messages from `peer`, which the ring limits to a few. Returns the
    /// number of frames.
    #[inline(never)]
    fn poll_small_frames(&mut self, peer: Rank, until: Option<OpId>) -> usize {
        let Self { engine, handler, frame_guard } = self;
        let mut frame_count = 0;
        while engine.are_fast_paths_enabled()
            && let Some(frame) =
                engine.router.poll_small_frame(peer, size_of::<TagHeader>(), frame_guard)
        {
            engine.on_frame(&mut **handler, &frame);
            frame_count += 1;
            if engine.deferred.is_pending() {
                engine.dispatch_completions(&mut **handler);
            }
            if engine.should_stop_polling(until) {
                break;
            }
        }
        frame_count
    }

    /// Whether `progress_sends` has nothing to do.
    #[inline(always)]
    pub(crate) fn has_no_pending_sends(&self) -> bool {
        let engine = &self.engine;
        !engine.transfers.has_work()
            && !engine.deferred.is_handler_scheduled()
            && !engine.async_progress.has_buffered_frames()
    }

    #[inline(never)]
    fn progress_sends(&mut self) -> bool {
        if self.engine.deferred.unschedule_handler() {
            self.handler.progress(&mut self.engine);
        }
        let has_progressed = self.engine.progress_send_queues() | self.engine.progress_copies();
        self.dispatch_completions();
        let was_buffering = self.engine.async_progress.has_buffered_frames();
        self.engine.flush();
        let has_flushed = was_buffering && !self.engine.async_progress.has_buffered_frames();
        // The flush may have freed the capacity that a backlog waits for.
        has_progressed || (has_flushed && self.engine.has_queued_frames())
    }

    /// Handles one event of any transport. Returns whether there was one.
    #[inline(never)]
    fn poll_slow(&mut self) -> bool {
        let Some(event) = self.engine.router.poll(&mut self.frame_guard) else { return false };
        match event {
            Event::Frame(frame) => self.engine.on_frame(&mut *self.handler, &frame),
            Event::PayloadReceived(peer) => {
                self.engine.on_payload_received(&mut *self.handler, peer)
            }
            Event::Completed(work_id) => self.engine.on_rdma_completed(work_id),
            Event::Connected(peer) => self.engine.on_connected(peer),
            Event::ConnectDelayed(peer, reason) => self.on_connect_delayed(peer, &reason),
            Event::Disconnected(peer, reason) => self.on_connection_closed(peer, &reason),
        }
        true
    }

    /// Passes the queued completion events to the handler.
    pub(crate) fn dispatch_completions(&mut self) {
        self.engine.dispatch_completions(&mut *self.handler);
    }
}
