//! What the demo guest lacks for some of the work: this host's own programs, on a disk.

use std::path::Path;

use integration::sh;

/// A tar file, whose `opt/` has the programs, their libraries and a second nginx's settings.
pub(super) const ARCHIVE: &str = "tools.tar";
/// Runs one of those programs.
pub(super) const RUN: &str = "/opt/ld-linux-x86-64.so.2 --library-path /opt /opt/";

const NGINX: &str = "user www-data; pid /run/tls.pid; error_log stderr; events {}
http { access_log off; server {
    listen 443 ssl; ssl_ecdh_curve X25519; root /srv;
    ssl_certificate /opt/tls.pem; ssl_certificate_key /opt/tls.key;
} }";

pub(super) fn pack(folder: &Path) {
    let opt = folder.join("opt");
    std::fs::create_dir(&opt).expect("a temporary folder");
    std::fs::write(opt.join("nginx.conf"), NGINX).expect("a temporary file");
    sh(&format!(
        "cd '{}'
         for program in sqlite3 bzip2; do
             path=$(command -v $program)
             cp -L \"$path\" $(ldd \"$path\" | grep -o '/[^ ]*') .
         done
         openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=demo -keyout tls.key -out tls.pem
         tar --create --file ../{ARCHIVE} -C .. opt",
        opt.display()
    ));
}
