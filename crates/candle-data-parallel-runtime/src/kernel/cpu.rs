//! The kernels on the CPU: loops that vectorise, in chunks under rayon. The chunks have a fixed
//! size, so results do not depend on the number of threads.

use std::cell::Cell;
use std::ops::Range;

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Storage, StorageRef, Tensor, WithDType};
use rayon::prelude::*;

use super::{Formula, Map, Operand, Real, Scalars, arithmetic_dtype};
use crate::{Result, Route, copy_into, invalid};

/// Small enough to stay in the cache between the passes over it.
const CHUNK: usize = 16 << 10;
/// A map copies this many elements of each operand to the stack, where it can treat all alike.
const BLOCK: usize = 256;

pub(super) trait Element: WithDType {
    fn slice_mut(storage: &mut CpuStorage) -> Option<&mut [Self]>;
}

macro_rules! element {
    ($($type:ty: $variant:ident),*) => {$(
        impl Element for $type {
            fn slice_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
                if let CpuStorage::$variant(values) = storage { Some(values) } else { None }
            }
        }
    )*};
}
element!(i64: I64, f32: F32, f64: F64);

/// A contiguous tensor's elements, locked for reading.
pub struct ReadGuard<'a>(StorageRef<'a>, &'a Layout);

impl<'a> ReadGuard<'a> {
    /// Locks `tensor`.
    pub fn of(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self(storage, layout)
    }

    fn place(&self) -> Result<(&CpuStorage, Range<usize>)> {
        match (&*self.0, self.1.contiguous_offsets()) {
            (Storage::Cpu(storage), Some((start, end))) => Ok((storage, start..end)),
            _ => invalid!("expected a contiguous tensor on the CPU"),
        }
    }

    /// Fails unless the tensor is a contiguous one of `T`, on the CPU.
    pub fn values<T: WithDType>(&self) -> Result<&[T]> {
        let (storage, range) = self.place()?;
        Ok(&storage.as_slice()?[range])
    }

    #[allow(unsafe_code)]
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        fn bytes_of<T: WithDType>(values: &[T]) -> &[u8] {
            // SAFETY: candle's element types are plain numbers without padding.
            unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
        }
        let (storage, range) = self.place()?;
        macro_rules! bytes {
            ($($variant:ident)*) => { match storage {
                $(CpuStorage::$variant(values) => Ok(bytes_of(&values[range])),)*
                _ => invalid!("tensors of less than a byte an element are not supported"),
            }};
        }
        bytes!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    }
}

/// Runs `work` on a contiguous tensor's elements, which candle lends only to an in-place operation.
fn edit<T: Element>(tensor: &Tensor, work: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    type Work<'a, T> = Box<dyn FnOnce(&mut [T]) -> Result<()> + 'a>;
    struct InPlace<'a, T>(Cell<Option<Work<'a, T>>>);
    impl<T: Element> InplaceOp1 for InPlace<'_, T> {
        fn name(&self) -> &'static str {
            "data-parallel-kernel"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            match (T::slice_mut(storage), layout.contiguous_offsets(), self.0.take()) {
                (Some(values), Some((start, end)), Some(work)) => Ok(work(&mut values[start..end])?),
                _ => invalid!("expected a contiguous tensor of {:?}", T::DTYPE),
            }
        }
    }
    Ok(tensor.inplace_op1(&InPlace(Cell::new(Some(Box::new(work)))))?)
}

pub(super) fn write(target: &Tensor, values: &[f64]) -> Result<()> {
    copy_into(&target.narrow(0, 0, values.len())?, &Tensor::new(values, target.device())?, Route::Direct)
}

pub(super) fn convert(target: &Tensor, source: &Tensor, condition: Option<&Tensor>) -> Result<()> {
    match condition {
        Some(condition) if condition.get(0)?.to_scalar::<f64>()? == 0.0 => Ok(()),
        _ => copy_into(target, &source.to_dtype(target.dtype())?, Route::Direct),
    }
}

