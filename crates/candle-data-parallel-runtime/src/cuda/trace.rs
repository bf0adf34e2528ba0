//! Turns a [`Formula`] or a [`Map`] into a CUDA kernel, by running it on symbols.

use std::any::TypeId;
use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use candle_core::{DType, Tensor};

use super::Stream;
use super::launch::{Source, Variant, blocks_for};
use crate::kernel::{Formula, Map, Operand, Real, Scalars, arithmetic_dtype};
use crate::{Result, invalid};

thread_local! {
    /// The expression of each symbol that this thread has made since the last [`statements`].
    static EXPRESSIONS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// A local variable of the kernel that is being written: `v0`, `v1` and so on.
#[derive(Clone, Copy)]
struct Symbol(usize);

fn symbol(expression: String) -> Symbol {
    EXPRESSIONS.with_borrow_mut(|expressions| {
        expressions.push(expression);
        Symbol(expressions.len() - 1)
    })
}

/// Declares the symbols made so far, as `dtype`, and starts their numbers again.
fn statements(dtype: &str) -> String {
    EXPRESSIONS.take().iter().enumerate().map(|(index, value)| format!("{dtype} v{index} = {value};\n")).collect()
}

macro_rules! operator {
    ($($trait:ident $method:ident $sign:literal),*) => {$(
        impl $trait for Symbol {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                symbol(format!("v{} {} v{}", self.0, $sign, other.0))
            }
        }
    )*};
}
operator!(Add add "+", Sub sub "-", Mul mul "*", Div div "/");

impl Real for Symbol {
    fn constant(value: f64) -> Self {
        symbol(format!("__longlong_as_double({:#x}ull)", value.to_bits()))
    }

    fn sqrt(self) -> Self {
        symbol(format!("sqrt(v{})", self.0))
    }

    fn power(self, exponent: Self) -> Self {
        symbol(format!("power(v{}, v{})", self.0, exponent.0))
    }

    fn is_below(self, other: Self) -> Self {
        symbol(format!("v{} < v{}", self.0, other.0))
    }

    fn select(self, then: Self, otherwise: Self) -> Self {
        symbol(format!("v{} != 0 ? v{} : v{}", self.0, then.0, otherwise.0))
    }
}

/// A kernel that computes `F` on each block's first thread, because most GPUs are slow in `f64`, and then
/// runs `body`. That is given the number of results, which are in `uniforms`.
fn source<F: Formula>(scalars: Scalars<'_>, parameters: &str, body: impl FnOnce(usize) -> String) -> String {
    let mut signature = String::new();
    let mut host = Vec::new();
    for index in 0..scalars.host.len() {
        signature += &format!("f64 host{index}, ");
        host.push(symbol(format!("host{index}")));
    }
    let mut device = Vec::new();
    for (index, tensor) in scalars.device.iter().enumerate() {
        signature += &format!("const {}* device{index}, ", tensor.dtype().as_str());
        device.extend((0..tensor.elem_count()).map(|at| symbol(format!("device{index}[{at}]"))));
    }
    let results = F::evaluate(&host, &device);
    let mut formula = statements("f64");
    formula.extend(results.iter().enumerate().map(|(index, result)| format!("uniforms[{index}] = v{};\n", result.0)));
    format!(
        "extern \"C\" __global__ void traced({signature}u64 n{parameters}) {{\n__shared__ A uniforms[{} + 1];\n\
         if (threadIdx.x == 0) {{\n{formula}}}\n__syncthreads();\n{}}}\n",
        results.len(),
        body(results.len())
    )
}

fn map_source<M: Map<N>, const N: usize>(operands: [Operand<'_>; N], scalars: Scalars<'_>) -> String {
    let mut parameters = String::new();
    for (index, Operand { source, target }) in operands.into_iter().enumerate() {
        parameters += &format!(", const {}* source{index}", source.dtype().as_str());
        parameters.extend(target.map(|target| format!(", {}* target{index}", target.dtype().as_str())));
    }
    source::<M>(scalars, &parameters, |count| {
        let registers: String = (0..count).map(|index| format!("A u{index} = uniforms[{index}];\n")).collect();
        let uniforms: Vec<Symbol> = (0..count).map(|index| symbol(format!("u{index}"))).collect();
        let results = M::apply(&uniforms, std::array::from_fn(|index| symbol(format!("load(source{index}[i])"))));
        let written = (0..N).filter(|&index| operands[index].target.is_some());
        let stores: String =
            written.map(|index| format!("store(target{index} + i, v{});\n", results[index].0)).collect();
        format!("{registers}EACH(i, n) {{\n{}{stores}}}\n", statements("A"))
    })
}

impl Stream {
    pub fn evaluate<F: Formula>(&self, target: &Tensor, scalars: Scalars<'_>) -> Result<()> {
        if target.dtype() != DType::F64 {
            invalid!("a formula gives F64, not {:?}", target.dtype());
        }
        let body = |count| format!("EACH(i, n) if (i < {count}) target[i] = uniforms[i];\n");
        let write_source = || source::<F>(scalars, ", f64* target", body);
        self.launch_traced::<F>(DType::F64, scalars, &[Some(target)], target.elem_count(), write_source)
    }

    pub fn map<M: Map<N>, const N: usize>(&self, operands: [Operand<'_>; N], scalars: Scalars<'_>) -> Result<()> {
        let first = operands[0].source;
        let tensors: Vec<_> = operands.iter().flat_map(|operand| [Some(operand.source), operand.target]).collect();
        let write_source = || map_source::<M, N>(operands, scalars);
        self.launch_traced::<M>(arithmetic_dtype(first.dtype()), scalars, &tensors, first.elem_count(), write_source)
    }

    /// `tensors` are the kernel's parameters after `n`, of which it touches `len` elements each.
    fn launch_traced<F: Formula>(
        &self,
        arithmetic: DType,
        scalars: Scalars<'_>,
        tensors: &[Option<&Tensor>],
        len: usize,
        source: impl FnOnce() -> String,
    ) -> Result<()> {
        let mut variant = Variant {
            source: Source::Traced(TypeId::of::<F>()),
            arithmetic,
            tensors: vec![(None, scalars.host.len())],
        };
        let mut words: Vec<u64> = scalars.host.iter().map(|value| value.to_bits()).collect();
        for tensor in scalars.device {
            variant.tensors.push((Some(tensor.dtype()), tensor.elem_count()));
            words.push(self.address(tensor, tensor.dtype(), 1)?);
        }
        words.push(len as u64);
        for tensor in tensors {
            variant.tensors.push((tensor.map(Tensor::dtype), 0));
            words.extend(tensor.map(|tensor| self.address(tensor, tensor.dtype(), len)).transpose()?);
        }
        let function = self.function(variant, "traced", source)?;
        let parameters: Vec<&[u64]> = words.iter().map(std::slice::from_ref).collect();
        // SAFETY: the source was written for tensors of these types and for scalars of these lengths, which
        // are all in the variant. Symbols cannot index, so it touches only those scalars and `len` elements.
        unsafe { self.launch(&function, blocks_for(len), &parameters) }
    }
}
