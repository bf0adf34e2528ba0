//! Reading a sharded model's weights, and making them from nothing.

use candle_data_parallel::models::{Decoder, DecoderConfig, Sampling};
use nn::Init;

use super::*;
use crate::decoders::Model;

fn saved(path: &std::path::Path) -> Result<Named> {
    let tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
    Ok(tensors.into_iter().map(|(name, tensor)| (format!("{name} {:?}", tensor.dtype()), values(&tensor))).collect())
}

#[test]
fn a_decoder_trains_generates_and_exports_as_ever() -> Result<()> {
    for (family, is_lora) in [("Llama 3", false), ("Qwen2.5", true), ("Qwen3", false)] {
        let model = Model::of(family)?;
        let run = |is_sharded| {
            let weights = model.open(DType::F32)?;
            let weights = if is_lora { weights.lora(4, 8.0, |layer| layer.ends_with("_proj")) } else { weights };
            let config = DecoderConfig::open(&model.0)?;
            let build = move |vb| Ok(Decoder::new(&config, vb)?.recompute(is_lora));
            let dp = match is_sharded {
                true => DataParallel::fully_sharded(&weights, team(3), 0, build)?,
                false => DataParallel::from_builder(weights.builder(), team(1), 0, build)?,
            };
            let mut trainer = dp.trainer().sgd(0.1).build()?;
            trainer.step((words(0, 4), words(1, 4)), |model, (x, y)| model.loss(&x, &y))?;
            trainer.step((words(2, 2), words(3, 2)), |model, (x, y)| model.log_probs(&x, &y)?.mean_all()?.neg())?;
            let sampling = Sampling { max_tokens: 3, ..Sampling::default() };
            let prompts = Items(vec![vec![1, 2, 3], vec![4]]);
            let answers = dp.infer(prompts, |model, prompts| Ok(Items(model.generate(&prompts, &sampling)?)))?;
            // The weights outlast their wrapper.
            drop((trainer, dp));
            let folder = tempfile::tempdir()?;
            weights.save_folder(&folder)?;
            let mut files = saved(&folder.path().join("model.safetensors"))?;
            if is_lora {
                weights.save_adapter(folder.path().join("adapter"))?;
                files.extend(saved(&folder.path().join("adapter/adapter_model.safetensors"))?);
            }
            anyhow::Ok((files, answers))
        };
        let [found, expected] = [run(true)?, run(false)?];
        close_named(&found.0, &expected.0, 1e-5);
        assert_eq!(found.1, expected.1);
    }
    Ok(())
}

#[test]
fn a_tensor_is_a_copy_of_the_present_value_however_it_is_held() -> Result<()> {
    let source = Source::of(PLAN, DType::BF16)?;
    let stored = candle_core::safetensors::load(&source.file, &Device::Cpu)?;
    for is_sharded in [false, true] {
        let weights = source.open(DType::F32)?.freeze(|name| name.contains(".a."));
        let names = ["embedding.weight", "blocks.0.norm.weight", "blocks.0.a.weight"];
        let read = || names.map(|name| weights.tensor(name).unwrap());
        let unbuilt = read();
        let dp = source.wrap(&weights, team(2), is_sharded)?;
        let built = read();
        train(&mut dp.trainer().sgd(0.1).build()?, 1)?;
        for (place, after) in read().iter().enumerate() {
            assert!(after.device().is_cpu() && after.dtype() == DType::F32);
            let first = stored[names[place]].to_dtype(DType::F32)?;
            [&unbuilt, &built].into_iter().for_each(|before| close_tensors(&before[place], &first, 0.0));
            assert_eq!(values(after) == values(&first), place == 2, "{}", names[place]);
        }
        fails(weights.tensor("0.a.weight"), &["has no `0.a.weight`", "blocks.0.a.weight"]);
    }
    Ok(())
}

#[test]
fn a_weight_of_several_chunks_keeps_its_order() -> Result<()> {
    let all = Tensor::arange(0f32, 9e6, &Device::Cpu)?.reshape((3000, 3000))?;
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    all.save_safetensors("weight", path("first"))?;
    let weights = Pretrained::open(path("first"), DType::F32, &Device::Cpu)?;
    let dp = DataParallel::fully_sharded(&weights, devices::cpu(2), 0, |vb| nn::embedding(3000, 3000, vb))?;
    let mut trainer = dp.trainer().sgd(0.1).build()?;
    trainer.save(path("checkpoint"))?;
    trainer.load(path("checkpoint"))?;
    weights.save(path("export"))?;
    assert!(weights.tensor("weight")?.flatten_all()?.to_vec1::<f32>()? == all.flatten_all()?.to_vec1::<f32>()?);
    let data = |name| anyhow::Ok(std::fs::read(path(name))?.rchunks(36_000_000).next().unwrap().to_vec());
    assert!(data("export")? == data("first")? && data("checkpoint")? == data("first")?);
    Ok(())
}

#[test]
fn empty_weights_start_from_each_layers_init() -> Result<()> {
    let weights = Pretrained::empty(DType::F32, &primary());
    let dp = DataParallel::fully_sharded(&weights, team(3), 0, |vb| {
        let with = |init, name| nn::compact::linear(50, 200, false, init, vb.pp(name));
        with(Init::Uniform { lo: 1.0, up: 4.0 }, "uniform")?;
        with(Init::Randn { mean: -2.0, stdev: 0.5 }, "normal")?;
        with(nn::init::DEFAULT_KAIMING_UNIFORM, "kaiming")?;
        with(Init::Const(0.25), "constant")?;
        nn::linear(50, 200, vb.pp("usual"))
    })?;
    let expected = [
        ("uniform", 2.5, 0.75f64.sqrt(), 1.5),
        ("normal", -2.0, 0.5, 3.0),
        ("kaiming", 0.0, 0.2, 0.35),
        ("constant", 0.25, 0.0, 0.0),
        ("usual", 0.0, 0.2, 1.2),
    ];
    for (name, mean, deviation, furthest) in expected {
        let gaps: Vec<_> =
            values(&weights.tensor(&format!("{name}.weight"))?).iter().map(|value| value - mean).collect();
        let moment = |power| gaps.iter().map(|gap| gap.powi(power)).sum::<f64>() / gaps.len() as f64;
        // Seven standard errors at least.
        assert!(
            moment(1).abs() <= 0.07 * deviation && (moment(2).sqrt() - deviation).abs() <= 0.05 * deviation,
            "{name}"
        );
        assert!(gaps.iter().all(|gap| gap.abs() <= furthest * 1.2), "{name}");
    }
    // What was read before the devices had it is what they get.
    let x = seeded::normal(0, (3, 50))?;
    let expected = x.matmul(&weights.tensor("usual.weight")?.t()?)?.broadcast_add(&weights.tensor("usual.bias")?)?;
    close_tensors(&dp.infer(&x, |layer, x| layer.forward(&x))?, &expected, 1e-5);
    fails(weights.save_folder(tempfile::tempdir()?), &["`Pretrained::empty`", "use `save`"]);

    let ordinary = Pretrained::empty(DType::F32, &primary());
    let layer = nn::linear(2, 3, ordinary.builder())?;
    close_tensors(&ordinary.tensor("weight")?, layer.weight(), 0.0);
    Ok(())
}