pub(super) fn sum(target: &Tensor, terms: &[Tensor], scale: f64, squares: Option<&Tensor>) -> Result<()> {
    let wide = arithmetic_dtype(target.dtype());
    if target.dtype() != wide {
        let total = target.to_dtype(wide)?;
        return sum(&total, terms, scale, squares).and_then(|()| convert(target, &total, None));
    }
    let is_in_place = terms[0].id() == target.id();
    // A later term that is the target itself must be read before the target is written.
    let readable = |term: &Tensor| if term.id() == target.id() { term.force_contiguous() } else { term.to_dtype(wide) };
    let others = terms[usize::from(is_in_place)..].iter().map(readable);
    let others = others.collect::<candle_core::Result<Vec<_>>>()?;
    let sum_as = if wide == DType::F64 { sum_as::<f64> } else { sum_as::<f32> };
    sum_as(target, is_in_place, &others, scale, squares)
}

fn sum_as<T: Element + Real>(
    target: &Tensor,
    is_in_place: bool,
    others: &[Tensor],
    scale: f64,
    squares: Option<&Tensor>,
) -> Result<()> {
    let guards: Vec<_> = others.iter().map(ReadGuard::of).collect();
    let others = guards.iter().map(ReadGuard::values::<T>).collect::<Result<Vec<_>>>()?;
    let sum_chunk = |(index, chunk): (usize, &mut [T])| {
        if !is_in_place {
            chunk.fill(T::constant(0.0));
        }
        for other in &others {
            chunk.iter_mut().zip(&other[index * CHUNK..]).for_each(|(to, from)| *to += *from);
        }
        if scale != 1.0 {
            chunk.iter_mut().for_each(|value| *value *= T::constant(scale));
        }
        if squares.is_some() { sum_of_squares(chunk) } else { 0.0 }
    };
    edit(target, |target: &mut [T]| {
        let parts: Vec<f64> = target.par_chunks_mut(CHUNK).enumerate().map(sum_chunk).collect();
        squares.map_or(Ok(()), |squares| write(squares, &[parts.iter().sum()]))
    })
}

