//! Our half of `finetune_parity.py`, and the cost of a step that trains only an encoder's top layer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_data_parallel::nn::{self, ParamsAdamW, Pretrained, VarMap};
use candle_data_parallel::{Built, DataParallel};
use candle_transformers::models::bert::{BertModel, Config};
use clap::Parser;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: common::cli::Common,
    /// The folder of a BERT model
    #[arg(long, requires = "exchange")]
    model: Option<PathBuf>,
    /// The folder that holds batches.safetensors, and gets the results
    #[arg(long)]
    exchange: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// Tokens, their mask, and classes.
type Batch = (Tensor, Tensor, Tensor);
const CLASSES: usize = 4;

fn mean_state(model: &BertModel, (tokens, mask, _): &Batch) -> candle_core::Result<Tensor> {
    let states = model.forward(tokens, &tokens.zeros_like()?, Some(mask))?;
    let mask = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
    states.broadcast_mul(&mask)?.sum(1)?.broadcast_div(&mask.sum(1)?)
}

/// The first features serve as the classes' scores, so that no new weight needs the same start on both sides.
fn loss(model: &Built<BertModel>, batch: Batch) -> candle_core::Result<Tensor> {
    nn::loss::cross_entropy(&mean_state(model, &batch)?.narrow(1, 0, CLASSES)?, &batch.2)
}

struct Job {
    folder: PathBuf,
    config: Config,
    devices: Vec<Device>,
    batches: Vec<Batch>,
}

impl Job {
    fn weights(&self) -> Result<Pretrained> {
        Ok(Pretrained::open(&self.folder, DType::F32, &self.devices[0])?)
    }

    fn wrap(&self, weights: &Pretrained) -> Result<DataParallel<Built<BertModel>>> {
        let config = self.config.clone();
        Ok(DataParallel::from_builder(weights.builder(), self.devices.clone(), 0, move |vb| {
            BertModel::load(vb, &config)
        })?)
    }

    /// The loss and the milliseconds of each step.
    fn train(&self, dp: &DataParallel<Built<BertModel>>, vars: &VarMap, lr: f64) -> Result<(Vec<f32>, Vec<f64>)> {
        let mut trainer = dp.trainer().adamw(ParamsAdamW { lr, ..Default::default() }).vars(vars).build()?;
        let step = |batch| {
            let started = Instant::now();
            Ok((trainer.step(batch, loss)?.to_scalar::<f32>()?, 1e3 * started.elapsed().as_secs_f64()))
        };
        self.batches.iter().map(step).collect()
    }

    fn write_results(&self, exchange: &Path) -> Result<()> {
        let whole = self.weights()?;
        let (losses, _) = self.train(&self.wrap(&whole)?, &whole.vars(), 1e-4)?;
        let adapted = self.weights()?.lora(4, 8.0, |layer| layer.ends_with("query") || layer.ends_with("value"));
        let dp = self.wrap(&adapted)?;
        self.train(&dp, &adapted.vars(), 3e-3)?;
        adapted.save_adapter(exchange.join("adapter"))?;
        let outputs = dp.infer(&self.batches[0], |model, batch| mean_state(model, &batch))?;
        let results = HashMap::from([("losses", Tensor::new(losses, &Device::Cpu)?), ("outputs", outputs)]);
        Ok(candle_core::safetensors::save(&results, exchange.join("results.safetensors"))?)
    }

    fn time_top_layer(&self) -> Result<()> {
        let top = format!("layer.{}.", self.config.num_hidden_layers - 1);
        for (label, is_frozen) in [("left out of `vars`", false), ("frozen", true)] {
            let top_layer = top.clone();
            let weights = self.weights()?.freeze(move |name| is_frozen && !name.contains(&top_layer));
            let dp = self.wrap(&weights)?;
            let vars = weights.vars();
            vars.data().lock().map_err(|error| anyhow::anyhow!("{error}"))?.retain(|name, _| name.contains(&top));
            let (_, mut times) = self.train(&dp, &vars, 1e-4)?;
            times.sort_by(f64::total_cmp);
            println!("a step on the top layer, with the rest {label}: {:.1} ms", times[times.len() / 2]);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (Some(folder), Some(exchange)) = (args.model, args.exchange) else {
        println!("finetune: skipped, since it needs a model; run benches/finetune_parity.py");
        return Ok(());
    };
    let stored = candle_core::safetensors::load(exchange.join("batches.safetensors"), &Device::Cpu)?;
    let batch = |step| Ok((stored["tokens"].get(step)?, stored["mask"].get(step)?, stored["classes"].get(step)?));
    let job = Job {
        config: serde_json::from_str(&common::text::read(&folder.join("config.json"))?)?,
        devices: args.common.devices()?,
        batches: (0..stored["tokens"].dim(0)?).map(batch).collect::<Result<_>>()?,
        folder,
    };
    job.write_results(&exchange)?;
    job.time_top_layer()
}
