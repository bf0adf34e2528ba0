//! Update rules, and the rest of a research loop: schedules, averages, accumulation and norms.

use optim::{Lion, Muon, Sgd, Step, UpdateRule};

use crate::support::*;

type BuilderCall<'a> = dyn Fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp> + 'a;
type StudentAndTeacher = (Mlp, Mlp);
type Configure = fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp>;

/// Divides by the gradient's norm and the count, and keeps the last weight and a count of its own.
struct Normalised;

impl UpdateRule for Normalised {
    fn init(&self, weight: &Tensor) -> Candle<Vec<Tensor>> {
        Ok(vec![weight.clone(), Tensor::new(0u32, weight.device())?])
    }

    fn update(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        state: &[Tensor],
        step: &Step,
    ) -> Candle<(Tensor, Vec<Tensor>)> {
        let norm = (gradient.sqr()?.sum_all()?.sqrt()? + 0.5)?;
        let counted = (&state[1] + state[1].ones_like()?)?;
        if counted.to_scalar::<u32>()? as usize != step.count() {
            candle_core::bail!("the count is {}", step.count());
        }
        let descent = (gradient.broadcast_div(&norm)? * (step.learning_rate() / step.count() as f64))?;
        Ok((((weight - descent)? + ((weight - &state[0])? * 0.5)?)?, vec![weight.clone(), counted]))
    }
}

/// Lion from its paper, in candle's operations.
struct PlainLion;

impl UpdateRule for PlainLion {
    fn init(&self, weight: &Tensor) -> Candle<Vec<Tensor>> {
        Ok(vec![weight.zeros_like()?])
    }

    fn update(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        state: &[Tensor],
        step: &Step,
    ) -> Candle<(Tensor, Vec<Tensor>)> {
        let direction = (((&state[0] * 0.9)? + (gradient * 0.1)?)?.sign()? + (weight * 0.5)?)?;
        Ok(((weight - (direction * step.learning_rate())?)?, vec![((&state[0] * 0.99)? + (gradient * 0.01)?)?]))
    }
}

fn is_weight(name: &str) -> bool {
    name.ends_with("weight")
}

/// Twenty steps by hand on one device, clipped to 0.3, with the rule and the rate that `choose` gives for each name.
fn by_hand(choose: impl Fn(&str) -> (Box<dyn UpdateRule>, f64)) -> Result<Named> {
    let (dp, vars) = mlp(1);
    let all: Vec<(String, Var)> = vars.data().lock().unwrap().clone().into_iter().collect();
    let mut states =
        all.iter().map(|(name, var)| choose(name).0.init(&var.detach().copy()?)).collect::<Candle<Vec<_>>>()?;
    for step in 0..20 {
        let store = mlp_loss(dp.module(), batch(step, 7).to_device(&primary())?)?.backward()?;
        let norm = gradients(&vars, &store).values().flatten().map(|value| value * value).sum::<f64>().sqrt();
        for ((name, var), state) in all.iter().zip(&mut states) {
            let (rule, rate) = choose(name);
            let gradient = (store.get(var).unwrap().detach() * (0.3 / (norm + 1e-6)).min(1.0))?;
            let told = Step::new(rate * optim::warmup_cosine(3, 20, 0.1)(step), step + 1, true);
            let (weight, new_state) = rule.update(&var.detach().copy()?, &gradient, state, &told)?;
            var.set(&weight)?;
            *state = new_state;
        }
    }
    Ok(snapshot(&vars))
}

/// The same through a trainer, with a step in the middle that is skipped.
fn by_trainer(n: usize, configure: impl Fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp>) -> Result<Named> {
    let (dp, vars) = mlp(n);
    let schedule = |step: usize| optim::warmup_cosine(3, 20, 0.1)(step - usize::from(step > 10));
    let mut trainer = configure(dp.trainer().clip_norm(0.3).schedule(schedule)).build()?;
    for step in 0..20 {
        if step == 10 {
            trainer.step(batch(0, 7), |model, x| mlp_loss(model, x)? * f64::NAN)?;
        }
        trainer.step(batch(step, 7), mlp_loss)?;
    }
    assert_eq!(trainer.skipped()?, 1);
    Ok(snapshot(&vars))
}

