//! A new user's program on the `candle-nn` stand-in: a BERT from candle-transformers must train in whole.

use candle_core::{DType, Tensor};
use candle_data_parallel::{devices, DataParallel};
use candle_nn::{ParamsAdamW, VarBuilder, VarMap};
use candle_transformers::models::bert::{BertModel, Config};

fn main() -> candle_core::Result<()> {
    let devices = devices::cpu(2);
    let config = Config {
        vocab_size: 8,
        hidden_size: 8,
        num_hidden_layers: 1,
        num_attention_heads: 2,
        intermediate_size: 8,
        ..Config::default()
    };
    let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &devices[0]);
    let tokens = Tensor::arange(0u32, 8, &devices[0])?.reshape((4, 2))?;
    let dp = DataParallel::from_builder(vb, devices, 0, move |vb| BertModel::load(vb, &config))?;
    let mut trainer = dp.trainer().adamw(ParamsAdamW { lr: 0.02, ..Default::default() }).build()?;
    let mut last = f32::NAN;
    for _ in 0..100 {
        let loss = trainer.step(&tokens, |model, tokens| {
            let scores = model.forward(&tokens, &tokens.zeros_like()?, None)?;
            candle_nn::loss::cross_entropy(&scores.flatten_to(1)?, &tokens.flatten_all()?)
        })?;
        last = loss.to_scalar()?;
    }
    let unused = trainer.unused()?;
    assert!(unused.is_empty() && last < 0.2, "the loss is {last}, and {unused:?} are unused");
    println!("trained a stock BERT to a loss of {last:e}");
    Ok(())
}
