//! The commands with which a test reads counts and injects faults.

use rustix::process::Pid;

use super::Device;
use super::queue_pair::QueuePair;
use crate::monitor::{Counts, QueuePairInfo};
use crate::protocol::{Event, Handle};
use crate::sys::*;

fn describe_queue_pair(queue_pair: &QueuePair) -> QueuePairInfo {
    let (attributes, capacities) = (&queue_pair.attributes, &queue_pair.parameters.capacities);
    QueuePairInfo {
        device: queue_pair.adapter.device.into(),
        port: attributes.port_num.into(),
        qp_num: queue_pair.number,
        state: attributes.qp_state,
        dest_qp_num: attributes.dest_qp_num,
        pkey_index: attributes.pkey_index.into(),
        service_level: attributes.ah_attr.sl.into(),
        traffic_class: attributes.ah_attr.grh.traffic_class.into(),
        is_global: attributes.ah_attr.is_global.into(),
        sgid_index: attributes.ah_attr.grh.sgid_index.into(),
        hop_limit: attributes.ah_attr.grh.hop_limit.into(),
        path_mtu: 128 << attributes.path_mtu,
        timeout: attributes.timeout.into(),
        retry_count: attributes.retry_cnt.into(),
        rnr_retry: attributes.rnr_retry.into(),
        max_send_wr: capacities.max_send_wr,
        max_recv_wr: capacities.max_recv_wr,
        max_inline_data: capacities.max_inline_data,
    }
}

impl Device {
    /// Runs the command in `message` for the process `pid`, and returns the reply.
    pub(super) fn run_monitor_command(&mut self, pid: Pid, message: &[u8]) -> Vec<u8> {
        let (arguments, command) = message.split_at(size_of::<[u32; 2]>());
        match (command, bytemuck::pod_read_unaligned::<[u32; 2]>(arguments)) {
            (b"read_counts", _) => return bytemuck::bytes_of(&self.read_counts(pid)).into(),
            (b"list_queue_pairs", _) => {
                let handles = self.find_queue_pairs(pid, |_| true);
                let infos =
                    handles.iter().map(|handle| describe_queue_pair(&self.queue_pairs[handle]));
                return bytemuck::cast_slice(&infos.collect::<Vec<_>>()).into();
            }
            (b"override_memlock_limit", bytes) => {
                _ = self.memlock_overrides.insert(pid, bytemuck::cast(bytes));
            }
            (b"restore_memlock_limit", _) => _ = self.memlock_overrides.remove(&pid),
            (b"disable_port", [device, port]) => self.set_port_state(pid, device, port, false),
            (b"enable_port", [device, port]) => self.set_port_state(pid, device, port, true),
            (b"fail_queue_pair", [qp_num, _]) => {
                for object in self.find_queue_pairs(pid, |queue_pair| queue_pair.number == qp_num) {
                    let event = Event { event_type: IBV_EVENT_QP_FATAL, object, port: 0 };
                    self.raise_event(self.queue_pairs[&object].context, event);
                    self.fail_queue_pair(object, IBV_WC_WR_FLUSH_ERR);
                }
            }
            (b"fail_device", [device, _]) => {
                for context in self.find_contexts(pid, device) {
                    self.raise_event(
                        context,
                        Event { event_type: IBV_EVENT_DEVICE_FATAL, ..Event::default() },
                    );
                    for handle in
                        self.find_queue_pairs(pid, |queue_pair| queue_pair.context == context)
                    {
                        self.fail_queue_pair(handle, IBV_WC_WR_FLUSH_ERR);
                    }
                }
            }
            _ => panic!("unknown monitor command {:?}", String::from_utf8_lossy(command)),
        }
        Vec::new()
    }

    fn read_counts(&self, pid: Pid) -> Counts {
        let queues =
            self.receive_queues.values().filter(|queue| self.contexts[&queue.context].pid == pid);
        let posted_receives = queues.map(|queue| queue.ring.len() as u64).sum();
        Counts { posted_receives, ..self.counts.get(&pid).copied().unwrap_or_default() }
    }

    fn find_contexts(&self, pid: Pid, device: u32) -> Vec<Handle> {
        let contexts = self.contexts.iter();
        let contexts = contexts.filter(|(_, context)| {
            context.pid == pid && u32::from(context.adapter.device) == device
        });
        contexts.map(|(handle, _)| *handle).collect()
    }

    fn find_queue_pairs(&self, pid: Pid, predicate: impl Fn(&QueuePair) -> bool) -> Vec<Handle> {
        let is_selected = |queue_pair: &QueuePair| {
            self.contexts[&queue_pair.context].pid == pid && predicate(queue_pair)
        };
        let queue_pairs = self.queue_pairs.iter().filter(|(_, queue_pair)| is_selected(queue_pair));
        let mut handles: Vec<_> = queue_pairs.map(|(handle, _)| *handle).collect();
        handles.sort_unstable();
        handles
    }

    fn set_port_state(&mut self, pid: Pid, device: u32, number: u32, is_up: bool) {
        let context = self.find_contexts(pid, device).pop();
        let context = context
            .unwrap_or_else(|| panic!("a port fault names device {device}, which is not open"));
        let port = self.contexts[&context].adapter.get_port(number as u8);
        if self.is_port_up(port) != is_up && !self.toggled_ports.remove(&port) {
            self.toggled_ports.insert(port);
        }
        let event_type = if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
        let contexts = self.contexts.iter().filter(|(_, context)| context.adapter == port.adapter);
        for context in contexts.map(|(handle, _)| *handle).collect::<Vec<_>>() {
            self.raise_event(context, Event { event_type, object: 0, port: number });
        }
    }
}
