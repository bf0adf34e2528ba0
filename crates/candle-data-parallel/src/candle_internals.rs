//! Everything that relies on how candle 0.11.1 works inside, and not on what it documents.
//!
//! Each assumption has a test below, so a candle that breaks one fails here by name. Three have no function:
//! - Backward gives each node a gradient in memory of its own, so the collectives may overwrite it.
//! - Backward visits the arguments of a node from the last to the first, each with all that only it leads to.
//! - A node drops its arguments before its custom op.

use std::hash::{Hash, Hasher};

use candle_core::{Device, Storage, Tensor};
use candle_nn::BatchNorm;

use crate::error::Result;

/// The nodes that a backward from `root` visits, in that order. A node whose only argument is a
/// variable that nothing else uses comes directly before that variable.
pub(crate) fn backward_order(root: &Tensor) -> Vec<&Tensor> {
    root.sorted_nodes()
}

/// The same for two tensors exactly if they are views of one allocation.
pub(crate) fn memory_of(tensor: &Tensor) -> *const Storage {
    std::ptr::from_ref(&*tensor.storage_and_layout().0)
}

/// A tensor's place in the order of creation.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Serial(usize);

impl Serial {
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

/// candle has no getter for this setting.
pub(crate) fn removes_mean(norm: &BatchNorm) -> bool {
    !format!("{norm:?}").contains("remove_mean: false")
}

/// Whether a panic is that of a backward which came to a computed tensor that had got no gradient.
pub(crate) fn says_gradient_is_missing(message: &str) -> bool {
    message.contains("grad not populated")
}

/// candle passes on the errors of the driver, cuBLAS and cuRAND only as text.
pub(crate) fn says_out_of_memory(message: &str) -> bool {
    ["OUT_OF_MEMORY", "ALLOC_FAILED", "ALLOCATION_FAILED"].iter().any(|code| message.contains(code))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use candle_core::{DType, Var};
    use parking_lot::Mutex;

    use super::*;
    use crate::autograd::node;

    fn variable() -> Var {
        Var::new(&[1f32], &Device::Cpu).unwrap()
    }

    #[test]
    fn backward_follows_the_listed_order_and_takes_a_cat_from_its_end() -> Result<()> {
        let visits = Arc::new(Mutex::new(Vec::new()));
        let leaves = [variable(), variable()];
        let tap = |index: usize| {
            let visits = visits.clone();
            node(&leaves[index], (&1.into(), DType::F32, &Device::Cpu), move |_, _| {
                visits.lock().push(index);
                Ok(None)
            })
        };
        let taps = [tap(0)?, tap(1)?];
        let root = Tensor::cat(&taps, 0)?;
        let listed: Vec<_> = backward_order(&root).into_iter().map(Tensor::id).collect();
        assert_eq!(listed, [&root, &taps[1], &leaves[1], &taps[0], &leaves[0]].map(Tensor::id));
        root.backward()?;
        assert_eq!(*visits.lock(), [1, 0]);
        Ok(())
    }

    #[test]
    fn a_computed_tensor_without_a_gradient_is_a_known_panic() -> Result<()> {
        let root = node(&variable().sqr()?, (&1.into(), DType::F32, &Device::Cpu), |_, _| Ok(None))?;
        let error = crate::error::contain(|| Ok(root.backward()?)).unwrap_err();
        assert!(says_gradient_is_missing(&error.to_string()), "{error}");
        Ok(())
    }

    #[test]
    fn a_chain_of_nodes_drops_without_deep_recursion() -> Result<()> {
        let longer = |chain: Tensor, _| node(&chain, (&1.into(), DType::F32, &Device::Cpu), |_, _| Ok(None));
        let chain = (0..100_000).try_fold(variable().into_inner(), longer)?;
        assert!(std::thread::spawn(move || drop(chain)).join().is_ok());
        Ok(())
    }

    #[test]
    fn equal_gradients_do_not_share_memory() -> Result<()> {
        let leaves = [variable(), variable()];
        let gradients = leaves[0].add(&leaves[1])?.backward()?;
        let [first, second] = leaves.each_ref().map(|leaf| memory_of(gradients.get(leaf).unwrap()));
        assert_ne!(first, second);
        Ok(())
    }

    #[test]
    fn views_share_their_memory() -> Result<()> {
        let tensor = variable();
        assert_eq!(memory_of(&tensor.detach().reshape((1, 1))?.t()?), memory_of(&tensor));
        assert_ne!(memory_of(&tensor.copy()?), memory_of(&tensor));
        Ok(())
    }

    #[test]
    fn serials_follow_the_order_of_creation() -> Result<()> {
        let before = variable();
        let now = Serial::now()?;
        assert!(Serial::of(&before) < now && now < Serial::of(&variable()));
        Ok(())
    }

    #[test]
    fn a_batch_norm_shows_whether_it_removes_the_mean() -> Result<()> {
        for remove_mean in [false, true] {
            let config = candle_nn::BatchNormConfig { remove_mean, ..Default::default() };
            let norm = candle_nn::batch_norm(1, config, candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu))?;
            assert_eq!(removes_mean(&norm), remove_mean);
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_failed_allocation_names_its_code() -> Result<()> {
        let error = Tensor::zeros(1usize << 42, DType::U8, &runtime::handle(0, 0)?).unwrap_err();
        assert!(says_out_of_memory(&error.to_string()), "{error}");
        Ok(())
    }
}
