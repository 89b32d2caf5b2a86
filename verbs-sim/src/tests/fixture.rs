//! Two nodes in this process, which call the library's functions directly.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::{Duration, Instant};

use memmap2::MmapMut;

use crate::library::Context;
use crate::library::devices::*;
use crate::library::events::*;
use crate::library::memory::*;
use crate::library::queues::*;
use crate::monitor::query_monitor;
use crate::sys::*;
use crate::{Counts, Simulator};

pub const QUEUE_DEPTH: u32 = 4;
pub const MAX_INLINE_LEN: u32 = 64;
pub const BUFFER_LEN: usize = 8192;
pub const ALL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
pub const INIT_MASK: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
const RTR_MASK: u32 = IBV_QP_STATE
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
const RTS_MASK: u32 = IBV_QP_STATE
    | IBV_QP_SQ_PSN
    | IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_MAX_QP_RD_ATOMIC;

/// One context with one queue pair and one registered buffer. Its objects are leaked.
pub struct Node {
    pub context: &'static Context,
    pub domain: &'static ibv_pd,
    pub channel: &'static Channel,
    pub completion_queue: *mut ibv_cq,
    pub queue_pair: &'static mut ibv_qp,
    pub buffer: MmapMut,
    pub region: ibv_mr,
}

pub fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "timeout");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn read_counts(simulator: &Simulator) -> Counts {
    query_monitor(simulator.get_directory(), "read_counts", [0; 2])[0]
}

#[track_caller]
pub fn assert_violation(simulator: Simulator, expected: &str) {
    let violations = simulator.finish().expect_err(expected);
    assert!(violations.contains(expected), "{expected:?} is not in {violations:?}");
}

/// Starts a device, and connects two nodes with the attributes as `adjust` changes them.
pub fn connect_nodes(options: &str, adjust: impl Fn(&mut ibv_qp_attr)) -> (Simulator, [Node; 2]) {
    let simulator = Simulator::start(options, 1).unwrap();
    let nodes = [0, 1].map(|index| Node::open(&simulator, index));
    for index in 0..2 {
        let mut attributes = nodes[1 - index].create_peer_attributes();
        adjust(&mut attributes);
        for (qp_state, mask) in
            [(IBV_QPS_INIT, INIT_MASK), (IBV_QPS_RTR, RTR_MASK), (IBV_QPS_RTS, RTS_MASK)]
        {
            assert_eq!(
                sim_ibv_modify_qp(
                    nodes[index].queue_pair,
                    &ibv_qp_attr { qp_state, ..attributes },
                    mask
                ),
                0
            );
        }
    }
    (simulator, nodes)
}

