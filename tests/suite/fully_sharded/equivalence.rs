//! A fully sharded model trains and infers as the ordinary one.

use proptest::prelude::*;

use super::*;
use crate::gpus::simulated;

#[derive(Clone, Debug)]
struct Case {
    plan: Plan,
    devices: usize,
    stored: DType,
    compute_dtype: DType,
    optimizer: usize,
    clips: bool,
    micro_batches: usize,
    offloads: bool,
    is_lora: bool,
    /// For each step, the rows of its batches, of which all but the last accumulate.
    batches: Vec<Vec<usize>>,
    skipped_step: usize,
    frozen_from_step: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let plan = (3..10usize, 1..3usize, any::<[bool; 4]>()).prop_map(
        |(width, blocks, [is_tied, recomputes, has_experts, fuses_loss])| Plan {
            width,
            blocks,
            is_tied,
            recomputes,
            has_experts,
            fuses_loss,
        },
    );
    let dtypes = prop::sample::select(vec![DType::F32, DType::F32, DType::BF16, DType::F16]);
    let batches = prop::collection::vec(prop::collection::vec(1..8usize, 1..3), 4);
    let settings = (0..3usize, 1..4usize, any::<[bool; 2]>(), prop::bool::weighted(0.25), 0..8usize, 0..8usize);
    (plan, 1..=5usize, dtypes.clone(), dtypes, batches, settings).prop_map(
        |(plan, devices, stored, compute_dtype, batches, settings)| {
            let (optimizer, micro_batches, [clips, offloads], is_lora, skipped_step, frozen_from_step) = settings;
            Case {
                plan,
                devices,
                stored,
                compute_dtype,
                optimizer,
                clips,
                micro_batches,
                offloads,
                is_lora,
                batches,
                skipped_step,
                frozen_from_step,
            }
        },
    )
}

/// The first weights, the last ones, and the losses, norms and scores on the way.
fn outcome(case: &Case, source: &Source, is_sharded: bool) -> Result<(Named, Named, Named)> {
    let weights = source.open(DType::F32)?;
    let weights = if case.is_lora { weights.lora(2, 4.0, |layer| layer.starts_with("blocks")) } else { weights };
    let dp = source.wrap(&weights, team(if is_sharded { case.devices } else { 1 }), is_sharded)?;
    let first = trained(&weights);
    let builder = match case.optimizer {
        0 => dp.trainer().sgd(0.002),
        1 => dp.trainer().vars(&weights.vars()).sgd(0.002).momentum(0.9),
        _ => dp.trainer().adamw(ParamsAdamW { lr: 0.005, eps: 0.5, ..adam() }).no_decay(|name| name.contains(".up.")),
    };
    let builder =
        builder.compute_dtype(case.compute_dtype).micro_batches(if is_sharded { case.micro_batches } else { 1 });
    let builder = if case.clips { builder.clip_norm(0.5) } else { builder };
    let mut trainer = if case.offloads && is_sharded { builder.offload() } else { builder }.build()?;
    let mut seen = Named::new();
    for (step, batches) in case.batches.iter().enumerate() {
        if step == case.frozen_from_step {
            trainer.freeze(|name| name.contains("embedding") || name.contains(".a."))?;
        }
        let factor = if step == case.skipped_step { f64::NAN } else { 1.0 };
        let loss = |net: &Built<Net>, words| net.loss(words)?.to_dtype(DType::F32)? * factor;
        for (number, &rows) in batches[1..].iter().enumerate() {
            trainer.accumulate(words(100 * number + step, rows), loss)?;
        }
        let loss = trainer.step(words(step + 50, batches[0]), loss)?;
        if step != case.skipped_step {
            seen.insert(format!("loss and norm {step}"), vec![scalar(&loss), trainer.grad_norm()?]);
        }
    }
    assert_eq!(trainer.skipped()?, usize::from(case.skipped_step < case.batches.len()));
    seen.insert("scores".into(), values(&dp.infer(words(9, 4), |net, words| net.scores(words))?));
    Ok((first, trained(&weights), seen))
}

