//! Loads the lab's KVM again, as it is or changed.

use std::fs;
use std::path::Path;
use std::process::Command;

use integration::sh;

const INSMOD: &str = "/run/lab/bin/insmod";
const RMMOD: &str = "/run/lab/bin/rmmod";

/// The module of KVM's for this lab's CPU.
pub struct Vendor {
    name: &'static str,
    prefix: &'static str,
}

impl Vendor {
    pub fn loaded() -> Self {
        let (name, prefix) = match Path::new("/sys/module/kvm_amd").exists() {
            true => ("kvm_amd", "svm"),
            false => ("kvm_intel", "vmx"),
        };
        Self { name, prefix }
    }

    /// Unloads `kvm` too.
    pub fn unload(&self) {
        let name = self.name;
        sh(&format!("{RMMOD} {name}; {RMMOD} kvm"));
    }

    pub fn load(&self) {
        let (name, folder) = (self.name, "/run/lab/modules");
        sh(&format!(
            "{INSMOD} {folder}/*-kvm.ko; {INSMOD} {folder}/*-{name}.ko"
        ));
    }

    /// Makes it a hypervisor that the key module does not know, and so does not guard.
    pub fn disguise(self) {
        assert!(self.reload_renaming(self.name));
    }

    /// Tries a version that lacks a function which the guard needs. Returns whether that loaded.
    pub fn reload_as_unguardable(&self) -> bool {
        self.reload_renaming(&format!("{}_set_dr7", self.prefix))
    }

    fn reload_renaming(&self, name: &str) -> bool {
        let file = sh(&format!("echo /run/lab/modules/*-{}.ko", self.name));
        let mut code = fs::read(file.trim_end()).unwrap();
        let finder = aho_corasick::AhoCorasick::new([format!("{name}\0")]).unwrap();
        let ends: Vec<_> = finder.find_iter(&code).map(|found| found.end()).collect();
        assert!(!ends.is_empty(), "{name}");
        for end in ends {
            code[end - 2] = b'X';
        }
        // Without its last byte it counts as unsigned, and not as forged.
        code.pop();
        fs::write("/run/changed.ko", code).unwrap();
        sh(&format!("{RMMOD} {} || true", self.name));
        let status = Command::new(INSMOD).arg("/run/changed.ko").status();
        status.unwrap().success()
    }
}