impl Node {
    pub fn open(simulator: &Simulator, node: u32) -> Self {
        let devices = list_devices(simulator.get_directory(), Some(node)).unwrap();
        // SAFETY: each function returns null or a new object, which is never freed.
        let mut node = unsafe {
            let context = sim_ibv_open_device(&devices[0]).as_ref().unwrap();
            let domain = sim_ibv_alloc_pd(context).as_ref().unwrap();
            let channel = sim_ibv_create_comp_channel(context).as_ref().unwrap();
            let completion_queue =
                sim_ibv_create_cq(context, QUEUE_DEPTH as c_int, ptr::null_mut(), Some(channel), 0);
            let cap = ibv_qp_cap {
                max_send_wr: QUEUE_DEPTH,
                max_recv_wr: QUEUE_DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: MAX_INLINE_LEN,
            };
            let (send_cq, recv_cq) = (completion_queue, completion_queue);
            let attributes = ibv_qp_init_attr {
                send_cq,
                recv_cq,
                cap,
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            let queue_pair = sim_ibv_create_qp(domain, &attributes).as_mut().unwrap();
            let (buffer, region) = (MmapMut::map_anon(BUFFER_LEN).unwrap(), ibv_mr::default());
            Self { context, domain, channel, completion_queue, queue_pair, buffer, region }
        };
        node.register_buffer(ALL_ACCESS).unwrap();
        node
    }

    /// Registers `buffer` again, and uses the new keys from now on. The error is an `errno`.
    pub fn register_buffer(&mut self, access: u32) -> Result<Box<Region>, c_int> {
        let region =
            sim_ibv_reg_mr(self.domain, self.buffer.as_mut_ptr().cast(), BUFFER_LEN, access);
        if region.is_null() {
            return Err(std::io::Error::last_os_error().raw_os_error().unwrap());
        }
        // SAFETY: the region is a new `Box`. Dropping it does not deregister the memory.
        let region = unsafe { Box::from_raw(region) };
        self.region = region.public;
        Ok(region)
    }

    /// Returns the attributes with which a peer connects to this node.
    fn create_peer_attributes(&self) -> ibv_qp_attr {
        let (mut port, mut ah_attr) = (ibv_port_attr::default(), ibv_ah_attr::default());
        // SAFETY: `port` is writable.
        assert_eq!(unsafe { sim_ibv_query_port(self.context, 1, &mut port) }, 0);
        assert_eq!(sim_ibv_query_gid(self.context, 1, 0, &mut ah_attr.grh.dgid), 0);
        (ah_attr.dlid, ah_attr.port_num, ah_attr.is_global, ah_attr.grh.hop_limit) =
            (port.lid, 1, port.flags, 1);
        ibv_qp_attr {
            ah_attr,
            port_num: 1,
            qp_access_flags: ALL_ACCESS,
            path_mtu: port.active_mtu,
            dest_qp_num: self.queue_pair.qp_num,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 1,
            rnr_retry: 7,
            timeout: 1,
            ..Default::default()
        }
    }

    pub fn get_segment(&self, len: u32) -> ibv_sge {
        ibv_sge {
            addr: self.region.addr.expose_provenance() as u64,
            length: len,
            lkey: self.region.lkey,
        }
    }

    /// Posts a request whose remote memory is that of `target`, and returns the `errno`.
    pub fn post(
        &mut self,
        opcode: ibv_wr_opcode,
        send_flags: u32,
        mut segment: ibv_sge,
        target: &ibv_mr,
    ) -> c_int {
        let mut request = ibv_send_wr {
            sg_list: &mut segment,
            num_sge: 1,
            opcode,
            send_flags,
            ..Default::default()
        };
        request.wr.rdma.remote_addr = target.addr.addr() as u64;
        request.wr.rdma.rkey = target.rkey;
        // SAFETY: the queue pair is live, and inline data is in `buffer`.
        unsafe {
            self.context.public.ops.post_send.unwrap()(
                self.queue_pair,
                &mut request,
                &mut ptr::null_mut(),
            )
        }
    }

    /// Runs a request for the first 8 bytes, and returns its status.
    pub fn transfer(&mut self, opcode: ibv_wr_opcode, target: &ibv_mr) -> ibv_wc_status {
        assert_eq!(self.post(opcode, IBV_SEND_SIGNALED, self.get_segment(8), target), 0);
        self.wait_for_completion().status
    }

    pub fn post_receive(&mut self, len: u32) -> c_int {
        let mut segment = self.get_segment(len);
        let mut request = ibv_recv_wr { sg_list: &mut segment, num_sge: 1, ..Default::default() };
        // SAFETY: the queue pair is live.
        unsafe {
            self.context.public.ops.post_recv.unwrap()(
                self.queue_pair,
                &mut request,
                &mut ptr::null_mut(),
            )
        }
    }

    pub fn wait_for_completion(&self) -> ibv_wc {
        let (poll, mut completion) = (self.context.public.ops.poll_cq.unwrap(), ibv_wc::default());
        // SAFETY: the queue is live, and `completion` is writable.
        let mut poll_once = || unsafe { poll(self.completion_queue, 1, &mut completion) };
        wait_until(|| (poll_once() == 1).then_some(()));
        completion
    }

    pub fn arm_queue(&self, is_solicited_only: bool) {
        let request_notification = self.context.public.ops.req_notify_cq.unwrap();
        // SAFETY: the queue is live.
        unsafe { request_notification(self.completion_queue, is_solicited_only.into()) };
    }

    pub fn wait_for_event(&self) -> ibv_event_type {
        let mut event = MaybeUninit::uninit();
        assert_eq!(sim_ibv_get_async_event(self.context, &mut event), 0);
        // SAFETY: the call has initialized `event`.
        unsafe {
            sim_ibv_ack_async_event(event.assume_init_ref());
            event.assume_init_ref().event_type
        }
    }
}
