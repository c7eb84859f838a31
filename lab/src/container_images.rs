//! Root file systems for containers, made from Debian's packages.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use images::At;
use images::Error;
use images::apt::Apt;
use images::{cache, kernel, linked, tool};

const USERS: &str = "root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/srv:/bin/false\n\
                     postgres:x:70:70::/var/lib/postgresql:/bin/sh\n";
const GROUPS: &str = "root:x:0:\nwww-data:x:33:\npostgres:x:70:\n";
const NGINX_CONF: &str = "daemon off;\nuser www-data;\nerror_log stderr notice;\npid /tmp/nginx.pid;\n\
                          events {}\nhttp { access_log /dev/stdout;\n\
                          server { listen 80; listen [::]:80; root /srv; } }\n";
const POSTGRES: [&str; 5] = ["postgres", "initdb", "psql", "pgbench", "pg_dump"];
const PAGE: &str = "Served by nginx, in a container on encrypted RAM.\n";

/// A folder with the root file systems `busybox`, `nginx`, `redis` and `postgres`. Each has
/// busybox, and its own programs in `/bin`.
pub fn container_images() -> Result<PathBuf, Error> {
    let recipe = (USERS, GROUPS, NGINX_CONF, POSTGRES, PAGE);
    cache::entry("container-images", recipe, false, |folder| {
        let apt = Apt::new(folder)?;
        let postgres = apt.search("^postgresql-[0-9]+$")?.into_iter().max();
        let postgres = postgres.ok_or_else(|| Error::NoPackage("PostgreSQL".into()))?;
        let client = postgres.replace('-', "-client-");
        linked::unpack(&apt, &["nginx", "redis-tools", &postgres, &client])?;
        let busybox = kernel::busybox(&apt)?;
        let root = |name| Root::with_busybox(&apt, folder.join(name), &busybox);
        root("busybox")?;

        let nginx = root("nginx")?;
        nginx.add_program("nginx", "usr/sbin/nginx")?;
        nginx.write("etc/nginx/nginx.conf", NGINX_CONF)?;
        nginx.write("srv/index.html", PAGE)?;
        nginx.write("var/lib/nginx/.keep", "")?;

        let redis = root("redis")?;
        // One program is the server and its checkers, by the name that it is called.
        redis.add_program("redis-server", "usr/bin/redis-check-rdb")?;
        redis.add_program("redis-cli", "usr/bin/redis-cli")?;

        let (database, home) = (root("postgres")?, postgres.replace('-', "/"));
        for name in POSTGRES {
            database.add_program(name, &format!("usr/lib/{home}/bin/{name}"))?;
        }
        for library in ["plpgsql", "dict_snowball"] {
            database.copy(&format!("usr/lib/{home}/lib/{library}.so"))?;
        }
        database.write("usr/share/zoneinfo/.keep", "")?;
        database.copy(&format!("usr/share/{home}"))
    })
}

struct Root<'apt> {
    apt: &'apt Apt,
    path: PathBuf,
}

impl<'apt> Root<'apt> {
    fn with_busybox(apt: &'apt Apt, path: PathBuf, busybox: &Path) -> Result<Self, Error> {
        let root = Self { apt, path };
        fs::copy(busybox, root.place("bin/busybox")?).at(busybox)?;
        let applets = tool::text(Command::new(busybox).arg("--list"))?;
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", root.place(&format!("bin/{applet}"))?).at(&root.path)?;
        }
        root.write("etc/passwd", USERS)?;
        root.write("etc/group", GROUPS)?;
        let tmp = root.place("tmp")?;
        fs::create_dir(&tmp).at(&tmp)?;
        fs::set_permissions(&tmp, Permissions::from_mode(0o1777)).at(&tmp)?;
        Ok(root)
    }

    /// Makes the folders that lead to `path`.
    fn place(&self, path: &str) -> Result<PathBuf, Error> {
        let path = self.path.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&path)).at(&path)?;
        Ok(path)
    }

    fn write(&self, path: &str, contents: &str) -> Result<(), Error> {
        fs::write(self.place(path)?, contents).at(path)
    }

    fn copy(&self, path: &str) -> Result<(), Error> {
        let (from, to) = (self.apt.tree.join(path), self.place(path)?);
        tool::bytes(Command::new("cp").arg("-a").args([from, to])).map(drop)
    }

    fn add_program(&self, name: &str, path: &str) -> Result<(), Error> {
        self.copy(path)?;
        symlink(format!("/{path}"), self.place(&format!("bin/{name}"))?).at(path)?;
        for (to, from) in linked::libraries(self.apt, &self.apt.tree.join(path))? {
            fs::copy(&from, self.place(&to)?).at(&from)?;
        }
        Ok(())
    }
}
