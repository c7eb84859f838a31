//! Keys that come and go while the signer signs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use integration::signer::{P256, P384, RSA};
use memory_backend::{Protection, host};
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, ED25519, UnparsedPublicKey,
    VerificationAlgorithm,
};
use signer::wire::{DigestRequest, Hash, KeyKind, PublicKey, Refusal, Request, Scheme};
use signer::{KeyType, PrivateKey, Signer};

use crate::support::{assert_fails, folder, new_key, parse, serve};

/// Has `key`, which is not RSA, sign, and verifies that.
fn sign(signer: &Signer, key: &PublicKey) -> Result<(), Refusal> {
    let (id, data) = (&key.id[..], &b"data"[..]);
    let ecdsa = |hash| {
        Request::Digest(DigestRequest {
            id,
            scheme: Scheme::Ecdsa,
            hash_first: Some(hash),
            data,
        })
    };
    let (request, algorithm): (_, &'static dyn VerificationAlgorithm) = match key.kind() {
        KeyKind::P256 => (ecdsa(Hash::Sha256), &ECDSA_P256_SHA256_FIXED),
        KeyKind::P384 => (ecdsa(Hash::Sha384), &ECDSA_P384_SHA384_FIXED),
        _ => (Request::Ed25519 { id, message: data }, &ED25519),
    };
    let signature = signer.sign(&request)?;
    UnparsedPublicKey::new(algorithm, &key.value)
        .verify(data, &signature)
        .unwrap();
    Ok(())
}

/// With more keys than a workspace has images, and each place used again and again.
#[test]
fn any_sequence_of_changes_leaves_the_keys_that_a_model_has() {
    const KEYS: usize = 32;
    let kinds = [
        KeyType::P256,
        KeyType::P256,
        KeyType::P384,
        KeyType::Ed25519,
    ];
    let pems = Vec::from_iter((0..KEYS).map(|index| {
        PrivateKey::generate(kinds[index % 4])
            .unwrap()
            .to_pem()
            .unwrap()
    }));
    let open = |index: usize| PrivateKey::parse(&pems[index], &|| unreachable!()).unwrap();
    let public = Vec::from_iter((0..KEYS).map(|index| open(index).public("").unwrap()));
    let signer = Signer::new(&[], Protection::default()).unwrap();
    // Each key's label, and whether it is retired.
    let mut model = BTreeMap::<usize, (String, bool)>::new();
    let (mut rng, mut most) = (fastrand::Rng::with_seed(19), 0);
    for _ in 0..150 {
        let (index, label) = (rng.usize(..KEYS), format!("key {}", rng.u8(..6)));
        let current = (label.clone(), false);
        let holder = model
            .iter()
            .find(|(_, key)| **key == current)
            .map(|(&index, _)| index);
        let is_free = model.get(&index).is_none_or(|key| key.1) || holder == Some(index);
        let (has_changed, label_suits) = match rng.u8(..10) {
            0..3 => (signer.add(&label, open(index)).is_ok(), holder.is_none()),
            3..9 => (
                signer.replace(&label, open(index)).is_ok(),
                holder.is_some(),
            ),
            _ => {
                let only_retired = rng.bool();
                let before = model.len();
                model.retain(|_, key| key.0 != label || (only_retired && !key.1));
                let removed = before - model.len();
                assert_eq!(
                    signer.remove(&label, only_retired).ok(),
                    Some(removed).filter(|&count| count > 0)
                );
                (false, false)
            }
        };
        assert_eq!(has_changed, label_suits && is_free);
        if has_changed {
            model.extend(holder.map(|old| (old, (label, true))));
            model.insert(index, current);
        }
        let id = |index: &usize| public[*index].id.clone();
        let expected =
            BTreeMap::from_iter(model.iter().map(|(index, key)| (id(index), key.clone())));
        let entries = signer.entries().into_iter();
        assert_eq!(
            BTreeMap::from_iter(entries.map(|e| (e.key.id, (e.key.label, e.is_retired)))),
            expected
        );
        assert_eq!(
            signer.keys().len(),
            model.values().filter(|key| !key.1).count()
        );
        for index in [(); 4].map(|()| rng.usize(..KEYS)) {
            let expected = model.get(&index).map(drop).ok_or(Refusal::NoSuchKey);
            assert_eq!(sign(&signer, &public[index]), expected);
        }
        most = most.max(model.len());
    }
    assert!(most > 16);
    model
        .values()
        .for_each(|key| drop(signer.remove(&key.0, false)));
    assert_eq!(
        signer.memory().stats().crypt,
        0,
        "nothing is left of a removed key"
    );
}

#[test]
fn no_signature_is_dropped_while_keys_come_and_go() {
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &[("web", P256), ("other", P384)]);
    keyring.make_key("rsa", RSA);
    keyring
        .sh("openssl pkcs12 -export -nocerts -inkey rsa.pem -passout pass: -legacy -out rsa.p12");
    let is_done = AtomicBool::new(false);
    let keys = signer.keys();
    std::thread::scope(|scope| {
        for key in keys.iter().chain(&keys) {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    sign(&signer, key).unwrap();
                }
            });
        }
        let changes = scope.spawn(|| {
            for _ in 0..5 {
                signer
                    .replace("web", PrivateKey::generate(KeyType::P256).unwrap())
                    .unwrap();
                signer
                    .add("rsa", parse(&keyring, "cat rsa.p12").unwrap())
                    .unwrap();
                assert_eq!(signer.remove("rsa", false).unwrap(), 1);
            }
        });
        let outcome = changes.join();
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });
    assert!(signer.status().iter().all(|key| key.refusals == 0));
}

#[test]
fn a_full_signer_says_so() {
    let (keyring, _folder) = folder();
    let signer = serve(&keyring, &[]);
    let room = if host::can_lock_any_size() { 256 } else { 32 };
    for index in 0..room {
        signer
            .add(
                &index.to_string(),
                PrivateKey::generate(KeyType::Ed25519).unwrap(),
            )
            .unwrap();
    }
    let before = signer.entries();
    assert_fails(
        signer.replace("7", new_key(&keyring, "more", P256)),
        &format!("room for only {room}"),
    );
    assert!(signer.entries() == before);
    for key in signer.keys() {
        sign(&signer, &key).unwrap();
    }
}
