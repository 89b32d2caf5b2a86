//! Each check of the device fires, and each kind of hostile behavior occurs.

mod fixture;

use std::ptr;

use self::fixture::*;
use crate::Simulator;
use crate::library::events::sim_ibv_get_cq_event;
use crate::library::memory::{sim_ibv_dealloc_pd, sim_ibv_dereg_mr};
use crate::library::queues::{sim_ibv_destroy_cq, sim_ibv_modify_qp};
use crate::monitor::query_monitor;
use crate::sys::*;

/// The options for the tests that need no privilege.
const UNPINNED: &str = "unpinned";

#[test]
fn valid_requests_move_data_and_are_counted() {
    for options in ["unpinned", "unpinned roce", "unpinned grh_required"] {
        let (simulator, [mut origin, mut target]) = connect_nodes(options, |_| {});
        origin.buffer[..8].fill(1);
        assert_eq!(origin.transfer(IBV_WR_RDMA_WRITE, &target.region), IBV_WC_SUCCESS);
        assert_eq!(target.buffer[..9], [1, 1, 1, 1, 1, 1, 1, 1, 0]);
        target.buffer[0] = 2;
        assert_eq!(origin.transfer(IBV_WR_RDMA_READ, &target.region), IBV_WC_SUCCESS);
        origin.buffer[1] = 3;
        target.post_receive(100);
        assert_eq!(origin.transfer(IBV_WR_SEND, &target.region), IBV_WC_SUCCESS);
        assert_eq!((target.wait_for_completion().byte_len, &target.buffer[..2]), (8, &[2, 3][..]));
        let directory = simulator.get_directory().to_owned();
        let counts = simulator.finish().unwrap()[0];
        let port = counts.ports[0][0];
        assert_eq!(
            [port.queue_pairs, port.send_bytes, port.read_bytes, port.write_bytes],
            [2, 8, 8, 8]
        );
        // Each node has a page for its completion queue, and one for its queue pair.
        assert_eq!(counts.queue_bytes, 4 * rustix::param::page_size() as u64);
        assert!(!directory.exists());
    }
}

