//! Exports each function `sim_NAME` as `NAME`, in the symbol version that rdma-core gives it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const EXPORTS: &[(&str, &str)] = &[
    ("IBVERBS_1.0", "ibv_create_comp_channel ibv_destroy_comp_channel"),
    (
        "IBVERBS_1.1",
        "ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_get_device_guid
         ibv_open_device ibv_close_device ibv_query_device ibv_query_port ibv_query_gid
         ibv_query_pkey ibv_fork_init ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr
         ibv_create_cq ibv_destroy_cq ibv_get_cq_event ibv_ack_cq_events ibv_create_srq
         ibv_modify_srq ibv_destroy_srq ibv_create_qp ibv_modify_qp ibv_query_qp ibv_destroy_qp
         ibv_get_async_event ibv_ack_async_event ibv_wc_status_str ibv_event_type_str",
    ),
    ("IBVERBS_1.8", "ibv_reg_mr_iova2"),
    ("IBVERBS_1.11", "_ibv_query_gid_table _ibv_query_gid_ex"),
    ("IBVERBS_1.13", "ibv_is_fork_initialized"),
];

fn add_link_argument(argument: &str) {
    println!("cargo::rustc-cdylib-link-arg={argument}");
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let mut script = String::new();
    for (version, names) in EXPORTS {
        script += &format!("{version} {{ global:\n");
        for name in names.split_whitespace() {
            script += &format!("    {name};\n");
            add_link_argument(&format!("-Wl,--defsym={name}=sim_{}", name.trim_start_matches('_')));
        }
        script += "};\n";
    }
    let script_path = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("versions.map");
    fs::write(&script_path, script).unwrap();
    add_link_argument(&format!("-Wl,--version-script={}", script_path.display()));

    // Unlike GNU ld, LLD accepts this script beside rustc's anonymous one. Rust ships a copy.
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap());
    let output = rustc.args(["--print", "target-libdir"]).output().unwrap().stdout;
    let linker_directory = Path::new(str::from_utf8(&output).unwrap().trim()).join("../bin/gcc-ld");
    add_link_argument(&format!("-B{}", linker_directory.display()));
    add_link_argument("-fuse-ld=lld");
}
