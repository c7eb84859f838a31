//! Wraps the key of a lock to age recipients, and unwraps it with an identity. The signer's key
//! files are made and opened in the same way.
//!
//! What is wrapped is the key in hexadecimal, so `age --decrypt` prints what `Unlock` takes. A lock's
//! key is in capitals and any other is not. So whoever shows a disk's key as that of a lock does not
//! get it unwrapped.

use std::io::{self, BufRead, Read, Write};

use age::armor::{ArmoredReader, ArmoredWriter, Format};
use age::secrecy::{ExposeSecret, SecretString};
use age::{DecryptError, Decryptor, Encryptor, IdentityFile, ssh};
use memory_backend::{Secret, scrubbed_deeply};
use ring::hkdf::{HKDF_SHA256, Salt};
use zeroize::Zeroizing;

use crate::recipient::{self, RecipientError, Terminal};
use crate::text::OneLine;

const KEY_BYTES: usize = 32;
/// The logarithm of scrypt's cost: what `age -p` uses, and the most that is accepted.
const WORK: u8 = 18;
const MOST_WORK: u8 = 22;
/// age parses a header again for each of its lines, and tries each recipient. These bound that work.
const MOST_RECIPIENTS: usize = 256;
const MOST_HEADER_BYTES: u64 = 512 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a key cannot be wrapped or unwrapped. None quotes its input, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum WrapError {
    /// A text is no recipient.
    #[error(transparent)]
    Recipient(#[from] RecipientError),
    /// An identity's plugin is missing, or has failed.
    #[error("its plugin has failed: {0}")]
    Plugin(String),
    /// The recipients do not go together.
    #[error("cannot encrypt to these recipients: {0}")]
    Encrypt(String),
    /// The header is, or would be, past the limits.
    #[error(
        "an age file may have at most {MOST_RECIPIENTS} recipients, in a header of {} KiB",
        MOST_HEADER_BYTES >> 10
    )]
    TooManyRecipients,
    /// The file has no identity.
    #[error(
        "it is not an age identity: it needs a line that starts with AGE-SECRET-KEY- or AGE-PLUGIN-, or \
         must be a private SSH key of the kind ed25519 or RSA, in OpenSSH's format, to which `ssh-keygen -p` converts"
    )]
    NotAnIdentity,
    /// The passphrase could not be had.
    #[error("it has a passphrase, which cannot be read: {0}")]
    NoPassphrase(io::Error),
    /// The passphrase does not open the identity.
    #[error("the passphrase is wrong, or the file is damaged")]
    WrongPassphrase,
    /// The identity is somebody else's.
    #[error("it is not the identity of any recipient that --lock-to or `cryptvmm setup` named")]
    WrongIdentity,
    /// It is the key of something else.
    #[error(
        "what it shows is not the key of a lock. If it is of an earlier release, use `cryptvmm ctl unlock`."
    )]
    NotOfALock,
    /// The wrapped key is not one.
    #[error("the wrapped key is damaged")]
    Damaged,
    /// The kernel refused a page.
    #[error("there is no room for the key: {0}")]
    NoRoom(io::Error),
}

/// Those who can undo a lock.
pub struct Recipients(Vec<recipient::Boxed>, Vec<String>);

impl Recipients {
    /// Reads one or more recipients, and checks that a key can be wrapped to them.
    pub fn parse(texts: &[String]) -> Result<Self, WrapError> {
        if texts.len() > MOST_RECIPIENTS {
            return Err(WrapError::TooManyRecipients);
        }
        let recipients = texts.iter().map(|text| recipient::parse(text));
        let texts = texts.iter().map(|text| text.trim().into()).collect();
        let recipients = Self(recipients.collect::<Result<_, _>>()?, texts);
        recipients.wrap(&[0; KEY_BYTES]).map(|_| recipients)
    }

    /// The one that another process has made for a reply. It cannot have a plugin run.
    pub fn of_a_peer(text: &str) -> Result<Self, WrapError> {
        match recipient::needs_plugin(text) {
            true => Err(RecipientError::Unknown.into()),
            false => Self::parse(&[text.into()]),
        }
    }

