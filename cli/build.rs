//! Builds the two libraries of `process/` for the binary to carry.

#[path = "../scripts/carry.rs"]
mod carry;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let packages = ["cryptvmm-preload", "cryptvmm-capi"];
    carry::libraries(
        &packages,
        &["process", "memory-backend/src", "control/src/text.rs"],
    )
}
