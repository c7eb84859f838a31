//! The routes, the metrics and the log.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::SystemTime;

use control::{Client, Identity, LockSettings, Recipients, Server, Socket};
use integration::signer::{ED25519, Keyring, P256};
use serde_json::{Value, json};
use signer::wire::{self, Refusal, Request};
use signer::{Api, ApiClient, Certificates, Signer, key_file};

use crate::support::{assert_fails, folder, new_key, parse, read, serve};

struct Served {
    client: ApiClient,
    raw: Client,
    identity: Identity,
    _server: (Server, Socket),
}

fn serve_api(keyring: &Keyring, signer: &Arc<Signer>) -> Served {
    let (identity, recipient) = Identity::generate();
    let recipients = Recipients::parse(&[recipient]).unwrap();
    let settings = LockSettings {
        recipients: Some(recipients),
        ..Default::default()
    };
    let life = signer::lifecycle(signer, settings, drop);
    let path = keyring.0.join("api");
    let socket = Socket::bind(&path).unwrap();
    let server = Server::serve(&socket, Arc::new(Api::new(Arc::clone(signer), life))).unwrap();
    Served {
        client: ApiClient::new(&path),
        raw: Client::new(&path),
        identity,
        _server: (server, socket),
    }
}

impl Served {
    /// The body that would add `new.pem`.
    fn delivery(&self, keyring: &Keyring, label: &str) -> Value {
        let reply = self.raw.call("POST", "/keys/recipient", "").unwrap();
        let mut body: Value = serde_json::from_str(&reply).unwrap();
        let recipients = Recipients::parse(&[body["recipient"].as_str().unwrap().into()]);
        let key = parse(keyring, "cat new.pem").unwrap();
        body["key_file"] = json!(key_file::encrypt(&key, &recipients.unwrap()).unwrap());
        body["label"] = json!(label);
        body
    }

    fn post(&self, body: &Value) -> Result<String, control::ClientError> {
        self.raw.call("POST", "/keys", &body.to_string())
    }

    fn unlock(&self) {
        let key = self.identity.unwrap(&self.raw.wrapped_key().unwrap());
        self.raw.unlock(&key.unwrap()).unwrap();
    }
}

/// Asks over the module's socket, and returns the reply's first byte.
fn sign(keyring: &Keyring, id: &[u8]) -> u8 {
    let stream = UnixStream::connect(keyring.0.join("sock")).unwrap();
    let message = b"a secret message";
    let (kind, body) = Request::Ed25519 { id, message }.encode();
    wire::send(&stream, kind, &body).unwrap();
    wire::receive(&stream).unwrap().0
}

#[test]
fn a_change_that_is_refused_changes_nothing_and_spends_its_recipient() {
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &[("web", P256)]);
    let (api, before) = (serve_api(&keyring, &signer), signer.entries());
    keyring.make_key("new", ED25519);
    for (field, value, named) in [
        ("label", "web", "has a key \"web\" already"),
        ("label", "", "from 1 to 255 bytes"),
        ("key_file", "rubbish", "damaged"),
    ] {
        let good = api.delivery(&keyring, "new");
        let mut bad = good.clone();
        bad[field] = json!(value);
        assert_fails(api.post(&bad), named);
        assert_fails(api.post(&good), "has been used");
    }
    assert_fails(api.post(&json!({"lable": "new"})), "lable");
    assert_fails(api.raw.call("GET", "/key", ""), "no GET /key");
    let web = || parse(&keyring, "cat web.pem").unwrap();
    assert_fails(api.client.add("again", web()), "already, as \"web\"");
    assert_fails(api.client.replace("other", web()), "no key \"other\"");
    assert_fails(api.client.remove("web", true), "no retired key");
    keyring.certify("new");
    let chain = Certificates::parse(&read(&keyring, "new.chain")).unwrap();
    assert_fails(api.client.set_certificates(&chain), "none of the signer's");

    let on_its_way = api.delivery(&keyring, "new");
    api.raw.lock().unwrap();
    assert!(api.client.metrics().unwrap().contains("signer_locked 1\n"));
    assert_fails(api.post(&api.delivery(&keyring, "new")), "is locked");
    assert_fails(api.client.remove("web", false), "is locked");
    api.unlock();
    assert_fails(api.post(&on_its_way), "a lock has destroyed it");
    assert!(signer.entries() == before);

    api.post(&api.delivery(&keyring, "new")).unwrap();
    assert_eq!(api.client.set_certificates(&chain).unwrap(), "new");
    assert_eq!(api.client.status().unwrap()[1].certificates, 2);
    assert_eq!(sign(&keyring, &signer.entries()[1].key.id), 0);
}

