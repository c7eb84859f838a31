//! Finds libcrypto's functions.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::LazyLock;

use super::heap;
use crate::Error;

/// Any of its objects.
pub(super) type Object = *mut c_void;
pub(super) type AskPassphrase = extern "C" fn(*mut u8, c_int, c_int, Object) -> c_int;
pub(super) type GetString =
    unsafe extern "C" fn(Object, *const c_char, *mut u8, usize, *mut usize) -> c_int;

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error("{0}")]
    NotLoaded(String),
    #[error("it has no {0}")]
    Missing(&'static str),
    #[error("this process is using it already")]
    InUse,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn find_all(handle: Object) -> Result<Library, LoadError> {
            Ok(Library {
                $($name: {
                    let name = concat!(stringify!($name), "\0");
                    // SAFETY: the name ends in a NUL, and the type is that of OpenSSL 3's headers.
                    unsafe {
                        let address = libc::dlsym(handle, name.as_ptr().cast());
                        std::mem::transmute::<Object, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(address)
                    }
                    .ok_or(LoadError::Missing(stringify!($name)))?
                },)*
            })
        }
    };
}

functions! {
    CRYPTO_set_mem_functions(
        unsafe extern "C" fn(usize, *const c_char, c_int) -> Object,
        unsafe extern "C" fn(Object, usize, *const c_char, c_int) -> Object,
        unsafe extern "C" fn(Object, *const c_char, c_int)
    ) -> c_int;
    OPENSSL_init_crypto(u64, Object) -> c_int;
    OPENSSL_thread_stop();
    ERR_clear_error();
    RAND_bytes(*mut u8, c_int) -> c_int;
    RAND_priv_bytes(*mut u8, c_int) -> c_int;

    BIO_s_mem() -> Object;
    BIO_new(Object) -> Object;
    BIO_new_mem_buf(*const u8, c_int) -> Object;
    BIO_read(Object, *mut u8, c_int) -> c_int;
    BIO_free_all(Object);
    PEM_read_bio_PrivateKey(Object, Object, AskPassphrase, Object) -> Object;
    PEM_write_bio_PKCS8PrivateKey(Object, Object, Object, Object, c_int, Object, Object) -> c_int;
    d2i_PKCS8PrivateKey_bio(Object, Object, AskPassphrase, Object) -> Object;
    d2i_AutoPrivateKey(Object, *mut *const u8, c_long) -> Object;
    i2d_PrivateKey(Object, *mut *mut u8) -> c_int;
    EVP_PKEY_get0_type_name(Object) -> *const c_char;
    EVP_PKEY_get_int_param(Object, *const c_char, *mut c_int) -> c_int;
    EVP_PKEY_get_utf8_string_param(Object, *const c_char, *mut u8, usize, *mut usize) -> c_int;
    EVP_PKEY_get_octet_string_param(Object, *const c_char, *mut u8, usize, *mut usize) -> c_int;
    EVP_PKEY_get_bn_param(Object, *const c_char, *mut Object) -> c_int;
    EVP_PKEY_free(Object);
    EVP_PKEY_CTX_new(Object, Object) -> Object;
    EVP_PKEY_CTX_new_from_name(Object, *const c_char, *const c_char) -> Object;
    EVP_PKEY_CTX_ctrl_str(Object, *const c_char, *const c_char) -> c_int;
    EVP_PKEY_CTX_free(Object);
    EVP_PKEY_keygen_init(Object) -> c_int;
    EVP_PKEY_generate(Object, *mut Object) -> c_int;
    EVP_PKEY_pairwise_check(Object) -> c_int;
    i2d_PUBKEY(Object, *mut *mut u8) -> c_int;
    BN_bin2bn(*const u8, c_int, Object) -> Object;
    BN_bn2binpad(Object, *mut u8, c_int) -> c_int;
    BN_sub_word(Object, c_ulong) -> c_int;
    BN_nnmod(Object, Object, Object, Object) -> c_int;
    BN_free(Object);
    BN_CTX_new() -> Object;
    BN_CTX_free(Object);

    d2i_X509(Object, *mut *const u8, c_long) -> Object;
    i2d_X509(Object, *mut *mut u8) -> c_int;
    i2d_X509_NAME(Object, *mut *mut u8) -> c_int;
    i2d_ASN1_INTEGER(Object, *mut *mut u8) -> c_int;
    X509_get_subject_name(Object) -> Object;
    X509_get_issuer_name(Object) -> Object;
    X509_get0_serialNumber(Object) -> Object;
    X509_get0_notAfter(Object) -> Object;
    X509_get_pubkey(Object) -> Object;
    X509_subject_name_hash(Object) -> c_ulong;
    X509_issuer_name_hash(Object) -> c_ulong;
    X509_free(Object);
    ASN1_TIME_to_tm(Object, *mut libc::tm) -> c_int;
    d2i_PKCS12(Object, *mut *const u8, c_long) -> Object;
    PKCS12_parse(Object, *const c_char, *mut Object, *mut Object, *mut Object) -> c_int;
    PKCS12_mac_present(Object) -> c_int;
    PKCS12_set_mac(Object, *const c_char, c_int, *mut u8, c_int, c_int, Object) -> c_int;
    PKCS12_free(Object);
    OPENSSL_sk_pop(Object) -> Object;
    OPENSSL_sk_free(Object);
    OSSL_LIB_CTX_new() -> Object;
    OSSL_LIB_CTX_set0_default(Object) -> Object;
    OSSL_LIB_CTX_free(Object);
    OSSL_PROVIDER_load(Object, *const c_char) -> Object;
    OSSL_PROVIDER_unload(Object) -> c_int;

    EVP_MD_CTX_new() -> Object;
    EVP_MD_CTX_free(Object);
    EVP_DigestSignInit(Object, Object, Object, Object, Object) -> c_int;
    EVP_DigestSign(Object, *mut u8, *mut usize, *const u8, usize) -> c_int;
    EVP_sha256() -> Object;
    EVP_sha384() -> Object;
    EVP_sha512() -> Object;
    EVP_MD_get_type(Object) -> c_int;
    d2i_RSAPrivateKey(Object, *mut *const u8, c_long) -> Object;
    RSA_padding_add_PKCS1_PSS_mgf1(Object, *mut u8, *const u8, Object, Object, c_int) -> c_int;
    RSA_private_encrypt(c_int, *const u8, *mut u8, Object, c_int) -> c_int;
    RSA_sign(c_int, *const u8, c_uint, *mut u8, *mut c_uint, Object) -> c_int;
    RSA_free(Object);
    d2i_ECPrivateKey(Object, *mut *const u8, c_long) -> Object;
    ECDSA_do_sign(*const u8, c_int, Object) -> Object;
    ECDSA_SIG_get0(Object, *mut Object, *mut Object);
    ECDSA_SIG_free(Object);
    EC_KEY_free(Object);
}

