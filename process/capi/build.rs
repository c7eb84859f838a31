//! Names the library, and keeps it loaded: its threads outlive a `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcryptvmm.so.0,-z,nodelete");
}
