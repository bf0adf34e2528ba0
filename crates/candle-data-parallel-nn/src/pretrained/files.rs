//! A model's safetensors files, from which tensors are read one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use candle_core::{Device, Error, Result, Tensor, bail};
use parking_lot::Mutex;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, View};
use serde_json::Value;

use crate::sharding::chunks;

pub(super) const CONFIG: &str = "config.json";
pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The limit of safetensors itself.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// An open file, so that saving over it does not disturb later reads.
struct Shard {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
}

/// The default has none.
#[derive(Default)]
pub(super) struct Files {
    pub path: PathBuf,
    /// transformers' `config.json` beside the weights, or null.
    pub config: Value,
    shards: Vec<Shard>,
    /// Each tensor with its shard.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

pub(super) fn failure(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::Msg(format!("{}: {reason}", path.display()))
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let text = std::fs::read_to_string(path).map_err(|error| failure(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| failure(path, error))
}

/// The files that `path` means: itself, or those of a model's folder.
fn paths(path: &Path) -> Result<Vec<PathBuf>> {
    let index = path.join(INDEX);
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    } else if path.join(SINGLE).exists() {
        return Ok(vec![path.join(SINGLE)]);
    } else if !index.exists() {
        return Err(failure(
            path,
            format!("has neither {SINGLE} nor {INDEX}: pass a safetensors file, or a folder with one of those"),
        ));
    }
    let json = read_json(&index)?;
    let names = json["weight_map"]
        .as_object()
        .and_then(|map| map.values().map(|name| name.as_str()).collect::<Option<BTreeSet<_>>>());
    let names = names.ok_or_else(|| failure(&index, "has no `weight_map` from tensors to files"))?;
    Ok(names.into_iter().map(|name| path.join(name)).collect())
}

fn read_header(mut file: &File) -> std::io::Result<(Metadata, u64)> {
    let refuse = |reason: String| {
        std::io::Error::other(format!("is not a whole safetensors file ({reason}): download or save it again"))
    };
    let size = file.metadata()?.len();
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| refuse(format!("it has {size} bytes")))?;
    let header_len = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return Err(std::io::Error::other("is only a Git LFS pointer: run `git lfs pull`"));
    } else if header_len > MOST_HEADER_BYTES.min(size - 8) {
        return Err(refuse(format!("it has {size} bytes, and claims a header of {header_len}")));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| refuse(error.to_string()))?;
    let expected = (8 + header_len).saturating_add(metadata.data_len() as u64);
    if size < expected {
        return Err(refuse(format!("it has {size} bytes, and its header describes {expected}")));
    }
    Ok((metadata, 8 + header_len))
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        let mut files = Self { path: path.into(), ..Self::default() };
        // The weights are of use without it, and Python writes some that are not JSON, with `Infinity`.
        files.config = read_json(&files.folder().join(CONFIG)).unwrap_or_default();
        for path in paths(path)? {
            let file = File::open(&path).map_err(|error| failure(&path, error))?;
            let (metadata, data_start) = read_header(&file).map_err(|error| failure(&path, error))?;
            files
                .tensors
                .extend(metadata.tensors().into_iter().map(|(name, info)| (name, (files.shards.len(), info.clone()))));
            files.shards.push(Shard { path, file: Mutex::new(file), data_start });
        }
        Ok(files)
    }

    pub fn are_none(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// What an error calls them.
    pub fn label(&self) -> String {
        if self.are_none() { "`Pretrained::empty`".into() } else { self.path.display().to_string() }
    }

    pub fn folder(&self) -> PathBuf {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        if path.is_dir() { path } else { path.with_file_name("") }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, info)| info.shape.as_slice())
    }

    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        self.tensors.get(name).map(|(_, info)| info.dtype)
    }

    fn info(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let Some((shard, info)) = self.tensors.get(name) else { bail!("{} has no `{name}`", self.label()) };
        Ok((&self.shards[*shard], info))
    }

    /// These of a tensor's bytes, as far as it has them.
    fn bytes(&self, name: &str, wanted: Range<usize>) -> Result<Vec<u8>> {
        let (Shard { path, file, data_start }, info) = self.info(name)?;
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; wanted.end.min(end - start) - wanted.start];
        let mut file = file.lock();
        let place = SeekFrom::Start(data_start + (start + wanted.start) as u64);
        file.seek(place).and_then(|_| file.read_exact(&mut bytes)).map_err(|error| failure(path, error))?;
        Ok(bytes)
    }

    fn tensor(&self, name: &str, shape: Vec<usize>, bytes: &[u8]) -> Result<Tensor> {
        let view = TensorView::new(self.info(name)?.1.dtype, shape, bytes)?;
        candle_core::safetensors::Load::load(&view, &Device::Cpu)
            .map_err(|error| failure(&self.path, format!("`{name}` cannot be used ({error}): convert it to a float")))
    }

    /// A tensor as it is stored, on the CPU.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.tensor(name, self.info(name)?.1.shape.clone(), &self.untouched(name)?)
    }

    /// As [`read`](Self::read), for a run of its elements, which must be whole bytes.
    pub fn read_run(&self, name: &str, elements: Range<usize>) -> Result<Tensor> {
        let size = self.info(name)?.1.dtype.bitsize() / 8;
        self.tensor(name, vec![elements.len()], &self.bytes(name, elements.start * size..elements.end * size)?)
    }

    /// The bytes of a tensor of any type, including those that candle lacks.
    pub fn untouched(&self, name: &str) -> Result<Vec<u8>> {
        self.bytes(name, 0..usize::MAX)
    }

    /// Whether two tensors have the same values, in whatever types.
    pub fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let shape = &self.info(one)?.1.shape;
        if self.shape(other) != Some(shape) {
            return Ok(false);
        }
        for chunk in chunks(shape.iter().product()) {
            let values = self.read_run(one, chunk.clone())?;
            if values.data() != self.read_run(other, chunk)?.to_dtype(values.dtype())?.data() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether two tensors have the same values, and not just one throughout, as new biases and norms do.
    pub fn are_copies(&self, one: &str, other: &str) -> Result<bool> {
        const GLANCE: Range<usize> = 0..256;
        if self.shape(one) != self.shape(other) || self.bytes(one, GLANCE)? != self.bytes(other, GLANCE)? {
            return Ok(false);
        }
        let bytes = self.untouched(one)?;
        let mut elements = bytes.chunks(self.info(one)?.1.dtype.bitsize().div_ceil(8));
        let first = elements.next();
        Ok(elements.any(|element| Some(element) != first) && bytes == self.untouched(other)?)
    }
}

/// Replaces the file at `path` with `bytes`, atomically.
pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    runtime::replace_file(path, |mut file| file.write_all(bytes))
        .map_err(|error| failure(path, format!("could not be written ({error})")))
}

/// Writes CPU tensors with the mark that transformers and PEFT look for.
pub(super) fn write_tensors(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    write(path, &safetensors::serialize(tensors, Some([("format".into(), "pt".into())].into()))?)
}
