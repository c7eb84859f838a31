//! The module, with stock `pkcs11-tool` and OpenSSL.

use std::os::unix::net::UnixStream;

use integration::signer::{KINDS, Keyring};
use signer::wire::{self, DigestRequest, Hash, Refusal, Request, Scheme};
use signer::{Certificates, Signer};

use crate::support::{TOOL, assert_fails, folder, parse, read, serve};

fn certify(keyring: &Keyring, signer: &Signer, name: &str) {
    keyring.certify(name);
    let file = [
        read(keyring, &format!("{name}.chain")),
        read(keyring, "root.crt"),
    ]
    .concat();
    let label = signer.set_certificates(&Certificates::parse(&file).unwrap());
    assert_eq!(label.unwrap(), name);
}

#[test]
fn pkcs11_tool_signs_with_the_curves_reads_certificates_and_passes_its_own_test() {
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &KINDS);
    keyring.sh("head -c 900 /dev/urandom >data; openssl dgst -sha384 -binary data >digest");
    let [rsa, _, p384, ed] = [0, 1, 2, 3].map(|index| signer.status()[index].id.clone());
    for how in ["ECDSA -i digest", "ECDSA-SHA384 -i data"] {
        keyring.sh(&format!(
            "{TOOL} --sign --id {p384} -m {how} --signature-format openssl -o signature
             openssl dgst -sha384 -verify p384.pub -signature signature data"
        ));
    }
    keyring.sh(&format!(
        "{TOOL} --sign --id {ed} -m EDDSA -i data -o signature
         openssl pkeyutl -sign -inkey ed.pem -rawin -in data | cmp - signature
         openssl req -new -engine pkcs11 -keyform engine -key pkcs11:object=p384 -subj /CN=new -out request
         openssl req -in request -verify -noout -pubkey 2>&1 | tail -n +2 | cmp - p384.pub"
    ));

    certify(&keyring, &signer, "rsa");
    keyring.sh(&format!(
        "{TOOL} --read-object --type cert --id {rsa} | openssl x509 -inform DER | cmp - rsa.crt
         {TOOL} --read-object --type cert --label 'rsa issuer 1' | openssl x509 -inform DER | cmp - issuer.crt"
    ));
    let objects = keyring.sh(&format!("{TOOL} --list-objects 2>&1"));
    assert!(
        objects.contains("EC_EDWARDS") && !objects.contains("warning"),
        "{objects}"
    );

    let before = signer.status()[0].signatures;
    let report = keyring.sh(&format!("{TOOL} --test --login --pin any 2>&1"));
    assert!(
        report.contains("No errors") && report.contains("SHA256-RSA-PKCS: OK"),
        "{report}"
    );
    assert!(signer.status()[0].signatures > before);
}

#[test]
fn an_rsa_pss_key_signs_only_as_its_parameters_allow() {
    let (keyring, _folder) = folder();
    let free = "-algorithm RSA-PSS";
    let limited = "-algorithm RSA-PSS -pkeyopt rsa_pss_keygen_md:sha384 \
                   -pkeyopt rsa_pss_keygen_mgf1_md:sha384 -pkeyopt rsa_pss_keygen_saltlen:48";
    let signer = serve(&keyring, &[("free", free), ("limited", limited)]);
    for key in signer.keys() {
        let (name, id) = (&key.label, hex::encode(&key.id));
        certify(&keyring, &signer, name);
        keyring.sh(&format!(
            "{TOOL} --sign --id {id} -m SHA384-RSA-PKCS-PSS -i root.crt -o signature
             openssl dgst -sha384 -verify {name}.pub -signature signature root.crt
             ! {TOOL} --sign --id {id} -m SHA384-RSA-PKCS -i root.crt"
        ));
        let refusal = |scheme| {
            let hash_first = Some(Hash::Sha384);
            signer
                .sign(&Request::Digest(DigestRequest {
                    id: &key.id,
                    scheme,
                    hash_first,
                    data: b"data",
                }))
                .err()
        };
        assert_eq!(refusal(Scheme::Pkcs1), Some(Refusal::WrongKind));
        for (mask, salt) in [(Hash::Sha256, 48), (Hash::Sha384, 47)] {
            let expected = (name == "limited").then_some(Refusal::WrongKind);
            assert_eq!(
                refusal(Scheme::Pss {
                    hash: Hash::Sha384,
                    mask,
                    salt
                }),
                expected
            );
        }
        let key = parse(&keyring, &format!("cat {name}.pem")).unwrap();
        key.check().unwrap();
        assert_eq!(
            key.public_pem().unwrap().into_bytes(),
            read(&keyring, &format!("{name}.pub"))
        );
        assert_fails(key.public_ssh(""), "SSH cannot use");
    }
}

/// The bytes are those that the first module sends and expects.
#[test]
fn the_first_module_is_told_only_of_keys_that_it_knows_and_signs_with_them() {
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &KINDS);
    let stream = UnixStream::connect(keyring.0.join("sock")).unwrap();
    let field = |bytes: &[u8]| [&u32::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat();
    let ask = |kind: u8, body: &[u8]| {
        std::io::Write::write_all(&mut &stream, &[vec![kind], field(body)].concat()).unwrap();
        wire::receive(&stream).unwrap()
    };
    let keys = signer.keys();
    let listed = [
        &b"rsa"[..],
        &keys[0].id,
        &keys[0].value,
        &[1, 0, 1],
        b"p256",
        &keys[1].id,
        &keys[1].value,
        &[],
    ];
    assert_eq!(ask(1, &[]), (0, listed.map(field).concat()));

    keyring.sh("printf hello | openssl dgst -sha256 -sign rsa.pem -out expected");
    let request = [vec![1, 1, 0, 0, 0, 0], field(&keys[0].id), field(b"hello")];
    assert_eq!(ask(2, &request.concat()), (0, read(&keyring, "expected")));
}
