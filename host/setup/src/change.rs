//! One change to the host, as a shell script and the script that undoes it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use images::shell_quote;

/// The scripts that undo, which run in the reverse of their names' order. The package's purge knows it.
const UNDO: &str = "/etc/cryptvmm/undo.d";
const PREAMBLE: &str = "set -eu\numask 022\nPATH=$PATH:/usr/sbin:/sbin\n";

/// Why a change was not made, or not undone.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its script has said why.
    #[error("this has failed, for the reason above: {0}")]
    Failed(String),
    /// A script cannot be kept, read or run.
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
}

/// Something to change.
#[derive(Debug)]
pub struct Change {
    /// It starts with two digits, for the order of undoing.
    pub(crate) name: String,
    /// For the operator: one line, in the imperative.
    pub what: String,
    /// Whether the host is protected without it.
    pub is_optional: bool,
    script: String,
    undo: String,
}

pub(crate) fn quoted(word: impl AsRef<OsStr>) -> String {
    String::from_utf8_lossy(&shell_quote(word)).into_owned()
}

fn writing(path: &str, text: &str) -> String {
    let folder = quoted(Path::new(path).parent().unwrap_or(path.as_ref()));
    let (draft, path, text) = (
        quoted(format!("{path}.partial")),
        quoted(path),
        quoted(text),
    );
    format!("mkdir -p {folder}\nprintf %s {text} >{draft}\nmv {draft} {path}\n")
}

impl Change {
    /// One that does nothing yet.
    pub(crate) fn new(name: impl Into<String>, what: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            what: what.into(),
            is_optional: false,
            script: String::new(),
            undo: String::new(),
        }
    }

    /// Adds a step. Both of its scripts must bear being run twice.
    pub(crate) fn run(mut self, script: &str, undo: &str) -> Self {
        self.script += &format!("{script}\n");
        self.undo = format!("{undo}\n{}", self.undo);
        self
    }

    /// Adds a step that gives `path` this `text`, unless it has it.
    pub(crate) fn write(self, path: &str, text: &str) -> Self {
        match fs::read_to_string(path) {
            Ok(now) if now == text => self,
            Ok(now) => self.run(&writing(path, text), &writing(path, &now)),
            Err(_) => self.run(&writing(path, text), &format!("rm -f {}", quoted(path))),
        }
    }

    /// The same for a file that the operator edits too. It keeps its mode, and is not undone once it has changed.
    pub(crate) fn amend(self, path: &str, text: &str) -> Self {
        let (file, earlier) = (quoted(path), fs::read_to_string(path).ok());
        let keeping_mode = |text: &str| {
            let draft = quoted(format!("{path}.partial"));
            format!(
                "[ ! -e {file} ] || cp -p {file} {draft}\n{}",
                writing(path, text)
            )
        };
        let undo = earlier.map_or(format!("rm {file}\n"), |text| keeping_mode(&text));
        let is_ours = format!("printf %s {} | cmp -s - {file}", quoted(text));
        self.run(
            &keeping_mode(text),
            &format!("if {is_ours}; then\n{undo}fi"),
        )
    }

    /// Adds a step that makes a symbolic link, unless something has that name.
    pub(crate) fn link(self, path: &str, target: impl AsRef<OsStr>) -> Self {
        if Path::new(path).exists() {
            return self;
        }
        let folder = quoted(Path::new(path).parent().unwrap_or(path.as_ref()));
        let (path, target) = (quoted(path), quoted(target));
        self.run(
            &format!("mkdir -p {folder}\nln -sfn {target} {path}"),
            &format!("rm -f {path}"),
        )
    }

    /// Adds a step only if there is one before it.
    pub(crate) fn then(self, script: &str, undo: &str) -> Self {
        match self.script.is_empty() {
            true => self,
            false => self.run(script, undo),
        }
    }

    /// Adds a script that runs once all steps have been undone.
    pub(crate) fn after_undo(mut self, script: &str) -> Self {
        self.undo += &format!("{script}\n");
        self
    }

    pub(crate) fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    /// `None` if it has no step.
    pub(crate) fn if_any(self) -> Option<Self> {
        (!self.script.is_empty()).then_some(self)
    }

    /// Makes it. Its script's output goes to this process's streams.
    pub fn apply(&self) -> Result<(), Error> {
        self.apply_keeping_in(UNDO.as_ref())
    }

    fn apply_keeping_in(&self, folder: &Path) -> Result<(), Error> {
        let file = folder.join(&self.name);
        let earlier = fs::read_to_string(&file).unwrap_or_default();
        // What undoes an earlier run comes last, since it restores what was there first.
        let earlier = earlier.split_once(PREAMBLE).unwrap_or_default().1;
        let undo = if earlier.contains(&self.undo) {
            ""
        } else {
            &self.undo
        };
        let text = format!(
            "# {}\n{PREAMBLE}{undo}{earlier}",
            self.what.replace('\n', " ")
        );
        run(
            &format!("{PREAMBLE}{}", writing(&file.to_string_lossy(), &text)),
            &self.what,
        )?;
        run(&format!("{PREAMBLE}{}", self.script), &self.what)
    }
}

