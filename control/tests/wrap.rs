//! The key of a lock, wrapped to the keys that Debian's `age-keygen` makes.

use std::process::Command;

use control::{Identity, Recipients, WrapError};

/// An identity file, and its recipient.
fn keygen() -> (String, String) {
    let file = String::from_utf8(Command::new("age-keygen").output().unwrap().stdout).unwrap();
    let recipient = file
        .split_whitespace()
        .find(|word| word.starts_with("age1"));
    let recipient = recipient.unwrap().to_owned();
    (file, recipient)
}

#[test]
fn an_identity_opens_its_key_whatever_an_editor_or_a_passphrase_did_to_its_file() {
    let (file, recipient) = keygen();
    let recipients = Recipients::parse(&[format!(" {recipient}\r\n")]).unwrap();
    let wrapped = recipients.wrap(&[7; 32]).unwrap();
    let mut passphrase = age::scrypt::Recipient::new("open sesame".into());
    passphrase.set_work_factor(2);
    let armoured = age::encrypt_and_armor(&passphrase, file.as_bytes()).unwrap();

    for text in [&file, &armoured] {
        let on_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for text in [text, &on_windows, text.trim_end(), &format!("{text}\n")] {
            let identity = Identity::parse(text.as_bytes(), || Ok("open sesame".into()));
            assert_eq!(*identity.unwrap().unwrap(&wrapped).unwrap(), [7; 32]);
        }
    }
    let stranger = Identity::generate().0.unwrap(&wrapped);
    assert!(matches!(stranger, Err(WrapError::WrongIdentity)));
}

/// Stored snapshots hold their key in this form.
#[test]
fn a_key_in_hexadecimal_in_an_armoured_age_file_is_unwrapped_for_ever() {
    let (file, recipient) = keygen();
    let script = "printf %s \"$0\" | age --armor --recipient \"$1\"";
    let mut age = Command::new("sh");
    age.args(["-c", script, &"a7".repeat(32), &recipient]);
    let wrapped = String::from_utf8(age.output().unwrap().stdout).unwrap();
    let identity = Identity::parse(file.as_bytes(), || unreachable!()).unwrap();
    assert_eq!(*identity.unwrap(&wrapped).unwrap(), [0xA7; 32]);
}

#[test]
fn recipients_that_cannot_share_a_key_are_refused_at_once() {
    let mixed = Recipients::parse(&[keygen().1, Identity::generate().1]);
    assert!(matches!(mixed, Err(WrapError::Encrypt(_))));
}

#[test]
fn a_file_past_the_limits_is_refused_and_one_at_them_opens() {
    let (file, recipient) = keygen();
    let identity = Identity::parse(file.as_bytes(), || unreachable!()).unwrap();
    let wrap = |count| Recipients::parse(&vec![recipient.clone(); count])?.wrap(&[7; 32]);
    assert_eq!(*identity.unwrap(&wrap(256).unwrap()).unwrap(), [7; 32]);
    assert!(matches!(wrap(257), Err(WrapError::TooManyRecipients)));

    let line = "A".repeat(64) + "\n";
    let one_long = format!("-> x\n{}\n", line.repeat(30_000));
    for stanzas in ["-> x\n\n".repeat(30_000), one_long] {
        let file = format!("age-encryption.org/v1\n{stanzas}--- {}\n", &line[..43]);
        let as_identity = Identity::parse(file.as_bytes(), || unreachable!());
        for refusal in [identity.unwrap(&file).err(), as_identity.err()] {
            assert!(matches!(refusal, Some(WrapError::TooManyRecipients)));
        }
    }
}
