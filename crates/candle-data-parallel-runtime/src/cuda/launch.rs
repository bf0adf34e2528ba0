//! Compiles kernels with NVRTC, once a process, and launches them.

use std::any::TypeId;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::LazyLock;

use candle_core::{DType, Tensor};
use cudarc::driver::{CudaFunction, result};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};
use parking_lot::Mutex;

use super::Stream;
use crate::kernel::{Argument, Kernel, MOST_BLOCKS, THREADS, arithmetic_dtype};
use crate::{Error, Result, invalid};

/// What a kernel's text comes from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    BuiltIn,
    /// The arithmetic of this Rust type.
    Traced(TypeId),
    /// The [`Kernel`] at this address.
    Written(usize),
}

/// Everything that a kernel's source depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub source: Source,
    pub arithmetic: DType,
    /// The types of the tensors that the kernel is given, with a length where the source has one.
    pub tensors: Vec<(Option<DType>, usize)>,
}

/// The kernels that one GPU has loaded.
pub(super) type Functions = HashMap<(Variant, &'static str), CudaFunction>;

fn compile(variant: &Variant, source: impl FnOnce() -> String) -> Result<Ptx> {
    static COMPILED: LazyLock<Mutex<HashMap<Variant, Ptx>>> = LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock();
    if let Some(ptx) = compiled.get(variant) {
        return Ok(ptx.clone());
    }
    let arithmetic = variant.arithmetic.as_str();
    let text =
        format!("#define A {arithmetic}\n#define THREADS {THREADS}\n{}{}", include_str!("prelude.cuh"), source());
    // Without fused multiply-adds, two variants of the same arithmetic agree bit for bit.
    let options = CompileOptions { fmad: Some(false), ..Default::default() };
    let ptx = compile_ptx_with_opts(text, options).map_err(|error| Error::Device {
        device: "cuda".into(),
        message: format!("NVRTC could not compile a kernel: {error}"),
    })?;
    Ok(compiled.entry(variant.clone()).or_insert(ptx).clone())
}

/// As few blocks as give every thread the same number of elements.
pub(super) fn blocks_for(len: usize) -> usize {
    let rounds = len.div_ceil(THREADS * MOST_BLOCKS).max(1);
    len.div_ceil(THREADS * rounds).max(1)
}

impl Stream {
    /// The address of a tensor on this GPU, after checking that a kernel would stay inside it.
    pub(super) fn address(&self, tensor: &Tensor, dtype: DType, len: usize) -> Result<u64> {
        if tensor.dtype() != dtype || tensor.elem_count() < len {
            invalid!("a kernel needs {len} values of {dtype:?}, got {:?} of {:?}", tensor.shape(), tensor.dtype());
        }
        Ok(self.local_span(tensor)?.address)
    }

    /// The kernel `name` of `variant`. `source` is called only if that has never been compiled.
    pub(super) fn function(
        &self,
        variant: Variant,
        name: &'static str,
        source: impl FnOnce() -> String,
    ) -> Result<CudaFunction> {
        let key = (variant, name);
        let mut functions = self.gpu.functions.lock();
        if let Some(function) = functions.get(&key) {
            return Ok(function.clone());
        }
        let ptx = compile(&key.0, source)?;
        let function = self.gpu.call("loading a kernel", || self.gpu.context.load_module(ptx)?.load_function(name))?;
        Ok(functions.entry(key).or_insert(function).clone())
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    pub unsafe fn launch_source(
        &self,
        kernel: &'static Kernel,
        name: &'static str,
        dtype: DType,
        blocks: usize,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let word = |argument: &Argument<'_>| match *argument {
            Argument::Values(tensor) | Argument::Optional(Some(tensor)) => self.address(tensor, tensor.dtype(), 0),
            Argument::Optional(None) => Ok(0),
            Argument::Count(count) => Ok(count as u64),
            Argument::Float(value) => Ok(value.to_bits()),
        };
        let words = arguments.iter().map(word).collect::<Result<Vec<_>>>()?;
        let source = Source::Written(std::ptr::from_ref(kernel).addr());
        let variant = Variant { source, arithmetic: arithmetic_dtype(dtype), tensors: vec![(Some(dtype), 0)] };
        let function =
            self.function(variant, name, || format!("typedef {} T;\n{}", dtype.as_str(), kernel.source.concat()))?;
        // SAFETY: the caller vouches for the arguments, each of which is one word.
        unsafe { self.launch(&function, blocks, &words.iter().map(std::slice::from_ref).collect::<Vec<_>>()) }
    }

    /// Launches a kernel whose every parameter is one or more 64-bit words.
    ///
    /// # Safety
    /// `parameters` match the kernel's signature, and each address covers what the kernel touches.
    pub(super) unsafe fn launch(&self, function: &CudaFunction, blocks: usize, parameters: &[&[u64]]) -> Result<()> {
        let mut pointers: Vec<*mut c_void> = parameters.iter().map(|words| words.as_ptr().cast_mut().cast()).collect();
        let grid = (blocks as u32, 1, 1);
        // SAFETY: the caller vouches for the parameters, which the driver copies before it returns.
        self.gpu.call("launching a kernel", || unsafe {
            result::launch_kernel(function.cu_function(), grid, (THREADS as u32, 1, 1), 0, self.raw(), &mut pointers)
        })
    }
}
