//! A checkpoint as a file: safetensors with a format version and a checksum, replaced atomically.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use candle_core::{DType, Device, Shape, Tensor};
use layers::sharding::each_chunk;
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result};

const FORMAT: &str = "candle-data-parallel";
const VERSION: u32 = 1;
/// The checksum is that of the whole file with its own eight digits set to zero.
const CHECKSUM_KEY: &[u8] = b"\"crc32\":\"";
const BLANK: &str = "00000000";
/// The header's length comes first, in this many bytes.
const PREFIX: u64 = 8;
/// The limit of safetensors itself, which is room for about a million tensors.
const MOST_HEADER_BYTES: u64 = 100_000_000;

fn refusal(path: &Path, reason: impl ToString) -> Error {
    Error::Checkpoint { path: path.to_path_buf(), reason: reason.to_string() }
}

fn checksum_place(header: &[u8]) -> Option<Range<usize>> {
    let start = header.windows(CHECKSUM_KEY.len()).position(|window| window == CHECKSUM_KEY)? + CHECKSUM_KEY.len();
    Some(start..start + BLANK.len()).filter(|place| place.end <= header.len())
}

/// One tensor on its way to a file.
pub(crate) struct Entry {
    pub dtype: DType,
    pub shape: Shape,
    /// Its elements in order, in tensors of any type and on any devices.
    pub parts: Vec<Tensor>,
}

impl Entry {
    pub fn whole(tensor: Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().clone(), parts: vec![tensor] }
    }
}

/// Writes tensors beside `path`, and then renames the file over it.
pub(crate) fn write(path: &Path, tensors: &BTreeMap<String, Entry>, mut fields: HashMap<String, String>) -> Result<()> {
    fields.extend(
        [("format", FORMAT), ("version", &VERSION.to_string()), ("crc32", BLANK)]
            .map(|(key, value)| (key.into(), value.into())),
    );
    runtime::replace_file(path, |file| fill(file, tensors, fields))
        .map_err(|error| refusal(path, format!("could not be written ({error}); any earlier file is unchanged")))
}

