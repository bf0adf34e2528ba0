//! Long runs and large sizes.

use rand::Rng;

use crate::faults::{FAULTS, Fault, faulty};
use crate::fully_sharded::{self, Net, PLAN, Plan, Source, trained};
use crate::support::*;

/// A line of `/proc/self/status`, where there is one.
fn status(name: &str) -> Option<f64> {
    std::fs::read_to_string("/proc/self/status")
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(name))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

fn soak_rounds() -> Result<usize> {
    Ok(std::env::var("SOAK_ROUNDS").map_or(Ok(if on_gpu() { 120 } else { 2000 }), |rounds| rounds.parse())?)
}

/// Threads, simulated GPU bytes and resident KiB.
type Usage = (Option<f64>, Option<f64>, Option<f64>);

fn usage() -> Usage {
    (status("Threads:"), simulator::is_present().then(|| counted("memory", 3)), status("VmRSS:"))
}

fn assert_flat(early: Usage) {
    let late = usage();
    println!("threads, simulated GPU bytes and resident KiB: {early:?} after a quarter, {late:?} at the end");
    assert_eq!((late.0, late.1), (early.0, early.1));
    assert!(late.2.zip(early.2).is_none_or(|(late, early)| late < early + 16_384.0));
}

/// Each round is one call with its backward, and one step.
#[test]
fn random_faults_leave_results_memory_and_threads_alone() -> Result<()> {
    isolated(&[""], || {
        let rounds = soak_rounds()?;
        let (dp, found) = mlp(3);
        let (other, expected) = mlp(3);
        let mut rng = seeded::rng(5);
        let mut trainer = dp.trainer().adamw(adam()).build()?;
        let mut twin = other.trainer().adamw(adam()).build()?;
        // Pools start at their first use, which for some is a slow step and for rayon's own a quick one.
        rayon::current_num_threads();
        let slowly = |m: &Mlp, x| (std::thread::sleep(std::time::Duration::from_millis(5)), mlp_loss(m, x)).1;
        [&mut trainer, &mut twin].into_iter().try_for_each(|trainer| trainer.step(batch(0, 3), slowly).map(drop))?;
        let mut early = None;
        for round in 0..rounds {
            let x = batch(round, rng.random_range(3..12));
            let fault = FAULTS[rng.random_range(0..4)];
            let on = rng.random_range(0..3);
            match rng.random_range(0..10) {
                0 => fails(trainer.step(&x, faulty(fault, on)), &["planted"]),
                1 => fails(
                    dp.call(&x, faulty(fault, on)).map_err(Into::into).and_then(|loss| loss.backward()),
                    &["planted"],
                ),
                2 => drop(trainer.step(&x, |m, x| mlp_loss(m, x)? * if index() == on { f64::NAN } else { 1.0 })?),
                _ => {}
            }
            dp.call(&x, |m, x| Ok(Mean(mlp_loss(m, x)?)))?.backward()?;
            [&mut trainer, &mut twin].into_iter().try_for_each(|trainer| trainer.step(&x, mlp_loss).map(drop))?;
            if round == rounds / 4 {
                early = Some(usage());
            }
        }
        assert_eq!(snapshot(&found), snapshot(&expected));
        assert_flat(early.unwrap());
        Ok(())
    })
}

/// Every fused layer, both collectives, and faults between them.
#[derive(Replicate)]
struct Mixed {
    table: nn::Embedding,
    gru: nn::GRU,
    qkv: nn::Linear,
    feed_forward: Recompute<nn::FeedForward>,
}

impl Mixed {
    fn loss(&self, words: Tensor, fault: Option<(Fault, usize)>) -> Candle<Tensor> {
        let x = self.table.forward(&words.t()?.contiguous()?)?;
        let x = self.gru.run(&x, &candle_nn::RNN::zero_state(&self.gru, words.dim(0)?)?)?.0.transpose(0, 1)?;
        let settings = nn::ops::Attention { causal: true, dropout: 0.1, ..Default::default() };
        let x = nn::ops::self_attention(&self.qkv.forward(&x)?, 1, &settings)?;
        let all = collective::all_gather(&x, 0)?;
        let x = fault.map_or(Ok(x.clone()), |(fault, on)| fault.strike(on, &x))?;
        let x = self.feed_forward.forward(&x.broadcast_add(&collective::all_sum(&all.mean(0)?)?)?)?;
        nn::loss::linear_cross_entropy(&x, &nn::Linear::new(self.table.embeddings().clone(), None), &words)
    }
}

#[test]
fn random_faults_in_fused_layers_rules_and_collectives_leave_no_trace() -> Result<()> {
    isolated(&[""], || {
        let start = || -> Result<_> {
            let (vb, vars) = builder(DType::F32);
            let linear = |outputs, name| nn::linear(8, outputs, vb.pp(name));
            let model = Mixed {
                table: nn::embedding(5, 8, vb.pp("table"))?,
                gru: nn::gru(8, 8, Default::default(), vb.pp("gru"))?,
                qkv: linear(24, "qkv")?,
                feed_forward: Recompute::new(nn::FeedForward::new(
                    linear(8, "up")?,
                    nn::Activation::Silu,
                    linear(8, "down")?,
                )),
            };
            let builder = DataParallel::new(model, team(3), 0)?.trainer().vars(&vars).sharded().seed(1).clip_norm(1.0);
            let builder = builder.optimizer(optim::Lion::default(), 1e-3).compute_dtype(DType::BF16);
            Ok((builder.optimizer_for(|name| name == "up.weight", optim::Muon::default(), 1e-3).build()?, vars))
        };
        let (mut trainer, found) = start()?;
        let (mut twin, expected) = start()?;
        let mut rng = seeded::rng(6);
        let rounds = soak_rounds()? / 4;
        let mut early = None;
        for round in 0..rounds {
            let words = seeded::indices(round as u64, (rng.random_range(3..7), 3), 5)?;
            for trainer in [&mut trainer, &mut twin] {
                trainer.accumulate(&words, |model, words| model.loss(words, None))?;
            }
            let fault = (FAULTS[rng.random_range(0..4)], rng.random_range(0..3));
            if rng.random() {
                fails(trainer.step(&words, |model, words| model.loss(words, Some(fault))), &["planted"]);
            }
            for trainer in [&mut trainer, &mut twin] {
                trainer.step(&words, |model, words| model.loss(words, None))?;
                trainer.skipped()?;
            }
            early = early.or((round == rounds / 4).then(usage));
        }
        assert_eq!((snapshot(&found), trainer.skipped()?), (snapshot(&expected), 0));
        assert_flat(early.unwrap());
        Ok(())
    })
}

