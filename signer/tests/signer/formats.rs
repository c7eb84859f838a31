//! Keys and certificates, as their tools save them.

use control::Identity;
use integration::signer::{ED25519, Keyring, P256, P384, RSA};
use signer::{Certificates, KeyType, PrivateKey, key_file};

use crate::support::{assert_fails, folder, new_key, parse, read};

/// What editors and other systems do to a text file.
const SAVED_AS: [&str; 5] = [
    "cat",
    r"printf '\357\273\277'; sed 's/$/\r/'",
    "head -c -1",
    "echo; echo A title; sed 's/$/ /'; echo",
    "tr -d '\\r' | sed G",
];

fn text(keyring: &Keyring, name: &str) -> String {
    String::from_utf8(read(keyring, name)).unwrap()
}

fn certificates_in(keyring: &Keyring, script: &str) -> Result<Certificates, signer::Error> {
    keyring.sh(&format!("({script}) >certificates"));
    Certificates::parse(&read(keyring, "certificates"))
}

fn chain(key: &PrivateKey) -> Vec<Vec<u8>> {
    key.certificates()
        .iter()
        .map(|one| one.der.clone())
        .collect()
}

fn in_der(keyring: &Keyring, names: &[&str]) -> Vec<Vec<u8>> {
    let convert = |name: &&str| {
        keyring.sh(&format!(
            "openssl x509 -in {name}.crt -outform DER -out der"
        ));
        read(keyring, "der")
    };
    names.iter().map(convert).collect()
}

#[test]
fn keys_from_ssh_keygen_are_read_with_or_without_a_passphrase() {
    let (keyring, _folder) = folder();
    for kind in ["ed25519", "ecdsa -b 256", "ecdsa -b 384", "rsa -b 2048"] {
        keyring.sh(&format!(
            "rm -f id*; ssh-keygen -q -t {kind} -N '' -C me -f id"
        ));
        let plain = SAVED_AS.map(|how| format!("({how}) <id"));
        let encrypted = [
            "aes256-ctr",
            "aes256-gcm@openssh.com",
            "chacha20-poly1305@openssh.com",
        ]
        .map(|cipher| {
            format!("cp id id2; ssh-keygen -q -p -a 1 -Z {cipher} -N 'é pass' -f id2 >&2; cat id2")
        });
        for form in plain.iter().chain(&encrypted) {
            let key = parse(&keyring, form).unwrap();
            assert_eq!(
                key.public_ssh("me").unwrap() + "\n",
                text(&keyring, "id.pub")
            );
        }
        parse(&keyring, "cat id").unwrap().check().unwrap();
        let wrong = PrivateKey::parse(&read(&keyring, "id2"), &|| Ok("wrong".into()));
        assert_fails(wrong, "passphrase is wrong");
    }
}

#[test]
fn pkcs12_and_pem_bundles_give_the_key_with_its_chain_in_order() {
    let (keyring, _folder) = folder();
    for (name, options) in [("rsa", RSA), ("p384", P384), ("ed", ED25519)] {
        keyring.make_key(name, options);
        keyring.certify(name);
        let expected = in_der(&keyring, &[name, "issuer", "root"]);
        let export = format!(
            "cat root.crt issuer.crt >others; openssl pkcs12 -export -inkey {name}.pem -in {name}.crt -certfile others"
        );
        for form in [
            format!("{export} -passout 'pass:é pass'"),
            format!("{export} -passout 'pass:é pass' -legacy"),
            format!("{export} -passout 'pass:é pass' -nomac"),
            format!("{export} -passout pass:"),
            format!("{export} -passout pass: | openssl pkcs12 -passin pass: -nodes"),
            format!("openssl ecparam -name P-384; cat root.crt {name}.pem issuer.crt {name}.crt"),
        ] {
            let key = parse(&keyring, &form).expect(&form);
            assert_eq!(
                key.public_pem().unwrap(),
                text(&keyring, &format!("{name}.pub"))
            );
            assert!(chain(&key) == expected, "{form}");
        }
        assert_fails(
            parse(&keyring, &format!("{export} -passout pass:other")),
            "passphrase is wrong",
        );
    }
    let beside_anothers = parse(&keyring, "cat rsa.crt ed.pem").unwrap();
    assert!(beside_anothers.certificates().is_empty());
}

