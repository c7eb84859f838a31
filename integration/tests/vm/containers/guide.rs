//! `docs/database.md`, run as it is written.

use std::fs;

use integration::containers::{
    folder_of, import_changed, install_engines, once_up, set_up_host, with_engines,
};
use integration::{role, run_in_lab, sh};

use super::{assert_fails, assert_nothing_is_left};

/// It does what the usual image's does with a password's file.
const ENTRY: &str = r#"[ -e $PGDATA/PG_VERSION ] || initdb --auth-host=scram-sha-256 --pwfile=$POSTGRES_PASSWORD_FILE
exec postgres -k /tmp
"#;

fn query(sql: &str) -> String {
    let psql = format!("PGPASSWORD=$(cat /secret/password) psql -h 127.0.0.1 -Atc \"{sql}\"");
    once_up("db", &format!("podman exec db sh -c '{psql}'"))
}

#[test]
#[ignore = "test-full"]
fn a_database_is_started_copied_to_another_host_upgraded_and_started_after_a_lock() {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            with_engines(lab);
            lab.modules
                .extend(["dm_crypt", "ecb", "xts", "loop", "ext4"].map(String::from));
        });
    }
    install_engines();
    set_up_host();
    std::env::set_current_dir("/run").unwrap();
    let (_, blocks) = crate::examples::pages()
        .into_iter()
        .find(|(page, _)| page == "database")
        .unwrap();
    let block = |number: usize| sh(&blocks[number - 1]);
    fs::write("/run/entry", ENTRY).unwrap();
    let script = "cp /run/entry .; install -d -o 70 -g 70 -m 700 var/lib/postgresql/data; install -d -m 1777 secret";
    let data = "/var/lib/postgresql/data";
    let instructions = [
        "USER postgres",
        &format!("ENV PGDATA={data}"),
        &format!("VOLUME {data}"),
        "CMD [\"sh\", \"/entry\"]",
        "STOPSIGNAL SIGINT",
    ];
    import_changed("postgres", script, &instructions);
    sh("podman tag postgres postgres:17.5; podman tag postgres postgres:17.6; cp key key.txt");

    block(1);
    block(2);
    query("create table t as select 6 * 7");
    assert!(block(3).contains("ready to accept"));
    assert_eq!(sh("podman logs db 2>&1 | grep -v thrashing || true"), "");
    let password = sh("podman exec db cat /secret/password");
    let holders = || {
        sh(&format!(
            "grep -rlF {} /var/lib/containers /run/libpod /run/containers || true",
            password.trim()
        ))
    };
    assert_eq!(holders(), "");
    sh(&format!(
        "podman create --name control -e WORD={} postgres",
        password.trim()
    ));
    assert_ne!(holders(), "", "the control");

    block(4);
    assert_eq!(query("table t"), "42\n");
    sh("podman stop --time 600 db");
    // The same machine, as another host with another operator.
    sh(
        "cryptvmm lock; cryptvmm setup --undo; rm -rf /etc/cryptvmm/identity* /var/lib/cryptvmm/identity*",
    );
    set_up_host();
    block(5);
    assert_fails(
        &format!("cryptvmm files export {} >/dev/null", folder_of("restored")),
        "disk add-key",
    );
    assert_fails(
        &format!(
            "cryptvmm disk add-key {} --identity key",
            folder_of("restored")
        ),
        "not encrypted to the identity",
    );
    block(6);
    sh(&format!(
        "cryptvmm disk add-key {} --identity - <key.txt",
        folder_of("db-secret")
    ));
    let (function, _) = blocks[1].split_once("\nstart_db db").unwrap();
    sh(&format!("{function}\n{}", blocks[6]));
    assert_eq!(query("table t"), "42\n");

    sh("podman stop --time 600 db; cryptvmm lock");
    assert_fails("podman start db", "locked");
    sh("cryptvmm unlock --identity key");
    block(8);
    assert_eq!(query("table t"), "42\n");
    sh("podman rm --force --time 600 db");

    // With no cryptvmm at all.
    let version = sh(&format!(
        "cp {}/cryptvmm.luks copy; truncate -s 15T copy; mkdir opened
        cryptsetup token export --token-id 1 copy | jq -r .wrapped | age -d -i key |
            DM_DISABLE_UDEV=1 cryptsetup open --key-file - copy db
        e2fsck -fp /dev/mapper/db >&2 || [ $? = 1 ]; mount -o ro /dev/mapper/db opened; cat opened/PG_VERSION",
        folder_of("restored")
    ));
    assert!(version.trim().parse::<u32>().is_ok());
    assert_nothing_is_left();
}
