use std::fs;

use container_protocol::{Filling, Source};
use serde_json::{Value, json};

use super::*;

/// The plan for a small bundle with `changes`, each at its path, under an operator's file. `@` in
/// any of them is a folder that has the file `v.img`, the image, and folders of each kind to mount.
fn plan(changes: &[(&str, Value)], operator: Value) -> Result<Plan, String> {
    let folder = tempfile::tempdir().unwrap();
    let mut spec = json!({
        "ociVersion": "1.0.2-dev",
        "root": {"path": "image", "readonly": true},
        "process": {"args": ["x"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "linux": {"namespaces": [{"type": "network"}, {"type": "pid"}, {"type": "ipc"}]},
    });
    for (path, value) in changes {
        *path.split('/').fold(&mut spec, |at, key| &mut at[key]) = value.clone();
    }
    for (name, json) in [
        ("config.json", spec),
        ("oci.json", operator),
        ("v.img", json!(0)),
    ] {
        let text = format!("\u{feff}{json:#}\r\n").replace('@', folder.path().to_str().unwrap());
        fs::write(folder.path().join(name), text).unwrap();
    }
    let script = format!(
        "mkdir -p userdata/run/secrets empty image/data kept linked volumes/{}/_data volumes/db/_data volumes/used/_data own
        for it in image/data volumes/db/_data volumes/used/_data own; do echo seed >$it/file; done
        echo rows >volumes/used/_data/file; touch kept/cryptvmm.luks; ln -s ../v.img linked/cryptvmm.luks
        mkdir -p containers/app; touch containers/app/end
        for it in empty-dir/tmp csi/new/mount csi/used/mount; do
            name=$(echo $it | cut -d / -f 2); mkdir -p volumes/kubernetes.io~$it/a/b volume-subpaths/$name/app
            ln -s $PWD/volumes/kubernetes.io~$it/a/b volume-subpaths/$name/app/0
        done; touch volumes/kubernetes.io~csi/used/mount/cryptvmm.luks",
        "0".repeat(64)
    );
    let mut shell = std::process::Command::new("sh");
    assert!(
        shell
            .args(["-ec", &script])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let (operator, claims) = (
        folder.path().join("oci.json"),
        Claims::new(&folder.path().join("state")),
    );
    let planned = Plan::new(folder.path(), Some(&operator), claims);
    planned
        .map(|(plan, _)| plan)
        .map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(result: Result<Plan, String>, words: &[&str]) {
    let error = result.err().expect("a refusal");
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

fn bind(destination: &str, source: &str, option: &str) -> Value {
    json!({"destination": destination, "type": "bind", "source": source, "options": ["rbind", option]})
}

#[test]
fn the_limits_size_the_vm_and_hold_inside_it() {
    let sized = |resources| {
        let plan = plan(&[("linux/resources", resources)], json!({})).unwrap();
        (
            plan.vm.memory >> 20,
            plan.vm.cpus,
            plan.container.limits.len(),
        )
    };
    assert_eq!(
        sized(json!({"memory": {"limit": -1}, "cpu": {"quota": -1}})),
        (1024, 1, 0)
    );
    let limits =
        json!({"memory": {"limit": 64 << 20}, "cpu": {"quota": 150_000, "period": 100_000}});
    assert_eq!(sized(limits), (226, 2, 2));
    assert_eq!(
        sized(json!({"cpu": {"cpus": "0-2,7"}, "pids": {"limit": 5}})),
        (1024, 4, 1)
    );
    assert_eq!(
        sized(json!({"cpu": {"quota": i64::MAX, "period": 1}})),
        (1024, 32, 1)
    );
    let huge = [("linux/resources/memory/limit", json!(i64::MAX))];
    assert_refused(plan(&huge, json!({})), &["out of range"]);
}

#[test]
fn what_a_vm_cannot_give_is_refused_by_name() {
    let device = json!([{"path": "/dev/sda", "type": "b", "major": 8, "minor": 0}]);
    for (path, value, words) in [
        ("ociVersion", json!("2.0"), &["ociVersion"][..]),
        ("root/path", json!("absent"), &["root.path", "absent"]),
        ("process/args", json!([]), &["process.args"]),
        ("process/args", json!(7), &["config.json", "process.args"]),
        ("process/env", json!(["A=1", "B"]), &["process.env[1]"]),
        ("process/cwd", json!("here"), &["process.cwd"]),
        ("linux/namespaces", json!([]), &["host's network"]),
        (
            "linux/namespaces",
            json!([{"type": "user"}]),
            &["user namespace"],
        ),
        (
            "linux/namespaces",
            json!([{"type": "network"}]),
            &["host's processes"],
        ),
        (
            "linux/resources/blockIO/weight",
            json!(10),
            &["host's disks"],
        ),
        (
            "linux/resources/unified",
            json!({"memory.a/../../b": "1"}),
            &["cannot set"],
        ),
        ("linux/cgroupsPath", json!("/.."), &["cgroupsPath"]),
        ("process/apparmorProfile", json!("strict"), &["AppArmor"]),
        ("linux/devices", device, &["/dev/sda"]),
        ("linux/resources/cpu/cpus", json!("3-1"), &["3-1"]),
        (
            "hooks/startContainer",
            json!([{"path": "/x"}]),
            &["startContainer"],
        ),
        (
            "mounts",
            json!([bind("/data", "@", "rw")]),
            &["(:ro)", "cryptvmm files move", "cryptvmm.plaintext=/data"],
        ),
        (
            "mounts",
            json!([bind("/data", "own", "rw")]),
            &["already has files"],
        ),
        (
            "mounts",
            json!([bind("/data", "volumes/used/_data", "rw")]),
            &["already has files"],
        ),
        (
            "mounts",
            json!([bind("/other", "volumes/db/_data", "rw")]),
            &["already has files"],
        ),
        (
            "mounts",
            json!([bind("/f", "v.img", "rw")]),
            &["(:ro)", "cryptvmm.plaintext=/f"],
        ),
        (
            "mounts",
            json!([bind("/l", "linked", "ro")]),
            &["plain file"],
        ),
        (
            "annotations",
            json!({"cryptvmm.output": "log"}),
            &["/logs/output"],
        ),
        (
            "annotations",
            json!({"cryptvmm.cpus": "0"}),
            &["cryptvmm.cpus=0 is out of range"],
        ),
        (
            "mounts",
            json!([bind("/s", "/dev/null", "ro")]),
            &["\"/s\"", "device"],
        ),
        (
            "mounts",
            json!([bind("/p", "/proc", "ro")]),
            &["\"/p\"", "kernel"],
        ),
        (
            "mounts",
            json!([bind("/a", "@/absent", "ro")]),
            &["\"/a\"", "No such"],
        ),
        ("mounts", json!([bind("/a", "@", "rshared")]), &["rshared"]),
        (
            "mounts",
            json!([{"destination": "/n", "type": "nfs"}]),
            &["\"/n\"", "nfs"],
        ),
    ] {
        assert_refused(plan(&[(path, value)], json!({})), words);
    }
}

#[test]
fn each_mount_is_live_ephemeral_plaintext_or_a_volume() {
    let anonymous = format!("volumes/{}/_data", "0".repeat(64));
    let cases = [
        (bind("/etc/hosts", "v.img", "rw"), "live"),
        (bind("/dev/shm", &anonymous, "rw"), "guest's"),
        (
            bind("/run/secrets", "userdata/run/secrets", "rw"),
            "as it was",
        ),
        (bind("/named", "@", "rw"), "annotation's"),
        (bind("/named/conf", "@", "ro"), "live"),
        (bind("cache/", "@", "rw"), "ephemeral"),
        (bind("/out", "own", "rw"), "plaintext"),
        (bind("/anonymous", &anonymous, "rw"), "from the image"),
        (bind("/empty", "empty", "rw"), "from the image"),
        (bind("/data", "volumes/db/_data", "rw"), "from its folder"),
        (bind("/kept", "kept", "ro"), "as it is"),
        (bind("/again", "kept", "rw"), "as it is"),
    ];
    let annotations = json!({
        "cryptvmm.volume.v": "/named/", "cryptvmm.ephemeral": "/x:/cache", "cryptvmm.plaintext": "/out",
    });
    let changes = [
        ("mounts", cases.iter().map(|it| it.0.clone()).collect()),
        ("annotations", annotations),
    ];
    let plan = plan(
        &changes,
        json!({"volumes": {"folder": "@"}, "allow": ["usual", "plaintext"]}),
    )
    .unwrap();
    let kind = |mount: &Mount| match mount.source {
        Source::Shared(_) if mount.flags == 1 => "live",
        Source::Shared(_) => "plaintext",
        Source::Kernel { .. } | Source::PodsMemory { .. } => "guest's",
        Source::Ephemeral(_) => "ephemeral",
        Source::Served(_) => "as it was",
        Source::Volume(disk) => match plan
            .container
            .volumes
            .iter()
            .find(|it| it.disk == disk)
            .unwrap()
        {
            volume if !volume.grows => "annotation's",
            volume => match volume.filling {
                Some(Filling::Image { .. }) => "from the image",
                Some(_) => "from its folder",
                None => "as it is",
            },
        },
    };
    assert_eq!(
        Vec::from_iter(plan.container.mounts.iter().map(kind)),
        cases.map(|it| it.1)
    );
    assert_eq!(
        Vec::from_iter(plan.kept.iter().map(|it| it.read_only)),
        [false; 5]
    );
    assert!(plan.scratch_size.is_some() && plan.vm.bays == 8);
}

fn in_kubernetes(mounts: Value, mut annotations: Value) -> Plan {
    annotations["io.kubernetes.cri.container-type"] = json!("container");
    let changes = [("mounts", mounts), ("annotations", annotations)];
    plan(&changes, json!({})).unwrap()
}

#[test]
fn a_sub_path_lies_in_its_whole_where_that_is_a_volume() {
    let whole = bind("/whole", "volumes/kubernetes.io~csi/new/mount", "rw");
    for (name, beside, folder, part) in [
        ("tmp", None, "tmp", Some("a/b")),
        ("used", None, "mount", Some("a/b")),
        ("new", Some(whole), "mount", Some("a/b")),
        ("new", None, "b", None),
    ] {
        let first = bind("/part", &format!("volume-subpaths/{name}/app/0"), "rw");
        let plan = in_kubernetes([first].into_iter().chain(beside).collect(), json!({}));
        let [disk] = &plan.kept[..] else {
            panic!("{name} has {} disks", plan.kept.len())
        };
        assert!(disk.file.parent().unwrap().ends_with(folder), "{name}");
        assert_eq!(plan.container.mounts[0].part, part.map(Into::into));
    }
}

#[test]
fn a_termination_message_reaches_the_host_only_if_the_output_does() {
    let mounts = json!([bind("/anywhere", "containers/app/end", "rw")]);
    let passes = |annotations| {
        let plan = in_kubernetes(mounts.clone(), annotations);
        assert!(plan.exports.is_empty());
        plan.last_words.is_some()
    };
    assert!(passes(json!({})) && !passes(json!({"cryptvmm.output": "/log"})));
}

#[test]
fn plaintext_needs_the_operators_leave_and_a_mount_that_is_no_volume() {
    let with = |source, place, allow| {
        let changes = [
            ("mounts", json!([bind("/out", source, "rw")])),
            ("annotations", json!({"cryptvmm.plaintext": place})),
        ];
        plan(&changes, json!({"allow": allow}))
    };
    assert_refused(with("empty", "/out", json!(null)), &["may not set"]);
    assert_refused(with("empty", "/out", json!(["usual"])), &["may not set"]);
    assert_refused(
        with("empty", "/ot", json!(["plaintext"])),
        &["/ot", "nothing is mounted"],
    );
    assert_refused(
        with("kept", "/out", json!(["plaintext"])),
        &["holds an encrypted volume"],
    );
}

#[test]
fn what_the_engine_would_keep_is_kept_unless_the_user_lets_it_go() {
    let anonymous = format!("@/volumes/{}/_data", "0".repeat(64));
    let (removed, pod) = (
        "io.podman.annotations.autoremove",
        "io.kubernetes.cri-o.ContainerType",
    );
    for (annotations, kept) in [
        (json!({removed: "TRUE"}), "/empty"),
        (json!({pod: "container"}), "/empty"),
        (json!({"cryptvmm.ephemeral": "/:/srv/data:/empty"}), ""),
        (json!({}), "/ /srv/data /empty"),
        (json!({removed: "FALSE"}), "/ /srv/data /empty"),
        (
            json!({pod: "container", "io.container.manager": "libpod"}),
            "/ /srv/data /empty",
        ),
        (json!({"cryptvmm.ephemeral": "/"}), "/srv/data /empty"),
    ] {
        let changes = [
            ("root/readonly", json!(false)),
            (
                "mounts",
                json!([
                    bind("/srv/data", &anonymous, "rw"),
                    bind("/empty", "empty", "rw")
                ]),
            ),
            ("annotations", annotations),
        ];
        let plan = plan(&changes, json!({})).unwrap();
        let places = Vec::from_iter(plan.kept.iter().map(|it| it.place.to_str().unwrap()));
        assert_eq!(places.join(" "), kept);
    }
}

#[test]
fn a_pod_has_only_the_volumes_that_the_operator_has_given_it() {
    let named = |names: Value, pods: Value| {
        let mut annotations = names;
        annotations["cryptvmm.volume.v"] = json!("/data");
        plan(
            &[("annotations", annotations)],
            json!({"volumes": {"folder": "@", "pods": pods}}),
        )
    };
    let containerds = json!({
        "io.kubernetes.cri.container-type": "container",
        "io.kubernetes.cri.sandbox-namespace": "shop",
        "io.kubernetes.cri.sandbox-name": "db-0",
    });
    let mut forged = containerds.clone();
    forged["io.kubernetes.pod.namespace"] = json!("other");
    forged["io.kubernetes.pod.name"] = json!("thief");
    let podmans = json!({"io.container.manager": "libpod", "io.kubernetes.cri-o.SandboxID": "12"});
    for (names, pods) in [
        (json!({}), json!({})),
        (containerds.clone(), json!({"shop/db-0": ["v"]})),
        (containerds.clone(), json!({"shop/*": ["w", "v*"]})),
        (podmans.clone(), json!({"podman/*": ["v"]})),
    ] {
        assert_eq!(named(names, pods).err(), None);
    }
    for (names, pods, name) in [
        (containerds.clone(), json!({}), "shop/db-0"),
        (
            containerds,
            json!({"shop/*": ["w"], "shop/db": ["v"], "shops/*": ["*"]}),
            "shop/db-0",
        ),
        (forged, json!({"shop/*": ["v"]}), "other/thief"),
        (podmans, json!({"shop/*": ["v"]}), "podman/12"),
        (
            json!({"io.kubernetes.cri.container-type": "container"}),
            json!({}),
            "/",
        ),
    ] {
        assert_refused(
            named(names, pods),
            &["has not given", &format!("{{\"{name}\": [\"v\"]}}")],
        );
    }
}

#[test]
fn a_pods_vm_has_room_for_more_and_the_settings_of_its_first_container() {
    let in_a_pod = |mut annotations: Value, limit: u64| {
        annotations["io.kubernetes.cri.container-type"] = json!("container");
        let pods =
            |kind| json!({"type": kind, "path": format!("/proc/{}/ns/net", std::process::id())});
        let changes = [
            (
                "linux/namespaces",
                json!([pods("network"), pods("ipc"), {"type": "pid"}]),
            ),
            ("linux/resources/memory/limit", json!(limit << 20)),
            ("annotations", annotations),
        ];
        plan(&changes, json!({})).unwrap()
    };
    let first = in_a_pod(json!({"cryptvmm.clear_pages": "900"}), 64);
    assert_eq!((first.vm.memory >> 20, first.vm.bays), (1090, 48));
    assert!(first.container.shares_ipc && !first.container.shares_pids);
    for (annotations, limit, words) in [
        (
            json!({"cryptvmm.pages": "900", "cryptvmm.output": "/log"}),
            1000,
            None,
        ),
        (
            json!({"cryptvmm.clear_pages": "800"}),
            0,
            Some("cryptvmm.clear_pages"),
        ),
        (
            json!({"cryptvmm.key_root": "memory"}),
            0,
            Some("cryptvmm.key_root"),
        ),
        (json!({}), 2000, Some("cryptvmm.memory")),
    ] {
        let refusal = in_a_pod(annotations, limit).check_fits(&first).err();
        let is_named = refusal.map(|it| words.is_some_and(|words| it.to_string().contains(words)));
        assert_eq!(is_named, words.map(|_| true));
    }
}

#[test]
fn clear_follows_the_work_by_default() {
    let plan = plan(&[], json!({})).unwrap();
    assert_eq!(plan.vm.clear_pages().to_string(), "1024..16384");
}

#[test]
fn the_operator_has_the_last_word_however_a_setting_is_spelt() {
    let clear = |annotations, operator| {
        plan(&[("annotations", annotations)], operator).map(|plan| plan.vm.clear_pages().most())
    };
    let (defaults, fixed) = (
        json!({"defaults": {"clear_pages": "8MiB"}}),
        json!({"fixed": {"pages": 600}}),
    );
    assert_eq!(
        clear(json!({"other.clear_pages": "1"}), json!({})),
        Ok(16384)
    );
    assert_eq!(clear(json!({}), defaults.clone()), Ok(2048));
    assert_eq!(
        clear(json!({"cryptvmm.clear-pages": "500"}), defaults),
        Ok(500)
    );
    assert_eq!(
        clear(json!({"cryptvmm.clear_pages": "600"}), fixed.clone()),
        Ok(600)
    );
    for (name, words) in [
        ("cryptvmm.cryptvmm.pages", "cryptvmm.pages"),
        ("cryptvmm.boot_clear_pages", "fixes clear_pages"),
    ] {
        let refusal = clear(json!({name: "9000"}), fixed.clone()).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
    for name in ["clear_pages", "CLEAR-pages", "pages"] {
        let annotations = json!({format!("cryptvmm.{name}"): "9000"});
        assert!(
            clear(annotations.clone(), fixed.clone())
                .unwrap_err()
                .contains("fixes")
        );
        assert!(
            clear(annotations, json!({"allow": ["policy"]}))
                .unwrap_err()
                .contains("may not")
        );
    }
}

#[test]
fn by_default_no_annotation_names_a_host_path_or_turns_protection_off() {
    let annotated = |name: &str, value: &str, operator| {
        plan(
            &[("annotations", json!({format!("cryptvmm.{name}"): value}))],
            operator,
        )
    };
    for (name, value) in [
        ("trace", "/x"),
        ("arena_file", "/x"),
        ("tpm", "/x"),
        ("disk_passphrase_file", "/x"),
        ("encryption", "off"),
        ("no_seccomp", "true"),
    ] {
        assert_refused(
            annotated(name, value, json!({})),
            &[name, "allow", "oci.json"],
        );
        let allowing = json!({"allow": [name], "defaults": {"key_root": "tpm"}});
        assert_eq!(annotated(name, value, allowing).err(), None);
    }
    let volumes = || json!({"volumes": {"folder": "@"}});
    assert_refused(annotated("volume.v", "/d", json!({})), &["\"volumes\""]);
    assert_refused(annotated("volume.../v", "/d", volumes()), &["name"]);
    assert_refused(annotated("volume.v", "d", volumes()), &["/data"]);
    assert_refused(
        annotated("volume.w", "/d", volumes()),
        &["w.img", "disk create"],
    );
    assert_refused(
        annotated("claer_pages", "1", json!({})),
        &["claer_pages", "clear_pages"],
    );
    assert_refused(annotated("clear_pages", "1", json!({})), &["too small"]);
    assert_refused(plan(&[], json!({"alow": []})), &["oci.json", "alow"]);
    assert_refused(plan(&[], json!({"guest": "here"})), &["absolute"]);
    assert_refused(plan(&[], json!({"fixed": {"cpus": "x"}})), &["fixed.cpus"]);
}

#[test]
fn capabilities_limits_and_signals_have_the_kernels_numbers() {
    let all = features()["linux"]["capabilities"].clone();
    let changes = [
        (
            "process/capabilities",
            json!({"bounding": all, "ambient": ["CAP_SYS_ADMIN", "CAP_BPF"]}),
        ),
        (
            "process/rlimits",
            json!([{"type": "RLIMIT_NOFILE", "soft": 1, "hard": 2}]),
        ),
    ];
    let process = plan(&changes, json!({})).unwrap().process;
    assert_eq!(process.capabilities.bounding, (1 << 41) - 1);
    assert_eq!(process.capabilities.ambient, 1 << 21 | 1 << 39);
    assert_eq!(process.rlimits, [(libc::RLIMIT_NOFILE, 1, 2)]);
    let signals =
        ["15", "term", "SIGKILL", "37", "65", "-1", "SIG"].map(|text| parse_signal(text).ok());
    assert_eq!(
        signals,
        [Some(15), Some(15), Some(9), Some(37), None, None, None]
    );
}

#[test]
fn no_value_in_any_place_panics() {
    let mut rng = fastrand::Rng::with_seed(17);
    let places = "root process/user/uid process/consoleSize/width process/env mounts hostname \
                  linux/resources/memory/limit linux/resources/cpu/period linux/resources/cpu/cpus \
                  annotations/cryptvmm.memory annotations/cryptvmm.cpus annotations/cryptvmm.volume.v \
                  annotations/cryptvmm.scratch_size annotations/cryptvmm.VOLUME.é annotations/cryptvmm.";
    let places: Vec<_> = places.split(' ').collect();
    let values = json!([
        null,
        0,
        -1,
        i64::MAX,
        u64::MAX,
        "",
        "0",
        "é",
        "/:ro",
        "99999999999T",
        [],
        [{}],
        {}
    ]);
    let values = values.as_array().unwrap();
    let mut accepted = 0;
    for _ in 0..500 {
        let change = [(
            *rng.choice(&places).unwrap(),
            rng.choice(values).unwrap().clone(),
        )];
        accepted += usize::from(plan(&change, json!({"volumes": {"folder": "@"}})).is_ok());
    }
    assert!((20..400).contains(&accepted), "{accepted}");
}
