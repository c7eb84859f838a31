//! podman's pods, whose containers come and go in one VM.

use integration::containers::{RUN, folder_of, import, once_up};
use integration::sh;
use serde_json::Value;

use super::{assert_fails, on_a_set_up_host, outcome};

const POD: &str = "podman --runtime cryptvmm-oci pod";

fn vms() -> usize {
    let status: Value = serde_json::from_str(&sh("cryptvmm status --json")).unwrap();
    status["members"].as_array().unwrap().len()
}

fn inside(name: &str, script: &str) -> String {
    sh(&format!("podman exec {name} sh -ec '{script}'"))
}

#[test]
#[ignore = "test-lab"]
fn a_pods_containers_share_loopback_ipc_and_a_volume_and_have_their_own_roots_and_ends() {
    on_a_set_up_host(|| {
        import("busybox", &[]);
        sh(&format!(
            "{POD} create --name shop --network none; mkdir /run/conf; echo live >/run/conf/file
            {RUN} -d --rm --pod shop --name web -v pages:/srv busybox sh -c \
                'touch /own /dev/mqueue/queue; echo memory >/dev/shm/file; httpd -p 127.0.0.1:80 -h /srv; echo up; sleep 9999'"
        ));
        once_up("web", "podman logs web | grep up");
        let script = "echo >>/count; echo page >/data/page; wget -qO- http://127.0.0.1/page; hostname; pidof httpd
            cat /dev/shm/file /conf/file /sys/fs/cgroup/pids.max; ls /dev/mqueue /own 2>/dev/null; wc -l </count; exit 7";
        let flags = "--pod shop --name side --pids-limit 33 -v pages:/data -v /run/conf:/conf:ro";
        let seen = |runs| format!("page\nshop\nmemory\nlive\n33\n/dev/mqueue:\nqueue\n{runs}\n");
        let first = outcome(&format!("{RUN} {flags} busybox sh -c '{script}'"));
        assert_eq!(first, (7, seen(1), String::new()));
        assert_eq!(outcome("podman start -a side"), (7, seen(2), String::new()));
        assert_eq!(
            (vms(), inside("web", "cat /srv/page").as_str()),
            (1, "page\n")
        );
        sh("podman top web args | grep httpd; cryptvmm-oci --root /run/elsewhere ps web | grep httpd
            cryptvmm ctl --container shop status; cryptvmm status | grep ^shop");
        sh(&format!("{POD} rm --force --time 0 shop"));
    });
}

#[test]
#[ignore = "test-full"]
fn one_container_of_a_pod_can_fail_be_paused_or_leave_while_the_others_go_on() {
    on_a_set_up_host(|| {
        import("busybox", &[]);
        let run = format!("{RUN} --pod shop");
        sh(&format!(
            "{POD} create --name shop --share net,ipc,uts,pid --sysctl kernel.msgmax=9000 --sysctl net.core.somaxconn=77
            {run} -d --name first --annotation cryptvmm.clear_pages=9000 -v own:/own -v both:/both busybox sleep 1111
            {run} -d --name second -v both:/both:ro busybox sleep 2222
            {run} -d --name third --read-only busybox sleep 3333"
        ));
        let seen = "cat /proc/sys/kernel/msgmax /proc/sys/net/core/somaxconn; pidof sleep | wc -w";
        assert_eq!(inside("second", seen), "9000\n77\n3\n");
        assert_fails("podman exec second touch /both/file", "Read-only");

        for (flags, words) in [
            ("--annotation cryptvmm.clear_pages=800", "first container"),
            ("--memory 9g", "cryptvmm.memory"),
            ("--workdir /etc/passwd/under", "/etc/passwd"),
            ("-v /run/broken:/broken", "cryptvmm.luks"),
        ] {
            sh("mkdir -p /run/broken; truncate -s 1M /run/broken/cryptvmm.luks");
            assert_fails(&format!("{run} --rm {flags} busybox true"), words);
        }
        assert_fails(
            &format!("{RUN} --rm -v both:/both busybox true"),
            "in use by",
        );
        let greedy = "--name greedy -m 60m busybox dd if=/dev/zero of=/dev/null bs=200M count=1";
        assert_eq!(outcome(&format!("{run} {greedy}")).0, 137);

        sh("podman pause second");
        assert_fails("podman exec second true", "running");
        inside("first", "echo word-$((6 * 7)) | tee /own/file /both/file");
        sh("podman unpause second");

        // Nothing has synced that, and what only it had is free for another VM.
        sh("podman kill first; podman wait first; podman container cleanup first");
        let read = format!("{RUN} --rm --network none -v own:/own:ro busybox cat /own/file");
        assert_eq!(sh(&read), "word-42\n");
        assert_eq!(
            inside("second", "cat /both/file; pidof sleep | wc -w"),
            "word-42\n2\n"
        );

        // Only one with no disk may end under a lock, and its engine does not have to wait.
        sh("cryptvmm ctl --container second lock");
        assert_fails("podman kill second", "locked");
        sh(
            "podman rm --force --time 0 third; cryptvmm unlock --identity /run/key; podman start first",
        );
        assert_eq!(
            (vms(), inside("first", "cat /own/file").as_str()),
            (1, "word-42\n")
        );

        sh(&format!("{POD} rm --force --time 0 shop"));
        let search = format!(
            "grep -rl word-42 {} {} || true",
            folder_of("own"),
            folder_of("both")
        );
        assert_eq!(sh(&search), "");
        sh("podman run --rm --network none -v own:/own busybox sh -c 'echo word-42 >/own/control'");
        assert!(sh(&search).ends_with("control\n"));
    });
}
