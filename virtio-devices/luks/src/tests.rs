//! `integration` has the tests against `cryptsetup` itself.

use aes::Aes256;
use aes::cipher::KeyInit;
use serde_json::{Value, json};

use crate::fuzzing::fuzz_header;
use crate::{Error, Header, NewSlot, Origin, Xts};

const COPY: usize = 128 << 10;

/// A disk whose one slot opens with "fuzz", and its key.
fn disk() -> (Vec<u8>, Vec<u8>) {
    let (secret, wrapped) = (b"fuzz", "wrapped");
    let (mut disk, _, key) = crate::format(&[NewSlot::Token {
        secret,
        wrapped,
        recipients: &[],
    }])
    .unwrap();
    disk.resize(17 << 20, 0);
    (disk, key.to_vec())
}

fn json_of(disk: &[u8]) -> Value {
    let mut values = serde_json::Deserializer::from_slice(&disk[4096..]).into_iter();
    values.next().unwrap().unwrap()
}

fn open(disk: &Vec<u8>, passphrase: &[u8]) -> Result<Vec<u8>, Error> {
    let mut header = Header::find(disk)?.expect("it is LUKS");
    Ok(header.open(passphrase, None)?.1.to_vec())
}

#[test]
fn xts_is_what_an_independent_crate_makes_of_it() {
    let mut rng = fastrand::Rng::with_seed(16);
    for sector in [512, 1024, 2048, 4096].repeat(8) {
        let (mut key, mut plain) = ([0; 64], vec![0; sector * rng.usize(..20)]);
        rng.fill(&mut key);
        rng.fill(&mut plain);
        let first = rng.choice([0, rng.clone().u64(..), u64::MAX - 9]).unwrap();
        let [data, tweak] = [0, 32].map(|at| Aes256::new_from_slice(&key[at..][..32]).unwrap());
        let (oracle, mut expected) = (xts_mode::Xts128::new(data, tweak), plain.clone());
        for (units, bytes) in (0..).step_by(sector / 512).zip(expected.chunks_mut(sector)) {
            let tweak = xts_mode::get_tweak_default(first.wrapping_add(units).into());
            oracle.encrypt_sector(bytes, tweak);
        }
        let (xts, mut bytes) = (Xts::new(&key, sector), plain.clone());
        xts.encrypt(&mut bytes, first);
        assert!(bytes == expected);
        xts.decrypt(&mut bytes, first);
        assert!(bytes == plain);
    }
}

#[test]
fn either_copy_of_the_header_will_do_and_damage_to_both_is_named() {
    let ((mut disk, key), mut rng) = (disk(), fastrand::Rng::with_seed(17));
    assert!(matches!(open(&disk, b"other"), Err(Error::WrongPassphrase)));
    for _ in 0..20 {
        let [first, second] = [0, COPY].map(|copy| copy + rng.usize(8..COPY));
        for (at, is_left) in [
            (first, true),
            (second, false),
            (first, true),
            (second, true),
        ] {
            disk[at] ^= 1;
            match open(&disk, b"fuzz") {
                Ok(found) => assert!(is_left && found == key),
                Err(error) => assert!(!is_left && matches!(error, Error::Damaged)),
            }
        }
    }
    disk[..512].fill(0);
    assert!(matches!(Header::find(&disk), Err(Error::OnlySecondHeader)));
    for len in [0, 5, 4096, 1 << 20] {
        assert!(Header::find(&vec![7; len]).unwrap().is_none());
    }
}

