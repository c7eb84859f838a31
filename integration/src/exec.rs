//! Ordinary programs, with `cryptvmm exec` and without.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::signer::Daemon;
use crate::{cryptvmm, eventually, stdout_of};

/// `program`, under `cryptvmm exec` with these `flags`, or by itself if there are none.
pub fn under(flags: &[&str], program: impl AsRef<Path>) -> Command {
    if flags.is_empty() {
        return Command::new(program.as_ref());
    }
    let mut command = cryptvmm(&["exec"]);
    command.args(flags).arg("--").arg(program.as_ref());
    command
}

/// Builds `programs/NAME.c` as `NAME` in `folder`, with more `options` for the compiler.
pub fn compile(folder: &Path, name: &str, options: &[&str]) -> PathBuf {
    let source = format!("{}/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let mut cc = Command::new("cc");
    cc.args(["-O1", &source, "-o", name]).args(options);
    stdout_of(cc.current_dir(folder));
    folder.join(name)
}

/// An nginx with two workers, on loopback.
pub struct Nginx {
    /// Its master.
    pub daemon: Daemon,
    /// The addresses of its folder, over HTTP and over HTTPS.
    pub urls: [String; 2],
}

impl Nginx {
    /// Starts `command`, which runs nginx, to serve `folder`. Root's workers become `nobody`.
    pub fn start(mut command: Command, folder: &Path) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a port"));
        let [plain, secure] = listeners.map(|listener| listener.local_addr().expect("a port"));
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let paths = paths
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let settings = format!(
            "daemon off; worker_processes 2; pid {}.pid; events {{}}
             http {{ access_log off; {paths} gzip on; gzip_types *;
                 server {{ listen {plain}; listen {secure} ssl; root .;
                     ssl_certificate web.crt; ssl_certificate_key web.pem; }} }}",
            plain.port()
        );
        let name = format!("{}.conf", plain.port());
        std::fs::write(folder.join(&name), settings).expect("the settings");
        let prepare = "chmod 755 .; [ -e web.pem ] ||
            openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=web -keyout web.pem -out web.crt";
        stdout_of(
            Command::new("sh")
                .args(["-ec", prepare])
                .current_dir(folder),
        );
        command
            .args(["-e", "stderr", "-c", &name, "-p"])
            .arg(folder);
        let mut daemon = Daemon::start(command.current_dir(folder));
        eventually("nginx", || {
            let has_ended = daemon.child.try_wait().expect("wait").is_some();
            assert!(!has_ended, "{}", daemon.messages.text());
            TcpStream::connect(secure).ok()
        });
        let urls = [format!("http://{plain}"), format!("https://{secure}")];
        Self { daemon, urls }
    }
}
