//! Builds the PKCS#11 module for the library to carry.

#[path = "../scripts/carry.rs"]
mod carry;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    carry::libraries(
        &["cryptvmm-pkcs11"],
        &["signer/pkcs11", "signer/src/wire", "control/src/text.rs"],
    )
}
