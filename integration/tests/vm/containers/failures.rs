//! Containers that reach their limits, and VMs that end under them.

use integration::containers::{RUN, import, once_up};
use integration::sh;

use super::{make_volume, our_processes, outcome, with_engines_in_lab};

#[test]
#[ignore = "test-full"]
fn a_container_outlives_its_limits_and_can_be_stopped_while_locked() {
    with_engines_in_lab(|| {
        import("busybox", &[]);
        sh("mkdir /run/cache; echo old >/run/cache/file");
        let settings = [
            "scratch_size=16M".into(),
            "ephemeral=/:/cache".into(),
            format!("lock_to={}", make_volume()),
        ];
        let settings = settings.map(|setting| format!("--annotation cryptvmm.{setting}"));
        let flags = "-d --name box --init --memory 32m --pids-limit 20 -v /run/cache:/cache";
        let id = sh(&format!(
            "{RUN} {flags} {} busybox sleep 9999",
            settings.join(" ")
        ));
        let inside = |script: &str| outcome(&format!("podman exec box sh -c '{script}'"));

        assert_eq!(
            inside("echo new >>/cache/file; cat /cache/file /sys/fs/cgroup/pids.max").1,
            "old\nnew\n20\n"
        );
        assert_eq!(sh("cat /run/cache/file"), "old\n");
        let (status, _, said) = inside("dd if=/dev/zero of=/large bs=1M count=17");
        assert!(status == 1 && said.contains("No space left"), "{said}");
        assert_eq!(inside("exec dd if=/dev/zero of=/dev/null bs=64M").0, 137);
        assert_eq!(outcome("podman exec box /etc/passwd").0, 126);

        sh(&format!("cryptvmm ctl --container {} lock", id.trim()));
        let (status, _, said) = inside("true");
        assert!(status != 0 && said.contains("paused or locked"), "{said}");
        assert_eq!(
            sh("podman stop --time 1 box; podman wait box"),
            "box\n137\n"
        );
        let (status, _, said) = outcome("podman start box");
        assert!(status != 0 && said.contains("a lock holds"), "{said}");
        sh("podman rm box");
    });
}

#[test]
#[ignore = "test-full"]
fn a_panic_or_a_killed_vm_fails_the_container_and_leaves_nothing() {
    with_engines_in_lab(|| {
        import("busybox", &[]);
        let flags = "--rm --security-opt unmask=ALL";
        let (status, _, said) = outcome(&format!(
            "{RUN} {flags} busybox sh -c 'echo c >/proc/sysrq-trigger'"
        ));
        assert!(status == 255 && said.contains("panic"), "{status}: {said}");

        sh(&format!(
            "{RUN} -d --name box --read-only busybox sh -c 'echo up; sleep 9999'"
        ));
        once_up("box", "podman logs box | grep up");
        let proxy = sh("podman inspect -f '{{.State.Pid}}' box");
        let monitor = our_processes().into_iter().find(|pid| pid != proxy.trim());
        sh(&format!("kill -KILL {}", monitor.unwrap()));
        assert_eq!(sh("podman wait box"), "255\n");
        assert!(sh("podman logs box 2>&1; podman rm box").contains("the VM's process has ended"));
    });
}
