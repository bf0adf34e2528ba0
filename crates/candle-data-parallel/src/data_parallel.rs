//! The wrapper.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Module, ModuleT, Tensor};
use candle_nn::VarBuilder;
use layers::Pretrained;
use parking_lot::RwLock;

use crate::error::{Result, invalid};
use crate::gather::{Provenance, Record, Traced, gather_on};
use crate::group::{DeviceGroup, GroupGuard};
use crate::mode::Mode;
use crate::parallel_apply::parallel_apply_on;
use crate::replicate::{LastingReplicas, Replication, Shareable};
use crate::scatter::scatter_on;
use crate::{Built, Gather, Hold, Profile, Replicate, Scatter, Transport, devices};
use autograd::Serial;

/// A model on several devices, with one lasting thread and replica for each.
///
/// If a closure treats each row on its own, then outputs, gradients and weights equal those of the
/// same code on one device, up to the order of floating-point sums.
///
/// # Failures
/// An error or a panic on a replica becomes an [`Error::Replica`](crate::Error::Replica), and the
/// next call works. Calls from several threads take turns; a call from inside a call is an error.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_data_parallel::{DataParallel, devices, replica};
///
/// let dp = DataParallel::new((), devices::cpu(2), 0)?;
/// let x = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
/// let failed = dp.call(&x, |_, x| if replica().unwrap().index() == 1 { panic!("boom") } else { Ok(x) });
/// assert_eq!(failed.unwrap_err().to_string(), "replica 1 on cpu failed: panicked: boom");
/// assert_eq!(dp.call(&x, |_, x| x * 2.0)?.to_vec1::<f32>()?, [2., 4.]);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
pub struct DataParallel<M> {
    model: M,
    pub(crate) replicas: Arc<LastingReplicas<M>>,
}

/// One parallel call, in its four steps.
pub(crate) fn call<M: Replicate, I: Scatter, O: Gather>(
    replicas: &LastingReplicas<M>,
    input: &I,
    dim: usize,
    shares: &[f64],
    mode: Mode,
    f: impl Fn(Model<'_, M>, I::Shard) -> candle_core::Result<O> + Sync,
) -> Result<(O::Output, Record)> {
    let Replication { group, parameters, weights, leaves, publisher, .. } = &*replicas.replication;
    if mode.tracks_gradients() {
        parameters.refuse_sharded("a call that builds a graph", "use `infer`, and train with `trainer()`")?;
    }
    let seed = replicas.replication.next_seed();
    let steps = |guard: &GroupGuard<'_>| {
        let (batch, shards) = scatter_on(group, input, dim, shares, 1, mode)?;
        let instances = replicas.replicate_on(guard, &batch.split, mode)?;
        let published = publisher.as_ref().map(|publisher| publisher.publish(guard)).transpose()?;
        let outputs = parallel_apply_on(guard, weights, &batch.split, shards, seed, |rank, shard| {
            let started = Serial::now()?;
            let closure = || f(&instances[rank].model, shard);
            let output = match &published {
                Some(published) => weights[rank].gatherer.during_call(published, || Ok(closure()?))?,
                None => closure()?,
            };
            Traced::new(output, rank, &weights[rank].device, mode, Some(started))
        })?;
        gather_on(group, outputs, group.primary(), dim, Some(Provenance { batch: &batch, parameters, leaves }), mode)
    };
    let _span = tracing::info_span!("call").entered();
    group.enter(steps)
}

/// A replica's model, which a closure locks for reading or, under `call_mut`, for writing.
pub(crate) type Model<'a, M> = &'a RwLock<M>;

impl<M: Replicate> DataParallel<M> {
    /// Wraps `model`, which lives on the first of `devices`. Batches are split along `dim`.
    pub fn new(model: M, devices: impl IntoIterator<Item = Device>, dim: usize) -> Result<Self> {
        Self::with_transport(model, devices, dim, Transport::Auto)
    }

    /// As [`new`](Self::new), with a chosen transport from the first byte on.
    pub fn with_transport(
        model: M,
        devices: impl IntoIterator<Item = Device>,
        dim: usize,
        transport: Transport,
    ) -> Result<Self> {
        let wrapper = Self::around(model, devices, dim, transport)?;
        let fix = "they belong to the wrapper that `fully_sharded` gave, so save them, and open that file";
        wrapper.replicas.replication.parameters.refuse_sharded("wrapping a model", fix).map(|()| wrapper)
    }

    fn around(model: M, devices: impl IntoIterator<Item = Device>, dim: usize, transport: Transport) -> Result<Self> {
        Ok(Self { replicas: Arc::new(LastingReplicas::new(&model, devices, dim, transport)?), model })
    }

