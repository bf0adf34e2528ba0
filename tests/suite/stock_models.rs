//! Models from candle-transformers, unchanged, on the `candle-nn` stand-in.

use std::collections::BTreeMap;

use candle_transformers::models::{bert, llama, qwen3, segformer, vit, whisper};
use serde_json::{from_value, json};

use crate::support::*;

fn config() -> serde_json::Value {
    json!({
        "vocab_size": 7, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6,
        "max_position_embeddings": 8, "hidden_act": "gelu", "hidden_dropout_prob": 0.0, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-6, "pad_token_id": 0, "rms_norm_eps": 1e-6,
        "num_key_value_heads": 1, "head_dim": 4, "attention_bias": false, "max_window_layers": 1, "rope_theta": 100.0,
        "tie_word_embeddings": false, "use_sliding_window": false,
        "image_size": 4, "patch_size": 2, "num_channels": 2, "qkv_bias": true,
        "num_mel_bins": 2, "max_source_positions": 3, "d_model": 8, "encoder_attention_heads": 2, "encoder_layers": 1,
        "max_target_positions": 3, "decoder_attention_heads": 2, "decoder_layers": 1,
    })
}

/// All but the running statistics, in the order of their names.
fn weights_of(vars: &VarMap) -> BTreeMap<String, Var> {
    let all = vars.data().lock().unwrap().clone();
    all.into_iter().filter(|(name, _)| !name.contains("running_")).collect()
}

/// Four rows on three replicas: one shard of two rows, and two of one. `run` gets tokens and an image.
fn assert_every_gradient_is_right<T: Send + Sync + 'static>(
    build: impl Fn(VarBuilder<'static>) -> Candle<T> + Send + Sync + 'static,
    run: impl Fn(&T, Tensor, Tensor) -> Candle<Tensor> + Sync,
) -> Result<()> {
    let (vb, vars) = builder(DType::F32);
    let dp = DataParallel::from_builder(vb, team(3), 0, build)?;
    // Some models ask for weights of zero, which would make most gradients zero too.
    for (name, variable) in weights_of(&vars) {
        let noise = random(name.bytes().map(u64::from).sum(), variable.shape());
        variable.set(&((variable.detach() / 2.0)? + (noise * 0.3)?)?)?;
    }
    let input = (seeded::indices(1, (4, 3), 7)?, random(2, (4, 2, 4, 4)));
    let verdict = dp.verify(&input, |model, (tokens, image)| run(model, tokens, image))?;
    assert!(verdict.is_match() && verdict.without_gradient().is_empty(), "{verdict}");
    let check = dp.check_gradients(&input, |model, (tokens, image)| probe(&run(model, tokens, image)?).map(Sum))?;
    assert_eq!(
        check.to_string(),
        format!("finite differences show no wrong gradient in {} variables", weights_of(&vars).len())
    );
    Ok(())
}

#[test]
fn llama() -> Result<()> {
    let config = from_value::<llama::LlamaConfig>(config())?.into_config(false);
    assert_every_gradient_is_right(
        move |vb| Ok((llama::Cache::new(true, vb.dtype(), &config, vb.device())?, llama::Llama::load(vb, &config)?)),
        |(cache, model), tokens, _| model.forward(&tokens, 0, &mut cache.clone()),
    )
}

#[test]
fn a_tied_llama_trains_fully_sharded() -> Result<()> {
    let config =
        llama::Config { tie_word_embeddings: true, ..from_value::<llama::LlamaConfig>(config())?.into_config(false) };
    let build = move |vb: VarBuilder<'static>| {
        Ok((llama::Cache::new(true, vb.dtype(), &config, vb.device())?, llama::Llama::load(vb, &config)?))
    };
    let (vb, vars) = builder(DType::F32);
    let alone = DataParallel::from_builder(vb, team(1), 0, build.clone())?;
    let file = tempfile::NamedTempFile::new()?;
    vars.save(&file)?;
    let weights = nn::Pretrained::open(&file, DType::F32, &primary())?;
    for dp in [alone, DataParallel::fully_sharded(&weights, team(3), 0, build)?] {
        dp.trainer().sgd(0.01).build()?.step(seeded::indices(1, (4, 3), 7)?, |model, tokens| {
            model.1.forward(&tokens, 0, &mut model.0.clone())?.sqr()?.mean_all()
        })?;
    }
    close_named(&crate::fully_sharded::trained(&weights), &snapshot(&vars), 1e-5);
    Ok(())
}

#[test]
fn qwen3() -> Result<()> {
    let config: qwen3::Config = from_value(config())?;
    assert_every_gradient_is_right(
        move |vb| qwen3::ModelForCausalLM::new(&config, vb),
        |model, tokens, _| model.clone().forward(&tokens, 0),
    )
}

#[test]
fn bert() -> Result<()> {
    let config: bert::Config = from_value(config())?;
    assert_every_gradient_is_right(
        move |vb| bert::BertModel::load(vb, &config),
        |model, tokens, _| model.forward(&tokens, &tokens.zeros_like()?, None),
    )
}