#[test]
fn a_certificate_file_gives_the_latest_certificate_or_is_refused_by_name() {
    let (keyring, _folder) = folder();
    let mut key = new_key(&keyring, "web", P256);
    keyring.certify("web");
    let expected = in_der(&keyring, &["web", "issuer"]);
    keyring.sh("openssl req -x509 -key web.pem -subj /CN=web -days 1 -out old.crt");
    let saved = SAVED_AS.map(|how| format!("({how}) <web.chain"));
    let others = ["cat old.crt web.pem web.chain old.crt".into()];
    for form in saved.iter().chain(&others) {
        let certificates = certificates_in(&keyring, form).unwrap();
        assert!(!certificates.to_pem().contains("PRIVATE"));
        key.set_certificates(&certificates).unwrap();
        assert!(chain(&key) == expected, "{form}");
    }
    let expiry =
        keyring.sh("date +%s -d \"$(openssl x509 -in web.crt -noout -enddate | cut -d= -f2)\"");
    assert_eq!(key.certificates()[0].not_after.to_string(), expiry.trim());

    for (make, named) in [
        ("true", "empty"),
        ("cat web.pem", "not a certificate"),
        ("head -c -100 web.chain", "cut short"),
        ("openssl req -new -key web.pem -subj /CN=web", "a request"),
        (
            "openssl crl2pkcs7 -nocrl -certfile web.chain",
            "pkcs7 -print_certs",
        ),
        ("iconv -t UTF-16 web.chain", "UTF-16"),
        ("cat root.crt", "another key"),
    ] {
        let outcome = certificates_in(&keyring, make).and_then(|all| key.set_certificates(&all));
        assert_fails(outcome, named);
        assert!(chain(&key) == expected);
    }
    let der = certificates_in(&keyring, "openssl x509 -in web.crt -outform DER");
    key.set_certificates(&der.unwrap()).unwrap();
    assert!(chain(&key) == expected[..1]);
}

#[test]
fn keys_that_cannot_be_used_are_named() {
    let (keyring, _folder) = folder();
    keyring.make_key("ec", P256);
    keyring.certify("ec");
    keyring.sh("ssh-keygen -q -t ed25519 -N '' -f id");
    let pss = "openssl genpkey -algorithm RSA-PSS -pkeyopt rsa_pss_keygen_md:sha1";
    for (make, named) in [
        ("cat id.pub", "a public key"),
        ("head -n 4 id", "cut short"),
        ("sed 3d id", "damaged"),
        ("iconv -t UTF-16 id", "UTF-16"),
        (
            "ssh-keygen -q -t ecdsa -b 521 -N '' -f big; cat big",
            "nistp521",
        ),
        (
            "ssh-keygen -q -p -a 1 -Z 3des-cbc -N 'é pass' -f id >&2; cat id",
            "3DES",
        ),
        (
            "openssl pkcs12 -export -nokeys -in ec.crt -passout pass:",
            "no private key",
        ),
        ("openssl genpkey -algorithm X25519", "X25519"),
        (pss, "limited to SHA1"),
    ] {
        assert_fails(parse(&keyring, make), named);
    }
}

#[test]
fn a_generated_key_is_what_was_asked_for_and_comes_back_from_its_file() {
    let (keyring, _folder) = folder();
    let (identity, recipient) = Identity::generate();
    let recipients = control::Recipients::parse(&[recipient]).unwrap();
    for (kind, described) in [
        (KeyType::Rsa2048, "2048 bit"),
        (KeyType::P256, "P-256"),
        (KeyType::P384, "P-384"),
        (KeyType::Ed25519, "ED25519"),
    ] {
        let key = PrivateKey::generate(kind).unwrap();
        assert_ne!(
            key.public("").unwrap(),
            PrivateKey::generate(kind).unwrap().public("").unwrap()
        );
        let file = key_file::encrypt(&key, &recipients).unwrap();
        let back = key_file::open(file.as_bytes(), Some(&identity), || unreachable!()).unwrap();
        std::fs::write(keyring.0.join("key"), back.to_pem().unwrap()).unwrap();
        assert!(
            keyring
                .sh("openssl pkey -in key -check -text_pub")
                .contains(described)
        );
        assert_eq!(
            keyring.sh("openssl pkey -in key -pubout"),
            key.public_pem().unwrap()
        );
    }
}

#[test]
fn no_damage_to_a_file_gives_another_key() {
    let (keyring, _folder) = folder();
    keyring.make_key("ed", ED25519);
    keyring.certify("ed");
    keyring.sh(
        "ssh-keygen -q -t ed25519 -N '' -f ed.ssh; ssh-keygen -q -t ecdsa -N '' -f ec.ssh
                openssl pkcs12 -export -inkey ed.pem -in ed.crt -iter 1 -passout pass: -out ed.p12",
    );
    let mut rng = fastrand::Rng::with_seed(19);
    let open = |file: &[u8]| PrivateKey::parse(file, &|| Ok("wrong".into()))?.public("");
    for (name, rounds) in [("ed.ssh", 200), ("ec.ssh", 200), ("ed.p12", 30)] {
        let file = read(&keyring, name);
        let (expected, mut refused) = (open(&file).unwrap(), 0);
        for _ in 0..rounds {
            let mut damaged = file.clone();
            damaged[rng.usize(..file.len())] = rng.alphanumeric() as u8;
            match open(&damaged) {
                Ok(key) => assert_eq!(key, expected),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > rounds / 2, "{name}");
    }
}
