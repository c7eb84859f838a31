//! A private key before it enters a signer: read from any of the usual forms, or generated.

pub(crate) mod certificates;
mod der;
pub(crate) mod openssh;

use std::io;

use memchr::memmem;
use ring::digest::{SHA256, digest};

use crate::Error;
use crate::sys::{Pkcs12, Pkey, Unprotected};
use crate::wire::{Certificate, Entry, Hash, KeyKind, PublicKey, Scheme};
use certificates::Certificates;

const DAMAGED: &str = "a private key that is damaged or cut short";
const UTF16: &str = "text in UTF-16. Save it as UTF-8";

/// A key of a kind that the signer takes, on the ordinary heap. Use it only on scrubbed stack, in a
/// program whose allocator wipes what is freed.
pub struct PrivateKey {
    key: Pkey,
    /// With no label.
    public: PublicKey,
    limit: Limit,
    certificates: Vec<Certificate>,
}

/// What [`PrivateKey::generate`] can make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum KeyType {
    Rsa2048,
    Rsa3072,
    Rsa4096,
    P256,
    P384,
    Ed25519,
}

/// What a key's own parameters allow it to sign with (RFC 4055, 1.2 and 3.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    None,
    Pss,
    /// These two hashes, and at least so much salt.
    PssWith(Hash, Hash, u16),
}

impl PrivateKey {
    /// Reads PEM or DER with PKCS#1, SEC1 or PKCS#8 inside, PKCS#12, or OpenSSH's format. If it is
    /// encrypted, it calls `passphrase`. It keeps the key's certificate and chain, if the file has them.
    pub fn parse(file: &[u8], passphrase: &dyn Fn() -> io::Result<String>) -> Result<Self, Error> {
        if let Some((der, said)) = openssh::read(file, passphrase)? {
            let key = Self::new(Pkey::read(&der, passphrase)?.ok_or(Error::Damaged)?)?;
            let is_the_same = openssh::public(&key.public) == Some(said);
            return is_the_same.then_some(key).ok_or(Error::Damaged);
        }
        let (key, certificates) = match Pkcs12::read(file, passphrase)? {
            Some(Pkcs12 { key, certificates }) => {
                let pem = key.ok_or(Error::NotAKey("PKCS#12 with no private key"))?;
                let certificates = Certificates::from_der(certificates.into_iter().map(Some));
                (Pkey::read(&pem, passphrase)?, certificates)
            }
            None => (Pkey::read(file, passphrase)?, Certificates::in_pem(file)),
        };
        let mut key = Self::new(key.ok_or_else(|| Error::NotAKey(what_else(file)))?)?;
        let outcome = certificates.and_then(|all| match all.is_empty() {
            true => Ok(()),
            false => key.set_certificates(&all),
        });
        if let Err(error) = outcome {
            tracing::warn!("the certificates beside the key are left out: {error}");
        }
        Ok(key)
    }

    /// A new key.
    pub fn generate(kind: KeyType) -> Result<Self, Error> {
        let rsa = |bits| (c"RSA", Some([c"rsa_keygen_bits", bits]));
        let ec = |curve| (c"EC", Some([c"ec_paramgen_curve", curve]));
        let (algorithm, option) = match kind {
            KeyType::Rsa2048 => rsa(c"2048"),
            KeyType::Rsa3072 => rsa(c"3072"),
            KeyType::Rsa4096 => rsa(c"4096"),
            KeyType::P256 => ec(c"P-256"),
            KeyType::P384 => ec(c"P-384"),
            KeyType::Ed25519 => (c"ED25519", None),
        };
        Self::new(Pkey::generate(algorithm, option)?)
    }

    fn new(key: Pkey) -> Result<Self, Error> {
        let (value, exponent) = public_numbers(&key)?;
        Ok(Self {
            public: PublicKey {
                label: String::new(),
                id: digest(&SHA256, &value).as_ref()[..20].into(),
                value,
                exponent,
            },
            limit: Limit::of(&key)?,
            key,
            certificates: Vec::new(),
        })
    }

