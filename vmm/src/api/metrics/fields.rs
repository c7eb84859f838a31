//! The groups and fields of a line of Firecracker 1.12's metrics. Typed readers need every one, so
//! those that we do not count are there as zeros.

use serde_json::{Value, json};

/// A field that ends in `_agg` is an object of three.
const GROUPS: [(&str, &str); 19] = [
    (
        "api_server",
        "process_startup_time_us process_startup_time_cpu_us sync_response_fails \
         sync_vmm_send_timeout_count",
    ),
    (
        "balloon",
        "activate_fails deflate_count event_fails inflate_count stats_update_fails \
         stats_updates_count",
    ),
    (
        "block",
        "activate_fails cfg_fails event_fails execute_fails flush_count invalid_reqs_count \
         io_engine_throttled_events no_avail_buffer queue_event_count rate_limiter_event_count \
         rate_limiter_throttled_events read_agg read_bytes read_count remaining_reqs_count \
         update_count update_fails write_agg write_bytes write_count",
    ),
    (
        "deprecated_api",
        "deprecated_cmd_line_api_calls deprecated_http_api_calls",
    ),
    (
        "entropy",
        "activate_fails entropy_bytes entropy_event_count entropy_event_fails \
         entropy_rate_limiter_throttled host_rng_fails rate_limiter_event_count",
    ),
    (
        GET,
        "instance_info_count machine_cfg_count mmds_count vmm_version_count",
    ),
    (
        "i8042",
        "error_count missed_read_count missed_write_count read_count reset_count write_count",
    ),
    (
        "latencies_us",
        "diff_create_snapshot full_create_snapshot load_snapshot pause_vm resume_vm \
         vmm_diff_create_snapshot vmm_full_create_snapshot vmm_load_snapshot vmm_pause_vm \
         vmm_resume_vm",
    ),
    (
        "logger",
        "log_fails metrics_fails missed_log_count missed_metrics_count",
    ),
    (
        "mmds",
        "connections_created connections_destroyed rx_accepted rx_accepted_err \
         rx_accepted_unusual rx_bad_eth rx_count tx_bytes tx_count tx_errors tx_frames",
    ),
    (
        "net",
        "activate_fails cfg_fails event_fails mac_address_updates no_rx_avail_buffer \
         no_tx_avail_buffer rx_bytes_count rx_count rx_event_rate_limiter_count rx_fails \
         rx_packets_count rx_partial_writes rx_queue_event_count rx_rate_limiter_throttled \
         rx_tap_event_count tap_read_fails tap_write_agg tap_write_fails tx_bytes_count tx_count \
         tx_fails tx_malformed_frames tx_packets_count tx_partial_reads tx_queue_event_count \
         tx_rate_limiter_event_count tx_rate_limiter_throttled tx_remaining_reqs_count \
         tx_spoofed_mac_count",
    ),
    (
        PATCH,
        "drive_count drive_fails machine_cfg_count machine_cfg_fails mmds_count mmds_fails \
         network_count network_fails",
    ),
    (
        PUT,
        "actions_count actions_fails boot_source_count boot_source_fails cpu_cfg_count \
         cpu_cfg_fails drive_count drive_fails logger_count logger_fails machine_cfg_count \
         machine_cfg_fails metrics_count metrics_fails mmds_count mmds_fails network_count \
         network_fails vsock_count vsock_fails",
    ),
    ("seccomp", "num_faults"),
    (
        "signals",
        "sigbus sighup sigill sigpipe sigsegv sigxcpu sigxfsz",
    ),
    (
        "uart",
        "error_count flush_count missed_read_count missed_write_count read_count write_count",
    ),
    (
        "vcpu",
        "exit_io_in exit_io_in_agg exit_io_out exit_io_out_agg exit_mmio_read exit_mmio_read_agg \
         exit_mmio_write exit_mmio_write_agg failures kvmclock_ctrl_fails",
    ),
    ("vmm", "device_events panic_count"),
    (
        "vsock",
        "activate_fails cfg_fails conn_event_fails conns_added conns_killed conns_removed \
         ev_queue_event_fails killq_resync muxer_event_fails rx_bytes_count rx_packets_count \
         rx_queue_event_count rx_queue_event_fails rx_read_fails tx_bytes_count tx_flush_fails \
         tx_packets_count tx_queue_event_count tx_queue_event_fails tx_write_fails",
    ),
];
const GET: &str = "get_api_requests";
const PUT: &str = "put_api_requests";
const PATCH: &str = "patch_api_requests";

pub(crate) fn all_zero() -> Value {
    GROUPS
        .iter()
        .map(|&(group, _)| (group, zero_group(group)))
        .collect()
}

pub(crate) fn zero_group(group: &str) -> Value {
    let zero = |name: &'static str| match name.ends_with("_agg") {
        true => (name, json!({"min_us": 0, "max_us": 0, "sum_us": 0})),
        false => (name, json!(0)),
    };
    names_in(group).map(zero).collect()
}

/// The group that counts a request, and how the names of its fields start.
pub(crate) fn of_request(method: &str, segments: &[&str]) -> Option<(&'static str, &'static str)> {
    let group = match method {
        "GET" => GET,
        "PUT" => PUT,
        "PATCH" => PATCH,
        _ => return None,
    };
    let stem = match segments.first().copied().unwrap_or_default() {
        "" => "instance_info",
        "boot-source" => "boot_source",
        "cpu-config" => "cpu_cfg",
        "drives" => "drive",
        "machine-config" => "machine_cfg",
        "network-interfaces" => "network",
        "version" => "vmm_version",
        same => same,
    };
    let mut stems = names_in(group).filter_map(|name| name.strip_suffix("_count"));
    Some((group, stems.find(|&known| known == stem)?))
}

fn names_in(group: &str) -> impl Iterator<Item = &'static str> {
    let found = GROUPS.iter().find(|row| row.0 == group);
    found.map_or("", |row| row.1).split_whitespace()
}