fn sum_of_squares<T: Element>(values: &[T]) -> f64 {
    let square = |value: &T| value.to_f64().powi(2);
    // Separate running sums, which the compiler may keep in vector registers.
    let mut sums = [0.0; 8];
    let (groups, rest) = values.as_chunks::<8>();
    for group in groups {
        sums.iter_mut().zip(group).for_each(|(sum, value)| *sum += square(value));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}

pub(super) fn checksum(total: &Tensor, source: &Tensor, salt: u32, factor: i64) -> Result<()> {
    const MIX: u32 = 0x9e37_79b1;
    let hash_chunk = |(index, chunk): (usize, &[u8])| {
        let mut weight = ((index * CHUNK) as u32).wrapping_add(salt).wrapping_mul(MIX);
        let term = |word: u32| {
            weight = weight.wrapping_add(MIX);
            u64::from(word) * u64::from(weight | 1)
        };
        let (words, rest) = chunk.as_chunks::<4>();
        let words = words.iter().map(|word| u32::from_le_bytes(*word)).chain(rest.iter().map(|&byte| byte.into()));
        words.map(term).fold(0, u64::wrapping_add)
    };
    let hash = ReadGuard::of(source)
        .bytes()?
        .par_chunks(4 * CHUNK)
        .enumerate()
        .map(hash_chunk)
        .reduce(|| 0, u64::wrapping_add);
    edit(total, |total: &mut [i64]| {
        total.iter_mut().for_each(|total| *total = total.wrapping_add((hash as i64).wrapping_mul(factor)));
        Ok(())
    })
}

pub(super) fn evaluate<F: Formula>(scalars: Scalars<'_>) -> Result<Vec<f64>> {
    let device = scalars.device.iter().map(|tensor| tensor.to_dtype(DType::F64)?.to_vec1::<f64>());
    Ok(F::evaluate(scalars.host, &device.collect::<candle_core::Result<Vec<_>>>()?.concat()))
}

/// The elements of one operand of a map.
enum Column<'a, A> {
    Read(&'a [A]),
    Written(&'a mut [A]),
}

pub(super) fn map<A: Element + Real, M: Map<N>, const N: usize>(
    operands: [Operand<'_>; N],
    scalars: Scalars<'_>,
) -> Result<()> {
    let uniforms: Vec<A> = evaluate::<M>(scalars)?.into_iter().map(A::constant).collect();
    // The loop works in place and in one type. Any other operand goes through a copy.
    let mut tensors = Vec::new();
    for Operand { source, target } in operands {
        let needs_copy = source.dtype() == A::DTYPE && target.is_some_and(|target| target.id() != source.id());
        let tensor = if needs_copy { source.force_contiguous()? } else { source.to_dtype(A::DTYPE)? };
        tensors.push((tensor, target));
    }
    with_columns(&tensors, Vec::new(), &|columns| {
        let mut chunks: Vec<Vec<Column<'_, A>>> = Vec::new();
        chunks.resize_with(operands[0].source.elem_count().div_ceil(CHUNK), Vec::new);
        for column in columns {
            match column {
                Column::Read(all) => {
                    all.chunks(CHUNK).zip(&mut chunks).for_each(|(one, to)| to.push(Column::Read(one)))
                }
                Column::Written(all) => {
                    all.chunks_mut(CHUNK).zip(&mut chunks).for_each(|(one, to)| to.push(Column::Written(one)))
                }
            }
        }
        chunks.par_iter_mut().for_each(|chunk| map_chunk::<A, M, N>(&uniforms, chunk));
    })?;
    tensors.iter().try_for_each(|(result, target)| match target {
        Some(target) if target.id() != result.id() => convert(target, result, None),
        _ => Ok(()),
    })
}

/// Locks each tensor in turn, for writing if it has a target, and runs `work` with all of them locked.
fn with_columns<A: Element>(
    tensors: &[(Tensor, Option<&Tensor>)],
    locked: Vec<Column<'_, A>>,
    work: &dyn Fn(Vec<Column<'_, A>>),
) -> Result<()> {
    let Some(((tensor, target), rest)) = tensors.split_first() else {
        work(locked);
        return Ok(());
    };
    let go_on = |column: Column<'_, A>| {
        let mut locked: Vec<Column<'_, A>> = locked;
        locked.push(column);
        with_columns(rest, locked, work)
    };
    match target {
        Some(_) => edit(tensor, |values| go_on(Column::Written(values))),
        None => go_on(Column::Read(ReadGuard::of(tensor).values()?)),
    }
}

fn map_chunk<A: Element + Real, M: Map<N>, const N: usize>(uniforms: &[A], columns: &mut [Column<'_, A>]) {
    fn values<'a, A>(column: &'a Column<'_, A>) -> &'a [A] {
        match column {
            Column::Read(values) => values,
            Column::Written(values) => values,
        }
    }
    let len = values(&columns[0]).len();
    let mut blocks = [[A::constant(0.0); BLOCK]; N];
    for start in (0..len).step_by(BLOCK) {
        let count = BLOCK.min(len - start);
        for (block, column) in blocks.iter_mut().zip(&*columns) {
            block[..count].copy_from_slice(&values(column)[start..][..count]);
        }
        for at in 0..count {
            let results = M::apply(uniforms, std::array::from_fn(|operand| blocks[operand][at]));
            blocks.iter_mut().zip(results).for_each(|(block, result)| block[at] = result);
        }
        for (block, column) in blocks.iter().zip(&mut *columns) {
            if let Column::Written(values) = column {
                values[start..][..count].copy_from_slice(&block[..count]);
            }
        }
    }
}
