//! Pretrained weights as variables, frozen tensors and adapters.

mod files;
mod lora;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use parking_lot::Mutex;
use runtime::kernel::arithmetic_dtype;
use runtime::{Route, transfer};

use self::files::Files;
pub(crate) use self::lora::Adapter;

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
    lora: Option<Lora>,
    /// Every tensor that has been handed out, so that a second request gets the same one.
    loaded: Arc<Mutex<BTreeMap<String, Tensor>>>,
    vars: VarMap,
}

fn is_running_statistic(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}

impl Pretrained {
    /// Opens a safetensors file, or a model's folder, sharded or not. Its tensors become variables of `dtype`.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let files = Arc::new(Files::open(path.as_ref())?);
        Ok(Self {
            files,
            dtype,
            device: device.clone(),
            frozen: Vec::new(),
            fresh: Vec::new(),
            lora: None,
            loaded: Arc::default(),
            vars: VarMap::new(),
        })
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
    /// its siblings build an adapter of this `rank`, scaled by `alpha / rank`.
    #[must_use]
    pub fn lora(mut self, rank: usize, alpha: f64, layers: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lora = Some(Lora { rank, alpha, layers: Arc::new(layers) });
        self
    }

    /// A builder for the model. All builders of one `Pretrained` give the same tensors.
    pub fn builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), self.dtype, self.device.clone())
    }

    /// The variables that train, which the map gains as the model is built.
    pub fn vars(&self) -> VarMap {
        self.vars.clone()
    }

    /// Writes every tensor of the files, and the fresh ones, to one safetensors file, with the adapters merged
    /// into their weights. What cannot have changed keeps its stored type.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.variables_on_host()?;
        for layer in self.adapted_layers() {
            let wide = arithmetic_dtype(self.dtype);
            let mut take =
                |part: &str| tensors.remove(&format!("{layer}.{part}")).map(|tensor| tensor.to_dtype(wide)).transpose();
            let (Some(up), Some(down), Some(lora)) = (take(lora::UP)?, take(lora::DOWN)?, &self.lora) else { continue };
            let name = format!("{layer}.weight");
            let merged =
                (self.files.read(&name)?.to_dtype(wide)? + (up.matmul(&down)? * (lora.alpha / lora.rank as f64))?)?;
            tensors.insert(name, merged.to_dtype(self.dtype)?);
        }
        let loaded = self.loaded.lock().clone();
        for name in self.files.names().chain(loaded.keys().filter(|name| self.adapter_part(name).is_none())) {
            if !tensors.contains_key(name) {
                let tensor = match self.files.shape(name) {
                    Some(_) => self.files.read(name)?,
                    None => transfer(&loaded[name], &Device::Cpu, Route::Direct)?,
                };
                tensors.insert(name.clone(), tensor);
            }
        }
        files::write_tensors(file.as_ref(), &tensors)
    }

    /// Writes PEFT's `adapter_config.json` and `adapter_model.safetensors` into `folder`, with any fresh layers.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let layers = self.adapted_layers();
        let Some(lora) = self.lora.as_ref().filter(|_| !layers.is_empty()) else {
            bail!(
                "there is no adapter to save: call `lora` with a closure that matches a linear layer, and then build the model"
            )
        };
        let mut tensors = self.variables_on_host()?;
        tensors.retain(|name, _| self.files.shape(name).is_none());
        let fresh = tensors.keys().filter(|name| self.adapter_part(name).is_none());
        let modules: BTreeSet<&str> =
            fresh.map(|name| name.rsplit_once('.').map_or(name.as_str(), |(module, _)| module)).collect();
        let config = serde_json::json!({
            "peft_type": "LORA", "r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": 0.0, "bias": "none",
            "target_modules": layers, "modules_to_save": (!modules.is_empty()).then_some(modules), "fan_in_fan_out": false,
        });
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).map_err(|error| candle_core::Error::from(error).with_path(folder))?;
        let tensors = tensors.into_iter().map(|(name, tensor)| (format!("base_model.model.{name}"), tensor)).collect();
        files::write_tensors(&folder.join("adapter_model.safetensors"), &tensors)?;
        files::write(&folder.join("adapter_config.json"), format!("{config:#}\n").as_bytes())
    }

    fn variables_on_host(&self) -> Result<BTreeMap<String, Tensor>> {
        let loaded = self.loaded.lock();
        let variables = loaded.iter().filter(|(_, tensor)| tensor.is_variable());
        variables.map(|(name, tensor)| Ok((name.clone(), transfer(tensor, &Device::Cpu, Route::Direct)?))).collect()
    }

    /// The layers that have taken an adapter.
    fn adapted_layers(&self) -> Vec<String> {
        let loaded = self.loaded.lock();
        let parts = loaded.keys().filter_map(|name| self.adapter_part(name));
        parts.filter(|(_, part, _)| *part == lora::UP).map(|(layer, ..)| layer.into()).collect()
    }

    /// If `name` is a part of a layer's adapter: that layer, the part, and the shape of the layer's weight.
    fn adapter_part<'a>(&self, name: &'a str) -> Option<(&'a str, &'static str, [usize; 2])> {
        let lora = self.lora.as_ref()?;
        let split = |part: &'static str| Some((name.strip_suffix(part)?.strip_suffix('.')?, part));
        let (layer, part) = [lora::DOWN, lora::UP, lora::SCALE].into_iter().find_map(split)?;
        let shape = self.files.shape(&format!("{layer}.weight"))?.try_into().ok()?;
        (lora.layers)(layer).then_some((layer, part, shape))
    }

    /// A tensor's first values, and whether it trains.
    fn initial(&self, name: &str, wanted: Option<&(Shape, Init)>, dtype: DType) -> Result<(Tensor, bool)> {
        let is_frozen = self.frozen.iter().any(|frozen| frozen(name));
        if let (Some((layer, part, [outputs, inputs])), Some(Lora { rank, alpha, .. })) =
            (self.adapter_part(name), &self.lora)
        {
            return Ok(match part {
                lora::SCALE => (Tensor::new((alpha / *rank as f64).to_bits() as i64, &Device::Cpu)?, false),
                _ if !(1..=1 << 16).contains(rank) || !alpha.is_finite() => {
                    bail!(
                        "`lora` got the rank {rank} and the alpha {alpha}: the rank must be from 1 to 65536, and alpha finite"
                    )
                }
                lora::DOWN => (lora::initial_down(layer, *rank, inputs)?, true),
                _ => (Tensor::zeros((outputs, *rank), dtype, &Device::Cpu)?, true),
            });
        }
        if self.files.shape(name).is_some() {
            return Ok((self.files.read(name)?, !is_frozen && self.lora.is_none()));
        }
        match wanted {
            Some((shape, init)) if self.fresh.iter().any(|fresh| fresh(name)) => {
                Ok((init.var(shape, arithmetic_dtype(dtype), &Device::Cpu)?.detach(), !is_frozen))
            }
            _ => {
                let is_alike = |other: &&String| other.ends_with(name) || name.ends_with(other.as_str());
                let hint =
                    self.files.names().find(is_alike).map(|other| format!(" (it has `{other}`)")).unwrap_or_default();
                bail!(
                    "{} has no `{name}`{hint}: check the model and its prefix, or allow a new weight with `fresh`",
                    self.files.path.display()
                )
            }
        }
    }

    fn tensor(&self, name: &str, wanted: Option<(Shape, Init)>, dtype: DType, device: &Device) -> Result<Tensor> {
        let known = self.loaded.lock().get(name).cloned();
        let tensor = match known {
            Some(tensor) if tensor.is_variable() && tensor.dtype() != dtype => {
                bail!(
                    "the variable `{name}` is of {:?}, and was asked for again as {dtype:?}: convert it in forward",
                    tensor.dtype()
                )
            }
            Some(tensor) => tensor.to_dtype(dtype)?.to_device(device)?,
            None => {
                let (values, trains) = self.initial(name, wanted.as_ref(), dtype)?;
                let mut tensor = values.to_dtype(dtype)?.to_device(device)?;
                // Forward writes a running statistic, so it is a variable even if the layer is frozen.
                if dtype.is_float() && (trains || is_running_statistic(name)) {
                    let variable = Var::from_tensor(&tensor)?;
                    tensor = variable.as_tensor().clone();
                    if !is_running_statistic(name) {
                        self.vars
                            .data()
                            .lock()
                            .unwrap_or_else(std::sync::PoisonError::into_inner)
                            .insert(name.into(), variable);
                    }
                }
                self.loaded.lock().entry(name.into()).or_insert(tensor).clone()
            }
        };
        match wanted {
            Some((shape, _)) if shape != *tensor.shape() => bail!(
                "`{name}` is {:?} in {}, and the model wants {:?}: check its configuration",
                tensor.dims(),
                self.files.path.display(),
                shape.dims()
            ),
            _ => Ok(tensor),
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
        self.0.tensor(name, Some((shape, init)), dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.tensor(name, None, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.files.shape(name).is_some()
            || self.0.adapter_part(name).is_some()
            || self.0.loaded.lock().contains_key(name)
    }
}