#[test]
fn vit() -> Result<()> {
    let config: vit::Config = from_value(config())?;
    assert_every_gradient_is_right(move |vb| vit::Model::new(&config, 3, vb), |model, _, image| model.forward(&image))
}

#[test]
fn whisper() -> Result<()> {
    let config: whisper::Config = from_value(config())?;
    assert_every_gradient_is_right(
        move |vb| whisper::model::Whisper::load(&vb, config.clone()),
        |model, tokens, image| {
            let mut model = model.clone();
            let audio = model.encoder.forward(&image.flatten_from(2)?.narrow(2, 0, 6)?.contiguous()?, true)?;
            let states = model.decoder.forward(&tokens, &audio, true)?;
            model.decoder.final_linear(&states)
        },
    )
}

#[test]
fn segformer() -> Result<()> {
    let config: segformer::Config = from_value(json!({
        "num_channels": 2, "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [4, 4],
        "patch_sizes": [3, 3], "strides": [1, 2], "num_attention_heads": [1, 2], "mlp_ratios": [1, 1],
        "hidden_act": "gelu", "layer_norm_eps": 1e-3, "decoder_hidden_size": 4,
    }))?;
    assert_every_gradient_is_right(
        move |vb| segformer::SemanticSegmentationModel::new(&config, 3, vb),
        |model, _, image| model.forward(&image),
    )
}

/// These come only in full sizes, which would take the simulator hours.
#[cfg(not(feature = "cuda"))]
mod full_size {
    use candle_transformers::models::{convnext, efficientnet, mobilenetv4, resnet};

    use super::*;

    /// Moves all weights at once, in `f64`. Each goes as far as makes its share of the slope about 1, so that an
    /// error in any shows.
    fn assert_slopes_are_right<T: Module + Send + Sync + 'static>(
        build: impl Fn(VarBuilder<'static>) -> Candle<T> + Send + Sync + 'static,
    ) -> Result<()> {
        const STEP: f64 = 1e-9;
        let (vb, vars) = builder(DType::F64);
        build(vb)?;
        // MobileNetV4 asks for layers with empty kernels, and leaves out those that its file does not have.
        let mut all = vars.data().lock().unwrap();
        let empty = all.iter().filter(|(_, weight)| weight.elem_count() == 0);
        let absent: Vec<String> = empty.map(|(name, _)| name.replace("conv.weight", "")).collect();
        all.retain(|name, _| !absent.iter().any(|layer| name.starts_with(layer)));
        let file = all.iter().map(|(name, weight)| (name.clone(), weight.as_tensor().clone())).collect();
        drop(all);
        let dp = DataParallel::from_builder(VarBuilder::from_tensors(file, DType::F64, &primary()), team(2), 0, build)?;
        let weights = weights_of(&vars);
        let noise = |seed: usize, like: &Tensor| random(seed as u64, like.shape()).to_dtype(DType::F64);
        // Scales and shifts of exactly 0 would stop gradients, or put a `relu` on its corner.
        for (seed, weight) in weights.values().enumerate().filter(|(_, weight)| weight.rank() == 1) {
            weight.set(&(weight.detach() + noise(seed, weight)? * 0.1)?)?;
        }
        let images = random(1, (2, 3, 33, 35)).to_dtype(DType::F64)?;
        let store = probe(&dp.forward(&images)?)?.backward()?;

        let mut expected = 0.0;
        let mut moves = Vec::new();
        for (seed, (name, weight)) in weights.iter().enumerate() {
            let gradient = store.get(weight).unwrap_or_else(|| panic!("{name} has no gradient")).detach();
            let size = scalar(&gradient.sqr()?.sum_all()?).sqrt();
            assert!(size > 0.0, "the gradient of {name} is zero");
            let direction = (noise(1000 + seed, weight)? / size)?;
            expected += scalar(&(&direction * gradient)?.sum_all()?);
            moves.push((weight, weight.detach().copy()?, direction));
        }
        let loss_at = |step: f64| {
            moves.iter().try_for_each(|(weight, start, direction)| weight.set(&(start + direction * step)?))?;
            anyhow::Ok(scalar(&probe(&dp.infer(&images, |model, x| model.forward(&x))?)?))
        };
        let measured = (loss_at(STEP)? - loss_at(-STEP)?) / (2.0 * STEP);
        assert!(
            (measured - expected).abs() < 1e-3,
            "backward gives a slope of {expected}, and the loss has {measured}"
        );
        Ok(())
    }

    #[test]
    fn resnet() -> Result<()> {
        assert_slopes_are_right(|vb| resnet::resnet18(3, vb))
    }

    #[test]
    fn convnext() -> Result<()> {
        assert_slopes_are_right(|vb| convnext::convnext(&convnext::Config::atto(), 3, vb))
    }

    #[test]
    fn efficientnet() -> Result<()> {
        assert_slopes_are_right(|vb| efficientnet::EfficientNet::new(vb, efficientnet::MBConvConfig::b0(), 3))
    }

    #[test]
    fn mobilenetv4() -> Result<()> {
        assert_slopes_are_right(|vb| mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 3, vb))
    }
}
