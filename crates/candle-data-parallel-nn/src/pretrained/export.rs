//! Writes a model's present weights, a tensor at a time.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::{DType, Result, Tensor, bail};
use runtime::kernel::arithmetic_dtype;
use safetensors::{Dtype, View};
use serde_json::json;

use super::files::{self, CONFIG, INDEX, SINGLE, failure};
use super::{Pretrained, lora, on_host, peft, ties};
use crate::sharding::placeholder;

/// transformers' own limit, until it raised that in its version 5.
const SHARD_BYTES: usize = 5_000_000_000;
/// What transformers reads beside the weights.
const COMPANIONS: [&str; 15] = [
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
];

/// One tensor of an export.
struct Entry {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    /// `None` for those of the files.
    values: Option<Tensor>,
    /// The two matrices of an adapter to merge into it.
    adapter: Option<[Tensor; 2]>,
}

impl Entry {
    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

fn is_shard(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    numbers.is_some_and(|(number, count)| number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}

impl Pretrained {
    /// Writes every tensor of the files, and the fresh ones, to one safetensors file, with the adapters merged
    /// into their weights. What cannot have changed keeps its stored type, and a tied copy follows its original.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        self.write_entries(file.as_ref(), &self.entries()?)
    }

    /// Writes a folder that transformers opens: the tensors of [`save`](Self::save) in the types that the source has,
    /// in shards of up to 5 GB, and the source's configuration and tokenizer. They replace any model in that folder.
    pub fn save_folder(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_folder_in_shards(folder, SHARD_BYTES)
    }

    /// As [`save_folder`](Self::save_folder), with up to so many `bytes` of tensors in a file. A larger tensor gets its own.
    pub fn save_folder_in_shards(&self, folder: impl AsRef<Path>, bytes: usize) -> Result<()> {
        let folder = folder.as_ref();
        let companions = self.companions()?;
        if folder.join(peft::CONFIG).exists() {
            return Err(failure(
                folder,
                "has an adapter, which transformers would add to the merged weights again: give each a folder of its own",
            ));
        }
        let shards = self.shards(bytes)?;
        std::fs::create_dir_all(folder).map_err(|error| failure(folder, format!("could not be made ({error})")))?;
        // Nothing of an earlier model goes until the new one is whole.
        let staged = |name: &str| folder.join(name).with_added_extension("new");
        let written = shards.iter().try_for_each(|(name, entries)| self.write_entries(&staged(name), entries));
        written.inspect_err(|_| shards.keys().for_each(|name| drop(std::fs::remove_file(staged(name)))))?;
        for name in shards.keys() {
            std::fs::rename(staged(name), folder.join(name)).map_err(|error| failure(&folder.join(name), error))?;
        }
        if shards.len() > 1 {
            let places = shards.iter().flat_map(|(file, entries)| entries.iter().map(move |entry| (&entry.name, file)));
            let total: usize = shards.values().flatten().map(Entry::len).sum();
            let index = json!({"metadata": {"total_size": total}, "weight_map": places.collect::<BTreeMap<_, _>>()});
            files::write(&folder.join(INDEX), format!("{index:#}\n").as_bytes())?;
        }
        // An earlier model's template would win over ours. But a tokenizer beside a source without one is the user's.
        let is_ours = |name: &str| companions.iter().any(|(own, _)| *own == name);
        let has_tokenizer = is_ours("tokenizer.json") || is_ours("tokenizer_config.json");
        for file in std::fs::read_dir(folder).map_err(|error| failure(folder, error))?.flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            let is_old_weights = (name == SINGLE || is_shard(&name)) && !shards.contains_key(&name);
            let is_old_companion = has_tokenizer && COMPANIONS.contains(&&*name) && !is_ours(&name);
            if is_old_weights || is_old_companion || name == INDEX && shards.len() == 1 {
                std::fs::remove_file(file.path()).map_err(|error| failure(&file.path(), error))?;
            }
        }
        companions.iter().try_for_each(|(name, bytes)| files::write(&folder.join(name), bytes))
    }

    /// The source's configuration and tokenizer.
    fn companions(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let path_of = |name: &str| -> PathBuf { self.files.folder().join(name) };
        if self.files.are_none() {
            bail!(
                "`save_folder` needs a source's {CONFIG}, and `Pretrained::empty` has none: use `save`, and write one beside it"
            );
        } else if !path_of(CONFIG).is_file() {
            bail!(
                "`save_folder` needs the source's {}, without which transformers opens nothing: put it there, or use `save`",
                path_of(CONFIG).display()
            );
        }
        let read = |name| Ok((name, std::fs::read(path_of(name)).map_err(|error| failure(&path_of(name), error))?));
        COMPANIONS.into_iter().filter(|name| path_of(name).exists()).map(read).collect()
    }

