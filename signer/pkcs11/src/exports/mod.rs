//! The functions of PKCS#11. `sys` has the table through which C calls them.

#[forbid(unsafe_code)]
mod objects;
#[forbid(unsafe_code)]
mod session;
#[forbid(unsafe_code)]
mod signing;
#[forbid(unsafe_code)]
mod slot;
mod sys;
