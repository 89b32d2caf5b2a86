//! The behavior of hardware providers, on the profiles of the strict wrapper.

use std::ffi::CStr;

use farside_core::CpuSet;

use super::super::library::duplicate_string;
use super::super::providers::{list_providers, select_adapter};
use super::profile::{EFA_MTU, Profile};
use super::strict::{STATE, create_strict_library, report_internal_error};
use super::*;

/// Writes and reads 200 kB at rank 1, and verifies them.
fn transfer_data(pair: &mut Pair) {
    let data: Vec<_> = (0..200_000).map(|index: u32| (index % 251) as u8).collect();
    let (mut target, mut copy) = (vec![0u8; data.len()], vec![0u8; data.len()]);
    let remote = pair.register_memory(Span::of_mut(&mut target));
    // SAFETY: the vectors outlive both accesses.
    unsafe {
        let source = SourceBuffer::new(Span::of(&data));
        let _ = pair.transports[0].write(RANKS[1], source, remote, WorkId(1));
        assert!(matches!(pair.wait_event(0), Event::Completed(WorkId(1))));
        let destination = DestinationBuffer::new(Span::of_mut(&mut copy));
        let _ = pair.transports[0].read(RANKS[1], destination, remote, WorkId(2));
        assert!(matches!(pair.wait_event(0), Event::Completed(WorkId(2))));
    }
    pair.transports[1].deregister_memory(RANKS[0], Span::of(&target), remote);
    assert!(target == data && copy == data);
}

fn get_variable(name: &str) -> Option<String> {
    STATE.with_borrow(|state| state.variables.get(name).cloned())
}

fn get_min_rma_len(pair: &mut Pair) -> usize {
    pair.transports[0].get_thresholds().min_rma_len
}

#[test]
#[ignore = "needs libfabric"]
fn efa_survives_internal_errors_unless_it_has_run_out_of_buffers() {
    let mut pair = Pair::connect_profile(Profile::Efa);
    let previous_sends = pair.transports[1].get_counters(RANKS[0]).sends;
    report_internal_error(0, EHOSTUNREACH);
    // Rank 1 replies to the audit.
    pair.wait_until(|pair| pair.transports[1].get_counters(RANKS[0]).sends > previous_sends);
    transfer_data(&mut pair);
    report_internal_error(0, ENOBUFS);
    pair.assert_both_disconnect("internal operation of the provider");
}

#[test]
#[ignore = "needs libfabric"]
fn efa_has_fork_support_and_a_wait_object_and_reports_emulated_rma() {
    let mut pair = Pair::connect_profile(Profile::Efa);
    assert_eq!(get_variable("FI_EFA_FORK_SAFE").as_deref(), Some("1"));
    assert!(pair.transports[0].event_fd().is_some() && get_min_rma_len(&mut pair) > 0);
}

#[test]
#[ignore = "needs libfabric"]
fn efa_direct_sends_packets_of_one_mtu_and_offloads_rma() {
    let mut pair = Pair::connect_profile(Profile::EfaDirect);
    let max_payload = pair.transports[0].capabilities().max_payload;
    assert!((8192..EFA_MTU).contains(&max_payload) && get_min_rma_len(&mut pair) == 0);
    (0..8).for_each(|index| pair.send(0, &vec![index; max_payload]));
    pair.wait_until(|pair| pair.frames[1].len() == 8);
    transfer_data(&mut pair);
    assert!(pair.transports[0].address().ends_with("/direct"));
}

#[test]
#[ignore = "needs libfabric"]
fn cxi_uses_descriptors_and_neither_cached_keys_nor_match_events() {
    let mut pair = Pair::connect_profile(Profile::Cxi);
    transfer_data(&mut pair);
    assert_eq!(STATE.with_borrow(|state| state.implicit_mapping_count), 0);
    let names = ["FI_CXI_PROV_KEY_CACHE", "FI_CXI_OPTIMIZED_MRS", "FI_CXI_MR_MATCH_EVENTS"];
    assert_eq!(names.map(get_variable), [Some("0".into()), Some("0".into()), None]);
}

#[test]
#[ignore = "needs libfabric"]
fn ranks_of_a_node_divide_its_adapters() {
    let library = create_strict_library(Profile::Efa);
    let select_domain = |local_rank, nearest: &[String]| {
        let create_info = |name: &CStr| {
            let info = list_providers(library, Some("tcp;ofi_rxm")).unwrap().remove(0);
            // SAFETY: `info` owns its domain's name, and frees the new one.
            unsafe {
                let domain = &mut *(*info.as_ptr()).domain_attr;
                libc::free(std::mem::replace(&mut domain.name, duplicate_string(name)).cast());
            }
            info
        };
        let mut infos = [c"a-rdm", c"a-rdm", c"b-rdm", c"c-rdm"].map(create_info);
        let context = create_context(RANKS[0]);
        context.set_lower_rank_cpus(vec![CpuSet::read_affinity().unwrap(); local_rank]);
        select_adapter(&mut infos, &context, nearest);
        infos[0].domain()
    };
    assert_eq!(
        [0, 1, 2, 3].map(|rank| select_domain(rank, &[])),
        ["a-rdm", "b-rdm", "c-rdm", "a-rdm"]
    );
    assert_eq!(select_domain(1, &["a".into(), "c".into()]), "c-rdm");
}

#[test]
#[ignore = "needs libfabric"]
fn opx_opens_with_unbounded_queues_and_the_id_of_the_job() {
    let mut pair = Pair::connect_profile(Profile::Opx);
    transfer_data(&mut pair);
    assert_eq!(get_variable("FI_OPX_UUID").as_deref(), Some(JOB_ID));
    assert!(get_min_rma_len(&mut pair) > 0);
}

#[test]
#[ignore = "needs libfabric"]
fn iwarp_counts_as_hardware_and_software_providers_do_not() {
    let (context, settings) = (create_context(RANKS[0]), create_settings("tcp;ofi_rxm"));
    let open = |profile| {
        let library = create_strict_library(profile);
        Fabric::open_with(library, &context, &settings, ProviderFilter::Hardware)
    };
    assert!(open(Profile::Strictest).is_err());
    assert!(!open(Profile::Iwarp).unwrap().get_link().is_software);
}

#[test]
#[ignore = "needs libfabric"]
fn iwarp_write_completes_only_once_it_has_arrived() {
    let (data, mut target) = ([7u8; 1000], [0u8; 1000]);
    let mut pair = Pair::connect_profile(Profile::Iwarp);
    transfer_data(&mut pair);
    let remote = pair.register_memory(Span::of_mut(&mut target));
    // SAFETY: both arrays outlive the pair.
    let _ = unsafe {
        pair.transports[0].write(RANKS[1], SourceBuffer::new(Span::of(&data)), remote, WorkId(3))
    };
    (0..200).for_each(|_| pair.progress(0));
    assert!(pair.events[0].is_empty() && pair.transports[0].get_counters(RANKS[1]).writes >= 2);
    assert!(matches!(pair.wait_event(0), Event::Completed(WorkId(3))) && target == data);
}
