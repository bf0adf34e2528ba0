//! Replicates any model by running its constructor again.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use autograd::Operation;
use candle_core::{DType, Device, Module, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use layers::sharding::placeholder;
use parking_lot::Mutex;

use super::{Replicate, Replicator};
use crate::error::{Result, contain, invalid};

type Build<T> = dyn Fn(VarBuilder<'static>) -> candle_core::Result<T> + Send + Sync;

/// A model whose fields are private, with the function that builds it. It derefs to the model.
///
/// Each replica is made by running `build` again, on a `VarBuilder` that hands out that replica's
/// tensors. So `build` takes every weight, and the device of any other tensor, from its `vb`.
/// Whatever it computes from a variable keeps its first value, so the trainer refuses that, and a call warns.
/// A tensor whose name ends in `running_mean` or `running_var` is a buffer.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_data_parallel::{Built, DataParallel, devices};
/// use candle_nn::{RNN, VarBuilder, VarMap};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let lstm = Built::new(vb, |vb| candle_nn::lstm(3, 5, Default::default(), vb))?;
/// let dp = DataParallel::new(lstm, devices::cpu(2), 0)?;
/// let x = Tensor::ones((4, 7, 3), DType::F32, &Device::Cpu)?;
/// assert_eq!(dp.call(&x, |m, x| m.states_to_tensor(&m.seq(&x)?))?.dims(), [4, 7, 5]);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
pub struct Built<T> {
    model: T,
    build: Arc<Build<T>>,
    record: Record,
    prefix: String,
    dtype: DType,
    device: Device,
}

/// Any type that is `Send`, `Sync` and `'static`. The trait exists to give a clear error for one that is not.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot go to the replicas' threads, because it is not `Send` and `Sync`",
    note = "in place of candle's `Sequential`, build a `Vec<Box<dyn Module + Send + Sync>>` and fold the input through it"
)]
pub trait Shareable: Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Send + Sync + 'static> Shareable for T {}

/// What `build` asked its `VarBuilder`, and the answers.
#[derive(Clone, Default)]
struct Record {
    requests: Vec<Request>,
    by_name: HashMap<String, Vec<usize>>,
    /// The first answer: a `VarMap` gives another once the tensor has been made.
    contains: HashMap<String, bool>,
}

#[derive(Clone)]
struct Request {
    name: String,
    dtype: DType,
    tensor: Tensor,
}

impl Record {
    fn add(&mut self, name: &str, dtype: DType, tensor: Tensor) {
        self.by_name.entry(name.to_string()).or_default().push(self.requests.len());
        self.requests.push(Request { name: name.to_string(), dtype, tensor });
    }

    fn named(&self, name: &str, shape: Option<&Shape>) -> impl Iterator<Item = &Request> {
        let requests = self.by_name.get(name).into_iter().flatten().map(|&index| &self.requests[index]);
        let shape = shape.cloned();
        requests.filter(move |request| shape.as_ref().is_none_or(|shape| request.tensor.shape() == shape))
    }

    fn with_tensors(&self, mut replace: impl FnMut(usize, &Request) -> Result<Tensor>) -> Result<Self> {
        let mut record = self.clone();
        for (index, request) in record.requests.iter_mut().enumerate() {
            request.tensor = replace(index, request)?;
        }
        Ok(record)
    }
}

fn is_buffer(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}

/// Implements a backend through its `answer` and `contains` methods.
macro_rules! backend {
    ($backend:ty) => {
        impl SimpleBackend for $backend {
            fn get(
                &self,
                shape: Shape,
                name: &str,
                init: Init,
                dtype: DType,
                device: &Device,
            ) -> candle_core::Result<Tensor> {
                self.answer(Some((shape, init)), name, dtype, device)
            }

            fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
                self.answer(None, name, dtype, device)
            }

            fn contains_tensor(&self, name: &str) -> bool {
                self.contains(name)
            }
        }
    };
}

struct Recorder {
    source: VarBuilder<'static>,
    /// `None` once `build` has returned.
    record: Arc<Mutex<Option<Record>>>,
}
backend!(Recorder);

impl Recorder {
    fn answer(
        &self,
        wanted: Option<(Shape, Init)>,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let mut record = self.record.lock();
        let Some(record) = record.as_mut() else {
            invalid!("`{name}` was asked for after `build` returned: take every weight inside it")
        };
        if let Some(earlier) =
            record.named(name, wanted.as_ref().map(|(shape, _)| shape)).find(|request| request.dtype == dtype)
        {
            return Ok(earlier.tensor.clone());
        }
        let source = self.source.clone().set_device(device.clone());
        let mut tensor = match wanted {
            Some((shape, init)) => source.get_with_hints_dtype(shape, name, init, dtype)?,
            None => source.get_unchecked_dtype(name, dtype)?,
        };
        if is_buffer(name) {
            // Given anything else, batch norm makes a private variable, which nothing could merge.
            tensor = Var::from_tensor(&tensor)?.into_inner();
        }
        record.add(name, dtype, tensor.clone());
        Ok(tensor)
    }

