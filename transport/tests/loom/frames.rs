//! The ring. loom itself checks that no slot body is read and written concurrently.

use loom::thread;

use crate::ring::Reader;
use crate::{TestRing, check_model, push_frame};

/// Checks the written part of the next frame repeatedly, until the frame is complete.
fn expect_frame(reader: &mut Reader, header: u8, payload: &[u8]) {
    loop {
        reader.publish_tail();
        if let Some(view) = reader.peek().unwrap() {
            // SAFETY: the frame has not been released, and `written_len` bytes of it are written.
            let actual =
                unsafe { [view.header.bytes(), view.payload.split(view.written_len).0.bytes()] };
            assert!(
                actual == [&[header], &payload[..view.written_len]]
                    && view.payload.len() == payload.len()
            );
            if view.written_len == payload.len() {
                return reader.pop(&view);
            }
        }
        thread::yield_now();
    }
}

/// Sends frames with these payload `lengths`. The first `concurrent_count` are read while the
/// writer runs, and must free enough space for the rest. Each further one multiplies the
/// interleavings.
fn check_delivery(data_len: usize, concurrent_count: usize, lengths: &'static [usize]) {
    check_model(move || {
        let frames = move || (1u8..).zip(lengths).map(|(index, &len)| (index, vec![index; len]));
        let mut memory = TestRing::new(data_len);
        // SAFETY: the memory outlives the thread and the reader.
        let (mut writer, mut reader) = unsafe { memory.split() };
        let writer_thread = thread::spawn(move || {
            for (header, payload) in frames() {
                while !push_frame(&mut writer, header, &payload) {
                    thread::yield_now();
                }
            }
        });
        for (header, payload) in frames().take(concurrent_count) {
            expect_frame(&mut reader, header, &payload);
        }
        reader.publish_tail();
        writer_thread.join().unwrap();
        for (header, payload) in frames().skip(concurrent_count) {
            expect_frame(&mut reader, header, &payload);
        }
        assert!(reader.peek().unwrap().is_none());
    });
}

#[test]
fn slots_are_reused_only_after_they_are_read() {
    check_delivery(256, 2, &[0, 55, 8, 1, 2, 3]);
}

#[test]
fn payloads_wrap_around_the_data_ring() {
    check_delivery(512, 2, &[128, 64, 128, 128, 128]);
}

#[test]
fn large_payload_is_read_while_it_is_written() {
    check_delivery(128 << 10, 1, &[20 << 10]);
}
