//! Finds a key's certificate and its chain, among the certificates of a file.

use super::{is_utf16, pem_blocks, public_numbers};
use crate::Error;
use crate::sys::{X509, check_library};
use crate::wire::{Certificate, PublicKey};

/// The most bytes in one key's chain.
const LONGEST_CHAIN: usize = 32 << 10;

/// The certificates of one file, in any order.
#[derive(Default)]
pub struct Certificates(Vec<Parsed>);

struct Parsed {
    certificate: Certificate,
    /// Its key's value and exponent, if the key is of a kind that the signer takes.
    key: Option<(Vec<u8>, Vec<u8>)>,
    subject: u64,
    issuer: u64,
}

impl Certificates {
    /// Reads one certificate in DER, or any number in PEM. It passes over all else that PEM holds.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        check_library()?;
        let in_pem = Self::in_pem(file)?;
        if !in_pem.0.is_empty() {
            return Ok(in_pem);
        }
        let what = match file {
            [] => "empty",
            _ if is_utf16(file) => super::UTF16,
            _ if pem_blocks(file, "PKCS7").next().is_some() => {
                "PKCS#7. Convert it: openssl pkcs7 -print_certs -in FILE"
            }
            _ if pem_blocks(file, "CERTIFICATE REQUEST").next().is_some() => {
                "a request for a certificate, and not yet one"
            }
            _ => "not a certificate in PEM or DER",
        };
        Self::from_der([Some(file.to_vec())]).map_err(|_| Error::NotACertificate(what))
    }

    pub(super) fn in_pem(file: &[u8]) -> Result<Self, Error> {
        let labels = ["CERTIFICATE", "TRUSTED CERTIFICATE"];
        Self::from_der(labels.into_iter().flat_map(|label| pem_blocks(file, label)))
    }

    pub(super) fn from_der(all: impl IntoIterator<Item = Option<Vec<u8>>>) -> Result<Self, Error> {
        let parse = |der: Option<Vec<u8>>| {
            let x509 = X509::read(&der?)?;
            Some(Parsed {
                key: x509.key.and_then(|key| public_numbers(&key).ok()),
                certificate: x509.certificate,
                subject: x509.subject,
                issuer: x509.issuer,
            })
        };
        let parsed: Option<_> = all.into_iter().map(parse).collect();
        let damaged = Error::NotACertificate("a certificate that is damaged or cut short");
        parsed.map(Self).ok_or(damaged)
    }

    /// All of them, and nothing else that their file held.
    pub fn to_pem(&self) -> String {
        to_pem(self.0.iter().map(|parsed| &parsed.certificate))
    }

    /// Whether they are for `key`: it has one of them, and is not just an issuer of the others.
    pub(crate) fn are_for(&self, key: &PublicKey) -> bool {
        self.latest_of(key).is_some_and(|own| {
            let is_issued_by_it =
                |other: &Parsed| other.issuer == own.subject && other.key != own.key;
            !self.0.iter().any(is_issued_by_it)
        })
    }

    /// The certificate of `key` that expires last, and then each issuer's.
    pub(crate) fn chain_of(&self, key: &PublicKey) -> Result<Vec<Certificate>, Error> {
        let mut last = self.latest_of(key).ok_or(Error::OtherKeysCertificate)?;
        let (mut chain, mut len) = (Vec::new(), 0);
        loop {
            chain.push(last);
            len += last.certificate.der.len();
            if len > LONGEST_CHAIN {
                return Err(Error::ChainTooLong(LONGEST_CHAIN));
            }
            // A name comes only once, so a root ends the chain, and so does a circle.
            let is_new = |next: &&Parsed| chain.iter().all(|known| known.subject != next.subject);
            let mut issuers = self.0.iter().filter(|next| next.subject == last.issuer);
            match issuers.find(is_new) {
                Some(next) => last = next,
                None => return Ok(chain.iter().map(|one| one.certificate.clone()).collect()),
            }
        }
    }

    fn latest_of(&self, key: &PublicKey) -> Option<&Parsed> {
        let numbers = Some((key.value.clone(), key.exponent.clone()));
        let own = self.0.iter().filter(|parsed| parsed.key == numbers);
        own.max_by_key(|parsed| parsed.certificate.not_after)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(crate) fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    let block = |certificate: &Certificate| super::to_pem("CERTIFICATE", &certificate.der);
    certificates.into_iter().map(block).collect()
}
