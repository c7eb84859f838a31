//! Can this user keep the root in the CPU's registers?

use std::fs::File;
use std::io::ErrorKind;

use super::{Check, KEY_MODULE, Verdict, fixes};

const NAME: &str = "cpu root";
const DEVICE: &str = "cryptvmm-key";

pub(super) fn check() -> Check {
    let warning = |detail: String| Check::new(NAME, Verdict::Warn, detail);
    match File::open(format!("/dev/{DEVICE}")) {
        Ok(_) => Check::new(NAME, Verdict::Ok, "the key module is loaded and usable"),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            warning(format!("this user may not open /dev/{DEVICE}"))
                .fixed_by(fixes::open_to_group(DEVICE))
        }
        // Not among the fixes, since it has a price.
        Err(error) if error.kind() == ErrorKind::NotFound => warning(how_to_install()),
        Err(error) => warning(format!("/dev/{DEVICE}: {error}")),
    }
}

fn how_to_install() -> String {
    format!(
        "no key module, so no root in the CPU's registers. It takes hardware breakpoints
from debuggers, and refuses sleep while it is in use. To install it, as root:
  apt-get install dkms \"linux-headers-$(uname -r)\"
  cryptvmm key-module && dkms install {KEY_MODULE}
  echo cryptvmm_key >/etc/modules-load.d/cryptvmm-key.conf
  modprobe cryptvmm_key"
    )
}
