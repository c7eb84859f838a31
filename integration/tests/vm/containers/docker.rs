//! Debian's Docker and Compose.

use std::net::UdpSocket;

use integration::docker::{COMPOSE, Docker};
use integration::{eventually, sh};

use super::{assert_fails, on_a_set_up_host, outcome};

const RUN: &str = "docker run --runtime cryptvmm-oci";

#[test]
#[ignore = "test-full"]
fn a_compose_stack_finds_its_names_and_keeps_its_data_as_ciphertext() {
    on_a_set_up_host(|| {
        let docker = Docker::start();
        docker.prepare_stack();
        let ask = |query: &str| {
            sh(&format!(
                "docker exec shop_db_1 psql -Ath db -c \"{query}\""
            ))
        };
        sh(&format!("{COMPOSE} up -d"));
        let page = eventually("the page", || {
            let (status, page, _) = outcome("curl -fsS http://localhost:8080/");
            (status == 0).then_some(page)
        });
        assert!(page.contains("nginx"), "{page}");
        sh("docker exec shop_web_1 nc db 5432 </dev/null");
        let status = sh("cryptvmm status");
        assert!(
            status.contains("shop_db_1") && status.contains("shop_web_1"),
            "{status}"
        );
        ask("create table kept as select md5('row') as word");
        let word = ask("select word from kept");

        sh(&format!("{COMPOSE} down; {COMPOSE} up -d"));
        assert_eq!(ask("select word from kept"), word);
        sh(&format!("{COMPOSE} down"));
        let search = format!("grep -rlF {} /var/lib/docker/volumes || true", word.trim());
        assert_eq!(sh(&search), "");
        sh("docker run --rm -v plain:/data nginx sh -c 'printf row | md5sum >/data/word'");
        assert_eq!(sh(&search), "/var/lib/docker/volumes/plain/_data/word\n");
    });
}

/// A DNS server for which every name has the address 10.1.2.3.
fn answer_every_question(server: &UdpSocket) {
    let mut question = [0; 512];
    while let Ok((len, asker)) = server.recv_from(&mut question) {
        let header = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 10, 1, 2, 3];
        let answer = [&question[..2], &header, &question[12..len], &record].concat();
        server.send_to(&answer, asker).unwrap();
    }
}

#[test]
#[ignore = "test-full"]
fn dockers_everyday_commands_work_and_its_resolver_reaches_other_servers() {
    on_a_set_up_host(|| {
        let docker = Docker::start();
        docker.import("busybox", ":", &[]);
        sh("docker network create --subnet 10.77.0.0/24 own");
        let server = UdpSocket::bind("10.77.0.1:53").unwrap();
        std::thread::spawn(move || answer_every_question(&server));
        let flags = "-d --name box --network own --dns 10.77.0.1 --init";
        sh(&format!("{RUN} {flags} busybox sleep 9999"));
        let inside = |script: &str| sh(&format!("docker exec box sh -ec '{script}'"));
        // Through the resolver, and then past it.
        for question in ["far.test", "far.test 10.77.0.1"] {
            let answer = inside(&format!("nslookup -type=a {question}"));
            assert!(answer.contains("10.1.2.3"), "{answer}");
        }
        let over_tcp = r#"printf "\0\25aa\1\0\0\1\0\0\0\0\0\0\3box\0\0\1\0\1" | nc 127.0.0.11 53 | od -An -tu1"#;
        let answer = Vec::from_iter(inside(over_tcp).split_whitespace().map(String::from));
        assert!(answer.join(" ").ends_with("10 77 0 2"), "{answer:?}");

        inside("echo kept >/made");
        sh("docker pause box; docker unpause box; docker restart -t 600 box");
        assert_eq!(sh("cryptvmm files export box /made | tar -xO"), "kept\n");
        sh("cryptvmm lock");
        assert_fails(&format!("{RUN} --rm busybox true"), "cryptvmm unlock");
        sh("cryptvmm unlock --identity /run/key; docker stop -t 600 box");
        let end = |name| {
            sh(&format!(
                "docker inspect -f '{{{{.State.ExitCode}}}} {{{{.State.OOMKilled}}}}' {name}"
            ))
        };
        assert_eq!(end("box"), "143 false\n");

        let greedy = "-m 60m --network none busybox dd if=/dev/zero of=/dev/null bs=200M count=1";
        assert_eq!(outcome(&format!("{RUN} --name greedy {greedy}")).0, 137);
        assert_eq!(end("greedy"), "137 true\n");
        assert_eq!(
            sh(&format!("echo typed | {RUN} -i --rm busybox cat")),
            "typed\n"
        );
        sh("docker rm box greedy");
    });
}
