//! Pretrained weights as variables, frozen tensors and adapters.

mod drawn;
mod export;
mod files;
mod lora;
mod peft;
mod sharded;
mod ties;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Arc, MutexGuard, PoisonError};

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use parking_lot::Mutex;
use runtime::kernel::arithmetic_dtype;
use runtime::{Route, label, transfer};

use self::files::Files;
pub(crate) use self::lora::Adapter;
use self::peft::SavedAdapter;
use crate::sharding::{Placeholder, placeholder};

/// A builder has such a name under a layer if that layer's weight is frozen on a GPU, and stored in that type.
pub(crate) const NARROW_WEIGHTS: [(&str, DType); 2] = [("weight_is_bf16", DType::BF16), ("weight_is_f16", DType::F16)];

/// A builder has this name under an output layer that must not be tied to the embedding.
pub(crate) const OWN_HEAD: &str = "weight_is_its_own";

type Names = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Clone)]
struct Lora {
    rank: usize,
    alpha: f64,
    layers: Names,
}

/// The weights of a model on disk, for fine-tuning. Each is read when the model first asks for it.
///
/// ```no_run
/// # use candle_core::{DType, Device};
/// # use candle_data_parallel_nn as nn;
/// let weights = nn::Pretrained::open("model", DType::F32, &Device::Cpu)?
///     .fresh(|name| name.starts_with("head."))
///     .lora(8, 16.0, |layer| layer.ends_with("q_proj"));
/// let layer = nn::linear(64, 64, weights.builder().pp("q_proj"))?;
/// weights.save_adapter("adapter")?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Pretrained {
    files: Arc<Files>,
    dtype: DType,
    device: Device,
    frozen: Vec<Names>,
    fresh: Vec<Names>,
    /// One for each call of `lora` or `load_adapter`.
    loras: Vec<Lora>,
    /// The tensors of loaded adapters, which come before those of the files.
    saved: Arc<BTreeMap<String, Tensor>>,
    /// Every tensor that has been handed out, so that a second request gets the same one.
    loaded: Arc<Mutex<BTreeMap<String, Tensor>>>,
    /// Those among them that stand for sharded weights.
    placeholders: Arc<Mutex<Vec<Arc<Placeholder>>>>,
    vars: VarMap,
}

fn is_running_statistic(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}

