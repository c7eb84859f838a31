//! The host's identity through damage, kills and changes of its operators.

use std::fs;

use super::*;
use crate::operators::{Operators, draft};

struct Operator {
    identity: Identity,
    recipient: String,
}

fn operator(is_classic: bool) -> Operator {
    let beside = Vec::from_iter(is_classic.then(|| "classic".to_owned()));
    let (text, recipient) = Identity::generate_file_beside(&beside);
    let identity = identity_in(&text);
    Operator {
        identity,
        recipient,
    }
}

fn identity_in(text: &str) -> Identity {
    Identity::parse(text.as_bytes(), || unreachable!()).unwrap()
}

fn only(operator: &Operator) -> Operators {
    Operators::Recipients(vec![operator.recipient.clone()])
}

fn wrapped_to(recipient: &str) -> String {
    Recipients::parse(&[recipient.into()])
        .unwrap()
        .wrap(&[0xAB; 32])
        .unwrap()
}

fn ask(files: &Files, identity: Option<&Identity>, locks: Vec<Lock>) -> Result<Answer, Error> {
    let (own, recipient) = Identity::generate();
    let (copies, recipients, wants_storage) = (files.read(), files.read_recipients(), true);
    let challenge = Challenge {
        copies,
        recipients,
        wants_storage,
        locks,
        recipient,
    };
    let answer = challenge.answer(identity, || Ok("open sesame".into()))?;
    assert!(!answer.contains("AGE-SECRET"));
    Ok(serde_json::from_slice(&own.open(&answer).unwrap()).unwrap())
}

/// As an unlock does. Returns the keys for storage.
fn unlock(files: &Files, operator: &Operator) -> Option<Identity> {
    let storage = ask(files, Some(&operator.identity), Vec::new())
        .ok()?
        .storage
        .ok()?;
    repair(files, &files.read(), &storage);
    Some(identity_in(&storage.identities))
}

/// Returns the identity, and the token of a disk that is made for it.
fn set_up(files: &Files, operators: Operators) -> (HostIdentity, String) {
    let (identity, drafts) = draft(files, operators, "").unwrap();
    drafts.publish().unwrap();
    let token = wrapped_to(&identity.recipients.for_storage);
    (identity, token)
}

#[test]
fn any_damage_that_spares_one_copy_is_repaired_by_an_unlock() {
    let mut rng = fastrand::Rng::with_seed(27);
    for round in 0..60 {
        let (folder, operator) = (tempfile::tempdir().unwrap(), operator(round % 2 == 0));
        let files = Files::under(folder.path());
        let (_, token) = set_up(&files, only(&operator));
        let whole = files.paths().map(|path| fs::read(path).unwrap());
        for place in [rng.usize(..2), 2] {
            let (path, mut bytes) = (files.paths()[place], whole[place].clone());
            // The last lines of an armoured file and of JSON have bytes that do not matter.
            let at = rng.usize(40..bytes.len() - 50);
            match rng.u8(..4) {
                0 => bytes.truncate(at),
                1 => bytes[at] ^= 0x40,
                2 => bytes.fill(0),
                _ => bytes.clear(),
            }
            fs::write(path, &bytes).unwrap();
            if bytes.is_empty() && rng.bool() {
                fs::remove_file(path).unwrap();
            }
        }
        assert!(unlock(&files, &operator).unwrap().unwrap(&token).is_ok());
        assert_eq!(files.paths().map(|path| fs::read(path).unwrap()), whole);
    }
}

#[test]
fn with_both_copies_damaged_the_error_names_the_backup() {
    let (folder, operator) = (tempfile::tempdir().unwrap(), operator(true));
    let files = Files::under(folder.path());
    set_up(&files, only(&operator));
    files.paths()[..2]
        .iter()
        .for_each(|path| fs::write(path, "noise").unwrap());
    let error = ask(&files, Some(&operator.identity), Vec::new())
        .err()
        .unwrap();
    assert!(error.to_string().contains("from its backup"), "{error}");
}

#[test]
fn a_change_that_is_killed_after_any_file_loses_no_key() {
    for written in 0..=4 {
        let (folder, [old, new]) = (tempfile::tempdir().unwrap(), [true, false].map(operator));
        let files = Files::under(folder.path());
        let (first, old_token) = set_up(&files, only(&old));
        let (_, drafts) = draft(&files, only(&new), &first.for_storage).unwrap();
        drafts.publish_only(written);

        // What is made after the kill, and a lock of what has run since before it.
        let token = wrapped_to(&files.read_recipients().unwrap().for_storage);
        let wrapped_key = wrapped_to(&first.recipients.for_locks);
        let lock = vec![Lock {
            wrapped_key,
            is_trusted: true,
        }];
        assert!(ask(&files, Some(&old.identity), lock).unwrap().keys[0].is_ok());
        let (works, fails) = if written == 4 {
            (&new, &old)
        } else {
            (&old, &new)
        };
        let storage = unlock(&files, works).unwrap();
        assert!(storage.unwrap(&old_token).is_ok() && storage.unwrap(&token).is_ok());
        assert!(unlock(&files, fails).is_none(), "after {written} files");
    }
}

#[test]
fn another_user_gets_no_key_of_a_disk_by_showing_it_as_a_lock() {
    let (folder, operator) = (tempfile::tempdir().unwrap(), operator(true));
    let files = Files::under(folder.path());
    set_up(&files, only(&operator));
    let shown = |is_trusted| Lock {
        wrapped_key: wrapped_to(&operator.recipient),
        is_trusted,
    };
    let keys = ask(
        &files,
        Some(&operator.identity),
        vec![shown(true), shown(false)],
    )
    .unwrap()
    .keys;
    assert_eq!(keys[0], Ok("ab".repeat(32)), "the control");
    assert!(
        keys[1]
            .as_ref()
            .unwrap_err()
            .contains("not the key of a lock")
    );
}

#[test]
fn a_passphrase_opens_it_and_the_answer_lacks_the_key_for_locks() {
    let folder = tempfile::tempdir().unwrap();
    let files = Files::under(folder.path());
    let (identity, token) = set_up(&files, Operators::Passphrase("open sesame".into()));
    let storage = identity_in(
        &ask(&files, None, Vec::new())
            .unwrap()
            .storage
            .unwrap()
            .identities,
    );
    assert!(storage.unwrap(&token).is_ok());
    assert!(
        storage
            .unwrap(&wrapped_to(&identity.recipients.for_locks))
            .is_err()
    );
    let error = ask(&files, Some(&storage), Vec::new()).err().unwrap();
    assert!(
        error.to_string().contains("Leave out --identity"),
        "{error}"
    );
}

#[test]
fn an_identity_of_version_1_still_opens() {
    let fixtures = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../integration/tests/fixtures"
    );
    let read = |name| fs::read_to_string(format!("{fixtures}/{name}")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let files = Files::under(folder.path());
    drop(files.claim().unwrap());
    fs::write(files.paths()[0], read("host-identity-v1.age")).unwrap();
    let (identity, recipient) = (identity_in(&read("identity")), String::new());
    let storage = unlock(
        &files,
        &Operator {
            identity,
            recipient,
        },
    )
    .unwrap();
    let token = wrapped_to(&files.read_recipients().unwrap().for_storage);
    assert_eq!(*storage.unwrap(&token).unwrap(), [0xAB; 32]);
}
