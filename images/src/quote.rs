//! Keeps a word one word, in the scripts that we write.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// Quotes any bytes as one word for a POSIX shell.
pub fn shell_quote(word: impl AsRef<OsStr>) -> Vec<u8> {
    let parts: Vec<_> = word.as_ref().as_bytes().split(|&b| b == b'\'').collect();
    [b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_any_quoted_word() {
        let mut rng = fastrand::Rng::with_seed(8);
        let alphabet = b"a'\"\\$` \n*;#\xff";
        for len in 0..60 {
            let word: Vec<u8> = (0..len).map(|_| *rng.choice(alphabet).unwrap()).collect();
            let script = [b"printf %s ", &shell_quote(OsStr::from_bytes(&word))[..]].concat();
            let mut shell = std::process::Command::new("sh");
            shell.arg("-c").arg(OsStr::from_bytes(&script));
            assert_eq!(shell.output().unwrap().stdout, word);
        }
    }
}
