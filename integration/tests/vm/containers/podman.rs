//! Debian's servers under Debian's podman.

use std::fs;

use control::ClearStatus;
use integration::containers::{RUN, import, once_up};
use integration::{eventually, sh};

use super::{make_volume, our_processes, outcome, with_engines_in_lab};

#[test]
#[ignore = "test-lab"]
fn nginx_serves_a_published_port_and_is_found_by_name() {
    with_engines_in_lab(|| {
        import("nginx", &["CMD [\"nginx\"]"]);
        sh("podman network create --ipv6 sites");
        let flags = "--network sites -p 8080:80 --annotation cryptvmm.clear_pages=4096 \
                     --annotation cryptvmm.ephemeral=/";
        let id = sh(&format!("{RUN} -d --name web {flags} nginx"));
        let page = once_up("web", "curl -fsS http://127.0.0.1:8080/");
        assert!(page.starts_with("Served by nginx"));
        once_up("web", "podman logs web 2>/dev/null | grep 'GET / '");
        sh(&format!(
            "cryptvmm ctl --container {} resize 3000",
            &id[..12]
        ));

        // From a second VM, with a secret, other limits and a read-only root.
        sh("printf hidden | podman secret create word -");
        let script = "wget -qO- http://web/; cat /run/secrets/word; echo; nproc; ip -6 route | grep -c default; \
                      touch /tmp/a && ! touch /a 2>/dev/null && ! touch /run/secrets/word 2>/dev/null && \
                      ! touch /run/secrets/new 2>/dev/null && \
                      cat && echo bad >&2; exit 3";
        let flags = "--rm -i --network sites --secret word --read-only --cpus 1.5 --memory 100m";
        let seen = outcome(&format!(
            "echo typed | {RUN} {flags} nginx sh -c '{script}'"
        ));
        assert_eq!(
            seen,
            (3, format!("{page}hidden\n2\n1\ntyped\n"), "bad\n".into())
        );

        sh("podman pause web; podman unpause web; podman stop --time 600 web");
        assert_eq!(sh("podman wait web; podman rm web"), "0\nweb\n");
        for (flags, words) in [
            ("-v /etc:/shared", "\"/shared\" is refused"),
            ("-v named:/data", "until `cryptvmm setup`"),
            ("--network host", "host's network"),
            ("--annotation cryptvmm.trace=/x", "may not set"),
        ] {
            let (status, _, said) = outcome(&format!("{RUN} --rm {flags} nginx"));
            assert!(status != 0 && said.contains(words), "{said}");
        }
    });
}

#[test]
#[ignore = "test-full"]
fn redis_runs_in_a_pod_and_sigkill_leaves_nothing() {
    with_engines_in_lab(|| {
        import("redis", &["VOLUME /data", "WORKDIR /data"]);
        sh("podman --runtime cryptvmm-oci pod create --name pod -p 6379:6379");
        sh(&format!(
            "{RUN} -d --name db --pod pod --annotation cryptvmm.ephemeral=/:/data redis \
             redis-server --protected-mode no"
        ));
        once_up("db", "redis-cli set key value | grep OK");
        assert_eq!(sh("podman exec db redis-cli get key"), "value\n");
        assert_eq!(
            sh("redis-cli save; podman exec db ls; podman exec db hostname"),
            "OK\ndump.rdb\npod\n"
        );
        assert_eq!(sh("find /var/lib/containers -name dump.rdb"), "");
        let beside = format!("{RUN} --rm --pod pod redis redis-cli get key");
        assert_eq!(sh(&beside), "value\n");

        let pid = sh("podman inspect -f '{{.State.Pid}}' db");
        let namespace = fs::File::open(format!("/proc/{}/ns/net", pid.trim())).unwrap();
        let path = format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            std::os::fd::AsRawFd::as_raw_fd(&namespace)
        );
        let network = || sh(&format!("nsenter --net={path} sh -c 'ip link; tc qdisc'"));
        assert!(network().contains("cryptvmm0") && network().contains("ingress"));
        sh(&format!("kill -KILL {pid}"));
        assert_eq!(sh("podman wait db"), "137\n");
        // Only the pod's sandbox stays.
        eventually("the VM's end", || {
            (our_processes().len() == 1).then_some(())
        });
        assert!(!network().contains("cryptvmm0") && !network().contains("ingress"));

        sh("podman start db");
        assert_eq!(once_up("db", "redis-cli -e dbsize"), "0\n");
        let id = sh("podman inspect -f '{{.Id}}' db");
        sh(&format!("cryptvmm ctl --container {} wipe", id.trim()));
        assert_eq!(sh("podman wait db"), "137\n");
        sh("podman pod rm --force --time 600 pod");
    });
}

#[test]
#[ignore = "test-full"]
fn postgresql_keeps_its_table_in_a_volume_that_outlives_it() {
    with_engines_in_lab(|| {
        import(
            "postgres",
            &["ENV PGDATA=/data/db", "VOLUME /data", "STOPSIGNAL SIGINT"],
        );
        make_volume();
        let run = format!(
            "{RUN} --annotation cryptvmm.volume.data=/data --annotation cryptvmm.ephemeral=/"
        );
        // Nothing syncs this, and the container is killed.
        sh(&format!(
            "{run} -d --name first postgres sh -c 'chown postgres /data; echo done; sleep 9999'"
        ));
        once_up("first", "podman logs first | grep done");
        let (status, _, said) = outcome(&format!("{run} --rm postgres true"));
        assert!(
            status != 0 && said.contains("data.img\" is in use by the container \"first\""),
            "{said}"
        );
        sh("podman kill first; podman rm --force first");

        let start = "[ -d $PGDATA ] || initdb --no-sync; exec postgres -k /tmp";
        for (query, answer) in [
            (
                "create table t as select md5($$kept$$) as word",
                "SELECT 1\n".into(),
            ),
            ("select word from t", sh("printf kept | md5sum | cut -c-32")),
        ] {
            sh(&format!(
                "{run} -d --name db --user postgres postgres sh -c '{start}'"
            ));
            once_up("db", "podman logs db 2>&1 | grep 'ready to accept'");
            assert_eq!(
                sh(&format!("podman exec db psql -h /tmp -Atc '{query}'")),
                answer
            );
            assert_eq!(
                sh("podman stop --time 600 db; podman wait db; podman rm db"),
                "db\n0\ndb\n"
            );
        }
    });
}

#[test]
#[ignore = "test-full"]
fn what_a_container_reads_of_its_image_is_public_and_of_a_mount_is_not() {
    with_engines_in_lab(|| {
        import("postgres", &[]);
        sh("head -c 8M /dev/urandom >/run/private");
        let id = sh(&format!(
            "{RUN} -d --rm --name it -v /run/private:/private:ro postgres sleep 9999"
        ));
        let status = format!("cryptvmm ctl --container {} status --json", id.trim());
        let public = || {
            serde_json::from_str::<ClearStatus>(&sh(&status))
                .unwrap()
                .public
        };
        let gained_by_reading = |file: &str| {
            let before = public();
            once_up("it", &format!("podman exec it md5sum {file}"));
            public().saturating_sub(before)
        };
        gained_by_reading("/bin/busybox");
        assert!(gained_by_reading("/private") < 1000);
        assert!(gained_by_reading("/bin/postgres") > 1000);
        sh("podman rm --force --time 0 it");
    });
}
