//! The counters of gpusim, the GPU simulator, for tests and benchmarks. The library never looks.

/// A counter of one simulated GPU; `None` on any other machine.
#[cfg(unix)]
pub fn counter(name: &str, gpu: usize) -> Option<f64> {
    type Counter = unsafe extern "C" fn(*const std::ffi::c_char, std::ffi::c_int) -> f64;
    let program = libloading::os::unix::Library::this();
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: the simulator's CUDA driver exports this symbol with this signature, and nothing else has it.
    unsafe { Some(program.get::<Counter>(b"gpusim_counter\0").ok()?(name.as_ptr(), gpu as std::ffi::c_int)) }
}

#[cfg(not(unix))]
pub fn counter(_: &str, _: usize) -> Option<f64> {
    None
}

pub fn is_present() -> bool {
    counter("violations", 0).is_some()
}

/// How many times slower than modelled time the wall clock runs, if the simulator is modelling time.
pub fn dilation() -> Option<f64> {
    counter("dilation", 0).filter(|&factor| factor > 0.0)
}
