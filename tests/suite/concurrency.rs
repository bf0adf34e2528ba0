//! Replicas overlap, and callers can never deadlock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use crate::support::*;

#[test]
fn replicas_overlap_in_forward_and_in_backward() -> Result<()> {
    let (dp, _) = mlp(4);
    let x = random(0, (8, 4));
    let meeting = || {
        let forward = rendezvous(4);
        let backward = rendezvous(4);
        move |m: &Mlp, x: Tensor| forward().and_then(|()| in_backward(&mlp_loss(m, x)?, backward.clone())).map(Mean)
    };
    dp.call(&x, meeting())?.backward()?;
    dp.trainer().sgd(0.1).build()?.step(&x, meeting())?;

    let replicas = replicate(dp.module(), dp.devices())?;
    let f = meeting();
    let losses = parallel_apply(&replicas, scatter(&x, dp.devices(), 0)?, |m, x| Ok(Sum(f(m, x)?.0)))?;
    gather(losses, &primary(), 0)?.backward()?;
    Ok(())
}

#[test]
fn threads_last_and_one_device_starts_none() -> Result<()> {
    let threads = |dp: &DataParallel<()>| {
        dp.call(random(0, 3), |_, _| Ok(Items(vec![std::thread::current().name().map(String::from)])))
    };
    assert_eq!(threads(&bare(1, 0))?, [std::thread::current().name().map(String::from)]);
    let dp = bare(3, 0);
    assert_eq!(threads(&dp)?[1..], [Some("replica-1".into()), Some("replica-2".into())]);
    Ok(())
}

#[test]
fn the_wrapper_and_its_parts_cross_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<(DataParallel<Mlp>, Trainer<Mlp>, Hold, Sharded, Error, Replicas<Mlp>)>();
}

#[test]
fn a_call_from_inside_a_call_is_an_error() -> Result<()> {
    for n in [1, 3] {
        let dp = bare(n, 0);
        let other = bare(2, 0);
        let x = random(0, 3);
        for inner in [&dp, &other] {
            fails(dp.call(&x, |_, x| Ok(inner.call(&x, |_, x| Ok(x))?)), &["inside another"]);
        }
        close_tensors(&dp.call(&x, |_, x| Ok(x))?, &x, 0.0);
    }
    Ok(())
}

#[test]
fn callers_on_many_threads_and_in_a_rayon_pool_get_right_results() -> Result<()> {
    for n in [1, 3] {
        let (first, vars) = mlp(n);
        let (second, _) = mlp(2);
        let expected: Vec<_> = (0..12)
            .map(|seed| {
                Ok(gradients(&vars, &mlp_loss(first.module(), batch(seed, 5).to_device(&primary())?)?.backward()?))
            })
            .collect::<Result<_>>()?;
        let check = |seed: usize| -> Result<()> {
            let loss = |dp: &DataParallel<Mlp>| dp.call(batch(seed, 5), |m, x| Ok(Mean(mlp_loss(m, x)?)));
            close_tensors(&loss(&second)?, &loss(&first)?, 1e-5);
            close_named(&gradients(&vars, &loss(&first)?.backward()?), &expected[seed], 1e-5);
            Ok(())
        };
        std::thread::scope(|scope| {
            (0..4)
                .map(|seed| scope.spawn(move || check(seed)))
                .collect::<Vec<_>>()
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })?;
        rayon::ThreadPoolBuilder::new()
            .num_threads(3)
            .build()?
            .install(|| (0..12).into_par_iter().try_for_each(check))?;
    }
    Ok(())
}

#[test]
fn a_stalled_replica_is_named() -> Result<()> {
    for slow in 0..3 {
        let (log, _guard) = Log::start(tracing::Level::WARN);
        let dp = bare(3, 0);
        let warned = AtomicBool::new(false);
        dp.set_stall_warning(Duration::from_millis(200));
        let name = format!("replica {slow} on {} has been running", devices::name(&dp.devices()[slow]));
        let start = Instant::now();
        dp.call(batch(0, 3), |_, _| {
            while index() == slow && !warned.load(Ordering::SeqCst) && start.elapsed() < Duration::from_secs(60) {
                warned.store(log.text().contains(&name), Ordering::SeqCst);
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        })?;
        assert!(warned.into_inner(), "{}", log.text());
    }
    Ok(())
}

#[test]
fn phases_are_traced_and_profiled() -> Result<()> {
    isolated(&[""], || {
        let (log, _guard) = Log::start(tracing::Level::INFO);
        let (dp, _) = mlp(2);
        let mut trainer = dp.trainer().sgd(0.1).build()?;
        let (loss, profile) = dp.profile(|| trainer.step(batch(0, 4), mlp_loss))?;
        loss?;
        for phase in ["scatter", "weights", "forward", "backward", "reduce", "gather", "update"] {
            assert!(log.text().contains(&format!("step:{phase}")), "{phase} in {}", log.text());
            assert!(profile.phases().any(|(name, times)| name == phase && times.len() == 2), "{phase} in {profile}");
        }
        assert!(log.text().contains("forward{replica=1}"));
        Ok(())
    })
}

#[test]
#[cfg(target_os = "linux")]
fn only_cpu_replicas_lower_their_priority() -> Result<()> {
    isolated(&["CANDLE_NUM_THREADS=2"], || {
        let niceness = |name: &str| {
            let stats = std::fs::read_dir("/proc/self/task").unwrap();
            let stats = stats.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("stat")).ok());
            let own = stats.filter(|stat| stat.contains(name));
            own.map(|stat| stat.rsplit(") ").next().unwrap().split(' ').nth(16).unwrap().parse().unwrap())
                .max()
                .unwrap()
        };
        let main = format!("{} (", std::process::id());
        let before: i32 = niceness(&main);
        // Large enough for candle's pool, which a replica is then the first to use.
        let x = Tensor::zeros((2, 1 << 17), DType::F32, &Device::Cpu)?;
        let dp = DataParallel::new((), devices::cpu(2), 0)?;
        dp.infer(&x, |(), x| if index() == 1 { &x + &x } else { Ok(x) })?;
        assert_eq!([&main, "(candle-bp", "(replica-1"].map(niceness), [before, before, (before + 5).min(19)]);
        Ok(())
    })
}