#[test]
fn what_a_hostile_header_asks_for_is_refused_by_name_before_any_work() {
    let (mut disk, _) = disk();
    let (sound, salt) = (json_of(&disk), "A".repeat(32));
    let argon2 = |memory: u32, time: u32, cpus: u32| json!({"type": "argon2id", "memory": memory, "time": time, "cpus": cpus, "salt": salt});
    for (place, value, named) in [
        ("/keyslots/0/kdf", argon2(4 << 20, 1, 1), "not tried"),
        ("/keyslots/0/kdf", argon2(1024, u32::MAX, 1), "not tried"),
        ("/keyslots/0/kdf", argon2(1024, 1, u32::MAX), "impossible"),
        ("/keyslots/0/kdf/iterations", json!(u32::MAX), "not tried"),
        ("/digests/0/iterations", json!(u32::MAX), "not tried"),
        ("/keyslots/0/af/stripes", json!(1 << 30), "does not fit"),
        ("/keyslots/0/area/offset", json!("16777216"), "does not fit"),
        ("/keyslots/0/key_size", json!(48), "384 bits"),
        ("/segments/0/offset", json!("0"), "detached"),
        ("/segments/0/size", json!(u64::MAX.to_string()), "shorter"),
        ("/segments/0/sector_size", json!(0), "sector"),
        ("/segments/0/encryption", json!("\x1b[2J"), r#""\u{1b}[2J""#),
        ("/segments/0/offset", json!("17825792"), "detached"),
        (
            "/config",
            json!({"requirements": {"mandatory": ["online-reencrypt-v2"]}}),
            "re-encryption",
        ),
        (
            "/config",
            json!({"requirements": {"mandatory": ["x"]}}),
            "requirement",
        ),
    ] {
        let mut json = sound.clone();
        *json.pointer_mut(place).unwrap() = value;
        let copies = crate::create::both_copies(json.to_string().as_bytes(), COPY, None).unwrap();
        disk[..2 * COPY].copy_from_slice(&copies);
        let message = open(&disk, b"fuzz").unwrap_err().to_string();
        assert!(message.contains(named), "{place}: {message}");
    }
}

#[test]
fn no_change_to_the_json_panics_or_puts_the_data_out_of_place() {
    let ((mut disk, _), mut rng) = (disk(), fastrand::Rng::with_seed(18));
    let mut json = json_of(&disk);
    json["config"]["keyslots_size"] = "491520".into();
    json["segments"]["0"]["offset"] = "524288".into();
    disk.truncate(1 << 20);
    let mut opened = 0;
    for _ in 0..600 {
        let mut text = json.to_string().into_bytes();
        let at = rng.usize(..text.len());
        text.splice(
            at..at + rng.usize(..2),
            rng.choice(["9", "0", "", "99999999999"]).unwrap().bytes(),
        );
        opened += usize::from(fuzz_header(disk.clone(), &text));
    }
    assert!((20..500).contains(&opened), "{opened}");
}

#[test]
fn a_header_past_the_limits_is_refused() {
    let (mut disk, _) = disk();
    let sound = json_of(&disk);
    for (place, value, named) in [
        (
            "/tokens/0/type",
            json!(vec![json!({"": 0}); 400_000]),
            "JSON values",
        ),
        (
            "/tokens/0/wrapped",
            json!("A".repeat(2 << 20)),
            "age tokens",
        ),
    ] {
        let mut json = sound.clone();
        *json.pointer_mut(place).unwrap() = value;
        json["config"]["keyslots_size"] = "0".into();
        let copies =
            crate::create::both_copies(json.to_string().as_bytes(), 4 << 20, None).unwrap();
        disk[..copies.len()].copy_from_slice(&copies);
        let refusal = Header::find(&disk).and_then(|header| header.unwrap().check());
        assert!(matches!(refusal, Err(Error::OverLimit(limit)) if limit.contains(named)));
    }
}

#[test]
fn a_disk_is_known_as_ours_by_any_part_that_is_left() {
    let ((sound, _), mut rng) = (disk(), fastrand::Rng::with_seed(19));
    let mark = crate::origin::MARK_AT;
    let parts = [
        0..4096,
        4096..COPY,
        COPY..COPY + 4096,
        COPY + 4096..2 * COPY,
        mark..mark + 512,
    ];
    let mut disk = sound.clone();
    for left in 0..32 {
        for (index, part) in parts.iter().cloned().enumerate() {
            match left >> index & 1 {
                1 => disk[part.clone()].copy_from_slice(&sound[part]),
                _ => rng.fill(&mut disk[part]),
            }
        }
        let origin = Origin::of(&disk).unwrap();
        assert_eq!(origin, (left != 0).then_some(Origin::Ours), "{left:b}");
    }
}

#[test]
fn a_disk_of_the_first_release_with_no_token_is_ours_and_a_luks_partition_is_nobodys() {
    let (mut disk, _) = disk();
    let mut json = json_of(&disk);
    json["tokens"] = json!({});
    let copies = crate::create::both_copies(json.to_string().as_bytes(), COPY, None).unwrap();
    disk[..2 * COPY].copy_from_slice(&copies);
    for at in [208, COPY + 208, crate::origin::MARK_AT] {
        disk[at..][..48].fill(0);
    }
    assert_eq!(Origin::of(&disk).unwrap(), Some(Origin::Ours));
    let partitioned = [vec![0; 1 << 20], disk].concat();
    assert_eq!(Origin::of(&partitioned).unwrap(), None);
}

#[test]
fn a_disk_opens_wherever_the_adding_of_a_slot_stops() {
    let ((mut disk, key), slot) = (
        disk(),
        NewSlot::Token {
            secret: b"added",
            wrapped: "other",
            recipients: &[],
        },
    );
    // The second time, the copy that is read is the only whole one.
    for is_damaged in [false, true] {
        disk[9000] ^= u8::from(is_damaged);
        let writes = Header::find(&disk)
            .unwrap()
            .unwrap()
            .with_slot(&key, &slot)
            .unwrap();
        for (offset, bytes) in writes {
            for len in [4096, bytes.len()] {
                disk[usize::try_from(offset).unwrap()..][..len].copy_from_slice(&bytes[..len]);
                assert_eq!(open(&disk, b"fuzz").unwrap(), key);
            }
        }
        let header = Header::find(&disk).unwrap().unwrap();
        assert!(!header.needs_repair && header.tokens().len() == 2 + usize::from(is_damaged));
        assert_eq!(open(&disk, b"added").unwrap(), key);
    }
}

fn header(disk: &Vec<u8>) -> Header<'_> {
    Header::find(disk).unwrap().unwrap()
}

