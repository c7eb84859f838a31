//! Docker and Compose in the lab.

use std::fs::{self, File};
use std::process::{Child, Command};

use crate::containers::import_into;
use crate::{eventually, sh};

/// The start of a Compose command for the stack. The lab is slower than Compose is patient.
pub const COMPOSE: &str = "COMPOSE_HTTP_TIMEOUT=900 docker-compose -f /run/shop/compose.yaml";
/// A web server and PostgreSQL.
pub const STACK: &str = include_str!("compose.yaml");
const DATA: &str = "/var/lib/postgresql/data";

/// The daemon, which ends with this.
pub struct Docker(Child);

impl Docker {
    /// Inside the lab, once the host is set up.
    pub fn start() -> Self {
        let log = File::create("/run/dockerd.log").expect("a log");
        let mut daemon = Command::new("dockerd");
        // The lab's root is no mount that a container could leave.
        daemon.env("DOCKER_RAMDISK", "1").stderr(log);
        let mut docker = Self(daemon.spawn().expect("dockerd"));
        eventually("Docker to answer", || {
            let has_ended = docker.0.try_wait().expect("dockerd").is_some();
            assert!(!has_ended, "{}", sh("cat /run/dockerd.log"));
            let asked = Command::new("docker").arg("version").output();
            asked.expect("docker").status.success().then_some(())
        });
        docker
    }

    /// Gives it the image `name`, as [`crate::containers::import_changed`] gives podman.
    pub fn import(&self, name: &str, script: &str, instructions: &[&str]) {
        import_into("docker", name, script, instructions);
    }

    /// Gives it the stack's images, which start as the public ones do, and writes the stack's file.
    pub fn prepare_stack(&self) {
        self.import("nginx", ":", &[r#"CMD ["nginx"]"#]);
        let start = "[ -e PG_VERSION ] || { initdb .; echo host all all all trust >>pg_hba.conf; }; \
                     exec postgres -D . -k /tmp -h 0.0.0.0";
        let instructions = [
            "USER postgres",
            &format!("WORKDIR {DATA}"),
            &format!("VOLUME {DATA}"),
            &format!(r#"CMD ["sh", "-ec", "{start}"]"#),
        ];
        let script = format!("install -d -o 70 -g 70 -m 700 .{DATA}");
        self.import("postgres", &script, &instructions);
        fs::create_dir("/run/shop")
            .and_then(|()| fs::write("/run/shop/compose.yaml", STACK))
            .expect("the stack's file");
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        let _ = Command::new("kill").arg(self.0.id().to_string()).status();
        let _ = self.0.wait();
    }
}