impl Pretrained {
    /// Opens a safetensors file, or a model's folder, sharded or not. Its tensors become variables of `dtype`.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let files = Arc::new(Files::open(path.as_ref())?);
        Ok(Self { files, fresh: Vec::new(), ..Self::empty(dtype, device) })
    }

    /// No files: every weight is [fresh](Self::fresh), and starts from its layer's `Init`.
    pub fn empty(dtype: DType, device: &Device) -> Self {
        Self {
            files: Arc::default(),
            dtype,
            device: device.clone(),
            frozen: Vec::new(),
            fresh: vec![Arc::new(|_| true)],
            loras: Vec::new(),
            saved: Arc::default(),
            loaded: Arc::default(),
            placeholders: Arc::default(),
            vars: VarMap::new(),
        }
    }

    /// Makes plain tensors of the weights whose names match, so that they do not train.
    #[must_use]
    pub fn freeze(mut self, names: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.frozen.push(Arc::new(names));
        self
    }

    /// Lets matching names be missing from the files, and initialises those anew. Any other missing name is an error.
    #[must_use]
    pub fn fresh(mut self, names: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.fresh.push(Arc::new(names));
        self
    }

    /// Freezes everything that is in the files, and gives each matching layer that [`linear`](fn@crate::linear) or
    /// its siblings build an adapter of this `rank`, scaled by `alpha / rank`. Several calls add up, and must agree on both.
    #[must_use]
    pub fn lora(mut self, rank: usize, alpha: f64, layers: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.loras.push(Lora { rank, alpha, layers: Arc::new(layers) });
        self
    }

    /// As [`lora`](Self::lora), with the settings and the values of an adapter that [`save_adapter`](Self::save_adapter) or
    /// PEFT wrote to `folder`. Call it before the model is built.
    pub fn load_adapter(mut self, folder: impl AsRef<Path>) -> Result<Self> {
        if !self.loaded.lock().is_empty() || !self.saved.is_empty() {
            bail!(
                "`load_adapter` came after a model was built or an adapter loaded: call it once, straight after `open`"
            );
        }
        let SavedAdapter { rank, alpha, tensors } = SavedAdapter::read(folder.as_ref(), &self.files)?;
        let saved = Arc::new(tensors);
        self.saved = saved.clone();
        Ok(self.lora(rank, alpha, move |layer| saved.contains_key(&format!("{layer}.{}", lora::UP))))
    }

    /// A builder for the model. All builders of one `Pretrained` give the same tensors.
    pub fn builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), self.dtype, self.device.clone())
    }

    /// The variables that train, which the map gains as the model is built. Those of a fully sharded model may be
    /// placeholders, which name weights to a trainer but have no values: read those with [`tensor`](Self::tensor).
    pub fn vars(&self) -> VarMap {
        self.vars.clone()
    }

    /// A copy of a weight's present value, whole and on the CPU, however it is held. An adapter is not merged into its
    /// layer's weight, and has names of its own.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let loaded = self.loaded.lock().get(name).cloned();
        let values = match loaded.or_else(|| self.saved.get(name).cloned()) {
            Some(tensor) => on_host(&tensor)?,
            None if self.files.shape(name).is_none() => {
                bail!("{}: check `name`, and build the model first", self.lacks(name))
            }
            None => match ties::original_of(&self.files, name, self.variables().keys())? {
                Some(original) => return self.tensor(original),
                None => self.files.read(name)?,
            },
        };
        values.to_dtype(if values.dtype().is_float() { self.dtype } else { values.dtype() })
    }

    /// Writes PEFT's `adapter_config.json` and `adapter_model.safetensors` into `folder`, with any fresh layers. The base
    /// model, its task and its names' prefix come from the `config.json` beside the weights.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.variables();
        tensors.retain(|name, _| self.files.shape(name).is_none() || self.saved.contains_key(name));
        if tensors.keys().all(|name| self.adapter_part(name).is_none()) {
            bail!(
                "there is no adapter to save: call `lora` with a closure that matches a linear layer, and then build the model"
            )
        }
        let (rank, alpha) = self.rank_and_alpha()?;
        for tensor in tensors.values_mut() {
            *tensor = on_host(tensor)?;
        }
        peft::write(folder.as_ref(), &self.files, &tensors, rank, alpha)
    }

    /// The variables, and the rest of a loaded adapter.
    fn variables(&self) -> BTreeMap<String, Tensor> {
        let mut tensors = (*self.saved).clone();
        tensors.extend(self.loaded.lock().clone().into_iter().filter(|(_, tensor)| tensor.is_variable()));
        tensors
    }

    fn variable_map(&self) -> MutexGuard<'_, HashMap<String, Var>> {
        self.vars.data().lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_fresh(&self, name: &str) -> bool {
        self.fresh.iter().any(|fresh| fresh(name))
    }

    fn is_frozen(&self, name: &str) -> bool {
        self.frozen.iter().any(|frozen| frozen(name))
    }

    /// Whether `name` is one of the [`NARROW_WEIGHTS`] under a layer, and true of that layer's weight.
    fn offers_narrow(&self, name: &str) -> bool {
        NARROW_WEIGHTS.iter().any(|&(mark, dtype)| {
            let Some(weight) = name.strip_suffix(mark).map(|layer| format!("{layer}weight")) else { return false };
            let stays_as_stored =
                (!self.loras.is_empty() || self.is_frozen(&weight)) && !self.saved.contains_key(&weight);
            self.device.is_cuda() && stays_as_stored && self.files.dtype(&weight) == Some(dtype.into())
        })
    }

    /// Whether `name` is [`OWN_HEAD`] under a layer, and true of that.
    fn offers_own_head(&self, name: &str) -> bool {
        name.strip_suffix(OWN_HEAD).is_some_and(|layer| {
            self.saved.keys().any(|saved| saved.starts_with(layer))
                || ties::differs_from_embedding(&self.files, &format!("{layer}weight"))
        })
    }

    /// Those of every adapter. There must be one.
    fn rank_and_alpha(&self) -> Result<(usize, f64)> {
        let Lora { rank, alpha, .. } = self.loras[0];
        if !(1..=1 << 16).contains(&rank) || !alpha.is_finite() {
            bail!(
                "`lora` got the rank {rank} and the alpha {alpha}: the rank must be from 1 to 65536, and alpha finite"
            )
        }
        if let Some(other) = self.loras.iter().find(|other| (other.rank, other.alpha) != (rank, alpha)) {
            bail!(
                "`lora` got the rank {rank} and the alpha {alpha}, and then {} and {}: give every adapter the same",
                other.rank,
                other.alpha
            )
        }
        Ok((rank, alpha))
    }

    /// If `name` is a part of a layer's adapter: that layer, the part, and the shape of the layer's weight.
    fn adapter_part<'a>(&self, name: &'a str) -> Option<(&'a str, &'static str, [usize; 2])> {
        let split = |part: &'static str| Some((name.strip_suffix(part)?.strip_suffix('.')?, part));
        let (layer, part) = [lora::DOWN, lora::UP, lora::SCALE].into_iter().find_map(split)?;
        let shape = self.files.shape(&format!("{layer}.weight"))?.try_into().ok()?;
        self.loras.iter().any(|lora| (lora.layers)(layer)).then_some((layer, part, shape))
    }

    /// Our linear layers ask for their adapter before their weight. Any other layer would run without it.
    fn check_adapter_is_taken(&self, name: &str) -> Result<()> {
        let Some(layer) = name.strip_suffix(".weight") else { return Ok(()) };
        let up = format!("{layer}.{}", lora::UP);
        if self.saved.contains_key(&up) && !self.loaded.lock().contains_key(&up) {
            bail!(
                "the loaded adapter changes `{layer}`, which the model does not build with `nn::linear` or its siblings: build \
                 it with one, or with the `candle-nn` stand-in, or merge the adapter with `save` and open that file"
            );
        }
        Ok(())
    }

    /// A tensor's first values, and whether it trains.
    fn initial(&self, name: &str, wanted: Option<&(Shape, Init)>, dtype: DType) -> Result<(Tensor, bool)> {
        let is_frozen = self.is_frozen(name);
        if let Some(saved) = self.saved.get(name) {
            self.rank_and_alpha()?;
            return Ok((saved.force_contiguous()?, !is_frozen || self.adapter_part(name).is_some()));
        }
        if let Some((layer, part, [outputs, inputs])) = self.adapter_part(name) {
            if part == lora::SCALE {
                // A layer takes an error here to mean that it has no adapter, so the matrices report bad settings.
                let scale = self.loras[0].alpha / self.loras[0].rank as f64;
                return Ok((Tensor::new(scale.to_bits() as i64, &Device::Cpu)?, false));
            }
            let (rank, _) = self.rank_and_alpha()?;
            return Ok(match part {
                lora::DOWN => (lora::initial_down(layer, rank, inputs)?, true),
                _ => (Tensor::zeros((outputs, rank), dtype, &Device::Cpu)?, true),
            });
        }
        if self.files.shape(name).is_some() {
            return Ok((self.files.read(name)?, !is_frozen && self.loras.is_empty()));
        }
        match wanted {
            Some((shape, init)) if self.is_fresh(name) => {
                Ok((init.var(shape, arithmetic_dtype(dtype), &Device::Cpu)?.detach(), !is_frozen))
            }
            _ => bail!("{}: check the model and its prefix, or allow a new weight with `fresh`", self.lacks(name)),
        }
    }

    /// The start of the error for an unknown `name`.
    fn lacks(&self, name: &str) -> String {
        let is_alike = |other: &&String| other.ends_with(name) || name.ends_with(other.as_str());
        let hint = self.files.names().find(is_alike).map(|other| format!(" (it has `{other}`)")).unwrap_or_default();
        format!("{} has no `{name}`{hint}", self.files.label())
    }

    /// Records the answer to every request for `name`. If it `trains`, it is a variable.
    fn keep(&self, name: &str, tensor: Tensor, trains: bool) -> Result<Tensor> {
        if trains {
            self.variable_map().insert(name.into(), Var::from_tensor(&tensor)?);
        }
        Ok(self.loaded.lock().entry(name.into()).or_insert(tensor).clone())
    }

    fn load(&self, name: &str, wanted: Option<&(Shape, Init)>, dtype: DType, device: &Device) -> Result<Tensor> {
        let (values, trains) = self.initial(name, wanted, dtype)?;
        // Forward writes a running statistic, so it is a variable even if the layer is frozen.
        let is_variable = dtype.is_float() && (trains || is_running_statistic(name));
        let upload = || {
            let tensor = values.to_dtype(dtype)?.to_device(device)?;
            if is_variable { Var::from_tensor(&tensor).map(Var::into_inner) } else { Ok(tensor) }
        };
        let tensor = upload().map_err(|error| match runtime::is_out_of_memory(&error) {
            true => candle_core::Error::Msg(format!(
                "{} is out of memory, and has no room for the {} bytes of `{name}` ({error}): share the weights out \
                 with `DataParallel::fully_sharded`. Recomputing and micro-batches do not help",
                label(device),
                values.elem_count() * dtype.size_in_bytes()
            )),
            false => error,
        })?;
        self.keep(name, tensor, is_variable && !is_running_statistic(name))
    }

    fn check_shape(&self, name: &str, found: &[usize], wanted: &Shape) -> Result<()> {
        if found != wanted.dims() {
            bail!(
                "`{name}` is {found:?} in {}, and the model wants {:?}: check its configuration",
                self.files.label(),
                wanted.dims()
            );
        }
        Ok(())
    }

    fn hand_out(&self, name: &str, wanted: Option<(Shape, Init)>, dtype: DType, device: &Device) -> Result<Tensor> {
        self.check_adapter_is_taken(name)?;

        let known = self.loaded.lock().get(name).cloned();
        let tensor = match known {
            Some(tensor) if tensor.is_variable() && tensor.dtype() != dtype => {
                bail!(
                    "the variable `{name}` is of {:?}, and was asked for again as {dtype:?}: convert it in forward",
                    tensor.dtype()
                )
            }
            Some(tensor) => tensor.to_dtype(dtype)?.to_device(device)?,
            None => self.load(name, wanted.as_ref(), dtype, device)?,
        };
        wanted.map(|(shape, _)| self.check_shape(name, tensor.dims(), &shape)).transpose()?;
        Ok(tensor)
    }
}

/// A copy of a tensor that has been handed out, or of the weight that it stands for.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    match placeholder::weight_of(tensor) {
        Some(weight) => weight.whole(),
        None if tensor.device().is_cpu() => tensor.detach().force_contiguous(),
        None => {
            // The last step may have been queued by another thread, on a stream of its own.
            runtime::synchronize(std::slice::from_ref(tensor.device()))?;
            Ok(transfer(tensor, &Device::Cpu, Route::Direct)?)
        }
    }
}

impl std::fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pretrained").field("path", &self.files.path).field("dtype", &self.dtype).finish_non_exhaustive()
    }
}

struct Backend(Pretrained);

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.hand_out(name, Some((shape, init)), dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.hand_out(name, None, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.files.shape(name).is_some()
            || self.0.adapter_part(name).is_some()
            || self.0.offers_narrow(name)
            || self.0.offers_own_head(name)
            || self.0.saved.contains_key(name)
            || self.0.loaded.lock().contains_key(name)
    }
}
