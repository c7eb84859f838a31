//! Which root would this user's VMs get, and is there one at all?

use memory_backend::{KeyRoot, NoKeyDevice, SetupError, host};

use super::{Check, Verdict};

const NAME: &str = "key root";

/// The root for a guest of our own that holds no secret: the one that `cryptvmm run` would use, or
/// where that would refuse, the one in memory and the reason.
pub fn root_for_a_trial() -> Result<(KeyRoot, Option<NoKeyDevice>), SetupError> {
    match KeyRoot::OfTheHost.settle() {
        Err(SetupError::NoRoot(lack)) => Ok((KeyRoot::Memory, Some(lack))),
        settled => Ok((settled?, None)),
    }
}

pub(super) fn check() -> Check {
    let chosen = |name: &str, cost: &str| {
        let (variable, file) = (host::KEY_ROOT_VARIABLE, host::HOST_FILE);
        let detail = format!("{name}, as {variable} or {file} chooses:\n{cost}");
        Check::new(NAME, Verdict::Warn, detail)
    };
    let error = match KeyRoot::OfTheHost.settle() {
        Ok(KeyRoot::Cpu) => return Check::new(NAME, Verdict::Ok, "cpu: the key module is usable"),
        Ok(KeyRoot::Tpm(path)) => {
            return match host::check_tpm(&path) {
                Ok(()) => chosen("tpm", "DMA or a crash dump can give everything"),
                Err(error) => Check::new(NAME, Verdict::Fail, error),
            };
        }
        Ok(_) => return chosen("memory", "a flawless image of RAM gives everything"),
        Err(error) => error,
    };
    let check = Check::new(NAME, Verdict::Fail, &error);
    match error {
        SetupError::NoRoot(lack) | SetupError::CpuRoot(lack) => match lack {
            NoKeyDevice::Failed(_) => check,
            _ => check.fixable(),
        },
        _ => check,
    }
}
