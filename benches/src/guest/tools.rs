//! What the demo guest lacks for some of the work: this host's own programs, on a disk.

use std::path::Path;

use integration::sh;

/// A tar file, whose `opt/` has the programs, their libraries and a second nginx's settings.
pub(super) const ARCHIVE: &str = "tools.tar";
/// Runs one of those programs.
pub const RUN: &str = "/opt/ld-linux-x86-64.so.2 --library-path /opt /opt/";

const NGINX: &str = "user www-data; pid /run/tls.pid; error_log stderr; events {}
http { access_log off; server {
    listen 443 ssl; ssl_ecdh_curve X25519; root /srv;
    ssl_certificate /opt/tls.pem; ssl_certificate_key /opt/tls.key;
} }";

/// Copies `programs`, which are words for the shell, into `folder` with their libraries. Those that
/// this host lacks are in `libraries`.
pub fn gather(folder: &Path, programs: &str, libraries: &Path) {
    std::fs::create_dir_all(folder).expect("a folder");
    sh(&format!(
        "cd '{}'
         for program in {programs}; do
             path=$(command -v \"$program\")
             cp -L \"$path\" $(LD_LIBRARY_PATH='{}' ldd \"$path\" | grep -o '/[^ ]*') .
         done",
        folder.display(),
        libraries.display()
    ));
}

pub(super) fn pack(folder: &Path) {
    let opt = folder.join("opt");
    gather(&opt, "sqlite3 bzip2", folder);
    std::fs::write(opt.join("nginx.conf"), NGINX).expect("a temporary file");
    sh(&format!(
        "cd '{}'
         openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=demo -keyout tls.key -out tls.pem
         tar --create --file ../{ARCHIVE} -C .. opt",
        opt.display()
    ));
}
