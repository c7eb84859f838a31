//! A message is JSON behind its length.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// More than the arguments and environment that Linux lets a program have by default.
const LONGEST: usize = 8 << 20;

fn too_long() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a message is over 8 MiB")
}

/// Writes one message.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let len = u32::try_from(body.len()).ok();
    let len = len.filter(|_| body.len() <= LONGEST).ok_or_else(too_long)?;
    to.write_all(&[&len.to_le_bytes(), &body[..]].concat())
}

/// Reads one message, and nothing after it. An error quotes none of it.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > LONGEST {
        return Err(too_long());
    }
    let mut body = vec![0; len];
    from.read_exact(&mut body)?;
    let malformed = |_| io::Error::new(ErrorKind::InvalidData, "a message is malformed");
    serde_json::from_slice(&body).map_err(malformed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Answer, Listed};

    #[test]
    fn a_message_comes_back_and_a_damaged_one_is_never_quoted() {
        let mut rng = fastrand::Rng::with_seed(17);
        let (message, mut whole) = (
            Answer::<u8>::Err(crate::Reason::new("secret\n\"é")),
            Vec::new(),
        );
        send(&mut whole, &message).unwrap();
        let mut followed = &[&whole[..], b"rest"].concat()[..];
        assert_eq!(receive::<Answer<u8>>(&mut followed).unwrap(), message);
        assert_eq!(followed, b"rest");
        for _ in 0..2000 {
            let mut damaged = whole[..rng.usize(1..=whole.len())].to_vec();
            let at = rng.usize(..damaged.len());
            damaged[at] = rng.u8(..);
            let error = receive::<Vec<Listed>>(&damaged[..]).unwrap_err();
            assert!(!error.to_string().contains("secret"));
        }
    }

    #[test]
    fn a_long_message_is_refused_by_its_length_alone() {
        let error = receive::<String>(&[0xff; 4][..]).unwrap_err();
        assert!(error.to_string().contains("8 MiB"));
        assert!(send(io::sink(), &"x".repeat(LONGEST)).is_err());
    }
}