    fn group(&self) -> &DeviceGroup {
        &self.replicas.replication.group
    }

    pub(crate) fn shares(&self) -> Vec<f64> {
        self.replicas.replication.shares.lock().clone()
    }

    /// The model that was wrapped.
    pub fn module(&self) -> &M {
        &self.model
    }

    /// Unwraps the model.
    pub fn into_module(self) -> M {
        self.model
    }

    /// The handles in use: the model's own for the primary, and the crate's for the other GPUs.
    pub fn devices(&self) -> &[Device] {
        &self.group().devices
    }

    /// The dimension along which batches are split and joined.
    pub fn dim(&self) -> usize {
        self.replicas.replication.dim
    }

    /// Waits for all queued work, on every device.
    pub fn synchronize(&self) -> Result<()> {
        self.group().enter(|_| Ok(runtime::synchronize(self.devices())?))
    }

    /// Makes [`nn::Dropout`](crate::nn::Dropout) and each GPU's generator draw repeatable numbers, which differ
    /// between replicas. candle's generator for the CPU cannot be seeded.
    pub fn set_seed(&self, seed: u64) -> Result<()> {
        self.group().enter(|_| {
            self.replicas.replication.restart_seeds(seed);
            self.replicas.replication.seed_gpus(seed)
        })
    }

    /// Gives each device rows in proportion to its share, by largest remainder. A share of 0 rests it.
    pub fn set_shares(&mut self, shares: &[f64]) -> Result<()> {
        let devices = self.devices();
        if shares.len() != devices.len() {
            invalid!("`shares` has {} entries for {} devices: give one for each", shares.len(), devices.len());
        }
        if let Some(index) = shares.iter().position(|share| !share.is_finite() || *share < 0.0) {
            let device = runtime::label(&devices[index]);
            invalid!("`shares[{index}]`, for {device}, is {}: a share must be finite and not negative", shares[index]);
        }
        let largest = shares.iter().copied().fold(0.0, f64::max);
        if largest == 0.0 {
            invalid!("`shares` are all 0: give at least one device a positive share");
        }
        *self.replicas.replication.shares.lock() = shares.iter().map(|share| share / largest).collect();
        Ok(())
    }

    /// The transport in use, which is never [`Transport::Auto`].
    pub fn transport(&self) -> Transport {
        self.group().transport()
    }

    /// Chooses how bytes travel between GPUs. A trainer takes up or leaves NCCL when it is built.
    pub fn set_transport(&mut self, transport: Transport) -> Result<()> {
        // Copies that are under way have room for the way that they took.
        self.synchronize()?;
        self.group().set_transport(transport)
    }

    /// Warns, by name, about a replica whose share of a call takes longer than this: 30 s by default.
    /// A caller also gives up after waiting this long, and at least 30 s, for another's call to end.
    pub fn set_stall_warning(&self, after: Duration) {
        self.group().watch.set_limit(after);
    }

    /// Splits `input`, runs `f` on every replica at once, and joins the outputs. Gradients flow to
    /// the weights and the inputs.
    pub fn call<I: Scatter, O: Gather>(
        &self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<O> + Sync,
    ) -> Result<O::Output> {
        Ok(call(&self.replicas, &input, self.dim(), &self.shares(), Mode::Train, |model, shard| {
            f(&model.read(), shard)
        })?
        .0)
    }

    /// As [`call`](Self::call), but it builds no graph and keeps no activations.
    pub fn infer<I: Scatter, O: Gather>(
        &self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<O> + Sync,
    ) -> Result<O::Output> {
        Ok(call(&self.replicas, &input, self.dim(), &self.shares(), Mode::Infer, |model, shard| {
            f(&model.read(), shard)
        })?
        .0)
    }

    /// [`infer`](Self::infer) with state on each replica, such as a KV cache. Only later `call_mut`
    /// and `infer` calls see the changes. Rows go to the same replicas while their count stays the same.
    pub fn call_mut<I: Scatter, O: Gather>(
        &mut self,
        input: I,
        f: impl Fn(&mut M, I::Shard) -> candle_core::Result<O> + Sync,
    ) -> Result<O::Output> {
        Ok(call(&self.replicas, &input, self.dim(), &self.shares(), Mode::Infer, |model, shard| {
            f(&mut model.write(), shard)
        })?
        .0)
    }