#[test]
fn each_rule_equals_its_definition_on_any_devices() -> Result<()> {
    let lion = Lion { weight_decay: 0.5, ..Default::default() };
    let with_muon = |name: &str| -> (Box<dyn UpdateRule>, f64) {
        if is_weight(name) { (Box::new(Muon::default()), 0.02) } else { (Box::new(Sgd::default()), 0.1) }
    };
    let expected =
        [by_hand(|_| (Box::new(PlainLion), 0.01))?, by_hand(|_| (Box::new(Normalised), 0.1))?, by_hand(with_muon)?];
    let ways: [(usize, Configure); 4] =
        [(1, |b| b), (3, |b| b.sharded()), (2, |b| b.micro_batches(2)), (8, |b| b.sharded())];
    for (n, way) in ways {
        close_named(&by_trainer(n, |b| way(b).optimizer(lion, 0.01))?, &expected[0], 1e-4);
        close_named(&by_trainer(n, |b| way(b).optimizer(Normalised, 0.1))?, &expected[1], 1e-4);
        let several = |b: TrainerBuilder<Mlp>| {
            b.optimizer_for(|_| true, lion, 9.0).optimizer_for(is_weight, Muon::default(), 0.02)
        };
        close_named(
            &by_trainer(n, |b| several(way(b)).optimizer_for(|name| !is_weight(name), Sgd::default(), 0.1))?,
            &expected[2],
            1e-3,
        );
    }
    close_named(
        &by_trainer(3, |b| b.sharded().compute_dtype(DType::BF16).optimizer(Normalised, 0.1))?,
        &expected[1],
        0.02,
    );
    let islands = DiLoCo { inner_steps: 1, outer_lr: 1.0, outer_momentum: 0.0 };
    close_named(&by_trainer(1, |b| b.diloco(islands).optimizer(Normalised, 0.1))?, &expected[1], 1e-4);
    Ok(())
}

/// The values are those of PyTorch 2.13 after 20 steps at a rate of 0.05 on `((w - target) ** 2).sum()`. Its Muon
/// iterates in bf16.
#[test]
fn adamw_sgd_and_muon_match_torch_optim() -> Result<()> {
    let sgd = Sgd { momentum: 0.9, nesterov: true, weight_decay: 0.1 };
    let cases: [(Box<dyn UpdateRule>, [f64; 6], f64); 3] = [
        (Box::new(optim::AdamW::default()), [1.131938, -0.107087, -0.669874, 1.045857, 0.140907, 0.510104], 1e-5),
        (Box::new(sgd), [0.903892, -0.107185, -0.823503, 0.639521, 0.132186, -1.539821], 1e-5),
        (Box::new(Muon::default()), [0.864923, -0.662557, -0.726403, 1.429289, -0.129393, 0.616617], 2e-2),
    ];
    for (rule, expected, tolerance) in cases {
        let dp = DataParallel::new(var(&[[0.5f32, -1.], [0.25, 2.], [-0.75, 1.5]]), team(2), 0)?;
        let mut trainer = dp.trainer().optimizer(rule, 0.05).build()?;
        let targets = tensor(&[[1f32, 0.], [-1., 0.5], [0.25, -2.]]).broadcast_left(2)?;
        for _ in 0..20 {
            trainer.step(&targets, |w, targets| targets.broadcast_sub(w)?.sqr()?.sum((1, 2))?.mean_all())?;
        }
        close(&values(dp.module()), &expected, tolerance);
    }
    Ok(())
}

/// Plain descent, which goes wrong on a bias at one learning rate each.
struct Unreliable;

impl UpdateRule for Unreliable {
    fn init(&self, weight: &Tensor) -> Candle<Vec<Tensor>> {
        Ok(vec![weight.zeros_like()?])
    }

    fn update(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        state: &[Tensor],
        step: &Step,
    ) -> Candle<(Tensor, Vec<Tensor>)> {
        let sum = (&state[0] + gradient)?;
        match step.learning_rate() {
            1.0 if weight.dims() == [3] => candle_core::bail!("planted"),
            2.0 if weight.dims() == [3] => std::panic::resume_unwind(Box::new("planted")),
            3.0 if weight.dims() == [3] => Ok((weight.clone(), Vec::new())),
            rate => Ok(((weight - (&sum * rate)?)?, vec![sum])),
        }
    }
}