fn fill(mut file: &File, tensors: &BTreeMap<String, Entry>, fields: HashMap<String, String>) -> io::Result<()> {
    // Widest type first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.dtype.size_in_bytes()));
    let mut end = 0;
    let mut info = |Entry { dtype, shape, .. }: &Entry| {
        let start = end;
        end += shape.elem_count() * dtype.size_in_bytes();
        TensorInfo { dtype: (*dtype).into(), shape: shape.dims().to_vec(), data_offsets: (start, end) }
    };
    let infos = tensors.iter().map(|(name, tensor)| (name.to_string(), info(tensor))).collect();
    let mut header = serde_json::to_vec(&Metadata::new(Some(fields), infos).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    if header.len() as u64 > MOST_HEADER_BYTES {
        let limit = MOST_HEADER_BYTES / 1_000_000;
        return Err(io::Error::other(format!(
            "the names of its {} tensors take over {limit} MB: save fewer extras",
            tensors.len()
        )));
    }
    let mut writer = BufWriter::new(file);
    let mut checksum = crc32fast::Hasher::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        writer.write_all(bytes)
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    for (_, Entry { dtype, parts, .. }) in tensors {
        let write = |part| each_chunk(part, *dtype, &mut |chunk| Ok(put(&chunk.data())?));
        parts.iter().try_for_each(write).map_err(io::Error::other)?;
    }
    writer.flush()?;
    file.seek(SeekFrom::Start(
        PREFIX + checksum_place(&header).ok_or_else(|| io::Error::other("the header has no checksum"))?.start as u64,
    ))?;
    write!(file, "{:08x}", checksum.finalize())
}

/// A checkpoint whose header and checksum have been checked, and whose tensors are still on disk.
pub(crate) struct Reader {
    path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error: std::io::Error| refusal(path, format!("could not be read ({error})"));
        let mut file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut prefix = [0; PREFIX as usize];
        if size < PREFIX {
            return Err(refusal(path, format!("is truncated, or is not a safetensors file: it has only {size} bytes")));
        }
        file.read_exact(&mut prefix).map_err(unreadable)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MOST_HEADER_BYTES.min(size - PREFIX) {
            return Err(refusal(
                path,
                format!(
                    "is truncated, or is not a checkpoint: it has {size} bytes, and claims a header of {header_len}"
                ),
            ));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header).map_err(unreadable)?;
        let metadata = serde_json::from_slice(&header)
            .map_err(|error| refusal(path, format!("is damaged, or is not a safetensors file ({error})")))?;
        let reader = Self { path: path.to_path_buf(), file, metadata, data_start: PREFIX + header_len };

        if reader.field::<String>("format").ok().as_deref() != Some(FORMAT) {
            return Err(reader.refuse(
                "was not written by `Trainer::save`: for plain weights, use `VarMap::load` and then `reload`",
            ));
        }
        match reader.field::<u32>("version")? {
            VERSION => {}
            other => {
                return Err(reader.refuse(format!(
                    "has format version {other}, and this release reads {VERSION}: use a newer {FORMAT}"
                )));
            }
        }
        let expected = reader.data_start.saturating_add(reader.metadata.data_len() as u64);
        if size != expected {
            let how = if size < expected { "is truncated" } else { "was altered" };
            return Err(reader.refuse(format!("{how}: it has {size} bytes, and its header describes {expected}")));
        }
        if let Some(place) = checksum_place(&header) {
            header[place].copy_from_slice(BLANK.as_bytes());
        }
        let mut checksum = crc32fast::Hasher::new();
        let mut block = vec![0; 1 << 16];
        checksum.update(&prefix);
        checksum.update(&header);
        while let read @ 1.. = (&reader.file).read(&mut block).map_err(unreadable)? {
            checksum.update(&block[..read]);
        }
        if reader.field::<String>("crc32")? != format!("{:08x}", checksum.finalize()) {
            return Err(reader.refuse("was altered or damaged after it was saved: its checksum does not match"));
        }
        Ok(reader)
    }

    pub fn refuse(&self, reason: impl ToString) -> Error {
        refusal(&self.path, reason)
    }

    pub fn has_field(&self, key: &str) -> bool {
        self.metadata.metadata().as_ref().is_some_and(|fields| fields.contains_key(key))
    }

    pub fn field<T: FromStr>(&self, key: &str) -> Result<T> {
        let text = self.metadata.metadata().as_ref().and_then(|fields| fields.get(key));
        text.and_then(|text| text.parse().ok())
            .ok_or_else(|| self.refuse(format!("is damaged: its `{key}` is missing or unreadable")))
    }

    /// What `read` makes of a field that holds JSON.
    pub fn json<T>(&self, key: &str, read: impl FnOnce(&serde_json::Value) -> Option<T>) -> Result<T> {
        read(&self.field(key)?)
            .ok_or_else(|| self.refuse(format!("is damaged: its `{key}` is not the list that it should be")))
    }

    /// A field that holds a JSON list.
    pub fn list<T>(&self, key: &str, item: impl Fn(&serde_json::Value) -> Option<T>) -> Result<Vec<T>> {
        self.json(key, |list| list.as_array()?.iter().map(item).collect())
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// The type and shape of a tensor.
    pub fn describe(&self, name: &str) -> Option<(DType, &[usize])> {
        let info = self.metadata.info(name)?;
        Some((info.dtype.try_into().ok()?, &info.shape))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let shape = self.describe(name).map(|(_, shape)| shape).unwrap_or_default();
        Ok(self.run(name, 0..shape.iter().product())?.reshape(shape)?)
    }

    /// Some of a tensor's elements, flat.
    pub fn run(&self, name: &str, elements: Range<usize>) -> Result<Tensor> {
        let (Some(info), Some((dtype, _))) = (self.metadata.info(name), self.describe(name)) else {
            return Err(self.refuse(format!("has no readable tensor `{name}`")));
        };
        let start = info.data_offsets.0 + elements.start * dtype.size_in_bytes();
        let mut bytes = vec![0; elements.len() * dtype.size_in_bytes()];
        let read = (&self.file)
            .seek(SeekFrom::Start(self.data_start + start as u64))
            .and_then(|_| (&self.file).read_exact(&mut bytes));
        read.map_err(|error| self.refuse(format!("could not be read ({error})")))?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &[elements.len()], &Device::Cpu)?)
    }
}