    /// Checks that its numbers fit together. For RSA that can take a second.
    pub fn check(&self) -> Result<(), Error> {
        self.key.is_consistent().then_some(()).ok_or(Error::Damaged)
    }

    /// The key as unencrypted PKCS#8, in PEM.
    pub fn to_pem(&self) -> Result<Vec<u8>, Error> {
        self.key.to_pem().ok_or(Error::Damaged)
    }

    /// Its public half.
    pub fn public(&self, label: &str) -> Result<PublicKey, Error> {
        Ok(PublicKey {
            label: label.into(),
            ..self.public.clone()
        })
    }

    /// The same in PEM, as `openssl pkey -pubout` prints it.
    pub fn public_pem(&self) -> Result<String, Error> {
        let key_info = self.key.key_info().ok_or(Error::Damaged)?;
        Ok(to_pem("PUBLIC KEY", &key_info))
    }

    /// The same as a line of `authorized_keys`, without its end.
    pub fn public_ssh(&self, comment: &str) -> Result<String, Error> {
        if self.limit != Limit::None {
            return Err(Error::NotForSsh);
        }
        let key = openssh::public(&self.public).ok_or(Error::Damaged)?;
        let line = ssh_key::PublicKey::new(key, control::text::OneLine(comment).to_string());
        line.to_openssh().map_err(|_| Error::Damaged)
    }

    /// Its certificate and then each issuer's, or none.
    pub fn certificates(&self) -> &[Certificate] {
        &self.certificates
    }

    /// Takes its certificate and chain from `all`, in place of any that it has.
    pub fn set_certificates(&mut self, all: &Certificates) -> Result<(), Error> {
        self.certificates = all.chain_of(&self.public)?;
        Ok(())
    }

    pub(crate) fn entry(&self, label: &str) -> Result<Entry, Error> {
        Ok(Entry {
            key: self.public(label)?,
            key_info: self.key.key_info().ok_or(Error::Damaged)?,
            is_retired: false,
            is_pss_only: self.limit != Limit::None,
            certificates: self.certificates.clone(),
        })
    }

    pub(crate) fn limit(&self) -> Limit {
        self.limit
    }

    /// A copy that signs on the ordinary heap.
    pub fn unprotected(&self) -> Result<Unprotected, Error> {
        let public = self.public("")?;
        match public.kind() {
            KeyKind::Ed25519 => Unprotected::new(public, &self.to_pem()?),
            _ => Unprotected::new(public, &self.stored_form()?),
        }
    }

    /// The key as a signer stores it: PKCS#1 or SEC1 in DER, or Ed25519's seed.
    pub(crate) fn stored_form(&self) -> Result<Vec<u8>, Error> {
        let form = match (self.public.kind(), self.limit) {
            (KeyKind::Ed25519, _) => self.key.bytes(c"priv"),
            (_, Limit::None) => self.key.to_der(),
            _ => self.as_plain_rsa(),
        };
        form.ok_or(Error::Damaged)
    }

    /// OpenSSL writes an RSA-PSS key only as PKCS#8.
    fn as_plain_rsa(&self) -> Option<Vec<u8>> {
        let names = [
            c"n",
            c"e",
            c"d",
            c"rsa-factor1",
            c"rsa-factor2",
            c"rsa-exponent1",
            c"rsa-exponent2",
            c"rsa-coefficient1",
        ];
        let numbers = names.iter().map(|name| self.key.number(name, 512));
        let numbers: Vec<_> = numbers.collect::<Option<_>>()?;
        der::rsa(std::array::from_fn(|index| &numbers[index][..])).ok()
    }
}

impl Limit {
    fn of(key: &Pkey) -> Result<Self, Error> {
        if key.algorithm() != "RSA-PSS" {
            return Ok(Self::None);
        }
        let Some(salt) = key.integer(c"saltlen") else {
            return Ok(Self::Pss);
        };
        let hash = |parameter| match key.text(parameter).as_deref().unwrap_or("SHA1") {
            "SHA2-256" => Ok(Hash::Sha256),
            "SHA2-384" => Ok(Hash::Sha384),
            "SHA2-512" => Ok(Hash::Sha512),
            other => Err(Error::UnsupportedHash(other.into())),
        };
        let salt = salt.try_into().map_err(|_| Error::Damaged)?;
        Ok(Self::PssWith(hash(c"digest")?, hash(c"mgf1-digest")?, salt))
    }

