//! Runs a command in the lab, and starts the lab again if it dies.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Cpu, Error, KeyModule, Lab, Swtpm, bochs, host, qemu, session};
use images::initramfs::Initramfs;
use images::{At, Image, shell_quote};

/// Nothing has run yet when the lab dies while booting, so that is always tried again.
const BOOT_RETRIES: u32 = 2;

type Observer<'a> = &'a mut dyn FnMut(&str, &Path);

impl Lab {
    /// Boots the lab, passes on the command's output, and returns its exit status (128 plus the
    /// number of a signal that ended it).
    pub fn run(
        &self,
        stdout: &mut (dyn Write + Send),
        stderr: &mut (dyn Write + Send),
    ) -> Result<u8, Error> {
        self.run_with([stdout, stderr], None)
    }

    /// The same, but at each [`request_image`](crate::request_image) the lab stands still while
    /// `observer` gets the label and the file that is the lab's whole physical RAM.
    pub fn run_observed(
        &self,
        stdout: &mut (dyn Write + Send),
        stderr: &mut (dyn Write + Send),
        observer: &mut dyn FnMut(&str, &Path),
    ) -> Result<u8, Error> {
        self.run_with([stdout, stderr], Some(observer))
    }

    fn run_with(
        &self,
        [stdout, stderr]: [&mut (dyn Write + Send); 2],
        mut observer: Option<Observer<'_>>,
    ) -> Result<u8, Error> {
        let mut lab = self.clone();
        lab.folder = fs::canonicalize(&self.folder).at(&self.folder)?;
        if lab.command.is_empty() {
            return Err(Error::Usage("the lab needs a command to run"));
        } else if lab.cpus == 0 {
            return Err(Error::Usage("the lab needs at least one CPU"));
        } else if lab.folder == Path::new("/") {
            return Err(Error::Usage(
                "the lab cannot make / writable: change to another folder",
            ));
        } else if lab.cpu == Cpu::Intel {
            bochs::check(&lab)?;
        }
        let mut deaths = 0;
        loop {
            let result = lab.attempt([stdout, stderr], &mut observer);
            let Err(error @ Error::Died { started, .. }) = &result else {
                return result;
            };
            deaths += 1;
            if deaths > lab.retries + if *started { 0 } else { BOOT_RETRIES } {
                return result;
            }
            tracing::warn!("Starting the lab again, for {error}");
        }
    }

    fn attempt(
        &self,
        outputs: [&mut (dyn Write + Send); 2],
        observer: &mut Option<Observer<'_>>,
    ) -> Result<u8, Error> {
        let image = host::image(&self.linux)?;
        // The job's file holds the environment, so nobody else may look into this folder.
        let mut private = tempfile::Builder::new();
        private.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let work = private.tempdir().at(std::env::temp_dir())?;
        let mut initrd = fs::read(image.initrd()).at(image.initrd())?;
        initrd.extend(self.job_archive(&image)?);

        // A dump gets its name when it is whole.
        let for_observer = (observer.is_some()).then(|| std::env::temp_dir().join("lab-ram"));
        let ram = self.dump_ram.as_deref().or(for_observer.as_deref());
        let ram = ram.map(temporary_beside).transpose()?;
        let tpm = self.tpm.then(Swtpm::for_qemu).transpose()?;
        let started = match self.cpu {
            Cpu::Amd => {
                let command = qemu::command(self, &image.kernel(), ram.as_deref(), tpm.as_ref())?;
                qemu::start(command, &initrd, work.path())?
            }
            Cpu::Intel => bochs::start(self, &image.kernel(), &initrd, work.path())?,
        };
        let files = (work, ram.as_deref());
        let status = session::run(self, started, files, outputs, &mut |label, ram| {
            observer.iter_mut().for_each(|observe| observe(label, ram));
        })?;
        if let Some((ram, path)) = ram.zip(self.dump_ram.as_ref()) {
            ram.persist(path).map_err(|failed| failed.error).at(path)?;
        }
        Ok(status)
    }

    /// The lab's scripts and modules, and the files that tell them what to run.
    fn job_archive(&self, image: &Image) -> Result<Vec<u8>, Error> {
        let mut words: Vec<OsString> = ["/usr/bin/env", "-i", "-C"].map(Into::into).into();
        words.extend([self.folder.clone().into(), "--".into()]);
        for (name, value) in &self.environment {
            words.push([name, value].map(OsString::as_os_str).join("=".as_ref()));
        }
        // env would take a program with "=" in its name for one more variable.
        words.extend(["/bin/sh", "-c", "exec \"$@\"", "lab"].map(Into::into));
        words.extend(self.command.iter().cloned());

        let mut script = b"exec".to_vec();
        for word in &words {
            script.push(b' ');
            script.extend(shell_quote(word));
        }
        let mut archive = Initramfs::default();
        host::complete(self, image, &mut archive)?;
        archive.file("job/command", script);
        archive.file("job/folder", self.folder.as_os_str().as_bytes());
        if self.key_module {
            let module = KeyModule::for_image(image)?.file();
            archive.file("modules/cryptvmm_key.ko", fs::read(&module).at(&module)?);
        }
        Ok(archive.finish())
    }
}

fn temporary_beside(path: &Path) -> Result<tempfile::TempPath, images::Error> {
    if path.is_dir() {
        return Err(std::io::ErrorKind::IsADirectory.into()).at(path);
    }
    let absolute = std::path::absolute(path).at(path)?;
    let file = tempfile::NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute));
    file.map(tempfile::NamedTempFile::into_temp_path).at(path)
}