#[test]
fn a_rule_that_fails_changes_nothing() -> Result<()> {
    for n in [1, 3] {
        let (dp, found) = mlp(n);
        let (other, expected) = mlp(n);
        let build = |dp: &DataParallel<Mlp>| {
            dp.trainer()
                .sharded()
                .optimizer(Unreliable, 0.1)
                .optimizer_for(is_weight, optim::AdamW::default(), 0.01)
                .build()
        };
        let mut trainer = build(&dp)?;
        let mut twin = build(&other)?;
        for (rate, words) in [(1.0, "planted"), (2.0, "panicked: planted"), (3.0, "must keep the shapes")] {
            trainer.set_learning_rate(rate);
            fails(trainer.step(batch(9, 5), mlp_loss), &["`layers.1.bias`", words]);
            trainer.set_learning_rate(0.1);
            trainer.step(batch(0, 5), mlp_loss)?;
            twin.step(batch(0, 5), mlp_loss)?;
        }
        assert_eq!((snapshot(&found), trainer.steps()), (snapshot(&expected), 3));
    }
    Ok(())
}

#[test]
fn bad_rules_schedules_and_averages_are_refused() -> Result<()> {
    let (dp, vars) = mlp(2);
    fails(dp.trainer().optimizer(Muon::default(), 0.1).build(), &["bias`", "Muon is for matrices", "optimizer_for"]);
    fails(dp.trainer().optimizer_for(is_weight, Muon::default(), 0.1).build(), &["no `optimizer_for` matches", "bias"]);
    fails(dp.trainer().optimizer(Lion { beta1: 2.0, ..Default::default() }, 0.1).build(), &["`beta1`"]);
    fails(dp.trainer().sgd(0.1).ema(&mlp(1).1, 1.5).build(), &["`decay`"]);
    fails(dp.trainer().sgd(0.1).ema(&vars, 0.5).build(), &["variables of its own"]);
    let (vb, strangers) = builder(DType::F32);
    vb.get(2, "stranger")?;
    fails(dp.trainer().sgd(0.1).ema(&strangers, 0.5).build(), &["stranger", "layers.0.weight"]);
    let mut trainer = dp.trainer().sgd(0.1).schedule(|step| [1.0, -1.0][step]).build()?;
    fails(trainer.grad_norms(), &["take a step"]);
    trainer.step(batch(0, 4), mlp_loss)?;
    fails(trainer.step(batch(0, 4), mlp_loss), &["`schedule` of step 1"]);
    Ok(())
}

#[test]
fn builder_calls_work_in_any_order() -> Result<()> {
    let train = |is_reversed: bool| -> Result<Named> {
        let (vb, vars) = builder(DType::F32);
        let dp = DataParallel::new(Mlp::new(&[4, 6, 3], vb.pp("renamed"))?, team(2), 0)?;
        let mut calls: Vec<Box<BuilderCall<'_>>> = vec![
            Box::new(|b| b.vars(&vars)),
            Box::new(|b| b.adamw(adam())),
            Box::new(|b| b.no_decay(|name| name == "renamed.layers.0.weight")),
            Box::new(|b| b.lr_scale(|name| if name == "renamed.layers.0.bias" { 3.0 } else { 1.0 })),
            Box::new(|b| b.optimizer_for(|name| name == "renamed.layers.1.weight", Muon::default(), 0.1)),
        ];
        if is_reversed {
            calls.reverse();
        }
        calls.iter().fold(dp.trainer(), |builder, call| call(builder)).build()?.step(batch(0, 4), mlp_loss)?;
        Ok(snapshot(&vars))
    };
    assert_eq!(train(true)?, train(false)?);
    Ok(())
}

