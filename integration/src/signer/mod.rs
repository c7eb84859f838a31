//! A signer with its keys, an nginx and an sshd that use it, and the search of a dump for its key.

mod search;
mod sshd;

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

use crate::{Stream, cryptvmm, eventually, sh, stdout_of};
pub use search::Search;
pub use sshd::Sshd;

/// The options of `openssl genpkey` for RSA-2048.
pub const RSA: &str = "-algorithm RSA -pkeyopt rsa_keygen_bits:2048";
/// And for P-256.
pub const P256: &str = "-algorithm EC -pkeyopt ec_paramgen_curve:P-256";
/// And for P-384.
pub const P384: &str = "-algorithm EC -pkeyopt ec_paramgen_curve:P-384";
/// And for Ed25519.
pub const ED25519: &str = "-algorithm ED25519";
/// A name and those options for each kind of key.
pub const KINDS: [(&str, &str); 4] = [
    ("rsa", RSA),
    ("p256", P256),
    ("p384", P384),
    ("ed", ED25519),
];

/// What runs the rest of a shell's command as `daemon`. Only root can: for others it is empty.
pub fn as_another_user() -> &'static str {
    if geteuid().is_root() {
        "setpriv --reuid=daemon --regid=daemon --clear-groups"
    } else {
        ""
    }
}

/// A folder with an age `identity`, its `recipient`, `module.so` and keys.
pub struct Keyring(pub PathBuf);

impl Keyring {
    /// Fills an empty folder.
    pub fn new(folder: &Path) -> Self {
        let keyring = Self(folder.into());
        keyring.sh("age-keygen -o identity; age-keygen -y identity >recipient");
        stdout_of(&mut keyring.signer(&["module", "--out=module.so"]));
        keyring
    }

    /// In the lab, whose current folder is a keyring and can hold no socket: a copy with only these
    /// `files` of its keys. No other enters the lab's RAM.
    pub fn in_the_lab(files: &[&str]) -> Self {
        sh(&format!(
            "mkdir /run/keys; cp identity module.so {} /run/keys",
            files.join(" ")
        ));
        Self("/run/keys".into())
    }