#[test]
fn a_slot_counts_as_a_way_in_exactly_while_it_opens_wherever_its_removal_stops() {
    let (secret, wrapped, recipients) = (b"added", "other", &["a".to_owned()][..]);
    let (mut disk, key) = disk();
    let added = header(&disk).with_slot(
        &key,
        &NewSlot::Token {
            secret,
            wrapped,
            recipients,
        },
    );
    for (offset, bytes) in added.unwrap() {
        disk[usize::try_from(offset).unwrap()..][..bytes.len()].copy_from_slice(&bytes);
    }
    for (offset, bytes) in header(&disk).without_slots(&[0]).unwrap() {
        for len in [512, bytes.len()] {
            disk[usize::try_from(offset).unwrap()..][..len].copy_from_slice(&bytes[..len]);
            let slots = header(&disk).slots().unwrap().into_iter();
            assert!(
                slots
                    .filter(|it| it.is_a_way_in)
                    .map(|it| it.number)
                    .eq([1])
            );
            assert!(open(&disk, b"fuzz").is_err() && open(&disk, secret).unwrap() == key);
        }
    }
    let [mut token] = header(&disk).tokens().try_into().ok().unwrap();
    assert!(token.is_vouched_for(&key) && !token.is_vouched_for(&[0; 64]));
    token.recipients.push("b".into());
    assert!(!token.is_vouched_for(&key));
}

#[test]
fn a_handover_keeps_the_plaintext_and_the_holes() {
    let mut rng = fastrand::Rng::with_seed(20);
    for sector in [512, 4096].repeat(20) {
        let (old, new) = (Xts::new(&[1; 32], sector), Xts::new(&[2; 64], sector));
        let mut plain = vec![0; sector * rng.usize(..30)];
        let (mut bytes, first) = (plain.clone(), rng.u64(..1 << 40));
        for at in (0..plain.len()).step_by(sector).filter(|_| rng.bool()) {
            plain[at..][..sector].fill(7);
            bytes[at..][..sector].fill(7);
            old.encrypt(&mut bytes[at..][..sector], first + at as u64 / 512);
        }
        old.hand_over(&new, &mut bytes, first);
        new.decrypt_written(&mut bytes, first);
        assert!(bytes == plain);
    }
}
