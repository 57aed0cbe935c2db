//! A model in one GGUF file, or in a split set of them.

mod header;
mod names;

pub use header::has_whole_gguf_header;
pub use names::{choose_gguf, gguf_files_in};

use super::contents::has_safetensors;
use super::shard::{Entry, Stored, truncated};
use super::{CONFIG, Contents, Settings, Shard, folder_of, limits};
use header::{Header, Listed, MAGIC};
use moe_core::host::{TensorFile, open_file};
use moe_core::{Error, GgmlType, Result};
use names::SplitName;
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

const ALIGNMENT: &str = "general.alignment";
const USUAL_ALIGNMENT: usize = 32;

/// How much of each file must be there.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    Header,
}

/// A file of the GGUF model that `path` is, or that it holds instead of safetensors.
pub fn find(path: &Path) -> Result<Option<PathBuf>> {
    if !path.is_dir() {
        // Ollama keeps its files without an extension.
        let mut start = [0; MAGIC.len()];
        let read = open_file(path).and_then(|mut file| Ok(file.read_exact(&mut start)?));
        let is_gguf =
            names::has_extension(&path.to_string_lossy()) || (read.is_ok() && start == MAGIC);
        return Ok(is_gguf.then(|| path.into()));
    }
    if path.join(CONFIG).exists() && has_safetensors(path) {
        return Ok(None);
    }
    let files =
        choose_gguf(&gguf_files_in(path), None).map_err(|error| error.about(path.display()))?;
    Ok(files.map(|files| path.join(&files[0])))
}

/// Reads the headers of all files of the set that `path` is in. Gives their tensors, the keys of the first
/// file, and that file's path.
pub fn open_set(path: &Path, extent: Extent) -> Result<(Contents, Value, String)> {
    let folder = folder_of(path);
    let names = set_of(path, &GgufFile::open(path, extent)?)?;
    let mut contents = Contents::default();
    let mut config = Value::Null;
    for (index, name) in names.iter().enumerate() {
        let path = path.with_file_name(name);
        let file = GgufFile::open(&path, extent)?;
        file.require_place(index, names.len())?;
        contents.add(folder, name, file.shard)?;
        if contents.files.len() > limits::GGUF_TENSORS {
            let expected = format!("at most {}", limits::GGUF_TENSORS);
            return Err(Error::mismatch("tensors", expected, "more").about(path.display()));
        }
        // The later files have only the keys of the split.
        if index == 0 {
            config = file.keys;
        }
    }
    let config_name = path.with_file_name(&names[0]).display().to_string();
    let settings = Settings::new(&config, &config_name);
    let found = contents.files.len();
    let stated = settings.count("split.tensors.count", limits::GGUF_TENSORS)?;
    if let Some(stated) = stated.filter(|&stated| names.len() > 1 && stated != found) {
        return Err(settings.blame(Error::mismatch("tensors in all files", stated, found)));
    }
    Ok((contents, config, config_name))
}

/// The names of the files that make a model together with `file`, which is at `path`.
fn set_of(path: &Path, file: &GgufFile) -> Result<Vec<String>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match (file.place()?, SplitName::parse(&name)) {
        ((_, 1), _) => Ok(vec![name.into()]),
        (place, Some(split)) if place == (split.index, split.count) => Ok(split.all().collect()),
        ((index, count), _) => {
            let expected = format!("a name that ends in -{:05}-of-{count:05}.gguf", index + 1);
            Err(Error::mismatch("part of a split model", expected, name).about(path.display()))
        }
    }
}

struct GgufFile {
    name: String,
    keys: Value,
    shard: Shard,
}