    /// Runs a script in the folder, with the module and the signer's `sock` and `agent` named in the environment.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        stdout_of(self.enter(&mut Command::new("sh")).args(["-ec", script]))
    }

    /// Has `command` run as such a script does.
    pub fn enter<'c>(&self, command: &'c mut Command) -> &'c mut Command {
        let command = command
            .current_dir(&self.0)
            .env("CRYPTVMM_SIGNER", self.0.join("sock"))
            .env("SSH_AUTH_SOCK", self.0.join("agent"));
        command.env("PKCS11_MODULE_PATH", self.0.join("module.so"))
    }

    /// `cryptvmm signer`, in the folder.
    pub fn signer(&self, arguments: &[&str]) -> Command {
        let mut command = cryptvmm(&["signer"]);
        command
            .args(arguments)
            .current_dir(&self.0)
            .stdin(Stdio::null());
        command
    }

    /// Makes `NAME.pem` and `NAME.pub`.
    pub fn make_key(&self, name: &str, options: &str) {
        self.sh(&format!(
            "openssl genpkey {options} -out {name}.pem; openssl pkey -in {name}.pem -pubout -out {name}.pub"
        ));
    }

    /// Makes a new `NAME.crt` for `NAME.pem`, issued by `issuer.crt` under `root.crt`, and
    /// `NAME.chain` of the first two.
    pub fn certify(&self, name: &str) {
        self.sh(&format!(
            "new='openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256'
             test -e root.crt || {{
                 $new -subj /CN=root -keyout root.key -out root.crt
                 $new -subj /CN=issuer -keyout issuer.key -out issuer.crt -CA root.crt -CAkey root.key
             }}
             openssl req -x509 -key {name}.pem -subj /CN={name} -out {name}.crt -CA issuer.crt -CAkey issuer.key
             cat {name}.crt issuer.crt >{name}.chain"
        ));
    }

    /// Makes a key, with `NAME.crt` signed by itself, and imports it as `NAME.age`.
    pub fn add(&self, name: &str, options: &str) {
        self.make_key(name, options);
        self.sh(&format!(
            "openssl req -x509 -key {name}.pem -subj /CN={name} -out {name}.crt"
        ));
        let [key, out] = [format!("{name}.pem"), format!("--out={name}.age")];
        stdout_of(&mut self.signer(&["import", &key, &out, "--to", &self.sh("cat recipient")]));
    }

    /// Starts a signer, on `sock` unless the `arguments` name another socket.
    pub fn serve(&self, arguments: &[&str]) -> Daemon {
        let mut command = self.signer(&["serve"]);
        for (flag, default) in [("--socket", "sock"), ("--identity", "identity")] {
            let is_it = |given: &&str| given.split('=').next() == Some(flag);
            if !arguments.iter().any(is_it) {
                command.args([flag, default]);
            }
        }
        let mut signer = Daemon::start(command.args(arguments));
        signer.messages.until("signing on");
        signer
    }

    /// Starts `nginx` on a free port of loopback, which it returns, with the certificate `NAME.crt`.
    /// It gets its key from the signer, or else from `NAME.pem`.
    pub fn nginx(&self, nginx: &Path, name: &str, from_signer: bool) -> (Daemon, u16) {
        let key = if from_signer {
            key_uri(name)
        } else {
            format!("{name}.pem")
        };
        self.start_nginx("root", nginx, name, &key)
    }

    /// The same with its key from the signer and, if root starts it, its workers as `user`.
    pub fn nginx_as(&self, user: &str, nginx: &Path, name: &str) -> (Daemon, u16) {
        self.start_nginx(user, nginx, name, &key_uri(name))
    }

    fn start_nginx(&self, user: &str, nginx: &Path, name: &str, key: &str) -> (Daemon, u16) {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let address = free.expect("a free port");
        let settings = self.0.join(format!("nginx-{}.conf", address.port()));
        let text = nginx_settings(&address.to_string(), &format!("{name}.crt"), key);
        let text = text.replace("user root", &format!("user {user}"));
        std::fs::write(&settings, text).expect("a temporary file");
        let mut command = Command::new(nginx);
        self.enter(&mut command)
            .arg("-p")
            .arg(&self.0)
            .arg("-c")
            .arg(settings);
        let mut nginx = Daemon::start(command.args(["-e", "stderr", "-g", "daemon off;"]));
        eventually("nginx", || {
            let has_ended = nginx.child.try_wait().expect("wait").is_some();
            assert!(!has_ended, "{}", nginx.messages.text());
            TcpStream::connect(address).ok()
        });
        (nginx, address.port())
    }
}

/// How nginx names the signer's key with the label `name`.
pub fn key_uri(name: &str) -> String {
    format!("engine:pkcs11:pkcs11:object={name};type=private")
}

/// An nginx with two workers, which answers `signed` over TLS 1.2 and 1.3.
pub fn nginx_settings(address: &str, certificate: &str, key: &str) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary
        .map(|kind| format!("{kind}_temp_path tmp;"))
        .concat();
    let is_signed = key.starts_with("engine:");
    let engine = if is_signed { "ssl_engine pkcs11;" } else { "" };
    format!(
        "{engine} user root; worker_processes 2; pid nginx.pid; events {{}}
         http {{ access_log off; {temporary} server {{
             listen {address} ssl; ssl_protocols TLSv1.2 TLSv1.3; ssl_ecdh_curve X25519:P-256;
             ssl_certificate {certificate}; ssl_certificate_key \"{key}\"; return 200 signed;
         }} }}"
    )
}

/// Whether nginx at `address` proves, in TLS `version`, that it has the key of `certificate`.
pub fn handshake(address: &str, version: &str, certificate: &Path) -> bool {
    let reply = sh(&format!(
        "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | openssl s_client -quiet -verify_return_error \
         -tls{} -CAfile '{}' -connect {address} || true",
        version.replace('.', "_"),
        certificate.display()
    ));
    reply.starts_with("HTTP/1.1 200") && reply.ends_with("signed")
}

/// A server, which is ended when this is dropped.
pub struct Daemon {
    /// Its process.
    pub child: Child,
    /// Its stderr.
    pub messages: Stream,
}

impl Daemon {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().expect("it starts");
        let messages = Stream::collect(child.stderr.take().expect("a pipe"));
        Self { child, messages }
    }

    /// Signals it, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().expect("wait").is_none() {
            kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("it is ours");
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.messages.text());
        }
        self.signal(Signal::SIGTERM);
        let _ = self.child.wait();
    }
}