    /// As they were given.
    pub fn texts(&self) -> &[String] {
        &self.1
    }

    /// How many an age file has. The crate adds a stanza that is for nobody.
    pub fn count_in(wrapped: &str) -> usize {
        let lines = ArmoredReader::new(wrapped.as_bytes())
            .split(b'\n')
            .map_while(Result::ok);
        let lines = lines.take_while(|line| !line.starts_with(b"---"));
        let kind = |line: Vec<u8>| {
            Some(
                line.strip_prefix(b"-> ")?
                    .split(|&it| it == b' ')
                    .next()?
                    .to_vec(),
            )
        };
        lines
            .filter_map(kind)
            .filter(|it| !it.ends_with(b"-grease"))
            .count()
    }

    /// As [`Self::parse`], for a flag that may not have been given.
    pub fn parse_any(texts: &[String]) -> Result<Option<Self>, WrapError> {
        (!texts.is_empty()).then(|| Self::parse(texts)).transpose()
    }

    /// Whoever knows `passphrase`.
    pub fn passphrase(passphrase: String) -> Self {
        let mut recipient = age::scrypt::Recipient::new(passphrase.into());
        recipient.set_work_factor(WORK);
        Self(vec![Box::new(recipient)], Vec::new())
    }

    /// An armoured age file. age copies the key to the heap, so the program's allocator must wipe
    /// what is freed.
    pub fn wrap(&self, key: &[u8]) -> Result<String, WrapError> {
        self.wrap_in(key, <[u8]>::make_ascii_lowercase)
    }

    /// The same for the key of a lock.
    pub(crate) fn wrap_lock(&self, key: &[u8]) -> Result<String, WrapError> {
        self.wrap_in(key, <[u8]>::make_ascii_uppercase)
    }

    fn wrap_in(&self, key: &[u8], case: fn(&mut [u8])) -> Result<String, WrapError> {
        scrubbed_deeply(|| {
            let mut text = [0; 2 * KEY_BYTES];
            hex::encode_to_slice(key, &mut text).map_err(|e| WrapError::Encrypt(e.to_string()))?;
            case(&mut text);
            self.encrypt(&text)
        })
    }

    /// The same for any bytes, as they are. Call it on scrubbed stack.
    pub fn encrypt(&self, plaintext: &[u8]) -> Result<String, WrapError> {
        let encrypt = || -> Result<_, Box<dyn std::error::Error>> {
            let recipients = self.0.iter().map(|recipient| &**recipient as _);
            let armour = ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?;
            let mut file = Encryptor::with_recipients(recipients)?.wrap_output(armour)?;
            file.write_all(plaintext)?;
            Ok(String::from_utf8(file.finish()?.finish()?)?)
        };
        encrypt().map_err(|error| WrapError::Encrypt(error.to_string()))
    }
}

/// The secret keys of an age identity file, each with its recipient if that is known.
pub struct Identity(Vec<(Box<dyn age::Identity + Send + Sync>, Option<String>)>);

impl Identity {
    /// Reads a file's contents. If they are encrypted, it calls `passphrase`.
    pub fn parse(
        file: &[u8],
        passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Self, WrapError> {
        let file = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file);
        let clean = |file: &[u8]| {
            let lines = file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            Zeroizing::new(Vec::from_iter(lines.chain([&b""[..]])).join(&b'\n'))
        };
        match read_header(file) {
            Ok(encrypted) if encrypted.is_scrypt() => {
                Self::of_lines(&clean(&Self::decrypt(None, file, passphrase)?))
            }
            Err(error @ WrapError::TooManyRecipients) => Err(error),
            _ if file.trim_ascii().starts_with(b"-----BEGIN") => {
                Self::of_ssh(&clean(file.trim_ascii()), passphrase)
            }
            _ => Self::of_lines(&clean(file)),
        }
    }

