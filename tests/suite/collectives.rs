//! `all_gather` and `all_sum` inside a closure.

use collective::{all_gather, all_sum};

use crate::support::*;

/// Each row must pick its own second view among those of the whole batch, after centring on the batch's mean.
fn contrastive(model: &Mlp, x: Tensor) -> Candle<Tensor> {
    let rows = replica().map_or(0..x.dim(0)?, |replica| replica.rows());
    let views = model.forward(&x.tanh()?)?;
    let all = all_gather(&views.t()?, 1)?;
    let mean = (all_sum(&views.sum_keepdim(0)?)? / all.dim(1)? as f64)?;
    let scores = model.forward(&x)?.broadcast_sub(&mean)?.matmul(&all)?;
    nn::loss::cross_entropy(&scores, &Tensor::arange(rows.start as u32, rows.end as u32, x.device())?)
}

#[test]
fn a_contrastive_loss_and_its_gradients_are_those_of_one_device() -> Result<()> {
    let x = Var::from_tensor(&random(0, (7, 4)))?;
    let (alone, vars) = mlp(1);
    let loss = contrastive(alone.module(), x.as_tensor().clone())?;
    let store = loss.backward()?;
    let expected = gradients(&vars, &store);
    candle_nn::SGD::new(vars.all_vars(), 0.5)?.step(&store)?;
    for shares in [&[1.0][..], &[1.0; 2], &[1.0; 3], &[1.0; 8], &[0.0, 3.0, 0.0, 1.0]] {
        let (mut dp, found) = mlp(shares.len());
        dp.set_shares(shares)?;
        let parallel = dp.call(&x, |model, x| contrastive(model, x).map(Mean))?;
        close_tensors(&parallel, &loss, 1e-5);
        let of_parallel = parallel.backward()?;
        close_named(&gradients(&found, &of_parallel), &expected, 1e-5);
        close_tensors(of_parallel.get(&x).unwrap(), store.get(&x).unwrap(), 1e-5);
        close_tensors(&dp.trainer().sgd(0.5).sharded().build()?.step(x.detach(), contrastive)?, &loss, 1e-5);
        close_named(&snapshot(&found), &snapshot(&vars), 1e-5);
    }
    Ok(())
}

#[test]
fn whole_numbers_and_empty_tensors_travel_too() -> Result<()> {
    let seen = bare(3, 0).infer(tensor(&[5u32, 6, 7, 8]), |_, x| {
        let some = x.narrow(0, 0, if index() == 1 { 0 } else { x.dim(0)? })?;
        Ok(Each(Tensor::cat(&[all_gather(&some, 0)?, all_sum(&x.narrow(0, 0, 1)?)?], 0)?))
    })?;
    assert_eq!(seen.len(), 3);
    for seen in seen {
        assert_eq!(seen.to_vec1::<u32>()?, [5, 6, 8, 20]);
    }
    Ok(())
}

#[test]
fn a_replica_that_strays_gets_an_error_and_the_next_step_works() -> Result<()> {
    let (dp, vars) = mlp(3);
    let before = snapshot(&vars);
    let mut trainer = dp.trainer().sgd(0.1).build()?;
    type Stray = fn(&Tensor) -> Candle<Tensor>;
    let strays: [(Stray, &str); 3] = [
        (|x| Ok(x.clone()), "never reached"),
        (all_sum, "same branch"),
        (|x| all_gather(&x.narrow(1, 0, 1)?, 0), "different shapes"),
    ];
    for (stray, words) in strays {
        let loss = |model: &Mlp, x| {
            let y = model.forward(&x)?;
            if index() == 1 { stray(&y) } else { all_gather(&y, 0) }?.mean_all()
        };
        fails(trainer.step(batch(0, 6), loss), &[words]);
    }
    fails(
        dp.trainer().sgd(0.1).micro_batches(2).build()?.step(batch(0, 6), contrastive),
        &["`all_gather`", "micro_batches", "whole batch"],
    );
    fails(all_gather(&random(0, 2), 1), &["all_gather"]);
    assert_eq!(snapshot(&vars), before);
    trainer.step(batch(0, 6), contrastive)?;
    assert_ne!(snapshot(&vars), before);
    Ok(())
}
