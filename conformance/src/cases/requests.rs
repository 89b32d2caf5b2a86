//! Testing, waiting, scopes, futures and threads.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::thread;
use std::time::Duration;

use farside::{Communicator, ErrorKind, Pending, Request, Result, World};
use farside::{test_all, test_any, test_some, wait_all, wait_any, wait_some};

use crate::support::*;
use crate::{Case, Needs, case};

pub const CASES: &[Case] = &[
    case!(test_and_wait_report_exactly_completed_requests, 2),
    case!(large_request_set_reports_exactly_completed_requests, 1),
    case!(scope_waits_for_all_and_reports_unobserved_errors, 2),
    case!(futures_complete_for_every_size, 2),
    case!(idle_futures_use_no_cpu_and_are_woken, 2, slow: true, needs: Needs::Builtin),
    case!(polling_future_wakes_successor_when_removed, 1),
    case!(rank_is_not_stalled_after_wait_returns, 1),
    case!(two_threads_wait_on_one_request, 2),
    case!(external_request_completes_on_completer_drop, 1),
    case!(waker_may_call_blocking_receive, 2),
    case!(per_thread_order_holds_while_one_thread_blocks, 3),
];

fn test_and_wait_report_exactly_completed_requests(world: World) -> Result<()> {
    if world.rank() == 0 {
        for tags in [&[2][..], &[0, 3], &[1]] {
            recv_value::<u8>(&world, 1, 9)?;
            // Long enough for the receiver to park.
            thread::sleep(Duration::from_millis(10));
            tags.iter().try_for_each(|&tag| world.send(&[tag], 1, tag))?;
        }
        return world.barrier();
    }
    let trigger_sends = || world.send(&[0u8], 0, 9);
    let mut requests: Vec<Option<Request<Vec<u32>>>> =
        (0..4).map(|tag| world.irecv(vec![9], 0, tag).ok()).collect();
    assert_eq!(
        (test_any(&requests), test_some(&requests), test_all(&requests)),
        (None, vec![], false)
    );

    trigger_sends()?;
    assert_eq!(wait_any(&requests), Some(2));
    assert_eq!(requests[2].take().unwrap().wait()?.0, [2]);

    trigger_sends()?;
    assert_eq!(wait_some(&requests)[0], 0);
    while test_some(&requests) != [0, 3] {}
    assert_eq!((test_any(&requests), test_all(&requests)), (Some(0), false));

    trigger_sends()?;
    let barrier = world.ibarrier();
    wait_all(&[&barrier as &dyn Pending, &requests[1]]);
    assert!(test_all(&requests) && barrier.test());
    for (tag, request) in [0, 1, 3].into_iter().zip(requests.iter_mut().filter_map(Option::take)) {
        assert_eq!(request.wait()?.0, [tag]);
    }
    assert_eq!(
        (wait_any(&requests), wait_some(&requests), test_all(&requests)),
        (None, vec![], true)
    );
    barrier.wait()
}

/// The set is longer than what is scanned under one acquisition of the engine lock.
fn large_request_set_reports_exactly_completed_requests(world: World) -> Result<()> {
    const REQUEST_COUNT: u32 = 2500;
    let post_receive = |tag| (tag % 7 != 0).then(|| world.irecv(vec![0u8], 0, tag).unwrap());
    let mut requests: Vec<_> = (0..REQUEST_COUNT).map(post_receive).collect();
    let mut expected = Vec::new();
    for index in [2498, 1025, 1024, 1023, 1] {
        world.send(&[1u8], 0, index as u32)?;
        expected.insert(0, index);
        assert_eq!((wait_any(&requests), test_some(&requests)), (Some(index), expected.clone()));
    }
    // A send that completes immediately has no operation in the engine.
    requests[7] = Some(world.isend(vec![1u8], 0, 2)?);
    assert_eq!(wait_some(&requests), [1, 2, 7, 1023, 1024, 1025, 2498]);
    for tag in (3..REQUEST_COUNT).filter(|tag| tag % 7 != 0 && !expected.contains(&(*tag as usize)))
    {
        assert!(tag % 500 != 497 || !test_all(&requests));
        world.send(&[1u8], 0, tag)?;
    }
    assert!(test_all(&requests));
    Ok(())
}