    fn of_lines(file: &[u8]) -> Result<Self, WrapError> {
        let mut all = Vec::new();
        for line in file.split(|&byte| byte == b'\n') {
            let parsed = IdentityFile::from_buffer(line).map_err(|_| WrapError::NotAnIdentity)?;
            let mut recipient = Vec::new();
            let is_known = parsed.write_recipients_file(&mut recipient).is_ok();
            let recipient =
                is_known.then(|| String::from_utf8_lossy(recipient.trim_ascii()).into());
            let identity = parsed.with_callbacks(Terminal).into_identities();
            all.extend(identity.map_err(of_plugin)?.pop().map(|it| (it, recipient)));
        }
        (!all.is_empty())
            .then_some(Self(all))
            .ok_or(WrapError::NotAnIdentity)
    }

    #[allow(deprecated, reason = "it is the key that most people have")]
    fn of_ssh(
        file: &[u8],
        passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Self, WrapError> {
        let key = match ssh::Identity::from_buffer(file, None) {
            Ok(ssh::Identity::Unencrypted(key)) => key,
            Ok(ssh::Identity::Encrypted(key)) => {
                let passphrase = passphrase().map_err(WrapError::NoPassphrase)?;
                key.decrypt(passphrase.into())
                    .map_err(|_| WrapError::WrongPassphrase)?
            }
            _ => return Err(WrapError::NotAnIdentity),
        };
        Ok(Self(vec![(Box::new(ssh::Identity::from(key)), None)]))
    }

    /// The recipients of those of its native keys that open `wrapped`.
    pub fn recipients_in(&self, wrapped: &str) -> Vec<String> {
        let opens =
            |(identity, recipient): &(Box<dyn age::Identity + Send + Sync>, Option<String>)| {
                let (recipient, file) = (recipient.clone()?, read_header(wrapped.as_bytes()).ok()?);
                let opened = decrypt(file, Zeroizing::default(), [&**identity as _].into_iter());
                opened.ok().map(|_| recipient)
            };
        self.0.iter().filter_map(opens).collect()
    }

    /// A new identity that exists nowhere else, and its recipient.
    pub fn generate() -> (Self, String) {
        let identity = age::pq::Identity::generate();
        let recipient = identity.to_public().to_string();
        (Self(vec![(Box::new(identity), None)]), recipient)
    }

    /// The one whose seed is HKDF-SHA256 of a random `key`, and its recipient. Call it on scrubbed stack.
    pub(crate) fn derived_from(key: &[u8]) -> Result<(Self, String), WrapError> {
        let derive = || {
            let (secret, mut seed) = (Salt::new(HKDF_SHA256, &[]).extract(key), [0; KEY_BYTES]);
            secret
                .expand(&[b"cryptvmm spare identity"], HKDF_SHA256)
                .ok()?
                .fill(&mut seed)
                .ok()?;
            let prefix = bech32::Hrp::parse("AGE-SECRET-KEY-PQ-").ok()?;
            let text = bech32::encode_upper::<bech32::Bech32>(prefix, &seed).ok()?;
            Zeroizing::new(text).parse::<age::pq::Identity>().ok()
        };
        let identity = derive().ok_or(WrapError::NotAnIdentity)?;
        let recipient = identity.to_public().to_string();
        Ok((Self(vec![(Box::new(identity), None)]), recipient))
    }

    /// The contents of a new identity file, and its recipient.
    pub fn generate_file() -> (String, String) {
        let identity = age::pq::Identity::generate();
        let text = identity.to_string().expose_secret().to_owned();
        (text, identity.to_public().to_string())
    }

    /// The same, with an identity that can be a recipient beside `others`. age does not mix
    /// post-quantum recipients with classic ones.
    #[expect(deprecated, reason = "X25519 is what most people's age keys are")]
    pub fn generate_file_beside(others: &[String]) -> (String, String) {
        if others.iter().all(|it| recipient::is_post_quantum(it)) {
            return Self::generate_file();
        }
        let identity = age::x25519::Identity::generate();
        let text = identity.to_string().expose_secret().to_owned();
        (text, identity.to_public().to_string())
    }

    /// Opens an age file that has no passphrase.
    pub fn open(&self, file: &str) -> Result<Zeroizing<Vec<u8>>, WrapError> {
        let no_passphrase = || Err(io::ErrorKind::InvalidData.into());
        Self::decrypt(Some(self), file.as_bytes(), no_passphrase)
    }

    /// Undoes [`Recipients::wrap`]. The key is kept from swap and core dumps, and wiped at its drop.
    pub fn unwrap(&self, wrapped: &str) -> Result<Secret, WrapError> {
        Self::key_in(&self.open(wrapped)?)
    }

    /// The same, but only for the key of a lock. It is for one that another user has shown.
    pub fn unwrap_lock(&self, wrapped: &str) -> Result<Secret, WrapError> {
        let text = self.open(wrapped)?;
        match text.len() != 2 * KEY_BYTES || text.iter().any(u8::is_ascii_lowercase) {
            true => Err(WrapError::NotOfALock),
            false => Self::key_in(&text),
        }
    }

    fn key_in(text: &[u8]) -> Result<Secret, WrapError> {
        let mut key = Secret::new(text.len() / 2).map_err(WrapError::NoRoom)?;
        hex::decode_to_slice(text, &mut key).map_err(|_| WrapError::Damaged)?;
        Ok(key)
    }

    /// Opens any age file: with what `passphrase` gives if it has one, and otherwise with `identity`.
    pub fn decrypt(
        identity: Option<&Self>,
        file: &[u8],
        passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Zeroizing<Vec<u8>>, WrapError> {
        // With room for all from the start, it leaves no copy behind as it grows.
        let room = Zeroizing::new(Vec::with_capacity(file.len()));
        let file = read_header(file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file))?;
        if file.is_scrypt() {
            let passphrase = passphrase().map_err(WrapError::NoPassphrase)?;
            let mut key = age::scrypt::Identity::new(SecretString::from(passphrase));
            // By default the limit follows this machine's speed, and a busy one would refuse a file.
            key.set_max_work_factor(MOST_WORK);
            return decrypt(file, room, [&key as _].into_iter())
                .map_err(|_| WrapError::WrongPassphrase);
        }
        let identities = identity.into_iter().flat_map(|identity| &identity.0);
        decrypt(file, room, identities.map(|(identity, _)| &**identity as _)).map_err(|error| {
            match error {
                DecryptError::NoMatchingKeys => WrapError::WrongIdentity,
                DecryptError::Plugin(_) | DecryptError::PluginResolve(_) => of_plugin(error),
                _ => WrapError::Damaged,
            }
        })
    }
}

fn of_plugin(error: DecryptError) -> WrapError {
    let words = error.to_string().replace(['\u{2068}', '\u{2069}'], "");
    WrapError::Plugin(OneLine(Vec::from_iter(words.split_whitespace()).join(" ")).to_string())
}

/// Measures the header before age sees it.
fn read_header(file: &[u8]) -> Result<Decryptor<impl BufRead>, WrapError> {
    let mut header = ArmoredReader::new(file).take(MOST_HEADER_BYTES);
    let mut lines = header.by_ref().split(b'\n').map_while(Result::ok);
    if !lines
        .next()
        .is_some_and(|it| it.starts_with(b"age-encryption.org/"))
    {
        return Err(WrapError::Damaged);
    }
    let stanzas = lines.take_while(|line| !line.starts_with(b"---"));
    let stanzas = stanzas.filter(|line| line.starts_with(b"->")).count();
    // The crate adds a stanza that is for nobody.
    if stanzas > MOST_RECIPIENTS + 1 || header.limit() == 0 {
        return Err(WrapError::TooManyRecipients);
    }
    Decryptor::new_buffered(ArmoredReader::new(file)).map_err(|_| WrapError::Damaged)
}

fn decrypt<'a>(
    file: Decryptor<impl Read>,
    mut plaintext: Zeroizing<Vec<u8>>,
    identities: impl Iterator<Item = &'a dyn age::Identity>,
) -> Result<Zeroizing<Vec<u8>>, DecryptError> {
    file.decrypt(identities)?.read_to_end(&mut plaintext)?;
    Ok(plaintext)
}