#[test]
fn accumulated_batches_are_one_batch_even_after_a_failure() -> Result<()> {
    let (alone, expected) = mlp(1);
    let mut whole = alone.trainer().adamw(adam()).clip_norm(0.3).build()?;
    let losses = (0..2).map(|step| Ok(scalar(&whole.step(batch(step, 12), mlp_loss)?))).collect::<Result<Vec<_>>>()?;
    let ways: [(usize, Configure); 3] = [(1, |b| b), (3, |b| b), (3, |b| b.sharded().micro_batches(2))];
    for (n, way) in ways {
        let (dp, found) = mlp(n);
        let mut trainer = way(dp.trainer()).adamw(adam()).clip_norm(0.3).build()?;
        for (step, expected) in losses.iter().enumerate() {
            let rows = |start, len| batch(step, 12).narrow(0, start, len).unwrap();
            let own = scalar(&mlp_loss(dp.module(), rows(1, 9).to_device(&primary())?)?);
            trainer.accumulate(rows(0, 1), mlp_loss)?;
            close(&[scalar(&trainer.accumulate(rows(1, 9), mlp_loss)?)], &[own], 1e-5);
            fails(
                trainer.accumulate(rows(0, 9), crate::faults::faulty(crate::faults::Fault::ErrorInBackward, 0)),
                &["planted"],
            );
            fails(trainer.step(rows(0, 9), |model, x| mlp_loss(model, x).map(Sum)), &["same kind"]);
            assert_eq!(trainer.steps(), step);
            close(&[scalar(&trainer.step(rows(10, 2), mlp_loss)?)], &[*expected], 1e-5);
        }
        close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    }
    Ok(())
}

#[test]
fn each_variable_has_its_gradients_norm() -> Result<()> {
    let ways: [(usize, Configure); 3] = [(1, |b| b.micro_batches(3)), (2, |b| b), (3, |b| b.sharded().clip_norm(0.01))];
    for (n, way) in ways {
        let (dp, vars) = mlp(n);
        let store = mlp_loss(dp.module(), batch(0, 7).to_device(&primary())?)?.backward()?;
        let norm = |(name, values): (String, Vec<f64>)| {
            (name, vec![values.iter().map(|value| value * value).sum::<f64>().sqrt()])
        };
        let expected: Named = gradients(&vars, &store).into_iter().map(norm).collect();
        let mut trainer = way(dp.trainer()).sgd(0.1).build()?;
        trainer.step(batch(0, 7), mlp_loss)?;
        fails(trainer.step(batch(1, 7), crate::faults::faulty(crate::faults::Fault::ErrorInBackward, 0)), &["planted"]);
        close_named(
            &trainer.grad_norms()?.into_iter().map(|(name, norm)| (name, vec![norm])).collect(),
            &expected,
            1e-5,
        );
    }
    Ok(())
}

/// A student, and a teacher that is its moving average.
fn with_teacher(n: usize) -> Result<(DataParallel<StudentAndTeacher>, VarMap, VarMap)> {
    let (student, vars) = mlp(1);
    let (teacher, averages) = mlp(1);
    Ok((DataParallel::new((student.into_module(), teacher.into_module()), team(n), 0)?, vars, averages))
}

fn distil((student, teacher): &(Mlp, Mlp), x: Tensor) -> Candle<Tensor> {
    let taught = teacher.forward(&(&x * 2.0)?)?.detach();
    (student.forward(&x)? - taught)?.to_dtype(DType::F32)?.sqr()?.mean_all()
}

#[test]
fn a_teacher_follows_its_student_alike_on_any_devices() -> Result<()> {
    let (alone, student, teacher) = with_teacher(1)?;
    let mut optimizer = AdamW::new(student.all_vars(), adam())?;
    for step in 0..6 {
        optimizer.backward_step(&distil(alone.module(), batch(step, 9).to_device(&primary())?)?)?;
        for (name, average) in teacher.data().lock().unwrap().iter() {
            average.set(&((average.detach() * 0.75)? + (student.data().lock().unwrap()[name].detach() * 0.25)?)?)?;
        }
    }
    for (n, dtype, is_by_hand) in [
        (1, DType::F32, false),
        (2, DType::F32, false),
        (3, DType::F32, true),
        (3, DType::BF16, false),
        (8, DType::F32, false),
    ] {
        let (dp, vars, averages) = with_teacher(n)?;
        let builder = dp.trainer().vars(&vars).adamw(adam()).sharded().compute_dtype(dtype);
        let mut trainer = if is_by_hand { builder } else { builder.ema(&averages, 0.75) }.build()?;
        for step in 0..6 {
            trainer.step(batch(step, 9), distil)?;
            trainer.step(batch(step, 9), |model, x| distil(model, x)? * f64::NAN)?;
            for (name, average) in averages.data().lock().unwrap().iter().filter(|_| is_by_hand) {
                average.set(&((average.detach() * 0.75)? + (vars.data().lock().unwrap()[name].detach() * 0.25)?)?)?;
            }
        }
        let tolerance = if dtype == DType::F32 { 1e-5 } else { 0.05 };
        close_named(&snapshot(&vars), &snapshot(&student), tolerance);
        close_named(&snapshot(&averages), &snapshot(&teacher), tolerance);
    }
    Ok(())
}