fn run(script: &str, what: &str) -> Result<(), Error> {
    let status = Command::new("/bin/sh")
        .args(["-c", script, "setup"])
        .status();
    let status = status.map_err(|cause| Error::File("/bin/sh".into(), cause))?;
    status.success().then_some(()).ok_or(Error::Failed(
        what.split(". ").next().unwrap_or(what).into(),
    ))
}

/// Each script that undoes, in the order to run them, after its path and its change's line.
fn kept_in(folder: &Path) -> Result<Vec<(PathBuf, String, String)>, Error> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.path()));
    files.retain(|file| file.extension().is_none_or(|end| end != "partial"));
    files.sort_by(|a, b| b.cmp(a));
    let read = |file: PathBuf| {
        let script = fs::read_to_string(&file).map_err(|cause| Error::File(file.clone(), cause))?;
        let what = script
            .lines()
            .next()
            .unwrap_or_default()
            .trim_start_matches("# ");
        Ok((file, what.into(), script))
    };
    files.into_iter().map(read).collect()
}

/// The line of each change that [`undo`] would undo.
pub fn to_undo() -> Result<Vec<String>, Error> {
    Ok(kept_in(UNDO.as_ref())?
        .into_iter()
        .map(|(_, what, _)| what)
        .collect())
}

/// Undoes every change, the last first. After a failure it can be run again.
pub fn undo() -> Result<(), Error> {
    undo_in(UNDO.as_ref())
}

fn undo_in(folder: &Path) -> Result<(), Error> {
    for (file, what, script) in kept_in(folder)? {
        run(&script, &format!("undo: {what}"))?;
        fs::remove_file(&file).map_err(|cause| Error::File(file, cause))?;
    }
    drop(fs::remove_dir(folder));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amended_file_keeps_its_mode_and_the_operators_later_edit() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let (file, kept) = (folder.path().join("it's"), folder.path().join("undo"));
        fs::write(&file, "first").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        for (later, left) in [("ours\n", "first"), ("edited", "edited")] {
            let change = Change::new("10-amend", "amend").amend(file.to_str().unwrap(), "ours\n");
            change.apply_keeping_in(&kept).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), "ours\n");
            fs::write(&file, later).unwrap();
            undo_in(&kept).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), left);
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
    }

    #[test]
    fn any_text_is_written_as_it_is_and_several_runs_are_undone_to_the_start() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", folder.path().display());
        let (old, new, kept) = (path("it's $old"), path("a b/`new`"), path("undo"));
        fs::write(&old, "first\n").unwrap();
        for text in ["'$(false)\\n%s\n", "third"] {
            let change = || {
                Change::new("10-both", "write\ntwo")
                    .write(&old, text)
                    .write(&new, text)
            };
            change().apply_keeping_in(kept.as_ref()).unwrap();
            assert_eq!(
                [&old, &new].map(|it| fs::read_to_string(it).unwrap()),
                [text; 2]
            );
            assert!(change().if_any().is_none());
        }
        let failing = Change::new("20-fails", "fail")
            .link(&path("link"), "/")
            .run("false", "");
        assert!(failing.apply_keeping_in(kept.as_ref()).is_err());
        assert!(Path::new(&path("link")).exists());

        undo_in(kept.as_ref()).unwrap();
        assert_eq!(fs::read_to_string(&old).unwrap(), "first\n");
        assert!(
            [new, kept, path("link")]
                .iter()
                .all(|it| !Path::new(it).exists())
        );
    }
}
