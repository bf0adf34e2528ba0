//! Launches the kernels of `kernels.cu`, which `crate::kernel` documents.

use candle_core::{DType, Tensor};
use cudarc::driver::CudaFunction;

use super::Stream;
use super::launch::{Source, Variant, blocks_for};
use crate::kernel::arithmetic_dtype;
use crate::{MAX_DEVICES, Result};

impl Stream {
    fn kernel(&self, name: &'static str, read: DType, written: DType) -> Result<CudaFunction> {
        let arithmetic = arithmetic_dtype(if read == DType::F64 { read } else { written });
        let tensors = vec![(Some(read), 0), (Some(written), 0)];
        self.function(Variant { source: Source::BuiltIn, arithmetic, tensors }, name, || {
            let types = format!("#define X {}\n#define Y {}\n", read.as_str(), written.as_str());
            format!("{types}#define MOST_TERMS {MAX_DEVICES}\n{}", include_str!("kernels.cu"))
        })
    }

    pub fn convert(&self, target: &Tensor, source: &Tensor, condition: Option<&Tensor>) -> Result<()> {
        let len = target.elem_count();
        let read = if condition.is_some() { target.dtype() } else { source.dtype() };
        let to = self.address(target, target.dtype(), len)?;
        let from = self.address(source, read, len)?;
        let condition = condition.map_or(Ok(0), |condition| self.address(condition, DType::F64, 1))?;
        let kernel = self.kernel("convert", read, target.dtype())?;
        // SAFETY: the signature of `convert`; `address` checked every length and type.
        unsafe { self.launch(&kernel, blocks_for(len), &[&[to], &[from], &[len as u64], &[condition]]) }
    }

    pub fn sum(&self, target: &Tensor, terms: &[Tensor], scale: f64, squares: Option<&Tensor>) -> Result<usize> {
        let len = target.elem_count();
        let blocks = blocks_for(len);
        let mut from = [0; MAX_DEVICES];
        for (index, term) in terms.iter().enumerate() {
            from[index] = self.address(term, terms[0].dtype(), len)?;
        }
        let to = self.address(target, target.dtype(), len)?;
        let squares = squares.map_or(Ok(0), |squares| self.address(squares, DType::F64, blocks))?;
        let kernel = self.kernel("sum", terms[0].dtype(), target.dtype())?;
        let parameters: [&[u64]; 6] =
            [&[to], &from, &[terms.len() as u64], &[len as u64], &[scale.to_bits()], &[squares]];
        // SAFETY: the signature of `sum`; `address` checked every length and type.
        unsafe { self.launch(&kernel, blocks, &parameters) }.map(|()| blocks)
    }

    pub fn total(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        let to = self.address(target, DType::F64, 1)?;
        let from = self.address(source, DType::F64, 0)?;
        let kernel = self.kernel("total", DType::F32, DType::F32)?;
        // SAFETY: the signature of `total`; the length is the source's own.
        unsafe { self.launch(&kernel, 1, &[&[to], &[from], &[source.elem_count() as u64]]) }
    }

    pub fn checksum(&self, total: &Tensor, source: &Tensor, salt: u32, factor: i64) -> Result<()> {
        let total = self.address(total, DType::I64, 1)?;
        let from = self.local_span(source)?;
        let (name, words) = match source.dtype().size_in_bytes() {
            1 => ("checksum8", from.bytes),
            2 => ("checksum16", from.bytes / 2),
            _ => ("checksum32", from.bytes / 4),
        };
        let kernel = self.kernel(name, DType::F32, DType::F32)?;
        let parameters: [&[u64]; 5] = [&[total], &[from.address], &[words as u64], &[salt.into()], &[factor as u64]];
        // SAFETY: the signature of the three checksums; a word is no wider than an element, so it is aligned.
        unsafe { self.launch(&kernel, blocks_for(words), &parameters) }
    }
}