    fn contains(&self, name: &str) -> bool {
        let answer = self.source.contains_tensor(name);
        self.record.lock().as_mut().map_or(answer, |record| *record.contains.entry(name.to_string()).or_insert(answer))
    }
}

/// Hands out given tensors as they are, whatever type and device are asked for.
pub(super) struct Playback(Record);
backend!(Playback);

impl Playback {
    pub fn of(tensors: impl Iterator<Item = (String, Tensor)>) -> Self {
        let mut record = Record::default();
        tensors.for_each(|(name, tensor)| record.add(&name, tensor.dtype(), tensor));
        Self(record)
    }

    fn answer(
        &self,
        wanted: Option<(Shape, Init)>,
        name: &str,
        dtype: DType,
        _: &Device,
    ) -> candle_core::Result<Tensor> {
        match self.0.named(name, wanted.as_ref().map(|(shape, _)| shape)).min_by_key(|request| request.dtype != dtype) {
            Some(request) => Ok(request.tensor.clone()),
            None => invalid!(
                "`build` asked a replica for `{name}`, but not the model: it must ask for the same tensors each time"
            ),
        }
    }

    fn contains(&self, name: &str) -> bool {
        self.0.contains.get(name).copied().unwrap_or(self.0.by_name.contains_key(name))
    }
}

fn run<T>(
    build: &Build<T>,
    backend: impl SimpleBackend + 'static,
    prefix: &str,
    dtype: DType,
    device: &Device,
) -> Result<T> {
    let vb = VarBuilder::from_backend(Box::new(backend), dtype, device.clone());
    contain(|| Ok(build(if prefix.is_empty() { vb } else { vb.set_prefix(prefix) })?))
}

impl<T: Shareable> Built<T> {
    /// Runs `build` on `vb`, and records the tensors that it asks for.
    pub fn new(
        vb: VarBuilder<'static>,
        build: impl Fn(VarBuilder<'static>) -> candle_core::Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let prefix = vb.prefix();
        let dtype = vb.dtype();
        let device = vb.device().clone();
        let record = Arc::new(Mutex::new(Some(Record::default())));
        let model = run(&build, Recorder { source: vb.root(), record: record.clone() }, &prefix, dtype, &device)?;
        let record = record.lock().take().unwrap_or_default();
        Ok(Self { model, build: Arc::new(build), record, prefix, dtype, device })
    }

    /// The model itself.
    pub fn into_inner(self) -> T {
        self.model
    }

    /// Builds a model from stand-ins for the variables, to see which of them it lets go of. Those
    /// went into `Var::from_tensor`, which makes a private copy of anything but a real variable.
    fn probe(&self) -> Result<(T, Vec<bool>)> {
        let mut held: Vec<Option<Weak<()>>> = vec![None; self.record.requests.len()];
        let stand_ins = self.record.with_tensors(|index, Request { name, tensor, .. }| {
            if !tensor.is_variable() || is_buffer(name) || placeholder::weight_of(tensor).is_some() {
                return Ok(tensor.clone());
            }
            let token = Arc::new(());
            held[index] = Some(Arc::downgrade(&token));
            let stand_in = Operation::of("a probe", [tensor], move |_, _| {
                let _lives_with_the_stand_in = &token;
                Ok([None])
            });
            Ok(stand_in.output(tensor.detach())?)
        })?;
        let model = run(&*self.build, Playback(stand_ins), &self.prefix, self.dtype, &self.device)?;
        Ok((model, held.iter().map(|token| token.as_ref().is_some_and(|token| token.strong_count() == 0)).collect()))
    }
}

impl<T: Send + Sync + 'static> Replicate for Built<T> {
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
        let (probed, needs_var) = match to.survey() {
            Some(survey) => {
                survey.is_rebuilt = true;
                self.probe().map(|(model, needs_var)| (Some(model), needs_var))?
            }
            None => (None, Vec::new()),
        };
        let record = self.record.with_tensors(|index, Request { name, tensor, .. }| {
            to.leaf(tensor, Some(name), is_buffer(name), needs_var.get(index) == Some(&true))
        })?;
        if let Some(survey) = to.survey() {
            let was_offered = |mark: &str| self.record.contains.get(mark) == Some(&true);
            let compact =
                self.record.requests.iter().filter(|request| layers::compact::is_compact(&request.name, was_offered));
            compact.for_each(|request| survey.mark_compact(&request.tensor));
        }
        let dtype = to.compute_dtype().unwrap_or(self.dtype);
        let device = to.device().clone();
        let model =
            probed.map_or_else(|| run(&*self.build, Playback(record.clone()), &self.prefix, dtype, &device), Ok)?;
        Ok(Self { model, build: self.build.clone(), record, prefix: self.prefix.clone(), dtype, device })
    }
}

impl<T> Deref for Built<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.model
    }
}

impl<T> DerefMut for Built<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.model
    }
}

impl<T: Module> Module for Built<T> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.model.forward(x)
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Built<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Built").field(&self.model).finish()
    }
}
