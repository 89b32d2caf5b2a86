//! The wake-up protocol. A lost wake-up leaves a thread blocked, which loom reports as a deadlock.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::wakeup::{RingFlags, WakeupFlags};
use crate::{AsymmetricFence, TestRing, check_model, push_frame};

#[derive(Default)]
struct Sleeper {
    wakeup_flags: WakeupFlags,
    ring_flags: RingFlags,
    is_notified: Mutex<bool>,
    condvar: Condvar,
}

impl Sleeper {
    fn notify(&self) {
        if self.wakeup_flags.set_ready(5) {
            *self.is_notified.lock().unwrap() = true;
            self.condvar.notify_one();
        }
    }

    fn sleep(&self) {
        let mut is_notified = self.is_notified.lock().unwrap();
        while !std::mem::take(&mut *is_notified) {
            is_notified = self.condvar.wait(is_notified).unwrap();
        }
    }
}

#[test]
fn reader_is_woken_for_every_frame() {
    check_model(|| {
        let (mut memory, sleeper) = (TestRing::new(256), Arc::new(Sleeper::default()));
        // SAFETY: the memory outlives the thread and the reader.
        let (mut writer, mut reader) = unsafe { memory.split() };
        sleeper.ring_flags.set_polled(true);
        let peer = Arc::clone(&sleeper);
        let writer_thread = thread::spawn(move || {
            for header in 0..2 {
                assert!(push_frame(&mut writer, header, &[]));
                if peer.ring_flags.needs_write_notification(AsymmetricFence) {
                    peer.notify();
                }
            }
        });
        // As in the transport, a ring is read only while it is in the poll set.
        let (mut is_in_poll_set, mut is_polled, mut received_count) = (true, true, 0);
        while received_count < 2 {
            is_in_poll_set |= sleeper.wakeup_flags.take_ready_bits() != 0;
            if let Some(view) = is_in_poll_set.then(|| reader.peek().unwrap()).flatten() {
                reader.pop(&view);
                received_count += 1;
                continue;
            }
            if std::mem::take(&mut is_polled) {
                sleeper.ring_flags.set_polled(false);
                AsymmetricFence.heavy();
            }
            is_in_poll_set = is_in_poll_set && reader.peek().unwrap().is_some();
            if sleeper.wakeup_flags.arm() && !is_in_poll_set {
                sleeper.sleep();
            }
        }
        writer_thread.join().unwrap();
    });
}

#[test]
fn writer_is_woken_when_space_is_released() {
    check_model(|| {
        let (mut memory, sleeper) = (TestRing::new(256), Arc::new(Sleeper::default()));
        // SAFETY: the memory outlives the thread and the writer.
        let (mut writer, mut reader) = unsafe { memory.split() };
        while push_frame(&mut writer, 0, &[]) {}
        let peer = Arc::clone(&sleeper);
        let reader_thread = thread::spawn(move || {
            let view = reader.peek().unwrap().unwrap();
            reader.pop(&view);
            if reader.publish_tail() && peer.ring_flags.needs_space_notification(AsymmetricFence) {
                peer.notify();
            }
        });
        while !push_frame(&mut writer, 1, &[]) {
            if sleeper.ring_flags.request_space_notification() {
                AsymmetricFence.heavy();
            }
            if !writer.refresh_tail() && sleeper.wakeup_flags.arm() {
                sleeper.sleep();
            }
            sleeper.wakeup_flags.take_ready_bits();
        }
        reader_thread.join().unwrap();
    });
}
