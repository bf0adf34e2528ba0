//! A model's files, from a folder or from Hugging Face.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use tokenizers::Tokenizer;

pub struct Files {
    config: PathBuf,
    tokenizer: PathBuf,
    weights: PathBuf,
}

/// Fetches a file once, into `~/.cache/candle-data-parallel`. `HF_ENDPOINT` names a mirror.
fn download(model: &str, file: &str) -> Result<PathBuf> {
    let home = std::env::home_dir().unwrap_or_else(std::env::temp_dir);
    let folder = home.join(".cache/candle-data-parallel").join(model.replace(['/', '\\'], "--"));
    let path = folder.join(file);
    let partial = folder.join(format!("{file}.partial"));
    if !path.is_file() {
        let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let agent = ureq::builder().timeout_read(std::time::Duration::from_secs(300)).try_proxy_from_env(true).build();
        let mut body = agent.get(&format!("{hub}/{model}/resolve/main/{file}")).call()?.into_reader();
        eprintln!("downloading {}", path.display());
        std::fs::create_dir_all(&folder)?;
        std::io::copy(&mut body, &mut std::fs::File::create(&partial)?)?;
        std::fs::rename(partial, &path)?;
    }
    Ok(path)
}

impl Files {
    pub fn of(model: &str) -> Result<Self> {
        let find = |file: &str| {
            let path = Path::new(model).join(file);
            if Path::new(model).is_dir() || model.starts_with(['.', '/']) {
                ensure!(path.is_file(), "there is no {}", path.display());
                return Ok(path);
            }
            download(model, file)
                .with_context(|| format!("`{model}` is no folder, and its {file} could not be downloaded"))
        };
        Ok(Self {
            config: find("config.json")?,
            tokenizer: find("tokenizer.json")?,
            weights: find("model.safetensors")?,
        })
    }

    pub fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let text = common::text::read(&self.config)?;
        serde_json::from_str(&text)
            .with_context(|| format!("{} is not the configuration of this kind of model", self.config.display()))
    }

    /// One that does not pad.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let mut tokenizer =
            Tokenizer::from_file(&self.tokenizer).map_err(|error| anyhow!("{}: {error}", self.tokenizer.display()))?;
        tokenizer.with_padding(None);
        Ok(tokenizer)
    }

    /// Frozen weights, in `f32`.
    pub fn weights(&self, device: &Device) -> Result<VarBuilder<'static>> {
        let weights = VarBuilder::from_buffered_safetensors(std::fs::read(&self.weights)?, DType::F32, device);
        weights.with_context(|| format!("cannot read {}", self.weights.display()))
    }
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, true).map_err(anyhow::Error::msg)?.get_ids().to_vec())
}
