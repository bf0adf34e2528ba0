//! Dropout's masks, and their seeds.

use crate::support::*;

fn masks(x: Tensor) -> Candle<Tensor> {
    Tensor::cat(&[nn::ops::dropout(&x, 0.25)?, nn::ops::dropout(&x, 0.25)?], 1)
}

fn ones() -> Tensor {
    Tensor::ones((2, 1001), DType::F32, &primary()).unwrap()
}

#[test]
fn it_keeps_the_mean_and_its_gradient_is_its_mask() -> Result<()> {
    let x = Var::from_tensor(&ones())?;
    let y = nn::replay::with_state(nn::replay::State::of_piece(0, 0), || nn::Dropout::new(0.25).forward(&x, true))?;
    close(&[scalar(&y.mean_all()?)], &[1.0], 0.05);
    assert!(values(&y).iter().all(|value| *value == 0.0 || (value - 4.0 / 3.0).abs() < 1e-6));
    close_tensors(y.backward()?.get(&x).unwrap(), &y, 0.0);
    close_tensors(&nn::Dropout::new(0.25).forward(&x, false)?, &x, 0.0);
    Ok(())
}

#[test]
fn a_wrappers_seed_starts_masks_that_differ_by_call_replica_and_draw() -> Result<()> {
    let dp = bare(2, 0);
    let run = |seed| -> Result<Vec<f64>> {
        dp.set_seed(seed)?;
        Ok([values(&dp.call(ones(), |_, x| masks(x))?), values(&dp.call(ones(), |_, x| masks(x))?)].concat())
    };
    let first = run(1)?;
    assert!(first == run(1)? && first != run(2)?);
    let all: Vec<_> = first.chunks(1001).collect();
    assert!((0..all.len()).all(|place| !all[..place].contains(&all[place])));
    Ok(())
}

#[test]
fn a_resumed_trainer_draws_the_masks_of_an_unbroken_one() -> Result<()> {
    let trainer = |seed| mlp(2).0.trainer().sgd(0.1).micro_batches(2).seed(seed).build();
    let step = |trainer: &mut Trainer<Mlp>| -> Result<Vec<f64>> {
        let (_, masks) = trainer.step_with(batch(0, 8), |m, x| Ok((mlp_loss(m, x.clone())?, masks(x)?)))?;
        Ok(values(&masks))
    };
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("checkpoint");
    let mut unbroken = trainer(1)?;
    let first = step(&mut unbroken)?;
    unbroken.save(&file)?;
    let second = step(&mut unbroken)?;
    let mut resumed = trainer(1)?;
    resumed.load(&file)?;
    assert!(step(&mut resumed)? == second && first != second && step(&mut trainer(2)?)? != first);
    Ok(())
}
