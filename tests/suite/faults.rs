//! A fault on any replica loses nothing.

use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Error,
    Panic,
    ErrorInBackward,
    PanicInBackward,
}

pub const FAULTS: [Fault; 4] = [Fault::Error, Fault::Panic, Fault::ErrorInBackward, Fault::PanicInBackward];

impl Fault {
    /// `hidden`, with this fault at it on the replica `on`.
    pub fn strike(self, on: usize, hidden: &Tensor) -> Candle<Tensor> {
        let strike = move || match self {
            Fault::Error | Fault::ErrorInBackward => candle_core::bail!("planted"),
            // Unlike `panic!`, this prints nothing.
            _ => std::panic::resume_unwind(Box::new("planted")),
        };
        match self {
            _ if index() != on => Ok(hidden.clone()),
            Fault::Error | Fault::Panic => strike().map(|()| hidden.clone()),
            _ => in_backward(hidden, strike),
        }
    }
}

/// The loss of [`mlp`], with a fault between its layers on one replica. In backward, some
/// gradients are already on their way by then.
pub fn faulty(fault: Fault, on: usize) -> impl Fn(&Mlp, Tensor) -> Candle<Mean> + Sync {
    move |model, x| {
        let hidden = fault.strike(on, &model.layers[0].forward(&x)?)?;
        Ok(Mean(model.layers[1].forward(&hidden)?.sqr()?.mean_all()?))
    }
}

type Configure = fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp>;
const TRAINERS: [Configure; 4] = [
    |b| b,
    |b| b.clip_norm(0.5).micro_batches(2),
    |b| b.diloco(DiLoCo { inner_steps: 2, ..Default::default() }),
    |b| b.sharded(),
];

