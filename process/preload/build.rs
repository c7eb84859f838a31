//! Has the loader start this library first, before any other can start a thread.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,initfirst,-z,now");
}