impl GgufFile {
    fn open(path: &Path, extent: Extent) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let header = Header::read(path)?;
        let name = path.display().to_string();
        let keys = Value::Object(header.keys);
        let settings = Settings::new(&keys, &name);
        let alignment = settings
            .count(ALIGNMENT, u32::MAX as usize)?
            .unwrap_or(USUAL_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(settings.unexpected(ALIGNMENT, "a power of two"));
        }
        let data_start = header.bytes.next_multiple_of(alignment as u64);
        let entries = entries(header.tensors, alignment as u64).map_err(|it| settings.blame(it))?;
        let data_bytes = entries.values().map(|entry| entry.place.end).max();
        // A file without tensors need not be padded.
        let needed = data_bytes.map_or(0, |bytes| data_start.saturating_add(bytes));
        if extent == Extent::Whole && needed > file.size() {
            return Err(settings.blame(truncated(needed, file.size())));
        }
        let shard = Shard::new(file, data_start, entries);
        Ok(Self { name, keys, shard })
    }

    /// The file's index in its set, and the number of files there.
    fn place(&self) -> Result<(usize, usize)> {
        let settings = Settings::new(&self.keys, &self.name);
        let count = |key| settings.count(key, limits::SHARDS);
        // llama.cpp marks a merged file with a count of 0.
        Ok(match count("split.count")? {
            None | Some(0 | 1) => (0, 1),
            Some(files) => (count("split.no")?.unwrap_or(0), files),
        })
    }

    fn require_place(&self, index: usize, count: usize) -> Result<()> {
        let found = self.place()?;
        if found == (index, count) {
            return Ok(());
        }
        let in_words = |(index, count): (usize, usize)| format!("part {} of {count}", index + 1);
        Err(Error::mismatch(
            &self.name,
            in_words((index, count)),
            in_words(found),
        ))
    }
}

/// Checks that the tensors follow one another as ggml demands, which catches most damage to their shapes,
/// types and offsets. A tensor of a type that is not supported is refused only if it is used.
fn entries(tensors: Vec<Listed>, alignment: u64) -> Result<BTreeMap<String, Entry>> {
    let mut places = Vec::new();
    for tensor in tensors {
        let bytes = byte_count(&tensor).map_err(|error| error.about(&tensor.name))?;
        places.push((bytes, tensor));
    }
    places.sort_by_key(|(bytes, tensor)| (tensor.offset, *bytes != Some(0)));
    let mut entries = BTreeMap::new();
    // Where the next may start, and whether it must. `previous` ends there.
    let (mut next, mut is_exact, mut previous) = (0, true, String::from("the header"));
    for (
        bytes,
        Listed {
            name,
            shape,
            type_id,
            offset,
        },
    ) in places
    {
        let is_free = offset >= next && offset.is_multiple_of(alignment);
        if !is_free || (is_exact && offset != next) {
            let expected = format!("the offset {next}, after {previous}");
            return Err(Error::mismatch(name, expected, offset));
        }
        let end = offset.saturating_add(bytes.unwrap_or(0));
        next = end.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
        is_exact = bytes.is_some();
        previous = name.clone();
        let entry = Entry {
            stored: Stored::Ggml(type_id),
            shape,
            place: offset..end,
        };
        if entries.insert(name, entry).is_some() {
            return Err(Error::invalid(format_args!(
                "tensor {previous} is listed twice"
            )));
        }
    }
    Ok(entries)
}

/// `None` for a type that is not supported.
fn byte_count(tensor: &Listed) -> Result<Option<u64>> {
    let id = tensor.type_id;
    let (weights, bytes) = match (GgmlType::from_id(id), GgmlType::other_element(id)) {
        (Ok(known), _) => (known.block_weights(), known.block_bytes()),
        (_, Some(dtype)) => (1, dtype.size()),
        _ => return Ok(None),
    };
    let (&inputs, outer) = tensor.shape.split_last().unwrap_or((&1, &[]));
    if !inputs.is_multiple_of(weights) {
        let expected = format!("whole blocks of {weights} weights");
        return Err(Error::mismatch("a row", expected, inputs));
    }
    let row_bytes = (inputs / weights).saturating_mul(bytes);
    let total = outer
        .iter()
        .fold(row_bytes, |total, &len| total.saturating_mul(len));
    if total >= 1 << 56 {
        let found = format_args!("{:?}", tensor.shape);
        return Err(Error::mismatch("shape", "less than 2^56 bytes", found));
    }
    Ok(Some(total as u64))
}