fn scope_waits_for_all_and_reports_unobserved_errors(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    let data = Heap::filled(&world, 1 << 20, world.rank());
    let (mut first, mut second) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    world.scope(|scope| {
        let receives = [scope.irecv(&mut first, peer, 0)?, scope.irecv(&mut second, peer, 1)?];
        scope.isend(&data, peer, 0)?;
        assert_eq!(wait_any(&receives), Some(0));
        let [first_receive, _] = receives;
        let (buffer, status) = first_receive.wait()?;
        verify_pattern(buffer, status.source);
        world.barrier()?;
        scope.isend(&data, peer, 1).map(drop)
    })?;
    verify_pattern(&second, peer);

    let unobserved = world.scope(|scope| {
        scope.irecv(&mut first[..4], peer, 2)?;
        scope.isend(&data[..8], peer, 2).map(drop)
    });
    assert_fails(unobserved, ErrorKind::Truncated { message: 8, buffer: 4 });
    Ok(())
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct ThreadWaker(thread::Thread);
    impl Wake for ThreadWaker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Arc::new(ThreadWaker(thread::current())).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

fn futures_complete_for_every_size(world: World) -> Result<()> {
    let peer = 1 - world.rank();
    for size in SIZES {
        block_on(async {
            let receive = world.irecv(vec![0; size], peer, 0)?;
            world.isend(Heap::filled(&world, size, size), peer, 0)?.await?;
            verify_pattern(&receive.await?.0, size);
            world.ibarrier().await
        })?;
    }
    Ok(())
}

/// A waker that sends its id on the channel.
struct TaskWaker(u32, mpsc::Sender<u32>);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.1.send(self.0).unwrap();
    }
}

fn polling_future_wakes_successor_when_removed(world: World) -> Result<()> {
    let removals: [fn(Request<Vec<u8>>); 3] = [drop, Request::free, |request| {
        request.cancel();
        assert!(request.wait().unwrap().1.cancelled);
    }];
    for remove in removals {
        let (sender, woken) = mpsc::channel();
        let mut requests = [world.irecv(vec![0], 0, 0)?, world.irecv(vec![0], 0, 1)?];
        for (tag, request) in (0..).zip(&mut requests) {
            let waker = Arc::new(TaskWaker(tag, sender.clone())).into();
            assert!(Pin::new(request).poll(&mut Context::from_waker(&waker)).is_pending());
            assert_eq!(woken.try_recv(), Ok(tag));
        }
        let [_older, newer] = requests;
        remove(newer);
        assert!(woken.try_iter().any(|tag| tag == 0));
    }
    Ok(())
}

fn rank_is_not_stalled_after_wait_returns(world: World) -> Result<()> {
    let requests = [world.irecv(vec![0u8], 0, 0)?, world.irecv(vec![0], 0, 1)?];
    thread::scope(|scope| {
        let waiter = scope.spawn(|| wait_any(&requests));
        while !world.is_stalled() {
            thread::sleep(Duration::from_millis(1));
        }
        world.send(&[1u8], 0, 0).map(|()| assert_eq!(waiter.join().unwrap(), Some(0)))
    })?;
    assert!(!world.is_stalled());
    Ok(())
}