#[test]
fn random_faults_in_a_fully_sharded_model_leave_no_trace() -> Result<()> {
    isolated(&[""], || {
        let source = Source::of(Plan { blocks: 1, recomputes: true, has_experts: true, ..PLAN }, DType::F32)?;
        let start = || -> Result<_> {
            let (dp, weights) = source.start(3, true)?;
            let builder = dp.trainer().adamw(adam()).clip_norm(1.0).compute_dtype(DType::BF16).micro_batches(2);
            Ok((builder.offload().build()?, dp, weights))
        };
        let (mut trainer, dp, found) = start()?;
        let (mut twin, _, expected) = start()?;
        let mut rng = seeded::rng(7);
        let rounds = soak_rounds()? / 4;
        let mut early = None;
        // Pools start at their first use, which for some is a slow step and for rayon's own a quick one.
        rayon::current_num_threads();
        for round in 0..rounds {
            let words = fully_sharded::words(round, rng.random_range(3..8));
            let loss = |net: &Built<Net>, words| net.loss(words);
            let fault = Some((FAULTS[rng.random_range(0..4)], rng.random_range(0..3)));
            let faulty = |net: &Built<Net>, words| net.faulty_loss(words, fault);
            if rng.random_range(0..4) == 0 {
                trainer.step(&words, |net, words| net.loss(words)? * if index() == 1 { f64::NAN } else { 1.0 })?;
            }
            [&mut trainer, &mut twin].into_iter().try_for_each(|trainer| trainer.accumulate(&words, loss).map(drop))?;
            match rng.random_range(0..4) {
                0 => fails(trainer.step(&words, faulty), &["planted"]),
                1 => fails(trainer.accumulate(&words, faulty), &["planted"]),
                2 => fails(
                    dp.infer(&words, |net, words| net.faulty_loss(words, Some((Fault::Panic, 2))).map(Mean)),
                    &["planted"],
                ),
                _ => {}
            }
            for trainer in [&mut trainer, &mut twin] {
                trainer.step(&words, loss)?;
                trainer.skipped()?;
            }
            early = early.or((round == rounds / 4).then(usage));
        }
        assert_eq!(trained(&found), trained(&expected));
        assert_flat(early.unwrap());
        Ok(())
    })
}

#[test]
fn threads_end_with_the_last_graph() -> Result<()> {
    isolated(&[""], || {
        let run = || Ok::<_, Error>(mlp(4).0.forward(&random(0, (8, 4)))?);
        // Starts the threads that candle and the driver keep.
        rayon::current_num_threads();
        run()?.backward()?;
        let settled = || (std::thread::sleep(std::time::Duration::from_millis(300)), status("Threads:")).1;
        let before = settled();
        let output = run()?;
        assert!(before.is_none() || settled() > before);
        drop(output);
        assert_eq!(settled(), before);
        Ok(())
    })
}

#[test]
fn a_sequence_of_ten_thousand_steps_fits_the_stack() -> Result<()> {
    for n in [1, 2] {
        let w = var(&[1f32]);
        let dp = DataParallel::new(w.as_tensor().clone(), team(n), 0)?;
        let unrolled = |w: &Tensor, x: Tensor| {
            (0..10_000).try_fold(x, |h, _| (h * w)?.reshape((1, 1))?.reshape(1))?.sum_all().map(Sum)
        };
        let x = Tensor::ones(n, DType::F32, &primary())?;
        assert_eq!(values(dp.call(&x, unrolled)?.backward()?.get(&w).unwrap()), [10_000.0 * n as f64]);
        dp.trainer().sgd(1e-5).build()?.step(&x, unrolled)?;
        close(&values(&w), &[1.0 - 0.1 * n as f64], 1e-5);
    }
    Ok(())
}

#[test]
fn five_thousand_tensors() -> Result<()> {
    let model: Vec<Tensor> = (0..5000).map(|_| var(&[1f32, 1.]).into_inner()).collect();
    let dp = DataParallel::new(model, team(2), 0)?;
    let loss = |model: &Vec<Tensor>, x: Tensor| Ok(Sum(Tensor::cat(model, 0)?.broadcast_mul(&x)?.sum_all()?));
    let store = dp.call(tensor(&[1f32, 2.]), loss)?.backward()?;
    assert!(dp.module().iter().all(|w| values(store.get(w).unwrap()) == [3., 3.]));
    dp.trainer().sgd(0.25).build()?.step(tensor(&[1f32, 2.]), loss)?;
    assert!(dp.module().iter().all(|w| values(w) == [0.25, 0.25]));
    Ok(())
}

#[test]
fn sixty_four_cpu_replicas() -> Result<()> {
    assert_trains_like_one_device(devices::cpu(devices::MAX_DEVICES), Transport::Auto)
}
