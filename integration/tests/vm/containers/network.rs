//! The guest's network is the engine's namespace, and its kernel has the usual modules.

use integration::containers::{RUN, import, import_changed};
use integration::sh;

use super::with_engines_in_lab;

/// What CNI's `ptp` and `tuning` do, and more.
const MAKE: &str = "ip netns add odd; ip link add near type veth peer name net1 netns odd
    ip addr add 10.5.0.1/32 dev near; ip link set near up; ip route add 10.5.0.2 dev near
    ip -n odd -batch - <<END
link set lo up
link set net1 mtu 1400 up
addr add 10.5.0.2/24 dev net1
addr add fd05::2/64 dev net1 nodad
addr add 10.6.0.1/32 dev lo
route del 10.5.0.0/24
route add 10.5.0.1 dev net1
route add 10.5.0.3 dev net1
route add 10.5.0.0/24 via 10.5.0.1
route add default via 10.5.0.1 mtu 1300
route add 10.7.0.0/16 nexthop via 10.5.0.1 nexthop via 10.5.0.3
route add blackhole 10.8.0.0/16
route add unreachable fd08::/64
route add default via 10.5.0.3 dev net1 table 300
rule add from 10.6.0.1 table 300 priority 77
neigh add 10.5.0.3 lladdr 02:00:00:00:00:03 dev net1
END
    ip netns exec odd sh -ec 'cd /proc/sys/net; echo 77 >core/somaxconn; echo 0 >ipv4/ip_unprivileged_port_start
        echo 2 >ipv4/conf/net1/rp_filter'";
const SHOW: &str = "ip -o addr | grep -v fe80 | cut -d: -f2- | cut -d' ' -f-9; ip rule; ip neigh show nud permanent | cut -d' ' -f-5
    for family in -4 -6; do ip $family route show table all | grep -v -e fe80 -e ff00 | sort; done
    cd /proc/sys/net; cat core/somaxconn ipv4/ip_unprivileged_port_start ipv4/conf/*/rp_filter /sys/class/net/net1/mtu
    ping -c 1 -W 60 10.5.0.1 | grep -o '1 packets received'";

#[test]
#[ignore = "test-lab"]
fn the_guest_has_the_namespaces_routes_rules_and_sysctls() {
    with_engines_in_lab(|| {
        import("busybox", &[]);
        sh(MAKE);
        std::fs::write("/run/show", SHOW).unwrap();
        let flags = "--rm --cap-add net_raw --network ns:/run/netns/odd busybox sh -ec \"$(cat /run/show)\"";
        let [theirs, ours] = ["podman run", RUN].map(|run| sh(&format!("{run} {flags}")));
        for part in ["blackhole 10.8", "10.6.0.1/32", "lookup 300", "\n77\n0\n"] {
            assert!(theirs.contains(part), "{part}: {theirs}");
        }
        assert_eq!(ours, theirs);
    });
}

#[test]
#[ignore = "test-full"]
fn with_net_admin_a_container_has_iptables_veth_a_bridge_and_tun() {
    with_engines_in_lab(|| {
        let add_tools = "cp --parents -L /usr/sbin/iptables /usr/lib/*/xtables/lib*t_standard.so /usr/lib/*/xtables/libxt_tcp.so \
            $(ldd /usr/sbin/iptables $(command -v ip) | grep -o '/[^ ]*\\.so[^ ]*') .; cp $(command -v ip) tmp/ip";
        import_changed("busybox", add_tools, &[]);
        let script = "/tmp/ip link add name a type veth peer name b; /tmp/ip link add name c type bridge; /tmp/ip link set dev a master c
            /tmp/ip tuntap add name d mode tun; ls /sys/class/net /sys/class/net/c/brif
            iptables -A INPUT -p tcp --dport 7 -j DROP; iptables -S INPUT";
        let flags = "--rm --network none --cap-add net_admin,net_raw --device /dev/net/tun";
        assert_eq!(
            sh(&format!("{RUN} {flags} busybox sh -ec '{script}'")),
            "/sys/class/net:\na\nb\nc\nd\nlo\n\n/sys/class/net/c/brif:\na\n\
             -P INPUT ACCEPT\n-A INPUT -p tcp -m tcp --dport 7 -j DROP\n"
        );
    });
}
