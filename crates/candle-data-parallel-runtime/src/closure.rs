//! Keeping a closure whose type is not known to be `'static`.
#![allow(unsafe_code)]

use std::ptr::NonNull;

/// `closure` as a plain function, if it captures nothing.
pub fn as_function<T, F: Fn(&str) -> T>(closure: F) -> Result<fn(&str) -> T, F> {
    if size_of::<F>() > 0 || std::mem::needs_drop::<F>() {
        return Err(closure);
    }
    // SAFETY: a value of this type was given up, and it holds no data, so it has nothing that could dangle or be
    // shared between threads. Any aligned address is one of a value without a size.
    Ok(|name| unsafe { NonNull::<F>::dangling().as_ref() }(name))
}