    /// Runs `f` on the model and on every replica, to clear a cache or change a setting.
    pub fn for_each_mut(&mut self, f: impl Fn(&mut M) -> candle_core::Result<()> + Sync) -> Result<()> {
        self.replicas.for_each_mut(&mut self.model, f)
    }

    /// Sends the weights once. Until the guard drops, calls do not send them again.
    pub fn hold_weights(&self) -> Result<Hold> {
        self.replicas.replication.hold()
    }

    /// The bytes of weights and buffers that have been copied from the model to its replicas so far.
    /// A trainer's own exchange of gradients and new weights is not counted.
    pub fn weight_bytes_sent(&self) -> u64 {
        self.replicas.replication.parameters.bytes_sent.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// The model's `forward_t`, in parallel.
    pub fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor>
    where
        M: ModuleT,
    {
        Ok(self.call(x, |model, x| model.forward_t(&x, train))?)
    }

    /// Runs `work`, and reports where each device's time went in the calls and steps that it made. A panic in
    /// `work` becomes an error.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use candle_data_parallel::{DataParallel, devices};
    ///
    /// let dp = DataParallel::new((), devices::cpu(2), 0)?;
    /// let x = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
    /// let (_, profile) = dp.profile(|| dp.infer(&x, |_, x| x.exp()))?;
    /// assert!(profile.to_string().contains("forward"));
    /// # Ok::<(), candle_data_parallel::Error>(())
    /// ```
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Profile)> {
        self.group().profile(work)
    }
}

impl<T: Shareable> DataParallel<Built<T>> {
    /// Short for [`DataParallel::new`] of [`Built::new`].
    pub fn from_builder(
        vb: VarBuilder<'static>,
        devices: impl IntoIterator<Item = Device>,
        dim: usize,
        build: impl Fn(VarBuilder<'static>) -> candle_core::Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new(Built::new(vb, build)?, devices, dim)
    }

    /// As [`from_builder`](Self::from_builder), for a model that is larger than a device. Each device holds a part of
    /// the weight of every linear layer and embedding, of its gradient and of its optimizer state. A layer gathers its
    /// weight when it runs. Other tensors, such as norms and biases, are whole on every device.
    ///
    /// Train it with a [`trainer`](Self::trainer), run it with [`infer`](Self::infer), and read its weights from `weights`,
    /// which must not have built another model.
    ///
    /// ```
    /// use candle_core::{DType, Device, Module, Tensor};
    /// use candle_data_parallel::{DataParallel, devices, nn};
    ///
    /// let weights = nn::Pretrained::empty(DType::F32, &Device::Cpu);
    /// let dp = DataParallel::fully_sharded(&weights, devices::cpu(2), 0, |vb| nn::linear_no_bias(8, 2, vb))?;
    /// let before = weights.tensor("weight")?;
    /// let x = Tensor::ones((4, 8), DType::F32, &Device::Cpu)?;
    /// dp.trainer().sgd(1.0).build()?.step(&x, |layer, x| layer.forward(&x)?.mean_all())?;
    /// assert!(((before - weights.tensor("weight")?)?.mean_all()?.to_scalar::<f32>()? - 0.5).abs() < 1e-6);
    /// # Ok::<(), candle_data_parallel::Error>(())
    /// ```
    pub fn fully_sharded(
        weights: &Pretrained,
        devices: impl IntoIterator<Item = Device>,
        dim: usize,
        build: impl Fn(VarBuilder<'static>) -> candle_core::Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let devices = devices::assign(devices)?;
        let wrapper =
            weights.sharded(devices.len(), |vb| Self::around(Built::new(vb, build)?, devices, dim, Transport::Auto))?;
        let parameters = &wrapper.replicas.replication.parameters;
        let all: usize = parameters.list.iter().map(|parameter| parameter.source.elem_count()).sum();
        let sharded: usize = parameters.sharded.values().map(|weight| weight.shape.elem_count()).sum();
        if 2 * sharded < all {
            runtime::warn(&format!(
                "`fully_sharded` shards only {sharded} of this model's {all} weights, and every device holds the rest. It \
                 shards those of this crate's `nn::linear` and `nn::embedding`, which the `candle-nn` stand-in gives to any model"
            ));
        }
        Ok(wrapper)
    }
}

impl<M: Replicate + Module> Module for DataParallel<M> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.call(x, |model, x| model.forward(&x))?)
    }
}

impl<M> std::fmt::Debug for DataParallel<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let replication = &self.replicas.replication;
        let devices: Vec<_> = replication.group.devices.iter().map(runtime::label).collect();
        f.debug_struct("DataParallel").field("devices", &devices).field("dim", &replication.dim).finish_non_exhaustive()
    }
}
