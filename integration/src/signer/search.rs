//! The search of a dump for a private key.

use std::path::Path;
use std::process::Command;

use aho_corasick::AhoCorasick;
use ring::digest::{SHA512, digest};

use crate::stdout_of;

/// Looks for one key in dumps.
pub struct Search {
    pieces: AhoCorasick,
    /// The start of RSA's p, as `rsakeyfind` prints it.
    prime: Option<String>,
}

impl Search {
    /// For any 16 bytes, in either byte order, of the secrets of the key in `pem`: RSA's d, p, q, dp
    /// and dq; ECDSA's scalar; or Ed25519's seed, and the scalar and prefix that are hashed from it.
    pub fn new(pem: &Path) -> Self {
        let mut show = Command::new("openssl");
        let text = stdout_of(show.args(["pkey", "-text", "-noout", "-in"]).arg(pem));
        let number = |name: &str| -> Vec<u8> {
            let is_before = |line: &&str| line.trim_end_matches(':') != name;
            let lines = text.lines().skip_while(is_before).skip(1);
            let digits: String = lines.take_while(|line| line.starts_with(' ')).collect();
            let byte = |digits: &str| u8::from_str_radix(digits.trim(), 16).expect("hex");
            digits.split(':').map(byte).collect()
        };
        let trimmed = |name| Vec::from_iter(number(name).into_iter().skip_while(|&byte| byte == 0));
        let is_rsa = text.contains("prime1:");
        let secrets = if is_rsa {
            let names = [
                "prime1",
                "prime2",
                "privateExponent",
                "exponent1",
                "exponent2",
            ];
            names.map(trimmed).into()
        } else if text.starts_with("ED25519") {
            let seed = number("priv");
            vec![digest(&SHA512, &seed).as_ref().into(), seed]
        } else {
            vec![trimmed("priv")]
        };
        let least = if is_rsa { 120 } else { 28 };
        assert!(secrets.iter().all(|secret| secret.len() > least));
        let pieces = secrets.iter().flat_map(|secret| secret.windows(16));
        let both_ways =
            pieces.flat_map(|piece| [piece.to_vec(), piece.iter().rev().copied().collect()]);
        let start = secrets[0][..8].iter().map(|byte| format!("{byte:02x}"));
        Self {
            pieces: AhoCorasick::new(both_ways).expect("a search"),
            prime: is_rsa.then(|| start.collect()),
        }
    }

    /// How many pieces there are in `dump`, not counting those that overlap.
    pub fn pieces_in(&self, dump: &Path) -> usize {
        self.pieces_among(&std::fs::read(dump).expect("a dump"))
    }

    /// The same for a dump that has been read.
    pub fn pieces_among(&self, bytes: &[u8]) -> usize {
        self.pieces.find_iter(bytes).count()
    }

    /// Whether `rsakeyfind` finds the key, which must be RSA, in `dump`.
    pub fn rsakeyfind(&self, dump: &Path) -> bool {
        let prime = self.prime.as_ref().expect("an RSA key");
        let found = stdout_of(Command::new("rsakeyfind").arg(dump));
        found.replace([' ', '\n'], "").contains(prime)
    }
}