#[test]
fn the_metrics_and_the_log_tell_of_each_request_and_not_of_its_data() {
    let (keyring, _folder) = folder();
    let (signer, label) = (serve(&keyring, &[("ec", P256)]), "a \"b\"\\\né");
    let api = serve_api(&keyring, &signer);
    let key = new_key(&keyring, "ed", ED25519);
    api.client.add(label, key).unwrap();
    signer.log_to(&keyring.0.join("log")).unwrap();
    let [ec, ed] = [0, 1].map(|index| signer.entries()[index].key.id.clone());
    let start = SystemTime::now() - std::time::Duration::from_millis(1);
    assert_eq!([&ed, &ed].map(|id| sign(&keyring, id)), [0, 0]);
    keyring.sh("mv log log.1");
    assert_eq!(sign(&keyring, &ec), Refusal::WrongKind as u8);
    assert_eq!(sign(&keyring, b"no ID"), Refusal::NoSuchKey as u8);

    let [ec, ed] = [ec, ed].map(hex::encode);
    let line = |key: Option<&str>, id: Option<&str>, result: &str| {
        let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
        json!({
            "key": key, "id": id, "result": result, "via": "pkcs11",
            "uid": uid.as_raw(), "gid": gid.as_raw(), "pid": std::process::id(),
        })
    };
    let lines_of = |name: &str| {
        assert_eq!(keyring.sh(&format!("stat -c %a {name}")), "600\n");
        let without_the_time = |text: &str| {
            let mut line: Value = serde_json::from_str(text).unwrap();
            let time = line.as_object_mut().unwrap().remove("time").unwrap();
            let time = humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
            assert!((start..SystemTime::now()).contains(&time));
            line
        };
        let text = String::from_utf8(read(&keyring, name)).unwrap();
        Vec::from_iter(text.lines().map(without_the_time))
    };
    let signed = line(Some(label), Some(&ed), "signed");
    assert_eq!(lines_of("log.1"), [signed.clone(), signed]);
    let refused = line(Some("ec"), Some(&ec), "bad_request");
    assert_eq!(lines_of("log"), [refused, line(None, None, "no_such_key")]);

    let metrics = api.client.metrics().unwrap();
    for sample in [
        format!(r#"signatures_total{{key="a \"b\"\\\né",id="{ed}",type="ed25519"}} 2"#),
        format!(r#"signatures_total{{key="ec",id="{ec}",type="p256"}} 0"#),
        format!(r#"refusals_total{{key="ec",id="{ec}",type="p256"}} 1"#),
        "log_missed_total 0".into(),
    ] {
        let line = format!("\ncryptvmm_signer_{sample}\n");
        assert!(metrics.contains(&line), "{metrics}");
    }
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_signature_and_counts_what_it_misses() {
    const REQUESTS: u64 = 1000;
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &[("ed", ED25519)]);
    keyring.sh("mkfifo log");
    signer.log_to(&keyring.0.join("log")).unwrap();
    let (id, message) = (&signer.entries()[0].key.id, &[][..]);
    for _ in 0..REQUESTS {
        let request = Request::Ed25519 { id, message };
        signer.sign(&request).unwrap();
    }
    let missed = signer.missed_log_lines();
    let (mut reader, mut text) = (
        std::fs::File::open(keyring.0.join("log")).unwrap(),
        String::new(),
    );
    // This closes the FIFO's one writer.
    signer.log_to(&keyring.0.join("file")).unwrap();
    reader.read_to_string(&mut text).unwrap();
    assert!(missed > 0 && text.lines().count() as u64 == REQUESTS - missed);
    assert!(text.lines().all(|line| line.ends_with("\"signed\"}")));
}
