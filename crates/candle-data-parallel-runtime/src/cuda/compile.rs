//! Compiles CUDA C++ with NVRTC for one kind of GPU, and keeps the result on disk for later runs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts, sys};
use parking_lot::Mutex;

use crate::{Error, Result, replace_file};

/// The version of the NVRTC library, numbered as the driver's: 13000 is 13.0.
pub(super) fn nvrtc_version() -> i32 {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the call writes two integers.
    unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) };
    1000 * major + 10 * minor
}

/// The newest architecture that both NVRTC and a GPU of this compute capability know.
fn architecture_for(capability: usize) -> usize {
    let mut count = 0;
    // SAFETY: the first call writes one integer, and the second as many as that says.
    let known = unsafe {
        sys::nvrtcGetNumSupportedArchs(&raw mut count);
        let mut known = vec![0; count as usize];
        sys::nvrtcGetSupportedArchs(known.as_mut_ptr());
        known
    };
    known.into_iter().map(|known| known as usize).filter(|&known| known <= capability).max().unwrap_or(capability)
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A cached file starts with this line, so that a damaged one is compiled again, and never runs.
fn seal_of(ptx: &str) -> String {
    format!("// {:016x}\n", hash_of(ptx))
}

fn cache_file(text: &str, options: &[String]) -> Option<PathBuf> {
    let name = format!("{:016x}.ptx", hash_of((text, options, nvrtc_version())));
    Some(dirs::cache_dir()?.join("candle-data-parallel").join("kernels").join(name))
}

/// Without `fuses`, no product and sum become one operation.
pub(super) fn compile(text: &str, capability: usize, fuses: bool) -> Result<Ptx> {
    // The GPUs' threads all ask for a new kernel at once, and all but the first find it on disk.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _lock = ONE_AT_A_TIME.lock();
    let architecture = format!("--gpu-architecture=compute_{}", architecture_for(capability));
    let options = vec![architecture, "--std=c++17".into(), "-default-device".into(), format!("--fmad={fuses}")];
    let file = cache_file(text, &options);
    let cached = file.as_ref().and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
    if let Some((_, ptx)) = cached.split_once('\n').filter(|(_, ptx)| cached.starts_with(&seal_of(ptx))) {
        return Ok(Ptx::from_src(ptx));
    }
    tracing::debug!(target: "candle_data_parallel", "compiling a kernel");
    let ptx = compile_ptx_with_opts(text, CompileOptions { options, ..Default::default() }).map_err(|error| {
        Error::Device { device: "cuda".into(), message: format!("NVRTC could not compile a kernel: {error}") }
    })?;
    if let Some(file) = file {
        // A cache that cannot be written only costs time.
        let source = ptx.to_src();
        let _ = file.parent().map(std::fs::create_dir_all);
        let _ = replace_file(&file, |mut file| write!(file, "{}{source}", seal_of(&source)));
    }
    Ok(ptx)
}
