//! The elements of CPU tensors, as slices.

use std::ops::Range;

use candle_core::{CpuStorage, Layout, Storage, StorageMutRef, StorageRef, Tensor, WithDType};
use parking_lot::RwLock;

use crate::{Result, invalid};

/// A type whose tensors can be written in place.
pub trait Element: WithDType {
    /// All of a storage of this type.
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

/// The lock that every operation of candle's takes on a tensor's memory, and on all views of it.
pub(crate) fn lock_of(tensor: &Tensor) -> &RwLock<Storage> {
    StorageRef::rwlock(&tensor.storage_and_layout().0)
}

/// From a tensor's first element to its last, whatever its strides.
fn extent(layout: &Layout) -> Range<usize> {
    let last: usize =
        layout.dims().iter().zip(layout.stride()).map(|(len, stride)| len.saturating_sub(1) * stride).sum();
    if layout.shape().elem_count() == 0 { 0..0 } else { layout.start_offset()..layout.start_offset() + last + 1 }
}

fn check_contiguous(layout: &Layout) -> Result<()> {
    if !layout.is_contiguous() {
        invalid!("expected a contiguous tensor");
    }
    Ok(())
}

/// A tensor's elements, locked for reading.
pub struct ReadGuard<'a>(StorageRef<'a>, &'a Layout);

impl<'a> ReadGuard<'a> {
    /// Locks `tensor`.
    pub fn of(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self(storage, layout)
    }

    fn storage(&self) -> Result<&CpuStorage> {
        let Storage::Cpu(storage) = &*self.0 else { invalid!("expected a tensor on the CPU") };
        Ok(storage)
    }

    /// Fails unless the tensor is a contiguous one of `T`, on the CPU.
    pub fn values<T: WithDType>(&self) -> Result<&[T]> {
        check_contiguous(self.1).and_then(|()| self.view())
    }

    /// The memory that a tensor with any strides spans.
    pub fn view<T: WithDType>(&self) -> Result<&[T]> {
        Ok(&self.storage()?.as_slice()?[extent(self.1)])
    }

    #[allow(unsafe_code)]
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        fn bytes_of<T: WithDType>(values: &[T]) -> &[u8] {
            // SAFETY: candle's element types are plain numbers without padding.
            unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
        }
        check_contiguous(self.1)?;
        macro_rules! bytes {
            ($($variant:ident)*) => { match self.storage()? {
                $(CpuStorage::$variant(values) => Ok(bytes_of(&values[extent(self.1)])),)*
                _ => invalid!("tensors of less than a byte an element are not supported"),
            }};
        }
        bytes!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    }
}

/// A tensor's elements, locked for writing. The thread must hold no other guard on a view of the same memory.
pub struct WriteGuard<'a>(StorageMutRef<'a>, &'a Layout);

impl<'a> WriteGuard<'a> {
    /// Locks `tensor`.
    pub fn of(tensor: &'a Tensor) -> Self {
        Self(lock_of(tensor).write(), tensor.layout())
    }

    /// Fails unless the tensor is a contiguous one of `T`, on the CPU.
    pub fn values<T: Element>(&mut self) -> Result<&mut [T]> {
        check_contiguous(self.1)?;
        self.view()
    }

    /// The memory that a tensor with any strides spans.
    pub fn view<T: Element>(&mut self) -> Result<&mut [T]> {
        let values = if let Storage::Cpu(storage) = &mut *self.0 { T::slice_mut(storage) } else { None };
        let Some(values) = values else { invalid!("expected a tensor of {:?} on the CPU", T::DTYPE) };
        Ok(&mut values[extent(self.1)])
    }
}
