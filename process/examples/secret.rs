//! Reads a secret from stdin straight into encrypted memory, and seals it until it is needed.

use std::fs::File;
use std::io::{Read, stdin};
use std::os::fd::AsFd;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let heap = process::Heap::new(1 << 20, 128)?;
    let mut secret = heap.bytes(4096)?;
    // `stdin()` itself would keep a copy in its buffer.
    let len = File::from(stdin().as_fd().try_clone_to_owned()?).read(&mut secret)?;
    secret.resize(len)?;

    heap.seal()?;
    println!("{} pages of plaintext", heap.stats().resident);
    let digits = secret.iter().filter(|byte| byte.is_ascii_digit()).count();
    println!("{len} bytes, {digits} digits");
    Ok(())
}