pub(super) fn library() -> Result<&'static Library, Error> {
    static LIBRARY: LazyLock<Result<Library, LoadError>> = LazyLock::new(load);
    let library = LIBRARY.as_ref();
    library.map_err(|cause| Error::NoLibrary(cause.to_string()))
}

fn load() -> Result<Library, LoadError> {
    /// The host's settings might name our own module as an engine.
    const NO_LOAD_CONFIG: u64 = 0x80;
    /// Threads may still be signing when the process exits.
    const NO_ATEXIT: u64 = 0x8_0000;
    // SAFETY: the name ends in a NUL, and after a failure `dlerror` gives a string.
    let handle = unsafe {
        match libc::dlopen(c"libcrypto.so.3".as_ptr(), libc::RTLD_NOW) {
            handle if !handle.is_null() => handle,
            _ => {
                let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                return Err(LoadError::NotLoaded(cause.into()));
            }
        }
    };
    let library = find_all(handle)?;
    // SAFETY: the three behave as `malloc`, `realloc` and `free`, and the settings may be null.
    let is_ready = unsafe {
        (library.CRYPTO_set_mem_functions)(heap::allocate, heap::reallocate, heap::free) == 1
            && (library.OPENSSL_init_crypto)(NO_LOAD_CONFIG | NO_ATEXIT, std::ptr::null_mut()) == 1
    };
    is_ready.then_some(library).ok_or(LoadError::InUse)
}

/// An object, and the function that frees it.
pub(super) struct Owned(pub(super) Object, unsafe extern "C" fn(Object));

impl Owned {
    /// # Safety
    /// `object` must be null, or the caller's to `free`.
    pub(super) unsafe fn new(object: Object, free: unsafe extern "C" fn(Object)) -> Option<Self> {
        (!object.is_null()).then(|| Self(object, free))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouched for it.
        unsafe { self.1(self.0) }
    }
}

/// What one of the `i2d` functions makes of `object`.
///
/// # Safety
/// `object` must be of the type that `write` takes.
pub(super) unsafe fn to_der(
    write: unsafe extern "C" fn(Object, *mut *mut u8) -> c_int,
    object: Object,
) -> Option<Vec<u8>> {
    // SAFETY: with null it only tells the length.
    let len = unsafe { write(object, std::ptr::null_mut()) };
    let mut der = vec![0; len.try_into().ok()?];
    // SAFETY: `der` has that length.
    let written = unsafe { write(object, &mut der.as_mut_ptr()) };
    (written == len).then_some(der)
}

/// A length as C takes it. None here comes near the limit.
pub(super) fn int(len: usize) -> c_int {
    len.try_into().unwrap_or(c_int::MAX)
}
