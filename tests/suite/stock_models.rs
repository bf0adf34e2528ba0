//! Tiny models from candle-transformers, unchanged, on the `candle-nn` stand-in.

use candle_transformers::models::{bert, llama, qwen3, vit, whisper};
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

/// Four rows on three replicas: one shard of two rows, and two of one. `run` gets tokens and an image.
fn assert_every_gradient_is_right<T: Send + Sync + 'static>(
    build: impl Fn(VarBuilder<'static>) -> Candle<T> + Send + Sync + 'static,
    run: impl Fn(&T, Tensor, Tensor) -> Candle<Tensor> + Sync,
) -> Result<()> {
    let (vb, vars) = builder(DType::F32);
    let dp = DataParallel::from_builder(vb, team(3), 0, build)?;
    // Some models ask for weights of zero, which would make most gradients zero too.
    for (name, variable) in vars.data().lock().unwrap().iter() {
        let noise = random(name.bytes().map(u64::from).sum(), variable.shape());
        variable.set(&((variable.detach() / 2.0)? + (noise * 0.3)?)?)?;
    }
    let input = (seeded::indices(1, (4, 3), 7)?, random(2, (4, 2, 4, 4)));
    let verdict = dp.verify(&input, |model, (tokens, image)| run(model, tokens, image))?;
    assert!(verdict.is_match() && verdict.without_gradient().is_empty(), "{verdict}");
    let check = dp.check_gradients(&input, |model, (tokens, image)| probe(&run(model, tokens, image)?).map(Sum))?;
    assert_eq!(
        check.to_string(),
        format!("finite differences show no wrong gradient in {} variables", vars.all_vars().len())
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