/// Polls only the futures that were woken, as executors do.
fn idle_futures_use_no_cpu_and_are_woken(world: World) -> Result<()> {
    const RECEIVE_COUNT: u32 = 1000;
    const IDLE_TIME: Duration = Duration::from_secs(2);
    if world.rank() == 0 {
        recv_value::<u8>(&world, 1, 0)?;
        return (0..RECEIVE_COUNT).rev().try_for_each(|tag| world.send(&[tag], 1, tag));
    }
    let (sender, woken) = mpsc::channel();
    let mut requests = (0..RECEIVE_COUNT)
        .map(|tag| world.irecv(vec![0], 0, tag))
        .collect::<Result<Vec<_>, _>>()?;
    let mut poll = |tag: u32| {
        let waker = Arc::new(TaskWaker(tag, sender.clone())).into();
        Pin::new(&mut requests[tag as usize]).poll(&mut Context::from_waker(&waker))
    };
    assert!((0..RECEIVE_COUNT).all(|tag| poll(tag).is_pending()));
    let mut is_first_wake = [true; RECEIVE_COUNT as usize];
    for tag in woken.try_iter() {
        assert!(poll(tag).is_pending());
        let was_first = std::mem::take(&mut is_first_wake[tag as usize]);
        assert!(
            was_first || tag == RECEIVE_COUNT - 1,
            "only the newest future keeps waking itself"
        );
    }
    let (start, cpu_start) =
        (get_monotonic_seconds(), read_clock_seconds(libc::CLOCK_PROCESS_CPUTIME_ID));
    assert!(woken.recv_timeout(IDLE_TIME).is_err(), "a future had a spurious wakeup");
    let (waited, cpu_time) = (
        get_monotonic_seconds() - start,
        read_clock_seconds(libc::CLOCK_PROCESS_CPUTIME_ID) - cpu_start,
    );
    assert!(
        waited < 1.25 * IDLE_TIME.as_secs_f64() && cpu_time < 0.05 * waited,
        "{cpu_time} s of {waited} s"
    );
    world.send(&[0u8], 0, 0)?;
    let mut is_complete = [false; RECEIVE_COUNT as usize];
    while is_complete.contains(&false) {
        let tag = woken.recv().unwrap();
        if let Some(Poll::Ready(received)) = (!is_complete[tag as usize]).then(|| poll(tag)) {
            assert_eq!(received?.0, [tag]);
            is_complete[tag as usize] = true;
        }
    }
    Ok(())
}

fn two_threads_wait_on_one_request(world: World) -> Result<()> {
    if world.rank() == 0 {
        thread::sleep(Duration::from_millis(100));
        return world.send(&[7u8], 1, 0);
    }
    let request = world.irecv(vec![0u8], 0, 0)?;
    thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| wait_all(&[&request]))).len());
    assert_eq!(request.wait()?.0, [7]);
    Ok(())
}

fn waker_may_call_blocking_receive(world: World) -> Result<()> {
    /// Ignores wakeups on the given thread, which come from within `poll`.
    struct ReceivingWaker(Communicator, mpsc::Sender<Result<u8>>, thread::ThreadId);
    impl Wake for ReceivingWaker {
        fn wake(self: Arc<Self>) {
            if thread::current().id() != self.2 {
                self.1.send(recv_value(&self.0, 0, 1)).unwrap();
            }
        }
    }
    let duplicate = world.dup()?;
    if world.rank() == 0 {
        recv_value::<u8>(&world, 1, 0)?;
        thread::sleep(Duration::from_millis(50));
        world.send(&[1u8], 1, 0)?;
        thread::sleep(Duration::from_millis(50));
        return duplicate.send(&[2u8], 1, 1);
    }
    let (sender, received) = mpsc::channel();
    let waker = Arc::new(ReceivingWaker(duplicate, sender, thread::current().id())).into();
    let mut request = pin!(world.irecv(vec![0u8], 0, 0)?);
    assert!(request.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    world.send(&[0u8], 0, 0)?;
    assert_eq!(received.recv().unwrap()?, 2);
    Ok(())
}

fn per_thread_order_holds_while_one_thread_blocks(world: World) -> Result<()> {
    let (world, (next, previous)) = (&world, get_neighbors(&world));
    let exchange = |tag: u32| -> Result<()> {
        for index in 0..scale_count(500).max(SIZES.len()) {
            let size = SIZES[(index + tag as usize) % (SIZES.len() - 3)];
            let send = world.isend(Heap::filled(world, size, index), next, tag)?;
            let mut buffer = vec![0; size];
            assert_eq!(world.recv(&mut buffer, previous, tag)?.bytes, size);
            verify_pattern(&buffer, index);
            send.wait()?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let blocked = scope.spawn(|| recv_value::<u8>(world, previous, 99));
        let busy = [0, 1, 2, 3].map(|tag| scope.spawn(move || exchange(tag)));
        busy.into_iter().try_for_each(|thread| thread.join().unwrap())?;
        world.send(&[42u8], next, 99)?;
        assert_eq!(blocked.join().unwrap()?, 42);
        Ok(())
    })
}

fn external_request_completes_on_completer_drop(world: World) -> Result<()> {
    let (request, completer) = world.external_request();
    assert!(!request.test());
    thread::spawn(|| drop(completer));
    request.wait().map(drop)
}
