//! Builds the two libraries of `process/` for the binary to carry.

#[path = "../scripts/carry.rs"]
mod carry;

use std::hash::{DefaultHasher, Hasher};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let packages = ["cryptvmm-preload", "cryptvmm-capi"];
    carry::libraries(
        &packages,
        &["process", "memory-backend/src", "control/src/text.rs"],
    )?;
    let mut hasher = DefaultHasher::new();
    let library = std::env::var("OUT_DIR")? + "/libcryptvmm_preload.so";
    hasher.write(&std::fs::read(library)?);
    println!("cargo::rustc-env=PRELOAD_HASH={:016x}", hasher.finish());
    Ok(())
}
