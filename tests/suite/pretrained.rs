//! Fine-tuning: `nn::Pretrained`, LoRA, and variables that a trainer leaves out.

use std::collections::HashMap;
use std::path::Path;

use nn::Pretrained;

use crate::support::*;

type Model = Vec<nn::Linear>;

fn build(vb: VarBuilder<'static>) -> Candle<Model> {
    ["low", "high", "head"].iter().map(|name| nn::linear(4, 4, vb.pp(name))).collect()
}

fn forward(model: &Model, x: Tensor) -> Candle<Tensor> {
    model.iter().try_fold(x, |x, layer| layer.forward(&x)?.tanh())
}

fn loss(model: &Built<Model>, x: Tensor) -> Candle<Tensor> {
    (forward(model, x.clone())? - x)?.sqr()?.mean_all()
}

/// A model in two shards, without its head.
fn sharded_folder() -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let mut places = HashMap::new();
    for (seed, layer) in [(1, "low"), (2, "high")] {
        let tensors = HashMap::from([
            (format!("{layer}.weight"), seeded::normal(seed, (4, 4))?),
            (format!("{layer}.bias"), seeded::normal(seed, 4)?),
        ]);
        let file = format!("{layer}.safetensors");
        candle_core::safetensors::save(&tensors, folder.path().join(&file))?;
        places.extend(tensors.into_keys().map(|name| (name, file.clone())));
    }
    std::fs::write(
        folder.path().join("model.safetensors.index.json"),
        serde_json::json!({ "weight_map": places }).to_string(),
    )?;
    Ok(folder)
}

fn open(path: &Path) -> Candle<Pretrained> {
    Pretrained::open(path, DType::F32, &primary())
}

fn is_head(name: &str) -> bool {
    name.starts_with("head.")
}

fn names(weights: &Pretrained) -> Vec<String> {
    snapshot(&weights.vars()).into_keys().collect()
}

/// Trains, and checks that the saved file gives the trained model's outputs.
fn train_and_save(weights: &Pretrained, folder: &Path) -> Result<()> {
    let dp = DataParallel::from_builder(weights.builder(), team(3), 0, build)?;
    let before = snapshot(&weights.vars());
    let mut trainer = dp.trainer().adamw(adam()).build()?;
    (0..3).try_for_each(|step| trainer.step(batch(step, 5), loss).map(drop))?;
    assert!(snapshot(&weights.vars()).iter().all(|(name, after)| before[name] != *after));
    assert!(dp.check_gradients(batch(0, 4), loss)?.is_match());
    let file = folder.join("tuned.safetensors");
    weights.save(&file)?;
    let x = random(5, (3, 4));
    close_tensors(&forward(&build(open(&file)?.builder())?, x.clone())?, &dp.infer(&x, |m, x| forward(m, x))?, 1e-5);
    Ok(())
}

#[test]
fn frozen_and_fresh_weights() -> Result<()> {
    let folder = sharded_folder()?;
    let weights = open(folder.path())?.freeze(|name| name.starts_with("low.")).fresh(is_head);
    train_and_save(&weights, folder.path())?;
    assert_eq!(names(&weights), ["head.bias", "head.weight", "high.bias", "high.weight"]);
    fails(weights.save_adapter(folder.path()), &["no adapter"]);
    Ok(())
}

#[test]
fn lora_trains_only_adapters_and_saves_them_as_peft_does() -> Result<()> {
    let folder = sharded_folder()?;
    let weights = open(folder.path())?.fresh(is_head).lora(2, 6.0, |layer| layer == "low");
    let x = random(0, (3, 4));
    let base = nn::linear(4, 4, open(folder.path())?.builder().pp("low"))?.forward(&x)?;
    let adapted = build(weights.builder())?.remove(0);
    close_tensors(&adapted.forward(&x)?, &base, 1e-6);
    train_and_save(&weights, folder.path())?;
    assert_eq!(names(&weights), ["head.bias", "head.weight", "low.lora_A.weight", "low.lora_B.weight"]);

    weights.save_adapter(folder.path().join("adapter"))?;
    let saved = candle_core::safetensors::load(folder.path().join("adapter/adapter_model.safetensors"), &primary())?;
    let part = |name: &str| saved[&format!("base_model.model.low.lora_{name}.weight")].t();
    close_tensors(&adapted.forward(&x)?, &(base + (x.matmul(&part("A")?)?.matmul(&part("B")?)? * 3.0)?)?, 1e-5);
    let config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("adapter/adapter_config.json"))?)?;
    assert!(
        config["r"] == 2 && config["target_modules"][0] == "low" && config["modules_to_save"][0] == "head",
        "{config}"
    );
    Ok(())
}

#[test]
fn bad_files_and_names_are_errors() -> Result<()> {
    let folder = sharded_folder()?;
    let path = folder.path();
    fails(build(open(path)?.builder()), &["head.weight", "fresh"]);
    fails(nn::linear(3, 4, open(path)?.builder().pp("low")), &["low.weight", "[4, 3]"]);
    fails(build(open(path)?.lora(0, 1.0, |_| true).builder()), &["rank"]);
    fails(open(&path.join("nowhere")), &["nowhere"]);
    std::fs::write(path.join("low.safetensors"), "version https://git-lfs.github.com/spec/v1")?;
    fails(open(path), &["low.safetensors"]);
    Ok(())
}

#[test]
fn variables_that_a_trainer_leaves_out_build_no_graph() -> Result<()> {
    for is_sharded in [false, true] {
        let (vb, vars) = builder(DType::F32);
        let dp = DataParallel::from_builder(vb, team(2), 0, build)?;
        let head = VarMap::new();
        head.data()
            .lock()
            .unwrap()
            .extend(vars.data().lock().unwrap().clone().into_iter().filter(|(name, _)| is_head(name)));
        let builder = dp.trainer().sgd(0.5).vars(&head);
        let mut trainer = if is_sharded { builder.sharded() } else { builder }.build()?;
        for step in 0..2 {
            let x = random(step, (5, 4));
            let slopes = gradients(&head, &loss(dp.module(), x.clone())?.backward()?);
            let mut expected = snapshot(&vars);
            for (name, slopes) in slopes {
                expected
                    .get_mut(&name)
                    .unwrap()
                    .iter_mut()
                    .zip(slopes)
                    .for_each(|(weight, slope)| *weight -= 0.5 * slope);
            }
            trainer.step(&x, |model, x| {
                assert!(!model[1].forward(&x)?.track_op());
                loss(model, x)
            })?;
            close_named(&snapshot(&vars), &expected, 1e-5);
        }
    }
    Ok(())
}