    /// The entries in the source's types, by the name of their file.
    fn shards(&self, most_bytes: usize) -> Result<BTreeMap<String, Vec<Entry>>> {
        let mut shards = vec![Vec::new()];
        let mut filled = 0;
        for mut entry in self.entries()? {
            entry.dtype = self.files.dtype(&entry.name).unwrap_or(entry.dtype);
            if filled > 0 && entry.len() > most_bytes.saturating_sub(filled) {
                shards.push(Vec::new());
                filled = 0;
            }
            filled += entry.len();
            let last = shards.len() - 1;
            shards[last].push(entry);
        }
        let count = shards.len();
        let name =
            |number| if count == 1 { SINGLE.into() } else { format!("model-{number:05}-of-{count:05}.safetensors") };
        Ok((1..=count).map(name).zip(shards).collect())
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let loaded = self.loaded.lock().clone();
        let mut present = self.variables();
        let mut copies = Vec::new();
        for name in self.files.names().filter(|name| !present.contains_key(*name) && !loaded.contains_key(*name)) {
            let original = ties::original_of(&self.files, name, present.keys())?;
            copies.extend(original.map(|original| (name.clone(), present[original].clone())));
        }
        present.extend(copies);
        // Fresh weights that are frozen.
        present.extend(loaded.into_iter().filter(|(name, _)| self.files.shape(name).is_none()));

        let names = self.files.names().chain(present.keys()).filter(|name| self.adapter_part(name).is_none());
        let entry = |name: &String| {
            let part = |part: &str| {
                let name = format!("{}.{part}", name.strip_suffix(".weight")?);
                self.adapter_part(&name).and(present.get(&name).cloned())
            };
            let adapter = part(lora::UP).zip(part(lora::DOWN)).map(<[_; 2]>::from);
            let values = present.get(name).cloned();
            let changed = adapter.as_ref().map(|_| self.dtype).or(values.as_ref().map(Tensor::dtype));
            Some(Entry {
                name: name.clone(),
                dtype: changed.map(Dtype::from).or(self.files.dtype(name))?,
                shape: values.as_ref().map(Tensor::dims).or(self.files.shape(name))?.to_vec(),
                values,
                adapter,
            })
        };
        Ok(names.collect::<std::collections::BTreeSet<_>>().into_iter().filter_map(entry).collect())
    }

    fn write_values(&self, entry: &Entry, file: &mut impl Write) -> Result<()> {
        if entry.values.is_none() && entry.adapter.is_none() {
            return Ok(file.write_all(&self.files.untouched(&entry.name)?)?);
        }
        let mut write = |values: Tensor| Ok(file.write_all(&values.to_dtype(DType::try_from(entry.dtype)?)?.data())?);
        if let Some(weight) = entry.values.as_ref().and_then(placeholder::weight_of).filter(|_| entry.adapter.is_none())
        {
            return weight.each_chunk(&mut write);
        }
        let mut values = entry.values.as_ref().map_or_else(|| self.files.read(&entry.name), on_host)?;
        if let Some([up, down]) = &entry.adapter {
            let wide = arithmetic_dtype(self.dtype);
            let (rank, alpha) = self.rank_and_alpha()?;
            let scaled_up = (on_host(up)?.to_dtype(wide)? * (alpha / rank as f64))?;
            values = (values.to_dtype(wide)? + scaled_up.matmul(&on_host(down)?.to_dtype(wide)?)?)?;
        }
        write(values)
    }

    /// The library's own writer needs every tensor in memory, or has no way to report that one could not be read.
    fn write_entries(&self, path: &Path, entries: &[Entry]) -> Result<()> {
        // The widest types go first, so that each tensor is aligned.
        let mut entries: Vec<_> = entries.iter().collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let mut end = 0;
        for entry in &entries {
            header[&entry.name] =
                json!({"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.len()]});
            end += entry.len();
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let written = runtime::replace_file(path, |file| {
            let mut file = BufWriter::new(file);
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for entry in entries {
                self.write_values(entry, &mut file).map_err(std::io::Error::other)?;
            }
            file.flush()
        });
        written.map_err(|error| failure(path, format!("could not be written ({error})")))
    }
}
