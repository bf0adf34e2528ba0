//! Hands out placeholders, to the layers that take them.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use super::drawn::Drawn;
use super::{Backend, Pretrained};
use crate::sharding::{FirstValues, Placeholder, ShardedWeight, TAKES_PLACEHOLDER, placeholder};

struct ShardingBackend {
    whole: Backend,
    ranks: usize,
    /// The names that a layer is about to ask for, and would take a placeholder of.
    accepted: Mutex<HashSet<String>>,
}

fn is_usual_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl Pretrained {
    /// Runs `wrap` on a builder whose linear layers and embeddings are sharded over so many `ranks`. If that fails, these
    /// weights can be used again.
    #[doc(hidden)]
    pub fn sharded<T, E: From<candle_core::Error> + ToString>(
        &self,
        ranks: usize,
        wrap: impl FnOnce(VarBuilder<'static>) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.check_unused()?;
        let backend = ShardingBackend { whole: Backend(self.clone()), ranks, accepted: Mutex::default() };
        wrap(VarBuilder::from_backend(Box::new(backend), self.dtype, self.device.clone())).map_err(|error| {
            self.loaded.lock().clear();
            self.variable_map().clear();
            let placeholders = std::mem::take(&mut *self.placeholders.lock());
            let misuse = placeholder::explain(&error.to_string(), placeholders.iter().map(|one| &one.weight));
            misuse.map_or(error, |message| candle_core::Error::Msg(message).into())
        })
    }

    fn check_unused(&self) -> Result<()> {
        if let Some(name) = self.loaded.lock().keys().next() {
            bail!(
                "`weights` has already given `{name}` to a model, and `fully_sharded` needs weights of its own: open them \
                 again, or save them and open that file"
            );
        }
        Ok(())
    }

    /// The first values of the weight `name`, and whether it trains, unless only the ordinary way can give or refuse it.
    fn first_values(&self, name: &str, shape: &Shape, init: Init) -> Result<Option<(FirstValues, bool)>> {
        let is_frozen = self.is_frozen(name);
        if self.saved.contains_key(name) || self.loaded.lock().contains_key(name) {
            return Ok(None);
        }
        let Some(stored) = self.files.dtype(name) else {
            if !self.is_fresh(name) {
                return Ok(None);
            }
            let drawn = Drawn::new(name, init, shape)?;
            let first = FirstValues { dtype: DType::F64, read: Box::new(move |elements| drawn.run(elements)) };
            return Ok(Some((first, !is_frozen)));
        };
        let Some(dtype) = DType::try_from(stored).ok().filter(|&dtype| is_usual_float(dtype)) else { return Ok(None) };
        self.check_shape(name, self.files.shape(name).unwrap_or_default(), shape)?;
        let files = self.files.clone();
        let name = name.to_string();
        let first = FirstValues { dtype, read: Box::new(move |elements| files.read_run(&name, elements)) };
        Ok(Some((first, !is_frozen && self.loras.is_empty())))
    }
}

impl SimpleBackend for ShardingBackend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let weights = &self.whole.0;
        let is_matrix = matches!(shape.dims(), [(1..), (2..)]) && is_usual_float(dtype);
        let is_for_layer = self.accepted.lock().remove(name);
        if is_matrix
            && is_for_layer
            && let Some((first_values, trains)) = weights.first_values(name, &shape, init)?
        {
            let weight = ShardedWeight::new(name, shape.clone(), dtype, trains, first_values, self.ranks);
            let placeholder = Placeholder::new(Arc::new(weight), dtype, device, None)?;
            weights.keep(name, placeholder.tensor.clone(), trains)?;
            weights.placeholders.lock().push(placeholder);
        }
        let tensor = self.whole.get(shape, name, init, dtype, device)?;
        Ok(if is_for_layer { tensor } else { placeholder::exposed(&tensor).clone() })
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.whole.get_unchecked(name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        if let Some(layer) = name.strip_suffix(TAKES_PLACEHOLDER) {
            self.accepted.lock().insert(format!("{layer}weight"));
        }
        // The parts of a frozen weight are narrow in any case.
        self.whole.contains_tensor(name) && !self.whole.0.offers_narrow(name)
    }
}