fn check(case: &Case) -> Result<()> {
    let source = Source::of(case.plan, case.stored)?;
    let [found, expected] = [outcome(case, &source, true)?, outcome(case, &source, false)?];
    assert_eq!(found.0, expected.0);
    // The changes, since the weights themselves would hide a wrong gradient.
    let changes = |(first, last, _): &(Named, Named, Named)| -> Named {
        let change = |name: &String| last[name].iter().zip(&first[name]).map(|(last, first)| last - first).collect();
        last.keys().map(|name| (name.clone(), change(name))).collect()
    };
    let tolerance = match case.compute_dtype {
        DType::F32 => 3e-4,
        DType::F16 => 0.02,
        _ => 0.1,
    };
    close_named(&changes(&found), &changes(&expected), tolerance);
    close_named(&found.2, &expected.2, tolerance);
    Ok(())
}

fn check_many(cases_to_run: u32, seed: u64) {
    let config = ProptestConfig {
        cases: cases_to_run,
        rng_seed: proptest::test_runner::RngSeed::Fixed(seed),
        max_shrink_iters: 0,
        ..quick()
    };
    proptest!(config, |(case in cases())| check(&case).unwrap());
}

#[test]
fn any_model_settings_and_devices_give_the_weights_of_the_ordinary_trainer_on_one() {
    check_many(if on_gpu() { 16 } else { 160 }, 1);
}

#[test]
#[ignore = "needs gpusim"]
fn so_does_every_link() -> Result<()> {
    let links = ["LINK=nvlink", "LINK=none", "LINK=corrupt", "POOLS=0"];
    simulated(&links.map(|link| format!("GPUSIM_GPUS=5 GPUSIM_{link}")), || {
        check_many(8, crc32fast::hash(case().unwrap().as_bytes()).into());
        assert_eq!(simulator::counter("violations", 0), Some(0.0));
        Ok(())
    })
}

#[test]
fn seeded_dropout_collectives_and_second_derivatives_are_as_ever() -> Result<()> {
    let source = Source::of(Plan { has_experts: true, ..PLAN }, DType::F32)?;
    let loss = |net: &Built<Net>, words: Tensor| {
        let x = net.embedding.forward(&words)?;
        let y = net.blocks[0].layer().forward(&x)?;
        let penalty = nn::gradients(&y.sqr()?, &[&x])?[0].sqr()?.mean_all()?;
        let y = nn::Dropout::new(0.3).forward(&y, true)?;
        // The replicas' backwards then differ on both sides of the collective.
        let y = net.experts[index() % 2].forward(&y)?;
        let y = y.broadcast_add(&collective::all_sum(&y.mean(0)?)?)?;
        net.blocks[1].forward(&net.experts[index() / 2].forward(&y)?)?.sqr()?.mean_all()? + penalty
    };
    let run = |is_sharded| {
        let (dp, weights) = source.start(4, is_sharded)?;
        let mut trainer = dp.trainer().sgd(0.01).clip_norm(1.0).seed(3).build()?;
        [7, 3].into_iter().try_for_each(|rows| trainer.step(words(rows, rows), loss).map(drop))?;
        anyhow::Ok(trained(&weights))
    };
    close_named(&run(true)?, &run(false)?, 1e-5);
    Ok(())
}

#[test]
fn two_trainers_and_calls_see_each_others_steps() -> Result<()> {
    let source = Source::of(PLAN, DType::F32)?;
    let run = |is_sharded| {
        let (dp, weights) = source.start(2, is_sharded)?;
        let scores = || anyhow::Ok(values(&dp.infer(words(0, 1), |net, words| net.scores(words))?));
        let mut all = scores()?;
        let mut one = dp.trainer().sgd(0.03).compute_dtype(DType::F16).offload().build()?;
        let mut other = dp.trainer().sgd(0.02).build()?;
        for step in 1..3 {
            train(&mut one, step)?;
            train(&mut other, step)?;
            all.extend(scores()?);
        }
        anyhow::Ok((trained(&weights), all))
    };
    let [found, expected] = [run(true)?, run(false)?];
    close_named(&found.0, &expected.0, 1e-3);
    close(&found.1, &expected.1, 5e-3);
    Ok(())
}

#[test]
fn muon_trains_the_adapters_of_a_sharded_model() -> Result<()> {
    let source = Source::of(PLAN, DType::BF16)?;
    let run = |is_sharded| {
        let weights = source.open(DType::F32)?.lora(2, 4.0, |layer| layer.ends_with("gate"));
        let dp = source.wrap(&weights, team(3), is_sharded)?;
        train(&mut dp.trainer().optimizer(optim::Muon::default(), 0.02).build()?, 3)?;
        anyhow::Ok(trained(&weights))
    };
    close_named(&run(true)?, &run(false)?, 1e-3);
    Ok(())
}