    pub(crate) fn allows(self, scheme: Scheme) -> bool {
        match (self, scheme) {
            (Self::None, _) | (Self::Pss, Scheme::Pss { .. }) => true,
            (Self::PssWith(own, own_mask, least), Scheme::Pss { hash, mask, salt }) => {
                (hash, mask) == (own, own_mask) && salt >= least
            }
            _ => false,
        }
    }
}

/// The value and the exponent of a [`PublicKey`].
fn public_numbers(key: &Pkey) -> Result<(Vec<u8>, Vec<u8>), Error> {
    let trimmed = |name| {
        let bytes = key.number(name, 512)?.into_iter();
        Some(bytes.skip_while(|&byte| byte == 0).collect())
    };
    let point = |len| Some([vec![4], key.number(c"qx", len)?, key.number(c"qy", len)?].concat());
    let alone = |value| (value, Vec::new());
    let (algorithm, bits) = (key.algorithm(), key.integer(c"bits").unwrap_or(0));
    let numbers = match (&*algorithm, bits, key.text(c"group").as_deref()) {
        ("RSA" | "RSA-PSS", 2048 | 3072 | 4096, _) => trimmed(c"n").zip(trimmed(c"e")),
        ("EC", _, Some("prime256v1")) => point(32).map(alone),
        ("EC", _, Some("secp384r1")) => point(48).map(alone),
        ("ED25519", ..) => key.bytes(c"pub").map(alone),
        (_, _, None) => return Err(Error::Unsupported(format!("{algorithm} of {bits} bits"))),
        (_, _, Some(curve)) => return Err(Error::Unsupported(format!("{algorithm} on {curve}"))),
    };
    numbers.ok_or(Error::Damaged)
}

/// The contents of each PEM block with this `label`; `None` for one that is damaged.
fn pem_blocks<'f>(file: &'f [u8], label: &str) -> impl Iterator<Item = Option<Vec<u8>>> + use<'f> {
    let begin = format!("-----BEGIN {label}-----");
    let starts: Vec<_> = memmem::find_iter(file, &begin)
        .chain([file.len()])
        .collect();
    (1..starts.len()).map(move |index| {
        // Without blank lines, which would end a header.
        let lines = file[starts[index - 1]..starts[index]].split(|&byte| byte == b'\n');
        let lines: Vec<_> = lines.filter(|line| !line.trim_ascii().is_empty()).collect();
        pem::parse(lines.join(&b'\n'))
            .ok()
            .map(pem::Pem::into_contents)
    })
}

fn to_pem(label: &str, der: &[u8]) -> String {
    let for_unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), for_unix)
}

fn is_utf16(file: &[u8]) -> bool {
    matches!(file, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..])
}

fn what_else(file: &[u8]) -> &'static str {
    const PUBLIC: &str = "a public key, and no private one";
    let text = String::from_utf8_lossy(file);
    let kinds = [
        ("PRIVATE KEY-----", DAMAGED),
        ("PUBLIC KEY", PUBLIC),
        ("CERTIFICATE", "a certificate, with no private key"),
        (
            "AGE ENCRYPTED FILE",
            "a key file already, or some other age file",
        ),
        (
            "PuTTY-User-Key-File",
            "in PuTTY's format. Convert it: puttygen FILE -O private-openssh -o COPY",
        ),
    ];
    match kinds.iter().find(|(marker, _)| text.contains(marker)) {
        Some((_, kind)) => kind,
        None if file.is_empty() => "empty",
        None if is_utf16(file) => UTF16,
        None if ssh_key::PublicKey::from_openssh(text.trim()).is_ok() => PUBLIC,
        None => "not a private key in PEM, DER, PKCS#12 or OpenSSH's format",
    }
}
