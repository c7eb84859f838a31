//! Where the agent has mounted what the containers are made of.

use std::path::{Path, PathBuf};

use container_protocol::{Bay, ROOT};

/// A mount that has all the others in it.
pub const ALL: &str = "/pod";

/// The containers that have a volume have the same mount of it.
pub fn volume(bay: Bay) -> PathBuf {
    format!("{ALL}/volume{bay}").into()
}

pub fn pods_memory(name: &str) -> PathBuf {
    format!("{ALL}/memory-{name}").into()
}

/// Those of one container.
pub struct Places(PathBuf);

impl Places {
    pub fn of(id: &str) -> Self {
        Self(format!("{ALL}/container-{id}").into())
    }

    /// A tmpfs that has the rest in it.
    pub fn top(&self) -> &Path {
        &self.0
    }

    /// On the scratch disk, if there is one.
    pub fn staged(&self, name: &str) -> PathBuf {
        self.0.join("stage").join(name)
    }

    pub fn served(&self, name: &str) -> PathBuf {
        self.0.join("served").join(name)
    }

    /// Where the container's root is put together.
    pub fn root(&self) -> PathBuf {
        self.staged(ROOT)
    }

    pub fn layer(&self) -> PathBuf {
        self.0.join("layer")
    }

    pub fn shared(&self) -> PathBuf {
        self.0.join("shared")
    }
}