#[test]
fn a_checkpoint_has_every_rules_state_the_average_and_the_seed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let noisy = |model: &(Mlp, Mlp), x: Tensor| {
        let noise = if on_gpu() { x.randn_like(0.0, 0.1)? } else { x.zeros_like()? };
        distil(model, nn::ops::dropout(&(x + noise)?, 0.25)?)
    };
    let start = |n: usize, seed: Option<u64>, muon_for: &'static str| -> Result<_> {
        let (dp, vars, averages) = with_teacher(n)?;
        let builder = dp.trainer().vars(&vars).ema(&averages, 0.9).sharded().optimizer(Normalised, 0.1);
        let builder = builder.optimizer_for(move |name| name == muon_for, Muon::default(), 0.02).optimizer_for(
            |name| name == "layers.0.bias",
            Lion::default(),
            0.01,
        );
        Ok((seed.into_iter().fold(builder, TrainerBuilder::seed).build()?, vars, averages))
    };
    let (mut unbroken, expected, expected_averages) = start(3, Some(5), "layers.0.weight")?;
    let mut saving = None;
    for step in 0..6 {
        saving = saving.or((step == 3).then(|| unbroken.save_in_background(&path, &Default::default())).transpose()?);
        unbroken.step(batch(step, 8), noisy)?;
    }
    saving.unwrap().wait()?;
    let (mut resumed, found, averages) = start(3, None, "layers.0.weight")?;
    resumed.load(&path)?;
    (3..6).try_for_each(|step| resumed.step(batch(step, 8), noisy).map(drop))?;
    assert_eq!((snapshot(&found), snapshot(&averages)), (snapshot(&expected), snapshot(&expected_averages)));

    let (mut elsewhere, ..) = start(1, None, "layers.0.weight")?;
    elsewhere.load(&path)?;
    elsewhere.step(batch(0, 8), noisy)?;
    fails(start(2, None, "layers.1.weight")?.0.load(&path), &["layers.0.weight", "muon", "optimizer_for"]);
    let nowhere = folder.path().join("no/such/folder");
    fails(resumed.save_in_background(&nowhere, &Default::default())?.wait(), &["could not be written"]);
    resumed.save_in_background(&nowhere, &Default::default())?;
    fails(resumed.save(&path), &["no/such/folder"]);
    Ok(resumed.save(&path)?)
}

/// Written by this test's `start(3)` after 3 steps. It must open in every later release.
#[test]
fn a_stored_file_with_several_rules_and_an_average_opens() -> Result<()> {
    let start = |n: usize| -> Result<_> {
        let (dp, vars, averages) = with_teacher(n)?;
        let builder = dp.trainer().vars(&vars).ema(&averages, 0.9).seed(5).optimizer(Normalised, 0.1);
        let builder = builder.optimizer_for(|name| name == "layers.0.weight", Muon::default(), 0.02);
        Ok((builder.optimizer_for(|name| name == "layers.0.bias", Lion::default(), 0.01).build()?, vars, averages))
    };
    let (mut unbroken, expected, expected_averages) = start(1)?;
    let (mut resumed, found, averages) = start(2)?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, include_bytes!("../data/checkpoint-v1-rules.safetensors"))?;
    resumed.load(&file)?;
    assert_eq!(resumed.steps(), 3);
    for trainer in [&mut unbroken, &mut resumed] {
        (trainer.steps()..6).try_for_each(|step| trainer.step(batch(step, 8), distil).map(drop))?;
    }
    close_named(&snapshot(&found), &snapshot(&expected), 1e-4);
    close_named(&snapshot(&averages), &snapshot(&expected_averages), 1e-4);
    Ok(())
}
