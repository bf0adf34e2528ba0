//! Reads and writes what candle keeps private about a tensor: its operation, its type, and who else holds it.
//!
//! [`Fields`] has the fields of candle 0.11.1's `Tensor_`. Rust does not promise that the two are laid out alike, so
//! that is proven once, before the first use.
#![allow(unsafe_code)]

use std::hash::{Hash, Hasher};
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, LazyLock};

use candle_core::op::{BackpropOp, Op};
use candle_core::{DType, Device, Layout, Result, Storage, StorageRef, Tensor, TensorId, Var, bail};
use parking_lot::RwLock;

struct Fields {
    id: TensorId,
    storage: Arc<RwLock<Storage>>,
    layout: Layout,
    op: Option<Op>,
    is_variable: bool,
    dtype: DType,
    device: Device,
}

/// Whether every field but `op` lies where a public accessor says. With equal sizes, that leaves one place for `op`.
fn matches_layout(tensor: &Tensor) -> bool {
    let start = ptr::from_ref(&**tensor).cast::<u8>();
    let sizes_agree = size_of_val(&**tensor) == size_of::<Fields>()
        && align_of_val(&**tensor) == align_of::<Fields>()
        && size_of::<BackpropOp>() == size_of::<Option<Op>>();
    let references_agree = ptr::from_ref(tensor.layout()).addr() == start.addr() + offset_of!(Fields, layout)
        && ptr::from_ref(tensor.device()).addr() == start.addr() + offset_of!(Fields, device);
    if !sizes_agree || !references_agree {
        return false;
    }
    // SAFETY: these read plain numbers, aligned and within the tensor, and follow no pointer.
    let (handle, id, storage, is_variable, dtype) = unsafe {
        (
            ptr::from_ref(tensor).cast::<usize>().read(),
            start.add(offset_of!(Fields, id)).cast::<usize>().read(),
            start.add(offset_of!(Fields, storage)).cast::<usize>().read(),
            start.add(offset_of!(Fields, is_variable)).read(),
            start.add(offset_of!(Fields, dtype)).read(),
        )
    };
    // An `Arc` points at its two counts, which the value follows.
    let counts = 2 * size_of::<usize>();
    handle + counts == start.addr()
        && storage + counts == memory_of(tensor)
        && Serial(id) == Serial::of(tensor)
        && is_variable == u8::from(tensor.is_variable())
        && dtype == tensor.dtype() as u8
}

fn prove_layout() -> Result<()> {
    static IS_PROVEN: LazyLock<bool> = LazyLock::new(|| {
        let samples = [DType::F64, DType::F32].map(|dtype| Var::zeros(1, dtype, &Device::Cpu));
        samples
            .iter()
            .all(|sample| sample.as_ref().is_ok_and(|var| matches_layout(var) && matches_layout(&var.detach())))
    });
    if !*IS_PROVEN {
        bail!(
            "candle's tensors are not laid out as in candle-core 0.11.1, so their graphs cannot be read: build with \
             that release, unpatched, and without `-Z randomize-layout`"
        );
    }
    Ok(())
}

fn fields(tensor: &Tensor) -> Result<&Arc<Fields>> {
    prove_layout()?;
    // SAFETY: a tensor is one `Arc` of a struct that has been proven to be laid out as `Fields`.
    Ok(unsafe { &*ptr::from_ref(tensor).cast::<Arc<Fields>>() })
}

/// The operation that gave `tensor`.
pub(crate) fn op_of(tensor: &Tensor) -> Result<Option<&Op>> {
    Ok(fields(tensor)?.op.as_ref())
}

/// A new tensor on the memory of `values`, as the result of `op`. candle's own way takes three operands at most, all
/// on one device, and new memory.
pub(crate) fn with_op(values: &Tensor, op: Op, is_variable: bool) -> Result<Tensor> {
    altered_view(values, |fields| {
        fields.op = Some(op);
        fields.is_variable = is_variable;
    })
}

/// A leaf on the memory of `values` that claims to be of `dtype`. candle picks each kernel by the memory's own type, so
/// none misreads it.
pub fn disguised(values: &Tensor, dtype: DType, is_variable: bool) -> Result<Tensor> {
    altered_view(&values.detach(), |fields| {
        fields.dtype = dtype;
        fields.is_variable = is_variable;
    })
}

fn altered_view(values: &Tensor, alter: impl FnOnce(&mut Fields)) -> Result<Tensor> {
    prove_layout()?;
    let mut view = values.broadcast_as(values.shape())?;
    // SAFETY: as in `fields`.
    let handle = unsafe { &mut *ptr::from_mut(&mut view).cast::<Arc<Fields>>() };
    let Some(fields) = Arc::get_mut(handle) else { bail!("a new view of a tensor is already shared") };
    alter(fields);
    Ok(view)
}

/// Whether nothing else holds this very tensor.
pub(crate) fn is_last_handle(tensor: &Tensor) -> bool {
    fields(tensor).is_ok_and(|fields| Arc::strong_count(fields) == 1)
}

/// The ways in which a tensor can fill one run of memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// That of its shape.
    Contiguous,
    /// For an image that is not contiguous, but whose pixels are.
    ChannelsLast,
}

impl Order {
    /// Whether `tensor` has this order, and nothing else can see its memory, which may therefore be overwritten.
    pub(crate) fn is_exclusive(self, tensor: &Tensor) -> bool {
        let has_no_view = fields(tensor).is_ok_and(|fields| Arc::strong_count(&fields.storage) == 1);
        let has_order =
            if self == Self::Contiguous { tensor.is_contiguous() } else { images::is_channels_last(tensor) };
        is_last_handle(tensor) && has_no_view && has_order
    }
}

pub(crate) fn is_exclusive(tensor: &Tensor) -> bool {
    Order::Contiguous.is_exclusive(tensor)
}

/// The custom op of a tensor as a `T`, if its name is the very string that marks a `T`. candle's trait has no downcast.
pub(crate) fn custom_op<T: Marked>(tensor: &Tensor) -> Result<Option<&T>> {
    let (name, address) = match op_of(tensor)? {
        Some(Op::CustomOp1(_, op)) => (op.name(), ptr::from_ref(&***op).cast::<T>()),
        Some(Op::CustomOp2(_, _, op)) => (op.name(), ptr::from_ref(&***op).cast::<T>()),
        _ => return Ok(None),
    };
    // SAFETY: only a `T` has a name at this address, and it lives as long as the tensor.
    Ok(ptr::eq(name, T::mark()).then(|| unsafe { &*address }))
}

/// A custom op whose `name` is its `mark`: a string on the heap, which no other type can refer to.
pub(crate) trait Marked {
    fn mark() -> &'static str;
}

/// The same for two tensors exactly if they are views of one allocation.
pub fn memory_of(tensor: &Tensor) -> usize {
    ptr::from_ref(StorageRef::rwlock(&tensor.storage_and_layout().0)).addr()
}

/// A tensor's place in the order of creation, in which it comes after its operands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(usize);

impl Serial {
    /// That of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        let mut serial = Self(0);
        // candle shows the counter behind an id only to a hasher.
        tensor.id().hash(&mut serial);
        serial
    }

    /// Above that of every tensor made so far, and below that of every later one.
    pub fn now() -> Result<Self> {
        Ok(Self::of(&Tensor::new(0u8, &Device::Cpu)?))
    }
}

impl Hasher for Serial {
    fn write(&mut self, _: &[u8]) {}

    fn write_usize(&mut self, value: usize) {
        self.0 = value;
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}
