//! Puts a key's numbers into the DER that OpenSSL reads.

use der::asn1::{AnyRef, ObjectIdentifier, UintRef};
use der::{Encode, Tag, TagNumber};

pub(super) const P256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7");
pub(super) const P384: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.132.0.34");
const ED25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");

/// `RSAPrivateKey` (RFC 8017, A.1.2), from n, e, d, p, q, dp, dq and the inverse of q.
pub(super) fn rsa(numbers: [&[u8]; 8]) -> der::Result<Vec<u8>> {
    let integer = |number| UintRef::new(number)?.to_der();
    let integers: der::Result<Vec<_>> = numbers.into_iter().map(integer).collect();
    wrap(Tag::Sequence, &[0u8.to_der()?, integers?.concat()])
}

/// `ECPrivateKey` (RFC 5915), without the public point.
pub(super) fn ec(curve: ObjectIdentifier, scalar: &[u8]) -> der::Result<Vec<u8>> {
    let parameters = Tag::ContextSpecific {
        constructed: true,
        number: TagNumber(0),
    };
    let scalar = wrap(Tag::OctetString, &[scalar.into()])?;
    let curve = wrap(parameters, &[curve.to_der()?])?;
    wrap(Tag::Sequence, &[1u8.to_der()?, scalar, curve])
}

/// PKCS#8 (RFC 8410, 7).
pub(super) fn ed25519(seed: &[u8]) -> der::Result<Vec<u8>> {
    let algorithm = wrap(Tag::Sequence, &[ED25519.to_der()?])?;
    let key = wrap(Tag::OctetString, &[wrap(Tag::OctetString, &[seed.into()])?])?;
    wrap(Tag::Sequence, &[0u8.to_der()?, algorithm, key])
}

fn wrap(tag: Tag, parts: &[Vec<u8>]) -> der::Result<Vec<u8>> {
    AnyRef::new(tag, &parts.concat())?.to_der()
}
