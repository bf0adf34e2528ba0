//! A model's files, from a folder or from Hugging Face.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_data_parallel::nn::Pretrained;
use hf_hub::HFClientSync;
use tokenizers::Tokenizer;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";

pub struct Files {
    folder: PathBuf,
}

#[derive(serde::Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// Fetches a model once, into the cache that Python's clients use too, and gives its folder.
fn download(model: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let get = |file: &str| repository.download_file().filename(file).send();
    eprintln!("fetching {model}");
    let config = get(CONFIG)?;
    get(TOKENIZER)?;
    if let Err(error) = get("model.safetensors") {
        let index = get("model.safetensors.index.json").map_err(|_| error)?;
        let index: ShardIndex = serde_json::from_str(&crate::text::read(&index)?)?;
        for shard in index.weight_map.into_values().collect::<BTreeSet<_>>() {
            get(&shard)?;
        }
    }
    Ok(config.with_file_name(""))
}

impl Files {
    pub fn of(model: &str) -> Result<Self> {
        let folder = if Path::new(model).is_dir() || model.starts_with(['.', '/']) {
            model.into()
        } else {
            download(model).with_context(|| format!("`{model}` is no folder, and could not be downloaded"))?
        };
        for path in [CONFIG, TOKENIZER].map(|file| folder.join(file)) {
            ensure!(path.is_file(), "there is no {}", path.display());
        }
        Ok(Self { folder })
    }

    pub fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let path = self.folder.join(CONFIG);
        let text = crate::text::read(&path)?;
        serde_json::from_str(&text)
            .with_context(|| format!("{} is not the configuration of this kind of model", path.display()))
    }

    /// One that does not pad.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.folder.join(TOKENIZER);
        let mut tokenizer = Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        tokenizer.with_padding(None);
        Ok(tokenizer)
    }

    pub fn weights(&self, device: &Device) -> Result<Pretrained> {
        Ok(Pretrained::open(&self.folder, DType::F32, device)?)
    }
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, true).map_err(anyhow::Error::msg)?.get_ids().to_vec())
}
