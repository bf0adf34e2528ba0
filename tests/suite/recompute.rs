//! `Recompute` against the same layers without it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

#[derive(Clone, Replicate)]
struct Block {
    linear: nn::Linear,
    norm: nn::BatchNorm,
    /// Forward reads it, and then changes it.
    #[replicate(buffer)]
    gain: Var,
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Candle<Tensor> {
        let y = self.norm.forward_t(&self.linear.forward(x)?, true)?;
        let y = y.broadcast_mul(&self.gain.detach().force_contiguous()?)?;
        self.gain.set(&(self.gain.detach() + 0.25)?)?;
        nn::ops::dropout(&y.tanh()?, 0.3)? + x
    }
}

/// The weights and buffers after training a block that is used twice, the first time through `wrap`.
fn trained<L: Module + Replicate>(wrap: impl Fn(Block) -> L, uses_trainer: bool) -> Result<Named> {
    let (vb, vars) = builder(DType::F32);
    let gain = Var::from_tensor(&vb.get_with_hints(1, "gain", nn::Init::Const(1.0))?)?;
    let block =
        Block { linear: nn::linear(4, 4, vb.pp("linear"))?, norm: nn::batch_norm(4, 1e-2, vb.pp("norm"))?, gain };
    let dp = DataParallel::new((nn::linear(4, 4, vb.pp("first"))?, wrap(block.clone()), block), team(2), 0)?;
    let loss = |(first, wrapped, plain): &(nn::Linear, L, Block), x: Tensor| {
        x.apply(first)?.apply(wrapped)?.apply(wrapped)?.apply(plain)?.sqr()?.mean_all()
    };
    dp.set_seed(1)?;
    if uses_trainer {
        let mut trainer = dp.trainer().sgd(0.1).sharded().build()?;
        (0..2).try_for_each(|step| trainer.step(batch(step, 7), loss).map(drop))?;
    } else {
        let mut optimizer = candle_nn::SGD::new(vars.all_vars(), 0.1)?;
        for step in 0..2 {
            optimizer.backward_step(&dp.call(batch(step, 7), |m, x| loss(m, x).map(Mean))?)?;
        }
    }
    Ok(snapshot(&vars))
}

#[test]
fn it_changes_no_weight_mask_or_buffer() -> Result<()> {
    for uses_trainer in [false, true] {
        let expected = trained(|block| block, uses_trainer)?;
        close_named(&trained(Recompute::new, uses_trainer)?, &expected, 1e-5);
        close_named(&trained(|block| Recompute::new(Recompute::new(block)), uses_trainer)?, &expected, 1e-5);
    }
    Ok(())
}

#[test]
fn it_keeps_no_activation_and_runs_once_for_each_backward() -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let layer = Recompute::new(move |x: &Tensor| {
        counter.fetch_add(1, Ordering::SeqCst);
        let held_by_the_graph = counter.clone();
        in_backward(&x.sqr()?, move || {
            let _held = &held_by_the_graph;
            Ok(())
        })
    });
    let x = var(&[3f32]);
    let y = layer.forward(&x)?;
    assert_eq!(Arc::strong_count(&runs), 2);
    for _ in 0..2 {
        assert_eq!(values(y.backward()?.get(&x).unwrap()), [6.]);
    }
    assert_eq!(runs.load(Ordering::SeqCst), 3);
    Ok(())
}

#[test]
fn what_it_cannot_repeat_is_an_error() -> Result<()> {
    let noisy = Recompute::new(|x: &Tensor| x * x.rand_like(0.0, 1.0)?);
    fails(noisy.forward(&var(&[1f32; 8]))?.backward(), &["Recompute", "nn::Dropout"]);
    let dp = DataParallel::new(Recompute::new(sync_batch_norm(4, 1e-5, builder(DType::F32).0)?), team(2), 0)?;
    fails(dp.call(batch(0, 4), |layer, x| layer.forward_t(&x, true)), &["SyncBatchNorm"]);
    Ok(())
}