#[test]
fn a_call_names_the_replica_and_the_next_one_works() -> Result<()> {
    for n in [1, 3] {
        let (dp, vars) = mlp(n);
        let x = random(0, (7, 4));
        let expected = gradients(&vars, &probe(&dp.module().forward(&x)?)?.backward()?);
        for (fault, on) in FAULTS.into_iter().flat_map(|fault| (0..n).map(move |on| (fault, on))) {
            let name = format!("replica {on} on {}", devices::name(&dp.devices()[on]));
            fails(
                dp.call(&x, faulty(fault, on)).map_err(Into::into).and_then(|loss| loss.backward()),
                &[&name, "planted"],
            );
            close_named(&gradients(&vars, &probe(&dp.forward(&x)?)?.backward()?), &expected, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn a_backward_that_failed_halfway_leaves_nothing_for_the_next() -> Result<()> {
    let w = var(2f32);
    let dp = DataParallel::new(w.clone(), team(2), 0)?;
    let (a, b) = dp.call(tensor(&[1f32, 2.]), |w, x| Ok((x.broadcast_mul(w)?, (x.broadcast_mul(w)? * 10.0)?)))?;
    fails((in_backward(&a, || candle_core::bail!("planted"))? + &b)?.backward(), &["planted"]);
    assert_eq!(scalar(a.backward()?.get(&w).unwrap()), 3.0);
    Ok(())
}

/// Runs `disturb` before each step of one trainer, which must end bit for bit like an undisturbed one.
fn ends_like_a_twin(
    n: usize,
    steps: usize,
    disturb: impl Fn(&mut Trainer<Mlp>, usize) -> Result<()>,
    configure: Configure,
) -> Result<Trainer<Mlp>> {
    let (dp, found) = mlp(n);
    let (other, expected) = mlp(n);
    let mut trainer = configure(dp.trainer().adamw(adam())).build()?;
    let mut twin = configure(other.trainer().adamw(adam())).build()?;
    for step in 0..steps {
        disturb(&mut trainer, step)?;
        [&mut trainer, &mut twin]
            .into_iter()
            .try_for_each(|trainer| trainer.step(batch(step, 7), mlp_loss).map(drop))?;
    }
    assert_eq!(snapshot(&found), snapshot(&expected));
    Ok(trainer)
}

#[test]
fn a_failed_step_changes_nothing() -> Result<()> {
    for (n, configure) in [1, 3].into_iter().flat_map(|n| TRAINERS.map(|configure| (n, configure))) {
        let disturb = |trainer: &mut Trainer<Mlp>, step: usize| {
            fails(
                trainer.step(batch(0, 7), faulty(FAULTS[step % 4], step / 4)),
                &[&format!("replica {}", step / 4), "planted"],
            );
            // These show only when the outputs are joined, after the gradients have been exchanged.
            fails(trainer.step_with(batch(0, 7), |m, x| Ok((mlp_loss(m, x.clone())?, x.sum_all()?))), &["`output.1`"]);
            fails(trainer.step(batch(0, 7), |m, x| Ok(Weighted(mlp_loss(m, x)?, -1.0))), &["negative"]);
            Ok(())
        };
        assert_eq!(ends_like_a_twin(n, 4 * n, disturb, configure)?.steps(), 4 * n);
    }
    Ok(())
}

#[test]
fn a_gradient_that_is_not_finite_skips_the_step_everywhere() -> Result<()> {
    isolated(&[""], || {
        let alone: Configure = |b| b.diloco(DiLoCo { inner_steps: 100, ..Default::default() });
        for (n, configure) in [
            (1, TRAINERS[0]),
            (3, TRAINERS[0]),
            (3, TRAINERS[3]),
            (3, TRAINERS[1]),
            (3, |b| b.compute_dtype(DType::BF16)),
            (3, alone),
        ] {
            let (log, _guard) = Log::start(tracing::Level::WARN);
            let disturb = |trainer: &mut Trainer<Mlp>, step: usize| {
                let poison = |on_this: bool| if on_this { [f64::NAN, f64::INFINITY][step % 2] } else { 1.0 };
                Ok(trainer.step(batch(0, 7), |m, x| mlp_loss(m, x)? * poison(index() == step / 2)).map(drop)?)
            };
            let mut trainer = ends_like_a_twin(n, 2 * n, disturb, configure)?;
            assert_eq!((trainer.steps(), trainer.skipped()?), (4 * n, 2 * n));
            assert!(
                scalar(&trainer.step(batch(0, 7), mlp_loss)?).is_finite() && log.text().contains("step 1 was skipped"),
                "{}",
                log.text()
            );
        }
        Ok(())
    })
}

#[test]
fn weights_changed_from_outside_are_reported_and_kept() -> Result<()> {
    for (n, configure) in
        [(1, TRAINERS[0]), (3, TRAINERS[0]), (3, TRAINERS[3]), (3, TRAINERS[2]), (2, |b| b.compute_dtype(DType::BF16))]
    {
        let (dp, mut vars) = mlp(n);
        let mut trainer = configure(dp.trainer().sgd(0.1)).build()?;
        (0..2).try_for_each(|step| trainer.step(batch(step, 7), mlp_loss).map(drop))?;
        vars.set_one("layers.1.bias", tensor(&[1f32, 2., 3.]))?;
        let changed = snapshot(&vars);
        let outcome = (0..3).try_for_each(|step| trainer.step(batch(step, 7), mlp_loss).map(drop));
        assert!(matches!(outcome, Err(Error::WeightsChanged)), "{outcome:?}");
        fails(trainer.step(batch(0, 7), mlp_loss), &["reload()"]);
        assert_eq!((snapshot(&vars), trainer.steps()), (changed, 2));

        trainer.reload()?;
        let (_, seen) = trainer.step_with(batch(0, 7), |m, x| {
            Ok((mlp_loss(m, x)?, Each(m.layers[1].bias().unwrap().force_contiguous()?)))
        })?;
        assert!(seen.iter().all(|bias| values(bias) == [1., 2., 3.]));
        assert_eq!((trainer.skipped()?, trainer.steps()), (0, 3));
    }
    Ok(())
}

#[test]
fn weights_swapped_in_for_an_evaluation_leave_no_trace() -> Result<()> {
    for holds in [false, true] {
        let (dp, mut found) = mlp(3);
        let (other, expected) = mlp(3);
        let mut trainers = [dp.trainer().sgd(0.1).build()?, other.trainer().sgd(0.1).build()?];
        for step in 0..3 {
            let own = dp.module().layers[1].bias().unwrap().copy()?;
            found.set_one("layers.1.bias", tensor(&[9f32, 9., 9.]))?;
            let hold = holds.then(|| dp.hold_weights()).transpose()?;
            dp.forward(&random(0, (3, 4)))?;
            drop(hold);
            found.set_one("layers.1.bias", own)?;
            trainers.iter_mut().try_for_each(|trainer| trainer.step(batch(step, 7), mlp_loss).map(drop))?;
        }
        assert_eq!(snapshot(&found), snapshot(&expected));
    }
    Ok(())
}

/// The walk ends while sums are still on their way to the primary, and their memory is then freed.
#[test]
fn a_backward_that_fails_outside_the_replicas_leaves_nothing_behind() -> Result<()> {
    use std::sync::atomic::{AtomicBool, Ordering};
    // Two types make two buckets, which arrive one after the other.
    let a = var(&[2f32]);
    let b = var(&[3f64]);
    let must_fail = std::sync::Arc::new(AtomicBool::new(true));
    let derived = |weight: &Var| {
        let must_fail = must_fail.clone();
        in_backward(
            weight,
            move || if must_fail.load(Ordering::SeqCst) { candle_core::bail!("planted") } else { Ok(()) },
        )
    };
    let dp = DataParallel::new((derived(&a)?, derived(&b)?), team(3), 0)?;
    // The primary's replica would itself walk behind the derived weights, so it leaves them out.
    let weighted = |(a, b): &(Tensor, Tensor), x: Tensor| {
        if index() == 0 { Ok(x) } else { x.broadcast_mul(&(a * b.to_dtype(DType::F32)?)?) }
    };
    let loss = || dp.call(tensor(&[1f32, 2., 4.]), weighted);
    fails(loss()?.backward(), &["planted"]);
    must_fail.store(false, Ordering::SeqCst);
    let store = loss()?.backward()?;
    assert_eq!([&a, &b].map(|weight| scalar(store.get(weight).unwrap())), [18., 12.]);
    Ok(())
}
