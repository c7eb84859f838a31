//! A subject of several parts, which records what it is asked.
#![allow(dead_code, reason = "each test file uses a part of it")]

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use control::{Attempt, Failure, Identity, Lifecycle, LockSettings, Recipients, Report, Subject};
use memory_backend::{Config, EncryptedMemory, Secret};
use parking_lot::{Mutex, RwLock};

pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum Trouble {
    #[error("it is refused")]
    Refused,
    #[error("a part was missed")]
    Missed,
}

#[derive(Clone, Default)]
pub struct Part {
    /// What it is locked under.
    pub key: Option<Vec<u8>>,
    pub is_deaf: bool,
}

pub struct Mock {
    pub memory: Arc<EncryptedMemory>,
    pub parts: Mutex<[Part; 2]>,
    pub refuses: Mutex<bool>,
    pub panics: Mutex<bool>,
    /// A lock waits while this is held.
    pub locks: RwLock<()>,
    pub calls: Sender<&'static str>,
}

pub struct Rig {
    pub mock: Arc<Mock>,
    pub life: Lifecycle,
    pub calls: Receiver<&'static str>,
    pub identity: Identity,
}

impl Rig {
    pub fn new(mut settings: LockSettings) -> Self {
        let ((identity, recipient), (sender, calls)) = (Identity::generate(), channel());
        settings.recipients = Some(Recipients::parse(&[recipient]).unwrap());
        let mock = Arc::new(Mock {
            memory: Arc::new(EncryptedMemory::new(Config::new(1 << 20)).unwrap()),
            parts: Mutex::default(),
            refuses: false.into(),
            panics: false.into(),
            locks: RwLock::default(),
            calls: sender,
        });
        let life = Lifecycle::new(mock.clone(), settings);
        Self {
            mock,
            life,
            calls,
            identity,
        }
    }

    pub fn key(&self) -> Secret {
        self.identity
            .unwrap(&self.life.wrapped_key().unwrap())
            .unwrap()
    }

    pub fn calls_so_far(&self) -> Vec<&'static str> {
        self.calls.try_iter().collect()
    }

    pub fn wait_for(&self, call: &str) {
        while self.calls.recv_timeout(PATIENCE).unwrap() != call {}
    }
}

impl Mock {
    pub fn note(&self, call: &'static str) {
        // The test may be over.
        let _ = self.calls.send(call);
    }

    fn all(&self, are_locked: bool) -> Result<(), Failure> {
        let is_so = self
            .parts
            .lock()
            .iter()
            .all(|it| it.key.is_some() == are_locked);
        Ok(is_so.then_some(()).ok_or(Trouble::Missed)?)
    }
}

impl Subject for Mock {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        self.note("lock");
        drop(self.locks.read());
        assert!(!*self.panics.lock(), "as the test has asked");
        let takes_it = |part: &Part| part.key.is_none() && !part.is_deaf;
        if self.parts.lock().iter().any(takes_it) {
            attempt.seal(|key| {
                if *self.refuses.lock() {
                    return Err(Trouble::Refused.into());
                }
                for part in self.parts.lock().iter_mut().filter(|it| takes_it(it)) {
                    part.key = Some(key.expose().into());
                }
                Ok(())
            })?;
        }
        self.all(true)
    }

    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure> {
        self.note("unlock");
        for part in self.parts.lock().iter_mut().filter(|it| !it.is_deaf) {
            part.key
                .take_if(|own| keys.iter().any(|key| **key == **own));
        }
        self.all(false)
    }

    fn wipe(&self) -> Result<(), Failure> {
        self.note("wipe");
        Ok(())
    }

    fn complain(&self, _: String) {
        self.note("complain");
    }

    fn memory(&self) -> Result<Arc<EncryptedMemory>, Failure> {
        Ok(Arc::clone(&self.memory))
    }

    fn report(&self) -> Result<Report, Failure> {
        let mut report = Report::of(&self.memory);
        report.clear.locked = self.all(true).is_ok();
        Ok(report)
    }
}