#[test]
fn invalid_remote_access_fails_both_queue_pairs() {
    type Misuse = fn(&mut Node);
    let misuses: [(&str, Misuse); 4] = [
        ("is not registered", |target| target.region.rkey = target.region.lkey),
        ("is not registered", |target| {
            assert_eq!(sim_ibv_dereg_mr(target.register_buffer(ALL_ACCESS).unwrap()), 0)
        }),
        ("which lack 0x2", |target| drop(target.register_buffer(IBV_ACCESS_REMOTE_READ))),
        ("covers only 8192 bytes", |target| {
            target.region.addr = target.region.addr.wrapping_byte_add(BUFFER_LEN - 7)
        }),
    ];
    for (expected, misuse) in misuses {
        let (simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
        misuse(&mut target);
        assert_eq!(origin.transfer(IBV_WR_RDMA_WRITE, &target.region), IBV_WC_REM_ACCESS_ERR);
        assert_eq!(target.wait_for_event(), IBV_EVENT_QP_ACCESS_ERR);
        assert_eq!(origin.transfer(IBV_WR_RDMA_WRITE, &target.region), IBV_WC_WR_FLUSH_ERR);
        assert_violation(simulator, expected);
    }
}

#[test]
fn each_misuse_is_a_violation() {
    type Misuse = fn(&mut Node, &mut Node);
    let misuses: [(&str, Misuse); 11] = [
        ("belongs to another protection domain", |origin, target| {
            origin.region = target.region;
            assert_eq!(origin.transfer(IBV_WR_RDMA_WRITE, &target.region), IBV_WC_LOC_PROT_ERR);
        }),
        ("which lack 0x1", |origin, target| {
            origin.register_buffer(0).unwrap();
            assert_eq!(origin.transfer(IBV_WR_RDMA_READ, &target.region), IBV_WC_LOC_PROT_ERR);
        }),
        ("without IBV_ACCESS_LOCAL_WRITE", |node, _| {
            assert_eq!(node.register_buffer(IBV_ACCESS_REMOTE_WRITE).err(), Some(EINVAL));
        }),
        ("8 bytes exceed the receive of 7 bytes", |origin, target| {
            target.post_receive(7);
            assert_eq!(origin.transfer(IBV_WR_SEND, &target.region), IBV_WC_REM_INV_REQ_ERR);
            assert_eq!(target.wait_for_completion().status, IBV_WC_LOC_LEN_ERR);
        }),
        ("65 bytes exceed max_inline_data 64", |origin, target| {
            origin.post(
                IBV_WR_SEND,
                IBV_SEND_INLINE,
                origin.get_segment(MAX_INLINE_LEN + 1),
                &target.region,
            );
        }),
        // Unsignaled requests keep their entries after they have been executed.
        ("overflow of a send queue", |origin, target| {
            let post = |_| origin.post(IBV_WR_RDMA_WRITE, 0, origin.get_segment(8), &target.region);
            assert!((0..=QUEUE_DEPTH).map(post).eq([0, 0, 0, 0, ENOMEM]));
        }),
        ("overflow of a receive queue", |node, _| {
            assert!((0..=QUEUE_DEPTH).map(|_| node.post_receive(8)).eq([0, 0, 0, 0, ENOMEM]));
        }),
        ("overrun of a completion queue", |origin, target| {
            for _ in 0..=QUEUE_DEPTH {
                target.post_receive(8);
                origin.transfer(IBV_WR_SEND, &target.region);
            }
            assert_eq!(target.wait_for_event(), IBV_EVENT_CQ_ERR);
        }),
        ("from RTS to INIT is not a valid transition", |node, _| {
            sim_ibv_modify_qp(
                node.queue_pair,
                &ibv_qp_attr { qp_state: IBV_QPS_INIT, ..Default::default() },
                INIT_MASK,
            );
        }),
        ("a ProtectionDomain is destroyed while 2 objects use it", |node, _| {
            assert_eq!(sim_ibv_dealloc_pd(Box::new(*node.domain)), EBUSY);
        }),
        ("1 unacknowledged events", |origin, target| {
            origin.arm_queue(false);
            origin.transfer(IBV_WR_RDMA_WRITE, &target.region);
            assert_eq!(
                sim_ibv_get_cq_event(origin.channel, &mut ptr::null_mut(), &mut ptr::null_mut()),
                0
            );
            // SAFETY: the queue is a `Box`, and the call fails and so does not free it.
            let queue = unsafe { Box::from_raw(origin.completion_queue) };
            assert_eq!(sim_ibv_destroy_cq(queue), EBUSY);
        }),
    ];
    for (expected, misuse) in misuses {
        let (simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
        misuse(&mut origin, &mut target);
        assert_violation(simulator, expected);
    }
}

#[test]
fn state_machine_checks_masks_and_values() {
    let simulator = Simulator::start(UNPINNED, 1).unwrap();
    let mut node = Node::open(&simulator, 0);
    node.post(IBV_WR_SEND, 0, node.get_segment(8), &ibv_mr::default());
    for (port_num, mask) in
        [(1, INIT_MASK & !IBV_QP_PORT), (1, INIT_MASK | IBV_QP_SQ_PSN), (2, INIT_MASK)]
    {
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num, ..Default::default() };
        assert_eq!(sim_ibv_modify_qp(node.queue_pair, &attributes, mask), EINVAL);
    }
    let violations = simulator.finish().unwrap_err();
    let expected =
        ["in the state RESET", "lacks 0x20", "must not have 0x10000", "port_num 2 is not in 1..=1"];
    assert_eq!(violations.lines().count(), expected.len(), "{violations}");
    assert!(
        violations.lines().zip(expected).all(|(line, suffix)| line.ends_with(suffix)),
        "{violations}"
    );
}

#[test]
fn broken_path_exhausts_retries() {
    type Adjust = fn(&mut ibv_qp_attr);
    let paths: [(&str, Adjust); 9] = [
        ("", |attributes| attributes.ah_attr.dlid += 16),
        ("", |attributes| attributes.dest_qp_num += 1),
        ("", |attributes| attributes.sq_psn = 1),
        ("grh_required", |attributes| attributes.ah_attr.is_global = 0),
        ("grh_required", |attributes| attributes.ah_attr.grh.sgid_index = 7),
        ("roce", |attributes| attributes.ah_attr.grh.sgid_index = 3),
        ("limited_pkey", |_| {}),
        ("fabrics=split", |_| {}),
        ("down_ports=0:1", |_| {}),
    ];
    for (index, (option, adjust)) in paths.into_iter().enumerate() {
        let (simulator, [mut origin, target]) =
            connect_nodes(&format!("unpinned {option}"), adjust);
        assert_eq!(
            origin.transfer(IBV_WR_RDMA_WRITE, &target.region),
            IBV_WC_RETRY_EXC_ERR,
            "path {index}"
        );
        assert_eq!(simulator.finish().unwrap()[0].retry_failures, 1);
    }
}

#[test]
fn send_without_receive_is_retried() {
    let (simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
    origin.post(IBV_WR_SEND, IBV_SEND_SIGNALED, origin.get_segment(8), &target.region);
    wait_until(|| (read_counts(&simulator).rnr_naks > 7).then_some(()));
    target.post_receive(8);
    assert_eq!(origin.wait_for_completion().status, IBV_WC_SUCCESS);

    let (_simulator, [mut origin, target]) =
        connect_nodes(UNPINNED, |attributes| attributes.rnr_retry = 2);
    assert_eq!(origin.transfer(IBV_WR_SEND, &target.region), IBV_WC_RNR_RETRY_EXC_ERR);
}

#[test]
fn arming_raises_one_event_for_a_matching_completion() {
    let (simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
    target.arm_queue(true);
    for (flags, expected_count) in [(0, 0), (IBV_SEND_SOLICITED, 1), (IBV_SEND_SOLICITED, 1)] {
        target.post_receive(8);
        origin.post(IBV_WR_SEND, flags, origin.get_segment(8), &target.region);
        target.wait_for_completion();
        assert_eq!(read_counts(&simulator).completion_events, expected_count);
    }
}

#[test]
fn write_passes_read_unless_fenced() {
    let (_simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
    let mut has_passed = |flags| {
        (origin.buffer[8], target.buffer[0]) = (1, 0);
        let read_segment = origin.get_segment(1);
        let write_segment = ibv_sge { addr: read_segment.addr + 8, ..read_segment };
        origin.post(IBV_WR_RDMA_READ, 0, read_segment, &target.region);
        origin.post(IBV_WR_RDMA_WRITE, flags | IBV_SEND_SIGNALED, write_segment, &target.region);
        origin.wait_for_completion();
        origin.buffer[0] == 1
    };
    assert!(!(0..200).any(|_| has_passed(IBV_SEND_FENCE)));
    wait_until(|| has_passed(0).then_some(()));
}

#[test]
fn relaxed_write_is_acknowledged_before_it_is_visible() {
    let (_simulator, [mut origin, mut target]) = connect_nodes(UNPINNED, |_| {});
    target.register_buffer(ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING).unwrap();
    wait_until(|| {
        (origin.buffer[0], target.buffer[0]) = (1, 0);
        origin.transfer(IBV_WR_RDMA_WRITE, &target.region);
        let is_late = target.buffer[0] == 0;
        origin.transfer(IBV_WR_RDMA_READ, &target.region);
        assert_eq!([origin.buffer[0], target.buffer[0]], [1, 1]);
        is_late.then_some(())
    });
}

#[test]
fn locked_memory_limit_covers_regions_and_queues() {
    let page_len = rustix::param::page_size();
    let region_len = BUFFER_LEN.next_multiple_of(page_len);
    let limit = 2 * page_len + 2 * region_len;
    let simulator = Simulator::start(&format!("unpinned odp memlock={limit}"), 1).unwrap();
    let mut node = Node::open(&simulator, 0);
    let region = node.register_buffer(0).unwrap();
    assert_eq!(node.register_buffer(0).err(), Some(ENOMEM));
    node.register_buffer(IBV_ACCESS_ON_DEMAND).unwrap();
    sim_ibv_dereg_mr(region);
    node.register_buffer(0).unwrap();
    let counts = simulator.finish().unwrap()[0];
    assert_eq!(
        [counts.peak_pinned_bytes, counts.registrations, counts.failed_registrations],
        [limit as u64, 4, 1]
    );
}

#[test]
fn injected_faults_raise_events() {
    let simulator = Simulator::start(UNPINNED, 1).unwrap();
    let mut node = Node::open(&simulator, 0);
    let qp_num = node.queue_pair.qp_num;
    let attributes = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
    sim_ibv_modify_qp(node.queue_pair, &attributes, INIT_MASK);
    node.post_receive(8);
    for (command, arguments, expected) in [
        ("disable_port", [0, 1], IBV_EVENT_PORT_ERR),
        ("enable_port", [0, 1], IBV_EVENT_PORT_ACTIVE),
        ("fail_queue_pair", [qp_num, 0], IBV_EVENT_QP_FATAL),
        ("fail_device", [0, 0], IBV_EVENT_DEVICE_FATAL),
    ] {
        query_monitor::<u8>(simulator.get_directory(), command, arguments);
        assert_eq!(node.wait_for_event(), expected);
    }
    node.post_receive(8);
    assert_eq!([(); 2].map(|()| node.wait_for_completion().status), [IBV_WC_WR_FLUSH_ERR; 2]);
}

#[test]
#[ignore = "needs io_uring and CAP_IPC_LOCK"]
fn stale_region_keeps_its_old_pages() {
    for (access, expected) in [(ALL_ACCESS, 1), (ALL_ACCESS | IBV_ACCESS_ON_DEMAND, 2)] {
        let (_simulator, [mut origin, mut target]) = connect_nodes("odp", |_| {});
        target.register_buffer(access).unwrap();
        target.buffer[0] = 1;
        // SAFETY: the range is the buffer, to which no reference is live.
        assert_eq!(unsafe { madvise(target.region.addr, BUFFER_LEN, MADV_DONTNEED) }, 0);
        target.buffer[0] = 2;
        assert_eq!(origin.transfer(IBV_WR_RDMA_READ, &target.region), IBV_WC_SUCCESS);
        assert_eq!(origin.buffer[0], expected);
    }
}

#[test]
fn unknown_option_is_named() {
    assert!(Simulator::start("ports=3", 1).is_err_and(|error| error.contains("ports=3")));
}
